"""Values that vary over a grid of conditions, and functions applied to them.

An edit over 12 layers and 1,000 strengths has 12,000 conditions but only 1,012 swept values.
Planning works on the values, and NumPy's broadcasting relates them to the conditions.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any

import numpy as np
from jaxtyping import Int


@dataclasses.dataclass(frozen=True, eq=False)
class Swept:
    """Stands in place of one value, where that differs between the cells of a grid.

    Attributes:
        values: What the cells have, starting with the first cell's.
        index: Which of them each cell has. It has length 1 on the dimensions that do not matter.
    """

    values: Sequence[Any]
    index: Int[np.ndarray, "*grid"]

    def first_cells(self, shape: tuple[int, ...]) -> Int[np.ndarray, "value"]:
        """Returns the first cell that has each value, in the row-major order of a grid."""
        _, firsts = np.unique(self.index, return_index=True)
        return np.ravel_multi_index(np.unravel_index(firsts, self.index.shape), shape)


def values_of(value: Any) -> Sequence[Any]:
    """Returns all the values of a `Swept`, or else the one value that every cell has."""
    return value.values if isinstance(value, Swept) else (value,)


def for_values(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a function once for each combination of its `Swept` arguments that some cell has.

    The result is `Swept` if any argument is.
    """
    if Swept not in map(type, arguments):
        return function(*arguments)
    swept = [x for x in arguments if isinstance(x, Swept)]
    if len(swept) == 1:
        index, chosen = swept[0].index, iter([swept[0].values])
    else:
        indices = np.broadcast_arrays(*(x.index for x in swept))
        firsts, numbers = number_rows([index.ravel() for index in indices])
        index = numbers.reshape(indices[0].shape)
        chosen = (
            [x.values[number] for number in own.flat[firsts].tolist()]
            for x, own in zip(swept, indices, strict=True)
        )
    columns = [next(chosen) if isinstance(x, Swept) else itertools.repeat(x) for x in arguments]
    return Swept(list(map(function, *columns)), index)


def once_per_selector(function: Callable[..., Any]) -> Callable[..., Any]:
    """Remembers what a function returns for simple selectors, which the edits of a list repeat.

    The selector is its last argument, and the others must be hashable.
    """
    remembering = functools.cache(function)

    def call(*arguments: Any) -> Any:
        is_simple = type(arguments[-1]) in (int, str, NoneType)
        return remembering(*arguments) if is_simple else function(*arguments)

    return call


def by_cell(number: Any) -> Any:
    """Returns a `Swept` number as an array that broadcasts over the grid, and a plain one as is."""
    return np.asarray(number.values)[number.index] if isinstance(number, Swept) else number


def number_rows(
    columns: Sequence[Int[np.ndarray, "row"]],
) -> tuple[Int[np.ndarray, "distinct"], Int[np.ndarray, "row"]]:
    """Numbers the distinct rows of a table of integers, in the order in which they first appear.

    Returns:
        Where each of them first appears, and the number of every row.
    """
    firsts, numbers = np.zeros(1, int), np.zeros(len(columns[0]), int)
    for column in columns:
        if (column == column[0]).all():
            continue
        if len(firsts) > 1:
            column = numbers * len(column) + np.unique(column, return_inverse=True)[1]
        _, firsts, numbers = np.unique(column, return_index=True, return_inverse=True)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[numbers]
