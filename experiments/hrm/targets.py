"""What probes and features are asked about each cell, after each step."""

import jax
import numpy as np
from jaxtyping import Integer

from analysis.fitted.probes import Labels
from hrm_jax import maze
from hrm_jax.grids import Grids
from hrm_jax.sudoku.scoring import in_violation

VIOLATIONS = ("row violation", "column violation", "box violation")
# The target that the paper lacks: the solution, where the puzzle does not give it.
TRUTH = ("true digit on blanks", "true path on open cells")


def labels(puzzles: Grids, answers: Integer[np.ndarray, "example step cell"]) -> dict[str, Labels]:
    """Returns each target. As in the paper, most describe the model's own answer at that step."""
    question, solution = puzzles.question[:, None], puzzles.solution[:, None].astype(np.int8)
    found: dict[str, Labels]
    if isinstance(puzzles, maze.Mazes):
        found = {
            "token": answers,
            "is wall": question == maze.WALL,
            "marked as path": answers == maze.PATH,
            "correct": answers == solution,
            TRUTH[1]: np.where(question == maze.OPEN, solution == maze.PATH, -1),
        }
    else:
        broken = np.asarray(_in_violation(answers))
        found = {
            "digit": answers,
            "is given": question > 0,
            **dict(zip(VIOLATIONS, np.moveaxis(broken, 2, 0), strict=True)),
            "correct": answers == solution,
            TRUTH[0]: np.where(question == 0, solution, -1),
        }
    return {name: np.broadcast_to(x, answers.shape).astype(np.int8) for name, x in found.items()}


@jax.jit
def _in_violation(answers: Integer[jax.Array, "example step 81"]) -> jax.Array:
    return jax.lax.map(jax.vmap(in_violation), answers)


def binary(names: list[str]) -> list[str]:
    """Returns the targets that have two classes, and so a direction."""
    return [name for name in names if name not in ("digit", "token", TRUTH[0])]
