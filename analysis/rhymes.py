"""Whether a line rhymes with a word, by the CMU Pronouncing Dictionary."""

import dataclasses
import functools
import re
import unicodedata
from typing import Literal, get_args

import pronouncing

Outcome = Literal["rhyme", "echo", "no rhyme", "unknown word", "unfinished"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
WORD = re.compile(r"[^\W_]+(?:['\u2018\u2019\u02bc-][^\W_]+)*")
_APOSTROPHES = str.maketrans("\u2018\u2019\u02bc", "'''")
_PAPER_PUNCTUATION = ".,!?;:'\"\u2014"


def words(text: str) -> list[str]:
    """Returns the words of some text in lower case, with straight apostrophes and no accents."""
    letters = unicodedata.normalize("NFKD", text.translate(_APOSTROPHES).lower())
    return WORD.findall("".join(c for c in letters if not unicodedata.combining(c)))


@dataclasses.dataclass(frozen=True)
class Rule:
    """What counts as a rhyme. By default any pronunciation does, and the same word does not.

    Attributes:
        paper: Ma and Rui's rule. Only a word's first pronunciation counts, and an echo is a rhyme.
            A line that was cut off is scored, and a last word with any mark in it is passed over.
        merge_stress: Let primary and secondary stress match, as in "night" and "moonlight".
    """

    paper: bool = False
    merge_stress: bool = False

    @functools.lru_cache(maxsize=200_000)  # noqa: B019
    def endings(self, word: str) -> tuple[str, ...]:
        """Returns a word's sounds from its last stressed vowel on; none if it is not known."""
        name = "".join(words(word)[-1:])
        spoken = pronouncing.phones_for_word(name)
        if not (spoken or self.paper):
            # A compound rhymes by its last part, and a poet's 'd is -ed.
            spoken = pronouncing.phones_for_word(re.sub(r"'d$", "ed", name.rpartition("-")[2]))
        # A few entries end in a remark.
        parts = [pronouncing.rhyming_part(phones.partition(" #")[0]) for phones in spoken]
        parts = [part.replace("2", "1") if self.merge_stress else part for part in parts]
        return tuple(dict.fromkeys(parts[:1] if self.paper else parts))

    def last_word(self, line: str) -> str:
        """Returns the word that a line is judged by, or "" if it has none."""
        if not self.paper:
            return "".join(words(line)[-1:])
        stripped = (item.strip(_PAPER_PUNCTUATION) for item in reversed(line.split()))
        return next((item.lower() for item in stripped if item.isalpha()), "")

    def alike(self, one: str, other: str) -> bool:
        """Says whether two words end in the same sounds. A known word is like itself."""
        return not set(self.endings(one)).isdisjoint(self.endings(other))

    def outcome(self, word: str, line: str, finished: bool = True) -> Outcome:
        """Judges a line against the word that it should rhyme with."""
        last = self.last_word(line)
        if not last or not (finished or self.paper):
            return "unfinished"
        if not self.paper and [last] == words(word):
            return "echo"
        if not (self.endings(last) and self.endings(word)):
            return "unknown word"
        return "rhyme" if self.alike(word, last) else "no rhyme"
