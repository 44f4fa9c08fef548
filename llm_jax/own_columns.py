"""A file's further columns, which become the fields of its prompts."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from interventions import InputError
from interventions.extend import Fields, from_cells
from llm_jax.refusals import for_every_row
from llm_jax.tables import Cell, Table

Names = str | Sequence[str]


class OwnColumnError(InputError):
    """A file is sound as pairs or prompts, and a further column is at fault."""


@dataclasses.dataclass(frozen=True)
class OwnColumns:
    """The further columns to read.

    Attributes:
        wanted: The names of the fields.
        text: Those that stay text, even if they look like numbers.
        sides: Prefixes of columns that may together stand for a field, one for each prompt.
        required: Whether a file that lacks a field is refused.
    """

    wanted: tuple[str, ...]
    text: tuple[str, ...]
    sides: tuple[str, ...]
    required: bool = True

    @classmethod
    def of(cls, keep: Names, positions: Names, sides: tuple[str, ...] = ()) -> "OwnColumns":
        """Checks the arguments of `read_pairs` that name the columns."""
        kept, text = ((x,) if isinstance(x, str) else tuple(x) for x in (keep, positions))
        if wrong := [name for name in (*kept, *text) if not isinstance(name, str) or not name]:
            raise InputError(f"keep and positions take the names of columns, not {wrong[0]!r}.")
        return cls(tuple(dict.fromkeys((*kept, *text))), text, sides)

    @property
    def names(self) -> tuple[str, ...]:
        """Every column to look for."""
        return tuple(prefix + name for name in self.wanted for prefix in ("", *self.sides))

    def by_row(
        self, rows: Sequence[tuple[str, list[Any]]], table: Table, path: str | os.PathLike[str]
    ) -> list[dict[str, Any]]:
        """Returns each row's fields, given its place in the file and its value in each column."""
        places, values = zip(*rows, strict=True)
        found = {
            name: column
            for name, column in zip(self.names, zip(*values, strict=True), strict=True)
            if any(value not in (None, "") for value in column)
        }
        columns = {}
        try:
            for name in self.wanted:
                by_side = [side + name for side in self.sides]
                in_file = [column for column in (name, *by_side) if column in found]
                is_whole = name in found or (by_side and in_file == by_side)
                if self.required and not is_whole:
                    both = f", nor both of {' and '.join(by_side)}" if by_side else ""
                    raise InputError(f"no row has a {table.column_of(name)!r}{both}.")
                for column in in_file:
                    columns[column] = _values(column, places, found[column], name in self.text)
            Fields.of(columns, len(rows))
        except InputError as error:
            raise OwnColumnError(f"{path}: {error}") from None
        return [{name: column[row] for name, column in columns.items()} for row in range(len(rows))]


def _values(name: str, places: Sequence[str], column: Sequence[Any], is_text: bool) -> list[Any]:
    def checked(where: str, value: Any) -> Any:
        if value in (None, ""):
            raise InputError(f"{where} has an empty {name}. Give every row one.")
        if is_text and type(value) is not int and not isinstance(value, str):
            raise InputError(f"{where} has {value!r:.60} as its {name}. Write it as text.")
        # The reader gives a JSON object as a tuple.
        if isinstance(value, tuple):
            raise InputError(f"{where} has an object as its {name}. Write text or numbers.")
        return str(value) if is_text or isinstance(value, str) else value

    values = for_every_row(checked, zip(places, column, strict=True), "row")
    return from_cells(values) if isinstance(column[0], Cell) and not is_text else values
