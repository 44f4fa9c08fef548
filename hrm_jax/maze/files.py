"""Reads and writes maze files, and refuses mazes that have no way through."""

import dataclasses
import itertools
import math
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from hrm_jax import columns, files
from hrm_jax.maze.mazes import Mazes
from hrm_jax.maze.paths import CHARACTERS, END, OPEN, PATH, START, WALL, Maze, solve
from interventions import InputError

# A space is an open cell, so it never separates fields and is never trimmed.
_SEPARATORS = re.compile(r"""[,;\t|"']""")
_BOARD = re.compile(r"(?=.*[sg])[# sgo]{9,}", re.IGNORECASE)
_TOKENS = bytes.maketrans(CHARACTERS.lower().encode(), bytes(range(1, 6)))


def read(
    path: str | os.PathLike[str],
    limit: int | None = None,
    *,
    split: Literal["train", "test"] = "test",
    keep: str | Sequence[str] = (),
) -> Mazes:
    """Reads mazes in file order, solving those that come without a solution.

    Args:
        path: A text file with a maze to a line, such as upstream's CSV; or a folder that
            upstream's builder made.
        limit: Read no more than this many.
        split: Which part of a built folder to read, unless `path` is one of them.
        keep: Further columns of a file with a header, to carry as fields.
    """
    source = Path(path).expanduser()
    with files.reading(path, limit) as most:
        if source.is_dir():
            tokens = files.built_tokens(source, split, most, lowest=(1, 1), highest=5, cells=None)
            if math.isqrt(cells := tokens[0].shape[1]) ** 2 != cells:
                raise InputError(f"its rows have {cells} tokens, which do not make a square.")
            noun, rows = "example", list(zip(itertools.count(), *tokens))
        else:
            noun, rows = "line", list(itertools.islice(_entries(source), most))
        files.check_count(len(rows))
        numbers, question, solution = map(np.array, zip(*rows, strict=True))
        mazes = _solved(Mazes(question, solution), noun, numbers)
        return dataclasses.replace(mazes, fields=columns.read(source, numbers.tolist(), keep))


def to_csv(mazes: Mazes) -> str:
    """Returns the text of a `question,answer` file. Quotes keep the spaces at a maze's ends."""
    text = np.array(list("?" + CHARACTERS))
    rows = zip(text[mazes.question], text[mazes.solution], strict=True)
    return "question,answer\n" + "".join(f'"{"".join(q)}","{"".join(a)}"\n' for q, a in rows)


def _entries(path: Path) -> Iterator[tuple[int, Maze, Maze]]:
    """Yields each maze's line, its tokens, and its solution's, or zeros if it has none."""
    cells, titles = None, set()
    for number, raw in files.lines_of(path):
        line = unicodedata.normalize("NFKC", raw).strip("\r\n\ufeff")
        if not (fields := [field for field in _SEPARATORS.split(line) if field.strip()]):
            continue
        boards = [field.lower() for field in fields if _BOARD.fullmatch(field)]
        if broken := [f for f in fields if f.count("#") > 2 and not _BOARD.fullmatch(f)]:
            stranger = re.search(r"[^# sgo]", broken[0], re.IGNORECASE)
            if boards or cells or not re.search(r"[^\W\dsgoSGO]{2}", line):
                problem = f"{stranger[0]!r} is not a cell" if stranger else "it is not a whole maze"
                raise files.LineError(number, f"{problem}. Write a maze on one line, in '# SGo'.")
        if not boards:
            # Titles stand above the first maze, and a header may come again.
            if cells and line not in titles and not line.startswith(("# ", "//")):
                raise files.LineError(number, f"{line.strip()[:40]!r} holds no maze.")
            titles.add(line)
            continue
        for board in boards:
            if len(board) != (cells or math.isqrt(len(board)) ** 2):
                wanted = f"{cells} like the first" if cells else "a square number"
                raise files.LineError(
                    number,
                    f"a maze has {len(board)} cells, not {wanted}. A space is an open cell: "
                    "were some trimmed, or added beside a separator?",
                )
            cells = len(board)
        # The question is the one without a path, whichever column it is in.
        question, *solutions = sorted(boards, key=lambda board: "o" in board)
        if len(solutions) > 1:
            raise files.LineError(number, f"it has {len(boards)} mazes. Keep one to a line.")
        tokens = [
            np.frombuffer(b.encode().translate(_TOKENS), np.uint8) for b in (question, *solutions)
        ]
        yield number, tokens[0], tokens[1] if solutions else np.zeros_like(tokens[0])


def _solved(mazes: Mazes, noun: str, numbers: np.ndarray) -> Mazes:
    question, claimed = mazes.question, mazes.solution
    given = np.asarray(claimed.any(axis=1))
    ends = ((question == START).sum(1) == 1) & ((question == END).sum(1) == 1)
    marked = (question == PATH).any(axis=1)
    misfit = given & (np.where(claimed == PATH, OPEN, claimed) != question).any(axis=1)
    # A given solution is followed through its own path alone.
    walked = np.where(given[:, None] & (claimed == OPEN), WALL, question).astype(np.uint8)
    found = [solve(maze) for maze in walked]
    blocked = np.array([path is None for path in found]) & ends
    faults = {
        "it does not have one S and one G": ~ends,
        "it has a solution but no question": marked,
        "there is no path": blocked & ~given,
        "the solution given is of another maze": misfit & ~marked,
        "the solution given does not join S to G": blocked & given & ~misfit,
    }
    files.refuse_faults("every maze must have a way from S to G", noun, numbers, faults)
    return Mazes(question, np.where(given[:, None], claimed, np.array(found)))
