"""Named positions: the tokens of a piece of text that each prompt gives, such as its subject."""

import dataclasses
import re
from typing import TYPE_CHECKING, Literal, get_args

import numpy as np

from interventions import InputError, suggest
from interventions.extend import STRETCHES, Absent, Fields, FromField
from llm_jax.encoder import Spans
from llm_jax.joins import in_word

if TYPE_CHECKING:
    from llm_jax.prompts import Prompts

Token = Literal["all", "first", "last", "next"]


@dataclasses.dataclass(frozen=True, repr=False)
class Named:
    """Made by `named`. Called on prompts, it returns the positions in each."""

    name: str
    token: Token = "all"
    occurrence: int | FromField | None = None

    @classmethod
    def split(cls, selector: str) -> "Named":
        """Reads text such as "subject" or "subject.last"."""
        name, _, token = selector.rpartition(".")
        return cls(name, token) if name and token in get_args(Token) else cls(selector)  # type: ignore[arg-type]

    @classmethod
    def parse(cls, selector: str, fields: Fields) -> "Named":
        """Reads a selector as `split` does, and refuses a name that is not among these fields."""
        if (found := cls.split(selector)).name in fields:
            return found
        names = [name for name in fields if fields.is_text(name)]
        known = [*STRETCHES, *names, *(f"{n}.{t}" for n in names for t in get_args(Token)[1:])]
        raise InputError(
            f"{selector!r} is not a selection in these prompts. {suggest(selector, known)} To find "
            "that text in each, use holding; to name a position, give the prompts a field of text."
        )

    @property
    def __name__(self) -> str:
        """Its label in results."""
        label = self.name if self.token == "all" else f"{self.name}.{self.token}"
        which = getattr(self.occurrence, "name", self.occurrence)
        return label if which is None else f"{label} (occurrence {which})"

    def __repr__(self) -> str:
        return repr(self.__name__)

    def __call__(self, prompts: "Prompts") -> list[list[int]]:
        if not prompts.fields.is_text(self.name):
            reason = f"It has no field {self.name!r}, with the text to look for."
            if self.name in prompts.fields:
                reason = (
                    f"Its field {self.name!r} holds numbers, and a name needs text. To use them "
                    f"as indices, select field({self.name!r})."
                )
            return [Absent(reason)] * len(prompts)
        occurrences = [self.occurrence] * len(prompts)
        if isinstance(which := self.occurrence, FromField):
            column = prompts.fields.get(which.name)
            if column is None or column.dtype.kind not in "iu" or column.ndim > 1:
                return [Absent(f"It needs a whole number as its {which.name!r}.")] * len(prompts)
            occurrences = column.tolist()
        return [self._find(prompts, *row) for row in enumerate(occurrences)]  # type: ignore[arg-type]

    def _find(self, prompts: "Prompts", example: int, occurrence: int | None) -> list[int]:
        text = str(prompts.fields[self.name][example])
        text, string = text.strip(" ") or text, prompts.strings[example]
        its = f"Its {self.name}, {text!r},"
        if not text or not prompts.spans[example]:
            return Absent(f"{its} cannot be looked for. It and the prompt must both be text.")
        matches = [at for own in prompts.words[example] for at in _matches(text, string, *own)]
        if not matches:
            where = (
                "only in the chat template's text" if text in string else "nowhere in the prompt"
            )
            if any(text in string[start:end] for start, end in prompts.words[example]):
                where = "only inside a longer word"
            return Absent(f"{its} stands {where}. Write it as the prompt does.")
        if occurrence is None and len(matches) > 1:
            return Absent(
                f"{its} stands there {len(matches)} times. Say which with occurrence: a number "
                "from 0 or from the end, or a field that has one for each prompt."
            )
        if not -len(matches) <= (occurrence or 0) < len(matches):
            return Absent(f"{its} has no occurrence {occurrence}; they count from 0.")
        held = covering(prompts.spans[example], *matches[occurrence or 0])
        if self.token == "next" and held[-1] + 1 == len(prompts.spans[example]):
            return Absent(f"{its} ends the prompt, so no token follows it.")
        chosen = {"all": held, "first": held[:1], "last": held[-1:], "next": [held[-1] + 1]}
        return chosen[self.token]


def named(name: str, token: Token = "all", *, occurrence: int | FromField | None = None) -> Named:
    """Selects, in each prompt, the tokens of the text that it has in a field.

    `position="subject"` and `position="subject.last"` are short for `named("subject")` and
    `named("subject", "last")`. The text must stand in the prompt as whole words, outside any chat
    template. A donor is read at its own text.

    Args:
        name: A field of text, from `with_fields` or a file's column.
        token: All its tokens, the first, the last, or the one that follows them.
        occurrence: Which match, from 0 or from the end; or a `field` with each prompt's.
            Without it there must be just one.
    """
    if not isinstance(name, str):
        raise InputError(f"named takes the name of a field, such as 'subject'; not {name!r}.")
    if token not in get_args(Token):
        raise InputError(f"There is no token {token!r}. {suggest(token, get_args(Token))}")
    if not isinstance(occurrence, int | np.integer | FromField | None):
        raise InputError(f"occurrence is a whole number or a field, not {occurrence!r}.")
    return Named(name, token, occurrence)


def covering(spans: Spans, start: int, end: int) -> list[int]:
    """Returns the tokens that hold any of the characters from `start` up to `end`."""
    # Some tokenizers leave a token's leading space out of its span.
    before = np.maximum.accumulate([0, *(stop for _, stop in spans)]).tolist()
    return [i for i, (a, b) in enumerate(spans) if min(a, before[i]) < end and b > start]


def _matches(text: str, string: str, first: int, last: int) -> list[tuple[int, int]]:
    """Returns where text stands as whole words, between two characters of a string."""

    def splits_a_word(at: int) -> bool:
        return first < at < last and in_word(string[at - 1]) and in_word(string[at])

    # Looking ahead finds matches that overlap too.
    starts = [m.start() for m in re.compile(f"(?={re.escape(text)})").finditer(string, first, last)]
    spans = [(start, start + len(text)) for start in starts]
    return [span for span in spans if not any(map(splits_a_word, span))]
