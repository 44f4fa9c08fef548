"""An output folder's manifest says what work it holds, and a lock who is at it."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import platform
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd

import hrm_jax
import interventions as iv
from convert.sources import commit as hub_commit
from experiments.cli import cluster
from interventions.extend import (
    CHUNKS,
    LEASES,
    LOCK,
    RECORDS,
    locked,
    require_still_locked,
    without_defaults,
    write_whole,
)

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SHARDS = "shard-*-of-*"
Manifest = Mapping[str, Any]


def describe(job: Mapping[str, Any], sources: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a manifest: what decides the numbers, where the inputs were, and what ran them."""
    devices = jax.devices()
    environment = {name: importlib.metadata.version(name) for name in ("scanlens", "jax", "flax")}
    environment["python"] = platform.python_version()
    environment["devices"] = f"{len(devices)} x {devices[0].device_kind}"
    if commit := hub_commit(sources.get("model", "")):
        sources = {**sources, "model_commit": commit}
    parts = {"job": job, "sources": sources, "environment": environment}
    return json.loads(json.dumps({"format_version": FORMAT_VERSION, **parts}))


def stored(folder: Path) -> dict[str, Any] | None:
    """Returns a folder's manifest, if it has one of ours."""
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        return manifest if dict(manifest["job"]) and dict(manifest["environment"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


@contextlib.contextmanager
def claimed(
    out: Path | None, name: str, manifest: dict[str, Any], *, anywhere: bool = False
) -> Iterator[Path]:
    """Yields a folder that was empty or holds this very work, and keeps other runs out of it.

    If the block fails before it has stored anything, the folder is left as it was found.

    Args:
        out: The user's choice, which is refused if it holds other work.
        name: Without one, the first of runs/name, runs/name-2, ... that will do is taken.
        manifest: This work. It gains the environments of any earlier runs there.
        anywhere: Let other versions and devices go on even with work that was finished.
    """
    hosts = cluster.hosts()
    hosts.require_same(manifest["job"])
    with contextlib.ExitStack() as stack:

        def claim() -> str:
            folder = _choose(out, name, manifest, anywhere)
            stack.enter_context(_held(folder, manifest, anywhere))
            return str(folder)

        yield Path(hosts.decide(claim))


def _choose(out: Path | None, name: str, manifest: Manifest, anywhere: bool) -> Path:
    if out is None:
        names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        out = next(p for n in names if not _conflict(p := Path("runs", n), manifest, anywhere))
    _require_free(out, manifest, anywhere)
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise iv.InputError(f"Cannot write to {out}: {nearest} is not a writable folder.")
    return out


def _require_free(folder: Path, manifest: Manifest, anywhere: bool) -> None:
    if conflict := _conflict(folder, manifest, anywhere):
        raise iv.InputError(f"{folder} holds other work ({conflict}). Choose another --out.")


def _conflict(folder: Path, manifest: Manifest, anywhere: bool) -> str | None:
    """Says why this work may not be written to a folder, or returns None if it may."""
    harmless = (".partial-*", LOCK, LEASES, SHARDS)
    if not folder.exists() or (
        folder.is_dir() and all(any(map(path.match, harmless)) for path in folder.iterdir())
    ):
        return None
    if (theirs := stored(folder)) is None:
        return "it has no scanlens manifest" if folder.is_dir() else "it is a file"
    if theirs.get("format_version") != FORMAT_VERSION:
        return f"it has format version {theirs.get('format_version')}, so upgrade scanlens"
    # Finished results are not replaced by ones that may round differently.
    parts = ["job"] if anywhere or theirs.get("unfinished") else ["job", "environment"]
    if (folder / CHUNKS).exists():
        # Its rows are read back and not computed again, so the number of devices cannot matter.
        # Nor can our own version: rows that a fix would change are refused by their fingerprint.
        manifest, theirs = map(_as_for_stored_rows, (manifest, theirs))
    differing = differences(*({part: own[part] for part in parts} for own in (manifest, theirs)))
    return f"it differs in {differing}" if differing else None


def _as_for_stored_rows(manifest: Manifest) -> dict[str, Any]:
    environment = manifest["environment"]
    kind = str(environment.get("devices")).partition(" x ")[2]
    return {**manifest, "environment": {**environment, "devices": kind, "scanlens": None}}


def differences(ours: Manifest, theirs: Manifest) -> str:
    """Names the first few fields, within the parts of two manifests, that differ."""
    ours, theirs = (pd.json_normalize(_comparable(m)).iloc[0].to_dict() for m in (ours, theirs))
    keys = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    return ", ".join(key.partition(".")[2] for key in keys[:6])


def _comparable(manifest: Manifest) -> dict[str, Any]:
    """Drops the settings of a reasoner and its training that are at their defaults."""
    job = dict(manifest["job"])
    for name in ("architecture", "model"):
        # Only a decoder has a family.
        if isinstance(config := job.get(name), dict) and "family" not in config:
            # Its task shows in the data.
            job[name] = without_defaults(config | {"task": "sudoku"}, hrm_jax.Config)
    if job.get("command") == "train":
        # Other commands start sooner without the trainer.
        from hrm_jax.training.config import Data, Objective

        training: dict[str, Any] = {"data": Data, "objective": Objective}
        for name, kind in training.items():
            if isinstance(job.get(name), dict):
                job[name] = without_defaults(job[name], kind)
    # What `--full` asks of the rhyme study was its default size in 0.1.0.
    if job.get("command") == "rhyme" and job.get("protocol") == "default":
        job["protocol"] = "full"
    return {**manifest, "job": job}


def note_environments(manifest: dict[str, Any], earlier: Manifest) -> None:
    """Adds the versions and devices of a run that did some of the work, if they were others."""
    for run in [*earlier.get("other_environments", []), earlier["environment"]]:
        if run not in (manifest["environment"], *manifest.get("other_environments", [])):
            manifest.setdefault("other_environments", []).append(run)


@contextlib.contextmanager
def _held(folder: Path, manifest: dict[str, Any], anywhere: bool) -> Iterator[None]:
    """Locks a folder, and marks its manifest as unfinished until the block has ended."""
    new = [path for path in (folder.absolute(), *folder.absolute().parents) if not path.exists()]
    with contextlib.ExitStack() as once_unlocked, locked(folder):
        # Another run may have come and gone since the folder was chosen.
        _require_free(folder, manifest, anywhere)
        for scratch in folder.glob(".partial-*/"):
            shutil.rmtree(scratch)
        if before := stored(folder):
            note_environments(manifest, before)
        try:
            if before is None or before.get("unfinished"):
                _write(folder, {**manifest, "unfinished": True})
            yield
        except BaseException:
            if before is None and not _holds_work(folder):
                _withdraw(folder)
                # Windows cannot delete a lock that is held.
                once_unlocked.callback(_remove_lock_and_folders, folder, new)
            raise
        _write(folder, manifest)


def _write(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")


def _holds_work(folder: Path) -> bool:
    """Says whether a folder has any finished rows, or any file that a claim does not make."""
    bare = (MANIFEST, LOCK, LEASES, CHUNKS, RECORDS, SHARDS)
    has_rows = any(path.stem != "frame" for path in folder.glob(f"{CHUNKS}/**/*.safetensors"))
    return has_rows or not all(any(map(path.match, bare)) for path in folder.iterdir())


def _withdraw(folder: Path) -> None:
    """Removes a claim that has nothing to show, so that a corrected command can have the folder."""
    require_still_locked(folder)
    for name in (RECORDS, CHUNKS):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / MANIFEST).unlink(missing_ok=True)


def _remove_lock_and_folders(folder: Path, made: list[Path]) -> None:
    with contextlib.suppress(OSError):
        (folder / LOCK).unlink(missing_ok=True)
        for path in made:
            path.rmdir()
