"""Gathers scores into a labelled Dataset, and flattens one into a table."""

import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import psutil
import xarray as xr

from interventions.devices import size_in_bytes
from interventions.each import Label
from interventions.errors import InputError
from interventions.grid import Grid
from interventions.job import Job
from interventions.program import REFERENCE, UNEDITED, Rows, Scores

BASELINE = "baseline_"


class Results:
    """Arrays of [example, condition, ...] for each metric and record, with the baseline last."""

    def __init__(self, job: Job, shapes: Scores) -> None:
        self._job = job
        examples, grid, recordings = job.examples.count, job.grid, job.program.recordings
        self._coords: dict[str, Any] = {"example": np.arange(examples), **_labels(grid)}
        self._axes: dict[str, tuple[str, ...]] = {}
        for name, metric in shapes.metrics.items():
            sizes = metric.values.shape[1:]
            self._name_axes(name, zip(metric.axes, map(range, sizes), strict=False), len(sizes))
        for recording in recordings:
            rank = shapes.records[recording.name].ndim - 1
            self._name_axes(recording.name, recording.coords, rank)
        if clash := self._axes.keys() & {*self._coords, *itertools.chain(*self._axes.values())}:
            raise InputError(f"{clash.pop()!r} names both a result and a coordinate. Rename one.")
        rows = (examples, len(grid.conditions) + 1 + (job.references is not None))
        needed = sum(size_in_bytes(x) // len(x) for x in _flat(shapes).values()) * rows[0] * rows[1]
        if needed > (memory := psutil.virtual_memory().total):
            raise InputError(
                f"The results would take {needed / 1e9:,.1f} GB and this machine has "
                f"{memory / 1e9:.1f} GB. Select or average in record(...), or split the sweep."
            )
        self._arrays = {
            name: np.zeros((*rows, *shape.shape[1:]), shape.dtype)
            for name, shape in _flat(shapes).items()
        }

    def _name_axes(self, name: str, coords: Iterable[tuple[str, Sequence[int]]], rank: int) -> None:
        """Names a result's own axes `at_step` and so on, apart from the `step` that is edited."""
        if name in self._axes:
            raise InputError(f"Two results are named {name!r}. Give a record a name.")
        axes: list[str] = []
        for axis, indices in coords:
            shared = f"at_{axis}"
            agrees = np.array_equal(self._coords.get(shared, indices), indices)
            axes.append(shared if agrees and shared not in axes else f"{name}_{axis}")
            self._coords[axes[-1]] = np.array(indices)
        self._axes[name] = (*axes, *(f"{name}_{i}" for i in range(rank - len(axes))))

    def add(self, rows: Rows) -> None:
        """Stores a chunk's scores."""
        count = len(rows.examples)
        if len(broken := np.flatnonzero(~rows.scores.sound[:count])):
            condition = rows.conditions[broken[0]]
            run = "with no edit"
            if condition >= 0:
                run = f"under {', '.join(map(repr, self._job.grid.conditions[condition].terms))}"
            raise InputError(
                f"The model's output is NaN for example {rows.examples[broken[0]]} {run}, "
                "so no score would mean anything."
            )
        for name, values in _flat(rows.scores).items():
            self._arrays[name][rows.examples, rows.conditions] = values[:count]

    def dataset(self, attrs: Mapping[str, Any]) -> xr.Dataset:
        """Returns each result over the grid, and its unedited value as `baseline_<name>`."""
        job, shape = self._job, self._job.grid.shape
        conditions, coords = len(job.grid.conditions), dict(self._coords)
        present = None
        if job.examples.positions:
            columns = [job.plan.present(c, job.examples.count) for c in range(conditions)]
            if not (present := np.column_stack(columns)).all():
                coords["present"] = ("example", *shape), present.reshape(-1, *shape.values())
        edited, baseline = {}, {}
        for name, array in self._arrays.items():
            axes = self._axes[name]
            values = array[:, :conditions]
            if present is not None and "present" in coords:
                values = values.astype(np.result_type(values, np.float32), copy=False)
                values[~present] = np.nan
            values = values.reshape(len(array), *shape.values(), *array.shape[2:])
            edited[name] = ("example", *shape, *axes), values
            baseline[BASELINE + name] = ("example", *axes), array[:, UNEDITED]
            if job.references is not None:
                baseline[f"reference_{name}"] = ("example", *axes), array[:, REFERENCE]
        return xr.Dataset(edited | baseline, coords, {**attrs, "grid": json.dumps(list(shape))})


def _flat(scores: Scores) -> dict[str, Any]:
    return {name: metric.values for name, metric in scores.metrics.items()} | scores.records


def _labels(grid: Grid) -> dict[str, Any]:
    """Returns each column of the conditions as a coordinate, over the dimensions it varies on."""
    coords: dict[str, Any] = {}
    for name in dict.fromkeys(itertools.chain(*(each.labels for each in grid.conditions))):
        column = _array([condition.labels.get(name, "") for condition in grid.conditions])
        label = xr.Variable(tuple(grid.shape), column.reshape(tuple(grid.shape.values())))
        for dimension in grid.shape.keys() - {"condition", name}:
            if (label == (first := label.isel({dimension: 0}))).all():
                label = first
        coords[name] = label
    if "condition" in grid.shape:
        coords["condition"] = np.arange(len(grid.conditions))
    return coords


def _array(labels: Sequence[Label]) -> np.ndarray:
    """Keeps numbers as numbers beside text, so that both `== 3` and `== "all"` work."""
    mixed = len({isinstance(label, str) for label in labels}) > 1
    return np.array(labels, object if mixed else None)


def table(result: xr.Dataset) -> pd.DataFrame:
    """Returns a row for each example and condition, with the baseline first as edit "none".

    The columns are `example`, `edit`, `site`, `step` (or `layer`), any other coordinates, and
    the scalar metrics. Records and metrics with axes of their own are left out, and so are
    positions that a prompt is too short to have.
    """
    grid = [name for name in json.loads(result.attrs["grid"]) if name in result.dims]
    metrics = [
        str(name).removeprefix(BASELINE)
        for name, values in result.data_vars.items()
        if str(name).startswith(BASELINE) and values.dims == ("example",)
    ]
    baseline = pd.DataFrame({name: result[BASELINE + name].values for name in metrics})
    baseline = baseline.assign(example=result.example.values, edit="none")
    edited = result[metrics].to_dataframe([*grid, "example"]).reset_index()
    if "present" in edited:
        edited = edited[edited.pop("present")]
    first = ["example", "edit", "site", result.attrs.get("step_axis", "step")]
    first += [name for name in ("position", "token") if name in edited]
    others = [name for name in edited if name not in {*first, *metrics}]
    edited = edited[edited.edit != "none"].astype(dict.fromkeys(first[1:] + others, object))
    rows = pd.concat([baseline, edited], ignore_index=True)[first + others + metrics]
    return rows.fillna(dict.fromkeys(first + others, ""))
