"""Records that stream to Zarr: a file for each row, so no write depends on another."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from jaxtyping import Bool, Int, Shaped

from interventions.errors import InputError
from interventions.results.dataset import Piece, Results
from interventions.results.frame import BASELINE, Frame, storable
from interventions.store.folders import write_whole
from interventions.store.locks import require_still_locked

Value = TypeVar("Value")
RECORDS = "records.zarr"
# The file that makes a folder a Zarr group.
_GROUP = "zarr.json"
# On a network's file system, most of the time for a row's file is spent waiting.
_THREADS, _ROWS_QUEUED = 16, 1024
_DISK_BLOCK, _FOLDER_ENTRY_BYTES = 4096, 40


def names(frame: Frame) -> list[str]:
    """Returns the fields that are streamed."""
    return [name for name, field in frame.fields.items() if field.streamed]


def overhead(frame: Frame, rows: int) -> int:
    """Returns the bytes of disk that the group takes beside the files of so many rows."""
    if not (rows and (records := len(names(frame)))):
        return 0
    # An array is a folder and its description. A coordinate also has a folder and a file of values.
    blocks = 2 + 2 * records * (len(frame.unedited) + frame.edited) + 4 * len(frame.coords)
    return blocks * _DISK_BLOCK + records * rows * _FOLDER_ENTRY_BYTES


def blanked(piece: Piece, frame: Frame) -> Piece:
    """Sets the streamed records of a position that a prompt lacks to NaN."""
    if frame.present is None or not names(frame):
        return piece
    lacking = (piece.columns >= 0) & ~frame.present[piece.examples, piece.columns.clip(0)]
    values = {name: piece.values[name].copy() for name in names(frame)}
    for rows in values.values():
        rows[lacking] = np.nan
    return piece._replace(values={**piece.values, **values})


def with_checksums(piece: Piece, frame: Frame) -> Piece:
    """Puts a checksum in place of each streamed row."""
    sums = {n: np.array(list(map(_checksum, piece.values[n])), np.uint32) for n in names(frame)}
    return piece._replace(values={**piece.values, **sums})


def _checksum(row: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(row).data)


def _in_threads(work: Callable[..., Value], calls: Iterable[tuple[Any, ...]]) -> Iterator[Value]:
    """Yields `work(*arguments)` for each of the calls, in order, with several running at once."""
    calls = iter(calls)
    with ThreadPoolExecutor(_THREADS) as pool:
        while batch := list(itertools.islice(calls, _ROWS_QUEUED)):
            yield from pool.map(lambda arguments: work(*arguments), batch)


class Streams:
    """The Zarr group of one output folder. If no record is streamed, there is none."""

    def __init__(self, folder: Path, frame: Frame, *, create: bool = False) -> None:
        self._path, self._frame, self._arrays = folder / RECORDS, frame, dict[str, Any]()
        if not names(frame):
            return
        # Imported here because it is slow to import.
        import zarr

        if create and not (self._path / _GROUP).exists():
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
        rows = (
            (name, example, column, row)
            for name in names(self._frame)
            for example, column, row in zip(*piece[:2], piece.values[name], strict=True)
            if self._frame.edited or column < 0
        )
        require_still_locked(self._path)
        list(_in_threads(self._write_row, rows))

    def read(
        self, name: str, examples: Int[np.ndarray, "row"], columns: Int[np.ndarray, "row"]
    ) -> Shaped[np.ndarray, "row ..."]:
        """Returns some rows of one record."""
        rows = zip(itertools.repeat(name), examples, columns)
        return np.stack(list(_in_threads(self._read_row, rows)))

    def damaged(self, results: Results) -> Bool[np.ndarray, "example column"]:
        """Reads every finished row, and marks those that do not match their checksums."""

        def is_damaged(name: str, example: int, column: int) -> bool:
            try:
                found = _checksum(self._read_row(name, example, column))
            except ValueError:
                return True
            return found != results.arrays[name][example, column]

        damaged, stored = np.zeros_like(results.done), results.done.copy()
        if not self._frame.edited:
            stored[:, : self._frame.conditions] = False
        for name in names(self._frame):
            rows = zip(itertools.repeat(name), *np.nonzero(stored))
            damaged[stored] |= np.fromiter(_in_threads(is_damaged, rows), bool)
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

    def _write_row(self, name: str, example: int, column: int, row: np.ndarray) -> None:
        array, index = self._place(name, example, column)
        array[index] = row

    def _read_row(self, name: str, example: int, column: int) -> np.ndarray:
        array, index = self._place(name, example, column)
        return array[index]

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
        """Writes the empty group's files. The one that makes it a group comes last.

        They are made in memory, since on a disk Zarr needs hard links, which a bucket lacks.
        """
        import zarr
        from zarr.codecs import Crc32cCodec

        files: dict[str, Any] = {}
        store = zarr.storage.MemoryStore(files)
        frame = self._frame
        labels = storable(xr.Dataset(coords={"example": np.arange(frame.examples), **frame.coords}))
        text = {n: x.astype(object) for n, x in labels.coords.items() if x.dtype.kind == "U"}
        labels.assign_coords(text).to_zarr(store, zarr_format=3, consolidated=False)
        for name, (rows, field) in self._layouts().items():
            zarr.open_group(store, mode="r+").create_array(
                name,
                shape=(*rows.values(), *field.shape),
                chunks=(*[1] * len(rows), *field.shape),
                # With the default, "/", each row would also take a folder for each axis.
                chunk_key_encoding={"name": "default", "separator": "."},
                dtype=field.dtype,
                fill_value=np.nan,
                # Activations hardly compress. The checksum makes any reader notice damage.
                compressors=Crc32cCodec(),
                dimension_names=(*rows, *field.axes),
            )
        for key in sorted(files, key=lambda key: key == _GROUP):
            if not (path := self._path / key).exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write_whole(path, files[key].to_bytes())
