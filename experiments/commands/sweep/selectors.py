"""Selectors as a sweep file writes them, and the two ways in which any value may vary."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic import ConfigDict, field_validator

import interventions as iv
import llm_jax
from experiments.cli import flags
from interventions.extend import STRETCHES, Settings
from llm_jax.named_positions import Named, Token

# The keys that select tokens of a prompt, where text may name a position.
POSITIONS = ("position", "key", "source_position")
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_KINDS |= {dict: "a table", list: "a list"}


class _Form(Settings):
    model_config = ConfigDict(strict=True)


class _Field(_Form):
    field: str


class _Holding(_Form):
    holding: str
    occurrence: int | None = None
    whole: bool = False

    @field_validator("holding", mode="before")
    @classmethod
    def _one_text(cls, value: Any) -> Any:
        if isinstance(value, list):
            raise ValueError(
                "it takes one text, which it looks for in every prompt. For each prompt's own, "
                'put that in a column of the data, such as subject, and write position = "subject".'
                " For several texts in every prompt, write a list of { holding = ... } tables"
            )
        return value


class _Named(_Form):
    named: str
    token: Token = "all"
    occurrence: int | _Field | None = None


def swept(
    key: str, value: Any, read: Callable[[Any], Any], *, lists: bool = False, indexed: bool = False
) -> Any:
    """Reads a value, or the values of `{ each = ... }`.

    Args:
        key: Its name in the file.
        value: As the file has it.
        read: Reads one value.
        lists: Whether a plain list is swept too, as where only one value makes sense.
        indexed: Whether it selects on an axis, so that "each" alone means every index.
    """
    if isinstance(value, str) and value.strip().lower() == "each":
        value = {"each": True}
    if lists and isinstance(value, list):
        value = {"each": value}
    if not isinstance(value, dict) or "each" not in value:
        return read(value)
    known(value, ["each", "name"], key)
    name, values = typed("name", value.get("name", ""), str) or None, value["each"]
    if values is True and indexed:
        return iv.each(name=name)
    if isinstance(values, dict):
        return iv.each({label: read(one) for label, one in values.items()}, name=name)
    values = flags.indices(values, key) if isinstance(values, str) else values
    if not isinstance(values, list):
        raise iv.InputError(f"To sweep {key}, list its values, as in {key} = {{ each = [...] }}.")
    return iv.each(map(read, values), name=name)


def field(key: str, value: Any) -> Any:
    """Reads `{ field = "column" }`."""
    return iv.field(_Field.checked(value, key).field)


def selector(key: str, value: Any, *, in_prompts: bool) -> Any:
    """Reads what selects places on one axis. `in_prompts` says whether the examples are text."""
    if isinstance(value, list):
        if any(isinstance(member, list) for member in value):
            raise iv.InputError(
                f"{key} = {value} is a nested list, but a list selects the same in every example. "
                f"Flatten it; or, for a condition each, write {key} = {{ each = {value} }}; or, "
                f"for one example each, {key} = {{ per_example = {value} }}."
            )
        members = [selector(key, member, in_prompts=in_prompts) for member in value]
        return [one for member in members for one in (member if type(member) is list else [member])]
    if isinstance(value, dict):
        return _by_text(key, value)
    if not isinstance(value, str):
        return typed(key, value, int)
    if (word := value.strip().lower()) in STRETCHES:
        return word
    if in_prompts and key in POSITIONS and _is_a_name(value):
        return value.strip()
    if match := re.fullmatch(r"(-?\d{1,9})?\s*:\s*(-?\d{1,9})?", word):
        return slice(*(None if end is None else int(end) for end in match.groups()))
    found = flags.indices(value, key)
    return found if len(found) > 1 else found[0]


def places(value: Any) -> Any:
    """Reads a list of places, such as `[{ layer = 9, head = 9 }]`, or `{ all_but = [...] }`."""
    if isinstance(value, dict) and "all_but" in value:
        known(value, ["all_but"], "among")
        return ~places(value["all_but"])
    members = value if isinstance(value, list) else []
    axes = {frozenset(member) if isinstance(member, dict) else None for member in members}
    if len(axes) != 1 or None in axes:
        raise iv.InputError(
            "among takes places that all name the same axes, as in [{ layer = 9, head = 9 }, "
            "{ layer = 10, head = 0 }]; or { all_but = [...] } for the others."
        )
    names = list(members[0])
    rows = [[selector(axis, one[axis], in_prompts=False) for axis in names] for one in members]
    return iv.places(names, rows)


def columns_in(value: Any, *, selects_tokens: bool = False) -> Iterator[tuple[str, bool]]:
    """Yields each column of the data that some tables use, and whether it names a position."""
    if isinstance(value, str) and selects_tokens and _is_a_name(value):
        yield Named.split(value.strip()).name, True
    for member in value if isinstance(value, list) else ():
        yield from columns_in(member, selects_tokens=selects_tokens)
    for key, inner in value.items() if isinstance(value, dict) else ():
        if key in ("field", "named") and isinstance(inner, str):
            yield inner, key == "named"
        elif key in ("each", "per_example") and not isinstance(inner, str):
            listed = list(inner.values()) if isinstance(inner, dict) else inner
            yield from columns_in(listed, selects_tokens=selects_tokens)
        elif key != "labels":
            yield from columns_in(inner, selects_tokens=key in POSITIONS)


def typed(key: str, value: Any, kind: type) -> Any:
    """Returns a value if it is of this kind. A whole number is also a number."""
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise iv.InputError(f"{key} must be {_KINDS[kind]}, not {value!r}.")
    return value


def known(table: Mapping[str, Any], keys: Iterable[str], what: str) -> None:
    """Refuses a table that has any other keys."""
    allowed = list(dict.fromkeys(keys))
    if stray := [key for key in table if key not in allowed]:
        raise iv.InputError(f"{stray[0]} is not a key of {what}. {iv.suggest(stray[0], allowed)}")


def _by_text(key: str, table: Mapping[str, Any]) -> Any:
    if "holding" in table:
        held = _Holding.checked(table, key)
        return llm_jax.holding(held.holding, held.occurrence, whole=held.whole)
    if "named" in table:
        named = _Named.checked(table, key)
        which = named.occurrence
        occurrence = iv.field(which.field) if isinstance(which, _Field) else which
        return llm_jax.named(named.named, named.token, occurrence=occurrence)
    forms = ["each", "field", "per_example", "holding", "named"]
    known(table, [*forms, "occurrence", "whole", "token", "name"], key)
    raise iv.InputError(
        f"{key} cannot be {dict(table)!r} here. A table has one of {', '.join(forms)}, and only "
        "the last two may stand inside a list."
    )


def _is_a_name(text: str) -> bool:
    word = text.strip().lower()
    return bool(re.match(r"[^\W\d]", word)) and word not in (*STRETCHES, "each")
