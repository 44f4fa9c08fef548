"""Heatmaps of a grid of edits, with token labels."""

import json
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from analysis.statistics import corrected_interval
from interventions import InputError, suggest

_MOST_LABELS, _LONGEST_TOKEN = 64, 14


def heatmap(result: xr.Dataset, metric: str = "logit_diff") -> Figure:
    """Plots a metric's mean change from the baseline, over a sweep's one or two dimensions.

    A dot marks each cell whose interval, corrected for the number of cells, leaves out 0.
    A cell that no example has is grey.
    """
    if metric not in result.data_vars or f"baseline_{metric}" not in result:
        names = [str(name) for name in result.data_vars if f"baseline_{name}" in result]
        raise InputError(f"The result has no {metric!r}. {suggest(metric, names)}")
    change = result[metric].astype(float) - result[f"baseline_{metric}"]
    grid = [name for name in json.loads(result.attrs["grid"]) if name in change.dims]
    if len(grid) not in (1, 2) or change.ndim != len(grid) + 1:
        raise InputError(f"A heatmap takes one or two dimensions. Select from {change.dims[1:]}.")
    values = change.transpose(*grid, "example").values
    shape = (-1, values.shape[-2])
    estimate = corrected_interval(values.reshape(-1, values.shape[-1]))
    mean, low, high = (x.reshape(shape) for x in estimate)

    rows, columns = mean.shape
    size = np.clip(2.5 + 0.4 * columns, 7, 14), np.clip(1.8 + 0.13 * rows, 2.4, 9)
    figure = Figure(figsize=size, layout="constrained")
    panel = figure.subplots()
    panel.set_facecolor("#b0b0b0")
    reach = np.abs(np.nan_to_num(mean)).max() or 1
    image = panel.imshow(
        mean, "RdBu_r", vmin=-reach, vmax=reach, aspect="auto", origin="lower", interpolation="none"
    )
    y, x = np.nonzero((low > 0) | (high < 0))
    panel.scatter(x, y, s=5, c=np.where(np.abs(mean[y, x]) > 0.6 * reach, "white", "black"))
    labels, every = _labels(result, grid[-1]), -(-columns // _MOST_LABELS)
    slant: dict[str, Any] = {"rotation": 55, "ha": "right", "rotation_mode": "anchor"}
    slant = slant if max(map(len, labels)) > 3 else {}
    panel.set_xticks(range(0, columns, every), labels[::every], parse_math=False, **slant)
    panel.set(xlabel=grid[-1], yticks=[])
    if len(grid) == 2:
        ticks = np.array(MaxNLocator(integer=True).tick_values(0, rows - 1), int)
        ticks = np.unique(ticks[(ticks >= 0) & (ticks < rows)])
        panel.set_yticks(ticks, np.array(_labels(result, grid[0]))[ticks], parse_math=False)
        panel.set_ylabel(grid[0])
    label = "estimated change" if metric == "attribution" else f"change in {metric}"
    figure.colorbar(image, ax=panel, label=label)
    return figure


def _labels(result: xr.Dataset, axis: str) -> list[str]:
    """Returns an axis's labels, with the first example's token; "…" means that others differ."""
    labels = list(map(str, result[axis].values))
    if "token" not in result.coords or axis not in result.token.dims:
        return labels
    columns = (result[name].transpose(axis, "example").values for name in ("token", "donor_token"))
    for number, (tokens, donors) in enumerate(zip(*columns, strict=True)):
        if pairs := [
            pair for pair in zip(tokens.tolist(), donors.tolist(), strict=True) if pair[0]
        ]:
            shown = " ← ".join(repr(token[:_LONGEST_TOKEN]) for token in dict.fromkeys(pairs[0]))
            labels[number] = f"{shown}{' …' * (len(set(pairs)) > 1)}  {labels[number]}"
    return labels
