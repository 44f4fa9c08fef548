"""The tasks that a config can name."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

from hrm_jax.arc.task import Arc
from hrm_jax.config import Config
from hrm_jax.grids import Grids
from hrm_jax.maze.task import Maze
from hrm_jax.sudoku.task import Sudoku
from hrm_jax.task import Split, Task
from interventions import InputError, suggest

__all__ = ["BY_NAME", "Task", "of", "of_puzzles", "read", "register"]

BY_NAME: dict[str, type[Task]] = {task.name: task for task in (Sudoku, Maze, Arc)}


def register(task: type[Task]) -> type[Task]:
    """Lets configs name a task of your own. It can decorate the class."""
    BY_NAME[task.name] = task
    return task


def of(config: Config, identifiers: Path | None = None, variants: int = 1) -> Task:
    """Returns the task that a config names. The other arguments are attributes of `Task`."""
    if config.task not in BY_NAME:
        named = f"the task {config.task!r}, which is not registered" if config.task else "no task"
        raise InputError(f"This model's config names {named}. {suggest(config.task, BY_NAME)}")
    return BY_NAME[config.task](config, identifiers, variants)


def of_puzzles(puzzles: Grids) -> type[Task]:
    """Returns the task that some puzzles belong to."""
    for kind in type(puzzles).__mro__:
        for task in BY_NAME.values():
            if task.puzzles is kind:
                return task
    raise InputError(f"No task has {type(puzzles).__name__}. Add one with hrm_jax.tasks.register.")


def read(
    task: Task,
    path: str | os.PathLike[str],
    limit: int | None = None,
    *,
    split: Split = "test",
    keep: Sequence[str] = (),
) -> Grids:
    """Calls `task.read`. If that fails on a file of another task, the error says so."""
    try:
        return task.read(path, limit, split=split, keep=keep)
    except InputError as error:
        for other in (x for x in (Sudoku, Maze, Arc) if not isinstance(task, x)):
            with contextlib.suppress(InputError):
                other(Config(task=other.name)).for_training(Path(path), 0).read(
                    path, 1, split=split
                )
                break
        else:
            raise error from None
    raise InputError(
        f"{path} holds {other.title}, and this model is for {task.title}. Choose a model that was "
        f"trained on {other.title}, or a file of {task.title}."
    )
