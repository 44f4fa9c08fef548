"""`screen`: rank a large grid by attribution, and run only its best cells and a sample."""

import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import scipy
import xarray as xr
from jaxtyping import Float, Int

from interventions.calls.attribution import attribute
from interventions.calls.sweep import sweep
from interventions.errors import InputError
from interventions.language.each import Each
from interventions.language.edits import Edit
from interventions.planning.grid import with_values
from interventions.planning.job import check_number
from interventions.running.driver import Progress
from interventions.running.gradients.kernel import Objective
from interventions.sites import Model, require_model
from interventions.store.folders import Out, Shelf, folder_of

NOT_RUN, TOP, SAMPLED = "", "top", "sampled"
_CELL = "screened_cell"
_ERROR_RATE = 0.05
_MOST_CELLS = 1_000_000


def screen(
    model: Model,
    data: Any,
    edit: Edit,
    *,
    top: int = 200,
    sample: int = 100,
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
    """Estimates every cell of a grid, and then runs those that seem to matter most.

    Args:
        model: As for `attribute`, like all arguments that are not described here.
        data: As for `attribute`.
        edit: One edit, whose `each` arguments span the grid.
        top: How many cells to run, by the size of their mean attribution. To find the n that
            matter most, run about 4n.
        sample: How many of the others to run, drawn at random by `seed`.
        progress: It goes from the start to the end once for each of the two stages.

    Returns:
        `attribution` in every cell; the true change in the objective, `effect`, where the
        coordinate `run` is "top" or "sampled", and elsewhere NaN; and what the sample says of the
        cells outside the top. `missed_cells` estimates how many of those have a mean effect as
        large as `threshold`, the median size in the top, and `missed_cells_at_most` bounds that
        with 95% confidence. `missed_effect` estimates the sum of their sizes, to set beside
        `found_effect`, that of the top.
    """
    require_model(model)
    if not isinstance(edit, Edit):
        raise InputError(f"screen takes one edit with a grid of conditions, not {edit!r}.")
    check_number("top", top, 1, _MOST_CELLS)
    check_number("sample", sample, 0, _MOST_CELLS)
    options: dict[str, Any] = {"steps": steps, "seed": seed, "precision": precision}
    options |= {"lanes": lanes, "devices": devices, "progress": progress}
    options["out"] = Shelf(folder) if (folder := folder_of(out)) else None
    estimated = attribute(model, data, edit, objective=objective, integrate=integrate, **options)
    if not (dimensions := json.loads(estimated.attrs["grid"])):
        raise InputError(f"{edit!r} is one condition, so there is nothing to screen. Use sweep.")
    attribution = estimated.attribution.transpose("example", *dimensions)
    by_cell = attribution.values.reshape(len(attribution), -1)
    # A cell may be a position that no prompt has.
    exists = np.flatnonzero(~np.isnan(by_cell).all(0))
    order = exists[np.argsort(-abs(np.nanmean(by_cell[:, exists], 0)), kind="stable")]
    best, rest = order[:top], order[top:]
    drawn = np.random.default_rng(seed).choice(rest, min(sample, len(rest)), replace=False)
    cells = np.concatenate([best, drawn])

    goal: Any = objective or data.objective
    chosen = _at_cells(edit, dict(zip(dimensions, attribution.shape[1:], strict=True)), cells)
    ran = sweep(model, data, chosen, metrics=lambda y, x, _: {"value": goal(y, x)}, **options)
    effect = np.full_like(by_cell, np.nan)
    effect[:, cells] = (ran.value - ran.baseline_value).transpose("example", _CELL).values
    run = np.full(by_cell.shape[1], NOT_RUN, f"U{len(SAMPLED)}")
    run[best], run[drawn] = TOP, SAMPLED
    sizes = (abs(np.nanmean(effect[:, own], 0, dtype=float)) for own in (best, drawn))
    result = estimated.assign(effect=(attribution.dims, effect.reshape(attribution.shape)))
    result = result.assign(baseline_effect=xr.zeros_like(ran.baseline_value).variable)
    result = result.assign(_missed(*sizes, outside=len(rest)))
    return result.assign_coords(run=(dimensions, run.reshape(attribution.shape[1:])))


def _at_cells(edit: Edit, sizes: dict[str, int], cells: Int[np.ndarray, "cell"]) -> Edit:
    """Returns the edit with one dimension, along which lie these cells of its grid."""
    indices = dict(zip(sizes, np.unravel_index(cells, tuple(sizes.values())), strict=True))

    def replaced(argument: str, given: Any) -> Any:
        if not isinstance(given, Each):
            return given
        dimension = given.name or argument
        values = given.values or range(sizes[dimension])
        return Each(tuple(values[n] for n in indices[dimension]), tuple(range(len(cells))), _CELL)

    return Edit(tuple(with_values(term, replaced) for term in edit.terms), edit.name)


def _missed(
    top: Float[np.ndarray, "top"], sampled: Float[np.ndarray, "sampled"], *, outside: int
) -> dict[str, float]:
    """Says what lies outside the top, given the sizes of the mean effects that were run."""
    threshold = float(np.median(top))
    large, drawn = int((sampled >= threshold).sum()), len(sampled)
    found = {"threshold": threshold, "found_effect": float(top.sum())}
    # The most large cells at which a sample would still show this few, one time in twenty.
    possible = np.arange(large, outside - (drawn - large) + 1)
    chances = scipy.stats.hypergeom.cdf(large, outside, possible, drawn) if drawn else 1.0
    found["missed_cells_at_most"] = float((possible * (chances > _ERROR_RATE)).max())
    each_stands_for = outside / drawn if drawn else (np.nan if outside else 0.0)
    return found | {
        "missed_cells": large * each_stands_for,
        "missed_effect": float(sampled.sum()) * each_stands_for,
    }
