"""Heatmaps of a grid of edits, with token labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.image import AxesImage
from matplotlib.ticker import MaxNLocator

from analysis.effects import measures
from analysis.figures.display import Plot
from analysis.figures.text import printable
from analysis.statistics import without_intervals
from interventions import InputError, suggest
from interventions.extend import ceil_div, describe, swept

_MOST_LABELS, _LONGEST_TOKEN, _MOST_MARKED = 64, 14, 20_000
# Negative cells are striped from this share of the colour scale on. Paler ones read as zero anyway.
_STRIPED_FROM = 0.1


def heatmap(result: xr.Dataset, metric: str = "logit_diff") -> Plot:
    """Plots a metric's mean change from the baseline, over a sweep's one or two dimensions.

    A dot marks each cell whose interval, corrected for the number of cells, leaves out 0.
    Negative cells are striped, and a cell that no example has is grey.
    """
    if metric not in result.data_vars or f"baseline_{metric}" not in result:
        names = [str(name) for name in result.data_vars if f"baseline_{name}" in result]
        raise InputError(f"The result has no {metric!r}. {suggest(metric, names)}")
    change, grid = measures.change(result, metric), swept(result)
    axes = [str(axis) for axis in change.values.dims if axis != "example"]
    if len(axes) not in (1, 2) or set(axes) != set(grid):
        raise InputError(f"A heatmap takes one or two dimensions. Select from {tuple(axes)}.")
    return heatmaps(change, grid, change_in(metric)).as_written()


def slices(result: xr.Dataset, metric: str, cuts: Sequence[Mapping[str, Any]]) -> list[Plot]:
    """Plots a heatmap for each selection from a grid with more than two dimensions.

    All have the whole grid's colour scale, and its correction for the number of cells.
    """
    change = measures.change(result, metric)
    found = change.estimates(corrected=True)
    found = found.assign_coords({axis: result[axis].values for axis in found.dims})
    axes, label = [axis for axis in swept(result) if axis not in cuts[0]], change_in(metric)
    return [
        _drawn(change.values.sel(cut), found.sel(cut), axes, label, _reach(found)).as_written()
        for cut in cuts
    ]


def change_in(metric: str) -> str:
    """Names the difference between a metric and its baseline."""
    if metric.startswith("normalised_"):
        return metric
    return "estimated change" if metric == "attribution" else f"change in {metric}"


def heatmaps(
    measure: measures.Measure,
    axes: Sequence[str],
    label: str,
    *,
    changes: bool = True,
    by: str | None = None,
) -> Plot:
    """Plots means over examples along one or two axes, on one scale, with a panel for each `by`."""
    found = measure.estimates(corrected=True)
    return _drawn(measure.values, found, axes, label, _reach(found), changes=changes, by=by)


def _reach(estimates: xr.Dataset) -> float:
    """Returns the end of a colour scale that holds every mean."""
    return np.abs(np.nan_to_num(estimates["mean"].values)).max() or 1


def _drawn(
    values: xr.DataArray,
    estimates: xr.Dataset,
    axes: Sequence[str],
    label: str,
    reach: float,
    *,
    changes: bool = True,
    by: str | None = None,
) -> Plot:
    """Draws estimates, with the labels of the values that they were made from."""
    found = estimates.transpose(..., *axes)
    panels = titles(values, by) if by else [""]
    columns, across = found.sizes[axes[-1]], min(len(panels), 2)
    means, lows, highs = (
        found[name].values.reshape(len(panels), -1, columns) for name in ("mean", "low", "high")
    )
    rows, down = means.shape[1], ceil_div(len(panels), across)
    width = np.clip(2.5 + 0.4 * columns * across, 7, 14 if columns <= _MOST_LABELS else 9.6)
    # Each panel has its own labels, since models may cut a prompt into other tokens.
    parts = [values.isel({by: number} if by else {}) for number in range(len(panels))]
    ticks = [[labels(part, axis) for axis in axes] for part in parts]
    # Labels of tokens are long and slanted, and would squeeze out a few rows.
    least = 3.6 if max(len(name) for names in ticks for name in names[-1]) > 10 else 2.4
    figure = Plot((width, down * np.clip(1.8 + 0.13 * rows, least, 9 / across)))
    grid = list(figure.subplots(down, across, squeeze=False).flat)
    while len(grid) > len(panels):
        grid.pop().remove()
    for panel, title, names, mean, low, high in zip(
        grid, panels, ticks, means, lows, highs, strict=True
    ):
        image = signed(panel, mean, reach)
        figure.details[image] = {"rows": names[0] if axes[1:] else [""], "columns": names[-1]}
        figure.details[image] |= {"low": low, "high": high}
        y, x = np.nonzero(((low > 0) | (high < 0)) & (changes and mean.size <= _MOST_MARKED))
        panel.scatter(x, y, s=5, c=np.where(np.abs(mean[y, x]) > 0.6 * reach, "white", "black"))
        label_axes(panel, axes, names, _MOST_LABELS // across)
        panel.set_title(title, fontsize=11, parse_math=False)
    figure.colorbar(image, ax=grid, label=label, shrink=1 / down)
    return explain(figure, found)


def explain(figure: Plot, estimates: xr.Dataset) -> Plot:
    """Says under a figure why any of its means lack an interval."""
    if note := without_intervals(estimates.reason.values[estimates.examples.values > 0]):
        figure.supxlabel(note, fontsize=9, color="#555555")
    return figure


def signed(panel: Axes, values: Float[np.ndarray, "row column"], reach: float) -> AxesImage:
    """Draws values with 0 as white. Negative ones are striped, so the sign needs no colour."""
    panel.set_facecolor("#b0b0b0")
    image = panel.imshow(
        values,
        "RdBu_r",
        vmin=-reach,
        vmax=reach,
        aspect="auto",
        origin="lower",
        interpolation="none",
    )
    places = np.argwhere((values < -_STRIPED_FROM * reach) & (values.size <= _MOST_MARKED))
    squares: Any = places[:, None, ::-1] + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) / 2
    stripes = PolyCollection(squares, facecolor="none", edgecolor="white", hatch="///", linewidth=0)
    panel.add_collection(stripes, autolim=False)
    return image


def label_axes(panel: Axes, axes: Sequence[str], names: Sequence[list[str]], most: int) -> None:
    """Names a heatmap's one or two axes, and labels at most so many columns."""
    slant: dict[str, Any] = {}
    if max(map(len, names[-1])) > 3:
        slant = {"rotation": 55, "ha": "right", "rotation_mode": "anchor"}
    # A label that lies flat takes twice the room of a slanted one.
    every = ceil_div(len(names[-1]), most if slant else most // 2)
    panel.set_xticks(range(0, len(names[-1]), every), names[-1][::every], parse_math=False, **slant)
    panel.set(xlabel=axes[-1], yticks=[])
    if len(axes) == 2:
        rows = len(names[0])
        ticks = np.array(MaxNLocator(integer=True).tick_values(0, rows - 1), int)
        ticks = np.unique(ticks[(ticks >= 0) & (ticks < rows)])
        ticks = ticks if all(map(str.isdigit, names[0])) or rows > 24 else np.arange(rows)
        panel.set_yticks(ticks, np.array(names[0])[ticks], parse_math=False)
        panel.set_ylabel(axes[0])


def labels(values: xr.DataArray, axis: str) -> list[str]:
    """Returns an axis's labels, with the first example's token; "…" means that others differ."""
    if axis == "condition":
        return list(map(printable, _conditions(values)))
    found = [printable(str(label)) for label in values[axis].values]
    if "token" not in values.coords:
        return found
    # Tokens may also differ along a dimension that joins results, which comes before positions.
    if [name for name in values.token.dims if name != "example"][-1:] != [axis]:
        return found
    # Joining results of different lengths pads their tokens with NaN.
    columns = (
        x.fillna("").transpose(..., axis).values.reshape(-1, len(found)).T
        for x in xr.broadcast(values.token, values.coords.get("donor_token", values.token))
    )
    for number, (tokens, donors) in enumerate(zip(*columns, strict=True)):
        if pairs := [
            pair for pair in zip(tokens.tolist(), donors.tolist(), strict=True) if pair[0]
        ]:
            shown = " ← ".join(repr(token[:_LONGEST_TOKEN]) for token in dict.fromkeys(pairs[0]))
            others = " …" if len(set(pairs)) > 1 else ""
            found[number] = f"{shown}{others}  {found[number]}"
    return found


def titles(values: xr.DataArray, axis: str) -> list[str]:
    """Returns a distinct name for each place along an axis, to head a panel or name a line."""
    plain = axis == "condition" or all(isinstance(x, str) for x in values[axis].values)
    names = [x if plain else f"{axis} {x}" for x in labels(values, axis)]
    # Two conditions of a list can differ in an array alone.
    return names if len(set(names)) == len(names) else [f"{n}: {x}" for n, x in enumerate(names)]


def _conditions(values: xr.DataArray) -> list[str]:
    own = {n: x.values for n, x in values.coords.items() if x.dims == ("condition",)}
    del own["condition"]
    return [describe(dict(zip(own, row, strict=True))) for row in zip(*own.values(), strict=True)]
