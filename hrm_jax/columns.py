"""The further columns of a CSV file of puzzles, such as a rating, as their fields."""

import csv
import itertools
from collections.abc import Sequence
from pathlib import Path

from hrm_jax.files import LineError, lines_of
from interventions import InputError
from interventions.extend import Fields, from_cells

_SEPARATORS = ",;\t|"


def read(path: Path, lines: Sequence[int], keep: str | Sequence[str]) -> Fields:
    """Returns some named columns of the lines on which puzzles were found."""
    if not (names := [keep] if isinstance(keep, str) else list(keep)):
        return Fields()
    if not path.is_file():
        raise InputError(f"it is a folder, so it has no column {names[0]!r}.")
    text = dict(itertools.islice(lines_of(path), max(lines)))
    header, separator = _header([text[number] for number in range(1, min(lines))], names)
    rows = [_cells(text[number], separator) for number in lines]
    for number, row in zip(lines, rows, strict=True):
        if len(row) != len(header):
            raise LineError(number, f"it has {len(row)} fields and the header has {len(header)}.")
        if empty := [name for name in names if not row[header.index(name.lower())]]:
            raise LineError(number, f"it has an empty {empty[0]}. Give every row one.")
    columns = {name: [row[header.index(name.lower())] for row in rows] for name in names}
    return Fields.of({name: from_cells(cells) for name, cells in columns.items()}, len(rows))


def _header(above: Sequence[str], names: Sequence[str]) -> tuple[list[str], str]:
    """Returns the columns and separator of the last line above the puzzles that has these names."""
    for line, separator in itertools.product(reversed(above), _SEPARATORS):
        header = [cell.lower() for cell in _cells(line, separator)]
        if all(header.count(name.lower()) == 1 for name in names):
            return header, separator
    raise InputError(f"no header above the puzzles names {', '.join(map(repr, names))}, once each.")


def _cells(line: str, separator: str) -> list[str]:
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in row]
