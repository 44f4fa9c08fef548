"""Mazes as a task."""

import math
import os
from collections.abc import Sequence

import numpy as np

from hrm_jax import maze
from hrm_jax.config import MARKS
from hrm_jax.grids import Grids
from hrm_jax.task import Answer, Answers, Progress, Split, Target, Task

_KINDS = np.array(["wrong", "wall", "blank", "end", "end", "path"])


class Maze(Task):
    """Mark a shortest path from the start to the goal."""

    name, title, puzzles, style = "maze", "mazes", maze.Mazes, "maze"
    key = (
        "Walls are dark, S and G green, and the path blue. A cell that differs from the given "
        "solution is red with a cross, or has a red dot if the answer leaves it off the path."
    )

    def read(
        self,
        path: str | os.PathLike[str],
        limit: int | None = None,
        *,
        split: Split = "test",
        keep: Sequence[str] = (),
    ) -> Grids:
        return maze.read(path, limit, split=split, keep=keep)

    def generate(
        self, count: int, givens: tuple[int, int], *, seed: int, progress: Progress = None
    ) -> Grids:
        side = math.isqrt(self.config.cells or 900)
        return maze.generate(count, side, seed=seed, progress=progress)

    def augment(self, puzzles: Grids, rng: np.random.Generator) -> Grids:
        return maze.augment(puzzles, seed=rng)

    @staticmethod
    def draw(puzzle: Grids, answer: Answer | None) -> tuple[np.ndarray, np.ndarray]:
        cells, solution = puzzle.question[0] if answer is None else answer, puzzle.solution[0]
        kinds = _KINDS[cells]
        if answer is not None:
            missed = (cells == maze.OPEN) & (solution == maze.PATH)
            kinds = np.select([missed, cells != solution], ["missed", "wrong"], kinds)
        return np.array(list(MARKS["maze"]))[cells], kinds

    @staticmethod
    def targets(puzzles: Grids, answers: Answers) -> dict[str, Target]:
        question, solution = puzzles.question[:, None], puzzles.solution[:, None]
        truth = np.where(question == maze.OPEN, solution == maze.PATH, -1)
        return {
            "token": Target(answers, is_binary=False),
            "is wall": Target(question == maze.WALL),
            "marked as path": Target(answers == maze.PATH),
            "correct": Target(answers == solution),
            "true path on open cells": Target(truth),
        }
