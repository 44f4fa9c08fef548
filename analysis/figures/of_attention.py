"""Figures of attention patterns, and of the scores of heads."""

import itertools
import textwrap

import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.image import AxesImage

from analysis.figures import heatmaps
from analysis.figures.display import Plot
from analysis.figures.text import token_label
from interventions import InputError
from interventions.extend import ceil_div

HEAD_SCORES = ("induction", "previous_token", "duplicate_token")
_MOST_PANELS, _MOST_ROWS, _MOST_THUMBNAILS, _LONGEST_TOKEN = 12, 48, 8192, 14
# The pixels along one side of all the thumbnails together.
_MOSAIC = 1400
# Heads with a lower score are not written on.
_WRITTEN_FROM = 0.3


def patterns(pattern: xr.DataArray, title: str) -> Plot:
    """Plots one text's patterns: a few with their tokens, or many as thumbnails."""
    for axis in {"position", "key"} & set(pattern.dims):
        pattern = pattern.dropna(axis, how="all")
    if "key" not in pattern.dims or not pattern.size:
        raise InputError("A plot of attention needs the keys of a text. Select fewer dimensions.")
    pattern = pattern.squeeze([a for a, n in pattern.sizes.items() if n == 1 and a != "key"])
    across = [str(axis) for axis in pattern.dims if axis not in ("position", "key")]
    count = int(np.prod([pattern.sizes[axis] for axis in across]))
    if "position" not in pattern.dims and count <= _MOST_THUMBNAILS:
        figure = _rows(pattern, across)
    elif count <= _MOST_PANELS:
        figure = _panels(pattern, across)
    elif len(across) <= 2 and count <= _MOST_THUMBNAILS:
        figure = _thumbnails(pattern, across)
    else:
        sizes = ", ".join(f"{axis} ({pattern.sizes[axis]})" for axis in across)
        raise InputError(f"That is too much for one plot. Select from: {sizes}.")
    fixed = [f"{a} {pattern[a].item()}" for a in ("layer", "head") if _is_fixed(pattern, a)]
    figure.suptitle(", ".join(filter(None, [title, *fixed])), size=11, parse_math=False)
    return figure


def head_scores(scores: xr.Dataset) -> Plot:
    """Plots each score's mean over examples by layer and head, with the high ones written out."""
    layers, heads = scores.sizes["layer"], scores.sizes["head"]
    figure = Plot(
        (np.clip(1.5 + 0.3 * heads * len(scores), 7, 15), np.clip(1.4 + 0.25 * layers, 3, 10))
    )
    panels = figure.subplots(1, len(scores), squeeze=False)[0]
    names = [heatmaps.labels(next(iter(scores.values())), axis) for axis in ("layer", "head")]
    for panel, (name, values) in zip(panels, scores.items(), strict=True):
        means = values.mean(set(values.dims) & {"example"}).transpose("layer", "head").values
        image = _weights(panel, means, origin="lower")
        figure.details[image] = {"rows": names[0], "columns": names[1]}
        for y, x in np.argwhere((means >= _WRITTEN_FROM) & (heads <= 16)):
            ink = "white" if means[y, x] > 0.55 else "black"
            text = f"{means[y, x]:.2f}".removeprefix("0")
            panel.text(x, y, text, ha="center", va="center", size=7, color=ink)
        heatmaps.label_axes(panel, ["layer", "head"], names, 32)
        panel.set_title(
            str(name) + ": no token has such a place" * bool(np.isnan(means).all()), size=11
        )
    figure.colorbar(image, ax=panels, label="mean attention")
    return figure


def _is_fixed(pattern: xr.DataArray, axis: str) -> bool:
    return axis in pattern.coords and axis not in pattern.dims


def _parts(pattern: xr.DataArray, across: list[str]) -> dict[str, xr.DataArray]:
    """Returns the pattern at each place along some axes, by a name for that place."""
    names = [list(enumerate(heatmaps.titles(pattern, axis))) for axis in across]
    return {
        ", ".join(name for _, name in place): pattern.isel(
            {axis: index for axis, (index, _) in zip(across, place, strict=True)}
        )
        for place in itertools.product(*names)
    }


def _tokens(part: xr.DataArray, name: str) -> list[str]:
    return [token_label(x, _LONGEST_TOKEN) for x in np.atleast_1d(part[name].fillna("").values)]


def _weights(
    panel: Axes, values: Float[np.ndarray, "row column"], origin: str = "upper"
) -> AxesImage:
    panel.set_facecolor("#b0b0b0")
    least, most = np.nanmin(values, initial=0), np.nanmax(values, initial=1)
    # An edit can put weights outside 0 to 1, and the scale must then not hide that.
    if least < -1e-3 or most > 1.01:
        panel.figure.supxlabel(
            f"Weights run from {least:.3g} to {most:.3g}, beyond the colours.", size=9
        )
    options = {"aspect": "auto", "origin": origin, "interpolation": "none"}
    return panel.imshow(values, "Blues", vmin=0, vmax=1, **options)  # type: ignore[arg-type]


def _label(panel: Axes, rows: list[str], columns: list[str], most: int) -> None:
    """Labels at most so many rows and columns. `details` has them all, for the pointer."""
    options = {"size": 8, "parse_math": False}
    every = ceil_div(len(rows), most)
    panel.set_yticks(range(0, len(rows), every), rows[::every], **options)  # type: ignore[arg-type]
    every = ceil_div(len(columns), most)
    panel.set_xticks(range(0, len(columns), every), columns[::every], rotation=90, **options)  # type: ignore[arg-type]


def _numbered(tokens: list[str], numbers: np.ndarray) -> list[str]:
    return [f"{token}  ({number})" for token, number in zip(tokens, numbers, strict=True)]


def _panels(pattern: xr.DataArray, across: list[str]) -> Plot:
    """Draws a panel of queries by keys for each head, or condition."""
    parts = _parts(pattern, across)
    side = np.clip(1.5 + 0.13 * pattern.sizes["key"], 3, 10)
    columns = int(np.clip(13 // side, 1, min(len(parts), 4)))
    rows, height = (
        ceil_div(len(parts), columns),
        np.clip(1.5 + 0.13 * len(pattern.position), 2.4, 10),
    )
    figure = Plot((max(1.2 + side * columns, 5), 0.4 + max(height, side * 0.6) * rows))
    panels = list(figure.subplots(rows, columns, squeeze=False).flat)
    while len(panels) > len(parts):
        panels.pop().remove()
    for panel, (title, part) in zip(panels, parts.items(), strict=True):
        queries = _numbered(_tokens(part, "token"), part.position.values)
        keys = _numbered(_tokens(part, "key_token"), part.key.values)
        image = _weights(panel, part.transpose("position", "key").values)
        figure.details[image] = {"rows": queries, "columns": keys}
        _label(panel, queries, keys, 66)
        panel.set(xlabel="key", ylabel="query")
        panel.set_title(textwrap.fill(title, int(11 * side)), size=10, parse_math=False)
    figure.colorbar(image, ax=panels, label="attention", shrink=1 / rows)
    return figure


def _rows(pattern: xr.DataArray, across: list[str]) -> Plot:
    """Draws what one token attends to, in a row for each head."""
    parts = _parts(pattern, across)
    first, values = next(iter(parts.values())), np.array([x.values for x in parts.values()])
    keys = _numbered(_tokens(first, "key_token"), first.key.values)
    size = np.clip(4 + 0.2 * len(keys), 7, 14), np.clip(2.2 + 0.16 * len(parts), 2.6, 10)
    figure = Plot(size)
    panel = figure.subplots()
    image = _weights(panel, values)
    figure.details[image] = {"rows": list(parts), "columns": keys}
    _label(panel, list(parts), keys, _MOST_ROWS)
    panel.set_xlabel("key")
    panel.set_title(f"from {_tokens(first, 'token')[0]}", size=10, parse_math=False)
    figure.colorbar(image, ax=panel, label="attention")
    return figure


def _thumbnails(pattern: xr.DataArray, across: list[str]) -> Plot:
    """Draws every head small. Where tokens share a pixel, it has their largest weight."""
    values = pattern.transpose(*across, "position", "key").values
    values = values if len(across) == 2 else values[None]
    every = ceil_div(max(values.shape[2:]) * max(values.shape[:2]), _MOSAIC)
    for axis in (2, 3):
        values = np.fmax.reduceat(values, np.arange(0, values.shape[axis], every), axis)
    # A line of NaN sets the thumbnails apart.
    values = np.pad(values, [(0, 0), (0, 0), (0, 1), (0, 1)], constant_values=np.nan)
    rows, columns, tall, wide = values.shape
    figure = Plot((11, 1.9 + np.clip(9 * rows / columns, 0.8, 12)))
    panel = figure.subplots()
    image = _weights(panel, values.swapaxes(1, 2).reshape(rows * tall, -1)[:-1, :-1])
    figure.details[image] = {"readable": False}
    names = [heatmaps.labels(pattern, axis) for axis in across]
    panel.set_xticks((np.arange(columns) + 0.5) * wide - 1, names[-1], parse_math=False)
    panel.set_yticks(
        (np.arange(rows) + 0.5) * tall - 1, names[0] if across[1:] else [""], parse_math=False
    )
    panel.set(xlabel=across[-1], ylabel=across[0] if across[1:] else "")
    tokens = _tokens(pattern.isel(dict.fromkeys(across, 0)), "key_token")
    listed = textwrap.fill(" ".join(tokens), 130, max_lines=2, placeholder=" …")
    note = f"Queries run down and keys across. Select up to {_MOST_PANELS} heads to label them."
    panel.set_title(f"{listed}\n{note}", size=9, parse_math=False)
    figure.colorbar(image, ax=panel, label="attention", shrink=min(1, 5 / figure.get_figheight()))
    return figure
