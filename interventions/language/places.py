"""`places` selects a set of cells that is not a product of its axes, such as some heads."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from interventions.errors import InputError

# The keyword under which an edit takes such a set.
AMONG = "among"


@dataclasses.dataclass(frozen=True, eq=False)
class Places:
    """Made by `places`. `~` gives all the other places on the same axes."""

    axes: tuple[str, ...]
    members: tuple[tuple[Any, ...], ...]
    inverted: bool = False

    def __invert__(self) -> "Places":
        return dataclasses.replace(self, inverted=not self.inverted)

    def __repr__(self) -> str:
        members = " ".join(".".join(map(str, member)) for member in self.members) or "none"
        return "all but " * self.inverted + members


def places(axes: Sequence[str], members: Iterable[Sequence[Any]]) -> Places:
    """Returns a set of places, for an edit's `among`. Other selectors narrow it further.

    `zero("z", among=places(["layer", "head"], [(9, 9), (10, 0)]))` zeroes two heads, where
    `layer=[9, 10], head=[9, 0]` would zero four. `among=~places(...)` zeroes all the others.

    Args:
        axes: Two or more of a site's loops and axes.
        members: For each place, a selector on each of those axes.
    """
    names = () if isinstance(axes, str) else tuple(axes)
    if len(set(names)) < max(len(names), 2):
        raise InputError(f"places takes two or more axes, such as ['layer', 'head']; not {axes!r}.")
    listed = list(members)
    for member in listed:
        if isinstance(member, str) or not hasattr(member, "__len__") or len(member) != len(names):
            raise InputError(f"A place has a selector for each of {names}; {member!r} does not.")
    return Places(names, tuple(map(tuple, listed)))
