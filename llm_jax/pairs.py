"""Pairs of prompts, and reading them from JSON Lines or CSV."""

import csv
import io
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from interventions import InputError
from llm_jax.prompts import Prompt

MOST_BYTES = 200_000_000
_SEPARATORS = ",\t;|"


class Pair(NamedTuple):
    """Two prompts, what should follow the clean one, and a wrong answer."""

    clean: Prompt
    corrupt: Prompt
    answer: Prompt
    foil: Prompt


def read_pairs(path: str | os.PathLike[str], limit: int | None = None) -> list[Pair]:
    """Reads the first `limit` pairs of a UTF-8 file. Spaces in a field are kept: they are text."""
    if limit is not None and limit < 1:
        raise InputError(f"The limit must be at least 1, not {limit}.")
    try:
        with Path(path).expanduser().open("rb") as file:
            if len(data := file.read(MOST_BYTES + 1)) > MOST_BYTES:
                raise InputError(f"it is larger than {MOST_BYTES // 10**6} MB. Split it.")
        # A line break inside a prompt is the same whichever system saved the file.
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        # A JSON string holds no line break, so these lines cannot be part of a prompt.
        bare = re.sub(r"(?m)^[ \t]*(#|//|```).*", "", text)
        found = _json(bare) if bare.lstrip().startswith(("{", "[")) else _table(text)
        if not (pairs := list(itertools.islice(found, limit))):
            raise InputError("it holds no pairs.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 CSV or JSON Lines.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return pairs


def _json(text: str) -> Iterator[Pair]:
    # Objects come as tuples of their items, so that a repeated key is seen.
    decoder, at, line = json.JSONDecoder(object_pairs_hook=tuple), 0, 1
    while (start := json.decoder.WHITESPACE.match(text, at).end()) < len(text):  # type: ignore[attr-defined]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno} is not JSON: {error.msg}.") from None
        except RecursionError:
            raise InputError(f"line {line} is nested too deeply to be a pair.") from None
        for number, items in enumerate(value if isinstance(value, list) else [value]):
            where = f"item {number}" if isinstance(value, list) else f"line {line}"
            if not isinstance(items, tuple):
                raise InputError(f"{where} is not an object with {', '.join(Pair._fields)}.")
            columns = _columns([name for name, _ in items], where)
            yield _pair([items[column][1] for column in columns], where)
        line += text.count("\n", start, at)


def _table(text: str) -> Iterator[Pair]:
    lines = list(io.StringIO(text))
    above, separator = _find_header(lines)
    rows = csv.reader(lines[above:], delimiter=separator, strict=True)
    try:
        header = next(rows)
        columns = _columns(header, f"line {above + 1}")
        if any(header[column].startswith(" ") for column in columns):
            raise InputError(
                "its header has spaces after the separators, so a space that starts a prompt or "
                "an answer cannot be told from padding. Remove the padding, or use JSON Lines."
            )
        for row in rows:
            where = f"line {above + rows.line_num}"
            if not "".join(row).strip() or row == header:
                continue
            if len(row) != len(header):
                raise InputError(
                    f"{where} has {len(row)} fields and the header has {len(header)}. "
                    f"Put a field that holds {separator!r} in double quotes."
                )
            yield _pair([row[column] for column in columns], where)
    except csv.Error as error:
        raise InputError(f"line {above + rows.line_num} cannot be read: {error}.") from None


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Returns how many lines stand above the header, and its separator."""
    for (number, line), separator in itertools.product(enumerate(lines[:100]), _SEPARATORS):
        if len({_name(field) for field in line.split(separator)} & set(Pair._fields)) > 1:
            return number, separator
    raise InputError(f"it is not JSON Lines, and no header names {', '.join(Pair._fields)}.")


def _name(field: str) -> str:
    return field.strip().strip('"').strip().lower()


def _columns(fields: list[str], where: str) -> list[int]:
    names = list(map(_name, fields))
    for name in Pair._fields:
        if names.count(name) != 1:
            fault = "more than one" if name in names else "no"
            raise InputError(f"{where} has {fault} {name!r}. It has: {', '.join(fields)}.")
    return list(map(names.index, Pair._fields))


def _pair(values: list[Any], where: str) -> Pair:
    for name, value in zip(Pair._fields, values, strict=True):
        if value in ("", None):
            raise InputError(f"{where} has an empty {name}.")
        if not isinstance(value, str | list):
            raise InputError(f"{where} has {value!r} as its {name}. Write it as text, in quotes.")
    return Pair(*values)
