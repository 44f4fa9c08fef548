"""Prompts as the arrays that a decoder reads.

A row holds the prompt, then the answer and the foil without their last tokens, then padding.
Those two are branches: each follows the prompt and cannot see the other, so one run scores both.
A set of answers has as many branches as its members need, which for single tokens is none.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from interventions import Tap
from interventions.extend import Fields

Ids = tuple[int, ...]
_PROMPT, _ANSWER, _FOIL, _PADDING, _KINDS = range(5)


class Target(NamedTuple):
    """The tokens of a continuation, and which of the scored positions predicts each.

    If any example's answer or foil is a set, all have a `member` axis before `target`.
    """

    tokens: Int[np.ndarray, "*example target"]
    rows: Int[np.ndarray, "*example target"]
    real: Bool[np.ndarray, "*example target"]


class Batch(NamedTuple):
    """One prompt, or several on a leading axis.

    Attributes:
        places: What RoPE and windows count in. Every branch goes on from the prompt's end.
        branches: 0 in the prompt, 1 in the answer, 2 in the foil and 3 in padding. The
            further branches of a set count on in fours: 5, 9, ... and 6, 10, ... Prompts that
            share a row are 4, 8, ...
        scored: The prompt's last position, then those of the branches.
        fields: The user's own numbers for each prompt, for metrics to read.
    """

    tokens: Int[np.ndarray, "*example position"]
    places: Int[np.ndarray, "*example position"]
    branches: Int[np.ndarray, "*example position"]
    scored: Int[Array, "*example scored"]
    answer: Target
    foil: Target
    fields: Fields = Fields()

    @property
    def prompt_lengths(self) -> Int[np.ndarray, "*example"]:
        """How many tokens each prompt has."""
        return (self.branches == _PROMPT).sum(-1)

    @property
    def extents(self) -> Int[np.ndarray, "*example"]:
        """How many positions come before the padding."""
        return (self.branches != _PADDING).sum(-1)

    def visible(
        self, tap: Tap, window: Int[Array, ""], both_ways: bool = False
    ) -> Bool[Array, "position key"]:
        """Says which keys each of a step's queries sees. A window of 0 sets no limit.

        With `both_ways`, a token of the prompt also sees the prompt's later tokens.
        """
        keys = jnp.arange(len(self.tokens))
        queries, places, branches = (
            tap.here(x)[:, None] for x in (keys, self.places, self.branches)
        )
        related = (self.branches == 0) | (self.branches == branches)
        in_reach = keys <= queries
        if both_ways:
            in_reach |= self.branches % _KINDS == _PROMPT
        return in_reach & related & ((window == 0) | (places - self.places < window))


def prompt_branch(number: int) -> int:
    """Returns the branch of one of several prompts in a row, which see only themselves."""
    return _PROMPT + _KINDS * (number + 1)


class Text(NamedTuple):
    """A prompt's tokens, those of its answer and foil, and how many tokens may be generated.

    Of a set, `answer` or `foil` is the first member, and the rest are in `other_answers` or
    `other_foils`.
    """

    prompt: Ids
    answer: Ids = ()
    foil: Ids = ()
    room: int = 0
    other_answers: tuple[Ids, ...] = ()
    other_foils: tuple[Ids, ...] = ()

    @classmethod
    def of(cls, prompt: Ids, answers: tuple[Ids, ...], foils: tuple[Ids, ...]) -> "Text":
        """Returns a prompt with any number of answers and foils."""
        answer, foil = (members[0] if members else () for members in (answers, foils))
        return cls(prompt, answer, foil, other_answers=answers[1:], other_foils=foils[1:])

    @property
    def answers(self) -> tuple[Ids, ...]:
        """Every member of the answer. Without an answer, there is one empty member."""
        return self.answer, *self.other_answers

    @property
    def foils(self) -> tuple[Ids, ...]:
        """The same for the foil."""
        return self.foil, *self.other_foils

    @property
    def extent(self) -> int:
        """How many positions the model reads."""
        stems = _stems(self.answers) + _stems(self.foils)
        return len(self.prompt) + self.room + sum(map(len, stems))


def batch(texts: Sequence[Text], size: int) -> Batch:
    """Lays out texts in rows of `size` positions."""
    scored = 1 + max(text.extent - len(text.prompt) - text.room for text in texts)
    longest = max(max(*map(len, text.answers + text.foils), 1) for text in texts)
    members = max(max(len(text.answers), len(text.foils)) for text in texts)

    def row(text: Text) -> Batch:
        length = len(text.prompt)
        tokens, places = [*text.prompt, *[0] * text.room], [*range(length + text.room)]
        branches = [_PROMPT] * length + [_ANSWER] * text.room
        predicting, targets = [length - 1], []
        for kind, continuations in ((_ANSWER, text.answers), (_FOIL, text.foils)):
            # Which scored position predicts the token after each start of a continuation.
            after: dict[Ids, int] = {(): 0}
            for number, stem in enumerate(_stems(continuations)):
                for depth, token in enumerate(stem):
                    after[stem[: depth + 1]] = len(predicting)
                    predicting.append(len(tokens))
                    tokens.append(token)
                    places.append(length + depth)
                    branches.append(kind + _KINDS * number)
            targets.append(target(continuations, after))
        return Batch(
            _padded(tokens, size, 0),
            _padded(places, size, 0),
            _padded(branches, size, _PADDING),
            _padded(predicting, scored, length - 1),  # type: ignore[arg-type]
            answer=targets[0],
            foil=targets[1],
        )

    def target(continuations: Sequence[Ids], after: dict[Ids, int]) -> Target:
        tokens, rows = np.zeros((2, members, longest), np.int32)
        real = np.zeros((members, longest), bool)
        for member, ids in enumerate(continuations):
            own = member, slice(len(ids))
            tokens[own], real[own] = ids, True
            rows[own] = [after[ids[:depth]] for depth in range(len(ids))]
        return Target(tokens, rows, real) if members > 1 else Target(tokens[0], rows[0], real[0])

    return jax.tree.map(lambda *rows: np.stack(rows), *map(row, texts))


def _stems(continuations: Sequence[Ids]) -> list[Ids]:
    """Returns the branches that score some continuations. One serves all that it starts with."""
    stems = sorted({ids[:-1] for ids in continuations if len(ids) > 1})
    pairs = itertools.pairwise([*stems, ()])
    return [stem for stem, following in pairs if following[: len(stem)] != stem]


def _padded(values: Sequence[int], size: int, filler: int) -> Int[np.ndarray, "size"]:
    return np.array([*values, *[filler] * (size - len(values))], np.int32)
