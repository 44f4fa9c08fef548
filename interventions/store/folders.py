"""Where a sweep is stored, who may write there, and how a file gets there whole."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from interventions.errors import InputError

CHUNKS, LOCK = "chunks", ".lock"


@dataclasses.dataclass(frozen=True)
class Shelf:
    """Stands for a folder in `out=`, and keeps any number of sweeps, each under its fingerprint.

    Their records are held in memory, as they are without a folder.
    """

    folder: str | os.PathLike[str]


Out = str | os.PathLike[str] | Shelf | None


def folder_of(out: Out) -> Path | None:
    """Returns the folder that `out` names."""
    folder = out.folder if isinstance(out, Shelf) else out
    if out is not None and not (isinstance(folder, str | os.PathLike) and folder):
        raise InputError(f"out must name a folder, not {out!r}.")
    return Path(folder).expanduser() if folder else None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes a folder if need be, and keeps other runs out of it. A killed run's lock lapses."""
    folder.mkdir(parents=True, exist_ok=True)
    # One lock for each path, so that a command and the sweep inside it can both hold it.
    lock = filelock.FileLock(folder.resolve() / LOCK, blocking=False, is_singleton=True)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another run is writing to {folder}. Wait for it to end, or choose another folder."
        ) from None
    try:
        yield
    finally:
        lock.release()


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file in a locked folder. It has its new content or its old, even if power fails."""
    partial = path.with_name(".partial-file")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
