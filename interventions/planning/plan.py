"""The plan of a sweep: a table that says how each condition uses each slot of one program.

A slot is one kind of op at one site. Every row passes through every slot, and a row's condition
switches on those that it uses. In the arrays of conditions that these classes take, a negative
number stands for an unedited run.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from interventions.planning.binding import SAME_STEP
from interventions.planning.columns import Column
from interventions.planning.positions import RAGGED
from interventions.running.program import UNEDITED, Slot, SlotInputs

Indices = Int[np.ndarray, "lane"]


@dataclasses.dataclass(frozen=True, eq=False)
class SlotPlan:
    """The inputs of one slot, as columns with a row for each condition that uses it.

    Attributes:
        row_of: Each condition's row, or -1 if it leaves the slot off. One more -1 ends it, for
            unedited runs.
        leaves: For each of the op's arrays, its values.
        masks: For each axis of the site, what is selected.
        source_step: The step that is read, or SAME_STEP.
        donor: Each example's donor, as a place in the pool. None if the op reads no donor.
        source_positions: The donor's position that is read at each position, by example. None if
            that is the same position.
        under: The condition whose run each row reads, if the slot reads edited runs. Each
            reader has its own, as fingerprints record.
        stand_ins: For each condition, the first with the same terms, which is run in its place.
        positions: The padded length of sequences.
    """

    slot: Slot
    row_of: Int[np.ndarray, "condition+1"]
    leaves: Sequence[Column]
    masks: Mapping[str, Column]
    source_step: Column
    donor: Column
    source_positions: Column
    under: Int[np.ndarray, "row"] | None
    stand_ins: Int[np.ndarray, "condition"]
    positions: int | None

    @functools.cached_property
    def shared(self) -> list[Any]:
        """Each of the op's arrays that all conditions and examples share, and None for the others.

        Scalars always travel with the lane, so that sweeping one needs no other program.
        """
        return [
            leaf.values[0] if len(leaf.values) == 1 and np.ndim(leaf.values[0]) else None
            for leaf in self.leaves
        ]

    @property
    def conditions(self) -> Int[np.ndarray, "row"]:
        """The conditions that use the slot, rising."""
        return np.flatnonzero(self.row_of >= 0)

    @functools.cached_property
    def reads_its_own_step(self) -> bool:
        """Whether every condition reads no step but the one that it edits."""
        return all(np.ndim(step) == 0 and step == SAME_STEP for step in self.source_step.values)

    def on(self, conditions: Indices) -> Bool[np.ndarray, "lane"]:
        """Says which lanes' conditions use the slot."""
        return self._rows(conditions) >= 0

    def mask(
        self, axis: str, conditions: Indices, examples: Indices
    ) -> Bool[np.ndarray, "lane size"]:
        """Returns what each lane selects on an axis. It is arbitrary in a lane that is off."""
        return self.masks[axis].take(*self._cells(conditions, examples))

    def source_steps(self, conditions: Indices, examples: Indices) -> Indices:
        """Returns the step that each lane reads, or SAME_STEP."""
        return self.source_step.take(*self._cells(conditions, examples))

    def reads(self, conditions: Indices, examples: Indices) -> Int[np.ndarray, "lane position"]:
        """Returns the position of its donor that each lane reads at each of its own."""
        return self._reads.take(*self._cells(conditions, examples))

    def slot_inputs(self, conditions: Indices, examples: Indices) -> SlotInputs:
        """Returns the slot's inputs in each lane. Lanes that do not use it are switched off."""
        cells = self._cells(conditions, examples)
        masks = {axis: column.take(*cells) for axis, column in self.masks.items()}
        varying = [
            column.take(*cells) if shared is None else None
            for column, shared in zip(self.leaves, self.shared, strict=True)
        ]
        reads = self._reads.take(*cells) if self.positions else None
        return SlotInputs(self.on(conditions), masks, varying, self.source_step.take(*cells), reads)

    def donors(self, conditions: Indices, examples: Indices) -> Indices:
        """Returns each lane's donor. A lane that needs none gets its own example."""
        donors = examples.copy()
        if self.donor.values[0] is not None:
            rows = self._rows(conditions)
            on = rows >= 0
            donors[on] = self.donor.take(rows[on], examples[on])
        return donors

    def unders(self, conditions: Indices) -> Indices:
        """Returns the condition whose run each lane reads, or UNEDITED. Readers may share one."""
        if self.under is None:
            return np.full(np.shape(conditions), UNEDITED)
        rows = self._rows(conditions)
        return np.where(rows >= 0, self.stand_ins[self.under[rows]], UNEDITED)

    @functools.cached_property
    def gaps(self) -> list[tuple[Column, Bool[np.ndarray, "value sequence"]]]:
        """The columns of positions that some sequence lacks, each with who has which value."""
        found = []
        for column in (
            self.masks[axis] for axis in RAGGED if self.positions and axis in self.masks
        ):
            selects = np.array([mask.any(1) for mask in column.values])
            if not selects.all():
                found.append((column, selects))
        return found

    @functools.cached_property
    def _reads(self) -> Column:
        same = np.arange(self.positions or 0, dtype=np.int32)
        return self.source_positions.map(lambda reads: same if reads is None else reads, axes=1)

    def _rows(self, conditions: Indices) -> Indices:
        return self.row_of[np.maximum(conditions, -1)]

    def _cells(self, conditions: Indices, examples: Indices) -> tuple[Indices, Indices]:
        """Returns each lane's row and example. A lane that is off borrows the first of both."""
        rows = self._rows(conditions)
        return np.maximum(rows, 0), np.where(rows >= 0, examples, 0)


@dataclasses.dataclass(frozen=True)
class Plan:
    """The slots, and what must be computed for each condition.

    The conditions of the grid come first, then any baseline, then the runs that are read `under`.

    Attributes:
        starts: The first step that each condition can change.
        stops: The step after the last one that anything needs of it.
        groups: The grid's conditions, gathered by their donors and sorted by start.
        baseline: The condition that holds the baseline's terms alone, or UNEDITED. Each condition
            of the grid has those terms before its own, and its start counts only its own.
    """

    slot_plans: Sequence[SlotPlan]
    starts: Int[np.ndarray, "condition"]
    stops: Int[np.ndarray, "condition"]
    groups: Sequence[Int[np.ndarray, "member"]]
    baseline: int

    @functools.cached_property
    def order(self) -> Int[np.ndarray, "condition"]:
        """The order to run in. It lets each donor be run once for a block."""
        return np.concatenate(self.groups)

    @functools.cached_property
    def has_gaps(self) -> bool:
        """Whether some sequence lacks a position that some condition selects."""
        return any(slot_plan.gaps for slot_plan in self.slot_plans)

    def present(
        self, conditions: int | Int[np.ndarray, "condition"], count: int
    ) -> Bool[np.ndarray, "*condition example"]:
        """Says which of `count` examples are long enough for the positions that conditions edit."""
        if np.ndim(conditions) == 0:
            return self.present(np.array([conditions]), count)[0]
        conditions = np.asarray(conditions)
        present = np.ones((len(conditions), count), bool)
        for slot_plan in self.slot_plans if self.has_gaps else ():
            if not (slot_plan.gaps or slot_plan.under is not None):
                continue
            on = slot_plan.on(conditions)
            for column, selects in slot_plan.gaps:
                present[on] &= selects[column.index[slot_plan.row_of[conditions[on]]], :count]
            if slot_plan.under is not None and on.any():
                present[on] &= self.present(slot_plan.unders(conditions[on]), count)
        return present
