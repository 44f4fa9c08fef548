"""Finds puzzles in text: one to a line among other fields, or as nine-line grids."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hrm_jax.files import LineError
from hrm_jax.sudoku.board import CELLS

_SEPARATORS = re.compile(r"""[\s,;:|/!"'=()\[\]{}\u2500-\u257f]+""")
_BOARD = re.compile(r"[0-9.]+")
# A row of a spreadsheet: nine fields that each hold one digit or nothing.
_SHEET_ROW = re.compile(r' *"?([0-9.]?)"? *' + r'[,;\t] *"?([0-9.]?)"? *' * 8)
# A board as a spreadsheet shows a number: with an exponent, decimals or thousands.
_NUMBER = re.compile(r"\d[eE]\+?[5-8]\d\b|\d{70}\.00?\b|\d([.,]\d{3}){22}")
_PUZZLE_COLUMNS = {"question", "puzzle", "quizzes"}
# No name or number that stands beside a puzzle is this long.
_LIKE_A_BOARD = 40


class Entry(NamedTuple):
    """A puzzle's first line, its 81 characters, and its solution's if the text gives one."""

    line: int
    question: str
    solution: str | None


def entries(lines: Iterable[tuple[int, str]]) -> Iterator[Entry]:
    """Yields the puzzles in numbered lines, in order.

    Comments, empty rows and rules are skipped anywhere, and so are titles above the first
    puzzle or between grids. Anything else is refused: dropping it would renumber the rest.
    """
    grids = _Grids()
    titles: set[str] = set()
    in_table = False
    for number, raw in lines:
        # This also undoes a word processor's "…" and no-break spaces.
        line = unicodedata.normalize("NFKC", raw).strip("\r\n\ufeff")
        fields = [field for field in _SEPARATORS.split(line) if field]
        if not fields or _is_comment(line, fields) or _is_rule(line):
            grids.gap()
        elif entry := _one_line(number, line, fields):
            yield from grids.close()
            in_table = True
            yield entry
        elif row := _grid_row(line, fields):
            yield from grids.add(number, row)
        elif line in titles or (not in_table and _is_title(fields)):
            grids.expect_whole()
            titles.add(line)
            in_table |= _is_header(line)
        else:
            raise LineError(number, _why_not(line, fields))
    yield from grids.close()


def _is_comment(line: str, fields: list[str]) -> bool:
    numbered_puzzle = re.fullmatch(r"#\d{1,9}", fields[0]) and CELLS in map(len, fields)
    return line.startswith("//") or (fields[0].startswith("#") and not numbered_puzzle)


def _is_rule(line: str) -> bool:
    return not re.search(r"[^\W_]|\.\s*\.", line) and bool(re.search(r"[-=_*+`]{3}", line))


def _is_title(fields: list[str]) -> bool:
    has_word = any(re.search(r"[^\W\d_xX]{2}", field) for field in fields)
    return has_word and not any(len(f) == CELLS or _mostly_cells(f, 15) for f in fields)


def _is_header(line: str) -> bool:
    columns = {column.strip(" \"'").lower() for column in re.split(r"[,;\t|]", line)} - {""}
    return len(columns) > 1 and bool(columns & _PUZZLE_COLUMNS)


def _mostly_cells(field: str, length: int) -> bool:
    """Says whether a field is at least this long, and digits or blanks but for a few slips."""
    return len(field) >= length and len(re.findall(r"[0-9.]", field)) >= 0.9 * len(field)


def _joined(fields: list[str], cells: int) -> str | None:
    """Joins fields that are `cells` cells written in even groups, and nothing else."""
    text = "".join(fields)
    even = len(text) == cells and len(set(map(len, fields))) == 1
    return text if even and _BOARD.fullmatch(text) else None


def _one_line(number: int, line: str, fields: list[str]) -> Entry | None:
    boards = []
    for field in [spread] if (spread := _joined(fields, CELLS)) else fields:
        if len(field) == CELLS and _BOARD.fullmatch(field):
            boards.append(field.replace(".", "0"))
        elif _mostly_cells(field, _LIKE_A_BOARD):
            raise LineError(number, _why_not(line, [field]))
    if not boards:
        return None
    # The puzzle is the one with blanks, whichever column it is in.
    question, *solutions = sorted(boards, key=lambda board: "0" not in board)
    if len(solutions) > 1 or any("0" in solution for solution in solutions):
        raise LineError(
            number,
            f"it has {len(boards)} boards that are not a puzzle and its full solution. "
            "Keep one puzzle to a line.",
        )
    if not solutions and "0" not in question:
        others = [field for field in fields if field != question]
        lost = _NUMBER.search(line) or any(len(field) >= _LIKE_A_BOARD for field in others)
        raise LineError(
            number, _why_not(line, others) if lost else "it has a solution but no puzzle."
        )
    return Entry(number, question, solutions[0] if solutions else None)


def _grid_row(line: str, fields: list[str]) -> str | None:
    if match := _SHEET_ROW.fullmatch(line):
        return "".join(cell or "0" for cell in match.groups()).replace(".", "0")
    row = _joined(fields, 9)
    return row and row.replace(".", "0")


def _why_not(line: str, fields: list[str]) -> str:
    longest = max(fields, key=len)
    if _NUMBER.search(line):
        return (
            "a spreadsheet has turned a board into a number, which loses digits. "
            'Import the original with that column as text, or write blanks as ".".'
        )
    if len(longest) >= _LIKE_A_BOARD and (stranger := re.search(r"[^0-9.]", longest)):
        return (
            f"{stranger[0]!r} at character {stranger.start() + 1} of the board is not a cell. "
            'Use 1 to 9, and "." or 0 for a blank.'
        )
    if len(longest) >= _LIKE_A_BOARD:
        hint = " Were its leading zeros dropped?" * (len(longest) < CELLS and "0" in longest)
        return f"the board has {len(longest)} cells, not 81.{hint}"
    return (
        f"{line.strip()[:40]!r} is neither a puzzle of 81 cells nor a row of 9, with "
        '"." or 0 for a blank. If it is a comment, start it with #.'
    )


class _Grids:
    """Collects rows into grids. A full grid that follows a puzzle is its solution."""

    def __init__(self) -> None:
        self._rows: list[str] = []
        self._first = 0
        self._uneven: tuple[int, int] | None = None
        self._waiting: Entry | None = None

    def add(self, number: int, row: str) -> Iterator[Entry]:
        self._first = self._first if self._rows else number
        self._rows.append(row)
        if len(self._rows) < 9:
            return
        board, self._rows = "".join(self._rows), []
        waiting, self._waiting = self._waiting, None
        if "0" in board:
            self._waiting = Entry(self._first, board, None)
            if waiting:
                yield waiting
        elif waiting:
            yield waiting._replace(solution=board)
        else:
            raise LineError(self._first, "this grid is full, and follows no puzzle.")

    def gap(self) -> None:
        """Notes the first gap that is not between bands: if rows are missing, it is there."""
        if len(self._rows) % 3 and not self._uneven:
            self._uneven = self._first, len(self._rows)

    def expect_whole(self) -> None:
        if self._rows:
            first, rows = self._uneven or (self._first, len(self._rows))
            raise LineError(
                first,
                f"the grid that starts here has {rows} rows, not 9. "
                "A row without givens must be written out as dots or zeros.",
            )

    def close(self) -> Iterator[Entry]:
        self.expect_whole()
        if self._waiting:
            yield self._waiting
        self._waiting = None
