"""The changes to a board that keep it a Sudoku of the same difficulty."""

import numpy as np
from jaxtyping import Int

from hrm_jax.grids import Grids
from hrm_jax.sudoku.board import CELLS
from hrm_jax.sudoku.puzzles import Puzzles


def augment(puzzles: Grids, *, seed: int | np.random.Generator = 0) -> Puzzles:
    """Returns each puzzle under its own random symmetry.

    Digits are relabelled; bands, stacks and the lines inside each are shuffled; and half
    of the boards are transposed.
    """
    rng = np.random.default_rng(seed)
    count = len(puzzles)
    cells = 9 * _lines(rng, count)[:, :, None] + _lines(rng, count)[:, None, :]
    cells = np.where(rng.random((count, 1, 1)) < 0.5, cells.mT, cells).reshape(count, CELLS)
    digits = np.pad(1 + rng.random((count, 9)).argsort(), ((0, 0), (1, 0))).astype(np.uint8)
    return Puzzles(
        *(
            np.take_along_axis(digits, np.take_along_axis(boards, cells, axis=1), axis=1)
            for boards in (puzzles.question, puzzles.solution)
        )
    )


def _lines(rng: np.random.Generator, count: int) -> Int[np.ndarray, "count 9"]:
    """Draws orders of nine lines that keep each group of three together."""
    groups = rng.random((count, 3)).argsort()
    return (3 * groups[:, :, None] + rng.random((count, 3, 3)).argsort()).reshape(count, 9)
