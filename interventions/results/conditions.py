"""Finds conditions in the result of a list of edits, which lays them all along `condition`."""

import itertools
import json
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import xarray as xr

from interventions.errors import InputError, suggest

Result = TypeVar("Result", xr.Dataset, xr.DataArray)


def pick(result: Result, /, **labels: Any) -> Result:
    """Returns the conditions that have all these labels, still along `condition`.

    `pick(result, edit="zero", site="z_H")` is `sel` for the result of a list of edits, or for one
    of its variables. It is an error if no condition has the labels.
    """
    columns = _label_columns(result)
    chosen = np.ones(result.sizes["condition"], bool)
    for name, wanted in labels.items():
        matches = np.array([label == wanted for label in _column(columns, name)], bool)
        if not (chosen & matches).any():
            others = list(dict.fromkeys(itertools.compress(columns[name], chosen)))
            raise InputError(f"No condition has {labels}. There, {name} is one of {others[:20]}.")
        chosen &= matches
    return result.isel(condition=chosen)


def grid_of(result: xr.Dataset, edit: str, *dimensions: str) -> xr.Dataset:
    """Returns one edit out of a list's result, over its own dimensions, as if it were swept alone.

    Args:
        result: From a sweep of a list of edits.
        edit: Its name, as in the `edit` column. `compose(..., name=)` gives one.
        *dimensions: The labels that it sweeps. By default, those that tell its conditions apart,
            which leaves out a dimension of length one.
    """
    own = pick(result, edit=edit)
    columns = _label_columns(own)
    dimensions = dimensions or _swept_labels(columns)
    axes = {name: list(dict.fromkeys(_column(columns, name))) for name in dimensions}
    count = own.sizes["condition"]
    number_of = {tuple(columns[name][n] for name in axes): n for n in range(count)}
    cells = list(itertools.product(*axes.values()))
    if not count == len(number_of) == len(cells):
        raise InputError(
            f"The {count} conditions named {edit!r} are not one grid over {list(axes)}. Name the "
            "dimensions that the edit sweeps, and give each edit of the list its own name."
        )
    numbers = np.reshape([number_of[cell] for cell in cells], [len(x) for x in axes.values()])
    index = xr.Variable(dimensions, numbers)
    coords = {}
    for name, column in columns.items():
        # An empty column belongs to other edits of the list. Every result has these two.
        if name in ("site", result.attrs.get("step_axis")) or set(column) != {""}:
            coords[name] = _over_fewest_dimensions(name, column, index)
    unlabelled = own.drop_vars([*columns, "condition"], errors="ignore")
    grid = unlabelled.isel(condition=index).assign_coords(coords)
    return grid.assign_attrs(grid=json.dumps(dimensions))


def _label_columns(result: xr.Dataset | xr.DataArray) -> dict[str, list[Any]]:
    """Returns each label of the conditions, with its value in every one of them."""
    if "condition" not in result.dims:
        raise InputError(
            "Only the result of a list of edits has a condition dimension. Select from any other "
            "with sel."
        )
    return {
        str(name): labels.values.tolist()
        for name, labels in result.coords.items()
        if labels.dims == ("condition",) and name != "condition"
    }


def _column(columns: Mapping[str, list[Any]], name: str) -> list[Any]:
    if name not in columns:
        raise InputError(f"The conditions have no label {name!r}. {suggest(name, columns)}")
    return columns[name]


def _swept_labels(columns: Mapping[str, list[Any]]) -> tuple[str, ...]:
    """Returns a label for each dimension of conditions in row-major order, the slowest first.

    A dimension shows in its stride: the number of conditions before its label first changes. Of
    labels that change together, the last is taken, as the name given to an `each` comes last.
    """
    by_stride = {}
    for name, column in columns.items():
        if stride := next((n for n, label in enumerate(column) if label != column[0]), 0):
            by_stride[stride] = name
    return tuple(by_stride[stride] for stride in sorted(by_stride, reverse=True))


def _over_fewest_dimensions(name: str, column: list[Any], index: xr.Variable) -> xr.Variable:
    """Lays a label out over the grid, without the dimensions along which it does not change."""
    is_mixed = len({isinstance(label, str) for label in column}) > 1
    labels = xr.Variable("condition", np.array(column, object if is_mixed else None))[index]
    for dimension in index.dims:
        first = labels.isel({dimension: 0})
        if dimension != name and (labels == first).all():
            labels = first
    return labels
