"""A run's puzzles, protocol and steps, which a study and its report both go by."""

import dataclasses

import xarray as xr

from experiments.hrm.protocol import PROTOCOLS, Protocol
from experiments.study.suite import Datasets
from hrm_jax import maze, sudoku
from hrm_jax.grids import Grids

_PAPERS_LAST_STEP = 15
_TASKS: dict[str, type[Grids]] = {"sudoku": sudoku.Puzzles, "maze": maze.Mazes}


@dataclasses.dataclass(eq=False)
class Setup:
    """What was run, apart from the model."""

    data: Grids
    protocol: Protocol
    steps: int

    @property
    def is_sudoku(self) -> bool:
        """Whether claims about Sudoku's rules apply."""
        return isinstance(self.data, sudoku.Puzzles)

    @property
    def last(self) -> int:
        """The step after which a run is scored."""
        return self.steps - 1

    def scaled(self, step: int) -> int:
        """Returns the step that is as far into this run as `step` is into the paper's 16."""
        return round(step * self.last / _PAPERS_LAST_STEP)

    def to_dataset(self, count: int) -> xr.Dataset:
        """Returns it as it is stored, with the first `count` puzzles."""
        axes, data = ("example", "cell"), self.data[:count]
        task = next(name for name, kind in _TASKS.items() if isinstance(data, kind))
        return xr.Dataset(
            {"question": (axes, data.question), "solution": (axes, data.solution)},
            attrs={"task": task, "protocol": self.protocol.name, "steps": self.steps},
        )


@dataclasses.dataclass(eq=False)
class View(Setup):
    """One study as it was stored, which is all that its report reads. Index it for a dataset."""

    datasets: Datasets

    @classmethod
    def of(cls, datasets: Datasets) -> "View":
        """Reads the setup from the dataset "puzzles"."""
        puzzles, about = datasets["puzzles"], datasets["puzzles"].attrs
        data = _TASKS[about["task"]](puzzles.question.values, puzzles.solution.values)
        return cls(data, PROTOCOLS[about["protocol"]], int(about["steps"]), datasets)

    def __getitem__(self, name: str) -> xr.Dataset:
        return self.datasets[name]
