"""Prompts of mixed lengths, tokenised by the model's own rules."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import numpy as np
from jaxtyping import Int

from interventions import InputError
from interventions.extend import Fields
from llm_jax import scoring
from llm_jax.batch import Batch, Ids, Text, batch
from llm_jax.encoder import Answer, Encoded, Encoder, Prompt, Spans
from llm_jax.messages import Messages, is_chat
from llm_jax.model import Decoder
from llm_jax.named_positions import Named, covering
from llm_jax.pairs import PromptRow
from llm_jax.refusals import for_every_row
from llm_jax.vocabulary import Vocabulary

_BY_EXAMPLE = ("texts", "strings", "spans", "words")


@dataclasses.dataclass(frozen=True, eq=False)
class Prompts:
    """The examples of a decoder's sweep. Get one from `encode`.

    Index it like an array; `+` joins two. The first four attributes are those of `Encoded`, for
    each prompt.
    """

    texts: tuple[Text, ...]
    strings: tuple[str, ...]
    spans: tuple[Spans, ...]
    words: tuple[Spans, ...]
    vocabulary: Vocabulary
    fields: Fields = dataclasses.field(default_factory=Fields)

    @classmethod
    def of(cls, rows: Sequence[Encoded], vocabulary: Vocabulary) -> "Prompts":
        """Gathers examples that have been tokenised."""
        texts, strings, spans, words = zip(*rows, strict=True)
        return cls(texts, strings, spans, words, vocabulary)

    @property
    def ids(self) -> list[Ids]:
        """Each prompt's tokens."""
        return [text.prompt for text in self.texts]

    @property
    def extents(self) -> Int[np.ndarray, "example"]:
        """How many positions each takes, with what follows the prompt."""
        return np.array([text.extent for text in self.texts])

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

    @property
    def likelihood(self) -> Callable[..., Any] | None:
        """What a learned edit raises by default."""
        return scoring.log_prob if self.metrics.answer else None

    @property
    def success(self) -> Callable[..., Any] | None:
        """When a learned edit has succeeded, by default."""
        return scoring.gives_answer if self.metrics.answer else None

    def with_answers_of(self, others: Int[np.ndarray, "example"]) -> "Prompts":
        """Returns the same prompts, each with the answer and the foil of another of them."""
        given = zip(self.texts, others, strict=True)
        texts = tuple(self.texts[other]._replace(prompt=text.prompt) for text, other in given)
        return dataclasses.replace(self, texts=texts)

    def tokens(self, example: int) -> list[str]:
        """Returns a prompt's tokens as text."""
        return list(map(self.vocabulary.piece, self.texts[example].prompt))

    def show(self, example: int) -> str:
        """Returns a prompt's tokens with their positions."""
        return " ".join(f"{i}:{token!r}" for i, token in enumerate(self.tokens(example)))

    def with_fields(self, /, **fields: Any) -> "Prompts":
        """Returns the prompts with values of your own: for each name, one value for each prompt.

        A metric reads numbers as `example.fields[name]`, and an edit or a record as `field(name)`.
        Text that stands in its prompt, such as a subject, names a position: see `named`.
        """
        added = Fields.of(fields, len(self))
        return dataclasses.replace(self, fields=Fields(self.fields | added))

    def named(self, selector: str) -> Named:
        """Returns the selector that text such as "subject" or "subject.last" stands for."""
        return Named.parse(selector, self.fields)

    def require_tokens_of(self, model: Any) -> None:
        """Refuses a model whose tokenizer would read these tokens as other text."""
        theirs = getattr(model, "vocabulary", self.vocabulary)
        parts = (ids for text in self.texts for ids in (text.prompt, *text.answers, *text.foils))
        if theirs == self.vocabulary or not isinstance(theirs, Vocabulary):
            return
        used = dict.fromkeys(itertools.chain.from_iterable(parts))
        if (token := self.vocabulary.disagreement(theirs, used)) is not None:
            raise InputError(
                f"These prompts were encoded for another tokenizer: token {token} is "
                f"{self.vocabulary.piece(token)!r} there, and {theirs.piece(token)!r} to this "
                "model. Encode them for each model. To run several models, give the data as a "
                "function: lambda model: llm_jax.encode(model, ...)."
            )

    def arrays(self, size: int, *others: "Prompts") -> Batch:
        """Returns these prompts and then the others, padded to `size` positions."""
        return batch([text for prompts in (self, *others) for text in prompts.texts], size)

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> "Prompts":
        """Returns a subset. One index gives a set of one."""
        picked = np.atleast_1d(np.arange(len(self))[index])
        columns: Any = {name: tuple(getattr(self, name)[i] for i in picked) for name in _BY_EXAMPLE}
        return dataclasses.replace(self, **columns, fields=self.fields.take(picked))

    def __add__(self, other: "Prompts") -> "Prompts":
        if not isinstance(other, Prompts) or other.metrics != self.metrics:
            raise InputError(
                "Prompts join only other prompts, and both need answers, and foils, or neither."
            )
        other.require_tokens_of(self)
        columns: Any = {name: getattr(self, name) + getattr(other, name) for name in _BY_EXAMPLE}
        return dataclasses.replace(self, **columns, fields=self.fields.joined(other.fields))

    def __repr__(self) -> str:
        return f"Prompts({len(self)})"


def encode(
    model: Decoder,
    prompts: str | Messages | Sequence[Prompt] | Sequence[PromptRow],
    *,
    answer: str | Set[Any] | Sequence[Answer] | None = None,
    foil: str | Set[Any] | Sequence[Answer] | None = None,
    chat: bool = False,
    mid_word: bool = False,
    bos: bool = False,
) -> Prompts:
    """Tokenises prompts. Each gets a BOS if the tokenizer, or its chat template, adds one.

    Args:
        model: Whose tokenizer to use.
        prompts: One string or one chat; or a list of strings, of chats or of lists of token ids.
            Or the rows that `read_prompts` returns, with their answers, foils and fields. A chat
            is a list of messages such as `{"role": "user", "content": "Hello"}`, and always goes
            into the model's template. If the last is the assistant's, that reply is left open.
        answer: What should follow. A list has one answer for each prompt, and a string or a
            set is the answer to all. Text is tokenised together with its prompt, so it needs its
            leading space. A set, such as `{" he", " she"}`, is scored by its summed probability.
        foil: A wrong answer to compare with, given the same way.
        chat: Make each prompt that is a string a user's turn, and open the assistant's.
        mid_word: Allow an answer that goes on with the prompt's last word or number.
        bos: Start each prompt with the tokenizer's BOS, if it does not start so already.
    """
    listed: list[Any] = [prompts] if isinstance(prompts, str | Mapping) else list(prompts)
    if not isinstance(prompts, Mapping) and is_chat(listed):
        listed = [listed]
    if not listed:
        raise InputError("There are no prompts.")
    fields = Fields()
    if any(isinstance(row, PromptRow) for row in listed):
        if not all(isinstance(row, PromptRow) for row in listed):
            raise InputError("Give rows from read_prompts, or plain prompts, but not both.")
        fields = Fields.from_rows([row.fields for row in listed])
        if answer is None and listed[0].answer is not None:
            answer = [row.answer for row in listed]
        if foil is None and listed[0].foil is not None:
            foil = [row.foil for row in listed]
        listed = [row.prompt for row in listed]
    if foil is not None and answer is None:
        raise InputError("A foil needs an answer to be compared with.")
    answers = _for_each(answer, "answer", len(listed))
    foils = _for_each(foil, "foil", len(listed))
    encoder = Encoder(model, chat, mid_word, bos)

    def encoded(number: int, *given: Any) -> Encoded:
        try:
            return encoder(*given)
        except InputError as error:
            raise InputError(f"Example {number}: {error}") from None

    given = zip(range(len(listed)), listed, answers, foils, strict=True)
    tokenised = for_every_row(encoded, given, "prompt")
    return Prompts.of(tokenised, model.vocabulary).with_fields(**fields)


def _for_each(given: Any, name: str, count: int) -> Sequence[Any]:
    if given is None or isinstance(given, str | Set):
        return [given] * count
    values = list(given) if np.iterable(given) else []
    if len(values) != count or any(value is None for value in values):
        raise InputError(
            f"Give one {name} for all {count} prompts, or a list with one for each. "
            f"For several that each count as the {name}, give a set, such as {{' a', ' b'}}."
        )
    return values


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
        raise InputError(
            f"holding takes some text to look for in every prompt, not {text!r}. For other text "
            "in each prompt, give it a name, as in with_fields(subject=[...]), and select "
            "position='subject'."
        )

    def select(prompts: Prompts) -> list[list[int]]:
        return list(map(find, prompts.strings, prompts.spans))

    def find(string: str, spans: Spans) -> list[int]:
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
