"""Prompts as the arrays that a decoder reads.

A row holds the prompt, then the answer and the foil without their last tokens, then padding.
Those two are branches: each follows the prompt and cannot see the other, so one run scores both.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from interventions import Tap

Ids = tuple[int, ...]


class Target(NamedTuple):
    """The tokens of a continuation, and which of the scored positions predicts each."""

    tokens: Int[np.ndarray, "*example target"]
    rows: Int[np.ndarray, "*example target"]
    real: Bool[np.ndarray, "*example target"]


class Batch(NamedTuple):
    """One prompt, or several on a leading axis.

    Attributes:
        places: What RoPE and windows count in. Both branches go on from the prompt's end.
        branches: 0 in the prompt, 1 in the answer, 2 in the foil and 3 in padding.
        scored: The prompt's last position, then those of the branches.
    """

    tokens: Int[np.ndarray, "*example position"]
    places: Int[np.ndarray, "*example position"]
    branches: Int[np.ndarray, "*example position"]
    scored: Int[Array, "*example scored"]
    answer: Target
    foil: Target

    def visible(self, tap: Tap, window: Int[Array, ""]) -> Bool[Array, "position key"]:
        """Says which keys each of a step's queries sees. A window of 0 sets no limit."""
        keys = jnp.arange(len(self.tokens))
        queries, places, branches = (
            tap.here(x)[:, None] for x in (keys, self.places, self.branches)
        )
        related = (self.branches == 0) | (self.branches == branches)
        return (keys <= queries) & related & ((window == 0) | (places - self.places < window))


class Text(NamedTuple):
    """A prompt's tokens, those of its answer and foil, and how many tokens may be generated."""

    prompt: Ids
    answer: Ids = ()
    foil: Ids = ()
    room: int = 0

    @property
    def branches(self) -> tuple[Ids, Ids, Ids]:
        """What the model reads."""
        return self.prompt, self.answer[:-1] + (0,) * self.room, self.foil[:-1]


def batch(texts: Sequence[Text], size: int) -> Batch:
    """Lays out texts in rows of `size` positions."""
    scored = 1 + max(len(text.answer[:-1] + text.foil[:-1]) for text in texts)
    longest = max(max(len(text.answer), len(text.foil), 1) for text in texts)

    def row(text: Text) -> Batch:
        length, answer, foil = map(len, text.branches)
        places = [*range(length + answer), *range(length, length + foil)]
        branches = [0] * length + [1] * answer + [2] * foil
        predicting = range(length - 1, len(places) - text.room)
        return Batch(
            _padded(sum(text.branches, ()), size, 0),
            _padded(places, size, 0),
            _padded(branches, size, 3),
            _padded(predicting, scored, length - 1),  # type: ignore[arg-type]
            target(text.answer, 0),
            target(text.foil, answer),
        )

    def target(tokens: Ids, before: int) -> Target:
        rows = [0, *range(before + 1, before + len(tokens))]
        real = np.arange(longest) < len(tokens)
        return Target(_padded(tokens, longest, 0), _padded(rows, longest, 0), real)

    return jax.tree.map(lambda *rows: np.stack(rows), *map(row, texts))


def _padded(values: Sequence[int], size: int, filler: int) -> Int[np.ndarray, "size"]:
    return np.array([*values, *[filler] * (size - len(values))], np.int32)
