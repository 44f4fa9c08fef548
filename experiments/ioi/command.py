"""`scanlens study ioi`: from heads to paths to a circuit, and then greater-than."""

from collections.abc import Mapping
from typing import ClassVar

from experiments.cli import loading, terminal
from experiments.ioi import behaviour, edges, greater_than, knockouts, paper, paths, paths_report
from experiments.ioi.bench import PAPER, QUICK, STANDARD, Bench
from experiments.ioi.flags import IoiFlags
from experiments.output import files, folders
from experiments.output.report import Report, Section
from experiments.study import runner
from experiments.study.suite import Datasets, Study, Suite
from experiments.study.verdicts import stated_rule


class IoiSuite(Suite):
    """The parts of the study. Each resumes from the sweeps that it has stored."""

    title = "The circuit for indirect objects"
    studies: ClassVar = {
        "task": Study(behaviour.run, behaviour.report, required=True),
        "paths": Study(paths.run, paths_report.report),
        "heads": Study(knockouts.run, knockouts.report),
        "edges": Study(edges.run, edges.report),
        "greater-than": Study(greater_than.run, greater_than.report),
    }

    def notes(self) -> list[str]:
        about = (
            "This follows Wang et al. (arXiv 2211.00593), Hanna et al. (arXiv 2305.00586) and the "
            "benchmark MIB (arXiv 2504.13151). Figures marked Paper are theirs, for GPT-2 small on "
            "their own prompts. Ours are on model-written ones. Heads and edges are chosen on half "
            "of the templates and names, and tested on the other half."
        )
        return [about, stated_rule("sentence", "The ranges are ours, and not the papers'.")]

    def introduce(
        self, datasets: Datasets, reports: Mapping[str, Report]
    ) -> tuple[list[str], list[Section]]:
        verdicts = reports["task"].verdicts
        if verdicts is not None and verdicts.verdict.iloc[0] == "holds":
            return [], []
        return [
            "The model does not clearly do the task, so its heads and edges explain little."
        ], []


def run(command: IoiFlags) -> int:
    """Returns 1 if any part failed."""
    source = paper.MODEL if command.model == "bundled" else command.model
    with terminal.spinner("Loading"):
        model = loading.decoder("study ioi", source, command.dtype, command.mesh)
    loading.require_plain("study ioi", source, model)
    protocol = QUICK if command.quick else PAPER if command.paper else STANDARD
    bench = Bench(model, protocol.limited(command.limit), command.seed, command.masks)
    job = {"command": "ioi", **loading.fingerprint(model), "protocol": bench.protocol._asdict()}
    job |= {"masks": command.masks, "dtype": command.dtype, "seed": command.seed}
    manifest = folders.describe(job, {"model": source, "data": "model-written sentences"})
    with folders.claimed(command.out, "ioi", manifest) as folder:
        outcome = runner.run(IoiSuite(), list(IoiSuite.studies), bench, folder, manifest)
    files.announce(folder, outcome.report)
    return int(outcome.failed)
