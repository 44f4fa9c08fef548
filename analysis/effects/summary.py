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

    A dimension that was added to the result, as by `xr.concat`, becomes a column. A condition that
    is `present` in no example, such as a layer that one of several models lacks, has no row.
    """
    result = tidy(result)
    numeric = [name for name in scalar_metrics(result) if result[name].dtype.kind in "biuf"]
    parts = [_rows(result, metric) for metric in numeric]
    if not parts:
        return pd.DataFrame(columns=["edit", "site", "metric", *_COLUMNS])
    return pd.concat(parts, ignore_index=True)


def _rows(result: xr.Dataset, metric: str) -> pd.DataFrame:
    """Returns one metric's rows: their labels, then `metric`, then the figures."""
    present = result.coords.get("present")
    exists = True if present is None else (present == 1).any("example").variable
    unedited = _unedited(result, metric).assign(_exists=True)
    rows = to_rows(result, unedited, _edited(result, metric).assign(_exists=exists))
    rows, last = rows[rows.pop("_exists")].assign(metric=metric), ["metric", *_COLUMNS]
    return rows[[name for name in rows if name not in last] + last]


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
