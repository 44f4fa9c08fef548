"""`plot`: the figure that fits a result."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.ticker import AutoLocator

from analysis.effects import measures
from analysis.effects.measures import Measure
from analysis.figures import heatmaps, of_estimates
from analysis.figures.display import Plot
from analysis.figures.panels import STYLES, Curve, draw_curve, panels_for
from analysis.statistics import Estimate
from interventions import InputError, suggest
from interventions.extend import ceil_div

# What is plotted if no name is given: the first of these that a result has.
_FAVOURITES = (
    "top_token",
    "cell_accuracy",
    "logit_diff",
    "attribution",
    "length",
    "balanced_accuracy",
    "variance_explained",
)
# Along these, neighbours have nothing in common, so a line between them would mislead.
_UNORDERED = (
    "head",
    "position",
    "neuron",
    "donor",
    "sample",
    "condition",
    "feature",
    "width",
    "cell",
    "model",
)
_MOST_DOTS, _MOST_PANELS, _MOST_WRITTEN, _MOST_VALUES = 40, 12, 700, 50_000_000


def plot(result: xr.Dataset | xr.DataArray | pd.DataFrame, name: str | None = None) -> Plot:
    """Plots a result's mean over examples, with 95% intervals; for edits, the paired change.

    It takes what `sweep`, `attribute`, `lens`, the patching functions, `generate`, `Probes.score`,
    `features` and `judge` return, or any selection from it. By its dimensions that becomes a
    histogram, dots, curves or heatmaps.

    Args:
        result: What to plot.
        name: The metric or record. By default the main one.
    """
    if isinstance(result, pd.DataFrame):
        return _claims(result)
    if isinstance(result, xr.DataArray):
        result = result.to_dataset(name=result.name or "value")
    if not isinstance(result, xr.Dataset):
        raise InputError(f"plot takes a result, not {type(result).__name__}.")
    name = _chosen(result, name)
    if name == "top_token":
        return _lens(result)
    if result[name].size > _MOST_VALUES:
        raise InputError(
            f"{name} is too large to plot. Select from {', '.join(map(str, result[name].dims))}."
        )
    changes = f"baseline_{name}" in result and _is_edited(result)
    measure = (measures.change if changes else measures.level)(result, name).squeezed()
    label, axes = heatmaps.change_in(name) if changes else name, set(measure.values.dims)
    if axes == {"example"} and "example" in result[name].dims:
        return _histogram(measure.by_example(), label)
    if axes == {"example", "feature"} and "example" not in result[name].dims:
        return _histogram(measure.values.squeeze("example"), label)
    return _by_axes(measure, label, changes)


def _is_edited(result: xr.Dataset) -> bool:
    # Averaging over a list of edits drops their names.
    return "edit" not in result.coords or bool((result.edit != "none").any())


def _chosen(result: xr.Dataset, name: str | None) -> str:
    names = [str(name) for name, x in result.items() if x.dtype.kind in "biuf"]
    if not names or name not in (None, *names):
        raise InputError(f"The result has no numbers named {name!r}. {suggest(str(name), names)}")
    if name is None:
        name = next((known for known in _FAVOURITES if known in names), names[0])
        courses = [other for other in names if other.startswith(f"{name}_by_")]
        return courses[0] if courses and result[name].ndim <= 1 else name
    return name


def _by_axes(measure: Measure, label: str, changes: bool) -> Plot:
    """Chooses dots, curves or heatmaps, by how many axes there are and which are ordered."""
    values = measure.values
    axes = [str(axis) for axis in values.dims if axis != "example"]
    ordered = [axis for axis in axes if _is_ordered(values[axis])]
    few = [a for a in axes if a not in ordered[-1:] and values.sizes[a] <= len(STYLES)]
    few = [a for a in few if a in ("condition", "model") or not a.endswith(_UNORDERED)]
    if len(axes) == 1 and ordered:
        return _curves(measure, axes[0], None, label, changes)
    if len(axes) == 1 and axes != ["condition"] and values.sizes[axes[0]] > _MOST_DOTS:
        return heatmaps.heatmaps(measure, axes, label, changes=changes)
    if len(axes) <= 1:
        return _dots(measure, axes, label)
    if len(axes) == 2 and ordered and few:
        return _curves(measure, ordered[-1], few[0], label, changes)
    if len(axes) == 2:
        return heatmaps.heatmaps(measure, axes, label, changes=changes)
    across = min(axes, key=values.sizes.__getitem__)
    if len(axes) > 3 or values.sizes[across] > _MOST_PANELS:
        sizes = ", ".join(f"{axis} ({values.sizes[axis]})" for axis in axes)
        raise InputError(f"That is too much for one plot. Select from, or average over: {sizes}.")
    axes.remove(across)
    return heatmaps.heatmaps(measure, axes, label, changes=changes, by=across)


def _is_ordered(labels: xr.DataArray) -> bool:
    numbers = sum(not isinstance(label, str) for label in labels.values.tolist())
    return numbers >= max(len(labels) - 1, 3) and not str(labels.name).endswith(_UNORDERED)


def _curves(measure: Measure, axis: str, by: str | None, label: str, changes: bool) -> Plot:
    """Draws a line for each `by`. A label that is not a number, such as "all", is set apart."""
    figure, (panel,) = panels_for(1)
    found, labels = measure.estimates(), measure.values[axis].values.tolist()
    lines = heatmaps.titles(measure.values, by) if by else [""]
    apart = np.array([isinstance(tick, str) for tick in labels])
    x = np.array([np.nan if isinstance(tick, str) else tick for tick in labels], float)
    x[apart] = np.nanmax(x) + (np.nanmax(x) - np.nanmin(x)) / 7
    line = np.argsort(x)[: len(x) - apart.sum()]
    for number, name in enumerate(lines):
        own = found.isel({by: number} if by else {})
        points = np.array([x, *(own[field].values for field in Estimate._fields)])
        draw_curve(panel, Curve(*points[:, line]), number, name.replace("$", r"\$"))
        draw_curve(panel, Curve(*points[:, apart]), number, joined=False)
    if apart.any() or (x % 1).any():
        shown = np.concatenate([line[:: ceil_div(len(line), 9)], np.flatnonzero(apart)])
        panel.set_xticks(x[shown], [str(labels[index]) for index in shown], parse_math=False)
    if changes:
        panel.axhline(0, color="#555555", linewidth=0.8)
    if len(lines) > 1:
        panel.legend(frameon=False)
    panel.set(xlabel=axis, ylabel=label)
    return heatmaps.explain(figure, found)


def _dots(measure: Measure, axes: list[str], label: str) -> Plot:
    """Draws the largest means along an axis, or the one mean if there is no axis."""
    found = measure.estimates()
    names = heatmaps.titles(measure.values, axes[0]) if axes else [label]
    ends = np.array([found[field].values.ravel() for field in Estimate._fields])
    largest = np.sort(np.argsort(-np.nan_to_num(np.abs(ends[0])), kind="stable")[:_MOST_DOTS])
    rows = {names[index]: Estimate(*ends[:, index]) for index in largest}
    title = f"The largest {len(rows)} of {len(names):,}" if len(rows) < len(names) else ""
    return heatmaps.explain(of_estimates.dots({title: rows}, label), found)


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
        f"{row['claim']} {row['sample']}: {row['verdict']}": Estimate(*row[["mean", "low", "high"]])
        for _, row in judged.iterrows()
    }
    figure = of_estimates.dots({"": rows}, "mean, with a corrected 95% interval")
    return heatmaps.explain(figure, xr.Dataset(judged[["examples", "reason"]]))


def _lens(result: xr.Dataset) -> Plot:
    """Writes the first example's likeliest token in each cell, shaded by its probability."""
    first = result.isel({axis: 0 for axis in ("example", "rank") if axis in result.dims})
    words = first.get("top_text", first.top_token).squeeze()
    chances = np.exp(first.top_log_prob.squeeze())
    if words.ndim not in (1, 2):
        raise InputError(f"A lens plot takes one or two dimensions. Select from {words.dims}.")
    axes, cells = list(map(str, words.dims)), np.atleast_2d(chances.values)
    figure = Plot(
        (np.clip(2.5 + 0.85 * cells.shape[1], 5, 14), np.clip(1.5 + 0.2 * len(cells), 2, 10))
    )
    panel, names = figure.subplots(), [heatmaps.labels(words, axis) for axis in axes]
    image = panel.imshow(cells, "Blues", vmin=0, vmax=1, aspect="auto", origin="lower")
    figure.details[image] = {"rows": names[0] if axes[1:] else [""], "columns": names[-1]}
    for (y, x), word in np.ndenumerate(np.atleast_2d(words.values)):
        if cells.size <= _MOST_WRITTEN and np.isfinite(cells[y, x]):
            ink = "white" if cells[y, x] > 0.55 else "black"
            text = repr(str(word)[:10])[1:-1].replace(" ", "·")
            panel.text(x, y, text, ha="center", va="center", size=8, color=ink, parse_math=False)
    heatmaps.label_axes(panel, axes, names, 64)
    figure.colorbar(image, ax=panel, label="probability of the likeliest token")
    return figure
