"""Runs a suite's studies in turn, and keeps whatever finishes.

A study has two halves. `run` uses the model, and returns datasets. Those are stored before `report`
is called, and are all that it is given. So a fault in a report loses no numbers, and a report can
be made again without the model.
"""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from experiments.cli import terminal
from experiments.output import files, folders
from experiments.output.folders import Manifest
from experiments.output.report import Report
from experiments.study import tables
from experiments.study.cache import Cache
from experiments.study.suite import Bench, CannotRunError, Datasets, Results, Suite
from interventions import InputError


class Outcome(NamedTuple):
    """What a run leaves: the folder's own report and datasets, and whether any study failed."""

    report: Report
    datasets: Datasets
    failed: bool


@dataclasses.dataclass
class _Output:
    """A claimed folder, and the results that it holds so far."""

    folder: Path
    suite: Suite
    results: Results = dataclasses.field(default_factory=lambda: Results({}))

    def add(self, more: Results) -> None:
        """Writes all the results again, with these among them."""
        self.results = self.results.joined(more)
        tabulated = self.suite.tabulated(self.results)
        name_parts = len(tabulated) > 1 or not self.suite.subfolders
        rows, summary = tables.of(tabulated, name_parts=name_parts)
        files.write_results(self.folder, self.results.datasets, rows, summary, self.results.fitted)


def run(
    suite: Suite,
    names: Sequence[str],
    bench: Bench | None,
    folder: Path,
    manifest: Manifest,
    stored: Datasets | None = None,
) -> Outcome:
    """Runs some studies, and writes the results and an overview after each.

    A study that fails gets a report which says why, and the others go on.

    Args:
        suite: The studies, and how they are written up.
        names: Those to run, in order.
        bench: What they run on. None will do if they are all stored.
        folder: It has been claimed for this work.
        manifest: The folder's.
        stored: Datasets from earlier. A study whose `dataset` is among them is only reported.
    """
    if bench:
        bench.cache = Cache(folder)
    main = _Output(folder, suite)
    if stored:
        main.add(Results(stored))
    # Then the folder is that one study's own, and there is no overview.
    alone = suite.subfolders and len(names) == 1
    reports, failed = dict[str, Report](), False
    for number, name in enumerate(names, 1):
        if not alone:
            terminal.say(f"{suite.noun.capitalize()} {number} of {len(names)}: {name}")
        try:
            with _output_of(name, main, manifest, alone) as output:
                reports[name] = _run_one(name, bench, output)
                if suite.subfolders:
                    files.write_figures(output.folder, reports[name])
                if output is not main:
                    files.write_report(output.folder, manifest, reports[name])
        except Exception as error:
            # After a disk has failed, nothing more could be kept.
            if alone or suite.studies[name].required or isinstance(error, OSError):
                raise
            if not isinstance(error, InputError):
                traceback.print_exception(error)
            failed = True
            reports[name] = _blank(suite, name, f"It failed: {type(error).__name__}: {error}")
        datasets = main.results.datasets
        report = reports[name] if alone else _overview(suite, datasets, reports, names[number:])
        files.write_report(folder, manifest, report)
    return Outcome(report, datasets, failed)


@contextlib.contextmanager
def _output_of(name: str, main: _Output, manifest: Manifest, alone: bool) -> Iterator[_Output]:
    """Yields where a study writes: the main folder, or a subfolder that is claimed meanwhile."""
    if alone or not main.suite.subfolders:
        yield main
        return
    with folders.claimed(main.folder / name, name, dict(manifest), anywhere=True) as folder:
        yield _Output(folder, main.suite)


def _run_one(name: str, bench: Bench | None, output: _Output) -> Report:
    suite, study = output.suite, output.suite.studies[name]
    if bench and study.dataset not in output.results.datasets:
        try:
            results = study.run(bench)
        except CannotRunError as reason:
            return _blank(suite, name, f"It could not run. {reason}")
        output.add(results.joined(Results(bench.inputs(name))))
    report = study.report(suite.view(output.results.datasets))
    return dataclasses.replace(report, notes=suite.notes())


def _blank(suite: Suite, name: str, why: str) -> Report:
    """Returns the report of a study that has no results."""
    return Report(name.capitalize(), [why], pd.DataFrame(), [], notes=suite.notes()[:1])


def report_again(suite: Suite, datasets: Datasets) -> Report:
    """Returns the overview of the studies that are stored in some datasets. It writes nothing."""
    view = suite.view(datasets)
    reports = {name: suite.studies[name].report(view) for name in suite.stored_in(datasets)}
    return _overview(suite, datasets, reports)


def _overview(
    suite: Suite, datasets: Datasets, reports: Mapping[str, Report], waiting: Sequence[str] = ()
) -> Report:
    """Returns the page that gathers some studies' reports, and all their verdicts in one table."""
    findings, sections = suite.introduce(datasets, reports)
    if waiting:
        findings = [*findings, f"The run had not yet reached {', '.join(waiting)}."]
    rows = [{"Study": name, **suite.describe(name, report)} for name, report in reports.items()]
    judged = {name: own.verdicts for name, own in reports.items() if own.verdicts is not None}
    verdicts = pd.concat(judged, names=[suite.noun]).reset_index(level=0) if judged else None
    table, notes = pd.DataFrame(rows), suite.notes()
    return Report(suite.title, findings, table, sections, verdicts, notes, dict(reports))
