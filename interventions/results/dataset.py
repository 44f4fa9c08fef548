"""Gathers rows into a labelled Dataset, and flattens one into a table."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Int

from interventions.errors import InputError
from interventions.results.frame import BASELINE, Frame

_ROWS_AT_ONCE = 50_000


class Piece(NamedTuple):
    """Finished rows, each of an example and a column: a condition or the baseline."""

    examples: Int[np.ndarray, "row"]
    columns: Int[np.ndarray, "row"]
    values: Mapping[str, np.ndarray]

    def only(self, rows: Bool[np.ndarray, "row"]) -> "Piece":
        """Returns the rows that a mask marks."""
        values = {name: x[rows] for name, x in self.values.items()}
        return Piece(self.examples[rows], self.columns[rows], values)


class Results:
    """Arrays of [example, column, ...] for each field. For a streamed one they hold checksums.

    `attrs` says how the latest rows were computed.
    """

    def __init__(self, frame: Frame) -> None:
        self.frame, self.attrs = frame, dict[str, Any]()
        self.done = np.zeros(frame.rows, bool)
        self.arrays = {
            name: np.zeros(frame.rows, np.uint32)
            if field.streamed
            else np.zeros((*frame.rows, *field.shape), field.dtype)
            for name, field in frame.fields.items()
        }

    def add(self, piece: Piece) -> int:
        """Stores rows. If an example's baseline differs from the stored one, its old rows go.

        They were rounded another way, so their change from it would not be the edit's alone.
        Returns how many were dropped.
        """
        stale = np.unique(self.contradicted(piece)), slice(self.frame.conditions)
        dropped, self.done[stale] = int(self.done[stale].sum()), False
        for name, values in piece.values.items():
            self.arrays[name][piece.examples, piece.columns] = values
        self.done[piece.examples, piece.columns] = True
        return dropped

    def contradicted(self, piece: Piece) -> Int[np.ndarray, "some"]:
        """Returns the examples for which a piece has another unedited run than is stored."""
        new = piece.only((piece.columns < 0) & self.done[piece.examples, piece.columns])
        differs = np.zeros(len(new.examples), bool)
        for name, old in self.take(new.examples, new.columns).values.items():
            same = (old == new.values[name]) | (
                (old != old) & (new.values[name] != new.values[name])
            )
            differs |= ~same.all(tuple(range(1, same.ndim)))
        return new.examples[differs]

    def take(self, examples: Int[np.ndarray, "row"], columns: Int[np.ndarray, "row"]) -> Piece:
        """Returns stored rows."""
        return Piece(examples, columns, {n: x[examples, columns] for n, x in self.arrays.items()})

    def dataset(self, streamed: Mapping[str, xr.Variable]) -> xr.Dataset:
        """Returns each result over the grid, and its unedited value as `baseline_<name>`."""
        frame = self.frame
        grid, cells = ("example", *frame.grid), (frame.examples, *frame.grid.values())
        coords: dict[str, Any] = {"example": np.arange(frame.examples), **frame.coords}
        known = self.done[:, : frame.conditions]
        if not self.done.all() and "done" not in {*frame.fields, *coords}:
            coords["done"] = grid, known.reshape(cells)
        if frame.present is not None:
            coords["present"], known = (grid, frame.present.reshape(cells)), known & frame.present
        edited, unedited = dict[str, Any](), dict[str, Any]()
        for name, field in frame.fields.items():
            if field.streamed:
                edited |= {name: streamed[name]} if streamed else {}
                unedited |= {p + name: streamed[p + name] for p in frame.unedited if streamed}
                continue
            array = self.arrays[name]
            values = _blanked(array[:, : frame.conditions], known)
            edited[name] = (*grid, *field.axes), values.reshape(*cells, *field.shape)
            for prefix, column in frame.unedited.items():
                values = _blanked(array[:, column], self.done[:, column])
                unedited[prefix + name] = ("example", *field.axes), values
        attrs = {**self.attrs, "grid": json.dumps(list(frame.grid))}
        return xr.Dataset(edited | unedited, coords, attrs)


def _blanked(values: np.ndarray, known: Bool[np.ndarray, "*row"]) -> np.ndarray:
    """Returns values with NaN in the rows that are not known."""
    if known.all():
        return values
    values = values.astype(np.result_type(values, np.float32), copy=False)
    values[~known] = np.nan
    return values


def swept(result: xr.Dataset) -> list[str]:
    """Returns the dimensions of a result that its conditions span.

    Those that were added later, such as the "model" of `xr.concat(results, "model")`, come first.
    """
    grid = [name for name in json.loads(result.attrs.get("grid", "[]")) if name in result.dims]
    fields = [x for name, x in result.data_vars.items() if BASELINE + str(name) in result]
    shared = [str(axis) for axis in result.dims if all(axis in x.dims for x in fields)]
    # A metric's or record's own axes are named like `at_step`, or after it.
    own = ("at_", *(f"{x.name}_" for x in fields))
    added = [a for a in shared if a not in ("example", "draw", *grid) and not a.startswith(own)]
    return added + grid if fields else grid


def describe(condition: Mapping[Any, Any]) -> str:
    """Returns a condition's labels as words, like "zero z_H, step 3"."""
    given = {name: label for name, label in condition.items() if label != ""}
    what = " ".join(str(given.pop(name)) for name in ("edit", "site") if name in given)
    return ", ".join(filter(None, [what, *(f"{name} {label}" for name, label in given.items())]))


def tidy(result: xr.Dataset) -> xr.Dataset:
    """Prepares a result that may have been selected from, reduced or joined, to be tabulated."""
    if not isinstance(result, xr.Dataset):
        raise InputError(
            f"A table or summary takes a sweep's whole Dataset, not a {type(result).__name__}. "
            'Join several results with xr.concat(results, "model").'
        )
    if "example" not in result.dims:
        if "example" not in result.coords:
            raise InputError(
                "The result has no example dimension, which tables and intervals need. "
                "Give it before averaging over examples, or use its to_dataframe()."
            )
        result = result.expand_dims("example")
    baselines = [str(name) for name in result.data_vars if str(name).startswith(BASELINE)]
    if result.data_vars and not any(name.removeprefix(BASELINE) in result for name in baselines):
        name = str(next(iter(result.data_vars))).removeprefix(BASELINE)
        raise InputError(
            "The result has no metric together with its unedited value. Select both, as in "
            f"result[[{name!r}, {BASELINE + name!r}]], or use its to_dataframe()."
        )
    unlabelled = [axis for axis in swept(result) if axis not in result.coords]
    result = result.assign_coords({axis: result[axis].values for axis in unlabelled})
    # `concat` and `where` copy the baseline along the grid. It stays one run.
    grid = json.loads(result.attrs.get("grid", "[]"))
    for name in baselines:
        copied = [axis for axis in result[name].dims if axis in grid]
        if copied and result[name].dtype.kind in "biuf":
            least = result[name].min(copied)
            if least.equals(result[name].max(copied)):
                result = result.assign({name: least})
    return result


def scalar_metrics(result: xr.Dataset) -> list[str]:
    """Returns the metrics that have one value for each example and condition, or for each draw."""
    axes = {"example", "draw", *swept(result)}
    return [
        metric
        for name, values in result.data_vars.items()
        if (metric := str(name).removeprefix(BASELINE)) != name
        and metric in result
        and set(values.dims) <= axes
    ]


def table(result: xr.Dataset) -> pd.DataFrame:
    """Returns a row for each example and condition, with the baseline first as edit "none".

    The columns are `example`, `edit`, `site`, `step` (or `layer`), any other coordinates, and
    the scalar metrics. Records and metrics with axes of their own are left out, and so are
    positions that a prompt is too short to have, and conditions that are not yet done.
    Generated text has a row for each `draw`, and a dimension that was added is a column too.
    """
    result = tidy(result)
    return _table(result, result)


def tables(result: xr.Dataset) -> Iterator[pd.DataFrame]:
    """Yields `table` in parts, so that a large one is never held whole."""
    result = tidy(result)
    for number, part in enumerate(_parts(result, swept(result))):
        rows = _table(part if number else result, part)
        yield rows[rows.edit != "none"] if number else rows


def _parts(result: xr.Dataset, grid: list[str]) -> Iterator[xr.Dataset]:
    """Cuts a result along as many of these dimensions as it takes, keeping the order of rows."""
    if not grid or math.prod(result.sizes[a] for a in ("example", *grid)) <= _ROWS_AT_ONCE:
        yield result
        return
    size = max(_ROWS_AT_ONCE // math.prod(result.sizes[a] for a in ("example", *grid[1:])), 1)
    for first in range(0, result.sizes[grid[0]], size):
        yield from _parts(result.isel({grid[0]: slice(first, first + size)}), grid[1:])


def _table(whole: xr.Dataset, part: xr.Dataset) -> pd.DataFrame:
    """Returns the unedited rows of a result, and the edited rows of a part of it."""
    if not (metrics := scalar_metrics(whole)):
        return pd.DataFrame(columns=["example", "edit", "site"])
    rows = to_rows(part, xr.Dataset({n: whole[BASELINE + n] for n in metrics}), part[metrics])
    # Joining results of different sizes pads them with NaN.
    joined = set(swept(whole)) & set(whole[BASELINE + metrics[0]].dims)
    return rows.dropna(how="all", subset=metrics, ignore_index=True) if joined else rows


def to_rows(result: xr.Dataset, unedited: xr.Dataset, edited: xr.Dataset) -> pd.DataFrame:
    """Returns the rows of `unedited`, as edit "none", then those of `edited` with their labels.

    The two have the same variables, over some of the dimensions of `result`.
    """
    order = [*swept(result), "example", "draw"]
    axes = [axis for axis in order if axis in unedited.dims]
    shared = {a: (unedited if a in unedited.coords else result)[a] for a in axes}
    if "example" in axes:
        shared |= _about_examples(result)
    baseline = _rows(shared, unedited, axes)
    axes = [axis for axis in order if axis in edited.dims]
    coords = {str(n): x for n, x in result.coords.items() if set(x.dims) <= set(axes)}
    rows = _rows({axis: result[axis] for axis in axes} | coords, edited, axes)
    for flag in {"present", "done"} & set(coords):
        if "example" in coords[flag].dims:
            rows = rows[rows.pop(flag).eq(True)]
    # Averaging over a list of edits leaves no name for them.
    rows = rows[rows.edit != "none"] if "edit" in rows else rows.assign(edit="")
    first = ["example", "edit", "site", result.attrs.get("step_axis", "step"), "position", "token"]
    values = list(map(str, edited.data_vars))
    labels = [
        name for name in dict.fromkeys([*first, *rows]) if name in rows and name not in values
    ]
    # Labels that the baseline lacks are left empty, and numbers stay whole beside them.
    rows = rows.astype({name: object for name in labels if name not in baseline})
    rows = pd.concat([baseline.assign(edit="none"), rows], ignore_index=True)[labels + values]
    return rows.fillna(dict.fromkeys(labels, ""))


def _about_examples(result: xr.Dataset) -> dict[str, xr.DataArray]:
    """Returns the coordinates that describe an example under any edit, such as a user's fields.

    The others that run over examples alone say where the result's one edit acted.
    """
    of_the_edit = ("present", "done", "token", "donor_token")
    return {
        str(name): values
        for name, values in result.coords.items()
        if values.dims == ("example",)
        and name not in of_the_edit
        and not str(name).endswith("token_index")
    }


def _rows(labels: Mapping[str, xr.DataArray], values: xr.Dataset, axes: list[str]) -> pd.DataFrame:
    """Returns a column for each label and variable, and a row for each cell of these axes."""
    sizes = {axis: values.sizes[axis] for axis in axes}
    columns = {**labels, **{str(name): x for name, x in values.data_vars.items()}}
    return pd.DataFrame({n: x.variable.set_dims(sizes).values.ravel() for n, x in columns.items()})
