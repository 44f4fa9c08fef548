"""How things on the Hugging Face hub are named, by users and in its cache. It needs no client."""

import os
import re
from pathlib import Path

_HUB_ID = re.compile(
    r"(?P<repo>\w[\w.-]*/[\w.-]+)"
    r"(@(?P<revision>\w[\w.+-]*(/\w[\w.+-]*)*))?"
    r"(:(?P<file>[\w./:-]+))?"
)


def parse(source: str | os.PathLike[str]) -> re.Match[str] | None:
    """Returns the parts of ID[@REVISION][:FILE], unless the source is meant as a path."""
    if isinstance(source, str) and (hub := _HUB_ID.fullmatch(source)):
        # A mistyped path under a folder that exists is not sent to the hub.
        return None if Path(hub["repo"]).parent.exists() else hub
    return None


def of_cached(snapshot: Path) -> str | None:
    """Returns the id of a revision's folder in the hub's cache, or None for any other folder.

    The id has `@branch` if the cache knows the revision only as a branch or tag other than main.
    """
    home = snapshot.parent.parent
    if snapshot.parent.name != "snapshots" or not home.name.startswith("models--"):
        return None
    repo, refs = home.name.removeprefix("models--").replace("--", "/"), home / "refs"
    names = [
        path.relative_to(refs).as_posix()
        for path in refs.rglob("*")
        if path.is_file() and path.read_bytes().strip() == snapshot.name.encode()
    ]
    return f"{repo}@{min(names)}" if names and "main" not in names else repo
