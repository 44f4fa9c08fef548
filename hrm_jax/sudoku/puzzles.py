"""A set of Sudoku puzzles, as the examples of a sweep."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Int

from hrm_jax.sudoku.board import Boards
from hrm_jax.sudoku.scoring import metrics, solution_log_prob


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Puzzles:
    """Puzzles and their solutions, as digits with 0 for a blank.

    Get one from `read` or `generate`, which check the puzzles. Index it like an array.
    """

    question: Boards
    solution: Boards

    # Token 0 is padding, 1 is a blank, and digit d is d + 1.
    vocab: ClassVar[int] = 11
    metrics: ClassVar = staticmethod(metrics)
    objective: ClassVar = staticmethod(solution_log_prob)

    @property
    def tokens(self) -> Int[np.ndarray, "*example 81"]:
        """The puzzles as the model reads them."""
        return self.question.astype(np.int32) + 1

    @property
    def labels(self) -> Int[np.ndarray, "*example 81"]:
        """The solutions as tokens."""
        return self.solution.astype(np.int32) + 1

    @property
    def identifier(self) -> Int[np.ndarray, "*example"]:
        """All Sudoku puzzles share row 0 of the puzzle table."""
        return np.zeros(self.question.shape[:-1], np.int32)

    @property
    def givens(self) -> Int[np.ndarray, "*example"]:
        """How many cells each puzzle fills in."""
        return (self.question > 0).sum(-1)

    def __len__(self) -> int:
        return len(self.question)

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> "Puzzles":
        """Returns a subset. One index gives a set of one."""
        return Puzzles(*(np.atleast_2d(boards[index]) for boards in (self.question, self.solution)))

    def __repr__(self) -> str:
        return f"Puzzles({', '.join(map(str, self.question.shape[:-1]))})"
