"""The columns of a plan: each holds its values once, and an index into them for every row."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

from interventions.language.by_example import PerExample
from interventions.planning.swept import Swept, number_rows, values_of

# A longer mask is held as a `LongMask`.
_LONGEST_PLAIN_MASK = 256
# A column's values are copied into one array if they are this small, together or on average.
_BYTES_STACKED, _BYTES_STACKED_PER_VALUE = 8 << 20, 256


@dataclasses.dataclass(frozen=True, eq=False)
class LongMask:
    """A mask on one axis, held as the places where it flips. `np.asarray` writes it out.

    Plain masks for each of a layer's n neurons would take n² bytes.
    """

    size: int
    starts_true: bool
    flips: Int[np.ndarray, "flip"]

    ndim = 1

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Bool[np.ndarray, "size"]:
        edges = np.concatenate([[0], self.flips, [self.size]])
        is_true = np.arange(len(edges) - 1) % 2 != self.starts_true
        return is_true.repeat(edges[1:] - edges[:-1])


def compact(mask: Bool[np.ndarray, "*example size"]) -> Any:
    """Returns a mask as a plan holds it."""
    if mask.ndim > 1 or len(mask) <= _LONGEST_PLAIN_MASK:
        return mask
    (before_flips,) = (mask[1:] != mask[:-1]).nonzero()
    return LongMask(len(mask), bool(mask[0]), before_flips + 1)


def as_array(value: Any) -> np.ndarray:
    """Returns a column's value as an array. One that differs by example has that axis first."""
    return value.array if isinstance(value, PerExample) else np.asarray(value)


@dataclasses.dataclass(frozen=True, eq=False)
class Column:
    """One input of a slot, such as a mask or a strength, for each condition that uses the slot.

    Attributes:
        values: Numbers, arrays, `LongMask` or `PerExample`.
        index: Which of them each row has.
        axes: How many axes one example's value has. A value with one more differs by example.
    """

    values: Sequence[Any]
    index: Int[np.ndarray, "row"]
    axes: int = 0

    @classmethod
    def of(cls, parts: Sequence[Any], shapes: Sequence[tuple[int, ...]], axes: int = 0) -> "Column":
        """Joins the cells of several grids, given each one's value, plain or `Swept`, and shape."""
        values: list[Any] = []
        offsets, sizes = [], list(map(math.prod, shapes))
        for part in parts:
            offsets.append(len(values))
            values.extend(values_of(part))
        if len(values) > 1:
            # The edits of a list often hold one large array between them. Its address tells so
            # without reading it, and is not kept: from here on, the index says what is shared.
            firsts, numbers = number_rows([np.fromiter(map(id, values), np.uintp, len(values))])
            values = [values[first] for first in firsts.tolist()]
        if len(values) == 1:
            return cls(values, np.broadcast_to(np.int32(0), sum(sizes)), axes)
        index, start = np.repeat(offsets, sizes), 0
        for part, shape, size in zip(parts, shapes, sizes, strict=True):
            if isinstance(part, Swept):
                index[start : start + size].reshape(shape)[...] += part.index
            start += size
        return cls(values, numbers.astype(np.int32)[index], axes)

    def map(self, function: Callable[[Any], Any], axes: int) -> "Column":
        """Returns the column of a function of its values."""
        return Column(list(map(function, self.values)), self.index, axes)

    def take(
        self, rows: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> Shaped[np.ndarray, "lane ..."]:
        """Returns the value of each row, as the example beside it has it."""
        if (stacked := self._stacked) is not None:
            return stacked[self.places(rows, examples)]
        index, first = self.index[rows], as_array(self.values[0])
        taken = np.empty((len(rows), *first.shape[first.ndim - self.axes :]), first.dtype)
        for number in np.unique(index).tolist():
            lanes, value = index == number, as_array(self.values[number])
            taken[lanes] = value[examples[lanes]] if value.ndim > self.axes else value
        return taken

    def places(
        self, rows: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"] | int
    ) -> Int[np.ndarray, "lane"]:
        """Says where `take` finds its values, if all are laid end to end, example by example."""
        index = self.index[rows]
        if self._lengths is None:
            return index
        return self._offsets[index] + np.where(self._lengths[index] > 1, examples, 0)

    @functools.cached_property
    def _lengths(self) -> Int[np.ndarray, "value"] | None:
        """For how many examples each value has entries. None if no value differs by example."""
        arrays = [x.array if isinstance(x, PerExample) else x for x in self.values]
        lengths = [len(x) if getattr(x, "ndim", 0) > self.axes else 0 for x in arrays]
        return np.maximum(lengths, 1) if any(lengths) else None

    @functools.cached_property
    def _offsets(self) -> Int[np.ndarray, "value"]:
        assert self._lengths is not None
        return self._lengths.cumsum() - self._lengths

    @functools.cached_property
    def _stacked(self) -> Shaped[np.ndarray, "place ..."] | None:
        """All the values laid end to end, or None if that copy would be large."""
        first, count = as_array(self.values[0]), len(self.values)
        shape = first.shape[first.ndim - self.axes :]
        places = count if self._lengths is None else self._lengths.sum()
        most = max(_BYTES_STACKED, _BYTES_STACKED_PER_VALUE * count)
        if places * math.prod(shape) * first.itemsize > most:
            return None
        if self._lengths is None:
            return np.array(list(map(np.asarray, self.values)) if self.axes else self.values)
        arrays = map(as_array, self.values)
        return np.concatenate([x if x.ndim > self.axes else x[None] for x in arrays])
