"""What a task gives to training, the commands and the studies. A model's config names its task."""

import abc
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
from jaxtyping import Integer

from hrm_jax.config import Config
from hrm_jax.grids import Grids
from interventions import InputError

Split = Literal["train", "test"]
Progress = Callable[[int, int], None] | None
Answer = Integer[np.ndarray, "cell"]
Answers = Integer[np.ndarray, "example step cell"]


class Target(NamedTuple):
    """What a probe is asked about each cell after each step. A class of -1 leaves a cell out."""

    classes: Integer[np.ndarray, "example #step cell"]
    is_binary: bool = True


@dataclasses.dataclass(frozen=True)
class Task(abc.ABC):
    """One kind of puzzle, as one model reads it.

    Attributes:
        config: The model's.
        identifiers: A file that names the rows of the model's puzzle table, if a task uses them.
        variants: How many of a puzzle's variants `read` gives, if they have rows of their own.
        name: What a config calls it.
        title: What a sentence calls its puzzles.
        puzzles: Their class, which has the metrics.
        style: How boards are drawn: as digits in boxes, as a maze, or as colours.
        key: Says how to read those boards.
    """

    config: Config
    identifiers: Path | None = None
    variants: int = 1

    name: ClassVar[str]
    title: ClassVar[str]
    puzzles: ClassVar[type[Grids]]
    style: ClassVar[Literal["digits", "maze", "colours"]]
    key: ClassVar[str]

    @abc.abstractmethod
    def read(
        self,
        path: str | os.PathLike[str],
        limit: int | None = None,
        *,
        split: Split = "test",
        keep: Sequence[str] = (),
    ) -> Grids:
        """Reads a file or a folder."""

    def generate(
        self, count: int, givens: tuple[int, int], *, seed: int, progress: Progress = None
    ) -> Grids:
        """Makes puzzles. `givens` is for Sudoku."""
        raise InputError(f"{self.title} cannot be generated for a model. Name some with --data.")

    def augment(self, puzzles: Grids, rng: np.random.Generator) -> Grids:
        """Returns each puzzle under a random symmetry of the task."""
        return puzzles

    def for_training(self, path: Path, variants: int) -> Self:
        """Returns the task with a config whose puzzle table fits the data at a path."""
        return self

    def files(self) -> dict[str, bytes]:
        """Returns the files that a training run keeps beside its checkpoints, by name."""
        return {}

    @staticmethod
    @abc.abstractmethod
    def draw(puzzle: Grids, answer: Answer | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns each cell's mark and kind, in an answer to one puzzle or else in its question."""

    @staticmethod
    @abc.abstractmethod
    def targets(puzzles: Grids, answers: Answers) -> dict[str, Target]:
        """Returns what probes are asked.

        The first is the model's own answer, the second a yes-or-no fact of the input, and the last
        the solution where the puzzle does not give it. One must be "correct".
        """
