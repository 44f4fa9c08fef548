"""Plots how faithful circuits are, by their size."""

import numpy as np
import xarray as xr
from matplotlib.ticker import LogLocator

from analysis.effects import circuits
from analysis.figures import of_estimates
from analysis.figures.display import Plot
from analysis.figures.panels import Curve
from analysis.statistics import Estimate

_TITLES = {"faithfulness": "Faithfulness", "kl": "KL divergence from the model, in nats"}
_RANKINGS = {"absolute": "by absolute score", "signed": "by signed score"}


def plot(result: xr.Dataset) -> Plot:
    """Plots faithfulness and KL: as curves for `faithfulness`, and as dots for `run_circuit`."""
    found = circuits.estimates(result)
    if "share" not in result.dims:
        return of_estimates.dots({title: _dots(found[n]) for n, title in _TITLES.items()}, "")
    panels = {title: _curves(found[name]) for name, title in _TITLES.items()}
    panels[_TITLES["faithfulness"]]["the whole model"] = 1.0
    figure = of_estimates.curves(panels, "edges kept")
    for panel in figure.axes:
        panel.set_xscale("log")
        panel.xaxis.set_major_locator(LogLocator())
        panel.xaxis.set_major_formatter("{x:,.0f}")
    return figure


def _dots(found: xr.Dataset) -> dict[str, Estimate]:
    rows = (found if found.dims else found.expand_dims("circuit")).to_dataframe()
    return {str(label): Estimate(x["mean"], x.low, x.high) for label, x in rows.iterrows()}


def _curves(found: xr.Dataset) -> dict[str, Curve | float]:
    """Returns a curve for each ranking, and one for the random ones: their mean and their range."""
    found = found.isel(share=found.edges.values > 0)
    found = found if "ranking" in found.dims else found.expand_dims("ranking")
    is_random = np.array([str(name).startswith("random") for name in found.ranking.values])
    curves: dict[str, Curve | float] = {}
    for name in found.ranking.values[~is_random].tolist():
        own = found.sel(ranking=name)
        curves[_RANKINGS.get(name, name)] = Curve(own.edges, own["mean"], own.low, own.high)
    if is_random.any():
        means = found["mean"].isel(ranking=is_random)
        spread = (
            how(means, "ranking") for how in (xr.DataArray.mean, xr.DataArray.min, xr.DataArray.max)
        )
        curves[f"at random (range of {is_random.sum()})"] = Curve(found.edges, *spread)
    return curves
