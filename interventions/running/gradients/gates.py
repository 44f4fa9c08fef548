"""Which of a slot's gates each condition selects.

A gate stands for one cell of a site, over its loops and axes. An axis that every condition takes
whole has a single gate. A condition's effect is the sum of the gradients at its gates.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from interventions.language.places import AMONG
from interventions.planning.columns import Column
from interventions.planning.layout import Layout
from interventions.planning.plan import SlotPlan

# This bounds the memory for conditions that each select many gates.
_PAIRS_AT_ONCE = 1 << 20


class _Selected(NamedTuple):
    """The indices that the masks of a column select, with all the masks laid end to end."""

    column: Column
    starts: Int[np.ndarray, "mask"]
    counts: Int[np.ndarray, "mask"]
    indices: Int[np.ndarray, "selected"]

    @classmethod
    def of(cls, column: Column, size: int) -> "_Selected":
        counts, indices = [], []
        for value in column.values:
            masks = np.atleast_2d(value)[:, :size]
            counts.append(masks.sum(1))
            indices.append(masks.nonzero()[1])
        joined = np.concatenate(counts)
        return cls(column, joined.cumsum() - joined, joined, np.concatenate(indices))


class Gates:
    """The gates of one slot. Its methods take rows of the slot's table.

    Attributes:
        shape: How many gates there are along each of the site's loops and axes.
    """

    def __init__(self, slot_plan: SlotPlan, layout: Layout) -> None:
        slot, masks = slot_plan.slot, slot_plan.masks
        always_apart = (*layout.sites[slot.site].loops, *slot.joint)
        sizes = {
            axis: size if axis in always_apart or not all(map(np.all, masks[axis].values)) else 1
            for axis, size in layout.sizes[slot.site].items()
        }
        self.shape = tuple(sizes.values())
        self._selected = [_Selected.of(masks[axis], size) for axis, size in sizes.items()]
        self._among = masks.get(AMONG)
        self._among_shape = [size if axis in slot.joint else 1 for axis, size in sizes.items()]

    def union(self, rows: Int[np.ndarray, "row"], example: int) -> Bool[np.ndarray, "*site"]:
        """Marks the gates that any of these rows selects."""
        union = np.zeros(math.prod(self.shape), bool)
        for part in self._parts(rows, example):
            union[self._pairs(part, example)[1]] = True
        return union.reshape(self.shape)

    def sums(
        self, values: Float[np.ndarray, "*site"], rows: Int[np.ndarray, "row"], example: int
    ) -> Float[np.ndarray, "row"]:
        """Sums, in float64, the values at the gates that each row selects."""
        sums, flat = [], values.ravel()
        for part in self._parts(rows, example):
            owners, gates = self._pairs(part, example)
            sums.append(np.bincount(owners, flat[gates], len(part)))
        return np.concatenate(sums)

    def _parts(self, rows: Int[np.ndarray, "row"], example: int) -> Iterator[np.ndarray]:
        """Cuts rows into stretches that select about `_PAIRS_AT_ONCE` gates each."""
        if len(rows) * math.prod(self.shape) <= _PAIRS_AT_ONCE:
            yield rows
            return
        counts = [axis.counts[axis.column.places(rows, example)] for axis in self._selected]
        part_of = (math.prod(counts) + np.full(len(rows), math.prod(self._among_shape))).cumsum()
        cuts = np.flatnonzero(np.diff(part_of // _PAIRS_AT_ONCE)) + 1
        for start, stop in itertools.pairwise([0, *cuts.tolist(), len(rows)]):
            yield rows[start:stop]

    def _pairs(
        self, rows: Int[np.ndarray, "row"], example: int
    ) -> tuple[Int[np.ndarray, "pair"], Int[np.ndarray, "pair"]]:
        """Returns each pair of a place in `rows` and the flat index of a gate that it selects."""
        owners, gates = np.arange(len(rows)), np.zeros(len(rows), int)
        for axis, size in zip(self._selected, self.shape, strict=True):
            masks = axis.column.places(rows, example)[owners]
            # Each pair so far becomes one for every index that its row selects on this axis.
            counts = axis.counts[masks]
            shifts = axis.starts[masks] - (counts.cumsum() - counts)
            indices = axis.indices[np.arange(counts.sum()) + shifts.repeat(counts)]
            owners, gates = owners.repeat(counts), (gates * size).repeat(counts) + indices
        if self._among is None:
            return owners, gates
        among = self._among.take(rows, np.full(len(rows), example)).reshape(-1, *self._among_shape)
        among = np.broadcast_to(among, (len(rows), *self.shape))
        kept = among[owners, *np.unravel_index(gates, self.shape)]
        return owners[kept], gates[kept]
