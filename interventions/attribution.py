"""`attribute`: estimate what every condition of some edits would do, from gradients."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from interventions.binding import Bound
from interventions.devices import lanes_per_device, size_in_bytes
from interventions.edits import Edit
from interventions.errors import InputError
from interventions.gates import Gated, Objective, gate_gradients
from interventions.job import Job, check_number, prepare
from interventions.program import BY_LANE, UNEDITED, Rows, Scores, Shared
from interventions.records import Labelled
from interventions.results import Results
from interventions.runner import lanes_of, one_behind, shared_of
from interventions.sites import Model
from interventions.sweep import counter


def attribute(
    model: Model,
    data: Any,
    edits: Edit | Sequence[Edit],
    *,
    objective: Objective | None = None,
    integrate: int = 0,
    steps: int | None = None,
    seed: int = 0,
    precision: str = "highest",
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> xr.Dataset:
    """Estimates each condition's effect as (edited - unedited activation) times the gradient.

    Conditions that differ only in what they select share one backward pass. The estimate of
    a composed edit is the sum of its parts'. Arguments not listed here are those of `sweep`.

    Args:
        model: As for `sweep`.
        data: As for `sweep`.
        edits: As for `sweep`, without `freeze`, `restore` or `under`.
        objective: `fn(output, example)`, a differentiable number. By default `data.objective`.
        integrate: Average the gradient over this many points on the way from the unedited to
            the edited activation, one step or layer at a time. A step's cells then add up to
            the true effect of editing them together. With 0, use the unedited run's gradient.

    Returns:
        `attribution`, the estimated change, and `estimate`, the objective that it would lead to.
    """
    if (objective := objective or getattr(data, "objective", None)) is None:
        raise InputError("There is nothing to explain. Pass objective=, or prompts with answers.")
    check_number("integrate", integrate, 0, 10_000)
    options: dict[str, Any] = {"seed": seed, "precision": precision, "lanes": lanes, "steps": steps}
    job = prepare(model, data, edits, devices=devices, **options)
    terms = [term for condition in job.grid.conditions for term in condition.terms]
    if not terms or any(t.kind in ("freeze", "restore") or t.arguments.get("under") for t in terms):
        raise InputError(
            "Attribution needs an edit, and cannot estimate freeze, restore or under, which act "
            "only on a run that has already changed. Use sweep for those."
        )
    count, conditions = job.examples.count, len(job.grid.conditions)
    results = Results(job, _scores(np.zeros(1), np.zeros(1)))
    slots = [_Slot(job, number, objective, integrate) for number in range(len(job.program.slots))]
    shared, advance = shared_of(job), counter(progress, sum(slot.work for slot in slots))
    effects, unedited = np.zeros((count, conditions + 1)), np.zeros(count)
    for slot in slots:
        slot.add_to(effects, unedited, shared, advance)
    if not effects.any():
        raise InputError(
            "Every attribution is exactly 0. Either the edits change nothing, or the objective "
            "has no gradient, as with an argmax or a count."
        )
    examples, columns = np.indices(effects.shape).reshape(2, -1)
    scores = _scores(effects.ravel(), (unedited[:, None] + effects).ravel())
    results.add(Rows(examples, np.where(columns < conditions, columns, UNEDITED), scores))
    return results.dataset({**job.describe(slots[0].lanes), "integrate": integrate})


def _scores(effects: Float[np.ndarray, "row"], estimates: Float[np.ndarray, "row"]) -> Scores:
    named: dict[str, Any] = {"attribution": effects, "estimate": estimates}
    metrics = {name: Labelled(x.astype(np.float32), ()) for name, x in named.items()}
    return Scores(metrics, {}, ~np.isnan(named["estimate"]))


class _Slot:
    """Finds the share of each condition's effect that is due to one slot."""

    def __init__(self, job: Job, number: int, objective: Objective, integrate: int) -> None:
        self._job, self._number, self._objective = job, number, objective
        self._usage = usage = job.plan.usages[number]
        site = job.layout.sites[usage.slot.site]
        # An axis that every condition takes whole needs only one gate.
        self._axes = {
            axis: size
            if axis in site.loops or not all(b.masks[axis].all() for b in usage.bound.values())
            else 1
            for axis, size in job.layout.sizes[usage.slot.site].items()
        }
        # Conditions that write the same values, wherever they write them, form one variant.
        variants: dict[Any, list[int]] = {}
        for condition, bound in usage.bound.items():
            leaves = tuple(
                id(x) if np.ndim(x) else np.asarray(x).item() for x in jax.tree.leaves(bound.op)
            )
            key = leaves, bound.source_step, id(bound.donors), id(bound.reads)
            variants.setdefault(key, []).append(condition)
        self._variants = list(variants.values())
        self._integrate, self._stepped = integrate, bool(site.loops)
        self.work = job.examples.count * sum(len(self._points(v)) for v in self._variants)
        activations = [size_in_bytes(x) for x in job.layout.activations.values()]
        inner = max(
            math.prod(job.layout.sizes[name][loop] for loop in each.loops[1:])
            for name, each in job.layout.sites.items()
        )
        suits = lanes_per_device(
            job.devices,
            widest=max(activations),
            per_lane=inner * (sum(activations) + 3 * job.program.steps * max(activations)),
            shared=size_in_bytes(job.shared),
        )
        self.lanes = job.lanes or suits

    def add_to(
        self,
        effects: np.ndarray,
        unedited: np.ndarray,
        shared: Shared,
        advance: Callable[[int], None],
    ) -> None:
        """Adds to the effects, by example and condition, and fills in the unedited objective."""
        for rows, (values, gradients) in one_behind(self._launch(shared)):
            for (example, variant, step, share), value, gradient in zip(
                rows, values, gradients, strict=False
            ):
                if not share:
                    unedited[example] = value
                    if self._integrate:
                        continue
                steps = slice(step, step + 1) if share and self._stepped else slice(None)
                for condition in self._variants[variant]:
                    first, *rest = self._masks(self._usage.bound[condition], example)
                    picked = gradient[steps][np.ix_(first[steps], *rest)]
                    effects[example, condition] += picked.sum(dtype=float) / max(self._integrate, 1)
            advance(len(rows))

    def _points(self, variant: list[int]) -> list[tuple[int, float]]:
        """Returns the step to move and how far, for each backward pass. The first moves nothing."""
        axis, bound = self._job.layout.step_axis, self._usage.bound
        steps = np.any([bound[c].masks[axis] for c in variant], 0) if self._stepped else [True]
        shares = [(k + 0.5) / self._integrate for k in range(self._integrate)]
        return [(0, 0.0), *itertools.product(np.flatnonzero(steps).tolist(), shares)]

    def _masks(self, bound: Bound, example: int) -> list[Bool[np.ndarray, "size"]]:
        masks = (bound.masks[axis] for axis in self._axes)
        own = (mask[example] if mask.ndim == 2 else mask for mask in masks)
        return [mask[:size] for mask, size in zip(own, self._axes.values(), strict=True)]

    def _launch(self, shared: Shared) -> Iterator[tuple[list[Any], Any]]:
        job, lanes = self._job, self.lanes * len(self._job.devices)
        waiting = (
            (example, number, *point)
            for number, variant in enumerate(self._variants)
            for example, point in itertools.product(
                range(job.examples.count), self._points(variant)
            )
        )

        @functools.lru_cache(1)
        def selected(example: int, variant: int) -> Bool[np.ndarray, "*site"]:
            union = np.zeros(tuple(self._axes.values()), bool)
            for condition in self._variants[variant]:
                union[np.ix_(*self._masks(self._usage.bound[condition], example))] = True
            return union

        while rows := list(itertools.islice(waiting, lanes)):
            gates = np.zeros((lanes, *self._axes.values()), np.float32)
            for lane, (example, variant, step, share) in enumerate(rows):
                if share:
                    where = step if self._stepped else ...
                    gates[lane][where] = share * selected(example, variant)[where]
            filled = [rows[min(lane, len(rows) - 1)] for lane in range(lanes)]
            examples, conditions = np.array([(e, self._variants[v][0]) for e, v, *_ in filled]).T
            donors = job.examples.take(self._usage.donors(conditions, examples))
            gated = job.program.place(
                Gated(lanes_of(job, examples, conditions), donors, gates), BY_LANE
            )
            yield rows, gate_gradients(job.program, self._number, self._objective, shared, gated)
