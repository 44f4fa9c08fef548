"""Fits all of a sweep's conditions into the slots of one program.

A slot is one kind of op at one site. Every row passes through every slot, and a row's
condition switches on those that it uses.
"""

import collections
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int

from interventions.binding import SAME_STEP, Bound, bind, check_fit
from interventions.examples import Examples
from interventions.grid import Condition
from interventions.layout import Layout
from interventions.positions import RAGGED
from interventions.program import UNEDITED, Setting, Slot


@dataclasses.dataclass(frozen=True)
class Usage:
    """The conditions that use a slot, by number, and the op's leaves that they all share."""

    slot: Slot
    bound: dict[int, Bound]
    shared: list[Any]
    # The padded length of sequences.
    positions: int | None

    def settings(
        self, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> Setting:
        """Returns the slot's setting in each lane. Lanes that do not use it are switched off."""
        spare = next(iter(self.bound.values()))
        distinct, lanes = np.unique(conditions, return_inverse=True)
        bound = [self.bound.get(condition, spare) for condition in distinct.tolist()]
        on = np.array([condition in self.bound for condition in distinct.tolist()])[lanes]
        rows = list(zip(lanes.tolist(), np.where(on, examples, 0).tolist(), strict=True))
        masks = {
            axis: np.array([bound[lane].masks[axis][example] for lane, example in rows])
            if mask.ndim == 2
            else np.array([each.masks[axis] for each in bound])[lanes]
            for axis, mask in spare.masks.items()
        }
        columns = zip(*(jax.tree.leaves(each.op) for each in bound), strict=True)
        varying = [
            np.stack(column)[lanes] if shared is None else None
            for column, shared in zip(columns, self.shared, strict=True)
        ]
        reads = None
        if self.positions:
            reads = np.tile(np.arange(self.positions, dtype=np.int32), (len(rows), 1))
            for row, (lane, example) in enumerate(rows):
                if (moved := bound[lane].reads) is not None:
                    reads[row] = moved[example]
        steps = np.array([each.source_step for each in bound])[lanes]
        return Setting(on, masks, varying, steps, reads)

    def donors(
        self, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> Int[np.ndarray, "lane"]:
        """Returns each lane's donor. A lane that needs none gets its own example."""
        donors = examples.copy()
        for condition in np.unique(conditions):
            if (bound := self.bound.get(condition)) and bound.donors is not None:
                lanes = conditions == condition
                donors[lanes] = bound.donors[examples[lanes]]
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

    usages: Sequence[Usage]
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


def plan(
    conditions: Sequence[Condition], layout: Layout, examples: Examples, *, seed: int, halt: bool
) -> Plan:
    """Checks every condition, and assigns its terms to slots."""
    slots: dict[Slot, dict[int, Bound]] = {}
    waiting = [(condition.terms, layout.steps) for condition in conditions]
    terms, starts = [], []
    # The list grows as terms are found that read a run under another edit.
    for number, (unbound, _) in enumerate(waiting):
        ranks: collections.Counter[str] = collections.Counter()
        terms.append(list[Bound]())
        starts.append(layout.steps)
        for term in unbound:
            bound = bind(term, layout, examples, seed)
            if under := term.arguments.get("under"):
                bound = dataclasses.replace(bound, under=len(waiting))
                waiting.append((under.terms, _stop(bound, layout)))
            leaves, structure = jax.tree.flatten(bound.op)
            kinds = tuple((np.shape(leaf), str(_dtype(leaf))) for leaf in leaves)
            slot = Slot(bound.site, ranks[bound.site], structure, kinds, bound.source)
            ranks[bound.site] += 1
            if slot not in slots:
                check_fit(term, bound.op, layout)
            slots.setdefault(slot, {})[number] = bound
            terms[number].append(bound)
            # Until another term has changed the run, there is nothing to restore.
            if term.kind != "restore":
                starts[number] = min(starts[number], first_step(bound, layout, halt))
    groups: dict[tuple[int, ...], list[int]] = {}
    for number in range(len(conditions)):
        donors = tuple(id(bound.donors) for bound in terms[number] if bound.donors is not None)
        groups.setdefault(donors, []).append(number)
    size = layout.positions.size if layout.positions else None
    usages = [Usage(slot, by, _shared(list(by.values())), size) for slot, by in slots.items()]
    return Plan(
        sorted(usages, key=lambda usage: usage.slot.rank),
        terms,
        np.array(starts),
        np.array([stop for _, stop in waiting]),
        [np.array(sorted(group, key=starts.__getitem__)) for group in groups.values()],
    )


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype


def first_step(bound: Bound, layout: Layout, halt: bool = False) -> int:
    """Returns the first step that a term edits, or the number of steps if it edits none."""
    if (mask := bound.masks.get(layout.step_axis)) is None:
        # An edit of the readout can move the halt past the steps that the baseline ran.
        return 0 if halt else layout.steps
    return int(mask.argmax()) if mask.any() else layout.steps


def _stop(bound: Bound, layout: Layout) -> int:
    """Returns the step after the last one that a term reads."""
    if bound.source_step != SAME_STEP:
        return bound.source_step + 1
    mask = bound.masks.get(layout.step_axis)
    return layout.steps if mask is None else int(np.flatnonzero(mask)[-1]) + 1


def _shared(bound: Sequence[Bound]) -> list[Any]:
    """Returns the op's leaves that are one array in every condition, with None for the others.

    Scalars always travel with the lane, so that sweeping one needs no other program.
    """
    columns = zip(*(jax.tree.leaves(each.op) for each in bound), strict=True)
    return [
        first if np.ndim(first) and all(other is first for other in rest) else None
        for first, *rest in columns
    ]
