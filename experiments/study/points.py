"""Each example's share in percent, and its change in points, under some conditions."""

from typing import Any

import xarray as xr

import interventions as iv
from interventions.extend import BASELINE


def percent(shares: xr.DataArray, **labels: Any) -> xr.DataArray:
    """Returns shares in percent, averaged over any draws.

    With labels, it is also averaged over the conditions of a list that have them.
    """
    return _averaged(100 * shares.astype(float), labels)


def change(result: xr.Dataset, metric: str = "cell_accuracy", **labels: Any) -> xr.DataArray:
    """Returns each example's change in a share from its unedited run, averaged as by `percent`."""
    return _averaged(100 * (result[metric].astype(float) - result[BASELINE + metric]), labels)


def _averaged(values: xr.DataArray, labels: dict[str, Any]) -> xr.DataArray:
    if labels:
        values = iv.pick(values, **labels).mean("condition", skipna=False)
    return values.mean("draw", skipna=False) if "draw" in values.dims else values
