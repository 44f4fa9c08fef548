"""The state of a long loop, kept in one file so that the same call goes on where it stopped."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from interventions.errors import InputError
from interventions.store import sealed
from interventions.store.folders import CHUNKS, Out, folder_of, write_whole
from interventions.store.locks import locked

FORMAT_VERSION = 1
_SECONDS_BETWEEN_SAVES = 30


class Resumable:
    """Named arrays. Read one by its name, and replace some with `commit`.

    An array may also be written in place, if writing the same values again does no harm.
    """

    def __init__(self, path: Path | None, state: Mapping[str, Any]) -> None:
        self._path, self._state = path, dict(state)
        self._saved, self._has_changed = time.monotonic(), False

    def __getitem__(self, name: str) -> Any:
        return self._state[name]

    def commit(self, **changes: Any) -> None:
        """Replaces some arrays all at once, and saves the state if it has been a while."""
        self._state, self._has_changed = self._state | changes, True
        if time.monotonic() - self._saved > _SECONDS_BETWEEN_SAVES:
            self.save()

    @contextlib.contextmanager
    def discarded_if_refused(self) -> Iterator[None]:
        """Drops the state if the block finds a mistake in the input, since none can use it."""
        try:
            yield
        except InputError:
            self._has_changed = False
            if self._path:
                self._path.unlink(missing_ok=True)
            raise

    def save(self) -> None:
        """Writes the state, if it has a file and anything new."""
        if self._path and self._has_changed:
            self._path.parent.mkdir(exist_ok=True)
            arrays = {name: np.asarray(x) for name, x in self._state.items()}
            write_whole(self._path, sealed.seal(FORMAT_VERSION, {}, arrays))
        self._saved, self._has_changed = time.monotonic(), False


@contextlib.contextmanager
def resumable(
    out: Out, kind: str, work: Mapping[str, Any], start: Mapping[str, Any]
) -> Iterator[Resumable]:
    """Yields the stored state of some work, or else `start`, and saves it however the block ends.

    The file is named after all that `work` says, so one folder holds any number of them. A damaged
    one is computed again.
    """
    if (folder := folder_of(out)) is None:
        yield Resumable(None, start)
        return
    name = hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()[:24]
    path = folder / CHUNKS / f"{kind}-{name}.safetensors"
    with locked(folder):
        with contextlib.suppress(FileNotFoundError, sealed.DamagedError):
            arrays = sealed.unseal(path, FORMAT_VERSION, kind)[1]
            start = {name: arrays[name].reshape(np.shape(x)).copy() for name, x in start.items()}
        state = Resumable(path, start)
        try:
            yield state
        finally:
            state.save()
