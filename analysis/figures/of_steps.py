"""Figures of results by step. They use no pyplot state, so they are safe in any program."""

from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from analysis.figures.display import Plot
from analysis.statistics import Estimate
from interventions.extend import ceil_div

# Told apart by marker as well as by colour.
STYLES = (
    ("#0072b2", "o"),
    ("#d55e00", "s"),
    ("#009e73", "^"),
    ("#cc79a7", "D"),
    ("#555555", "v"),
    ("#e69f00", "P"),
    ("#56b4e9", "X"),
    ("#7b3294", "*"),
)


def panels_for(
    count: int, *, columns: int = 2, sharey: bool = False
) -> tuple[Plot, list[mpl.axes.Axes]]:
    """Returns a figure as wide as a report, and its panels in rows."""
    rows, columns = ceil_div(count, columns), min(count, columns)
    figure = Plot((9.6, 3.4 + 2.5 * (rows - 1)))
    panels = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat)
    while len(panels) > count:
        panels.pop().remove()
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#e8e8e8")
        panel.set_axisbelow(True)
        panel.xaxis.set_major_locator(
            MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
    return figure, panels


def change_by_step(summary: pd.DataFrame, titles: Mapping[str, str]) -> Plot:
    """Plots each site's paired change against the edited step, with "all" set apart.

    Args:
        summary: From `summarise`, for a sweep over sites and steps.
        titles: A title for each metric to plot. The metrics are shares, shown in points.
    """
    figure, panels = panels_for(len(titles))
    edited = summary[summary.edit != "none"]
    last = max(step for step in edited.step if step != "all")
    apart = last + max(2, last / 7)
    for panel, (metric, title) in zip(panels, titles.items(), strict=True):
        panel.axhline(0, color="#555555", linewidth=0.8)
        sites = edited[edited.metric == metric].groupby("site", sort=False)
        for number, (site, rows) in enumerate(sites):
            colour, marker = STYLES[number % len(STYLES)]
            points = 100 * rows[["change", "change_low", "change_high"]].to_numpy().T
            single = (rows.step != "all").to_numpy()
            steps, (mean, low, high) = rows.step[single].astype(int), points[:, single]
            panel.plot(steps, mean, color=colour, marker=marker, markersize=4, label=site)
            panel.fill_between(steps, low, high, color=colour, alpha=0.18, linewidth=0)
            mean, low, high = points[:, ~single]
            beside = np.full(len(mean), apart + (number - 0.5) * apart / 40)
            panel.vlines(beside, low, high, color=colour)
            panel.plot(beside, mean, color=colour, marker=marker, markersize=5, linestyle="")
        ticks = range(0, last + 1, ceil_div(last + 1, 6))
        panel.set_xticks([*ticks, apart], [*map(str, ticks), "all"])
        panel.set(title=title, xlabel="Edited step", ylabel="Change (points)")
    panels[0].legend(frameon=False)
    return figure


def level_by_step(estimates: Mapping[str, Estimate]) -> Plot:
    """Plots shares after each step, with their intervals: a panel for each title."""
    figure, panels = panels_for(len(estimates))
    colour, marker = STYLES[0]
    for panel, (title, (mean, low, high)) in zip(panels, estimates.items(), strict=True):
        panel.plot(100 * mean, color=colour, marker=marker, markersize=4)
        panel.fill_between(range(len(mean)), 100 * low, 100 * high, color=colour, alpha=0.18, lw=0)
        panel.set(title=title, xlabel="After step", ylabel="%")
    return figure


def recovery(edited: xr.DataArray, baseline: xr.DataArray, label: str) -> Plot:
    """Plots a share after each step, for an edit at each step: a panel for each site.

    Args:
        edited: Over `site`, the numbered `step` of the edit, and `at_step`.
        baseline: Over `at_step`.
        label: What the share is.
    """
    figure, panels = panels_for(edited.sizes["site"], sharey=True)
    colours = ListedColormap(mpl.colormaps["viridis"](np.linspace(0, 0.9, len(baseline))))
    shade = ScalarMappable(Normalize(-0.5, len(baseline) - 0.5), colours)
    for panel, site in zip(panels, edited.site.values, strict=True):
        for step in edited.step.values:
            # From the last step that the edit cannot have changed.
            line = 100 * edited.sel(site=site, step=step)[max(step - 1, 0) :]
            panel.plot(line.at_step, line, color=colours(int(step)), linewidth=1.2)
        panel.plot(100 * baseline, color="black", linewidth=2, linestyle="--", label="unedited")
        panel.set(title=site, xlabel="After step")
    panels[0].set_ylabel(f"{label} (%)")
    panels[-1].legend(frameon=False, loc="lower right")
    figure.colorbar(shade, ax=panels, label="Edited step", ticks=MaxNLocator(integer=True))
    return figure
