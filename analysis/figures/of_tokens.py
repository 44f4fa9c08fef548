"""Figures whose marks are tokens: texts cut into their tokens, and the likeliest next ones."""

import textwrap
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.patches import Rectangle

from analysis.figures import heatmaps
from analysis.figures.display import Plot
from analysis.figures.panels import STYLES
from analysis.figures.text import ending, printable, token_label
from interventions import InputError
from interventions.extend import ceil_div

_LINE, _LONGEST_TOKEN, _LONGEST_IN_A_CELL, _MOST_WRITTEN = 110, 40, 10, 700
# In inches: a character of the monospaced font, a line of tokens, and a line of notes under it.
_CHARACTER, _ROW, _NOTE = 0.078, 0.27, 0.16


class Strip(NamedTuple):
    """A text's tokens, each with a note to write under it, and perhaps a value to shade it by."""

    tokens: Sequence[str]
    notes: Sequence[str]
    values: Float[np.ndarray, "token"] | None = None


class Ranked(NamedTuple):
    """Some tokens, the likeliest first, with the length of each one's bar."""

    tokens: Sequence[str]
    values: Float[np.ndarray, "rank"]


def strips(texts: Mapping[str, Strip], label: str, *, signed: bool = False) -> Plot:
    """Writes texts by their headings, with each token in a box. `label` names the notes."""
    shaded = [text.values for text in texts.values() if text.values is not None]
    reach = max((np.abs(np.nan_to_num(x)).max() for x in shaded), default=1) or 1
    colours = ScalarMappable(Normalize(-reach * signed, reach), "RdBu_r" if signed else "Oranges")
    figure = Plot((9.6, 1), layout="none")
    panel, y = figure.add_axes((0.03, 0, (_LINE + 2) * _CHARACTER / 9.6, 1)), 0.05
    for heading, text in texts.items():
        panel.text(0, y + 0.12, printable(heading), size=9, va="center", parse_math=False)
        x, y = 0, y + 0.26
        for number, (token, note) in enumerate(zip(text.tokens, text.notes, strict=True)):
            shown = token_label(token, _LONGEST_TOKEN)
            width = max(_columns(shown), round(0.75 * len(note))) + 1
            if x and x + width > _LINE:
                x, y = 0, y + _ROW + _NOTE
            fill, ink = ("#d6e6f2", "#f7e3c8")[number % 2], "black"
            if text.values is not None:
                value = text.values[number]
                fill = "#e4e4e4" if np.isnan(value) else colours.to_rgba(value)  # type: ignore[assignment]
                ink = "white" if abs(value) > 0.65 * reach else "black"
            panel.add_patch(Rectangle((x, y), width, _ROW - 0.05, facecolor=fill, edgecolor="#bbb"))
            middle = {"x": x + width / 2, "ha": "center", "va": "center", "parse_math": False}
            panel.text(y=y + 0.11, s=shown, size=9, family="monospace", color=ink, **middle)  # type: ignore[arg-type]
            panel.text(y=y + _ROW + 0.02, s=note, size=6.5, color="#555555", **middle)  # type: ignore[arg-type]
            x += width
        y += _ROW + _NOTE + 0.05
    panel.text(0, y + 0.1, f"Under each token: {label}.", size=9, color="#555555", va="center")
    panel.set(xlim=(-1, _LINE + 1), ylim=(y + 0.3, 0))
    panel.set_axis_off()
    figure.set_figheight(y + 0.3)
    return figure


def bars(
    rows: Mapping[tuple[Any, str], Mapping[str, Ranked]], label: str, *, from_zero: bool
) -> Plot:
    """Plots the likeliest tokens after each example's text, in a panel for each run.

    Values that have no natural zero, such as logits, get dots and no bars.
    """
    runs = next(iter(rows.values()))
    count = max(len(ranked.tokens) for ranked in runs.values())
    figure = Plot((9.6 if len(runs) > 1 else 7, 0.4 + len(rows) * (0.75 + 0.23 * count)))
    grid = figure.subplots(len(rows), len(runs), sharex=from_zero or "row", squeeze=False)
    for panels, ((example, text), own) in zip(grid, rows.items(), strict=True):
        for panel, (run, ranked), (colour, _) in zip(panels, own.items(), STYLES, strict=False):
            places = np.arange(len(ranked.tokens))
            if from_zero:
                drawn = panel.barh(places, ranked.values, color=colour, height=0.7)
                panel.bar_label(drawn, fmt="{:.3g}", padding=3, size=8)
            else:
                panel.plot(ranked.values, places, "o", color=colour)
                panel.grid(axis="y", color="#eeeeee")
            names = [token_label(token, _LONGEST_TOKEN) for token in ranked.tokens]
            panel.set_yticks(places, names, family="monospace", parse_math=False)
            title = f"{example}: {ending(text, 42 if len(runs) > 1 else 62)}"
            title = "\n".join([title, *textwrap.wrap(printable(run), 50)])
            panel.set_title(title, size=10, loc="left", parse_math=False)
            panel.set(ylim=(count - 0.5, -0.5), xmargin=0.12)
            panel.spines[["top", "right"]].set_visible(False)
    for panel in grid[-1]:
        panel.set_xlabel(label)
    return figure


def written_grid(
    words: xr.DataArray, shades: xr.DataArray, label: str, within: tuple[float, float]
) -> Plot:
    """Writes a token in each cell of one or two dimensions, and shades it."""
    if words.ndim not in (1, 2):
        raise InputError(f"A grid of tokens takes one or two dimensions. Select from {words.dims}.")
    axes, cells = list(map(str, words.dims)), np.atleast_2d(shades.transpose(*words.dims).values)
    names = [heatmaps.labels(words, axis) for axis in axes]
    # Long labels of columns are slanted, and would squeeze out the rows.
    margin = 1.5 + (max(map(len, names[-1])) > 8)
    width, height = 2.5 + 0.85 * cells.shape[1], margin + 0.2 * len(cells)
    width += 0.08 * max(max(map(len, names[0])) - 4, 0) * (len(axes) == 2)
    figure = Plot((np.clip(width, 5, 14), np.clip(height, 2.6, 10)))
    panel, (least, most) = figure.subplots(), within
    image = panel.imshow(cells, "Blues", vmin=least, vmax=most, aspect="auto", origin="lower")
    figure.details[image] = {"rows": names[0] if axes[1:] else [""], "columns": names[-1]}
    texts = np.vectorize(lambda word: token_label(str(word), _LONGEST_IN_A_CELL), [object])
    figure.details[image]["words"] = shown = np.atleast_2d(texts(words.values))
    for (y, x), word in np.ndenumerate(shown):
        if cells.size <= _MOST_WRITTEN and np.isfinite(cells[y, x]):
            ink = "white" if cells[y, x] > least + 0.55 * (most - least) else "black"
            size = 8 / ceil_div(cells.shape[1], 20) ** 0.6
            panel.text(x, y, word, ha="center", va="center", size=size, color=ink, parse_math=False)
    heatmaps.label_axes(panel, axes, names, 64)
    if axes[:-1] == ["position"]:
        # A text reads from the top.
        panel.invert_yaxis()
    figure.colorbar(image, ax=panel, label=label)
    return figure


def _columns(text: str) -> int:
    """Returns the width of some text in a monospaced font, where CJK and emoji count twice."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)
