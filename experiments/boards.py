"""A board as the terminal and the report show it: each digit, and whether it is right."""

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Integer

from hrm_jax import sudoku


class Cell(NamedTuple):
    """A digit, or 0 for none. A given that the model changed is "wrong"."""

    digit: int
    kind: Literal["given", "right", "wrong", "blank"]


class Board(NamedTuple):
    """81 cells in row order."""

    caption: str
    cells: list[Cell]


def question(puzzles: sudoku.Puzzles, example: int) -> Board:
    """Returns a puzzle as it is set."""
    cells = [Cell(digit, "given" if digit else "blank") for digit in puzzles.question[example]]
    return Board(f"Puzzle {example}: {puzzles.givens[example]} givens", cells)


def answer(
    puzzles: sudoku.Puzzles, example: int, digits: Integer[np.ndarray, "81"], label: str
) -> Board:
    """Returns an answer to a puzzle, marked against its solution."""
    wrong = digits != puzzles.solution[example]
    kinds = np.where(wrong, "wrong", np.where(puzzles.question[example] > 0, "given", "right"))
    verdict = f"{wrong.sum()} wrong" if wrong.any() else "solved"
    return Board(f"{label}: {verdict}", list(map(Cell, digits.tolist(), kinds.tolist())))
