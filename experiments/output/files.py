"""The files that go in an output folder."""

import contextlib
import io
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import xarray as xr

from experiments.cli import terminal
from experiments.output.folders import FORMAT_VERSION
from experiments.output.report import TWIN, Report
from interventions.extend import require_still_locked, storable, write_whole

# Text that a spreadsheet would run, in full-width signs too. A negative number is only a number.
_FORMULA = re.compile(r"(?!-\d+(\.\d+)?(e[-+]?\d+)?\Z)(\s*[=+@\uff1d\uff0b\uff20\uff0d-]|[\t\r])")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?")
# The attribute that lists the coordinates which mix numbers and text. NetCDF has no such type.
_MIXED = "mixed_coordinates"
FIGURES = "figures"
# A table, whole or in parts.
Rows: TypeAlias = pd.DataFrame | Iterable[pd.DataFrame]


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder whose files then move into `folder`, each whole."""
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        yield (scratch := Path(name))
        require_still_locked(folder)
        for file in scratch.iterdir():
            with file.open("rb+") as written:
                os.fsync(written.fileno())
            file.replace(folder / file.name)


def publish(
    folder: Path | None,
    manifest: Mapping[str, Any],
    result: xr.Dataset,
    rows: Rows,
    summary: pd.DataFrame,
    report: Report,
) -> None:
    """Writes one sweep's results, if there is a folder, and prints what was found."""
    if folder:
        write_results(folder, {"": result}, rows, summary, {})
        write_report(folder, manifest, report)
    announce(folder, report)


def announce(folder: Path | None, report: Report) -> None:
    """Prints what was found."""
    if len(report.table):
        terminal.show_table(report.table.drop(columns=TWIN, errors="ignore"))
    terminal.say("\n".join(report.findings))
    if folder:
        terminal.say(f"Report: {folder / 'report.html'}")


def write_results(
    folder: Path,
    parts: Mapping[str, xr.Dataset],
    rows: Rows,
    summary: pd.DataFrame,
    fitted: Mapping[str, Any],
) -> None:
    """Writes the numbers. The first part is the root of `results.nc`."""
    # Built in memory, since HDF5 can crash the process when a disk fills up.
    content: Any = io.BytesIO()
    root = next(iter(parts.values()))
    for number, (name, part) in enumerate(parts.items()):
        packed = {n: {"zlib": True, "complevel": 1} for n, x in part.items() if x.size > 10_000}
        _for_netcdf(part, name, root).to_netcdf(
            content,
            "a" if number else "w",
            group=name if number else None,
            engine="h5netcdf",
            encoding=packed,
        )
    with staged(folder) as scratch:
        (scratch / "results.nc").write_bytes(content.getbuffer())
        for number, piece in enumerate([rows] if isinstance(rows, pd.DataFrame) else rows):
            as_text(piece.astype(dict.fromkeys(piece.select_dtypes(bool), int))).to_csv(
                scratch / "results.csv", index=False, mode="a", header=not number
            )
        write_summary(scratch / "summary.csv", summary)
        for name, thing in fitted.items():
            thing.save(scratch / f"{name}.safetensors")


def _for_netcdf(part: xr.Dataset, name: str, root: xr.Dataset) -> xr.Dataset:
    """Returns a dataset as it is written, with what `read_results` needs to undo that."""
    # A group sees the root's dimensions, and a scalar with the name of one could not be read back.
    hidden = [str(axis) for axis in root.dims if axis in part.coords and not part[axis].ndim]
    part = part.drop_vars(hidden).assign_attrs({axis: part[axis].item() for axis in hidden})
    mixed = [
        str(coord)
        for coord, labels in part.coords.items()
        if labels.dtype == object and not all(isinstance(x, str) for x in labels.values.flat)
    ]
    about = {"format_version": FORMAT_VERSION, "part": name, _MIXED: json.dumps(mixed)}
    return storable(part).assign_attrs(about)


def read_results(folder: Path) -> dict[str, xr.Dataset]:
    """Returns the datasets that `write_results` stored. A root that has no name gets ""."""
    parts = {}
    for path, group in xr.open_groups(folder / "results.nc", engine="h5netcdf").items():
        with group:
            part = group.load().drop_encoding()
        name = part.attrs.pop("part", path.strip("/"))
        parts[name] = with_numbers(part, json.loads(part.attrs.pop(_MIXED, "[]")))
    return parts


def with_numbers(part: xr.Dataset, coords: Iterable[str]) -> xr.Dataset:
    """Turns the numbers in some coordinates of text back into numbers, as in `3` beside "all"."""

    def restored(label: Any) -> Any:
        is_number = isinstance(label, str) and _NUMBER.fullmatch(label)
        return json.loads(label) if is_number else label

    restore = np.vectorize(restored, [object])
    return part.assign_coords({name: (part[name].dims, restore(part[name])) for name in coords})


def write_summary(path: Path, figures: pd.DataFrame) -> None:
    """Writes a table of means and intervals, to eight digits."""
    as_text(figures).to_csv(path, index=False, float_format="%.8g")


def write_report(folder: Path, manifest: Mapping[str, Any], report: Report) -> None:
    """Writes the page, and any verdicts."""
    with staged(folder) as scratch:
        if report.verdicts is not None:
            write_summary(scratch / "verdicts.csv", report.verdicts)
        (scratch / "report.html").write_text(report.html(manifest), encoding="utf-8")


def write_figures(folder: Path, report: Report) -> None:
    """Saves each of a report's plots in `figures/`, as a PDF that is named after its heading."""
    plots = {x.heading: x.figure for x in report.sections if hasattr(x.figure, "pdf")}
    for heading, plot in plots.items():
        (folder / FIGURES).mkdir(exist_ok=True)
        name = "-".join(re.findall(r"[a-z0-9_]+", heading.partition(" (")[0].lower()))
        write_whole(folder / FIGURES / f"{name}.pdf", plot.pdf())  # type: ignore[union-attr]


def with_file_rows(rows: pd.DataFrame, result: xr.Dataset) -> pd.DataFrame:
    """Puts each example's place in its file beside its number, if any pairs could be skipped."""
    if "skipped" in result.attrs:
        rows = rows.drop(columns="row", errors="ignore")
        rows.insert(1, "row", result.row.values[rows.example.to_numpy(int)])
    return rows


def as_text(frame: pd.DataFrame) -> pd.DataFrame:
    """Marks each cell and heading that starts like a formula, which a spreadsheet would run."""
    frame = frame.rename(columns=_marked)
    for place, (_, column) in enumerate(frame.items()):
        if column.dtype.kind == "O" and any(_marked(x) is not x for x in column.unique()):
            # Built as objects, or integers beside a gap would become floats.
            frame.isetitem(place, pd.Series(map(_marked, column), column.index, dtype=object))
    return frame


def _marked(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value
