"""Figures of direct logit attribution: what each head, MLP or neuron adds."""

import numpy as np
import xarray as xr

from analysis.effects.measures import Measure
from analysis.figures import heatmaps
from analysis.figures.display import Plot
from analysis.figures.panels import STYLES

_MOST_PARTS = 14


def largest(measure: Measure, axis: str, count: int) -> Measure:
    """Keeps the places along an axis whose means are largest in any cell, the largest first."""
    sizes = abs(measure.values.mean("example"))
    sizes = sizes.max([other for other in sizes.dims if other != axis])
    order = np.argsort(-np.nan_to_num(sizes.values), kind="stable")[:count]
    return Measure(measure.values.isel({axis: order}))


def by_name(neurons: Measure) -> Measure:
    """Lays the neurons of all layers along one axis, with names like m3.n1024."""
    values = (
        neurons.values if "layer" in neurons.values.dims else neurons.values.expand_dims("layer")
    )
    names = [f"m{layer}.n{n}" for layer in values.layer.values for n in values.neuron.values]
    flat = values.drop_vars(["layer", "neuron"]).stack(part=("layer", "neuron"), create_index=False)
    return Measure(flat.assign_coords(part=names))


def overview(heads: Measure, mlps: Measure, parts: Measure, label: str, title: str) -> Plot:
    """Plots heads and MLPs by layer, beside the largest parts and the sum of the others."""
    grids = heads.estimates().transpose("layer", "head"), mlps.estimates().expand_dims("head", -1)
    cells = {
        name: np.concatenate([grid[name].values for grid in grids], 1)
        for name in ("mean", "low", "high")
    }
    layers, columns = cells["mean"].shape
    figure = Plot((np.clip(6.2 + 0.3 * columns, 9.6, 15), np.clip(1.6 + 0.2 * layers, 4.6, 10)))
    grid, ranking = figure.subplots(1, 2, width_ratios=[max(0.3 * columns, 3.6), 3])
    image = heatmaps.signed(grid, cells["mean"], np.abs(np.nan_to_num(cells["mean"])).max() or 1)
    names = [heatmaps.labels(heads.values, axis) for axis in ("layer", "head")]
    names[1].append("MLP")
    figure.details[image] = {"rows": names[0], "columns": names[1]}
    figure.details[image] |= {"low": cells["low"], "high": cells["high"]}
    heatmaps.label_axes(grid, ["layer", "head"], names, 2 * columns)
    grid.tick_params("x", labelsize=9 if columns < 20 else 7)
    grid.axvline(columns - 1.5, color="black", linewidth=0.8)
    figure.colorbar(image, ax=grid)

    shown = largest(parts, "part", _MOST_PARTS).values.reset_coords(drop=True)
    if others := parts.values.sizes["part"] - shown.sizes["part"]:
        rest = parts.values.drop_sel(part=shown.part).sum("part", min_count=1)
        rest = rest.reset_coords(drop=True).expand_dims(part=[f"{others:,} others"])
        shown = xr.concat([shown, rest], "part")
    found, places = Measure(shown).estimates(), np.arange(shown.sizes["part"])
    ranking.axvline(0, color="#555555", linewidth=0.8)
    ranking.hlines(places, found.low, found.high, color=STYLES[0][0])
    ranking.plot(found["mean"], places, "o", color=STYLES[0][0], markersize=5)
    ranking.set_yticks(places, shown.part.values)
    ranking.set(xlabel=label, ylim=(len(places) - 0.5, -0.5), axisbelow=True)
    ranking.grid(axis="y", color="#eeeeee")
    ranking.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title, size=11, parse_math=False)
    return heatmaps.explain(figure, found)
