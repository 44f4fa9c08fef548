"""Means and paired changes with 95% intervals. The example is the unit throughout."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
import xarray as xr
from jaxtyping import Float, Shaped

import interventions as iv
from interventions.results import swept

RESAMPLES = 4000
_VALUES_AT_ONCE, _CELLS_AT_ONCE = 4_000_000, 2000


class Estimate(NamedTuple):
    """A mean and the ends of its 95% interval."""

    mean: Float[np.ndarray, "*batch"]
    low: Float[np.ndarray, "*batch"]
    high: Float[np.ndarray, "*batch"]


def mean_interval(values: Shaped[np.ndarray, "*batch example"], *, seed: int = 0) -> Estimate:
    """Averages over the last axis, with Wilson's interval for booleans, else a bootstrap's.

    The bootstrap is by percentiles, and every row of a batch shares its resamples. Pass
    per-example differences for a paired interval. One example gives no interval (NaN).
    """
    count = values.shape[-1]
    mean = values.mean(-1, dtype=np.float64)
    if count < 2:
        return Estimate(mean, *np.full((2, *mean.shape), np.nan))
    if values.dtype == bool:
        wilson = np.vectorize(
            lambda hits: tuple(scipy.stats.binomtest(hits, count).proportion_ci(method="wilson"))
        )
        hits, places = np.unique(values.sum(-1), return_inverse=True)
        return Estimate(mean, *np.array(wilson(hits))[:, places.reshape(mean.shape)])
    if values.ndim == 2 and len(values) > _CELLS_AT_ONCE:
        starts = range(0, len(values), _CELLS_AT_ONCE)
        parts = [mean_interval(values[first:][:_CELLS_AT_ONCE], seed=seed) for first in starts]
        return Estimate(*np.concatenate(parts, axis=1))
    # A resample is a count for each example, so all rows' means are one matrix product.
    rng, rows = np.random.default_rng(seed), values.astype(np.float64)
    at_once = max(_VALUES_AT_ONCE // count, 1)
    means = []
    for first in range(0, RESAMPLES, at_once):
        draws = rng.integers(count, size=(min(at_once, RESAMPLES - first), count))
        places = draws + count * np.arange(len(draws))[:, None]
        counts = np.bincount(places.ravel(), minlength=draws.size).reshape(draws.shape)
        means.append(rows @ counts.T.astype(np.float64) / count)
    return Estimate(mean, *np.quantile(np.concatenate(means, axis=-1), [0.025, 0.975], axis=-1))


def corrected_interval(values: Float[np.ndarray, "cell example"]) -> Estimate:
    """Averages each cell, with intervals that all hold at once with 95% confidence.

    They are Student's t intervals with Bonferroni's correction, since a bootstrap cannot reach
    so far into the tails. NaN is left out, and a cell with fewer than two values has none.
    """
    cells = pd.DataFrame(values, dtype=float)
    counts, mean = cells.count(axis=1).to_numpy(), cells.mean(axis=1).to_numpy()
    quantile = scipy.stats.t.isf(0.025 / max((counts > 1).sum(), 1), counts - 1)
    half = quantile * cells.sem(axis=1).to_numpy()
    return Estimate(mean, mean - half, mean + half)


def summarise(result: xr.Dataset, *, seed: int = 0) -> pd.DataFrame:
    """Returns a row for each scalar metric and condition of a sweep, the baseline first.

    `mean`, `low` and `high` describe the metric. `change`, `change_low` and `change_high`
    describe its paired difference from the baseline. Each of those intervals stands alone.
    `corrected_low` and `corrected_high` bound the change in all of a metric's conditions at
    once. `examples` counts those with a value: a prompt may lack a position.
    """
    own = [name for name, label in result.coords.items() if "example" in label.dims]
    result = result.drop_vars([name for name in own if name != "example"])
    rows, grid = iv.table(result.isel(example=[0])), swept(result)
    metrics = [name for name in rows if name in result.data_vars]
    conditions = rows.drop(columns=["example", *metrics]).reset_index(drop=True)
    parts = []
    for metric in metrics:
        cells = result[metric].transpose(*grid, "example")
        edited = (result.edit != "none").broadcast_like(cells.isel(example=0)).transpose(*grid)
        kept = cells.values.reshape(edited.size, -1)[edited.values.ravel()]
        values = np.concatenate([result[f"baseline_{metric}"].values[None], kept])
        changes = values.astype(np.float64) - values[0]
        columns = {"metric": metric, "examples": pd.notna(values).sum(1)}
        columns |= where_known(values, seed)._asdict()
        paired = ("change", "change_low", "change_high")
        columns |= dict(zip(paired, where_known(changes, seed), strict=True))
        _, low, high = np.pad(corrected_interval(changes[1:]), ((0, 0), (1, 0)))
        parts.append(conditions.assign(**columns, corrected_low=low, corrected_high=high))
    names = "edit site metric examples mean low high change corrected_low corrected_high"
    return pd.concat(parts, ignore_index=True) if parts else pd.DataFrame(columns=names.split())


def where_known(values: Shaped[np.ndarray, "cell example"], seed: int) -> Estimate:
    """Returns `mean_interval` of each cell's values that are not NaN."""
    found = np.full((3, len(values)), np.nan)
    patterns: dict[bytes, list[int]] = {}
    for cell, known in enumerate(pd.notna(values)):
        patterns.setdefault(known.tobytes(), []).append(cell)
    for pattern, cells in patterns.items():
        if (known := np.frombuffer(pattern, bool)).any():
            found[:, cells] = mean_interval(values[cells][:, known], seed=seed)
    return Estimate(*found)
