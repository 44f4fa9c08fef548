"""How all of a sweep's conditions fit into the slots of one program.

A slot is one kind of op at one site. Every row passes through every slot, and a row's
condition switches on those that it uses.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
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

    def on(self, conditions: Int[np.ndarray, "lane"]) -> Bool[np.ndarray, "lane"]:
        """Says which lanes' conditions use the slot."""
        distinct, lanes = np.unique(conditions, return_inverse=True)
        return np.array([condition in self.bound for condition in distinct.tolist()])[lanes]

    def mask(
        self, axis: str, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> Bool[np.ndarray, "lane size"]:
        """Returns what each lane selects on an axis. It is arbitrary in a lane that is off."""
        return self._by_lane(lambda bound: bound.masks[axis], conditions, examples, 1)

    def source_steps(
        self, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> Int[np.ndarray, "lane"]:
        """Returns the step that each lane reads, or SAME_STEP."""
        return self._by_lane(lambda bound: bound.source_step, conditions, examples, 0)

    def reads(
        self, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> Int[np.ndarray, "lane position"]:
        """Returns the position of its donor that each lane reads at each of its own."""
        same = np.arange(self.positions or 0, dtype=np.int32)
        return self._by_lane(
            lambda bound: same if bound.reads is None else bound.reads.astype(np.int32),
            conditions,
            examples,
            1,
        )

    def slot_inputs(
        self, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> SlotInputs:
        """Returns the slot's inputs in each lane. Lanes that do not use it are switched off."""
        rows = conditions, examples
        masks = {axis: self.mask(axis, *rows) for axis in self.first.masks}
        varying = [
            self._by_lane(lambda bound, n=n: jax.tree.leaves(bound.op)[n], *rows)  # type: ignore[misc]
            if shared is None
            else None
            for n, shared in enumerate(self.shared)
        ]
        reads = self.reads(*rows) if self.positions else None
        return SlotInputs(self.on(conditions), masks, varying, self.source_steps(*rows), reads)

    def _by_lane(
        self,
        pick: Callable[[Bound], Any],
        conditions: Int[np.ndarray, "lane"],
        examples: Int[np.ndarray, "lane"],
        axes: int | None = None,
    ) -> np.ndarray:
        """Deals out the conditions' values. Those with more than `axes` differ by example."""
        distinct, lanes = np.unique(conditions, return_inverse=True)
        values = [pick(self.bound.get(condition, self.first)) for condition in distinct.tolist()]
        own = [isinstance(x, PerExample) if axes is None else np.ndim(x) > axes for x in values]
        if not any(own):
            return np.array(values)[lanes]
        values = [x.array if isinstance(x, PerExample) else x for x in values]
        rows = zip(lanes.tolist(), np.where(self.on(conditions), examples, 0).tolist(), strict=True)
        return np.array([values[n][example] if own[n] else values[n] for n, example in rows])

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
        baseline: The further condition that holds the baseline's terms alone, or UNEDITED. Each
            condition of the grid has those terms before its own, and starts by its own.
    """

    slot_plans: Sequence[SlotPlan]
    terms: Sequence[Sequence[Bound]]
    starts: Int[np.ndarray, "condition"]
    stops: Int[np.ndarray, "condition"]
    groups: Sequence[Int[np.ndarray, "member"]]
    baseline: int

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
