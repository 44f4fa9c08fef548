"""Reads and writes puzzle files, and refuses puzzles that are not proper Sudoku."""

import dataclasses
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Bool

from hrm_jax import columns, files
from hrm_jax.sudoku import solver, text
from hrm_jax.sudoku.board import CELLS, UNIT_KINDS, UNITS, Boards, to_text
from hrm_jax.sudoku.puzzles import Puzzles

BUNDLED = Path(__file__).parents[1] / "bundled" / "puzzles.csv"
# No Sudoku with fewer has a single solution (McGuire, Tugemann and Civario, 2012).
_FEWEST_POSSIBLE = 17


def read(
    path: str | os.PathLike[str],
    limit: int | None = None,
    *,
    split: Literal["train", "test"] = "test",
    check_unique: bool = True,
    keep: str | Sequence[str] = (),
) -> Puzzles:
    """Reads puzzles in file order, solving those that come without a solution.

    Args:
        path: A text file with a puzzle to a line (such as the sudoku-extreme CSV) or with
            nine-line grids; a folder that upstream's builder made; or "bundled".
        limit: Read no more than this many.
        split: Which part of a built folder to read, unless `path` is one of them.
        check_unique: Whether to search for a second solution where the file gives one.
        keep: Further columns of a file with a header, to carry as fields.

    Raises:
        InputError: A puzzle is malformed, or does not have exactly one solution.
    """
    source = BUNDLED if path == "bundled" else Path(path).expanduser()
    with files.reading(path, limit) as most:
        if source.is_dir():
            tokens = files.built_tokens(source, split, most, lowest=(1, 2), highest=10, cells=CELLS)
            puzzles = Puzzles(*(boards - np.uint8(1) for boards in tokens))
            noun, numbers = "example", list(range(len(puzzles)))
        else:
            noun, (puzzles, numbers) = "line", _read_text(source, most)
        files.check_count(len(puzzles))
        puzzles = _solved(puzzles, noun, np.array(numbers), check_unique)
        return dataclasses.replace(puzzles, fields=columns.read(source, numbers, keep))


def to_csv(puzzles: Puzzles) -> str:
    """Returns the text of a `question,answer` file."""
    rows = zip(map(to_text, puzzles.question), map(to_text, puzzles.solution), strict=True)
    return "question,answer\n" + "".join(f"{question},{answer}\n" for question, answer in rows)


def _read_text(path: Path, most: int) -> tuple[Puzzles, list[int]]:
    """Returns the puzzles, with all zeros for a missing solution, and their lines."""
    numbers, digits = [], bytearray()
    for line, question, solution in itertools.islice(text.entries(files.lines_of(path)), most):
        numbers.append(line)
        digits += (question + (solution or "0" * CELLS)).encode()
    boards = np.frombuffer(digits, np.uint8).reshape(-1, 2, CELLS) - np.uint8(ord("0"))
    return Puzzles(boards[:, 0], boards[:, 1]), numbers


def _solved(puzzles: Puzzles, noun: str, numbers: np.ndarray, check_unique: bool) -> Puzzles:
    """Returns the puzzles with their solutions, or raises one error for all that are wrong."""
    question, claimed = puzzles.question, puzzles.solution
    given = claimed.any(axis=1)
    repeats = _repeats(question).any(axis=1)
    sparse = puzzles.givens < _FEWEST_POSSIBLE
    searched = ~repeats & ~sparse & (check_unique | ~given)
    count, solution = np.ones(len(puzzles), int), claimed.copy()
    count[searched], solution[searched] = solver.solve(question[searched])
    misfit = ((question > 0) & (question != claimed)).any(axis=1) | _repeats(claimed).any(axis=1)
    faults = {
        f"contradictory: {_first_repeat(question[repeats])}": repeats,
        "contradictory: there is no solution": count == 0,
        "ambiguous: there is more than one solution": count == 2,
        f"ambiguous: fewer than {_FEWEST_POSSIBLE} givens cannot fix a solution": sparse & ~repeats,
        "the solution given does not solve the puzzle": given & misfit & ~repeats,
        "too slow to settle: the search gave up": count == solver.GAVE_UP,
    }
    files.refuse_faults("every puzzle must have exactly one solution", noun, numbers, faults)
    return Puzzles(question, solution)


def _repeats(boards: Boards) -> Bool[np.ndarray, "board 27"]:
    """Says which units of each board hold a digit twice."""
    bits = np.array([0, *solver.BIT_OF_DIGIT[1:]], np.uint16)
    return solver.seen_in_units(bits[boards.T])[1].T > 0


def _first_repeat(boards: Boards) -> str:
    if not len(boards):
        return ""
    unit = int(_repeats(boards[:1])[0].argmax())
    digit = np.bincount(boards[0, UNITS[unit]], minlength=10)[1:].argmax() + 1
    first = ", in the first" if len(boards) > 1 else ""
    return f"a digit repeats ({digit} in {UNIT_KINDS[unit // 9]} {unit % 9 + 1}{first})"
