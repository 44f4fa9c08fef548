"""Saves a running sweep's rows to its folder as they finish, and restores them when it resumes."""

import contextlib
import time
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool

from interventions.devices import budget
from interventions.devices.hosts import Hosts
from interventions.errors import InputError
from interventions.results.dataset import Piece, Results
from interventions.results.frame import Frame
from interventions.store import streams
from interventions.store.chunks import ChunkFile, ChunkFolder
from interventions.store.fingerprint import hashed
from interventions.store.folders import CHUNKS, Out, Shelf, folder_of
from interventions.store.locks import locked

Mask = Bool[np.ndarray, "example column"]
# Commits are 1% of the time so far apart, within these seconds, so a day makes only thousands.
_SHORTEST_WAIT, _SHARE_OF_THE_RUN, _LONGEST_WAIT = 0.25, 0.01, 30.0


def streams_to(out: Out) -> bool:
    """Says whether records go to Zarr."""
    return bool(folder_of(out)) and not isinstance(out, Shelf)


def disk_needed(frame: Frame, rows: Mask) -> int:
    """Returns the bytes that storing these rows takes."""
    streamed = rows if frame.edited else rows[:, frame.conditions :]
    of_rows = budget.on_disk(frame.fields, int(rows.sum()), int(streamed.sum()))
    return of_rows + streams.overhead(frame, int(streamed.sum()))


class Journal:
    """Adds rows to the results and, once it has a folder, commits them to it.

    Attributes:
        damaged: Rows that are done, but whose streamed records must be written again.
        halvings: How often the work of one device call has been halved to fit in memory.
    """

    def __init__(self, results: Results) -> None:
        self._results, self.damaged, self.halvings = results, np.zeros_like(results.done), 0
        self._chunks: ChunkFolder | None = None
        self._streams: streams.Streams | None = None
        self._waiting: list[np.ndarray] = []
        self._began = self._committed = time.monotonic()

    def attach(self, folder: Path, identity: Mapping[str, Any], wanted: Mask) -> None:
        """Takes over a locked folder, and restores what it holds."""
        results, chunks = self._results, ChunkFolder(folder, identity)
        if not (folder / CHUNKS).exists():
            if (records := folder / streams.RECORDS).exists():
                raise InputError(f"{records} is not this sweep's. Choose another folder.")
            budget.require_disk(disk_needed(results.frame, wanted), folder)
        chunks.claim(results.frame)
        for chunk in chunks.read(mend=True):
            results.add(chunk.piece)
            results.attrs, self.halvings = chunk.attrs, chunk.halvings
        budget.require_disk(disk_needed(results.frame, wanted & ~results.done), folder)
        self._streams = streams.Streams(folder, results.frame, create=True)
        self.damaged[...] = self._streams.damaged(results)
        if count := np.count_nonzero(self.damaged):
            warnings.warn(
                f"{count:,} recorded rows are damaged, and are computed again.", stacklevel=1
            )
        self._chunks = chunks

    def add(self, piece: Piece, halvings: int = 0) -> None:
        """Stores rows, and commits all that wait if it is time."""
        if self._streams:
            self._streams.write(piece)
        if dropped := self._results.add(streams.with_checksums(piece, self._results.frame)):
            cause = "their examples' baselines now round differently"
            warnings.warn(f"{dropped:,} rows are computed again, since {cause}.", stacklevel=1)
        if self._chunks:
            self._waiting.append(np.stack(piece[:2]))
            self.halvings, now = halvings, time.monotonic()
            wait = min(max(_SHARE_OF_THE_RUN * (now - self._began), _SHORTEST_WAIT), _LONGEST_WAIT)
            if now - self._committed >= wait:
                self.commit()

    def commit(self) -> None:
        """Writes the rows since the last commit, and their examples' unedited rows, as one file."""
        if not (self._chunks and self._waiting):
            return
        results, rows = self._results, np.concatenate(self._waiting, 1)
        unedited = np.meshgrid(np.unique(rows[0]), list(results.frame.unedited.values()))
        rows = np.concatenate([np.reshape(unedited, (2, -1)), rows[:, rows[1] >= 0]], 1)
        piece = results.take(*rows[:, results.done[*rows]])
        self._chunks.write(ChunkFile(piece, results.attrs, self.halvings))
        self._waiting, self._committed = [], time.monotonic()

    def streamed(self) -> dict[str, xr.Variable]:
        """Returns the streamed records, unread. Only the process that writes has them."""
        return self._streams.lazily() if self._streams else {}


@contextlib.contextmanager
def opened(
    out: Out, identity: Mapping[str, Any], results: Results, wanted: Mask, hosts: Hosts
) -> Iterator[Journal]:
    """Yields a journal, having restored `results`. However the block ends, its rows are kept."""
    journal = Journal(results)
    with contextlib.ExitStack() as stack:

        def attach(folder: Path) -> tuple[dict[str, Any], int]:
            if isinstance(out, Shelf):
                folder /= hashed(sorted(identity.items()))[:16]
            if folder.is_file():
                raise InputError(f"{folder} is a file. A sweep is stored in a folder.")
            stack.enter_context(locked(folder))
            journal.attach(folder, identity, wanted)
            return results.attrs, journal.halvings

        if folder := folder_of(out):
            results.attrs, journal.halvings = hosts.decide(lambda: attach(folder))
            hosts.share([results.done, journal.damaged, *results.arrays.values()])
        try:
            yield journal
        except BaseException:
            # If the disk is what failed, the first error is the one to report.
            with contextlib.suppress(OSError):
                journal.commit()
            raise
        journal.commit()
