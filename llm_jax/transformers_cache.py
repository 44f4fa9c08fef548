"""Keeps what transformers made of a config or a tokenizer, so a later command need not import it.

An entry is named by a digest of all that went into it: the files' contents, the libraries'
versions and our own code. So it cannot be out of date. It is JSON, and nothing in it is run.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import sys
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# The largest tokenizers take about 30 MB each.
_MOST_ENTRIES = 32
_folder: Path | None = None


def keep_in(folder: Path | None) -> None:
    """Turns the cache on, in a folder that only this user can write to; or with None, off."""
    global _folder
    _folder = folder


def is_on() -> bool:
    """Says whether anything is kept."""
    return _folder is not None


def cached(work: Callable[[], Any], inputs: Iterable[bytes], modules: Iterable[str]) -> Any:
    """Returns `work()`, which is a JSON value, or what it returned before.

    Args:
        work: If it raises, nothing is kept.
        inputs: All that it reads.
        modules: The names of our modules whose code it runs.
    """
    if _folder is None:
        return work()
    sources = [Path(str(sys.modules[name].__file__)).read_bytes() for name in modules]
    parts = (hashlib.sha256(part).digest() for part in (_versions(), *sources, *inputs))
    entry = _folder / f"{hashlib.sha256(b''.join(parts)).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError):
        checksum, _, content = entry.read_bytes().partition(b"\n")
        if checksum == _checksum(content):
            return json.loads(content)
    value = work()
    # Without room for it, all still works.
    with contextlib.suppress(OSError):
        _store(entry, json.dumps(value).encode())
    return value


def _store(entry: Path, content: bytes) -> None:
    entry.parent.mkdir(exist_ok=True)
    oldest_first = sorted(entry.parent.iterdir(), key=lambda path: path.stat().st_mtime)
    for path in oldest_first[: 1 - _MOST_ENTRIES]:
        path.unlink()
    partial = entry.with_name(uuid.uuid4().hex)
    partial.write_bytes(_checksum(content) + b"\n" + content)
    partial.replace(entry)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


@functools.cache
def _versions() -> bytes:
    return " ".join(map(importlib.metadata.version, ("transformers", "tokenizers"))).encode()
