"""What the studies share: the model, the puzzles, the unedited run and the probes fitted to it."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool

import analysis
import interventions as iv
from analysis.activations.collecting import Collected
from analysis.fitted.probes import Labels
from experiments.cli import terminal
from experiments.hrm.protocol import MOST_RECORDED, PAPER_PROBE
from experiments.hrm.view import Setup
from experiments.study.cache import Cache
from experiments.study.suite import CannotRunError
from hrm_jax import Reasoner
from hrm_jax.grids import Grids
from hrm_jax.task import Answers

STATES = ["z_H", "z_L"]
# What each study reads from the shared unedited run, by its name among a protocol's sizes.
UNEDITED = {
    "baselines": ["baselines"],
    "trajectories": ["trajectories"],
    "probes": ["probes"],
    "directions": ["probes"],
    "sae": ["probes", "dictionary"],
}
# The twin is judged by its means alone, so it needs fewer puzzles.
_TWINS_SHARE, _FEWEST_FOR_A_TWIN = 8, 16


@dataclasses.dataclass(eq=False)
class Bench(Setup):
    """A model and puzzles, with the runs and fits that several studies use.

    Attributes:
        sizes: The puzzles for each study. One that is left out takes them all.
        studies: Those that will run, so that one unedited run can serve them all.
        baselines: The models to compare with.
        loaded: Probes and autoencoders to use in place of fitting them.
        is_twin: Whether the model is the untrained twin of the one that is studied.
    """

    model: Reasoner
    sizes: Mapping[str, int]
    studies: Sequence[str]
    seed: int = 0
    baselines: Sequence[str] = ()
    loaded: Sequence[analysis.Probes | analysis.Autoencoder] = ()
    cache: Cache = dataclasses.field(default_factory=Cache)
    is_twin: bool = False
    _computed: dict[Any, Any] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def twin(self) -> "Bench":
        """The same bench for an untrained model, on the first of each study's puzzles."""
        sizes = {
            use: max(self.count(use) // _TWINS_SHARE, min(self.count(use), _FEWEST_FOR_A_TWIN))
            for use in self.protocol.puzzles
        }
        return dataclasses.replace(
            self,
            model=self.model.untrained(self.seed),  # type: ignore[arg-type]
            sizes=sizes,
            loaded=(),
            cache=dataclasses.replace(self.cache, prefix="untrained-"),
            is_twin=True,
            _computed={},
        )

    @property
    def cells(self) -> slice:
        """The positions after the prefix."""
        return slice(self.model.config.first_cell, None)

    def count(self, study: str) -> int:
        """Returns how many puzzles a study takes."""
        most = MOST_RECORDED if study in ("probes", "dictionary") else len(self.data)
        return min(self.sizes.get(study, most), most, len(self.data))

    def puzzles(self, study: str) -> Grids:
        """Returns a study's puzzles."""
        return self.data[: self.count(study)]

    def inputs(self, study: str) -> dict[str, xr.Dataset]:
        """Returns a study's puzzles and settings, to store with its results."""
        return {"puzzles": self.to_dataset(self.count(study))}

    def require(self, study: str, *, steps: int = 1, puzzles: int = 1) -> None:
        """Stops a study that has too little to work on."""
        if self.steps < steps:
            raise CannotRunError(f"It needs at least {steps} steps, and has {self.steps}.")
        if (count := self.count(study)) < puzzles:
            raise CannotRunError(f"It needs at least {puzzles} puzzles, and has {count}.")

    def sweep(self, puzzles: Grids, edits: Any = None, **options: Any) -> xr.Dataset:
        """Calls `sweep` with this run's model, steps and seed, and shows its progress."""
        options = {"steps": self.steps, "seed": self.seed, "out": self.cache.shelf, **options}
        with terminal.progress_bar(f"Running {len(puzzles):,} puzzles") as progress:
            return iv.sweep(self.model, puzzles, edits, progress=progress, **options)

    @functools.cached_property
    def _unedited_sizes(self) -> dict[str, int]:
        """The puzzles that each use of the unedited run needs."""
        return {use: self.count(use) for study in self.studies for use in UNEDITED.get(study, ())}

    @functools.cached_property
    def _mean_states(self) -> list[Any]:
        """Records of each state's mean over the cells, as it leaves each step."""
        return [
            iv.record(f"{state}_exit", name=state, position=self.cells, mean="position")
            for state in STATES
        ]

    @functools.cached_property
    def recorded(self) -> Collected:
        """The unedited run, with both states as they leave each step, on the cells."""
        count = min(max(self._unedited_sizes.values()), MOST_RECORDED)
        with terminal.progress_bar(f"Recording {count:,} puzzles") as progress:
            return analysis.collect(
                self.model,
                self.data[:count],
                [f"{state}_exit" for state in STATES],
                where={"position": self.cells},
                record=self._mean_states,
                steps=self.steps,
                by_step=True,
                progress=progress,
            )

    def unedited(self, study: str) -> xr.Dataset:
        """Returns the unedited scores by step, and each state's mean over the cells."""
        count = self.count(study)
        if "probes" in self._unedited_sizes and count <= MOST_RECORDED:
            return self.recorded.result.isel(example=slice(count))
        if "unedited" not in self._computed:
            puzzles = self.data[: max(self._unedited_sizes.values())]
            self._computed["unedited"] = self.sweep(puzzles, record=self._mean_states, by_step=True)
        return self._computed["unedited"].isel(example=slice(count))

    def activations(self, state: str, use: str = "probes") -> analysis.Activations:
        """Returns a state's activations in the puzzles for probes or for the "dictionary"."""
        return self.recorded.activations[f"{state}_exit"][: self.count(use)]

    def labels(self, use: str = "probes") -> dict[str, Labels]:
        """Returns the targets that go with those activations."""
        return {name: values[: self.count(use)] for name, values in self._labels.items()}

    @functools.cached_property
    def _labels(self) -> dict[str, Labels]:
        answers = self.recorded.result.answer_by_step.values
        return self.labels_of(self.data[: len(answers)], answers)

    def labels_of(self, puzzles: Grids, answers: Answers) -> dict[str, Labels]:
        """Returns the task's targets. As in the paper, most describe the model's own answer."""
        return {
            name: np.broadcast_to(target.classes, answers.shape).astype(np.int8)
            for name, target in self.task.targets(puzzles, answers).items()
        }

    def held_out(self, use: str = "probes") -> Bool[np.ndarray, "example"]:
        """Returns which of those puzzles nothing is fitted to."""
        self.require(use, puzzles=2)
        return analysis.held_out(self.count(use), seed=self.seed)

    def split(self, use: str = "probes") -> xr.Dataset:
        """Returns `held_out` as a dataset, for a report."""
        return xr.Dataset({"held_out": ("example", self.held_out(use))})

    def held_out_cells(self) -> Bool[np.ndarray, "example cell"]:
        """Returns the paper's split, which puts cells of one puzzle on both sides."""
        shape = self.puzzles("probes").question.shape
        return analysis.held_out(shape[0] * shape[1], seed=self.seed).reshape(shape)

    def probe_targets(self) -> dict[str, Labels]:
        """Returns the targets, and a copy of each with its labels shuffled."""
        real = self.labels()
        dealt = {f"shuffled {n}": analysis.shuffled(x, seed=self.seed) for n, x in real.items()}
        return real | dealt

    def probes(self, state: str, *, as_paper: bool = False) -> analysis.Probes:
        """Returns linear probes for every step and target: ours, or by the paper's recipe."""
        if (key := ("probes", state, as_paper)) not in self._computed:
            if as_paper:
                name, how = "paper", (self.labels(), ~self.held_out_cells(), PAPER_PROBE)
            else:
                name, how = "linear", (self.probe_targets(), ~self.held_out(), self.protocol.linear)
            self._computed[key] = self.cache.probes(
                f"{name}-{state}", self.activations(state), *how, seed=self.seed
            )
        return self._computed[key]

    def given(self, kind: type, state: str) -> Any:
        """Returns the loaded probes or autoencoder of a state, if there is one."""
        return next(
            (x for x in self.loaded if isinstance(x, kind) and x.origin.site == state), None
        )

    @functools.cached_property
    def directions(self) -> tuple[analysis.Probes, dict[str, int]]:
        """The probes of z_H whose directions are erased, and each target's best step.

        The paper takes the step of highest accuracy, which favours the most lopsided classes. So
        that is for --paper, and otherwise it is the step of highest AUC.
        """
        as_paper = self.protocol.name == "paper"
        probes = self.given(analysis.Probes, "z_H") or self.probes("z_H", as_paper=as_paper)
        labels = self.labels()
        wanted = {name: labels[name] for name in self.binary}
        test = self.held_out_cells() if as_paper else self.held_out()
        scores = probes.score(self.activations("z_H"), wanted, test)
        means = (
            scores["accuracy" if as_paper else "auc"].mean("example").dropna("target", how="all")
        )
        return probes, {str(row.target.item()): int(row.idxmax()) for row in means}
