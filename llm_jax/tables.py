"""Reads rows of named text fields from JSON Lines, a JSON list, CSV or plain lines."""

import csv
import dataclasses
import functools
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from interventions import InputError
from llm_jax.messages import Message
from llm_jax.refusals import for_every_row

MOST_BYTES = 200_000_000
_SEPARATORS = ",\t;|"
_LINES_ABOVE_HEADER = 100
Row = TypeVar("Row")
# Where a row stands, such as "line 3", and a call that gives its value for each field or says
# what is wrong with it. A bad row so does not keep the later ones from being checked.
Found = Iterator[tuple[str, Callable[[], list[Any]]]]


class Cell(str):
    """A field of a CSV file. Unlike one in JSON, it may be a number or a list, written out."""


@dataclasses.dataclass(frozen=True)
class Table:
    """A kind of file.

    Attributes:
        noun: What a row is.
        fields: Those that every row has.
        optional: Those that are None if they are missing.
        spaces_matter: Refuse CSV in which a field's leading space may be padding.
        plain: If given, it splits each line of a file that is not JSON and has no header.
        columns: The file's own names for some of the fields. None if the user cannot give any.
        or_standard: A file without one of those columns may use the field's own name, or
            leave out an optional field.
        further: The user's own columns, whose values follow the others', or None if missing.
    """

    noun: str
    fields: tuple[str, ...]
    optional: tuple[str, ...] = ()
    spaces_matter: bool = True
    plain: Callable[[str], list[str]] | None = None
    columns: Mapping[str, str] | None = None
    or_standard: bool = False
    further: tuple[str, ...] = ()

    def read(
        self, path: str | os.PathLike[str], make: Callable[[list[Any], str], Row], limit: int | None
    ) -> list[Row]:
        """Returns `make(values, where)` for the first `limit` rows of a UTF-8 file."""
        if limit is not None and limit < 1:
            raise InputError(f"The limit must be at least 1, not {limit}.")
        try:
            with Path(path).expanduser().open("rb") as file:
                if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
                    raise InputError(f"it is larger than {MOST_BYTES // 10**6} MB. Split it.")
            # A line break inside a prompt is the same whichever system saved the file.
            text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
            found = itertools.islice(self._rows(text, Path(path).suffix.lower()), limit)
            if not (rows := for_every_row(lambda at, values: make(values(), at), found, "row")):
                raise InputError(f"it holds no {self.noun}s.")
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except UnicodeDecodeError:
            raise InputError(
                f"{path} is not UTF-8 text. Save it as UTF-8 CSV or JSON Lines."
            ) from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        return rows

    def column_of(self, field: str) -> str:
        """Returns what the file calls a field."""
        return (self.columns or {}).get(field, field)

    def _rows(self, text: str, suffix: str) -> Found:
        # A JSON string holds no line break, so these lines cannot be part of a prompt.
        bare = re.sub(r"(?m)^[ \t]*(#|//|```).*", "", text)
        if bare.lstrip().startswith(("{", "[")):
            return self._json(bare)
        top = bare.split("\n", _LINES_ABOVE_HEADER)[:_LINES_ABOVE_HEADER]
        lines = list(io.StringIO(text))
        # A header may itself start with "#", as the name of a column of row numbers.
        for (number, line), separator in itertools.product(
            enumerate(lines[: len(top)]), _SEPARATORS
        ):
            opens_block = not number or not top[number - 1].strip(_SEPARATORS + " ")
            if self._is_header(line.rstrip("\n").split(separator), opens_block):
                return self._csv(lines, number, separator)
        if self.plain and suffix not in (".csv", ".tsv"):
            numbered = enumerate(bare.split("\n"), 1)
            split = self.plain
            return ((f"line {n}", functools.partial(split, x)) for n, x in numbered if x.strip())
        wanted = ", ".join(map(self.column_of, self.fields))
        fault = f"it is not JSON, and no header names {wanted}."
        if header := _likeliest_header(top):
            fault += f" Its columns are: {', '.join(header)}.{self._advice(header)}"
        raise InputError(fault)

    def _is_header(self, cells: Sequence[str], opens_block: bool) -> bool:
        names = set(map(_name, cells))
        named = [field for field in self.fields if self._name_in(names, field) in names]
        if len(named) < min(len(self.fields), 2):
            return False
        if not self.plain:
            return True
        # Among plain lines, a sentence such as "Hook, line, and sinker" must not pass for one.
        padded = any(cell.startswith(" ") for cell in cells)
        if len(cells) > 1 and not padded:
            return True
        return opens_block and not any(" " in name for name in names)

    def _json(self, text: str) -> Found:
        # Objects come as tuples of their items, so that a repeated key is seen.
        decoder, at, line = json.JSONDecoder(object_pairs_hook=tuple), 0, 1
        while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
            line += text.count("\n", at, start)
            try:
                value, at = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise InputError(f"line {error.lineno} is not JSON: {error.msg}.") from None
            except (RecursionError, ValueError):
                raise InputError(f"line {line} is too deep or long to be a {self.noun}.") from None
            value = self._unwrapped(value, line)
            for number, items in enumerate(value if isinstance(value, list) else [value]):
                where = f"item {number}" if isinstance(value, list) else f"line {line}"
                yield where, functools.partial(self._from_object, items, where)
            line += text.count("\n", start, at)

    def _unwrapped(self, value: Any, line: int) -> Any:
        """Returns the list of rows in an object such as {"prompts": [...]}, or else the value."""
        if not isinstance(value, tuple):
            return value
        lists = {key: x for key, x in value if self._holds_rows(key, x)}
        others = {_name(key) for key, _ in value if key not in lists}
        if not lists or any(self._name_in(others, field) in others for field in self.fields):
            return value
        if len(lists) > 1:
            raise InputError(
                f"line {line} has a list of rows under each of {', '.join(lists)}. "
                "Save the one that you want as a file of its own."
            )
        return next(iter(lists.values()))

    def _holds_rows(self, key: str, value: Any) -> bool:
        """Tells a list of rows from any other value. A chat is a list of objects too."""
        if not (isinstance(value, list) and value and isinstance(value[0], tuple)):
            return False
        names, own = {_name(name) for name, _ in value[0]}, {_name(key)}
        if any(self._name_in(names, field) in names for field in self.fields):
            return True
        is_a_field = any(self._name_in(own, field) in own for field in self.fields)
        return not is_a_field and not names & set(Message._fields)

    def _from_object(self, items: Any, where: str) -> list[Any]:
        if not isinstance(items, tuple):
            raise InputError(f"{where} is not an object with {', '.join(self.fields)}.")
        places = self._places([name for name, _ in items], where)
        return [None if place is None else items[place][1] for place in places]

    def _csv(self, lines: list[str], above: int, separator: str) -> Found:
        rows = csv.reader(
            lines[above:], delimiter=separator, strict=True, skipinitialspace=not self.spaces_matter
        )

        def values(row: list[str], where: str) -> list[Any]:
            if len(row) != len(header):
                raise InputError(
                    f"{where} has {len(row)} fields and the header has {len(header)}. "
                    f"Put a field that holds {separator!r} in double quotes."
                )
            cells = [None if place is None else Cell(row[place]) for place in places]
            if self.spaces_matter and any("\xa0" in x and " " not in x for x in cells if x):
                raise InputError(
                    f"{where} has no-break spaces in place of spaces, which a model reads as "
                    "other tokens. Replace them; or, if they are meant, use JSON Lines."
                )
            return cells

        try:
            header = next(rows)
            places = self._places(header, f"line {above + 1}")
            if any(header[place].startswith(" ") for place in places if place is not None):
                raise InputError(
                    "its header has spaces after the separators, so a space that starts a prompt "
                    "or an answer cannot be told from padding. Remove the padding, or use "
                    "JSON Lines."
                )
            for row in rows:
                if "".join(row).strip() and row not in (header, ["```"]):
                    where = f"line {above + rows.line_num}"
                    yield where, functools.partial(values, row, where)
        except csv.Error as error:
            raise InputError(f"line {above + rows.line_num} cannot be read: {error}.") from None

    def _name_in(self, names: Sequence[str] | set[str], field: str) -> str:
        """Returns the name to look for among those of a row."""
        own = _name(self.column_of(field))
        return _name(field) if self.or_standard and own not in names else own

    def _places(self, found: list[str], where: str) -> list[int | None]:
        """Returns the place of each field among a header's columns or an object's keys."""
        names, places = list(map(_name, found)), list[int | None]()
        for field in (*self.fields, *self.optional, *self.further):
            name = self._name_in(names, field)
            needed = field in self.fields or (
                field in (self.columns or {}) and not self.or_standard
            )
            has = f"It has: {', '.join(found)}."
            if names.count(name) > 1:
                raise InputError(f"{where} has more than one {name!r}. {has}")
            if name not in names and needed:
                missing = self.column_of(field)
                raise InputError(f"{where} has no {missing!r}. {has}{self._advice(found)}")
            places.append(names.index(name) if name in names else None)
        return places

    def _advice(self, found: Sequence[str]) -> str:
        """Says how to name the file's own columns for the fields that it seems to lack."""
        if self.columns is None:
            return ""
        names, every = set(map(_name, found)), (*self.fields, *self.optional)
        lacking = [field for field in every if self._name_in(names, field) not in names]
        return f" Say which is which with fields (--fields {'=NAME,'.join(lacking)}=NAME)."


def _likeliest_header(lines: Sequence[str]) -> list[str]:
    """Returns the cells of the first line that has several, or else of the first line."""
    split = [max((line.split(mark) for mark in _SEPARATORS), key=len) for line in lines]
    filled = [[cell.strip().strip('"')[:40] for cell in cells if cell.strip()] for cells in split]
    return max(filled, key=lambda cells: min(len(cells), 3), default=[])


def _name(field: str) -> str:
    return field.strip().strip('"').strip().lower()
