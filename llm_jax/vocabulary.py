"""A checkpoint's tokenizer and stop tokens, read from its folder when first needed."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from interventions import InputError
from llm_jax import transformers_cache
from llm_jax.bare_tokenizer import BareTokenizer, state_of
from llm_jax.chat import Chat
from llm_jax.transformers_import import transformers

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "generation_config.json",
)
# Any file in a checkpoint's folder that transformers might read for a tokenizer.
_READABLE = ("*.json", "*.txt", "*.model*", "*.jinja", "*/*.jinja")


@dataclasses.dataclass(frozen=True)
class Vocabulary:
    """The files that come with a model. Without a folder, prompts must be token ids.

    Two are equal if their files say the same, so checkpoints in different folders share their
    compiled programs.
    """

    folder: Path | None = dataclasses.field(compare=False)
    _contents: str = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        # Damaged stop tokens are refused only by a run that needs them.
        stops: Any = self.folder
        with contextlib.suppress(InputError):
            stops = self.stop_tokens
        object.__setattr__(self, "_contents", f"{self.digest()} {stops}")

    @functools.cached_property
    def files(self) -> dict[str, Path]:
        """Those of `VOCABULARY_FILES` and config.json that the folder holds."""
        paths = [self.folder / n for n in (*VOCABULARY_FILES, "config.json")] if self.folder else []
        return {path.name: path for path in paths if path.is_file()}

    @property
    def has_tokenizer(self) -> bool:
        """Whether text can be encoded."""
        return bool(self.files.keys() & {"tokenizer.json", "tokenizer.model", "vocab.json"})

    def digest(self) -> str:
        """Returns the SHA-256 of the tokenizer's files."""
        names = (name for name in VOCABULARY_FILES if name in self.files)
        return hashlib.sha256(b"".join(self.files[name].read_bytes() for name in names)).hexdigest()

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The tokenizer, from transformers. It runs none of the checkpoint's code."""
        if not self.has_tokenizer:
            raise InputError(
                f"This model has no tokenizer{f' in {self.folder}' if self.folder else ''}. "
                "Put its tokenizer.json beside the weights, or give prompts as token ids."
            )
        reader = transformers().AutoTokenizer
        try:
            return reader.from_pretrained(self.folder, trust_remote_code=False)
        # The tokenizers library raises plain Exception.
        except Exception as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"Cannot read the tokenizer in {self.folder}: {cause}") from error

    @functools.cached_property
    def quick_tokenizer(self) -> Any:
        """The same tokenizer, with only what `BareTokenizer` has. It may come from the cache."""
        state = self._cached.get("state")
        return BareTokenizer.restored(state) if state else self.tokenizer

    @functools.cached_property
    def chat(self) -> Chat:
        """The tokenizer's chat template."""
        return Chat(self.tokenizer)

    def awaits_reply(self, string: str) -> bool:
        """Says whether a prompt that the user wrote out ends as the template opens a reply."""
        ending = self._cached["ending"] if self._cached else self.chat.ending
        return bool(ending.strip()) and string.endswith(ending)

    @functools.cached_property
    def _cached(self) -> dict[str, Any]:
        """What plain prompts need from transformers; empty if the cache does not apply."""
        if not (self.folder and transformers_cache.is_on() and "tokenizer.json" in self.files):
            return {}
        paths = sorted(path for pattern in _READABLE for path in self.folder.glob(pattern))
        try:
            inputs = [part for path in paths for part in (bytes(path), path.read_bytes())]
        except OSError:
            return {}
        return transformers_cache.cached(
            lambda: {"state": state_of(self.tokenizer), "ending": self.chat.ending},
            inputs,
            (__name__, Chat.__module__, BareTokenizer.__module__),
        )

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The end-of-text ids in generation_config.json, or else in config.json."""
        for name in ("generation_config.json", "config.json"):
            if path := self.files.get(name):
                try:
                    ids = json.loads(path.read_bytes()).get("eos_token_id")
                except ValueError:
                    raise InputError(f"{path} is cut short or damaged.") from None
                if ids is not None:
                    return tuple(ids) if isinstance(ids, list) else (ids,)
        return ()

    def disagreement(self, other: "Vocabulary", ids: Iterable[int]) -> int | None:
        """Returns the first of some tokens that another model's tokenizer reads as other text."""
        both = self.has_tokenizer and other.has_tokenizer
        if not both or self == other:
            return None
        ours, theirs = (side.quick_tokenizer.convert_ids_to_tokens for side in (self, other))
        return next((token for token in ids if ours(token) != theirs(token)), None)

    def decode(self, ids: Any) -> str:
        """Returns the text of some tokens, or their numbers if there is no tokenizer."""
        if not self.has_tokenizer:
            return "".join(f"<{token}>" for token in ids)
        return self.quick_tokenizer.decode(list(map(int, ids)), clean_up_tokenization_spaces=False)

    def piece(self, token: int) -> str:
        """Returns one token as text, with any leading space."""
        text = self.decode([token])
        if not self.has_tokenizer:
            return text
        # SentencePiece drops the space of a first token.
        raw = self.quick_tokenizer.convert_ids_to_tokens(int(token)) or f"<{token}>"
        return f" {text}" if raw.startswith("▁") and not text.startswith(" ") else text or raw
