"""The HRM studies: their list, what their overview says, and the command that runs them."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from analysis.effects.claims import FAILS, HOLDS, OPEN, UNINFORMATIVE
from experiments.cli import loading
from experiments.hrm import (
    ablation,
    baselines,
    baselines_report,
    directions,
    directions_report,
    dynamics,
    dynamics_report,
    freeze,
    inputs,
    mechanism,
    mechanism_report,
    patching,
    probes,
    probes_report,
    sae,
    sae_report,
    time_shift,
    trajectories,
)
from experiments.hrm.bench import Bench
from experiments.hrm.flags import HRM_STUDIES, HrmFlags
from experiments.hrm.protocol import MARGIN
from experiments.hrm.view import View
from experiments.output import files, folders
from experiments.output.report import Report, Section
from experiments.study import runner, twin
from experiments.study.suite import Datasets, Study, Suite
from experiments.study.verdicts import UNTESTED, stated_rule
from hrm_jax import cost
from interventions import InputError

_PARTS = {
    "baselines": (baselines.run, baselines_report.report),
    "ablation": (ablation.run, ablation.report),
    "freeze": (freeze.run, freeze.report),
    "time-shift": (time_shift.run, time_shift.report),
    "trajectories": (trajectories.run, trajectories.report),
    "patching": (patching.run, patching.report),
    "probes": (probes.run, probes_report.report),
    "directions": (directions.run, directions_report.report),
    "sae": (sae.run, sae_report.report),
    "mechanism": (mechanism.run, mechanism_report.report),
    "dynamics": (dynamics.run, dynamics_report.report),
}


def _study(name: str, run: Any, report: Callable[[View], Report]) -> Study:
    return twin.with_twin(name, run, lambda datasets: report(View.of(datasets)))


STUDIES = {name: _study(name, *parts) for name, parts in _PARTS.items()}


def run(command: HrmFlags) -> int:
    """Runs one study, or all of the paper's. Returns 1 if any of all failed."""
    if not loading.is_reasoner(command.model):
        from experiments.looped import command as looped

        return looped.run(command)
    if command.repeat:
        raise InputError(f"--repeat is for decoders, and {command.model} is not one.")
    names = list(HRM_STUDIES) if command.name == "all" else [command.name]
    bench = inputs.prepare(command, names)
    sizes = {name: bench.count(name) for name in bench.studies}
    job = loading.job(command.name, bench.model, bench.data, command) | {
        "steps": bench.steps,
        "protocol": bench.protocol.name,
        "puzzles": sizes,
        "others_sha256": inputs.digest_of_others(bench, command),
    }
    manifest = folders.describe(job, {"model": command.model, "data": command.data or "generated"})
    suite = HrmSuite(_about(bench), sizes)
    with folders.claimed(command.out, command.name, manifest) as folder:
        outcome = runner.run(suite, bench.studies, bench, folder, manifest)
    files.announce(folder, outcome.report)
    return int(outcome.failed)


def _about(bench: Bench) -> str:
    """Says whose figures a report shows, and how this run differs from the paper's."""
    config = bench.model.config
    task = "" if bench.is_sudoku else f", not on {bench.task.title}, so they predict nothing here"
    text = (
        "The paper is 'Dissecting Hierarchical Reasoning Models: A Mechanistic Study' (Rodrigues "
        "and Kang). Figures marked Paper are from it or from its authors' published results, for "
        f"the released HRM of 27 million parameters on Sudoku-Extreme{task}. All others were "
        f"measured in this run, on one {config.arch.upper()} of {cost.parameters(bench.model):,} "
        "parameters. A verdict speaks of this model and these puzzles alone."
    )
    if bench.steps != 16:
        text += f" The paper runs 16 steps, and this run {bench.steps}."
    if bench.protocol.name == "quick":
        text += " This is a --quick run, too small for most verdicts."
    return text


@dataclasses.dataclass(frozen=True)
class HrmSuite(Suite):
    """The studies, with a paragraph `about` the run and the number of puzzles in each."""

    about: str
    sizes: Mapping[str, int]

    title = "Dissecting a hierarchical reasoning model"
    studies = STUDIES
    noun = "study"
    subfolders = True

    def notes(self) -> list[str]:
        margin = (
            "Changes are in points of cells right unless a claim says otherwise, and one of under "
            f"{MARGIN:g} point counts as none."
        )
        return [self.about, stated_rule("puzzle", margin), twin.RULE]

    def introduce(
        self, datasets: Datasets, reports: Mapping[str, Report]
    ) -> tuple[list[str], list[Section]]:
        findings, verdicts = [], []
        for name, report in reports.items():
            if report.verdicts is None:
                findings.append(f"{name}: {report.findings[0]}")
            for claim, verdict in _verdicts(report, published=True).items():
                verdicts.append(verdict)
                if verdict == FAILS:
                    findings.append(f"Does not hold here ({name}): {claim}")
        tally = f"Verdicts on the paper's claims, for this model: {_tally(verdicts)}."
        return [tally, *findings], []

    def describe(self, name: str, report: Report) -> dict[str, str]:
        return {
            "Puzzles": f"{self.sizes[name]:,}",
            "The paper's claims": _tally(_verdicts(report, published=True).values()),
            "Added controls": _tally(_verdicts(report, published=False).values()),
        }


def _verdicts(report: Report, *, published: bool) -> dict[str, str]:
    """Returns the verdict on each of the paper's claims, or on each that was added."""
    rows = [] if report.verdicts is None else report.table.itertuples()
    return {
        row.Claim: row.Verdict.partition(" (")[0]
        for row in rows
        if (row.Paper != UNTESTED) == published
    }


def _tally(verdicts: Iterable[str]) -> str:
    counts = collections.Counter(verdicts)
    worded = [
        f"{name} ({counts[name]})" for name in (HOLDS, UNINFORMATIVE, FAILS, OPEN) if counts[name]
    ]
    return ", ".join(worded) or "none tested"
