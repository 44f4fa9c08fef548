"""Does the one-step gradient spread out a model's causal features? It compares training runs.

Each run gives the checkpoint whose accuracy is nearest to a level that all of them reach. The runs
of one objective differ in their seed, which is the unit.
"""

import collections
import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

import convert
import interventions as iv
from convert import sources, weights
from experiments.cli import terminal
from experiments.hrm import causal_features, conjecture_report, planted
from experiments.hrm.flags import ConjectureFlags
from experiments.hrm.protocol import DEFAULT, QUICK, Protocol
from experiments.output import files, folders
from experiments.study import runner
from experiments.study.cache import Cache
from experiments.study.suite import Datasets, Results, Study, Suite
from hrm_jax import Config, sudoku
from hrm_jax.grids import Grids
from hrm_jax.training.config import Objective

# A third each of the puzzles matches the accuracy, fits the features and tests them.
_PUZZLES, _QUICK_PUZZLES, _GIVENS, _SEED = 768, 24, (25, 35), 2


class TrainingRun(NamedTuple):
    """A folder that `scanlens train` wrote."""

    objective: str
    seed: int
    checkpoints: list[Path]


@dataclasses.dataclass
class Bench:
    """The runs, and the puzzles on which they are compared."""

    runs: list[TrainingRun]
    puzzles: Grids
    protocol: Protocol
    seed: int
    cache: Cache = dataclasses.field(default_factory=Cache)

    def inputs(self, study: str) -> Datasets:
        """Returns nothing, since the report needs no puzzles."""
        return {}


def compare(bench: Bench) -> Results:
    """Matches the runs' accuracy, and measures each one's features beside two controls'."""
    matching, fitting, testing = (bench.puzzles[n::3] for n in range(3))

    def accuracy(model: Any, puzzles: Grids) -> xr.Dataset:
        return (
            100
            * iv.sweep(model, puzzles, out=bench.cache.shelf)[["cell_accuracy", "solved"]].mean()
        )

    curves = []
    for run in bench.runs:
        with terminal.spinner(f"Scoring the checkpoints of {run.checkpoints[0].parent}"):
            scores = [
                float(accuracy(convert.load(x), matching).cell_accuracy) for x in run.checkpoints
            ]
        updates = [int(path.name.removeprefix("step_")) for path in run.checkpoints]
        curves.append(xr.DataArray(scores, {"update": updates}))
    level = min(float(curve.max()) for curve in curves)

    def measured(name: str, model: Any) -> xr.Dataset:
        terminal.say(f"Measuring the features of {name}")
        cache = dataclasses.replace(bench.cache, prefix=f"{name.replace(' ', '-')}-")
        found = causal_features.measure(model, fitting, testing, bench.protocol, cache, bench.seed)
        return found.merge(accuracy(model, testing).reset_coords(drop=True))

    rows = []
    for run, curve in zip(bench.runs, curves, strict=True):
        nearest = int(abs(curve.values - level).argmin())
        found = measured(
            f"{run.objective} {run.seed}", model := convert.load(run.checkpoints[nearest])
        )
        rows.append(found.assign(update=curve["update"].values[nearest]))
    labels = {
        x: ("example", [getattr(run, x) for run in bench.runs]) for x in ("objective", "seed")
    }
    labels["example"] = ("example", list(range(len(rows))))
    controls = {
        "untrained": model.untrained(bench.seed),
        "planted": planted.sudoku(bench.seed, rotated=False)[0],
        "planted and rotated": planted.sudoku(bench.seed)[0],
    }
    theirs = xr.concat([measured(name, x) for name, x in controls.items()], "control")
    runs = xr.concat(rows, "example").assign_coords(labels).assign_attrs(level=level)
    training = xr.concat(curves, "example", join="outer").assign_coords(labels)
    return Results.of(
        {"runs": runs},
        controls=theirs.assign_coords(control=list(controls)),
        training=training.rename(update="at_update").to_dataset(name="cell_accuracy"),
    )


class ConjectureSuite(Suite):
    """The one study."""

    title, subfolders = "The conjecture", True
    studies: Mapping[str, Study] = {"conjecture": Study(compare, conjecture_report.report)}  # type: ignore[misc]

    def notes(self) -> list[str]:
        return [conjecture_report.ABOUT, conjecture_report.RULE]


def run(command: ConjectureFlags) -> int:
    """Runs the study."""
    iv.use_cpu_cores()
    runs = _read(command.runs)
    count = command.limit or (_QUICK_PUZZLES if command.quick else _PUZZLES)
    with terminal.spinner("Reading" if command.data else "Generating puzzles"):
        puzzles = (
            sudoku.read(command.data, count)
            if command.data
            else sudoku.generate(count, _GIVENS, seed=_SEED)
        )
    if len(puzzles) < 6:
        raise iv.InputError(f"The study needs at least 6 puzzles, and has {len(puzzles)}.")
    bench = Bench(runs, puzzles, QUICK if command.quick else DEFAULT, command.seed)
    described = [(x / "scanlens.json").read_bytes() for run in runs for x in run.checkpoints]
    job = {"command": "conjecture", "protocol": bench.protocol.name, "seed": command.seed}
    job |= {"runs_sha256": weights.digest(described), "data_sha256": weights.digest(puzzles)}
    named = {"model": ", ".join(x.name for x in command.runs), "data": command.data or "generated"}
    manifest = folders.describe(job, named)
    with folders.claimed(command.out, "conjecture", manifest) as folder:
        outcome = runner.run(ConjectureSuite(), ["conjecture"], bench, folder, manifest)
    files.announce(folder, outcome.report)
    return int(outcome.failed)


def _read(paths: tuple[Path, ...]) -> list[TrainingRun]:
    """Reads the runs' manifests, and refuses runs that differ in more than objective and seed."""
    runs, first = [], None
    for path in map(Path.expanduser, paths):
        job = dict((folders.stored(path) or {"job": {}})["job"])
        if job.get("command") != "train" or not (saved := sources.steps_in(path)):
            raise iv.InputError(f"{path} is not a training run with a checkpoint.")
        config, objective = (
            Config.checked(job["model"], path),
            Objective.checked(job["objective"], path),
        )
        if config.task != "sudoku" or config.is_baseline:
            raise iv.InputError(f"{path} is not an HRM or a TRM for Sudoku.")
        varied = {"gradient", "span", "sparsity"}
        common = job | {
            "objective": objective.model_dump(exclude=varied),
            "seed": 0,
            "data_sha256": 0,
        }
        first = first or common
        if differing := folders.differences({"job": common}, {"job": first}):
            raise iv.InputError(
                f"{path} differs from {paths[0]} in {differing}, so they do not compare."
            )
        name = objective.gradient.replace("_", "-") + f" over {objective.span} steps" * (
            objective.span > 1
        )
        name += f" with sparsity {objective.sparsity:g}" * bool(objective.sparsity)
        runs.append(TrainingRun(name, job["seed"], saved))
    (twice, count), *_ = collections.Counter(run[:2] for run in runs).most_common()
    if count > 1:
        raise iv.InputError(f"Two runs have the objective {twice[0]} and the seed {twice[1]}.")
    if len({run.objective for run in runs}) < 2 or conjecture_report.REFERENCE not in {
        run.objective for run in runs
    }:
        raise iv.InputError(
            "Give runs with the one-step gradient, and runs with another objective."
        )
    return runs
