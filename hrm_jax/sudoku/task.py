"""Sudoku as a task."""

import os
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Integer

from hrm_jax import sudoku
from hrm_jax.grids import Grids
from hrm_jax.sudoku.scoring import in_violation
from hrm_jax.task import Answer, Answers, Progress, Split, Target, Task

VIOLATIONS = ("row violation", "column violation", "box violation")


class Sudoku(Task):
    """Fill in the blanks."""

    name, title, puzzles, style = "sudoku", "Sudoku", sudoku.Puzzles, "digits"
    key = "Givens are bold on grey. Wrong digits are underlined, white on red."

    def read(
        self,
        path: str | os.PathLike[str],
        limit: int | None = None,
        *,
        split: Split = "test",
        keep: Sequence[str] = (),
    ) -> Grids:
        return sudoku.read(path, limit, split=split, check_unique=split == "test", keep=keep)

    def generate(
        self, count: int, givens: tuple[int, int], *, seed: int, progress: Progress = None
    ) -> Grids:
        return sudoku.generate(count, givens, seed=seed, progress=progress)

    def augment(self, puzzles: Grids, rng: np.random.Generator) -> Grids:
        return sudoku.augment(puzzles, seed=rng)

    @staticmethod
    def draw(puzzle: Grids, answer: Answer | None) -> tuple[np.ndarray, np.ndarray]:
        question = puzzle.question[0]
        if answer is None:
            answer, kinds = question, np.where(question, "given", "blank")
        else:
            is_wrong = answer != puzzle.solution[0]
            kinds = np.select([is_wrong, question > 0], ["wrong", "given"], "right")
        return np.where(answer, answer.astype(str), ""), kinds

    @staticmethod
    def targets(puzzles: Grids, answers: Answers) -> dict[str, Target]:
        question, solution = puzzles.question[:, None], puzzles.solution[:, None].astype(np.int8)
        broken = np.moveaxis(np.asarray(_in_violation(answers)), 2, 0)
        return {
            "digit": Target(answers, is_binary=False),
            "is given": Target(question > 0),
            **{name: Target(cells) for name, cells in zip(VIOLATIONS, broken, strict=True)},
            "correct": Target(answers == solution),
            "true digit on blanks": Target(np.where(question == 0, solution, -1), is_binary=False),
        }


@jax.jit
def _in_violation(answers: Integer[jax.Array, "example step 81"]) -> jax.Array:
    return jax.lax.map(jax.vmap(in_violation), answers)
