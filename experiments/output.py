"""Output folders: whose they are, and the files that go in them."""

import contextlib
import importlib.metadata
import itertools
import json
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import pandas as pd
import xarray as xr

import interventions as iv
from experiments import terminal
from experiments.report import Report

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# The results of the same job on other versions or devices can differ, so they are other work.
SAME_RESULTS = ("job", "environment")
_USERS_TEXT = {"token", "donor_token", "model", "line", "start", "text", "regenerated"}


def describe(job: Mapping[str, Any], sources: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a manifest: what decides the numbers, where the inputs were, and what ran them."""
    devices = jax.local_devices()
    environment = {name: importlib.metadata.version(name) for name in ("scanlens", "jax", "flax")}
    environment["python"] = platform.python_version()
    environment["devices"] = f"{len(devices)} x {devices[0].device_kind}"
    parts = {"job": job, "sources": sources, "environment": environment}
    return json.loads(json.dumps({"format_version": FORMAT_VERSION, **parts}))


def choose(out: Path | None, name: str, manifest: Mapping[str, Any], same: tuple[str, ...]) -> Path:
    """Returns a folder that is empty or holds this very work. Nothing is written yet.

    Args:
        out: The user's choice, which is refused if it holds other work.
        name: Without one, the first of runs/name, runs/name-2, ... that will do is taken.
        manifest: This work.
        same: The parts of the manifest that must match for the work to be the same.
    """
    if out is None:
        names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
        out = next(p for n in names if not _conflict(p := Path("runs", n), manifest, same))
    elif conflict := _conflict(out, manifest, same):
        raise iv.InputError(f"{out} holds other work ({conflict}). Choose another --out.")
    nearest = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise iv.InputError(f"Cannot write to {out}: {nearest} is not a writable folder.")
    return out


def _conflict(folder: Path, manifest: Mapping[str, Any], same: tuple[str, ...]) -> str | None:
    # A run that was killed may have left its scratch folder and nothing else.
    if not folder.exists() or (
        folder.is_dir() and all(p.match(".partial-*") for p in folder.iterdir())
    ):
        return None
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        theirs = pd.json_normalize({part: stored[part] for part in same}).iloc[0].to_dict()
    except (OSError, ValueError, KeyError, TypeError):
        return "it has no scanlens manifest" if folder.is_dir() else "it is a file"
    ours = pd.json_normalize({part: manifest[part] for part in same}).iloc[0].to_dict()
    differing = [key.partition(".")[2] for key in ours | theirs if ours.get(key) != theirs.get(key)]
    return f"it differs in {', '.join(differing[:4])}" if differing else None


@contextlib.contextmanager
def staged(folder: Path, manifest: Mapping[str, Any]) -> Iterator[Path]:
    """Yields a scratch folder whose files then move into `folder`, each whole, manifest first."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        scratch = Path(name)
        yield scratch
        (scratch / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        for file in sorted(scratch.iterdir(), key=lambda file: file.name != MANIFEST):
            file.replace(folder / file.name)


def publish(
    folder: Path | None,
    manifest: Mapping[str, Any],
    result: xr.Dataset,
    rows: pd.DataFrame,
    summary: pd.DataFrame,
    report: Report,
) -> None:
    """Writes one sweep's results, if there is a folder, and prints what was found."""
    if folder:
        folder = write_results(folder, manifest, {"": result}, rows, summary, {})
        write_report(folder, manifest, report)
    announce(folder, report)


def announce(folder: Path | None, report: Report) -> None:
    """Prints what was found."""
    if len(report.table):
        terminal.show_table(report.table)
    terminal.say("\n".join(report.findings))
    if folder:
        terminal.say(f"Report: {folder / 'report.html'}")


def write_results(
    folder: Path,
    manifest: Mapping[str, Any],
    parts: Mapping[str, xr.Dataset],
    rows: pd.DataFrame,
    summary: pd.DataFrame,
    fitted: Mapping[str, Any],
) -> Path:
    """Writes the numbers, and returns where. The first part is the root of `results.nc`."""
    try:
        choose(folder, "", manifest, SAME_RESULTS)
    except iv.InputError as error:
        # Other work has arrived there during the sweep.
        terminal.say(f"{error} These results go beside it.")
        folder = choose(None, str(folder.absolute()), manifest, SAME_RESULTS)
    with staged(folder, manifest) as scratch:
        for number, (name, part) in enumerate(parts.items()):
            # NetCDF has no type for a mix of numbers and "all".
            text = {
                n: label.astype(str) for n, label in part.coords.items() if label.dtype == object
            }
            stored = part.assign_coords(text).assign_attrs(format_version=FORMAT_VERSION)
            packed = {n: {"zlib": True, "complevel": 1} for n, x in part.items() if x.size > 10_000}
            stored.to_netcdf(
                scratch / "results.nc",
                "a" if number else "w",
                group=name if number else None,
                engine="h5netcdf",
                encoding=packed,
            )
        as_text(rows.astype(dict.fromkeys(rows.select_dtypes(bool), int))).to_csv(
            scratch / "results.csv", index=False
        )
        as_text(summary).to_csv(scratch / "summary.csv", index=False, float_format="%.8g")
        for name, thing in fitted.items():
            thing.save(scratch / f"{name}.safetensors")
    return folder


def write_report(folder: Path, manifest: Mapping[str, Any], report: Report) -> None:
    """Writes the page, and any verdicts."""
    with staged(folder, manifest) as scratch:
        if report.verdicts is not None:
            as_text(report.verdicts).to_csv(
                scratch / "verdicts.csv", index=False, float_format="%.8g"
            )
        (scratch / "report.html").write_text(report.html(manifest), encoding="utf-8")


def as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Marks users' text that starts like a formula, which a spreadsheet would run."""
    names = _USERS_TEXT & set(frame)
    return frame.assign(
        **{n: frame[n].str.replace(r"^(?=\s*[=+@-]|[\t\r])", "'", regex=True) for n in names}
    )
