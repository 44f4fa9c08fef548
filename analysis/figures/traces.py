"""A causal trace: layers by one fact's tokens, or by groups of tokens over many facts."""

import json

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from analysis.effects import measures
from analysis.figures import heatmaps
from analysis.figures.display import Plot
from analysis.figures.text import token_label
from analysis.statistics import without_intervals
from interventions.extend import ceil_div

# The dimension that gives each variable's rows.
_ROWS = {"effect": "position", "effect_by_group": "token_group"}
_NEEDED = (*_ROWS, "baseline_probability", "reference_probability")
_TITLES = {"resid_post": "Residual stream", "mlp_out": "MLP", "attn_out": "Attention"}
_MOST_LABELS, _MOST_LAYER_LABELS, _LONGEST_TEXT = 48, 8, 24


def fits(result: xr.Dataset, name: str | None) -> bool:
    """Says whether a result is a causal trace that still has its layers and tokens."""
    if name not in (None, *_ROWS) or not all(needed in result for needed in _NEEDED):
        return False
    name = name or _main(result)
    return set(result[name].dims) - {"example", "site"} == {"layer", _ROWS[name]}


def plot(result: xr.Dataset, name: str | None = None) -> Plot:
    """Draws a heatmap for each site, on one scale. A dot marks a cell that clearly is not 0.

    Args:
        result: From `causal_trace`, or a selection from it.
        name: "effect" has a row for each position, and is the default for one fact.
            "effect_by_group" has one for each group of tokens.
    """
    name, is_one_fact = name or _main(result), _is_one_fact(result)
    rows = _ROWS[name]
    result = result.expand_dims([axis for axis in ("example", "site") if axis not in result.dims])
    labels, heading = list(map(str, result[rows].values)), rows.replace("_", " ")
    if is_one_fact and rows == "position":
        result = result.isel(position=result.present.values.ravel())
        labels, heading = _token_labels(result), "token (* is the subject)"
    found = measures.level(result, name).estimates(corrected=True)
    found = found.transpose("site", rows, "layer")

    sites = result.sizes["site"]
    size = min(3.6 + 2.7 * sites, 14), np.clip(1.7 + 0.27 * len(labels), 3, 12)
    figure = Plot(size)
    panels = list(figure.subplots(1, sites, sharey=True, squeeze=False).flat)
    reach = np.abs(np.nan_to_num(found["mean"].values)).max() or 1
    layers = list(map(str, result.layer.values))
    for number, panel in enumerate(panels):
        # Rows are drawn from the bottom up, and a prompt reads from the top down.
        mean, low, high = (found[field].values[number, ::-1] for field in ("mean", "low", "high"))
        image = heatmaps.signed(panel, mean, reach)
        figure.details[image] = {"rows": labels[::-1], "columns": layers, "low": low, "high": high}
        y, x = np.nonzero((low > 0) | (high < 0))
        panel.scatter(x, y, s=5, c=np.where(np.abs(mean[y, x]) > 0.6 * reach, "white", "black"))
        _label_layers(panel, result.isel(site=number))
    shown = np.arange(len(labels))[:: ceil_div(len(labels), _MOST_LABELS)]
    panels[0].set_yticks(len(labels) - 1 - shown, np.array(labels)[shown], parse_math=False)
    panels[0].set_ylabel(heading)
    figure.colorbar(image, ax=panels, label="gain in P(answer)")
    figure.suptitle(_title(result, is_one_fact), fontsize=11, parse_math=False)
    if result.sizes["example"] > 1:
        note = without_intervals(found.reason.values[found.examples.values > 0])
        note = f"A dot marks a cell that differs from 0 after correction. {note}"
        figure.supxlabel(note, fontsize=9, color="#555555", wrap=True)
    return figure


def _main(result: xr.Dataset) -> str:
    return "effect" if _is_one_fact(result) else "effect_by_group"


def _is_one_fact(result: xr.Dataset) -> bool:
    """A mean over examples has lost their tokens."""
    return result.sizes.get("example", 1) == 1 and "token" in result.coords


def _token_labels(fact: xr.Dataset) -> list[str]:
    tokens = zip(fact.token.values.ravel().tolist(), fact.in_subject.values.ravel(), strict=True)
    return [token_label(token, _LONGEST_TEXT) + " *" * int(marked) for token, marked in tokens]


def _label_layers(panel: Axes, at_site: xr.Dataset) -> None:
    """Names a panel's site, and says whether a column is one layer or a window of them."""
    layers = at_site.layer.values
    ticks = np.arange(len(layers))[:: ceil_div(len(layers), _MOST_LAYER_LABELS)]
    panel.set_xticks(ticks, list(map(str, layers[ticks])))
    window = int(at_site.window) if "window" in at_site.coords else 1
    panel.set_xlabel("layer" if window == 1 else f"centre of {window} layers")
    site = str(at_site.site.item()) if "site" in at_site.coords else ""
    panel.set_title(_TITLES.get(site, site), fontsize=11)


def _title(result: xr.Dataset, is_one_fact: bool) -> str:
    """Says what was traced, and how much of the probability there was to restore."""
    count = result.sizes["example"]
    if is_one_fact:
        what = f"P({result.answer.item()[:_LONGEST_TEXT]!r})"
    else:
        what = f"Over {count:,} facts, mean P(answer)" if count > 1 else "Mean P(answer)"
    clean, damaged = result.reference_probability.mean(), result.baseline_probability.mean()
    title = f"{what} is {float(clean):.3g} clean and {float(damaged):.3g} with noise."
    skipped = len(json.loads(result.attrs.get("skipped", "[]")))
    if skipped and not is_one_fact:
        title += f"\nLeft out, since the model does not complete them: {skipped:,}."
    return title
