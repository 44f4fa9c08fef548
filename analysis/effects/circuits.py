"""The faithfulness of circuits, with intervals."""

import pandas as pd
import xarray as xr

from analysis.effects.measures import Measure, level
from interventions import InputError


def estimates(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """Returns the mean and the 95% interval of each circuit's faithfulness, objective and KL."""
    if not isinstance(result, xr.Dataset) or "faithfulness" not in result:
        raise InputError("Expected a result of run_circuit or faithfulness.")
    kept, gap = (x.astype(float) - result.empty for x in (result.objective, result.full))
    measures = {"faithfulness": Measure(kept, denominator=gap)}
    measures |= {name: level(result, name) for name in ("objective", "kl")}
    labels = result.faithfulness.coords
    return {name: measure.estimates().assign_coords(labels) for name, measure in measures.items()}


def summarise_circuits(result: xr.Dataset) -> pd.DataFrame:
    """Returns a row for each circuit and metric of `run_circuit` or `faithfulness`.

    Each interval stands alone. That of faithfulness is Fieller's, for a ratio of means.
    """
    tables = []
    for metric, found in estimates(result).items():
        rows = (found if found.dims else found.expand_dims("circuit")).to_dataframe().reset_index()
        tables.append(rows.assign(metric=metric))
    rows, last = pd.concat(tables, ignore_index=True), ["metric", *found.data_vars]
    return rows[[name for name in rows if name not in last] + last]
