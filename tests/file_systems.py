"""Makes the local disk give the errors of a bucket mount, of Lustre or of Windows."""

import errno
import fcntl
import os
from pathlib import Path


def failing(code):
    def fail(*_, **__):
        raise OSError(code, os.strerror(code))

    return fail


def before_renaming(monkeypatch, check):
    """Calls `check(source, target)` before any file or folder is renamed."""

    def checked(rename):
        def call(source, target, **options):
            check(Path(source), Path(target))
            return rename(source, target, **options)

        return call

    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, checked(getattr(os, name)))


def bucket(monkeypatch):
    """No hard links, no renaming of folders, and locks that no other host sees."""

    def refuse_folders(source, _):
        if source.is_dir():
            failing(errno.ENOTSUP)()

    before_renaming(monkeypatch, refuse_folders)
    monkeypatch.setattr(os, "link", failing(errno.ENOSYS))
    monkeypatch.setattr(fcntl, "flock", lambda *_: None)


def lustre(monkeypatch):
    """Mounted without flock."""
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOSYS))


def windows(monkeypatch):
    """A folder cannot replace another, and a locked file cannot be deleted."""
    unlink = os.unlink

    def refuse_to_replace(_, target):
        if target.is_dir():
            failing(errno.EACCES)()

    def unlink_unless_locked(path, **options):
        if not options and Path(path).is_file():
            with Path(path).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        unlink(path, **options)

    before_renaming(monkeypatch, refuse_to_replace)
    monkeypatch.setattr(os, "unlink", unlink_unless_locked)
