"""What Sudoku and mazes share: a set of questions with solutions, and the plain scores."""

import dataclasses
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, UInt8

from hrm_jax.base import Output
from interventions.extend import known_as

MOST_PUZZLES = 10_000_000


@known_as("solution_log_prob")
def solution_log_prob(output: Output, puzzle: "Grids") -> Float[Array, ""]:
    """Returns the mean log-probability of the right token over the cells."""
    return jnp.take_along_axis(output.log_probs, puzzle.labels[:, None], -1).mean()


@dataclasses.dataclass(frozen=True, eq=False)
class Grids:
    """Square puzzles and their solutions, in row order. Index it like an array."""

    question: UInt8[np.ndarray, "*example cell"]
    solution: UInt8[np.ndarray, "*example cell"]

    vocab: ClassVar[int]
    # What is added to a cell's value to make its token. Token 0 is padding.
    token_offset: ClassVar[int]
    metrics: ClassVar[Any]
    objective: ClassVar = staticmethod(solution_log_prob)

    @property
    def tokens(self) -> Int[np.ndarray, "*example cell"]:
        """The puzzles as the model reads them."""
        return self.question.astype(np.int32) + self.token_offset

    @property
    def labels(self) -> Int[np.ndarray, "*example cell"]:
        """The solutions as tokens."""
        return self.solution.astype(np.int32) + self.token_offset

    @property
    def identifier(self) -> Int[np.ndarray, "*example"]:
        """All puzzles of a task share row 0 of the puzzle table."""
        return np.zeros(self.question.shape[:-1], np.int32)

    def __len__(self) -> int:
        return len(self.question)

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> Self:
        """Returns a subset. One index gives a set of one."""
        return type(self)(*(np.atleast_2d(x[index]) for x in (self.question, self.solution)))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(str, self.question.shape[:-1]))})"


def share_right(wrong: Bool[Array, "cell"], among: Bool[Array, "cell"] | None = None) -> Array:
    """Returns the share of all or some cells that are right; 1 if there are none."""
    among = jnp.ones_like(wrong) if among is None else among
    errors, total = (wrong & among).sum(), among.sum()
    # Spelled out at the ends, since XLA may divide by multiplying with a rounded reciprocal.
    return jnp.where(errors == 0, 1.0, (total - errors) / jnp.maximum(total, 1))
