"""Takes examples through the backward passes of attribution, and sums each condition's share."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from interventions.language.records import Labelled
from interventions.planning.binding import steps_in
from interventions.planning.columns import Column
from interventions.planning.job import Job
from interventions.planning.plan import SlotPlan
from interventions.planning.swept import number_rows
from interventions.rounding import ceil_div
from interventions.running.gradients.gates import Gates
from interventions.running.gradients.kernel import Gated, Objective, gate_gradients
from interventions.running.program import BY_LANE, UNEDITED, Rows, Scores, Shared
from interventions.running.rows.worker import lanes_of, shared_of


class Pass(NamedTuple):
    """One backward pass. At `step`, a variant's cells have moved `share` of the way to the edit."""

    example: int
    variant: int
    step: int
    share: float


class Attributor:
    """The worker of `attribute`. A block of examples is done once it has been through all slots."""

    def __init__(self, job: Job, objective: Objective, integrate: int) -> None:
        self._job, numbers = job, range(len(job.program.slots))
        self._slots = [_SlotPasses(job, number, objective, integrate) for number in numbers]
        self.score_shapes = _scores(np.zeros(1), np.zeros(1))
        self.sizes = (self._slots[0].lanes,)
        self.work = job.examples.count * sum(slot.passes for slot in self._slots)
        # By unfinished example: each condition's effect so far, and then the unedited objective.
        self._sums: dict[int, Float[np.ndarray, "column"]] = {}

    def launch(self, todo: Bool[np.ndarray, "example column"]) -> Iterator[tuple[Any, int]]:
        job, shared = self._job, shared_of(self._job)
        passes = sum(slot.passes for slot in self._slots)
        # Enough examples to fill the lanes, and no more, so that they finish soon.
        lanes = self.sizes[0] * job.copies
        size = lanes // math.gcd(lanes, *(slot.passes for slot in self._slots))
        for first in range(0, job.examples.count, size):
            block = np.arange(first, min(first + size, job.examples.count))
            if not todo[block].any():
                yield None, len(block) * passes
                continue
            for number, slot in enumerate(self._slots):
                for launched, outputs in slot.launch(block, shared):
                    yield (number, launched, outputs), len(launched)
            # This marks the block as finished.
            yield (None, block, None), 0

    def rows(self, outputs: tuple[Any, Any, Any]) -> Iterator[Rows]:
        (number, work, found), conditions = outputs, len(self._job.grid.conditions)
        if number is not None:
            for done, objective, gradient in zip(work, *found, strict=False):
                if (example := int(done.example)) not in self._sums:
                    self._sums[example] = np.zeros(conditions + 1)
                self._slots[number].add_to(self._sums[example], done, objective, gradient)
            return
        effects = np.stack([self._sums.pop(example) for example in work.tolist()])
        unedited, effects[:, -1] = effects[:, -1:].copy(), 0
        rows, columns = np.indices(effects.shape).reshape(2, -1)
        scores = _scores(effects.ravel(), (unedited + effects).ravel())
        yield Rows(work[rows], np.where(columns < conditions, columns, UNEDITED), scores)


def _scores(effects: Float[np.ndarray, "row"], estimates: Float[np.ndarray, "row"]) -> Scores:
    named: dict[str, Any] = {"attribution": effects, "estimate": estimates}
    metrics = {name: Labelled(x.astype(np.float32), ()) for name, x in named.items()}
    return Scores(metrics, {}, ~np.isnan(named["estimate"]))


class _SlotPasses:
    """Runs the backward passes of one slot, and finds its share of each condition's effect.

    Conditions that write the same values, wherever they write them, form a variant. They share
    their backward passes.
    """

    def __init__(self, job: Job, number: int, objective: Objective, integrate: int) -> None:
        self._job, self._number, self._objective = job, number, objective
        self._slot_plan = slot_plan = job.plan.slot_plans[number]
        self._gates, self._variants = Gates(slot_plan, job.layout), _variants(slot_plan)
        self._integrate = integrate
        self._has_steps = bool(job.layout.sites[slot_plan.slot.site].loops)
        self.passes = sum(len(self._moves(variant)) for variant in self._variants)
        self.lanes = lanes_for_gradients(
            job, ceil_div(job.examples.count * self.passes, job.copies)
        )

    def launch(
        self, block: Int[np.ndarray, "example"], shared: Shared
    ) -> Iterator[tuple[list[Pass], Any]]:
        """Starts the backward passes of some examples. Yields each call's, and its outputs."""
        job, lanes, slot_plan = self._job, self.lanes * self._job.copies, self._slot_plan
        waiting = (
            Pass(example, number, *move)
            for number, variant in enumerate(self._variants)
            for example, move in itertools.product(block.tolist(), self._moves(variant))
        )

        @functools.lru_cache(1)
        def selected(example: int, variant: int) -> Bool[np.ndarray, "*site"]:
            return self._gates.union(slot_plan.row_of[self._variants[variant]], example)

        while passes := list(itertools.islice(waiting, lanes)):
            gates = np.zeros((lanes, *self._gates.shape), np.float32)
            for lane, (example, variant, step, share) in enumerate(passes):
                if share:
                    where = step if self._has_steps else ...
                    gates[lane][where] = share * selected(example, variant)[where]
            # Lanes that are left over repeat the last pass.
            filled = passes + passes[-1:] * (lanes - len(passes))
            examples = np.array([one.example for one in filled])
            conditions = np.array([self._variants[one.variant][0] for one in filled])
            donors = job.examples.take(slot_plan.donors(conditions, examples))
            gated = job.program.place(
                Gated(lanes_of(job, examples, conditions), donors, gates), BY_LANE
            )
            yield passes, gate_gradients(job.program, self._number, self._objective, shared, gated)

    def add_to(
        self,
        sums: Float[np.ndarray, "column"],
        done: Pass,
        objective: float,
        gradient: Float[np.ndarray, "*site"],
    ) -> None:
        """Adds one backward pass to an example's effects, and fills in its unedited objective."""
        if not done.share:
            sums[-1] = objective
            if self._integrate:
                return
        elif self._has_steps:
            moved, gradient = gradient[done.step], np.zeros_like(gradient)
            gradient[done.step] = moved
        conditions = self._variants[done.variant]
        effects = self._gates.sums(gradient, self._slot_plan.row_of[conditions], done.example)
        sums[conditions] += effects / max(self._integrate, 1)

    def _moves(self, variant: Int[np.ndarray, "condition"]) -> list[tuple[int, float]]:
        """Returns the step to move and how far, for each backward pass. The first moves nothing."""
        steps = [0]
        if self._has_steps and self._integrate:
            masks = self._slot_plan.masks[self._job.layout.step_axis]
            used = np.unique(masks.index[self._slot_plan.row_of[variant]])
            steps = sorted({step for n in used for step in steps_in(masks.values[n]).tolist()})
        shares = [(k + 0.5) / self._integrate for k in range(self._integrate)]
        return [(0, 0.0), *itertools.product(steps, shares)]


def lanes_for_gradients(job: Job, rows: int, features: int = 0) -> int:
    """Returns how many backward passes a device runs at once, of `rows` in all.

    `features` is the number of values that an edit computes at each position, if those are many.
    """
    activations = list(job.built.values())
    inner = max(
        math.prod(job.layout.sizes[name][loop] for loop in site.loops[1:])
        for name, site in job.layout.sites.items()
    )
    per_lane = inner * (sum(activations) + 3 * job.program.steps * max(activations))
    hidden = np.float32().nbytes * features * (job.program.positions or 1)
    return job.device_budget.lanes(
        widest=max(*activations, hidden), per_lane=per_lane + 4 * hidden, given=job.lanes, rows=rows
    )


def _variants(slot_plan: SlotPlan) -> list[Int[np.ndarray, "condition"]]:
    """Gathers a slot's conditions by all their inputs but the masks."""

    def by_value(column: Column, key: Callable[[int, Any], Hashable]) -> Int[np.ndarray, "row"]:
        seen: dict[Hashable, int] = {}
        keys = itertools.starmap(key, enumerate(column.values))
        return np.array([seen.setdefault(own, len(seen)) for own in keys])[column.index]

    def leaf_key(number: int, leaf: Any) -> Hashable:
        return ("array", number) if np.ndim(leaf) else np.asarray(leaf).item()

    keys = [by_value(leaf, leaf_key) for leaf in slot_plan.leaves]
    keys.append(by_value(slot_plan.source_step, lambda _, step: np.asarray(step).tobytes()))
    keys += [slot_plan.donor.index, slot_plan.source_positions.index]
    conditions = slot_plan.conditions
    rows = slot_plan.row_of[conditions]
    _, variant_of = number_rows([key[rows] for key in keys])
    ordered = conditions[np.argsort(variant_of, kind="stable")]
    return np.split(ordered, np.bincount(variant_of).cumsum()[:-1])
