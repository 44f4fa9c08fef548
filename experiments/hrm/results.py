"""What a study computed, as it is stored, and the ways that reports pick from it."""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import analysis
import interventions as iv
from analysis.effects import measures


@dataclasses.dataclass(frozen=True)
class Results:
    """A study's datasets, the rows and summary of its CSV files, and what it fitted.

    The first dataset is the root of `results.nc`, and the others are groups by their names.
    """

    parts: Mapping[str, xr.Dataset]
    rows: pd.DataFrame
    summary: pd.DataFrame
    fitted: Mapping[str, analysis.Probes | analysis.Autoencoder] = dataclasses.field(
        default_factory=dict
    )

    @classmethod
    def of_sweeps(cls, sweeps: Mapping[str, xr.Dataset], **others: xr.Dataset) -> "Results":
        """Tabulates sweeps. If there are several, the column `part` pairs rows with a baseline."""
        rows = {name: iv.table(result) for name, result in sweeps.items()}
        summaries = {n: analysis.summarise(r) for n, r in sweeps.items()}
        first = next(iter(sweeps.values()))
        metrics = [name for name in next(iter(rows.values())) if name in first.data_vars]
        statistics = list(next(iter(summaries.values())).loc[:, "metric":])
        return cls({**sweeps, **others}, _joined(rows, metrics), _joined(summaries, statistics))

    @classmethod
    def of_scores(cls, scores: xr.Dataset, **others: xr.Dataset) -> "Results":
        """Tabulates values by example that come from no edit."""
        values = scores[[name for name, x in scores.items() if "example" in x.dims]]
        axes = [str(axis) for axis in values.dims if axis != "example"]
        rows = values.to_dataframe([*axes, "example"]).dropna(how="all").reset_index()
        summary = pd.concat([_means(values, str(metric), axes) for metric in values])
        first = ["example", "edit", "site", "step"]
        rows = rows.assign(edit="none")[first + [name for name in rows if name not in first]]
        return cls({"scores": scores, **others}, rows, summary.reset_index(drop=True))


def _means(scores: xr.Dataset, metric: str, axes: list[str]) -> pd.DataFrame:
    """Returns a score's mean and interval in each cell where it has values."""
    found = measures.level(scores, metric).estimates().assign_coords({a: scores[a] for a in axes})
    rows = found.to_dataframe(axes).reset_index().assign(metric=metric)
    return rows.loc[rows.examples > 0, [*axes, "metric", *found.data_vars]]


def _joined(frames: Mapping[str, pd.DataFrame], last: list[str]) -> pd.DataFrame:
    if len(frames) == 1:
        return next(iter(frames.values()))
    whole = pd.concat([frame.assign(part=name) for name, frame in frames.items()])
    return whole[[name for name in whole if name not in last] + last].reset_index(drop=True)


def grid(result: xr.Dataset, edit: str, *axes: str) -> xr.Dataset:
    """Returns one edit's conditions out of a list's, with these coordinates as dimensions."""
    own = np.flatnonzero(result.edit.values == edit)
    columns = [result[axis].values[own].tolist() for axis in axes]
    place = {tuple(column[i] for column in columns): index for i, index in enumerate(own)}
    labels = {a: list(dict.fromkeys(column)) for a, column in zip(axes, columns, strict=True)}
    places = [place[cell] for cell in itertools.product(*labels.values())]
    index = xr.Variable(axes, np.reshape(places, [len(each) for each in labels.values()]))
    bare = result.drop_vars([name for name, x in result.coords.items() if "condition" in x.dims])
    coords: dict[str, Any] = {
        axis: np.array(values, object if len(set(map(type, values))) > 1 else None)
        for axis, values in labels.items()
    }
    chosen = bare.isel(condition=index).assign_coords({**coords, "edit": edit})
    return chosen.assign_attrs(grid=json.dumps(axes))


def change(result: xr.Dataset, metric: str = "cell_accuracy") -> xr.DataArray:
    """Returns each puzzle's change in a share from its unedited run, in points."""
    return 100 * (result[metric].astype(float) - result[f"baseline_{metric}"])


def mean_change(result: xr.Dataset, edit: str, metric: str = "cell_accuracy") -> xr.DataArray:
    """Returns each puzzle's change in a list's sweep, averaged over one edit's conditions."""
    return change(result, metric).isel(condition=result.edit.values == edit).mean("condition")
