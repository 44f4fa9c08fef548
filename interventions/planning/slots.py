"""Checks every condition, and assigns its terms to slots. It keeps a few numbers for each."""

import array
import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from interventions.errors import InputError
from interventions.language import ops
from interventions.language.by_example import value_in
from interventions.language.edits import Term
from interventions.planning.binding import SAME_STEP, Bound, bind, check_fit, steps_in
from interventions.planning.examples import Examples
from interventions.planning.grid import Condition
from interventions.planning.layout import Layout
from interventions.planning.lazy import Lazy
from interventions.planning.plan import Plan, SlotPlan, Users
from interventions.running.program import UNEDITED, Slot
from interventions.store.functions import keyed, traced


def plan(
    conditions: Sequence[Condition],
    baseline: Sequence[Term],
    layout: Layout,
    examples: Examples,
    *,
    seed: int,
    halt: bool,
    gradients: bool,
) -> Plan:
    """Returns the plan, or raises the first mistake."""
    # A run that a term reads `under` is a further condition. These say whose it is, and back.
    readers: list[tuple[int, int]] = []
    unders: dict[tuple[int, int], int] = {}
    stops = array.array("i", [layout.steps]) * (len(conditions) + bool(baseline))
    first_under = len(stops)

    def unbound(number: int) -> Sequence[Term]:
        if number < len(conditions):
            return (*baseline, *conditions[number].terms)
        if number < first_under:
            return baseline
        reader, place = readers[number - first_under]
        return unbound(reader)[place].arguments["under"].terms

    def bound_terms(number: int) -> list[Bound]:
        found = []
        for place, term in enumerate(unbound(number)):
            found.append(bind(term, layout, examples, seed))
            if term.arguments.get("under"):
                inherited = number < len(conditions) and place < len(baseline)
                if (reader := (len(conditions) if inherited else number, place)) not in unders:
                    unders[reader] = len(stops)
                    readers.append(reader)
                    stops.append(_stop(found[-1], layout))
                found[-1] = dataclasses.replace(found[-1], under=unders[reader])
        return found

    terms = Lazy(lambda: len(stops), bound_terms)
    slots: dict[Slot, _Filling] = {}
    starts, group_of, groups = array.array("i"), array.array("i"), dict[tuple[int, ...], int]()
    # `terms` grows as it is read.
    for number, own in enumerate(terms):
        ranks: collections.Counter[str] = collections.Counter()
        starts.append(layout.steps)
        for place, (term, bound) in enumerate(zip(unbound(number), own, strict=True)):
            leaves, slot = jax.tree.leaves(bound.op), slot_for(bound, ranks[bound.site])
            ranks[bound.site] += 1
            if any(isinstance(getattr(x, "values", x), jax.core.Tracer) for x in leaves):
                raise InputError("A sweep cannot run under jax.grad, jit or vmap. Use run.")
            if slot not in slots:
                check_fit(term, bound.one_op, layout)
                slots[slot] = _Filling(bound, leaves)
            slots[slot].add(number, place, bound, leaves)
            # Until another term has changed the run, there is nothing to restore.
            inherited = len(baseline) if number < len(conditions) else 0
            if place >= inherited and (inherited or term.kind != "restore"):
                starts[number] = min(starts[number], _first_step(bound, layout, halt))
        if number < len(conditions):
            donors = tuple(id(bound.donors) for bound in own if bound.donors is not None)
            group_of.append(groups.setdefault(donors, len(groups)))
    order = np.lexsort((starts[: len(conditions)], group_of))
    slot_plans = [
        filling.slot_plan(slot, terms, layout, gradients) for slot, filling in slots.items()
    ]
    return Plan(
        sorted(slot_plans, key=lambda slot_plan: slot_plan.slot.rank),
        terms,
        np.array(starts, int),
        np.array(stops, int),
        np.split(order, np.bincount(group_of).cumsum()[:-1]),
        len(conditions) if baseline else UNEDITED,
    )


def slot_for(bound: Bound, rank: int) -> Slot:
    """Returns the slot that a term needs. `rank` counts the terms before it at its site."""
    leaves, structure = jax.tree.flatten(bound.op)
    own = (value_in(leaf, 0) for leaf in leaves)
    kinds = tuple((np.shape(leaf), _dtype(leaf)) for leaf in own)
    return Slot(bound.site, rank, type(bound.op), structure, kinds, bound.source, bound.joint)


class _Filling:
    """Gathers the terms of one slot."""

    def __init__(self, first: Bound, leaves: list[Any]) -> None:
        self._first, self._rows = first, array.array("i")
        # Scalars always travel with the lane, so that sweeping one needs no other program.
        self._shared = [leaf if np.ndim(leaf) else None for leaf in leaves]
        self._pools: dict[int, tuple[int, np.ndarray]] = {}

    def add(self, condition: int, place: int, bound: Bound, leaves: list[Any]) -> None:
        """Notes that this term of a condition is in the slot."""
        self._shared = [a if a is b else None for a, b in zip(self._shared, leaves, strict=True)]
        pool = -1
        if bound.donors is not None:
            pool, _ = self._pools.setdefault(id(bound.donors), (len(self._pools), bound.donors))
        self._rows.extend((condition, place, pool))

    def slot_plan(
        self, slot: Slot, terms: Sequence[Sequence[Bound]], layout: Layout, gradients: bool
    ) -> SlotPlan:
        """Returns the slot's usage, in which a user's function goes by what it computes."""
        conditions, *columns = np.reshape(self._rows, (-1, 3)).T
        places, pool_of = table = np.full((2, len(terms)), -1, np.int32)
        table[:, conditions] = columns
        pools = np.array([donors for _, donors in self._pools.values()], np.int32, ndmin=2)
        size = layout.positions.size if layout.positions else None
        if isinstance(op := self._first.one_op, ops.Apply):
            blank = ops.Context(None, None)  # type: ignore[arg-type]
            x = layout.operand(slot.site)
            fn = keyed(
                op.fn, lambda: traced(lambda op, x: op(x, blank), op, x, gradients=gradients)
            )
            slot = dataclasses.replace(slot, structure=jax.tree.structure(ops.Apply(fn, op.params)))
        return SlotPlan(slot, Users(terms, places), self._first, self._shared, pools, pool_of, size)


def _dtype(leaf: Any) -> str:
    return str(leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype)


def _first_step(bound: Bound, layout: Layout, halt: bool) -> int:
    """Returns the first step that a term edits, or the number of steps if it edits none."""
    if (mask := bound.masks.get(layout.step_axis)) is None:
        # An edit of the readout can move the halt past the steps that the baseline ran.
        return 0 if halt else layout.steps
    return int(steps[0]) if len(steps := steps_in(mask)) else layout.steps


def _stop(bound: Bound, layout: Layout) -> int:
    """Returns the step after the last one that a term reads."""
    if (latest := int(np.max(bound.source_step))) != SAME_STEP:
        return latest + 1
    mask = bound.masks.get(layout.step_axis)
    return layout.steps if mask is None else int(steps_in(mask).max(initial=0)) + 1
