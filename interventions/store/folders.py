"""Where a sweep is stored, and how a file gets there whole."""

import dataclasses
import os
from pathlib import Path

from interventions.errors import InputError
from interventions.store.locks import require_still_locked

CHUNKS = "chunks"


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


def write_whole(path: Path, content: bytes) -> None:
    """Writes a file in a locked folder. It has its new content or its old, even if power fails."""
    require_still_locked(path)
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
