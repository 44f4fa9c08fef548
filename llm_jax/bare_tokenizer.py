"""A tokenizer that transformers has set up, used without importing transformers.

transformers does not take tokenizer.json as it is: each class replaces parts of it while loading.
After that, it passes text and ids straight to the `tokenizers` library. So the state that it
leaves that library in gives the same tokens.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import tokenizers

from llm_jax.transformers_import import transformers

# A class that overrides one of these, or adds the last, does more than pass its input on.
_PASSING_ON = (
    "__call__",
    "_encode_plus",
    "_convert_encoding",
    "decode",
    "_decode",
    "convert_ids_to_tokens",
    "convert_tokens_to_ids",
    "_convert_token_to_id_with_added_voc",
    "_switch_to_input_mode",
)
_SPECIAL = ("bos_token", "bos_token_id", "unk_token", "unk_token_id")
_SAMPLES = ["In 1984, it's\n\n  caf\u00e9 cafe\u0301 \u4e2d\u6587 \U0001f600 .", " a\tB ", "x"]


@dataclasses.dataclass(frozen=True)
class BareTokenizer:
    """The part of transformers' tokenizer that prompts and labels need, under the same names."""

    backend: tokenizers.Tokenizer
    bos_token: str | None
    bos_token_id: int | None
    unk_token: str | None
    unk_token_id: int | None

    @classmethod
    def restored(cls, state: dict[str, Any]) -> "BareTokenizer":
        """Returns the tokenizer whose `state_of` this is."""
        backend = tokenizers.Tokenizer.from_str(state["backend"])
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = state["split_special_tokens"]
        return cls(backend, *(state[name] for name in _SPECIAL))

    def __call__(self, strings: list[str], add_special_tokens: bool, **_: bool) -> dict[str, Any]:
        found = self.backend.encode_batch(strings, add_special_tokens=add_special_tokens)
        return {"input_ids": [x.ids for x in found], "offset_mapping": [x.offsets for x in found]}

    def decode(self, ids: Sequence[int], **_: bool) -> str:
        """Returns the text of some tokens, with special tokens and spaces left as they are."""
        return self.backend.decode(ids, skip_special_tokens=False)

    def convert_ids_to_tokens(self, token: int) -> str | None:
        """Returns one token as the vocabulary spells it."""
        return self.backend.id_to_token(token)

    def convert_tokens_to_ids(self, spelling: str) -> int | None:
        """Returns the token that the vocabulary spells so, or else the unknown one."""
        token = self.backend.token_to_id(spelling)
        return self.unk_token_id if token is None else token


def state_of(tokenizer: Any) -> dict[str, Any] | None:
    """Returns one of transformers' tokenizers as JSON values; None if those would not do for it."""
    kind, base = type(tokenizer), transformers().TokenizersBackend
    if any(getattr(kind, name, None) is not getattr(base, name, None) for name in _PASSING_ON):
        return None
    state = {name: getattr(tokenizer, name) for name in (*_SPECIAL, "split_special_tokens")}
    try:
        state["backend"] = tokenizer.backend_tokenizer.to_str()
        is_same = _behaviour(BareTokenizer.restored(state)) == _behaviour(tokenizer)
    # The library raises plain Exception, as for a part that is written in Python.
    except Exception:
        return None
    return state if is_same else None


def _behaviour(tokenizer: Any) -> list[Any]:
    """Returns how it treats some samples. A later transformers that does more would show here."""
    strings, seen = [*_SAMPLES, f"{tokenizer.bos_token}a {tokenizer.unk_token} b"], []
    for special in (False, True):
        found = tokenizer(strings, add_special_tokens=special, return_offsets_mapping=True)
        ids = found["input_ids"]
        texts = [tokenizer.decode(own, clean_up_tokenization_spaces=False) for own in ids]
        seen += [ids, found["offset_mapping"], texts]
    return seen
