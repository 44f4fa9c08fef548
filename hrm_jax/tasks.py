"""Chooses between Sudoku and mazes, by a model's tokens or by the puzzles at hand."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from hrm_jax import maze, sudoku
from hrm_jax.config import Config
from hrm_jax.grids import Grids
from interventions import InputError


def read(
    config: Config,
    path: str | os.PathLike[str],
    limit: int | None = None,
    *,
    split: Literal["train", "test"] = "test",
    keep: Sequence[str] = (),
) -> Grids:
    """Reads mazes for a model with their six tokens, and otherwise Sudoku."""
    tasks: list[tuple[str, Callable[..., Grids]]] = [
        ("Sudoku", functools.partial(sudoku.read, check_unique=split == "test")),
        ("mazes", maze.read),
    ]
    if config.vocab == maze.Mazes.vocab and path != "bundled":
        tasks.reverse()
    (task, read_task), (other, read_other) = tasks
    try:
        return read_task(path, limit, split=split, keep=keep)
    except InputError as error:
        try:
            read_other(path, 1, split=split)
        except InputError:
            raise error from None
        raise InputError(
            f"{path} holds {other}, and this model is for {task}. Choose a model that was trained "
            f"on {other}, or a file of {task}."
        ) from None


def generate(
    config: Config,
    count: int,
    givens: tuple[int, int],
    *,
    seed: int,
    progress: Callable[[int, int], None] | None = None,
) -> Grids:
    """Makes puzzles for a model. `givens` is for Sudoku; a maze's side is the model's, or 30."""
    if config.vocab == maze.Mazes.vocab:
        return maze.generate(count, math.isqrt(config.cells or 900), seed=seed, progress=progress)
    return sudoku.generate(count, givens, seed=seed, progress=progress)


def augment(puzzles: Grids, rng: np.random.Generator) -> Grids:
    """Returns each puzzle under a random symmetry of its task."""
    if isinstance(puzzles, maze.Mazes):
        return maze.augment(puzzles, seed=rng)
    assert isinstance(puzzles, sudoku.Puzzles)
    return sudoku.augment(puzzles, seed=rng)
