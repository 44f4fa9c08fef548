"""Keeps a second run out of an output folder, on any file system.

`flock` does that where it works. But Lustre may lack it, and a bucket mount grants it to each host
separately. So a run also holds a lease: an empty file in the folder, which it renames every few
seconds. Another run deletes a lease whose name has stood still for a minute. Of that deletion and
the next renaming only one can succeed, so a run that was merely paused learns that it must stop.
"""

import contextlib
import errno
import hashlib
import os
import random
import socket
import tempfile
import threading
import time
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path

import filelock
import psutil

from interventions.errors import InputError

LOCK = ".lock"
# A lease is named .lock-<host>-<process id>-<random>-<renewals>.
LEASES = f"{LOCK}-*-*-*-*"
_RENEW_SECONDS, _EXPIRY_SECONDS = 5.0, 60.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class _Lease:
    """One thread's claim on a folder."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.thread = folder, threading.current_thread()
        self._stem = f"{LOCK}-{_host()}-{os.getpid()}-{uuid.uuid4().hex[:12]}"
        self._renewals, self._renewed_at = 0, time.time()
        self._mutex = threading.Lock()

    @property
    def path(self) -> Path:
        """The lease's file, as it is named now."""
        return self.folder / f"{self._stem}-{self._renewals}"

    def take(self) -> bool:
        """Writes the lease, and withdraws it if the folder then shows another."""
        self._renewed_at = time.time()
        self.path.touch()
        if not (alone := _leases_in(self.folder) == {self.path}):
            self.path.unlink(missing_ok=True)
        return alone

    def renew_if_due(self) -> None:
        """Renames the lease if it is time, and raises if another run has deleted it."""
        with self._mutex:
            # The wall clock, unlike the monotonic one, goes on while a machine sleeps.
            if 0 <= (now := time.time()) - self._renewed_at < _RENEW_SECONDS:
                return
            try:
                self.path.rename(self.folder / f"{self._stem}-{self._renewals + 1}")
            except FileNotFoundError:
                raise InputError(
                    f"This run no longer holds {self.folder}, so it stops. Another took the "
                    f"folder over while this one was paused, or its {LOCK}-* file was deleted."
                ) from None
            self._renewals, self._renewed_at = self._renewals + 1, now

    def keep_until(self, released: threading.Event) -> None:
        """Renews the lease in the background. A failure is reported by the run's next write."""
        while not released.wait(_RENEW_SECONDS / 2):
            with contextlib.suppress(InputError, OSError):
                self.renew_if_due()


# The leases that this process holds.
_HELD: list[_Lease] = []


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes a folder if need be, and keeps other runs out of it. A killed run's lock lapses.

    The thread that holds a folder may lock it again, as a sweep does inside a command.
    """
    folder.mkdir(parents=True, exist_ok=True)
    resolved, thread = folder.resolve(), threading.current_thread()
    if any(lease.folder == resolved and lease.thread is thread for lease in _HELD.copy()):
        yield
        return
    with _flocked(folder), _leased(folder):
        yield


def require_still_locked(path: Path) -> None:
    """Call before writing to `path`. Raises if another run has taken over a folder above it."""
    resolved = path.resolve()
    for lease in _HELD.copy():
        if resolved.is_relative_to(lease.folder):
            lease.renew_if_due()


def has_file_locks(folder: Path) -> bool:
    """Says whether the system can lock files in a folder, which other libraries may rely on."""
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as scratch,
        _flocked(Path(scratch)) as is_locked,
    ):
        return is_locked


@contextlib.contextmanager
def _flocked(folder: Path) -> Iterator[bool]:
    """Holds the system's lock on a folder. Yields False if the file system has no locks."""
    # filelock's own fallback is a marker that only the host that left it can clear.
    lock = filelock.FileLock(folder.resolve() / LOCK, blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _in_use(folder) from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    try:
        yield lock.is_locked
    finally:
        lock.release()


@contextlib.contextmanager
def _leased(folder: Path) -> Iterator[None]:
    lease, released = _Lease(folder.resolve()), threading.Event()
    renewer = threading.Thread(target=lease.keep_until, args=(released,), daemon=True)
    try:
        _await_other_leases(folder)
        while not lease.take():
            # Two runs began at the same moment, and both may have withdrawn.
            time.sleep(random.SystemRandom().uniform(0, _RENEW_SECONDS / 5))
            _await_other_leases(folder)
        _HELD.append(lease)
        renewer.start()
        yield
    finally:
        released.set()
        if renewer.is_alive():
            renewer.join()
        if lease in _HELD:
            _HELD.remove(lease)
        # A lease that cannot be deleted expires.
        with contextlib.suppress(OSError):
            lease.path.unlink()


def _await_other_leases(folder: Path) -> None:
    """Returns once a folder has no lease, deleting those of dead runs. Refuses if one is alive."""
    for lease in filter(_ended_on_this_host, _leases_in(folder)):
        lease.unlink(missing_ok=True)
    if not (first_seen := _leases_in(folder)):
        return
    warnings.warn(
        f"{folder} is locked by a run that may have been killed. Waiting up to "
        f"{_EXPIRY_SECONDS:.0f} s to see whether it is alive.",
        stacklevel=1,
    )
    # Timed here and not by the file's date, since the hosts' clocks may differ.
    deadline = time.monotonic() + _EXPIRY_SECONDS
    while leases := _leases_in(folder):
        if leases - first_seen:
            raise _in_use(folder)
        if time.monotonic() < deadline:
            time.sleep(_RENEW_SECONDS / 10)
            continue
        for lease in leases:
            lease.unlink(missing_ok=True)


def _leases_in(folder: Path) -> set[Path]:
    # Only names are read: a bucket mount caches what a file holds, but by default lists afresh.
    return {path for path in folder.iterdir() if path.match(LEASES)}


def _ended_on_this_host(lease: Path) -> bool:
    _, host, process, *_ = lease.name.split("-")
    return host == _host() and process.isdecimal() and not psutil.pid_exists(int(process))


def _host() -> str:
    """Returns an id for this machine. Its time of boot tells it from others of the same name."""
    return hashlib.sha256(f"{socket.gethostname()} {psutil.boot_time()}".encode()).hexdigest()[:8]


def _in_use(folder: Path) -> InputError:
    return InputError(
        f"Another run is writing to {folder}. Wait for it to end, or choose another folder."
    )
