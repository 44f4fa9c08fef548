"""Sentences that end just before an indirect object. The templates and words are model-written.

"When Anna and Paul got to the market, Paul handed a ticket to" should go on with " Anna". The
subject S is named twice, as S1 and S2, and the indirect object IO once.
"""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from interventions import InputError
from llm_jax import Pair

TEMPLATES = (
    "When {0} and {1} got to the {place}, {2} handed a {thing} to",
    "After {0} and {1} left the {place}, {2} gave a {thing} to",
    "Then, {0} and {1} walked to the {place}. {2} passed a {thing} to",
    "While {0} and {1} were waiting at the {place}, {2} offered a {thing} to",
    "Later, {0} and {1} met at the {place}. {2} gave a {thing} to",
    "As {0} and {1} were leaving the {place}, {2} wanted to give a {thing} to",
    "Once {0} and {1} had reached the {place}, {2} brought a {thing} to",
    "Yesterday, {0} and {1} spent an hour at the {place}. {2} handed a {thing} to",
    "Before {0} and {1} drove to the {place}, {2} gave a {thing} to",
    "Today, {0} and {1} stopped by the {place}, and {2} decided to hand a {thing} to",
    "Since {0} and {1} were both at the {place}, {2} showed a {thing} to",
    "On Monday, {0} and {1} visited the {place}. {2} gave a {thing} to",
)
NAMES = (
    "Adam Alan Alex Alice Amy Andrew Anna Anne Ben Bill Bob Brian Carl Charles Chris Claire Daniel "
    "David Edward Elizabeth Emily Emma Eric Frank Fred Gary George Grace Harry Helen Henry Ian "
    "Jack James Jane Jason Jim Joe John Joseph Julia Karen Kate Kevin Laura Lisa Louis Lucy Luke "
    "Margaret Maria Mark Martin Mary Matthew Michael Mike Nancy Nick Oliver Patrick Paul Peter "
    "Rachel Richard Robert Rose Ruth Ryan Sam Sarah Scott Simon Steve Susan Thomas Tim Tom Victor "
    "William"
)
PLACES = "market library museum park beach station hotel church farm theater"
THINGS = "ticket book letter coin key flower cake map ball pen"
_FEWEST_NAMES, _FEWEST_WORDS = 12, 2

# Which half of the templates and of the names. One chooses heads and edges; the other tests them.
Half = Literal["choosing", "held out"]
Corruption = Literal["abc", "swap"]


class Sentence(NamedTuple):
    """One sentence, and three names that are not in it."""

    template: int
    subject_first: bool
    subject: str
    indirect: str
    strangers: tuple[str, ...]
    place: str
    thing: str

    def with_names(self, *names: str) -> str:
        """Returns its text with these three names."""
        return TEMPLATES[self.template].format(*names, place=self.place, thing=self.thing)

    def pair(self, corruption: Corruption) -> Pair:
        """Returns it beside the same with three strangers, or with IO in place of S2."""
        first = (
            (self.subject, self.indirect) if self.subject_first else (self.indirect, self.subject)
        )
        corrupt = self.strangers if corruption == "abc" else (*first, self.indirect)
        texts = self.with_names(*first, self.subject), self.with_names(*corrupt)
        return Pair(*texts, f" {self.indirect}", f" {self.subject}")


def draw(count: int, half: Half, seed: int, is_one_token: Callable[[str], bool]) -> list[Sentence]:
    """Returns sentences that take the half's templates, and both orders of the names, in turn."""
    start = int(half == "held out")
    names = _usable(NAMES, "names", _FEWEST_NAMES, is_one_token)[start::2]
    places = _usable(PLACES, "places", _FEWEST_WORDS, is_one_token)
    things = _usable(THINGS, "things", _FEWEST_WORDS, is_one_token)
    templates, rng = range(start, len(TEMPLATES), 2), np.random.default_rng([seed, start])
    sentences = []
    for number in range(count):
        subject, indirect, *strangers = rng.choice(names, 5, replace=False).tolist()
        template, words = templates[number // 2 % len(templates)], (places, things)
        place, thing = (str(rng.choice(own)) for own in words)
        sentences.append(
            Sentence(template, number % 2 == 1, subject, indirect, tuple(strangers), place, thing)
        )
    return sentences


def _usable(
    words: str, noun: str, fewest: int, is_one_token: Callable[[str], bool]
) -> Sequence[str]:
    """Returns the words that are one token, so that a template's sentences all line up."""
    if len(usable := [word for word in words.split() if is_one_token(f" {word}")]) < fewest:
        raise InputError(
            f"The study needs {fewest} {noun} that are one token each, and this model's tokenizer "
            f"has only {len(usable)} of ours. It is made for English."
        )
    return usable
