"""`scanlens study`: runs each study, and keeps whatever finishes."""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from analysis.effects.claims import FAILS, HOLDS, OPEN
from experiments.cli import arguments, loading, terminal
from experiments.hrm import (
    ablation,
    baselines,
    baselines_report,
    directions,
    directions_report,
    freeze,
    inputs,
    patching,
    probes,
    probes_report,
    sae,
    sae_report,
    time_shift,
    trajectories,
)
from experiments.hrm.bench import Bench
from experiments.hrm.protocol import MARGIN
from experiments.hrm.results import Results
from experiments.output import files, folders
from experiments.output.report import Report
from experiments.study.cache import Workshop
from experiments.study.verdicts import UNTESTED, CannotRunError, failure, stated_rule
from hrm_jax import cost


class Study(NamedTuple):
    """A study's two halves. Its results are stored before its report is made."""

    run: Callable[[Bench], Results]
    report: Callable[[Bench, Results], Report]


STUDIES = {
    "baselines": Study(baselines.run, baselines_report.report),
    "ablation": Study(ablation.run, ablation.report),
    "freeze": Study(freeze.run, freeze.report),
    "time-shift": Study(time_shift.run, time_shift.report),
    "trajectories": Study(trajectories.run, trajectories.report),
    "patching": Study(patching.run, patching.report),
    "probes": Study(probes.run, probes_report.report),
    "directions": Study(directions.run, directions_report.report),
    "sae": Study(sae.run, sae_report.report),
}


def run(command: arguments.Study) -> int:
    """Runs one study or all. Returns 1 if any of all failed."""
    bench = inputs.prepare(command, list(STUDIES) if command.name == "all" else [command.name])
    job = loading.job(command.name, bench.model, bench.data, command) | {
        "steps": bench.steps,
        "protocol": bench.protocol.name,
        "puzzles": {name: bench.count(name) for name in bench.studies},
        "others_sha256": inputs.digest_of_others(bench, command),
    }
    manifest = folders.describe(job, {"model": command.model, "data": command.data or "generated"})
    with folders.claimed(command.out, command.name, manifest) as folder:
        bench.workshop = Workshop(folder)
        if command.name == "all":
            return _all(bench, folder, manifest)
        files.announce(folder, _study(bench, command.name, folder, manifest))
    return 0


def _all(bench: Bench, folder: Path, manifest: dict[str, Any]) -> int:
    reports, failed = dict[str, Report](), []
    for name in STUDIES:
        terminal.say(f"Study {len(reports) + 1} of {len(STUDIES)}: {name}")
        try:
            with folders.claimed(folder / name, name, manifest, anywhere=True) as own:
                reports[name] = _study(bench, name, own, manifest)
        except OSError:
            raise
        # Unless it is the disk that failed, the other studies are worth having.
        except Exception as error:
            failed.append(name)
            reports[name] = _empty(bench, name, failure(error))
        files.write_report(folder, manifest, whole := _overview(bench, reports))
    files.announce(folder, whole)
    return 1 if failed else 0


def _study(bench: Bench, name: str, folder: Path, manifest: Mapping[str, Any]) -> Report:
    study = STUDIES[name]
    try:
        results = study.run(bench)
    except CannotRunError as reason:
        report = _empty(bench, name, failure(reason))
    else:
        files.write_results(folder, results.parts, results.rows, results.summary, results.fitted)
        report = dataclasses.replace(study.report(bench, results), notes=_notes(bench))
    files.write_report(folder, manifest, report)
    return report


def _empty(bench: Bench, name: str, why: str) -> Report:
    return Report(name.capitalize(), [why], pd.DataFrame(), [], notes=_notes(bench)[:1])


def _notes(bench: Bench) -> list[str]:
    config = bench.model.config
    task = "" if bench.is_sudoku else ", not on mazes, so they are no prediction for this task"
    steps = f" The paper runs 16 steps, and this run {bench.steps}." * (bench.steps != 16)
    quick = " This is a --quick run, too small for most verdicts." * (
        bench.protocol.name == "quick"
    )
    return [
        "The paper is 'Dissecting Hierarchical Reasoning Models: A Mechanistic Study' (Rodrigues "
        "and Kang). Figures marked Paper are from it or from its authors' published results, for "
        f"the released HRM of 27 million parameters on Sudoku-Extreme{task}. All others were "
        f"measured in this run, on one {config.arch.upper()} of {cost.parameters(bench.model):,} "
        f"parameters. A verdict speaks of this model and these puzzles alone.{steps}{quick}",
        stated_rule(
            "puzzle",
            "Changes are in points of cells right unless a claim says otherwise, and one of under "
            f"{MARGIN:g} point counts as none.",
        ),
    ]


def _tally(verdicts: list[str]) -> str:
    counts = [
        f"{each} ({verdicts.count(each)})" for each in (HOLDS, FAILS, OPEN) if each in verdicts
    ]
    return ", ".join(counts) or "none tested"


def _overview(bench: Bench, reports: Mapping[str, Report]) -> Report:
    rows, published = [], []
    for name, report in reports.items():
        tested = [] if report.verdicts is None else list(report.table.itertuples())
        theirs = [row.Verdict for row in tested if row.Paper != UNTESTED]
        published += theirs
        rows.append(
            {
                "Study": name,
                "Puzzles": f"{bench.count(name):,}",
                "The paper's claims": _tally(theirs),
                "Added controls": _tally([row.Verdict for row in tested if row.Paper == UNTESTED]),
            }
        )
    findings = [f"Verdicts on the paper's claims, for this model: {_tally(published)}."]
    for name, report in reports.items():
        if report.verdicts is None:
            findings.append(f"{name}: {report.findings[0]}")
            continue
        unlike = report.table[(report.table.Paper != UNTESTED) & (report.table.Verdict == FAILS)]
        findings += [f"Does not hold here ({name}): {claim}" for claim in unlike.Claim]
    if waiting := [name for name in STUDIES if name not in reports]:
        findings.append(f"The run had not yet reached {', '.join(waiting)}.")
    judged = {name: r.verdicts for name, r in reports.items() if r.verdicts is not None}
    verdicts = pd.concat(judged, names=["study"]).reset_index(level=0) if judged else None
    title = "Dissecting a hierarchical reasoning model"
    return Report(title, findings, pd.DataFrame(rows), [], verdicts, _notes(bench), reports)
