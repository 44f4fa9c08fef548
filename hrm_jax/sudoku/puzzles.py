"""A set of Sudoku puzzles, as the examples of a sweep."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np
from jaxtyping import Int

from hrm_jax.grids import Grids
from hrm_jax.sudoku.scoring import metrics


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Puzzles(Grids):
    """Puzzles and their solutions, as digits with 0 for a blank.

    Get one from `read` or `generate`, which check the puzzles.
    """

    # Token 0 is padding, 1 is a blank, and digit d is d + 1.
    vocab: ClassVar[int] = 11
    token_offset: ClassVar[int] = 1
    metrics: ClassVar = staticmethod(metrics)

    @property
    def givens(self) -> Int[np.ndarray, "*example"]:
        """How many cells each puzzle fills in."""
        return (self.question > 0).sum(-1)

    def caption(self, example: int) -> str:
        return f"Puzzle {example}: {self.givens[example]} givens"
