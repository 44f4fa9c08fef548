"""Prompts of mixed lengths, tokenised by the model's own rules, and positions chosen by text."""

import dataclasses
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from interventions import InputError
from llm_jax import scoring
from llm_jax.batch import Batch, Ids, Text, batch
from llm_jax.model import Decoder
from llm_jax.vocabulary import Vocabulary

Prompt = str | Sequence[int]
# Scripts that put a space between words.
_SPACED = ("LATIN", "GREEK", "CYRILLIC", "ARABIC", "HEBREW", "DEVANAGARI")


@dataclasses.dataclass(frozen=True, eq=False)
class Prompts:
    """The examples of a decoder's sweep. Get one from `encode`, and index it like an array.

    `strings` has what was tokenised, after any chat template, and `spans` has the characters
    that each token covers in it. Both are empty for a prompt that was given as ids.
    """

    texts: tuple[Text, ...]
    strings: tuple[str, ...]
    spans: tuple[Sequence[tuple[int, int]], ...]
    vocabulary: Vocabulary

    @property
    def ids(self) -> list[Ids]:
        """Each prompt's tokens."""
        return [text.prompt for text in self.texts]

    @property
    def extents(self) -> Int[np.ndarray, "example"]:
        """How many positions each takes, with what follows the prompt."""
        return np.array([sum(map(len, text.branches)) for text in self.texts])

    @property
    def metrics(self) -> scoring.Metrics:
        """What a sweep measures by default: as much as the answers and foils allow."""
        return scoring.Metrics(bool(self.texts[0].answer), bool(self.texts[0].foil))

    @property
    def objective(self) -> Callable[..., Any] | None:
        """What attribution explains by default."""
        if self.metrics.foil:
            return scoring.logit_diff
        return scoring.log_prob if self.metrics.answer else None

    def tokens(self, example: int) -> list[str]:
        """Returns a prompt's tokens as text."""
        return list(map(self.vocabulary.piece, self.texts[example].prompt))

    def show(self, example: int) -> str:
        """Returns a prompt's tokens with their positions."""
        return " ".join(f"{i}:{token!r}" for i, token in enumerate(self.tokens(example)))

    def arrays(self, size: int, *others: "Prompts") -> Batch:
        """Returns these prompts and then the others, padded to `size` positions."""
        return batch([text for each in (self, *others) for text in each.texts], size)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> "Prompts":
        """Returns a subset. One index gives a set of one."""
        picked = np.atleast_1d(np.arange(len(self))[index])
        columns = (tuple(c[i] for i in picked) for c in (self.texts, self.strings, self.spans))
        return Prompts(*columns, self.vocabulary)  # type: ignore[call-arg, arg-type]

    def __repr__(self) -> str:
        return f"Prompts({len(self)})"


def encode(
    model: Decoder,
    prompts: str | Sequence[Prompt],
    *,
    answer: str | Sequence[Prompt] | None = None,
    foil: str | Sequence[Prompt] | None = None,
    chat: bool = False,
    mid_word: bool = False,
) -> Prompts:
    """Tokenises prompts. Each gets a BOS exactly if the tokenizer, or its chat template, adds one.

    Args:
        model: Whose tokenizer to use.
        prompts: One string, or a list of strings or of lists of token ids.
        answer: What should follow: one string for all, or a string or ids for each prompt.
            It is tokenised together with its prompt, so it needs its leading space.
        foil: A wrong answer to compare with, given the same way.
        chat: Make each prompt a user's turn, and open the assistant's.
        mid_word: Allow an answer that goes on with the prompt's last word.
    """
    prompts = [prompts] if isinstance(prompts, str) else list(prompts)
    if not prompts:
        raise InputError("There are no prompts.")
    if foil is not None and answer is None:
        raise InputError("A foil needs an answer to be compared with.")
    answers, foils = (
        _for_each(answer, "answer", len(prompts)),
        _for_each(foil, "foil", len(prompts)),
    )
    encoder, rows = _Encoder(model, chat, mid_word), []
    for number, given in enumerate(zip(prompts, answers, foils, strict=True)):
        try:
            rows.append(encoder(*given))
        except InputError as error:
            raise InputError(f"Example {number}: {error}") from None
    texts, strings, spans = zip(*rows, strict=True)
    return Prompts(texts, strings, spans, model.vocabulary)


def _for_each(given: Any, name: str, count: int) -> Sequence[Any]:
    values = [given] * count if given is None or isinstance(given, str) else list(given)
    if len(values) != count or (given is not None and any(value is None for value in values)):
        raise InputError(f"Give one {name} for all {count} prompts, or one for each.")
    return values


@dataclasses.dataclass(frozen=True)
class _Encoder:
    model: Decoder
    chat: bool
    mid_word: bool

    def __call__(self, prompt: Prompt, answer: Any, foil: Any) -> tuple[Text, str, Any]:
        string, spans = "", ()
        if isinstance(prompt, str) and prompt:
            string = self._templated(prompt) if self.chat else prompt
            ids, spans = self._tokenise(string)
        else:
            ids = self._ids(prompt, "prompt")
            if self.chat:
                raise InputError("a chat template needs the prompt as text, not as token ids.")
        if len(ids) > (context := self.model.config.context):
            raise InputError(f"the prompt has {len(ids):,} tokens; this model takes {context:,}.")
        text = Text(
            ids, self._next(string, ids, answer, "answer"), self._next(string, ids, foil, "foil")
        )
        if text.foil and text.answer == text.foil:
            raise InputError("the answer and the foil are the same, so nothing tells them apart.")
        return text, string, spans

    def _templated(self, prompt: str) -> str:
        tokenizer = self.model.vocabulary.tokenizer
        if not tokenizer.chat_template:
            raise InputError("this model has no chat template. Leave chat off.")
        turn = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)

    def _tokenise(self, string: str) -> tuple[Ids, Any]:
        tokenizer = self.model.vocabulary.tokenizer
        # A template, or the user, may have written the BOS already.
        begun = self.chat or (tokenizer.bos_token and string.startswith(tokenizer.bos_token))
        found = tokenizer(
            string, add_special_tokens=not begun, return_offsets_mapping=True, verbose=False
        )
        return self._ids(found["input_ids"], "prompt"), found.get("offset_mapping", ())

    def _next(self, string: str, ids: Ids, given: Any, name: str) -> Ids:
        if given is None:
            return ()
        if not isinstance(given, str) or not given:
            return self._ids(given, name)
        if not string:
            raise InputError(f"the prompt is token ids, so its {name} must be ids too.")
        if not self.mid_word and _in_word(string[-1]) and _in_word(given[0]):
            raise InputError(
                f"the {name} {given!r} would join the prompt's last word, as "
                f"{string.split()[-1] + given!r}. Write it with its space, as {' ' + given!r}; "
                "or, if that is meant, allow it with mid_word (--mid-word)."
            )
        joined, _ = self._tokenise(string + given)
        if joined[: len(ids)] != ids or joined == ids:
            last, both = (
                list(map(self.model.vocabulary.piece, each[len(ids) - 1 :]))
                for each in (ids, joined)
            )
            hint = "Move the space to the start of the answer and the foil."
            raise InputError(
                f"the prompt ends in the token {last[0]!r}, but with its {name} {given!r} it ends "
                f"in {both}. {hint if string[-1] == ' ' else 'End the prompt between two tokens.'}"
            )
        return joined[len(ids) :]

    def _ids(self, given: Any, name: str) -> Ids:
        ids = np.atleast_1d(np.asarray(given if name != "prompt" or np.ndim(given) else None))
        if (isinstance(given, str) and not given) or not ids.size:
            raise InputError(f"the {name} is empty.")
        if ids.dtype.kind not in "iu" or ids.ndim > 1:
            raise InputError(f"the {name} must be text or a list of token ids, not {given!r}.")
        if len(bad := ids[(ids < 0) | (ids >= (vocab := self.model.config.vocab))]):
            raise InputError(
                f"the {name} has token {bad[0]}; this model's run from 0 to {vocab - 1}."
            )
        return tuple(ids.tolist())


def _in_word(character: str) -> bool:
    return character.isalpha() and unicodedata.name(character, "").startswith(_SPACED)


def covering(spans: Sequence[tuple[int, int]], start: int, end: int) -> list[int]:
    """Returns the tokens that hold any of the characters from `start` up to `end`."""
    # Some tokenizers leave a token's leading space out of its span.
    before = np.maximum.accumulate([0, *(stop for _, stop in spans)]).tolist()
    return [i for i, (a, b) in enumerate(spans) if min(a, before[i]) < end and b > start]


def holding(
    text: str, occurrence: int | None = None, *, whole: bool = False
) -> Callable[[Prompts], list[list[int]]]:
    """Selects, in each prompt, the token that holds the end of some text.

    `holding("\\n", 1)` is the token that holds the second newline.

    Args:
        text: What to look for. A chat template's own text is searched too.
        occurrence: Which match, from 0 or from the end. Without it there must be just one.
        whole: Select every token that holds a part of the text.
    """
    if not isinstance(text, str) or not text:
        raise InputError(f"holding takes some text to look for, not {text!r}.")

    def select(prompts: Prompts) -> list[list[int]]:
        return list(map(find, prompts.strings, prompts.spans))

    def find(string: str, spans: Sequence[tuple[int, int]]) -> list[int]:
        matches, index = [m.span() for m in re.finditer(re.escape(text), string)], occurrence or 0
        if occurrence is None and len(matches) > 1:
            raise InputError(
                f"{text!r} occurs {len(matches)} times in {string!r}. "
                f"Say which, as in holding({text!r}, 0) or holding({text!r}, -1)."
            )
        if not -len(matches) <= index < len(matches):
            return []
        held = covering(spans, *matches[index])
        return held if whole else held[-1:]

    shown = repr(text) + ("" if occurrence is None else f", {occurrence}") + ", whole=True" * whole
    select.__name__ = f"holding({shown})"
    return select
