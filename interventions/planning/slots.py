"""Checks the terms of every condition, assigns them to slots, and builds the plan's table."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from interventions.errors import InputError
from interventions.language import ops
from interventions.language.by_example import value_in
from interventions.planning.binding import SAME_STEP, Binder, Bound, check_fit, steps_in
from interventions.planning.columns import Column
from interventions.planning.grid import EditGrid, Grid, with_values
from interventions.planning.layout import Layout
from interventions.planning.plan import Plan, SlotPlan
from interventions.planning.sections import Numbers, Section, sections_of
from interventions.planning.swept import Swept, by_cell, for_values, number_rows, values_of
from interventions.running.program import UNEDITED, Slot
from interventions.store.functions import keyed, traced


class _Use(NamedTuple):
    """One term of a section, as rows of its slot's table.

    Attributes:
        first: Its first condition, and its place among that condition's terms.
        shape: That of `conditions`.
        leaves: The arrays of its op.
        under: The conditions that it reads, if any.
    """

    first: tuple[int, int]
    conditions: Numbers
    shape: tuple[int, ...]
    bound: Bound
    leaves: list[Any]
    under: Numbers | None


def plan(
    grid: Grid, baseline: EditGrid | None, layout: Layout, *, seed: int, halt: bool, gradients: bool
) -> Plan:
    """Returns the plan of a grid, or raises a mistake in one of its conditions."""
    cells = len(grid.conditions)
    sections, count = sections_of([*grid.parts, baseline] if baseline else grid.parts)
    _add_donors_to_pool(sections, layout)
    planner = _Planner(layout, count, seed, halt)
    inherited: list[_Use] = []
    if baseline:
        # Its number follows those of the grid's conditions, which all have its terms.
        (alone,) = (section for section in sections if _first(section.conditions) == cells)
        sections = [section for section in sections if section is not alone]
        inherited = planner.add(alone, [], np.arange(cells + 1))
    in_grid = []
    for section in sections:
        if _first(section.conditions) < cells:
            in_grid.append(planner.add(section, inherited, section.conditions))
        else:
            planner.add(section, [], section.conditions)
            planner.stand_ins[section.conditions] = section.first_alike()
    # A stand-in must run for as long as any condition that it stands for.
    np.maximum.at(planner.stops, planner.stand_ins[cells:], planner.stops[cells:].copy())
    return Plan(
        planner.slot_plans(gradients),
        planner.starts,
        planner.stops,
        _groups(in_grid, planner.starts[:cells]),
        cells if baseline else UNEDITED,
    )


def slot_for(bound: Bound, rank: int) -> Slot:
    """Returns the slot that a term needs. `rank` counts the terms before it at its site."""
    leaves, structure = jax.tree.flatten(bound.op)
    own = (value_in(values_of(leaf)[0], 0) for leaf in leaves)
    kinds = tuple((np.shape(leaf), _dtype(leaf)) for leaf in own)
    return Slot(bound.site, rank, type(bound.op), structure, kinds, bound.source, bound.joint)


class _Planner:
    """Gathers the uses of each slot, and the steps that each condition must run."""

    def __init__(self, layout: Layout, conditions: int, seed: int, halt: bool) -> None:
        self._layout, self._binder, self._halt = layout, Binder(layout, seed), halt
        self._uses: dict[Slot, list[_Use]] = {}
        self.starts, self.stops = np.full((2, conditions), layout.steps)
        self.stand_ins = np.arange(conditions)

    def add(self, section: Section, inherited: Sequence[_Use], users: Numbers) -> list[_Use]:
        """Binds a section's terms, which follow `inherited` ones, for the conditions in `users`."""
        layout, first, shape = self._layout, _first(users), getattr(users, "shape", ())
        ranks = collections.Counter(use.bound.site for use in inherited)
        added: list[_Use] = []
        start: Any = layout.steps
        for place, term in enumerate(section.terms):
            bound, under = self._binder.bind(term), section.unders.get(place)
            leaves = jax.tree.leaves(bound.op)
            if any(_is_traced(values_of(leaf)[0]) for leaf in leaves):
                raise InputError("A sweep cannot run under jax.grad, jit or vmap. Use run.")
            uses = self._uses.setdefault(slot_for(bound, ranks[bound.site]), [])
            if not uses:
                example = with_values(term, lambda name, value: values_of(value)[0])
                check_fit(example, bound.one_op, layout)
            added.append(_Use((first, len(inherited) + place), users, shape, bound, leaves, under))
            uses.append(added[-1])
            ranks[bound.site] += 1
            steps = bound.masks.get(layout.step_axis)
            if under is not None:
                self.stops[under] = by_cell(for_values(self._stop, steps, bound.source_step))
            # Until another term has changed the run, there is nothing to restore.
            if inherited or term.kind != "restore":
                start = np.minimum(start, by_cell(for_values(self._first_step, steps)))
        self.starts[section.conditions] = start
        return added

    def slot_plans(self, gradients: bool) -> list[SlotPlan]:
        """Returns the table of each slot, by rank and then in the order of their first uses."""
        for uses in self._uses.values():
            uses.sort(key=lambda use: use.first)
        ordered = sorted(self._uses.items(), key=lambda item: (item[0].rank, item[1][0].first))
        return [
            self._table(_keyed(slot, uses[0].bound, self._layout, gradients), uses)
            for slot, uses in ordered
        ]

    def _table(self, slot: Slot, uses: Sequence[_Use]) -> SlotPlan:
        shapes, bounds = [use.shape for use in uses], [use.bound for use in uses]
        conditions = _joined([use.conditions for use in uses], shapes)
        row_of = np.full(len(self.starts) + 1, -1, np.int32)
        row_of[conditions] = np.arange(len(conditions))
        positions = self._layout.positions
        return SlotPlan(
            slot,
            row_of,
            leaves=[
                Column.of([use.leaves[number] for use in uses], shapes, axes=len(shape))
                for number, (shape, _) in enumerate(slot.leaves)
            ],
            masks={
                axis: Column.of([bound.masks[axis] for bound in bounds], shapes, axes=1)
                for axis in bounds[0].masks
            },
            source_step=Column.of([bound.source_step for bound in bounds], shapes),
            donor=Column.of([bound.donors for bound in bounds], shapes),
            source_positions=Column.of([bound.reads for bound in bounds], shapes, axes=1),
            under=_joined([use.under for use in uses], shapes) if slot.run == "edited" else None,
            stand_ins=self.stand_ins,
            positions=positions.size if positions else None,
        )

    def _first_step(self, mask: Any) -> int:
        """Returns the first step that a term edits, or the number of steps if it edits none."""
        if mask is None:
            # An edit of the readout can move the halt past the steps that the baseline ran.
            return 0 if self._halt else self._layout.steps
        return int(steps[0]) if len(steps := steps_in(mask)) else self._layout.steps

    def _stop(self, mask: Any, source_step: Any) -> int:
        """Returns the step after the last one that a term reads."""
        if (latest := int(np.max(source_step))) != SAME_STEP:
            return latest + 1
        return self._layout.steps if mask is None else int(steps_in(mask).max(initial=0)) + 1


def _add_donors_to_pool(sections: Sequence[Section], layout: Layout) -> None:
    """Adds other sets of examples to the pool, in the order in which conditions name them.

    Fingerprints hold their places there, which must not depend on how a grid is cut.
    """
    named = []
    for section in sections:
        for place, term in enumerate(section.terms):
            argument = "over" if term.kind == "mean" else "donor"
            if isinstance(given := term.arguments.get(argument), Swept):
                cells = given.first_cells(np.shape(section.conditions))
                firsts = np.ravel(section.conditions)[cells].tolist()
            else:
                firsts = [_first(section.conditions)]
            for first, value in zip(firsts, values_of(given), strict=True):
                if not (value is None or isinstance(value, int | np.integer)):
                    named.append((first, place, argument, value))
    for _, _, argument, value in sorted(named, key=lambda entry: entry[:2]):
        (layout.examples.rows_of if argument == "over" else layout.examples.donors)(value)


def _groups(
    sections: Sequence[Sequence[_Use]], starts: Int[np.ndarray, "condition"]
) -> list[Int[np.ndarray, "member"]]:
    """Gathers the conditions whose terms name the same donors, and sorts each group by start."""
    turns, readers = [], []
    for uses in sections:
        for turn, use in enumerate(use for use in uses if use.bound.donors is not None):
            turns.append(turn)
            readers.append(use)
    # For each condition, the donors of its first term that has any, of its second, and so on.
    donors = np.full((max(turns, default=0) + 1, len(starts)), -1, np.int32)
    if readers:
        shapes = [use.shape for use in readers]
        places = _joined(turns, shapes), _joined([use.conditions for use in readers], shapes)
        donors[places] = Column.of([use.bound.donors for use in readers], shapes).index
    _, group_of = number_rows(list(donors))
    order, ends = np.lexsort((starts, group_of)), np.bincount(group_of).cumsum().tolist()
    return [order[start:end] for start, end in itertools.pairwise([0, *ends])]


def _keyed(slot: Slot, bound: Bound, layout: Layout, gradients: bool) -> Slot:
    """Returns a slot in which a user's function goes by what it computes, not by its identity."""
    if slot.kind not in (ops.Apply, ops.ReplacePart):
        return slot
    op: Any = bound.one_op
    blank, x = ops.Context(None, None), layout.operand(slot.site)  # type: ignore[arg-type]
    fn = keyed(op.fn, lambda: traced(lambda op, x: op(x, blank), op, x, gradients=gradients))
    return dataclasses.replace(slot, structure=jax.tree.structure(slot.kind(fn, op.params)))


def _joined(numbers: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> Int[np.ndarray, "row"]:
    """Lays numbers for the cells of several sections end to end."""
    return np.concatenate(
        [
            np.broadcast_to(own, shape).ravel() if shape else (own,)
            for own, shape in zip(numbers, shapes, strict=True)
        ]
    )


def _first(conditions: Numbers) -> int:
    return conditions if isinstance(conditions, int) else int(conditions.flat[0])


def _is_traced(leaf: Any) -> bool:
    return isinstance(getattr(leaf, "values", leaf), jax.core.Tracer)


def _dtype(leaf: Any) -> str:
    return _name_of(leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype)


@functools.cache
def _name_of(dtype: Any) -> str:
    """NumPy takes longer to name a type than a term takes to bind."""
    return str(dtype)
