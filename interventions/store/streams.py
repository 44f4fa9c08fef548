"""Records that stream to Zarr: a file for each row, so no write depends on another."""

import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool

from interventions.errors import InputError
from interventions.results.dataset import Piece, Results
from interventions.results.frame import BASELINE, Frame, storable

RECORDS = "records.zarr"


def names(frame: Frame) -> list[str]:
    """Returns the fields that are streamed."""
    return [name for name, field in frame.fields.items() if field.streamed]


def blanked(piece: Piece, frame: Frame) -> Piece:
    """Sets the streamed records of a position that a prompt lacks to NaN."""
    if frame.present is None or not names(frame):
        return piece
    lacking = (piece.columns >= 0) & ~frame.present[piece.examples, piece.columns.clip(0)]
    values = {name: piece.values[name].copy() for name in names(frame)}
    for rows in values.values():
        rows[lacking] = np.nan
    return piece._replace(values={**piece.values, **values})


def summed(piece: Piece, frame: Frame) -> Piece:
    """Puts a checksum in place of each streamed row."""
    sums = {n: np.array(list(map(_checksum, piece.values[n])), np.uint32) for n in names(frame)}
    return piece._replace(values={**piece.values, **sums})


def _checksum(row: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(row).data)


class Streams:
    """The Zarr group of one output folder. If no record is streamed, there is none."""

    def __init__(self, folder: Path, frame: Frame, *, create: bool = False) -> None:
        self._path, self._frame, self._arrays = folder / RECORDS, frame, dict[str, Any]()
        if not names(frame):
            return
        # Imported here because it is slow to import.
        import zarr

        if create and not self._path.exists():
            self._create()
        try:
            group = zarr.open_group(self._path, mode="r+" if create else "r")
            self._arrays = {name: group[name] for name in self._layouts()}
        except (ValueError, KeyError, TypeError, FileNotFoundError):
            raise InputError(
                f"{self._path} is missing or damaged. Delete it, and run the sweep again."
            ) from None

    def write(self, piece: Piece) -> None:
        """Writes rows. They count once a chunk with their checksums is committed."""
        for name in names(self._frame):
            for example, column, row in zip(*piece[:2], piece.values[name], strict=True):
                if self._frame.edited or column < 0:
                    array, index = self._place(name, example, column)
                    array[index] = row

    def read(self, name: str, example: int, column: int) -> np.ndarray:
        """Returns one row."""
        array, index = self._place(name, example, column)
        return array[index]

    def damaged(self, results: Results) -> Bool[np.ndarray, "example column"]:
        """Reads every finished row, and marks those that do not match their checksums."""
        damaged = np.zeros_like(results.done)
        for name in names(self._frame):
            for example, column in zip(*np.nonzero(results.done), strict=True):
                if not self._frame.edited and column < self._frame.conditions:
                    continue
                try:
                    found = _checksum(self.read(name, example, column))
                except ValueError:
                    found = None
                damaged[example, column] |= found != results.arrays[name][example, column]
        return damaged

    def lazily(self) -> dict[str, xr.Variable]:
        """Returns each array, to be read when and where it is indexed."""
        if not self._arrays:
            return {}
        stored = xr.open_dataset(
            self._path.absolute(), engine="zarr", consolidated=False, cache=False
        )
        found = {name: stored[name].variable for name in self._arrays}
        for name in () if self._frame.edited else names(self._frame):
            found[name] = found[BASELINE + name]
        return found

    def _place(self, name: str, example: int, column: int) -> tuple[Any, tuple[Any, ...]]:
        """Returns the Zarr array that holds a row of a record, and the row's index in it."""
        frame = self._frame
        if frame.edited and 0 <= column < frame.conditions:
            return self._arrays[name], (example, *np.unravel_index(column, [*frame.grid.values()]))
        prefixes = (p for p, own in frame.unedited.items() if (own - column) % frame.rows[1] == 0)
        return self._arrays[next(prefixes, BASELINE) + name], (example,)

    def _layouts(self) -> dict[str, tuple[dict[str, int], Any]]:
        """Returns each array's axes of rows, and its field. With no edits, the baseline is all."""
        frame = self._frame
        grids: dict[str, Any] = {prefix: {} for prefix in frame.unedited} | (
            {"": frame.grid} if frame.edited else {}
        )
        return {
            prefix + name: ({"example": frame.examples, **grid}, frame.fields[name])
            for name in names(frame)
            for prefix, grid in grids.items()
        }

    def _create(self) -> None:
        """Makes the empty group under another name first, so that it is never half made."""
        import zarr
        from zarr.codecs import Crc32cCodec

        partial = self._path.with_name(".partial-records")
        shutil.rmtree(partial, ignore_errors=True)
        frame = self._frame
        labels = storable(xr.Dataset(coords={"example": np.arange(frame.examples), **frame.coords}))
        text = {n: x.astype(object) for n, x in labels.coords.items() if x.dtype.kind == "U"}
        labels.assign_coords(text).to_zarr(partial, zarr_format=3, consolidated=False)
        for name, (rows, field) in self._layouts().items():
            zarr.open_group(partial, mode="r+").create_array(
                name,
                shape=(*rows.values(), *field.shape),
                chunks=(*[1] * len(rows), *field.shape),
                dtype=field.dtype,
                fill_value=np.nan,
                # Activations hardly compress. The checksum makes any reader notice damage.
                compressors=Crc32cCodec(),
                dimension_names=(*rows, *field.axes),
            )
        partial.replace(self._path)
