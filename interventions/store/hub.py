"""Fetches files from the Hugging Face hub into its cache, or finds them there when offline.

The hub's client is slow to import, so this module is imported only for a hub id.
"""

import errno
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils.tqdm import tqdm

from interventions.errors import InputError

_QUIET_SECONDS = 1.0
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES)


class _LateBar(tqdm):
    """A progress bar that shows only once there has been a wait, and so not for cached files."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "delay": _QUIET_SECONDS})

    def display(self, *args: Any, **options: Any) -> Any:
        is_due = self.format_dict["elapsed"] >= _QUIET_SECONDS
        return is_due and super().display(*args, **options)


def named(repo: str, revision: str | None) -> str:
    """Returns a hub id as the user writes it."""
    return f"{repo}@{revision}" if revision else repo


def fetch(repo: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """Returns the cache's folder of a revision, with the files that match some patterns in it.

    Args:
        repo: Such as "openai-community/gpt2".
        revision: A branch, a tag or a commit. By default the main branch.
        patterns: Names, which may hold `*`. The repository need not have them all.
    """
    try:
        return _snapshot(repo, revision, patterns)
    # The client's transport errors share no base class with its own.
    except Exception as error:
        raise InputError(_explained(error, repo, revision, "it is not")) from error


def add(repo: str, folder: Path, patterns: Sequence[str], suffices: Callable[[Path], bool]) -> None:
    """Adds files of the same commit to a folder that `fetch` returned.

    If the hub cannot be reached, those that are there will do if `suffices(folder)` says so.
    """
    try:
        _snapshot(repo, folder.name, patterns)
    except Exception as error:
        if not (isinstance(error, errors.LocalEntryNotFoundError) and suffices(folder)):
            cause = _explained(error, repo, folder.name, "only a part of it is")
            raise InputError(cause) from error


def is_cached(repo: str, commit: str, patterns: Sequence[str]) -> bool:
    """Says whether the cache has all those files of a commit that match some patterns."""
    try:
        _snapshot(repo, commit, patterns, local_files_only=True)
    except errors.LocalEntryNotFoundError:
        return False
    return True


def listing(repo: str, commit: str) -> list[str]:
    """Returns the names of a commit's files, for a message; none if the hub cannot be reached."""
    try:
        return huggingface_hub.list_repo_files(repo, revision=commit)
    except Exception:
        return []


def _snapshot(repo: str, revision: str | None, patterns: Sequence[str], **options: Any) -> Path:
    return Path(
        huggingface_hub.snapshot_download(
            repo, revision=revision, allow_patterns=list(patterns), tqdm_class=_LateBar, **options
        )
    )


def _explained(error: Exception, repo: str, revision: str | None, held: str) -> str:
    """Returns the cause of a failed download, and the way out."""
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            f"{repo} has no revision {revision or 'main'!r}. After the @, give a branch, a tag or "
            f"a commit. They are listed at https://huggingface.co/{repo}, under Files."
        )
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then log in "
            "with `hf auth login`, or set HF_TOKEN."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            f"{repo} is neither a path here nor a repository that the hub will show you. "
            "Check the name; for a private one, run `hf auth login`."
        )
    # The client's native downloader passes on only the text of such an error.
    faults = [text for text in map(os.strerror, _DISK_FAULTS) if text in str(error)]
    if faults and not isinstance(error, errors.LocalEntryNotFoundError | errors.HfHubHTTPError):
        return (
            f"Cannot store {named(repo, revision)} in {constants.HF_HUB_CACHE}: {faults[0]}. "
            "Set HF_HUB_CACHE to a writable folder with room for it, or make room there."
        )
    return (
        f"Could not get {named(repo, revision)} from the Hugging Face hub, and {held} in the cache "
        f"({type(error).__name__}). Check the connection and, for a gated model, log in with "
        "`hf auth login`. Or download it elsewhere and give the folder."
    )
