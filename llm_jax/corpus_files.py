"""Reads documents from a file, one at a time: plain text, JSON Lines, a JSON list or CSV."""

import gzip
import itertools
import json
import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from interventions import InputError
from interventions.extend import from_cells
from llm_jax.tables import Cell, Table

# The tokenizer takes a document whole, and needs about 150 bytes for each character.
MOST_CHARACTERS = 5_000_000
Unit = Literal["line", "paragraph", "file"]
_TABLES = (".csv", ".tsv", ".json")
_JSON_LINES = (".jsonl", ".ndjson")


class Source(NamedTuple):
    """A document as it was read. `where` names its place in the file, for messages."""

    text: str
    fields: dict[str, Any]
    where: str


def documents_in(
    path: str | os.PathLike[str], unit: Unit, column: str, keep: Sequence[str]
) -> Iterator[Source]:
    """Yields a file's documents. `read_corpus` describes the arguments."""
    file = Path(path).expanduser()
    zipped = file.suffix.lower() == ".gz"
    suffix = Path(file.stem if zipped else file).suffix.lower()
    if unit not in ("line", "paragraph", "file"):
        raise InputError(f"A document is a 'line', a 'paragraph' or the 'file', not {unit!r}.")
    opener: Any = gzip.open if zipped else open
    try:
        with opener(file, "rt", encoding="utf-8-sig") as stream:
            texts = iter(lambda: stream.readline(MOST_CHARACTERS + 2), "")
            start = _through_first_text(texts)
            first, lines = "".join(start).strip(), _numbered(itertools.chain(start, texts))
            if _is_object(first, column) or (suffix in _JSON_LINES and first[:1] != "["):
                yield from _from_json_lines(lines, column, keep)
                return
            if suffix not in _TABLES + _JSON_LINES:
                if keep or column != "text":
                    raise InputError("plain text has no columns. Use a .jsonl or .csv file.")
                yield from _from_plain_text(lines, unit)
                return
            if zipped:
                raise InputError("unpack it. Only plain text and JSON Lines are read from .gz.")
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    yield from _from_table(file, column, keep)


def _through_first_text(lines: Iterator[str]) -> list[str]:
    """Takes the lines up to and including the first that is not blank."""
    taken = []
    for line in lines:
        taken.append(line)
        if line.strip():
            break
    return taken


def _numbered(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Checks each line, and yields it with its number and without its ending."""
    for number, line in enumerate(lines, 1):
        if "\0" in line:
            raise InputError(f"line {number} has a zero byte, so it is not UTF-8 text.")
        require_short(len(line.rstrip("\n")), f"line {number}")
        # Files that were joined end to end each bring their own byte order mark.
        yield number, line.removeprefix("\ufeff").removesuffix("\n")


def require_short(characters: int, where: str) -> None:
    """Refuses a document that would take too much memory to tokenise."""
    if characters > MOST_CHARACTERS:
        raise InputError(
            f"{where} has more than {MOST_CHARACTERS:,} characters. Split it into documents."
        )


def _is_object(line: str, column: str) -> bool:
    """Says whether a line is a JSON object that is one document, whatever the file is called."""
    try:
        found = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(found, dict) and _name(column) in map(_name, found)


def _from_plain_text(lines: Iterator[tuple[int, str]], unit: Unit) -> Iterator[Source]:
    if unit == "line":
        yield from (Source(line, {}, f"line {n}") for n, line in lines if line.strip())
        return
    for blank, group in itertools.groupby(lines, lambda x: unit != "file" and not x[1].strip()):
        if blank:
            continue
        parts, length, where = list[str](), 0, ""
        for number, line in group:
            where = where or f"the {unit} from line {number}"
            require_short(length := length + len(line) + 1, where)
            parts.append(line)
        yield Source("\n".join(parts).strip("\n"), {}, where)


def _from_json_lines(
    lines: Iterator[tuple[int, str]], column: str, keep: Sequence[str]
) -> Iterator[Source]:
    for number, line in lines:
        if not line.strip() or line.lstrip().startswith(("#", "//", "```")):
            continue
        where = f"line {number}"
        try:
            row = json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too deep or long")
            raise InputError(f"{where} is not one JSON object: {cause}.") from None
        if not isinstance(row, dict):
            raise InputError(f"{where} is not an object with {column!r}.")
        named = {_name(key): value for key, value in row.items()}
        for name in (column, *keep):
            if _name(name) not in named:
                advice = " Name the text's key with column=." * (name == column)
                raise InputError(f"{where} has no {name!r}. It has: {', '.join(row)}.{advice}")
        yield Source(named[_name(column)], {name: named[_name(name)] for name in keep}, where)


def _from_table(path: Path, column: str, keep: Sequence[str]) -> Iterator[Source]:
    table = Table("document", (column, *keep))
    rows = table.read(path, lambda values, where: (*values, where), None)
    texts, *kept, places = zip(*rows, strict=True)
    columns = [from_cells(list(cells)) if isinstance(cells[0], Cell) else cells for cells in kept]
    for text, where, *values in zip(texts, places, *columns, strict=True):
        yield Source(text, dict(zip(keep, values, strict=True)), where)


def _name(key: str) -> str:
    return key.strip().lower()
