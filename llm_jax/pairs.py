"""Pairs of prompts, and reading them or single prompts from JSON Lines, JSON or CSV."""

import ast
import copy
import dataclasses
import os
import re
import types
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from interventions import InputError, suggest
from llm_jax import messages
from llm_jax.encoder import Answer, Prompt
from llm_jax.own_columns import Names, OwnColumnError, OwnColumns
from llm_jax.refusals import for_every_row
from llm_jax.tables import Cell, Table

PathLike = str | os.PathLike[str]
# The file's own name for some of the fields.
Renamed = Mapping[str, str] | None
_SIDES = ("clean_", "corrupt_")
_PROMPT = ("prompt", "answer", "foil")
_SCORED = ("answer", "foil")
# pandas writes a column of integers with gaps as 16435.0. Several ids need brackets, since
# 16,435 may be one.
_ID = re.compile(r"\s*(\d{1,9})(\.0)?\s*")
_NAMES_IDS = re.compile(r"(^|[\W_])(ids?|idx|index)$", re.IGNORECASE)
# Lower ids are single bytes, which nobody gives by number.
_COULD_BE_AN_ID = re.compile(r"[1-9]\d{2,5}(\.0+)?")
_AWAITS_A_NUMBER = re.compile(r"[\d =$#(+*/-]\Z")
_SPELLS_A_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
_PASS_IDS = "If that is a token id, say so with ids (--ids)."


class _HasFields:
    """Gives a named tuple `fields`, which are not among its members: it unpacks as without them."""

    fields: Mapping[str, Any] = types.MappingProxyType({})

    def with_fields(self, /, **fields: Any) -> Self:
        """Returns it with values of your own, as `Prompts.with_fields` does for many."""
        copied = copy.copy(self)
        copied.fields = {**self.fields, **fields}
        return copied

    def _replace(self, **changes: Any) -> Self:
        return super()._replace(**changes).with_fields(**self.fields)  # type: ignore[misc]


class _Pair(NamedTuple):
    clean: Prompt
    corrupt: Prompt
    answer: Answer
    foil: Answer | None = None


class Pair(_HasFields, _Pair):
    """Two prompts, what should follow the clean one, and perhaps a wrong answer.

    A prompt is text, a list of token ids, or a chat as `encode` takes it. An answer or a foil is
    text or ids, or a set or a list of those, scored by the summed probability of its members.

    A field belongs to both prompts. To give each its own, prefix the name:
    `with_fields(clean_subject="France", corrupt_subject="Italy")`.
    """

    def fields_of(self, side: str) -> dict[str, Any]:
        """Returns the fields of the "clean" or the "corrupt" prompt, without their prefix."""
        shared = {name: x for name, x in self.fields.items() if not name.startswith(_SIDES)}
        own = {name: x for name, x in self.fields.items() if name.startswith(f"{side}_")}
        return shared | {name.removeprefix(f"{side}_"): x for name, x in own.items()}


class _PromptRow(NamedTuple):
    prompt: Prompt
    answer: Answer | None
    foil: Answer | None


class PromptRow(_HasFields, _PromptRow):
    """A row of a file of prompts. `encode` takes a list of them."""


def read_pairs(
    path: PathLike,
    limit: int | None = None,
    *,
    fields: Renamed = None,
    ids: bool = False,
    add_space: bool = False,
    keep: Names = (),
    positions: Names = (),
) -> list[Pair]:
    """Reads the pairs in a UTF-8 file. Spaces in a field are kept: they are text.

    Args:
        path: JSON Lines, a JSON list (perhaps under one key) or CSV.
        limit: Read only the first rows.
        fields: The file's own names for any of the fields, as in `{"corrupt": "corrupted"}`.
        ids: The answers and foils are token ids, even if written as numbers or in quotes.
        add_space: Put a space before each answer and foil that is text and starts with none.
        keep: Further columns to carry as fields. In CSV, a column of numbers is read as numbers.
            In place of one column, a file may have `clean_<name>` and `corrupt_<name>`.
        positions: The same, for columns that are always text: each prompt's subject, say.
    """
    own = OwnColumns.of(keep, positions, _SIDES)
    renamed = _checked(fields, (*Pair._fields, *own.names))
    table = Table("pair", Pair._fields[:3], ("foil",), columns=renamed)
    return _read(Pair, table, own, path, limit, ids, add_space)


def read_prompts(
    path: PathLike,
    limit: int | None = None,
    *,
    fields: Renamed = None,
    ids: bool = False,
    add_space: bool = False,
    keep: Names = (),
    positions: Names = (),
) -> list[PromptRow]:
    """Reads each row's `prompt`, and its `answer` and `foil` or else None. See `read_pairs`."""
    own = OwnColumns.of(keep, positions)
    table = Table("prompt", _PROMPT[:1], _SCORED, columns=_checked(fields, (*_PROMPT, *own.names)))
    return _read(PromptRow, table, own, path, limit, ids, add_space)


def read_donors(
    path: PathLike,
    limit: int | None = None,
    *,
    fields: Renamed = None,
    ids: bool = False,
    add_space: bool = False,
    keep: Names = (),
    positions: Names = (),
) -> list[PromptRow]:
    """Reads prompts that go with other data.

    They may use its names in `fields` or the standard ones, and may lack any further column.
    """
    own = dataclasses.replace(OwnColumns.of(keep, positions), required=False)
    renamed = _only(fields, (*_PROMPT, *own.names))
    table = Table("prompt", _PROMPT[:1], _SCORED, columns=renamed, or_standard=True)
    return _read(PromptRow, table, own, path, limit, ids, add_space)


def read_either(
    path: PathLike,
    limit: int | None = None,
    *,
    fields: Renamed = None,
    ids: bool = False,
    add_space: bool = False,
    keep: Names = (),
    positions: Names = (),
) -> list[Any]:
    """Reads a file of pairs, or of prompts."""
    own = OwnColumns.of(keep, positions, _SIDES).names
    renamed = _checked(fields, (*Pair._fields, "prompt", *own))
    how: dict[str, Any] = {"ids": ids, "add_space": add_space, "keep": keep, "positions": positions}
    try:
        return read_pairs(path, limit, fields=_only(renamed, (*Pair._fields, *own)), **how)
    except InputError as error:
        if renamed.keys() & {"clean", "corrupt"} or isinstance(error, OwnColumnError):
            raise
        as_pairs = str(error)
    try:
        return read_prompts(path, limit, fields=renamed, **how)
    except OwnColumnError:
        raise
    except InputError as error:
        both = f"The data is neither pairs nor prompts.\n  As pairs, {as_pairs}\n  As prompts, "
        raise InputError(as_pairs if str(error) == as_pairs else f"{both}{error}") from None


def _only(fields: Renamed, kept: tuple[str, ...]) -> dict[str, str]:
    return {field: column for field, column in (fields or {}).items() if field in kept}


def _checked(fields: Any, known: tuple[str, ...]) -> dict[str, str]:
    fields = {} if fields is None else fields
    if not isinstance(fields, Mapping) or not all(isinstance(x, str) for x in fields.values()):
        raise InputError(f"fields gives the file's names, like {{'foil': 'bad'}}; not {fields!r}.")
    if stray := [field for field in fields if field not in known]:
        raise InputError(
            f"There is no field {stray[0]!r}. The field comes first, and then the file's name "
            f"for it. {suggest(stray[0], known)} A field of your own must be listed in keep."
        )
    return dict(fields)


def _read(
    kind: type,
    table: Table,
    own: OwnColumns,
    path: PathLike,
    limit: int | None,
    ids: bool,
    add_space: bool,
) -> list[Any]:
    """Returns each row as a `Pair` or a `PromptRow`. An optional field is in all rows or none."""
    names = (*table.fields, *table.optional)
    columns = [table.column_of(name).strip().lower() for name in names]
    if twice := [name for name, x in zip(names, columns, strict=True) if columns.count(x) > 1]:
        raise InputError(
            f"{twice[0]} and {twice[1]} would both be read from {table.column_of(twice[0])!r}. "
            "Give each its own column in fields (--fields)."
        )

    def parsed(values: list[Any], where: str) -> tuple[str, dict[str, Any], list[Any]]:
        row = dict(zip(names, values, strict=False))
        for name, value in row.items():
            if value in ("", None, []):
                if name in table.fields:
                    raise InputError(f"{where} has an empty {name}.")
                row[name] = None
                continue
            what = f"{where} has {value!r:.60} as its {name}."
            has_objects = isinstance(value, list) and any(isinstance(x, tuple) for x in value)
            if name not in _SCORED and has_objects:
                row[name] = _chat(value, f"in the {table.column_of(name)} of {where}")
            elif name not in _SCORED:
                row[name] = _prompt(value, what)
            elif ids:
                row[name] = _as_ids(value, what)
            else:
                value = _spaced(value) if add_space else value
                row[name] = _answer(value, what, table.column_of(name), row[names[0]])
        return where, row, values[len(names) :]

    def complete(where: str, row: dict[str, Any], further: list[Any]) -> Any:
        if lacking := [name for name in present if row[name] is None]:
            raise InputError(f"{where} has an empty {lacking[0]}. Give every row one, or none.")
        return kind(*row.values())

    rows = dataclasses.replace(table, further=own.names).read(path, parsed, limit)
    present = [name for name in names if any(row[name] is not None for _, row, _ in rows)]
    try:
        made = for_every_row(complete, rows, "row")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not own.names:
        return made
    fields = own.by_row([(where, further) for where, _, further in rows], table, path)
    return [row.with_fields(**values) for row, values in zip(made, fields, strict=True)]


def _prompt(value: Any, what: str) -> Prompt:
    if isinstance(value, Cell) and _is_ids(_written_list(value)):
        raise InputError(
            f"{what} CSV cannot say whether that is text or token ids. Use JSON Lines."
        )
    if isinstance(value, Cell) and _SPELLS_A_CHAT.match(value):
        raise InputError(f"{what} CSV cannot say whether that is text or a chat. Use JSON Lines.")
    if not isinstance(value, str) and not _is_ids(value):
        raise InputError(
            f"{what} Write it as text, in quotes, as a list of token ids, or as a list of messages."
        )
    return str(value) if isinstance(value, str) else value


def _chat(listed: list[Any], where: str) -> messages.Messages:
    """Checks a list of messages. The reader gives a JSON object as a tuple of its items."""
    chat = [dict(x) if isinstance(x, tuple) else x for x in listed]
    for number, (items, message) in enumerate(zip(listed, chat, strict=True)):
        if isinstance(items, tuple) and len(items) > len(message):
            raise InputError(f"{where}, message {number} has a key twice.")
    try:
        return [message._asdict() for message in messages.checked(chat)]
    except InputError as error:
        raise InputError(f"{where}, {error}") from None


def _answer(value: Any, what: str, column: str, prompt: Prompt) -> Answer:
    """Returns text, ids or a set of them. What may be either text or ids is refused."""
    as_text = "If it is text, give it its leading space, or use JSON Lines."
    if isinstance(value, Cell) and (listed := _written_list(value)):
        if not all(isinstance(member, str) for member in listed):
            raise InputError(f"{what} If those are token ids, say so with ids (--ids). {as_text}")
        return listed
    if isinstance(value, str):
        if _NAMES_IDS.search(column) and _ID.fullmatch(value):
            raise InputError(f"{what} {_PASS_IDS} If it is text, rename the column {column!r}.")
        expected = isinstance(prompt, str) and _AWAITS_A_NUMBER.search(prompt)
        if isinstance(value, Cell) and _COULD_BE_AN_ID.fullmatch(value) and not expected:
            raise InputError(f"{what} {_PASS_IDS} {as_text}")
        return str(value)
    if type(value) in (int, float):
        raise InputError(
            f'{what} {_PASS_IDS} If it is text, write it in quotes, with any space: " {value}".'
        )
    members = isinstance(value, list) and all(isinstance(x, str) or _is_ids(x) for x in value)
    if not members and not _is_ids(value):
        raise InputError(
            f"{what} Write it as text in quotes, as token ids, or as a list of either."
        )
    return value


def _spaced(answer: Any) -> Any:
    """Returns an answer, or each member of a set of them, with a leading space if it is text."""
    if isinstance(answer, Cell) and (listed := _written_list(answer)):
        return _spaced(listed) if all(isinstance(member, str) for member in listed) else answer
    if isinstance(answer, list):
        return list(map(_spaced, answer))
    return f" {answer}" if isinstance(answer, str) and answer[:1].strip() else answer


def _as_ids(value: Any, what: str) -> Answer:
    """Returns one sequence of token ids, or a list of them."""

    def sequence(given: Any) -> list[int]:
        if _is_ids(given):
            return given
        if not (number := _ID.fullmatch(str(given))):
            raise InputError(
                f"{what} With ids (--ids) that must be a token id in plain digits, or a list "
                "such as [16435, 11]."
            )
        return [int(number[1])]

    value = (_written_list(value.strip()) or value) if isinstance(value, str) else value
    if isinstance(value, list) and all(isinstance(x, str | list) for x in value):
        return [sequence(member) for member in value]
    return sequence(value)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(type(x) is int for x in value)


def _written_list(text: str) -> list[Any] | None:
    """Returns the list that a cell spells out, as JSON or pandas writes one. No code is run."""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            found = ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None
    return found if isinstance(found, list) else None
