"""Reads rows of named text fields from JSON Lines, a JSON list, CSV or plain lines."""

import csv
import dataclasses
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from interventions import InputError

MOST_BYTES = 200_000_000
_SEPARATORS = ",\t;|"
Row = TypeVar("Row")
# Where a row stands, such as "line 3", and its value for each field.
Found = Iterator[tuple[str, list[Any]]]


@dataclasses.dataclass(frozen=True)
class Table:
    """A kind of file.

    Attributes:
        noun: What a row is.
        fields: Those that every row has.
        optional: Those that are None if they are missing.
        spaces_matter: Refuse CSV in which a field's leading space may be padding.
        plain: If given, it splits each line of a file that is not JSON and has no header.
    """

    noun: str
    fields: tuple[str, ...]
    optional: tuple[str, ...] = ()
    spaces_matter: bool = True
    plain: Callable[[str], list[str]] | None = None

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
            if not (rows := [make(values, where) for where, values in found]):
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

    def _rows(self, text: str, suffix: str) -> Found:
        # A JSON string holds no line break, so these lines cannot be part of a prompt.
        bare = re.sub(r"(?m)^[ \t]*(#|//|```).*", "", text)
        if bare.lstrip().startswith(("{", "[")):
            return self._json(bare)
        lines = list(io.StringIO(text))
        for (number, line), separator in itertools.product(enumerate(lines[:100]), _SEPARATORS):
            named = {_name(field) for field in line.split(separator)} & set(self.fields)
            if len(named) >= min(len(self.fields), 2):
                return self._csv(lines, number, separator)
        if self.plain and suffix not in (".csv", ".tsv"):
            numbered = enumerate(bare.split("\n"), 1)
            return ((f"line {n}", self.plain(line)) for n, line in numbered if line.strip())
        raise InputError(f"it is not JSON Lines, and no header names {', '.join(self.fields)}.")

    def _json(self, text: str) -> Found:
        # Objects come as tuples of their items, so that a repeated key is seen.
        decoder, at, line = json.JSONDecoder(object_pairs_hook=tuple), 0, 1
        while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
            line += text.count("\n", at, start)
            try:
                value, at = decoder.raw_decode(text, start)
            except json.JSONDecodeError as error:
                raise InputError(f"line {error.lineno} is not JSON: {error.msg}.") from None
            except RecursionError:
                raise InputError(f"line {line} is nested too deeply to be a {self.noun}.") from None
            for number, items in enumerate(value if isinstance(value, list) else [value]):
                where = f"item {number}" if isinstance(value, list) else f"line {line}"
                if not isinstance(items, tuple):
                    raise InputError(f"{where} is not an object with {', '.join(self.fields)}.")
                columns = self._columns([name for name, _ in items], where)
                yield where, [None if column is None else items[column][1] for column in columns]
            line += text.count("\n", start, at)

    def _csv(self, lines: list[str], above: int, separator: str) -> Found:
        rows = csv.reader(
            lines[above:], delimiter=separator, strict=True, skipinitialspace=not self.spaces_matter
        )
        try:
            header = next(rows)
            columns = self._columns(header, f"line {above + 1}")
            if any(header[column].startswith(" ") for column in columns if column is not None):
                raise InputError(
                    "its header has spaces after the separators, so a space that starts a prompt "
                    "or an answer cannot be told from padding. Remove the padding, or use "
                    "JSON Lines."
                )
            for row in rows:
                where = f"line {above + rows.line_num}"
                if not "".join(row).strip() or row in (header, ["```"]):
                    continue
                if len(row) != len(header):
                    raise InputError(
                        f"{where} has {len(row)} fields and the header has {len(header)}. "
                        f"Put a field that holds {separator!r} in double quotes."
                    )
                values = [None if column is None else row[column] for column in columns]
                if self.spaces_matter and any("\xa0" in x and " " not in x for x in values if x):
                    raise InputError(
                        f"{where} has no-break spaces in place of spaces, which a model reads as "
                        "other tokens. Replace them; or, if they are meant, use JSON Lines."
                    )
                yield where, values
        except csv.Error as error:
            raise InputError(f"line {above + rows.line_num} cannot be read: {error}.") from None

    def _columns(self, fields: list[str], where: str) -> list[int | None]:
        names, wanted = list(map(_name, fields)), (*self.fields, *self.optional)
        for name in wanted:
            if names.count(name) > 1 or (name not in names and name in self.fields):
                fault = "more than one" if name in names else "no"
                raise InputError(f"{where} has {fault} {name!r}. It has: {', '.join(fields)}.")
        return [names.index(name) if name in names else None for name in wanted]


def _name(field: str) -> str:
    return field.strip().strip('"').strip().lower()
