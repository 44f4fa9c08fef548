"""Opens stored sweeps without running anything, and joins their shards."""

import os
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
import xarray as xr

from interventions.devices.hosts import Hosts
from interventions.errors import InputError
from interventions.results.dataset import Piece, Results
from interventions.store import journal, streams
from interventions.store.by_model import merges_models, opens_models
from interventions.store.chunks import ChunkFolder

PathLike = str | os.PathLike[str]
_BYTES_AT_ONCE = 64 << 20


@opens_models
def open_results(folder: PathLike) -> xr.Dataset:
    """Returns a sweep's results from its output folder, even while it runs.

    Rows that are not finished are NaN, and the coordinate `done` then marks the others.
    Streamed records are read only where they are indexed.
    """
    folder = Path(folder).expanduser()
    results = _restored(ChunkFolder.found_in(folder))
    return results.dataset(streams.Streams(folder, results.frame).lazily())


def _restored(chunks: ChunkFolder) -> Results:
    """Returns all the rows that a folder's intact chunks hold."""
    results = Results(chunks.frame())
    for chunk in chunks.read():
        results.add(chunk.piece)
        results.attrs = chunk.attrs
    return results


@merges_models
def merge(shards: Sequence[PathLike], out: PathLike) -> xr.Dataset:
    """Joins the folders of a sweep's shards into the folder that the whole sweep would have.

    Every row must be in exactly one of them. They are left as they are.
    """
    folders = [Path(shard).expanduser() for shard in shards]
    if isinstance(shards, str) or not folders:
        raise InputError("Give a list of the shards' folders.")
    found = [ChunkFolder.found_in(folder) for folder in folders]
    whole = _joined(folders, found)
    frame, identity = whole.frame, {**found[0].identity, "shard": "0/1"}
    results, alone = Results(frame), Hosts(jax.local_devices())
    at_once = max(_BYTES_AT_ONCE // sum(field.bytes for field in frame.fields.values()), 1)
    with journal.opened(out, identity, results, whole.done, alone) as merged:
        results.attrs, todo = whole.attrs, ~results.done | merged.damaged
        for folder, chunks in zip(folders, found, strict=True):
            records = streams.Streams(folder, frame)
            # Unedited rows go first, as they do in a run.
            examples, flipped = np.nonzero((_restored(chunks).done & todo)[:, ::-1])
            columns = frame.rows[1] - 1 - flipped
            columns[columns >= frame.conditions] -= frame.rows[1]
            for first in range(0, len(examples), at_once):
                rows = examples[first : first + at_once], columns[first : first + at_once]
                merged.add(_with_records(whole.take(*rows), records, whole, folder))
            todo[examples, columns] = False
        merged.commit()
        return results.dataset(merged.streamed())


def _joined(folders: Sequence[Path], found: Sequence[ChunkFolder]) -> Results:
    """Returns all the shards' rows, or says how they fail to fit together."""
    whole = Results(frame := found[0].frame())
    owners, devices = np.full((frame.examples, frame.conditions), -1, np.int32), []
    for number, (folder, chunks) in enumerate(zip(folders, found, strict=True)):
        if differing := [name for name in chunks.differences(found[0]) if name != "shard"]:
            raise InputError(f"{folder} and {folders[0]} differ in {', '.join(differing)}.")
        part = _restored(chunks)
        own = part.done[:, : frame.conditions]
        if len(others := owners[own & (owners >= 0)]):
            raise InputError(
                f"{folder} and {folders[others[0]]} overlap: {len(others):,} rows are in both. "
                "Give each shard once, all from one split."
            )
        examples, columns = np.nonzero(part.done)
        columns[columns >= frame.conditions] -= frame.rows[1]
        if len(odd := whole.contradicted(piece := part.take(examples, columns))):
            raise InputError(
                f"{folder} has another unedited run of example {odd[0]} than an earlier shard, so "
                "their effects cannot be compared. Run these shards on one kind of device."
            )
        whole.add(piece)
        owners[own] = number
        whole.attrs = part.attrs or whole.attrs
        devices += [part.attrs["devices"]] if part.attrs else []
    if not whole.done.all():
        raise InputError(_gap(found, whole))
    whole.attrs["devices"] = ", ".join(dict.fromkeys(devices))
    return whole


def _gap(found: Sequence[ChunkFolder], whole: Results) -> str:
    """Returns the message for shards that leave rows missing."""
    given = {chunks.identity["shard"] for chunks in found}
    count = int(found[0].identity["shard"].partition("/")[2])
    absent = [name for number in range(count) if (name := f"{number}/{count}") not in given]
    lacking = ~whole.done
    cause = f"Not given: shard {', '.join(absent[:20])}." if absent else "A shard has not finished."
    return (
        f"The shards leave a gap: {np.count_nonzero(lacking):,} of {lacking.size:,} rows are "
        f"missing, first in example {lacking.any(1).argmax()}. {cause} Run what is missing, then "
        "merge again."
    )


def _with_records(piece: Piece, records: streams.Streams, whole: Results, folder: Path) -> Piece:
    """Puts a shard's streamed records in place of their checksums, which they must match."""
    damaged = InputError(f"{folder} has damaged records. Run its shard again to mend them.")
    values = dict(piece.values)
    try:
        for name in streams.names(whole.frame):
            values[name] = records.read(name, piece.examples, piece.columns)
    except ValueError:
        raise damaged from None
    sums = streams.with_checksums(read := piece._replace(values=values), whole.frame).values
    if any((sums[name] != piece.values[name]).any() for name in streams.names(whole.frame)):
        raise damaged
    return read
