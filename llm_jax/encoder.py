"""Turns one prompt, with its answer and foil, into tokens by the model's own rules."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from interventions import InputError
from llm_jax import joins, messages
from llm_jax.batch import Ids, Text
from llm_jax.chat import Chat, Rendered
from llm_jax.model import Decoder

Continuation = str | Sequence[int]
Prompt = Continuation | messages.Messages
# One continuation, or a set of them.
Answer = Continuation | Set[str | int | Ids] | Sequence[Continuation]
Spans = Sequence[tuple[int, int]]


class Encoded(NamedTuple):
    """One example after tokenising. For a prompt that was given as ids, only `text` is filled.

    Attributes:
        text: Its tokens.
        string: What was tokenised, after any chat template.
        spans: The characters of `string` that each token covers.
        words: The stretches of `string` that the user wrote: in a chat, one for each message.
    """

    text: Text
    string: str
    spans: Spans
    words: Spans


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Tokenises examples. `encode` describes the options."""

    model: Decoder
    chat: bool = False
    mid_word: bool = False
    bos: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.model, Decoder):
            raise InputError(
                "Prompts need a decoder, such as GPT-2, Pythia, Llama, Qwen or Gemma; "
                f"got {type(self.model).__name__}. Open one with convert.load."
            )
        if self.bos and self._tokenizer.bos_token_id is None:
            raise InputError(
                "This tokenizer has no BOS. Leave bos (--bos) off, and if the prompts should "
                "start with a special token, write it there."
            )

    def __call__(self, prompt: Prompt, answer: Any, foil: Any) -> Encoded:
        if messages.is_chat(prompt):
            return dataclasses.replace(self, chat=True)._encoded(prompt, answer, foil)
        return self._encoded(prompt, answer, foil)

    def _encoded(self, prompt: Any, answer: Any, foil: Any) -> Encoded:
        written, spans = self._written(prompt), list[tuple[int, int]]()
        if string := written.string:
            found = self._tokenised([string], return_offsets_mapping=True)
            own, spans = found["input_ids"][0], found.get("offset_mapping", [spans])[0]
        else:
            own = prompt
        own = self._ids(own, "prompt")
        if self.chat and not string:
            raise InputError("a chat template needs the prompt as text, not as token ids.")
        ids = own
        if self.bos and own[0] != (bos := self._tokenizer.bos_token_id):
            ids, spans = (bos, *own), [(0, 0), *spans] if spans else []
        if len(ids) > (context := self.model.config.context):
            raise InputError(f"the prompt has {len(ids):,} tokens; this model takes {context:,}.")
        answers, foils = self._continuations(written, own, {"answer": answer, "foil": foil})
        if foils and answers == foils:
            raise InputError("the answer and the foil are the same, so nothing tells them apart.")
        return Encoded(Text.of(ids, answers, foils), string, spans, written.words)

    def _written(self, prompt: Any) -> Rendered:
        """Returns the text to tokenise, which is empty if the prompt is not text or a chat."""
        if isinstance(prompt, Mapping):
            raise InputError("the prompt is one message. A chat is a list of them: put it in [].")
        if messages.is_chat(prompt):
            return self._chat.render(messages.checked(prompt))
        string = prompt if isinstance(prompt, str) else ""
        if self.chat and string:
            return self._chat.turn(string)
        return Rendered(string, ((0, len(string)),), None)

    @property
    def _tokenizer(self) -> Any:
        return self.model.vocabulary.quick_tokenizer

    @property
    def _chat(self) -> Chat:
        return self.model.vocabulary.chat

    def _tokenised(self, strings: list[str], **options: Any) -> Any:
        """Tokenises strings that start alike."""
        if half := re.search("[\ud800-\udfff]", "".join(strings)):
            raise InputError(f"the text holds {half[0]!a}, which is half a character. Remove it.")
        bos = self._tokenizer.bos_token
        # A template, or the user, may have written the BOS already.
        begun = self.chat or (bos and strings[0].startswith(bos))
        return self._tokenizer(
            strings,
            add_special_tokens=not begun,
            return_attention_mask=False,
            verbose=False,
            **options,
        )

    def _continuations(
        self, written: Rendered, ids: Ids, given: Mapping[str, Any]
    ) -> list[tuple[Ids, ...]]:
        """Returns the tokens of each member of the answer, and of the foil."""
        members = {name: _members(value, name) for name, value in given.items()}
        texts = {x: name for name, listed in members.items() for x in listed if _is_text(x)}
        added = self._after(written, ids, texts) if texts else {}
        return [
            _disjoint(added[x] if _is_text(x) else self._ids(x, name) for x in listed)
            for name, listed in members.items()
        ]

    def _after(self, written: Rendered, ids: Ids, texts: Mapping[str, str]) -> dict[str, Ids]:
        """Returns the tokens that each text adds to a prompt. `texts` says what each one is."""
        string, _, space = written
        if not string:
            name = next(iter(texts.values()))
            raise InputError(f"the prompt is token ids, so its {name} must be ids too.")
        if not self.chat and self.model.vocabulary.awaits_reply(string):
            space = self._chat.space_before_reply
        for text, name in texts.items():
            if space is not None:
                joins.check_reply(space, text, name)
            elif not self.mid_word:
                joins.check_text(string, text, name)
        tokenised = self._tokenised([string + text for text in texts])["input_ids"]
        wholes = dict(zip(texts, map(tuple, tokenised), strict=True))
        added = {t: x[len(ids) :] for t, x in wholes.items() if x[: len(ids)] == ids and x != ids}
        added |= self._digits_apart([text for text in texts if text not in added], added)
        unknown = self._tokenizer.unk_token_id
        for text, name in texts.items():
            if text not in added:
                last, both = (
                    list(map(self.model.vocabulary.piece, tokens[len(ids) - 1 :]))
                    for tokens in (ids, wholes[text])
                )
                hint = "Move the space to the start of the answer and the foil."
                raise InputError(
                    f"the prompt ends in the token {last[0]!r}, but with its {name} {text!r} it "
                    f"ends in {both}. "
                    + (hint if string[-1] == " " else "End the prompt between two tokens.")
                )
            if unknown in added[text] and self._tokenizer.unk_token not in text:
                raise InputError(f"the tokenizer cannot spell the {name} {text!r}. Reword it.")
        self._ids([token for tokens in added.values() for token in tokens], "answer or foil")
        return added

    def _digits_apart(self, merged: list[str], others: Mapping[str, Ids]) -> dict[str, Ids]:
        """Returns the single tokens of numbers in a set that would merge with the prompt's.

        After " 17", GPT-2 writes most years as one more token, but " 1700" is a token of its own.
        A set of all endings still means the token "00", since the prompt's tokens are given.
        """
        alike = [text for text, ids in others.items() if text.isdigit() and len(ids) == 1]
        if not self.mid_word or len(alike) < 2:
            return {}
        numbers = [text for text in merged if text.isdigit() and len(text) == len(alike[0])]
        tokens = {text: self._tokenizer.convert_tokens_to_ids(text) for text in numbers}
        unknown = (None, self._tokenizer.unk_token_id)
        return {text: (token,) for text, token in tokens.items() if token not in unknown}

    def _ids(self, given: Any, name: str) -> Ids:
        wrong = f"the {name} must be text or a list of token ids, not "
        try:
            ids = np.atleast_1d(np.asarray(given if name != "prompt" or np.ndim(given) else None))
        except ValueError:
            raise InputError(f"{wrong}{given!r}.") from None
        if (isinstance(given, str) and not given) or not ids.size:
            raise InputError(f"the {name} is empty.")
        if ids.dtype.kind not in "iu" or ids.ndim > 1:
            raise InputError(f"{wrong}{given!r}.")
        if len(bad := ids[(ids < 0) | (ids >= (vocab := self.model.config.vocab))]):
            raise InputError(
                f"the {name} has token {bad[0]}; this model's run from 0 to {vocab - 1}."
            )
        return tuple(ids.tolist())


def _members(given: Any, name: str) -> list[Any]:
    if given is None:
        return []
    if not (members := list(given) if _is_set(given) else [given]):
        raise InputError(f"the {name} is empty.")
    return members


def _is_text(member: Any) -> bool:
    return isinstance(member, str) and member != ""


def _is_set(given: Any) -> bool:
    """Tells one example's several continuations from one. A list of integers is one."""
    if isinstance(given, np.ndarray):
        given = given.tolist()
    if isinstance(given, list | tuple):
        return all(isinstance(member, str | list | tuple | np.ndarray) for member in given)
    return isinstance(given, Set)


def _disjoint(members: Iterable[Ids]) -> tuple[Ids, ...]:
    """Returns members in order, without any that repeats another or only goes on from it.

    Such a member's probability is already part of the other's.
    """
    kept: list[Ids] = []
    for member in sorted(members):
        if not kept or member[: len(kept[-1])] != kept[-1]:
            kept.append(member)
    return tuple(kept)
