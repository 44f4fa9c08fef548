"""A board as the terminal and the report show it: each cell's mark, and what kind it is."""

import math
from typing import NamedTuple

import numpy as np

from hrm_jax import sudoku, tasks
from hrm_jax.grids import Grids
from hrm_jax.sudoku.scoring import in_violation
from hrm_jax.task import Answer


class Cell(NamedTuple):
    """A character, and its classes in a page. A given that the model changed is "wrong"."""

    mark: str
    kind: str


class Board(NamedTuple):
    """A square of cells in row order, drawn in a task's `style`."""

    caption: str
    cells: list[Cell]
    style: str

    @property
    def side(self) -> int:
        """Cells in a row."""
        return math.isqrt(len(self.cells))


def key(puzzles: Grids) -> str:
    """Says how to read the boards of `answer`."""
    return tasks.of_puzzles(puzzles).key


def question(puzzles: Grids, example: int) -> Board:
    """Returns a puzzle as it is set."""
    return _board(puzzles, puzzles.caption(example), *_drawn(puzzles, example, None))


def answer(puzzles: Grids, example: int, cells: Answer, label: str) -> Board:
    """Returns an answer to a puzzle, marked against its solution."""
    marks, kinds = _drawn(puzzles, example, cells)
    wrong = sum("wrong" in kind or "missed" in kind for kind in kinds)
    return _board(puzzles, f"{label}: {f'{wrong} wrong' if wrong else 'solved'}", marks, kinds)


def by_rules(puzzles: Grids, example: int, cells: Answer, before: Answer, label: str) -> Board:
    """Returns a Sudoku answer marked by the rules, and by what changed since `before`."""
    board = answer(puzzles, example, cells, label)
    if not isinstance(puzzles, sudoku.Puzzles):
        return board
    broken = np.asarray(in_violation(cells)).any(0)
    clue = (puzzles.question[example] > 0) & (cells == puzzles.question[example])
    kinds = np.select([clue, broken], ["clue", "violation"], "fits")
    changed = np.where(cells != before, " changed", "")
    marks = np.array([cell.mark for cell in board.cells])
    return _board(puzzles, board.caption, marks, np.char.add(kinds, changed))


def _drawn(puzzles: Grids, example: int, cells: Answer | None) -> tuple[np.ndarray, np.ndarray]:
    return tasks.of_puzzles(puzzles).draw(puzzles[example], cells)


def _board(puzzles: Grids, caption: str, marks: np.ndarray, kinds: np.ndarray) -> Board:
    cells = list(map(Cell, marks.tolist(), kinds.tolist()))
    return Board(caption, cells, tasks.of_puzzles(puzzles).style)
