"""`attribute`: estimate what every condition of some edits would do, from gradients."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import xarray as xr

from interventions.calls.by_model import over_models
from interventions.errors import InputError
from interventions.language.edits import Edit
from interventions.planning.job import check_number, prepare
from interventions.running.driver import Progress, drive
from interventions.running.gradients.kernel import Objective
from interventions.running.gradients.worker import Attributor
from interventions.running.limits import obstacle
from interventions.sites import Model, require_model
from interventions.store import Out
from interventions.store.functions import keyed, traced


@over_models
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
    progress: Progress | None = None,
    out: Out = None,
) -> xr.Dataset:
    """Estimates each condition's effect as (edited - unedited activation) times the gradient.

    Conditions that differ only in what they select share one backward pass. The estimate of
    a composed edit is the sum of its parts'. Arguments not listed here are those of `sweep`.
    There is no `baseline`: the gradient is always that of the unedited run.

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
    require_model(model)
    if (objective := objective or getattr(data, "objective", None)) is None:
        raise InputError("There is nothing to explain. Pass objective=, or prompts with answers.")
    if not callable(objective):
        raise InputError(f"objective is a function of (output, example), not {objective!r}.")
    check_number("integrate", integrate, 0, 10_000)
    options: dict[str, Any] = {"seed": seed, "precision": precision, "lanes": lanes, "steps": steps}
    job = prepare(model, data, edits, devices=devices, gradients=True, **options)
    kinds = {term.kind for part in job.grid.parts for term in part.edit.terms}
    if not kinds:
        raise InputError("Attribution needs an edit, whose effect it estimates.")
    if (need := obstacle("gradients", job)) or "restore" in kinds:
        raise InputError(
            f"Attribution cannot estimate {need.value if need else 'restore'}, which acts only on "
            "a run that has already changed. Use sweep for that."
        )

    example = job.examples.take(0)
    goal = keyed(objective, lambda: traced(objective, job.output(), example, gradients=True))
    start = functools.partial(Attributor, objective=goal, integrate=integrate)
    attrs = {"integrate": int(integrate)}
    options = {**attrs, "objective": goal.fingerprint}
    result = drive(job, start, out=out, progress=progress, attrs=attrs, options=options)
    if not result.attribution.fillna(0).any():
        raise InputError(
            "Every attribution is exactly 0. Either the edits change nothing, or the objective "
            "has no gradient, as with an argmax or a count."
        )
    return result
