"""Figures of estimates: curves with bands, dots with intervals, matrices and paths."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.collections import LineCollection
from matplotlib.ticker import MaxNLocator

from analysis.figures.display import Plot
from analysis.figures.heatmaps import signed
from analysis.figures.panels import STYLES, Curve, draw_curve, panels_for
from analysis.statistics import Estimate

_DASHES = ("--", ":", "-.")


def curves(
    panels: Mapping[str, Mapping[str, Curve | float]],
    xlabel: str,
    ylabel: str = "",
    *,
    styles: Mapping[str, int] | None = None,
    shared: Sequence[Sequence[str]] = (),
) -> Plot:
    """Plots curves by name, in panels by title. A name has one style in all panels.

    A number in place of a curve is a level to compare with, and is drawn in grey. `styles` fixes
    some names' places in `STYLES`, and each of `shared` lists the titles of panels with the same
    axes.
    """
    figure, axes = panels_for(len(panels), columns=2 if len(panels) in (2, 4) else 3)
    is_curve = {n: isinstance(x, Curve) for lines in panels.values() for n, x in lines.items()}
    names, levels = ([n for n in is_curve if is_curve[n] == kind] for kind in (True, False))
    handles, chosen = {}, _styles(names, styles or {})
    by_title = dict(zip(panels, axes, strict=True))
    for first, *others in shared:
        for title in others:
            by_title[title].sharex(by_title[first])
            by_title[title].sharey(by_title[first])
    for panel, (title, lines) in zip(axes, panels.items(), strict=True):
        for name, line in lines.items():
            if isinstance(line, Curve):
                joined = np.size(line.x) > 1
                handles[name] = draw_curve(panel, line, chosen[name], joined=joined)
            else:
                dashes = _DASHES[levels.index(name) % len(_DASHES)]
                handles[name] = panel.axhline(line, color="#555555", linewidth=1, ls=dashes)
        means = (line.mean for line in lines.values() if isinstance(line, Curve))
        if not any(np.isfinite(np.asarray(mean, float)).any() for mean in means):
            panel.text(0.5, 0.5, "Nothing to plot", ha="center", transform=panel.transAxes)
        panel.set_title(title, fontsize=11, parse_math=False)
        panel.set(xlabel=xlabel, ylabel=ylabel)
    if len(handles) > 1:
        legend = figure.legend(
            handles.values(), handles, loc="outside lower center", ncols=3, frameon=False
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def _styles(names: Sequence[str], fixed: Mapping[str, int]) -> dict[str, int]:
    """Gives the names that have no fixed style the first ones that are free."""
    taken = {fixed[name] for name in names if name in fixed}
    free = (style for style in itertools.count() if style not in taken)
    return {name: fixed[name] if name in fixed else next(free) for name in names}


def dots(
    panels: Mapping[str, Mapping[str, Estimate]],
    xlabel: str,
    *,
    styles: Mapping[str, int] | None = None,
    shared: bool = False,
) -> Plot:
    """Plots named estimates one below the other, in panels side by side that share the names.

    `styles` fixes some titles' places in `STYLES`. With `shared`, all panels have one scale.
    """
    names = list(dict.fromkeys(name for rows in panels.values() for name in rows))
    figure = Plot((9.6, 1.1 + 0.27 * len(names)))
    axes = figure.subplots(1, len(panels), sharex=shared, sharey=True, squeeze=False)[0]
    chosen = _styles(list(panels), styles or {})
    for panel, (title, rows) in zip(axes, panels.items(), strict=True):
        colour, marker = STYLES[chosen[title] % len(STYLES)]
        panel.axvline(0, color="#555555", linewidth=0.8)
        for name, (mean, low, high) in rows.items():
            panel.hlines(names.index(name), low, high, color=colour)
            panel.plot(mean, names.index(name), color=colour, marker=marker, markersize=5)
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#eeeeee")
        panel.set_axisbelow(True)
        panel.set(title=title, xlabel=xlabel, ylim=(len(names) - 0.5, -0.5))
    axes[0].set_yticks(range(len(names)), names, parse_math=False)
    return figure


def matrices(
    panels: Mapping[str, Float[np.ndarray, "row column"]], xlabel: str, ylabel: str, label: str
) -> Plot:
    """Plots matrices of changes on one colour scale, with 0 as white."""
    figure = Plot((9.6, 4.2))
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    reach = max(np.abs(values).max() for values in panels.values()) or 1
    for panel, (title, values) in zip(axes, panels.items(), strict=True):
        image = signed(panel, values, reach)
        panel.set(title=title, xlabel=xlabel)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))
    axes[0].set_ylabel(ylabel)
    figure.colorbar(image, ax=axes, label=label)
    return figure


def paths(
    groups: Mapping[str, Float[np.ndarray, "path step 2"]],
    labels: Sequence[str],
    styles: Mapping[str, int],
) -> Plot:
    """Plots each group's paths in a plane, and then all together. A dot starts, a cross ends."""
    figure, axes = panels_for(len(groups) + 1, columns=3)
    for panel, (name, points) in zip(axes, groups.items(), strict=False):
        colour = STYLES[styles[name]][0]
        panel.set_title(f"{name} ({len(points)})")
        for shown, end in ((panel, colour), (axes[-1], colour)):
            shown.add_collection(LineCollection(list(points), color=colour, alpha=0.25, lw=0.7))
            shown.scatter(
                points[:, -1, 0],
                points[:, -1, 1],
                s=14,
                marker="x",
                color=end,
                linewidths=0.9,
                zorder=3,
            )
        panel.scatter(points[:, 0, 0], points[:, 0, 1], s=6, color="black", zorder=3)
    axes[-1].set_title("Both")
    for panel in axes:
        panel.set(xlim=axes[-1].get_xlim(), ylim=axes[-1].get_ylim(), xlabel=labels[0])
        panel.xaxis.set_major_locator(MaxNLocator(5))
    axes[0].set_ylabel(labels[1])
    return figure
