"""A board as the terminal and the report show it: each cell's mark, and what kind it is."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Integer

from hrm_jax import maze, sudoku
from hrm_jax.grids import Grids
from hrm_jax.sudoku.scoring import in_violation

Answer = Integer[np.ndarray, "cell"]
_MAZE_MARKS = np.array(list("?# SGo"))


class Cell(NamedTuple):
    """A digit or a maze's character, and its style. A given that the model changed is "wrong"."""

    mark: str
    kind: str


class Board(NamedTuple):
    """A square of cells in row order."""

    caption: str
    cells: list[Cell]
    is_maze: bool = False

    @property
    def side(self) -> int:
        """Cells in a row."""
        return math.isqrt(len(self.cells))


def key(puzzles: Grids) -> str:
    """Says how to read the boards of `answer`."""
    if isinstance(puzzles, maze.Mazes):
        return (
            "Walls are dark, S and G green, and the path blue. A cell that differs from the given "
            "solution is red with a cross, or has a red dot if the answer leaves it off the path."
        )
    return "Givens are bold on grey. Wrong digits are underlined, white on red."


def question(puzzles: Grids, example: int) -> Board:
    """Returns a puzzle as it is set."""
    cells = puzzles.question[example]
    if isinstance(puzzles, sudoku.Puzzles):
        caption = f"Puzzle {example}: {puzzles.givens[example]} givens"
        return _board(puzzles, caption, cells, np.where(cells, "given", "blank"))
    return _board(puzzles, f"Maze {example}", cells, _maze_kinds(cells))


def answer(puzzles: Grids, example: int, cells: Answer, label: str) -> Board:
    """Returns an answer to a puzzle, marked against its solution."""
    wrong = cells != puzzles.solution[example]
    if isinstance(puzzles, maze.Mazes):
        missed = (cells == maze.OPEN) & (puzzles.solution[example] == maze.PATH)
        kinds = np.select([missed, wrong], ["missed", "wrong"], _maze_kinds(cells))
    else:
        kinds = np.select([wrong, puzzles.question[example] > 0], ["wrong", "given"], "right")
    verdict = f"{wrong.sum()} wrong" if wrong.any() else "solved"
    return _board(puzzles, f"{label}: {verdict}", cells, kinds)


def by_rules(puzzles: Grids, example: int, cells: Answer, before: Answer, label: str) -> Board:
    """Returns a Sudoku answer marked by the rules, and by what changed since `before`."""
    board = answer(puzzles, example, cells, label)
    if board.is_maze:
        return board
    broken = np.asarray(in_violation(cells)).any(0)
    clue = (puzzles.question[example] > 0) & (cells == puzzles.question[example])
    kinds = np.select([clue, broken], ["clue", "violation"], "fits")
    changed = np.where(cells != before, " changed", "")
    return _board(puzzles, board.caption, cells, np.char.add(kinds, changed))


def _maze_kinds(cells: Answer) -> np.ndarray:
    return np.array(["wrong", "wall", "blank", "end", "end", "path"])[cells]


def _board(puzzles: Grids, caption: str, cells: Answer, kinds: np.ndarray) -> Board:
    is_maze = isinstance(puzzles, maze.Mazes)
    marks = _MAZE_MARKS[cells] if is_maze else np.where(cells, cells.astype(str), "")
    return Board(caption, list(map(Cell, marks.tolist(), kinds.tolist())), is_maze)
