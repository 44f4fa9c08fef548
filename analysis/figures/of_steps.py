"""Figures of edits that are made at each step of a recurrent model."""

from collections.abc import Mapping

import matplotlib as mpl
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator

from analysis.figures.display import Plot
from analysis.figures.panels import Curve, draw_curve, panels_for
from interventions.extend import ceil_div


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
            points = 100 * rows[["change", "change_low", "change_high"]].to_numpy().T
            single = (rows.step != "all").to_numpy()
            draw_curve(panel, Curve(rows.step[single], *points[:, single]), number, str(site))
            beside = np.full((~single).sum(), apart + (number - 0.5) * apart / 40)
            draw_curve(panel, Curve(beside, *points[:, ~single]), number, joined=False)
        ticks = range(0, last + 1, ceil_div(last + 1, 6))
        panel.set_xticks([*ticks, apart], [*map(str, ticks), "all"])
        panel.set(title=title, xlabel="Edited step", ylabel="Change (points)")
    panels[0].legend(frameon=False)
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
