"""A study's `results.csv` and `summary.csv`, from its datasets.

A dataset is a sweep's result, or scores by example that come from no edit, such as a probe's. Its
attribute `unit` may name a coordinate of the examples. Those that share it are not independent, so
the summary averages them first.
"""

from collections.abc import Mapping

import pandas as pd
import xarray as xr

import analysis
import interventions as iv
from analysis.effects import measures
from interventions.extend import BASELINE

_FIRST_COLUMNS = ("example", "edit", "site", "step", "layer", "position")
_FIGURES = ["metric", "examples", "mean", "low", "high", "change", "change_low", "change_high"]
_FIGURES += ["corrected_low", "corrected_high", "reason"]


def of(
    datasets: Mapping[str, xr.Dataset], *, name_parts: bool
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Returns a row for each example and condition, and a summary of each metric and condition.

    With `name_parts`, the column `part` says which dataset a row is from, and so which unedited
    rows it pairs with.
    """
    rows, summaries = {}, {}
    for name, dataset in datasets.items():
        is_sweep = any(str(variable).startswith(BASELINE) for variable in dataset)
        tabulate, summarise = (_sweep_rows, _sweep_means) if is_sweep else (_rows, _means)
        rows[name], summaries[name] = tabulate(dataset), summarise(_by_unit(dataset))
    metrics = [str(variable) for dataset in datasets.values() for variable in dataset]
    return _joined(rows, metrics, name_parts), _joined(summaries, _FIGURES, name_parts)


def _sweep_rows(sweep: xr.Dataset) -> pd.DataFrame:
    return iv.table(sweep).assign(**_labels_if_unedited(sweep))


def _sweep_means(sweep: xr.Dataset) -> pd.DataFrame:
    return analysis.summarise(sweep).assign(**_labels_if_unedited(sweep))


def _labels_if_unedited(sweep: xr.Dataset) -> dict[str, object]:
    """Returns the labels of a run with no edits, which the engine leaves out of its rows."""
    if (sweep.edit != "none").any():
        return {}
    return {str(name): label.item() for name, label in sweep.coords.items() if not label.dims}


def _by_example(scores: xr.Dataset) -> tuple[xr.Dataset, list[str]]:
    """Returns the variables that have a value for each example, and their other dimensions."""
    values = scores[[name for name, x in scores.items() if "example" in x.dims]]
    return values, [str(axis) for axis in values.dims if axis != "example"]


def _rows(scores: xr.Dataset) -> pd.DataFrame:
    values, axes = _by_example(scores)
    rows = values.to_dataframe([*axes, "example"]).dropna(how="all").reset_index()
    return rows.assign(edit="none")


def _means(scores: xr.Dataset) -> pd.DataFrame:
    """Returns each score's mean and interval, in each cell where it has values."""
    values, axes = _by_example(scores)
    labels = {name: x for name, x in values.coords.items() if "example" not in x.dims}
    parts = []
    for metric, x in values.items():
        if x.dtype.kind in "biuf":
            found = measures.level(values, str(metric)).estimates().assign_coords(labels)
            if axes:
                rows = found.to_dataframe(axes).reset_index()
            else:
                rows = pd.DataFrame(
                    [{name: x.values.item() for name, x in found.variables.items()}]
                )
            rows = rows.assign(metric=metric)
            parts.append(rows[rows.examples > 0])
    return pd.concat(parts)


def _by_unit(dataset: xr.Dataset) -> xr.Dataset:
    """Returns a dataset's numbers with one example for each of its units, if it has a `unit`."""
    if (unit := dataset.attrs.get("unit")) is None:
        return dataset
    numbers = dataset[[name for name, x in dataset.items() if x.dtype.kind in "biuf"]]
    return numbers.astype(float).groupby(unit).mean(keep_attrs=True).rename({unit: "example"})


def _joined(frames: Mapping[str, pd.DataFrame], last: list[str], name_parts: bool) -> pd.DataFrame:
    """Stacks tables whose columns may differ. Labels come first, and then the columns in `last`."""
    parts = []
    for name, frame in frames.items():
        # These types stay whole numbers beside the gaps that another table's rows leave.
        whole = dict.fromkeys(frame.select_dtypes([bool, "integer"]), "Int64")
        parts.append(frame.astype(whole).assign(**({"part": name} if name_parts else {})))
    rows = pd.concat(parts, ignore_index=True)
    labels = [name for name in (*_FIRST_COLUMNS, *rows) if name not in last]
    return rows[[name for name in dict.fromkeys(labels + last) if name in rows]]
