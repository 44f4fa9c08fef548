"""Writes a checkpoint's folder so that it is never taken for whole before it is."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from interventions import InputError
from interventions.extend import require_still_locked

# Comes before the name of the file that a reader needs first, until all the others are in place.
_HELD_BACK = ".unfinished-"


def require_free(destination: Path) -> None:
    """Refuses a destination that is anything but absent or an empty folder."""
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if is_unfinished(destination):
        raise InputError(
            f"{destination} holds a checkpoint that was never finished. Delete it, or choose a "
            "new folder."
        )
    raise InputError(f"{destination} already holds other work. Choose a new folder.")


@contextlib.contextmanager
def new_folder(destination: Path, last: str) -> Iterator[Path]:
    """Yields a folder to fill, which then becomes `destination`.

    That is one step where the folder can be renamed. A bucket mount cannot rename folders, and
    Windows cannot replace an empty one. There the files move one at a time.

    Args:
        destination: A path that is free.
        last: The name of a file without which the folder does not load. It arrives last.
    """
    require_free(destination)
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as scratch:
        (folder := Path(scratch) / "new").mkdir()
        yield folder
        require_still_locked(destination)
        try:
            folder.replace(destination)
        except OSError:
            _move_files(folder, destination, last)


def is_unfinished(folder: Path) -> bool:
    """Says whether a folder is empty, or `new_folder` has not yet moved all its files in."""
    if not folder.is_dir():
        return False
    names = {path.name for path in folder.iterdir()}
    awaited = {name.removeprefix(_HELD_BACK) for name in names if name.startswith(_HELD_BACK)}
    return not names or bool(awaited - names)


def discard(folder: Path) -> None:
    """Deletes an unfinished folder, in such an order that it shows as unfinished to the end."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name.startswith(_HELD_BACK)):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    folder.rmdir()


def _move_files(source: Path, destination: Path, last: str) -> None:
    require_free(destination)
    destination.mkdir(exist_ok=True)
    held_back = destination / f"{_HELD_BACK}{last}"
    # Of two writers, only one can create it.
    held_back.touch(exist_ok=False)
    try:
        shutil.move(source / last, held_back)
        for path in sorted(source.rglob("*")):
            if path.is_dir():
                (destination / path.relative_to(source)).mkdir()
            else:
                shutil.move(path, destination / path.relative_to(source))
    except BaseException:
        with contextlib.suppress(OSError):
            discard(destination)
        raise
    held_back.replace(destination / last)
