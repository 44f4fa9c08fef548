"""Scores one answer to one puzzle."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from hrm_jax.base import Output
from hrm_jax.grids import Grids, share_right
from hrm_jax.sudoku.board import UNITS, UNITS_OF_CELL
from interventions import Labelled
from interventions.extend import known_as


def answer(output: Output) -> Int[Array, "81"]:
    """Returns the likeliest digit in each cell, or 0 where that is a blank or padding."""
    return jnp.maximum(output.logits.argmax(-1) - 1, 0)


def in_violation(board: Int[Any, "*board 81"]) -> Bool[Any, "*board 3 81"]:
    """Says which cells hold a digit that recurs in their row, in their column and in their box."""
    own = board[..., None, :]
    return ((board[..., UNITS[UNITS_OF_CELL]] == own[..., None]).sum(-1) > 1) & (own > 0)


@known_as("sudoku")
def metrics(
    output: Output, puzzle: Grids, unedited: Output, reference: Output | None = None
) -> dict[str, Array | Labelled]:
    """Returns the standard metrics, and the board itself as `answer`."""
    board = answer(output)
    wrong, given = board != puzzle.solution, puzzle.question > 0
    others = {"hamming_to_unedited": unedited}
    others |= {} if reference is None else {"hamming_to_reference": reference}
    return {
        "cell_accuracy": share_right(wrong),
        "solved": ~wrong.any(),
        "blank_accuracy": share_right(wrong, jnp.asarray(~given)),
        "hamming": wrong.sum(),
        **{name: (board != answer(other)).sum() for name, other in others.items()},
        "violations": in_violation(board).sum(),
        "givens_overwritten": (wrong & given).sum(),
        "answer": Labelled(board.astype(jnp.int8), ("cell",)),
    }
