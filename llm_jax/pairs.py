"""Pairs of prompts, and reading them or single prompts from JSON Lines or CSV."""

import os
from typing import Any, NamedTuple

from interventions import InputError
from llm_jax.prompts import Prompt
from llm_jax.tables import Table

_PROMPT = ("prompt", "answer", "foil")


class Pair(NamedTuple):
    """Two prompts, what should follow the clean one, and a wrong answer."""

    clean: Prompt
    corrupt: Prompt
    answer: Prompt
    foil: Prompt


def read_pairs(path: str | os.PathLike[str], limit: int | None = None) -> list[Pair]:
    """Reads the first `limit` pairs of a UTF-8 file. Spaces in a field are kept: they are text."""
    return Table("pair", Pair._fields).read(path, _pair, limit)


def read_prompts(path: str | os.PathLike[str], limit: int | None = None) -> list[tuple[Any, ...]]:
    """Reads each row's `prompt`, and its `answer` and `foil` or else None."""
    return Table("prompt", _PROMPT[:1], _PROMPT[1:]).read(path, _prompt, limit)


def read_either(path: str | os.PathLike[str], limit: int | None = None) -> list[Any]:
    """Reads a file of pairs, or of prompts."""
    faults = []
    for read in (read_pairs, read_prompts):
        try:
            return read(path, limit)
        except InputError as error:
            faults.append(str(error))
    both = "The data is neither pairs nor prompts.\n  As pairs, {}\n  As prompts, {}"
    raise InputError(both.format(*faults) if len(set(faults)) > 1 else faults[0])


def _pair(values: list[Any], where: str) -> Pair:
    _check(dict(zip(Pair._fields, values, strict=True)), where)
    return Pair(*values)


def _prompt(values: list[Any], where: str) -> tuple[Any, ...]:
    given = zip(_PROMPT, values, strict=True)
    _check({name: x for name, x in given if x is not None or name == "prompt"}, where)
    return tuple(values)


def _check(fields: dict[str, Any], where: str) -> None:
    for name, value in fields.items():
        if value in ("", None):
            raise InputError(f"{where} has an empty {name}.")
        if not isinstance(value, str | list):
            raise InputError(f"{where} has {value!r} as its {name}. Write it as text, in quotes.")
