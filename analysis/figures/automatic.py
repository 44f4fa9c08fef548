"""`plot`: the figure that fits a result."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.ticker import AutoLocator

from analysis.effects import measures
from analysis.figures import first_looks, heatmaps, of_circuits, of_estimates, of_tokens, traces
from analysis.figures.by_axes import by_axes, is_edited
from analysis.figures.display import Plot
from analysis.figures.panels import STYLES, panels_for
from analysis.figures.text import printable
from analysis.statistics import Estimate
from interventions import InputError, suggest

# What is plotted if no name is given: the first of these that a result has.
_FAVOURITES = (
    "top_token",
    "cell_accuracy",
    "logit_diff",
    "attribution",
    "length",
    "balanced_accuracy",
    "variance_explained",
    "induction",
)
_MOST_VALUES = 50_000_000


def plot(result: xr.Dataset | xr.DataArray | pd.DataFrame, name: str | None = None) -> Plot:
    """Plots a result's mean over examples, with 95% intervals; for edits, the paired change.

    It takes what `sweep`, `attribute`, `lens`, the patching functions, `generate`, `Probes.score`,
    `features`, `judge`, `run_circuit` and `faithfulness` return, or any selection from it. By its
    dimensions that becomes a histogram, dots, curves or heatmaps. A decoder's `tokens`, `predict`,
    `logits`, `loss`, `attention`, `head_scores`, `direct_attribution` and `causal_trace` have
    their own figures.

    Args:
        result: What to plot.
        name: The metric or record. By default the main one.
    """
    return _fitting(result, name).as_written()


def _fitting(result: xr.Dataset | xr.DataArray | pd.DataFrame, name: str | None) -> Plot:
    if isinstance(result, pd.DataFrame):
        return _claims(result)
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=result.name or "value")
    if not isinstance(result, xr.Dataset):
        raise InputError(f"plot takes a result, not {type(result).__name__}.")
    if name is None and "faithfulness" in result:
        return of_circuits.plot(result)
    if traces.fits(result, name):
        return traces.plot(result, name)
    if figure := first_looks.plot(result, name):
        return figure
    name = _chosen(result, name)
    if name == "top_token":
        return _lens(result)
    if result[name].size > _MOST_VALUES:
        raise InputError(
            f"{name} is too large to plot. Select from {', '.join(map(str, result[name].dims))}."
        )
    changes = f"baseline_{name}" in result and is_edited(result)
    measure = (measures.change if changes else measures.level)(result, name).squeezed()
    label, axes = heatmaps.change_in(name) if changes else name, set(measure.values.dims)
    if axes == {"example"} and "example" in result[name].dims:
        return _histogram(measure.by_example(), label)
    if axes == {"example", "feature"} and "example" not in result[name].dims:
        return _histogram(measure.values.squeeze("example"), label)
    return by_axes(measure, label, changes)


def _chosen(result: xr.Dataset, name: str | None) -> str:
    names = [str(name) for name, x in result.items() if x.dtype.kind in "biuf"]
    if not names or name not in (None, *names):
        raise InputError(f"The result has no numbers named {name!r}. {suggest(str(name), names)}")
    if name is None:
        name = next((known for known in _FAVOURITES if known in names), names[0])
        courses = [other for other in names if other.startswith(f"{name}_by_")]
        return courses[0] if courses and result[name].ndim <= 1 else name
    return name


def _histogram(values: xr.DataArray, label: str) -> Plot:
    figure, (panel,) = panels_for(1)
    known = values.values[np.isfinite(values.values)]
    panel.hist(known, 30, color=STYLES[0][0])
    panel.xaxis.set_major_locator(AutoLocator())
    panel.set(xlabel=label, ylabel=f"{values.dims[0]}s")
    return figure


def _claims(judged: pd.DataFrame) -> Plot:
    if not {"claim", "sample", "mean", "low", "high", "verdict"} <= set(judged):
        raise InputError("Of tables, plot takes that of judge. Give it the sweep's result itself.")
    rows = {
        printable(f"{row['claim']} {row['sample']}: {row['verdict']}"): Estimate(
            *row[["mean", "low", "high"]]
        )
        for _, row in judged.iterrows()
    }
    figure = of_estimates.dots({"": rows}, "mean, with a corrected 95% interval")
    return heatmaps.explain(figure, xr.Dataset(judged[["examples", "reason"]]))


def _lens(result: xr.Dataset) -> Plot:
    """Writes the first example's likeliest token in each cell, shaded by its probability."""
    first = result.isel({axis: 0 for axis in ("example", "rank") if axis in result.dims})
    words = first.get("top_text", first.top_token).squeeze()
    chances = np.exp(first.top_log_prob.squeeze())
    return of_tokens.written_grid(words, chances, "probability of the likeliest token", (0, 1))
