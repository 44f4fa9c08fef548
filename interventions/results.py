"""Gathers rows into a labelled Dataset, and flattens one into a table."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Int

from interventions.frame import BASELINE, Frame

_ROWS_AT_ONCE = 50_000


class Piece(NamedTuple):
    """Some rows: the example and the column of each, and its values."""

    examples: Int[np.ndarray, "row"]
    columns: Int[np.ndarray, "row"]
    values: Mapping[str, np.ndarray]

    def only(self, rows: Bool[np.ndarray, "row"]) -> "Piece":
        """Returns some of them."""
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
        """Stores rows. An example whose unedited run comes out anew loses its earlier conditions.

        They were rounded another way, so their difference from it would not be the edit's alone.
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
    if known.all():
        return values
    values = values.astype(np.result_type(values, np.float32), copy=False)
    values[~known] = np.nan
    return values


def swept(result: xr.Dataset) -> list[str]:
    """Returns the dimensions of a result that its conditions span."""
    return [name for name in json.loads(result.attrs["grid"]) if name in result.dims]


def describe(condition: Mapping[Any, Any]) -> str:
    """Returns a condition's labels as words, like "zero z_H, step 3"."""
    given = {name: label for name, label in condition.items() if label != ""}
    what = " ".join(str(given.pop(name)) for name in ("edit", "site") if name in given)
    return ", ".join(filter(None, [what, *(f"{name} {label}" for name, label in given.items())]))


def tables(result: xr.Dataset) -> Iterator[pd.DataFrame]:
    """Yields `table` in parts, so that a large one is never held whole."""
    for number, rows in enumerate(map(table, _parts(result, swept(result)))):
        yield rows[rows.edit != "none"] if number else rows


def _parts(result: xr.Dataset, grid: list[str]) -> Iterator[xr.Dataset]:
    """Cuts a result along as many of these dimensions as it takes, keeping the order of rows."""
    if not grid or math.prod(result.sizes[a] for a in ("example", *grid)) <= _ROWS_AT_ONCE:
        yield result
        return
    size = max(_ROWS_AT_ONCE // math.prod(result.sizes[a] for a in ("example", *grid[1:])), 1)
    for first in range(0, result.sizes[grid[0]], size):
        yield from _parts(result.isel({grid[0]: slice(first, first + size)}), grid[1:])


def table(result: xr.Dataset) -> pd.DataFrame:
    """Returns a row for each example and condition, with the baseline first as edit "none".

    The columns are `example`, `edit`, `site`, `step` (or `layer`), any other coordinates, and
    the scalar metrics. Records and metrics with axes of their own are left out, and so are
    positions that a prompt is too short to have, and conditions that are not yet done.
    """
    metrics = [
        str(name).removeprefix(BASELINE)
        for name, values in result.data_vars.items()
        if str(name).startswith(BASELINE) and values.dims == ("example",)
    ]
    baseline = pd.DataFrame({name: result[BASELINE + name].values for name in metrics})
    if not metrics:
        return pd.DataFrame(columns=["example", "edit", "site"])
    baseline = baseline.assign(example=result.example.values, edit="none")
    edited = result[metrics].to_dataframe([*swept(result), "example"]).reset_index()
    for flag in {"present", "done"} & set(result.coords):
        if "example" in result[flag].dims:
            edited = edited[edited.pop(flag)]
    first = ["example", "edit", "site", result.attrs.get("step_axis", "step")]
    first += [name for name in ("position", "token") if name in edited]
    others = [name for name in edited if name not in {*first, *metrics}]
    edited = edited[edited.edit != "none"].astype(dict.fromkeys(first[1:] + others, object))
    rows = pd.concat([baseline, edited], ignore_index=True)[first + others + metrics]
    return rows.fillna(dict.fromkeys(first + others, ""))
