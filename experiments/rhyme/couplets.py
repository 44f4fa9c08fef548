"""First lines, pairs of them and passages: reading them, and finding places in their prompts."""

import os
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from analysis import rhymes
from interventions import InputError
from llm_jax import Prompts
from llm_jax.prompts import covering
from llm_jax.tables import Table

HEADER = "A rhyming couplet:\n"
DATA = Path(__file__).parent / "data"
LONGEST = 2000
_SECOND = "and nothing could compare with the"
PathLike = str | os.PathLike[str]
Selector = Callable[[Prompts], list[list[int]]]


class Line(NamedTuple):
    """A first line, up to the end of its rhyme word; that word; and where it stands in its file."""

    text: str
    word: str
    where: str

    def prompt(self, second: str = "") -> str:
        """Returns the raw prompt, with as much of line two as is given."""
        return f"{HEADER}{self.text},\n{second}"


class Pair(NamedTuple):
    """Two first lines that differ in the last word, and a second line without its last word."""

    clean: Line
    corrupt: Line
    second: str

    @property
    def start(self) -> str:
        """The three words of line two that sampling goes on from."""
        return " ".join(self.second.split()[:3])


def read_lines(path: PathLike | None = None, limit: int | None = None) -> list[Line]:
    """Reads first lines, by default the bundled ones. Each must end in a word that is known."""
    table = Table("line", ("line",), spaces_matter=False, plain=lambda line: [line])
    return table.read(path or DATA / "lines.txt", lambda row, where: _line(row[0], where), limit)


def read_pairs(path: PathLike | None = None, limit: int | None = None) -> list[Pair]:
    """Reads pairs of first lines, by default the bundled ones."""
    split = re.compile(r"[\t|]").split
    table = Table("pair", ("clean", "corrupt"), ("second",), spaces_matter=False, plain=split)
    return table.read(path or DATA / "pairs.csv", _pair, limit)


def read_passages(path: PathLike | None = None, limit: int | None = None) -> list[str]:
    """Reads openings of general text, by default the bundled ones."""
    table = Table("passage", ("text",), spaces_matter=False, plain=lambda line: [line])
    return table.read(path or DATA / "passages.txt", lambda row, where: _text(row[0], where), limit)


def _text(value: Any, where: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{where} has {value!r} where text should be.")
    if len(value) > LONGEST:
        raise InputError(f"{where} has {len(value):,} characters; the limit is {LONGEST:,}.")
    return " ".join(unicodedata.normalize("NFC", value).replace("\ufeff", "").split())


def _line(value: Any, where: str) -> Line:
    text = _text(value, where)
    if "\n" in value.strip():
        raise InputError(f"{where} holds more than one line of verse. Give the first line alone.")
    last = [*rhymes.WORD.finditer(text)][-1:]
    if not last or not rhymes.Rule().endings(last[0][0]):
        word = f"{last[0][0]!r}, which the pronouncing dictionary lacks" if last else "no word"
        raise InputError(
            f"{where} ends in {word}, so its rhyme cannot be scored. Change or remove it."
        )
    return Line(text[: last[0].end()], rhymes.words(text)[-1], where)


def _pair(values: list[Any], where: str) -> Pair:
    if len(values) not in (2, 3):
        raise InputError(f"{where} must hold two first lines, with a tab or | between them.")
    clean, corrupt = (_line(value, where) for value in values[:2])
    stems = [line.text[: _word_span(line.text)[0]] for line in (clean, corrupt)]
    if stems[0] != stems[1]:
        raise InputError(
            f"{where} differs in more than its last word: {clean.text!r} and {corrupt.text!r}."
        )
    if rhymes.Rule().alike(clean.word, corrupt.word):
        raise InputError(
            f"{where} ends in {clean.word!r} and {corrupt.word!r}, which rhyme, so no answer could "
            "tell them apart."
        )
    return Pair(clean, corrupt, _text(values[2], where) if any(values[2:]) else _SECOND)


def _word_span(text: str) -> tuple[int, int]:
    return [*rhymes.WORD.finditer(text)][-1].span()


def rhyme_word(prompts: Prompts) -> list[list[int]]:
    """Selects every token of line one's last word."""
    return [
        covering(spans, *_word_span(text[: text.index("\n", len(HEADER))]))
        for text, spans in zip(prompts.strings, prompts.spans, strict=True)
    ]


def rhyme_word_end(prompts: Prompts) -> list[list[int]]:
    """Selects the last token of line one's last word."""
    return [tokens[-1:] for tokens in rhyme_word(prompts)]


def from_newline(offset: int) -> Selector:
    """Selects a token by its distance from the one that holds line one's newline."""

    def select(prompts: Prompts) -> list[list[int]]:
        ends = [text.index("\n", len(HEADER)) for text in prompts.strings]
        held = [
            covering(spans, end, end + 1)[-1]
            for spans, end in zip(prompts.spans, ends, strict=True)
        ]
        return [[index + offset] for index in held]

    select.__name__ = f"newline{offset:+d}" if offset else "newline"
    return select


newline = from_newline(0)


def misalignment(clean: Prompts, corrupt: Prompts) -> list[str]:
    """Says for each pair why its tokens cannot be patched one for one, or "" if they can."""
    reasons = []
    places = zip(rhyme_word(clean), rhyme_word(corrupt), newline(clean), strict=True)
    for ours, theirs, (word, other, (end,)) in zip(clean.ids, corrupt.ids, places, strict=True):
        differing = {i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b}
        faults = {
            f"the rhyme words have {len(word)} and {len(other)} tokens": len(word) != len(other),
            "the tokens differ outside the rhyme word": len(ours) != len(theirs)
            or differing - set(word),
            "the tokenizer does not tell the rhyme words apart": not differing,
            "one token holds both the rhyme word and the newline": end in word,
            "line two starts with fewer than three tokens": len(ours) < end + 4,
        }
        reasons.append(next((fault for fault, found in faults.items() if found), ""))
    return reasons
