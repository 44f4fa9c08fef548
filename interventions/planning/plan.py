"""How all of a sweep's conditions fit into the slots of one program.

A slot is one kind of op at one site. Every row passes through every slot, and a row's
condition switches on those that it uses.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from interventions.language.by_example import PerExample
from interventions.planning.binding import Bound
from interventions.planning.positions import RAGGED
from interventions.running.program import UNEDITED, Slot, SlotInputs


@dataclasses.dataclass(frozen=True, eq=False)
class Users(Mapping[int, Bound]):
    """The term that each condition has in one slot. `places` gives its index, or -1 for none."""

    terms: Sequence[Sequence[Bound]]
    places: Int[np.ndarray, "condition"]

    def __getitem__(self, condition: int) -> Bound:
        if condition < 0 or self.places[condition] < 0:
            raise KeyError(condition)
        return self.terms[condition][self.places[condition]]

    def __iter__(self) -> Iterator[int]:
        return map(int, np.flatnonzero(self.places >= 0))

    def __len__(self) -> int:
        return int((self.places >= 0).sum())


@dataclasses.dataclass(frozen=True)
class SlotPlan:
    """The conditions that use a slot, by number, and the op's leaves that they all share.

    Attributes:
        first: The first of their terms.
        pools: The distinct choices of donors. `pool_of` gives each condition's, or -1.
        positions: The padded length of sequences.
    """

    slot: Slot
    bound: Mapping[int, Bound]
    first: Bound
    shared: list[Any]
    pools: Int[np.ndarray, "pool example"]
    pool_of: Int[np.ndarray, "condition"]
    positions: int | None

    def slot_inputs(
        self, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> SlotInputs:
        """Returns the slot's setting in each lane. Lanes that do not use it are switched off."""
        spare = self.first
        distinct, lanes = np.unique(conditions, return_inverse=True)
        bound = [self.bound.get(condition, spare) for condition in distinct.tolist()]
        on = np.array([condition in self.bound for condition in distinct.tolist()])[lanes]
        rows = list(zip(lanes.tolist(), np.where(on, examples, 0).tolist(), strict=True))

        def by_lane(values: Sequence[Any], axes: int | None = None) -> np.ndarray:
            """Deals out the conditions' values. Those with more than `axes` differ by example."""
            own = [isinstance(x, PerExample) if axes is None else np.ndim(x) > axes for x in values]
            if not any(own):
                return np.array(values)[lanes]
            values = [x.array if isinstance(x, PerExample) else x for x in values]
            return np.array([values[n][example] if own[n] else values[n] for n, example in rows])

        masks = {axis: by_lane([each.masks[axis] for each in bound], 1) for axis in spare.masks}
        columns = zip(*(jax.tree.leaves(each.op) for each in bound), strict=True)
        varying = [
            by_lane(column) if shared is None else None
            for column, shared in zip(columns, self.shared, strict=True)
        ]
        reads = None
        if self.positions:
            reads = np.tile(np.arange(self.positions, dtype=np.int32), (len(rows), 1))
            for row, (lane, example) in enumerate(rows):
                if (moved := bound[lane].reads) is not None:
                    reads[row] = moved[example]
        steps = by_lane([each.source_step for each in bound], 0)
        return SlotInputs(on, masks, varying, steps, reads)

    def donors(
        self, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> Int[np.ndarray, "lane"]:
        """Returns each lane's donor. A lane that needs none gets its own example."""
        donors, pools = (
            examples.copy(),
            np.where(conditions < 0, -1, self.pool_of[conditions.clip(0)]),
        )
        donors[pools >= 0] = self.pools[pools[pools >= 0], examples[pools >= 0]]
        return donors

    def unders(self, conditions: Int[np.ndarray, "lane"]) -> Int[np.ndarray, "lane"]:
        """Returns the condition whose run each lane reads, or UNEDITED."""
        bound = (self.bound.get(condition) for condition in conditions.tolist())
        return np.array([UNEDITED if b is None or b.under is None else b.under for b in bound])


@dataclasses.dataclass(frozen=True)
class Plan:
    """The slots, and what must be computed for each condition.

    The conditions of the grid come first, then those that others read `under`.

    Attributes:
        terms: Each condition's terms.
        starts: The first step that it can change.
        stops: The step after the last one that anything needs of it.
        groups: The grid's conditions, gathered by their donors and sorted by start.
    """

    slot_plans: Sequence[SlotPlan]
    terms: Sequence[Sequence[Bound]]
    starts: Int[np.ndarray, "condition"]
    stops: Int[np.ndarray, "condition"]
    groups: Sequence[Int[np.ndarray, "member"]]

    @functools.cached_property
    def order(self) -> Int[np.ndarray, "condition"]:
        """The order to run in. It lets each donor be run once for a block."""
        return np.concatenate(self.groups)

    def present(self, condition: int, count: int) -> Bool[np.ndarray, "example"]:
        """Says which examples are long enough to have the positions that a condition edits."""
        present = np.ones(count, bool)
        for bound in self.terms[condition]:
            for axis in RAGGED:
                if axis in bound.masks and bound.masks[axis].ndim == 2:
                    present &= bound.masks[axis][:count].any(1)
            if bound.under is not None:
                present &= self.present(bound.under, count)
        return present
