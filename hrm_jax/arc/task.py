"""ARC as a task."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from hrm_jax import arc
from hrm_jax.arc import canvas, files, identifiers
from hrm_jax.arc.pairs import identifiers_for
from hrm_jax.config import MARKS
from hrm_jax.grids import Grids
from hrm_jax.task import Answer, Answers, Split, Target, Task
from interventions import InputError

# The share of training pairs that stay where tests lie. Upstream leaves one of three or four there.
_AT_ORIGIN = 0.3


@dataclasses.dataclass(frozen=True)
class Arc(Task):
    """Make a task's output from its input. `trained_rows` are those of a model in training."""

    trained_rows: arc.Identifiers | None = None

    name, title, puzzles, style = "arc", "ARC tasks", arc.Pairs, "colours"
    key = (
        "An answer is cropped to its largest rectangle of colours. A cross marks a cell whose "
        "colour is wrong, or that only one of the answer and the solution has."
    )

    def read(
        self,
        path: str | os.PathLike[str],
        limit: int | None = None,
        *,
        split: Split = "test",
        keep: Sequence[str] = (),
    ) -> Grids:
        names = self.trained_rows or self.identifiers
        pairs = arc.read(path, self.config, names, limit, split=split, variants=self.variants)
        if lacking := [name for name in keep if name not in pairs.fields]:
            raise InputError(f"ARC tasks have no column {lacking[0]!r}: only task, pair, variant.")
        return pairs

    def for_training(self, path: Path, variants: int) -> Self:
        if files.is_built(path):
            rows = identifiers_for(path, None)
        else:
            rows = arc.Identifiers.build([arc.read_tasks(path)], variants)
        table = {"identifiers": len(rows), "identifiers_sha256": rows.sha256}
        config = self.config.model_copy(update=table)
        return dataclasses.replace(self, config=config, trained_rows=rows)

    def files(self) -> dict[str, bytes]:
        return {identifiers.FILE: self.trained_rows.json()} if self.trained_rows else {}

    def augment(self, puzzles: Grids, rng: np.random.Generator) -> Grids:
        """Gives each pair one of its task's variants, and moves both its grids by one offset."""
        if not (names := self.trained_rows):
            raise InputError("To augment ARC's pairs, give Trainer the task of `for_training`.")
        side, rows = math.isqrt(puzzles.question.shape[1]), puzzles.identifier.copy()
        canvases = np.stack([puzzles.question, puzzles.solution], 1)
        for example, both in enumerate(canvases):
            task, shown = names.variant(rows[example])
            rows[example] = names.rows(task)[rng.integers(len(names.rows(task)))]
            variant = names.variant(rows[example])[1]
            grids = [variant.apply(shown.undo(canvas.lift(x))) for x in both]
            room = side - np.maximum(*(grid.shape for grid in grids))
            offset = rng.integers(room + 1) * (rng.random() > _AT_ORIGIN)
            both[:] = [canvas.paint(grid, side, *offset) for grid in grids]
        return arc.Pairs(canvases[:, 0], canvases[:, 1], rows)

    @staticmethod
    def draw(puzzle: Grids, answer: Answer | None) -> tuple[np.ndarray, np.ndarray]:
        side = math.isqrt(puzzle.question.shape[1])
        shown, wanted = (
            canvas.paint(canvas.crop(x), side).clip(canvas.END)
            for x in ([puzzle.question[0]] * 2 if answer is None else [answer, puzzle.solution[0]])
        )
        marks = np.where(shown >= canvas.BLACK, np.array(list(MARKS["arc"]))[shown], "")
        kinds = np.where(shown >= canvas.BLACK, np.char.add("colour-", marks), "blank")
        return marks, np.char.add(kinds, np.where(shown != wanted, " wrong", ""))

    @staticmethod
    def targets(puzzles: Grids, answers: Answers) -> dict[str, Target]:
        question, solution = puzzles.question[:, None], puzzles.solution[:, None].astype(np.int8)

        def scored(classes: np.ndarray) -> np.ndarray:
            return np.where(solution == canvas.PAD, -1, classes)

        truth = scored(np.where(solution != question, solution, -1))
        return {
            "token": Target(scored(answers), is_binary=False),
            "is black": Target(scored(question == canvas.BLACK)),
            "changed": Target(scored(answers != question)),
            "correct": Target(scored(answers == solution)),
            "true token on cells that change": Target(truth, is_binary=False),
        }
