"""Pairs of prompts, and reading them from JSON Lines or CSV."""

import os
from typing import Any, NamedTuple

from interventions import InputError
from llm_jax.prompts import Prompt
from llm_jax.tables import Table


class Pair(NamedTuple):
    """Two prompts, what should follow the clean one, and a wrong answer."""

    clean: Prompt
    corrupt: Prompt
    answer: Prompt
    foil: Prompt


def read_pairs(path: str | os.PathLike[str], limit: int | None = None) -> list[Pair]:
    """Reads the first `limit` pairs of a UTF-8 file. Spaces in a field are kept: they are text."""
    return Table("pair", Pair._fields).read(path, _pair, limit)


def _pair(values: list[Any], where: str) -> Pair:
    for name, value in zip(Pair._fields, values, strict=True):
        if value in ("", None):
            raise InputError(f"{where} has an empty {name}.")
        if not isinstance(value, str | list):
            raise InputError(f"{where} has {value!r} as its {name}. Write it as text, in quotes.")
    return Pair(*values)
