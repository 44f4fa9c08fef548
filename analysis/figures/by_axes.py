"""Chooses dots, curves or heatmaps for the means of a metric, by the axes that it has."""

import numpy as np
import xarray as xr

from analysis.effects.measures import Measure
from analysis.figures import heatmaps, of_estimates
from analysis.figures.display import Plot
from analysis.figures.panels import STYLES, Curve, draw_curve, panels_for
from analysis.figures.text import printable
from analysis.statistics import Estimate
from interventions import InputError
from interventions.extend import ceil_div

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
_MOST_DOTS, _MOST_PANELS = 40, 12


def is_edited(result: xr.Dataset) -> bool:
    """Says whether a result has any edit to compare with its baseline."""
    # Averaging over a list of edits drops their names.
    return "edit" not in result.coords or bool((result.edit != "none").any())


def by_axes(measure: Measure, label: str, changes: bool) -> Plot:
    """Chooses dots, curves or heatmaps, by how many axes there are and which are ordered."""
    values = measure.values
    axes = [str(axis) for axis in values.dims if axis != "example"]
    ordered = [axis for axis in axes if _is_ordered(values[axis])]
    few = [a for a in axes if a not in ordered[-1:] and values.sizes[a] <= len(STYLES)]
    few = [a for a in few if a in ("condition", "model") or not a.endswith(_UNORDERED)]
    if len(axes) == 1 and ordered:
        return curves(measure, axes[0], None, label, changes)
    if len(axes) == 1 and axes != ["condition"] and values.sizes[axes[0]] > _MOST_DOTS:
        return heatmaps.heatmaps(measure, axes, label, changes=changes)
    if len(axes) <= 1:
        return dots(measure, axes, label)
    if len(axes) == 2 and ordered and few:
        return curves(measure, ordered[-1], few[0], label, changes)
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


def curves(measure: Measure, axis: str, by: str | None, label: str, changes: bool) -> Plot:
    """Draws a line for each `by`. A label that is not a number, such as "all", is set apart."""
    figure, (panel,) = panels_for(1)
    found, labels = measure.estimates(), measure.values[axis].values.tolist()
    lines = heatmaps.titles(measure.values, by) if by else [""]
    apart = np.array([isinstance(tick, str) for tick in labels])
    x = np.array([np.nan if isinstance(tick, str) else tick for tick in labels], float)
    x[apart] = np.nanmax(x) + (np.nanmax(x) - np.nanmin(x)) / 7
    line = np.argsort(x)[: len(x) - apart.sum()]
    drawn = []
    for number in range(len(lines)):
        own = found.isel({by: number} if by else {})
        points = np.array([x, *(own[field].values for field in Estimate._fields)])
        drawn.append(draw_curve(panel, Curve(*points[:, line]), number))
        draw_curve(panel, Curve(*points[:, apart]), number, joined=False)
    if apart.any() or (x % 1).any():
        shown = np.concatenate([line[:: ceil_div(len(line), 9)], np.flatnonzero(apart)])
        panel.set_xticks(x[shown], [printable(str(labels[index])) for index in shown])
    if changes:
        panel.axhline(0, color="#555555", linewidth=0.8)
    if len(lines) > 1:
        panel.legend(drawn, lines, frameon=False)
    panel.set(xlabel=axis, ylabel=label)
    return heatmaps.explain(figure, found)


def dots(measure: Measure, axes: list[str], label: str) -> Plot:
    """Draws the largest means along an axis, or the one mean if there is no axis."""
    found = measure.estimates()
    names = heatmaps.titles(measure.values, axes[0]) if axes else [label]
    ends = np.array([found[field].values.ravel() for field in Estimate._fields])
    largest = np.sort(np.argsort(-np.nan_to_num(np.abs(ends[0])), kind="stable")[:_MOST_DOTS])
    rows = {names[index]: Estimate(*ends[:, index]) for index in largest}
    title = f"The largest {len(rows)} of {len(names):,}" if len(rows) < len(names) else ""
    return heatmaps.explain(of_estimates.dots({title: rows}, label), found)
