"""Decides how a result's metric is averaged: as a share, a bounded or free mean, or a ratio.

Summaries and plots both come through here, so they show the same numbers.
"""

import dataclasses
import math

import numpy as np
import xarray as xr

from analysis import statistics
from analysis.statistics import COSINE, NOT_NEGATIVE, SHARE, UNBOUNDED, Range

_NORMALISED = "normalised_"
# A smaller mean gap between the run and its reference is rounding, and cannot be divided by.
_SMALLEST_GAP = 1e-3
# These are distances from the unedited run, so a change in one is the distance itself.
_FROM_UNEDITED = ("kl", "hamming_to_unedited")
_RANGES: dict[str, Range] = {
    **dict.fromkeys(("solved", "cell_accuracy", "blank_accuracy", "donor_agreement"), SHARE),
    **dict.fromkeys(("connected", "optimal", "path_overlap", "stopped"), SHARE),
    **dict.fromkeys(("colour_accuracy", "confidence", "passed"), SHARE),
    **dict.fromkeys(("hamming", "violations", "givens_overwritten", "steps_run"), NOT_NEGATIVE),
    **dict.fromkeys(
        (*_FROM_UNEDITED, "kl_to_reference", "hamming_to_reference", "length", "l0"), NOT_NEGATIVE
    ),
    **dict.fromkeys(("norm", "update"), NOT_NEGATIVE),
    "cosine": COSINE,
    "log_prob": (-math.inf, 0),
}
# Of a score from `analysis.pooled`, only the mean over examples keeps to the range.
_POOLED_RANGES: dict[str, Range] = {
    **dict.fromkeys(("accuracy", "majority", "balanced_accuracy", "auc"), SHARE),
    "variance_explained": (-math.inf, 1),
}
_ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True)
class Measure:
    """A value for each example and cell, to be averaged over the examples.

    Attributes:
        within: The range of the values.
        denominator: If there is one, the values' mean is divided by its mean.
    """

    values: xr.DataArray
    within: Range = UNBOUNDED
    denominator: xr.DataArray | None = None

    def estimates(self, *, corrected: bool = False) -> xr.Dataset:
        """Returns each cell's `examples`, `mean`, `low` and `high`, and any `reason` for NaN."""
        cells = self.values.transpose(..., "example")
        values = cells.values.astype(np.float64)
        rate = statistics.corrected_rate(values) if corrected else statistics.ERROR_RATE
        if self.denominator is None:
            found = statistics.estimate_mean(values, self.within, rate)
        else:
            gaps = self.denominator.variable.set_dims(dict(cells.sizes)).values
            found = statistics.estimate_ratio(values, gaps, self.within, rate)
        columns = {"examples": (~np.isnan(values)).sum(-1), **found.estimate._asdict()}
        columns["reason"] = found.reason
        return xr.Dataset({name: (cells.dims[:-1], x) for name, x in columns.items()})

    def by_example(self) -> xr.DataArray:
        """Returns values whose mean over examples is the estimate."""
        if self.denominator is None:
            return self.values
        return self.values / self.denominator.where(self.values.notnull()).mean("example")

    def squeezed(self) -> "Measure":
        """Returns it without the dimensions of length one, other than `example`."""
        first = {a: 0 for a, size in self.values.sizes.items() if size == 1 and a != "example"}
        gaps = self.denominator
        gaps = None if gaps is None else gaps.isel(first, missing_dims="ignore")
        return Measure(self.values.isel(first), self.within, gaps)


def level(result: xr.Dataset, metric: str, prefix: str = "") -> Measure:
    """Returns a metric's values. With the prefix "baseline_", they are the unedited run's."""
    if ratio := _normalised(result, metric, prefix):
        return ratio
    return Measure(by_unit(result, _per_example(result[prefix + metric])), range_of(result, metric))


def change(result: xr.Dataset, metric: str) -> Measure:
    """Returns each example's difference from its own unedited run."""
    if ratio := _normalised(result, metric, ""):
        return ratio
    least, most = within = range_of(result, metric)
    if metric.removesuffix("_by_step") not in _FROM_UNEDITED:
        within = least - most, most - least
    values = _per_example(result[metric]) - _per_example(result[f"baseline_{metric}"])
    return Measure(by_unit(result, values), within)


def by_unit(result: xr.Dataset, values: xr.DataArray) -> xr.DataArray:
    """Averages the examples that are not independent, such as the test inputs of one ARC task.

    They share a label on the coordinate that the result's attribute `unit` names, if it has one.
    """
    unit = result.attrs.get("unit")
    if unit not in values.coords or values[unit].dims != ("example",):
        return values
    return values.astype(float).groupby(unit).mean().rename({unit: "example"})


def range_of(result: xr.Dataset, metric: str) -> Range:
    """Returns the range of booleans, of the built-in metrics, and of one with a `valid_range`.

    A name counts only if its values keep to the range: they may have been rescaled, or be a
    user's own.
    """
    runs = [result[name] for name in (metric, f"baseline_{metric}") if name in result]
    name = metric.removeprefix("baseline_").removeprefix("reference_").removesuffix("_by_step")
    if any(run.dtype == bool for run in runs):
        within = SHARE
    elif "valid_range" in runs[0].attrs:
        within = tuple(runs[0].attrs["valid_range"])
    elif name in _POOLED_RANGES:
        within, runs = _POOLED_RANGES[name], [_per_example(run).mean("example") for run in runs]
    elif (within := _RANGES.get(name, UNBOUNDED)) == UNBOUNDED:
        return within
    # Rounding can make a divergence slightly negative, and the range then gives way.
    least = min(np.nanmin(run.values.astype(float), initial=within[0]) for run in runs)
    most = max(np.nanmax(run.values.astype(float), initial=within[1]) for run in runs)
    return (least, most) if np.allclose((least, most), within, atol=_ROUNDING) else UNBOUNDED


def _per_example(values: xr.DataArray) -> xr.DataArray:
    """Averages each example's sampled draws. Values without examples become one example."""
    values = values.astype(np.float64)
    values = values.mean("draw") if "draw" in values.dims else values
    return values if "example" in values.dims else values.expand_dims("example")


def _normalised(result: xr.Dataset, metric: str, prefix: str) -> Measure | None:
    """Returns a normalised metric as its mean change over the mean gap to the reference run.

    It starts from the raw metric if it can, which is right however the stored values were scaled.
    """
    if not metric.startswith(_NORMALISED):
        return None
    raw = metric.removeprefix(_NORMALISED)
    if all(run + raw in result for run in ("", "baseline_", "reference_")):
        own, start, end = (
            _per_example(result[r + raw]) for r in (prefix, "baseline_", "reference_")
        )
        moved, gap = own - start, end - start
    elif f"reference_{metric}" in result:
        moved, gap = (_per_example(result[run + metric]) for run in (prefix, "reference_"))
    else:
        return None
    moved = moved.where(gap.notnull())
    clear = abs(gap.where(moved.notnull()).mean("example")) > _SMALLEST_GAP
    return Measure(moved, UNBOUNDED, gap.where(clear, 0))
