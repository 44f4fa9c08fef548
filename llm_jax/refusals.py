"""Checks every row of some data before refusing it, so that one message counts all the bad ones."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from interventions import InputError

Made = TypeVar("Made")
_MOST_EXPLAINED = 3


def for_every_row(
    make: Callable[..., Made], rows: Iterable[Sequence[Any]], noun: str
) -> list[Made]:
    """Returns `make(*row)` for each row, or raises one error for all that `make` refuses."""
    made, faults = [], []
    for row in rows:
        try:
            made.append(make(*row))
        except InputError as error:
            faults.append(str(error))
    if not faults:
        return made
    if (total := len(made) + len(faults)) == 1:
        raise InputError(faults[0])
    lines = [f"{len(faults):,} of {total:,} {noun}s cannot be used:", *faults[:_MOST_EXPLAINED]]
    if len(faults) > _MOST_EXPLAINED:
        lines.append(f"... and {len(faults) - _MOST_EXPLAINED:,} more.")
    raise InputError("\n  ".join(lines))
