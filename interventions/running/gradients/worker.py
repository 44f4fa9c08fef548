"""Takes examples through the backward passes of attribution, and sums each condition's share."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from interventions.devices.sizing import size_in_bytes
from interventions.language.places import AMONG
from interventions.language.records import Labelled
from interventions.planning.binding import Bound, steps_in
from interventions.planning.job import Job
from interventions.running.gradients.kernel import Gated, Objective, gate_gradients
from interventions.running.program import BY_LANE, UNEDITED, Rows, Scores, Shared
from interventions.running.rows.worker import lanes_of, shared_of

# One backward pass: the example, the variant, the step that moves, and how far.
Point = tuple[int, int, int, float]


class Attributor:
    """A worker that takes a block of examples through every slot, and then has their rows."""

    def __init__(self, job: Job, objective: Objective, integrate: int) -> None:
        self._job, numbers = job, range(len(job.program.slots))
        self._slots = [_Slot(job, number, objective, integrate) for number in numbers]
        self.score_shapes = _scores(np.zeros(1), np.zeros(1))
        self.sizes = (self._slots[0].lanes,)
        self.work = job.examples.count * sum(slot.passes for slot in self._slots)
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
                for points, outputs in slot.launch(block, shared):
                    yield (number, points, outputs), len(points)
            yield (None, block, None), 0

    def rows(self, outputs: tuple[Any, Any, Any]) -> Iterator[Rows]:
        (number, points, found), conditions = outputs, len(self._job.grid.conditions)
        if number is not None:
            for point, value, gradient in zip(points, *found, strict=False):
                # The last place holds the unedited objective.
                sums = self._sums.setdefault(int(point[0]), np.zeros(conditions + 1))
                self._slots[number].add_to(sums, point, value, gradient)
            return
        effects = np.stack([self._sums.pop(example) for example in points.tolist()])
        unedited, effects[:, -1] = effects[:, -1:].copy(), 0
        rows, columns = np.indices(effects.shape).reshape(2, -1)
        scores = _scores(effects.ravel(), (unedited + effects).ravel())
        yield Rows(points[rows], np.where(columns < conditions, columns, UNEDITED), scores)


def _scores(effects: Float[np.ndarray, "row"], estimates: Float[np.ndarray, "row"]) -> Scores:
    named: dict[str, Any] = {"attribution": effects, "estimate": estimates}
    metrics = {name: Labelled(x.astype(np.float32), ()) for name, x in named.items()}
    return Scores(metrics, {}, ~np.isnan(named["estimate"]))


class _Slot:
    """Finds the share of each condition's effect that is due to one slot."""

    def __init__(self, job: Job, number: int, objective: Objective, integrate: int) -> None:
        self._job, self._number, self._objective = job, number, objective
        self._slot_plan = slot_plan = job.plan.slot_plans[number]
        site = job.layout.sites[slot_plan.slot.site]
        # An axis that every condition takes whole needs only one gate.
        self._axes = {
            axis: size
            if axis in (*site.loops, *slot_plan.slot.joint)
            or not all(b.masks[axis].all() for b in slot_plan.bound.values())
            else 1
            for axis, size in job.layout.sizes[slot_plan.slot.site].items()
        }
        # Conditions that write the same values, wherever they write them, form one variant.
        variants: dict[Any, list[int]] = {}
        for condition, bound in slot_plan.bound.items():
            leaves = tuple(
                id(x) if np.ndim(x) else np.asarray(x).item() for x in jax.tree.leaves(bound.op)
            )
            key = leaves, np.asarray(bound.source_step).tobytes(), id(bound.donors), id(bound.reads)
            variants.setdefault(key, []).append(condition)
        self._variants = list(variants.values())
        self._integrate, self._stepped = integrate, bool(site.loops)
        self.passes = sum(len(self._points(variant)) for variant in self._variants)
        activations = [size_in_bytes(x) for x in job.layout.activations.values()]
        inner = max(
            math.prod(job.layout.sizes[name][loop] for loop in each.loops[1:])
            for name, each in job.layout.sites.items()
        )
        per_lane = inner * (sum(activations) + 3 * job.program.steps * max(activations))
        self.lanes = job.device_budget.lanes(
            widest=max(activations), per_lane=per_lane, given=job.lanes
        )

    def add_to(
        self, sums: Float[np.ndarray, "column"], point: Point, value: float, gradient: np.ndarray
    ) -> None:
        """Adds one backward pass to an example's effects, and fills in its unedited objective."""
        example, variant, step, share = point
        if not share:
            sums[-1] = value
            if self._integrate:
                return
        steps = slice(step, step + 1) if share and self._stepped else slice(None)
        for condition in self._variants[variant]:
            first, *rest = self._masks(self._slot_plan.bound[condition], example)
            among = self._among(self._slot_plan.bound[condition])
            picked = (gradient if among is True else gradient * among)[steps]
            picked = picked[np.ix_(first[steps], *rest)]
            sums[condition] += picked.sum(dtype=float) / max(self._integrate, 1)

    def _points(self, variant: list[int]) -> list[tuple[int, float]]:
        """Returns the step to move and how far, for each backward pass. The first moves nothing."""
        axis, bound = self._job.layout.step_axis, self._slot_plan.bound
        steps = [0]
        if self._stepped:
            steps = sorted({n for c in variant for n in steps_in(bound[c].masks[axis]).tolist()})
        shares = [(k + 0.5) / self._integrate for k in range(self._integrate)]
        return [(0, 0.0), *itertools.product(steps, shares)]

    def _masks(self, bound: Bound, example: int) -> list[Bool[np.ndarray, "size"]]:
        masks = (bound.masks[axis] for axis in self._axes)
        own = (mask[example] if mask.ndim == 2 else mask for mask in masks)
        return [mask[:size] for mask, size in zip(own, self._axes.values(), strict=True)]

    def _among(self, bound: Bound) -> Bool[np.ndarray, "*site"] | Literal[True]:
        """Returns the mask of a term's set of places, over all the gates."""
        if not bound.joint:
            return True
        sizes = [size if axis in bound.joint else 1 for axis, size in self._axes.items()]
        return np.broadcast_to(bound.masks[AMONG].reshape(sizes), tuple(self._axes.values()))

    def launch(
        self, block: Int[np.ndarray, "example"], shared: Shared
    ) -> Iterator[tuple[list[Point], Any]]:
        """Starts the backward passes of some examples, and yields each call's and its outputs."""
        job, lanes = self._job, self.lanes * self._job.copies
        waiting: Iterator[Any] = (
            (example, number, *point)
            for number, variant in enumerate(self._variants)
            for example, point in itertools.product(block.tolist(), self._points(variant))
        )

        @functools.lru_cache(1)
        def selected(example: int, variant: int) -> Bool[np.ndarray, "*site"]:
            union = np.zeros(tuple(self._axes.values()), bool)
            for condition in self._variants[variant]:
                bound = self._slot_plan.bound[condition]
                cells, among = np.ix_(*self._masks(bound, example)), self._among(bound)
                union[cells] |= True if among is True else among[cells]
            return union

        while rows := list(itertools.islice(waiting, lanes)):
            gates = np.zeros((lanes, *self._axes.values()), np.float32)
            for lane, (example, variant, step, share) in enumerate(rows):
                if share:
                    where = step if self._stepped else ...
                    gates[lane][where] = share * selected(example, variant)[where]
            filled = [rows[min(lane, len(rows) - 1)] for lane in range(lanes)]
            examples, conditions = np.array([(e, self._variants[v][0]) for e, v, *_ in filled]).T
            donors = job.examples.take(self._slot_plan.donors(conditions, examples))
            gated = job.program.place(
                Gated(lanes_of(job, examples, conditions), donors, gates), BY_LANE
            )
            yield rows, gate_gradients(job.program, self._number, self._objective, shared, gated)
