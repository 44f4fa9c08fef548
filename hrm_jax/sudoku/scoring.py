"""Scores one answer to one puzzle."""

from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from hrm_jax.base import Output
from hrm_jax.sudoku.board import CELLS, UNITS
from interventions import Labelled

if TYPE_CHECKING:
    from hrm_jax.sudoku.puzzles import Puzzles


def answer(output: Output) -> Int[Array, "81"]:
    """Returns the likeliest digit in each cell, or 0 where that is a blank or padding."""
    return jnp.maximum(output.logits.argmax(-1) - 1, 0)


def violations(board: Int[Array, "81"]) -> Int[Array, ""]:
    """Counts cells whose digit recurs in a unit, once for each such unit: a pair scores 2."""
    units = board[UNITS]
    recurs = (units[:, :, None] == units[:, None, :]).sum(-1) > 1
    return (recurs & (units > 0)).sum()


def solution_log_prob(output: Output, puzzle: "Puzzles") -> Float[Array, ""]:
    """Returns the mean log-probability of the right digit over the cells."""
    return jnp.take_along_axis(output.log_probs, puzzle.labels[:, None], -1).mean()


def metrics(output: Output, puzzle: "Puzzles", unedited: Output) -> dict[str, Array | Labelled]:
    """Returns the standard metrics, and the board itself as `answer`."""
    board = answer(output)
    wrong, given = board != puzzle.solution, puzzle.question > 0
    return {
        "cell_accuracy": _share_right(wrong.sum(), CELLS),
        "solved": ~wrong.any(),
        "blank_accuracy": _share_right((wrong & ~given).sum(), (~given).sum()),
        "hamming": wrong.sum(),
        "hamming_to_unedited": (board != answer(unedited)).sum(),
        "violations": violations(board),
        "givens_overwritten": (wrong & given).sum(),
        "answer": Labelled(board.astype(jnp.int8), ("cell",)),
    }


def _share_right(wrong: Int[Array, ""], total: int | Int[Array, ""]) -> Array:
    # Spelled out at the ends, since XLA may divide by multiplying with a rounded reciprocal.
    return jnp.where(wrong == 0, 1.0, (total - wrong) / jnp.maximum(total, 1))
