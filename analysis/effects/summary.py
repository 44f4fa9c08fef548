"""A sweep's means and paired changes, as a table."""

import pandas as pd
import xarray as xr

from analysis.effects import measures
from interventions.extend import scalar_metrics, tidy, to_rows

_CHANGES = ["change", "change_low", "change_high", "corrected_low", "corrected_high"]
_COLUMNS = ["examples", "mean", "low", "high", *_CHANGES, "reason"]


def summarise(result: xr.Dataset) -> pd.DataFrame:
    """Returns a row for each scalar metric and condition of a sweep, the baseline first.

    `mean`, `low` and `high` describe the metric. `change`, `change_low` and `change_high`
    describe its paired difference from the baseline. Each of those intervals stands alone.
    `corrected_low` and `corrected_high` bound the change in all of a metric's conditions at
    once. `examples` counts those with a value: a prompt may lack a position. Where an interval
    is NaN, `reason` says why. A normalised metric is a ratio of means.

    A dimension that was added to the result, as by `xr.concat`, becomes a column.
    """
    result = tidy(result)
    parts = [
        to_rows(result, _unedited(result, metric), _edited(result, metric))
        .assign(metric=metric)
        .pipe(_metric_before_figures)
        for metric in scalar_metrics(result)
        if result[metric].dtype.kind in "biuf"
    ]
    if not parts:
        return pd.DataFrame(columns=["edit", "site", "metric", *_COLUMNS])
    return pd.concat(parts, ignore_index=True)


def _unedited(result: xr.Dataset, metric: str) -> xr.Dataset:
    """The baseline is its own baseline, so its change is exactly 0. So is its normalised value."""
    measure = measures.level(result, metric, "baseline_")
    found = measure.estimates().assign(dict.fromkeys(_CHANGES, 0.0))
    if measure.denominator is not None:
        found = found.assign(mean=0.0, low=0.0, high=0.0, reason="")
    return found[_COLUMNS]


def _edited(result: xr.Dataset, metric: str) -> xr.Dataset:
    level, change = measures.level(result, metric).estimates(), measures.change(result, metric)
    alone, together = change.estimates(), change.estimates(corrected=True)
    return level.assign(
        change=alone["mean"],
        change_low=alone.low,
        change_high=alone.high,
        corrected_low=together.low,
        corrected_high=together.high,
        reason=together.reason.where(together.reason != "", level.reason),
    )[_COLUMNS]


def _metric_before_figures(rows: pd.DataFrame) -> pd.DataFrame:
    last = ["metric", *_COLUMNS]
    return rows[[name for name in rows if name not in last] + last]
