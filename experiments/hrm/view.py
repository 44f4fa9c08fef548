"""A run's puzzles, protocol and steps, which a study and its report both go by."""

import dataclasses
import functools
from typing import Any

import numpy as np
import xarray as xr

from experiments.hrm.protocol import PROTOCOLS, Protocol
from experiments.study.suite import Datasets
from hrm_jax import sudoku, tasks
from hrm_jax.grids import Grids

_PAPERS_LAST_STEP = 15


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
    def task(self) -> type[tasks.Task]:
        """That of the puzzles."""
        return tasks.of_puzzles(self.data)

    @functools.cached_property
    def binary(self) -> list[str]:
        """The targets of probes that have two classes, and so a direction."""
        one = self.data[0]
        targets = self.task.targets(one, one.solution[:, None].astype(np.int8))
        return [name for name, target in targets.items() if target.is_binary]

    @property
    def last(self) -> int:
        """The step after which a run is scored."""
        return self.steps - 1

    def scaled(self, step: int) -> int:
        """Returns the step that is as far into this run as `step` is into the paper's 16."""
        return round(step * self.last / _PAPERS_LAST_STEP)

    def to_dataset(self, count: int) -> xr.Dataset:
        """Returns it as it is stored, with the first `count` puzzles."""
        arrays = self.data[:count].arrays()
        return xr.Dataset(
            {name: (("example", "cell")[: x.ndim], x) for name, x in arrays.items()},
            attrs={"task": self.task.name, "protocol": self.protocol.name, "steps": self.steps},
        )


@dataclasses.dataclass(eq=False)
class View(Setup):
    """One study as it was stored, which is all that its report reads. Index it for a dataset."""

    datasets: Datasets

    @classmethod
    def of(cls, datasets: Datasets) -> "View":
        """Reads the setup from the dataset "puzzles"."""
        puzzles, about = datasets["puzzles"], datasets["puzzles"].attrs
        arrays: dict[str, Any] = {str(name): x.values for name, x in puzzles.items()}
        data = tasks.BY_NAME[about["task"]].puzzles(**arrays)
        return cls(data, PROTOCOLS[about["protocol"]], int(about["steps"]), datasets)

    def __getitem__(self, name: str) -> xr.Dataset:
        return self.datasets[name]
