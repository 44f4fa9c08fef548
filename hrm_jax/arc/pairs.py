"""ARC's pairs as the examples of a sweep, and the scores of one answer."""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from hrm_jax.arc import canvas, files
from hrm_jax.arc.identifiers import FILE, Identifiers
from hrm_jax.arc.variants import LONGEST_SIDE, RawTask
from hrm_jax.base import Output
from hrm_jax.config import Config
from hrm_jax.grids import MOST_PUZZLES, Grids, share_right
from hrm_jax.task import Split
from interventions import InputError, Labelled
from interventions.extend import Fields, check_number, known_as


@known_as("arc")
def metrics(
    output: Output, pair: Grids, unedited: Output, reference: Output | None = None
) -> dict[str, Array | Labelled]:
    """Returns the standard metrics, and the tokens themselves as `answer`.

    Training ignores the solution's padding, so whatever the model puts there counts in none of
    them, unless it makes the cropped grid larger.
    """
    board, scored = output.logits.argmax(-1), jnp.asarray(pair.solution != canvas.PAD)
    wrong = (board != pair.solution) & scored
    others = {"hamming_to_unedited": unedited}
    others |= {} if reference is None else {"hamming_to_reference": reference}
    return {
        "cell_accuracy": share_right(wrong, scored),
        "solved": gives_grid(output, pair),
        "colour_accuracy": share_right(wrong, jnp.asarray(pair.solution >= canvas.BLACK)),
        "right_size": _has_right_size(board, pair),
        "hamming": wrong.sum(),
        **{name: ((board != x.logits.argmax(-1)) & scored).sum() for name, x in others.items()},
        "confidence": jax.nn.sigmoid(output.q_logits[0]),
        "answer": Labelled(board.astype(jnp.int8), ("cell",)),
    }


def gives_grid(output: Output, pair: Grids) -> Bool[Array, ""]:
    """Says whether the answer, cropped as upstream's evaluators do, is the solution's grid."""
    board = output.logits.argmax(-1)
    colours_match = ((board == pair.solution) | (pair.solution < canvas.BLACK)).all()
    return colours_match & _has_right_size(board, pair)


@known_as("arc_log_prob")
def grid_log_prob(output: Output, pair: Grids) -> Float[Array, ""]:
    """Returns the mean log-probability of the right token, outside the padding."""
    chosen = jnp.take_along_axis(output.log_probs, pair.labels[:, None], -1)[:, 0]
    return chosen.mean(where=pair.labels != canvas.PAD)


def _has_right_size(board: Int[Array, "cell"], pair: Grids) -> Bool[Array, ""]:
    ours, theirs = (jnp.array(canvas.extent(x)) for x in (board, pair.solution))
    return (ours == theirs).all()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pairs(Grids):
    """Inputs and outputs on canvases of tokens, each with its `row` of the puzzle table.

    Get one from `read` or `encode`. Its fields are the `task`, the number of the `pair` in that,
    and the `variant`.
    """

    row: Int[np.ndarray, "*example"]

    vocab: ClassVar[int] = 12
    token_offset: ClassVar[int] = 0
    # Intervals are over this field, since the pairs of one task are not independent.
    unit: ClassVar[str] = "task"
    metrics: ClassVar = staticmethod(metrics)
    objective: ClassVar = staticmethod(grid_log_prob)
    likelihood: ClassVar = staticmethod(grid_log_prob)
    success: ClassVar = staticmethod(gives_grid)

    @property
    def identifier(self) -> Int[np.ndarray, "*example"]:
        return self.row

    def caption(self, example: int) -> str:
        task = f": task {self.fields['task'][example]}" if "task" in self.fields else ""
        return f"Input {example}{task}"


def read(
    path: str | os.PathLike[str],
    config: Config,
    identifiers: str | os.PathLike[str] | Identifiers | None = None,
    limit: int | None = None,
    *,
    split: Split = "test",
    variants: int = 1,
) -> Pairs:
    """Reads tasks, and finds their rows in one model's puzzle table.

    Args:
        path: As for `read_tasks`.
        config: The model's.
        identifiers: The names of its rows, or their file. A built folder has its own.
        limit: Read no more than this many tasks.
        split: "test" for the test pairs, or "train" for the demonstrations.
        variants: The most rows of each task to use. The first is the task itself.
    """
    tasks = {name: x for name, x in files.read_tasks(path).items() if getattr(x, split)}
    if limit is not None:
        check_number("limit", limit, 1, MOST_PUZZLES)
    names = identifiers_for(Path(path).expanduser(), identifiers)
    names.require_for(config)
    side = math.isqrt(config.cells) if config.cells else LONGEST_SIDE
    return encode(dict(itertools.islice(tasks.items(), limit)), names, side, split, variants)


def identifiers_for(data: Path, given: str | os.PathLike[str] | Identifiers | None) -> Identifiers:
    """Returns the identifiers that were given, or else those of a built folder."""
    if isinstance(given, Identifiers):
        return given
    if given is None and not files.is_built(data):
        raise InputError(
            f"There is no {FILE} beside this model to say which row each task has. Name one with "
            "--identifiers. For a released TRM, `scanlens identifiers` rebuilds it."
        )
    return Identifiers.read(given or data / FILE)


def encode(
    tasks: Mapping[str, RawTask],
    identifiers: Identifiers,
    side: int = LONGEST_SIDE,
    split: Split = "test",
    variants: int = 1,
) -> Pairs:
    """Puts each pair of some tasks at the origin of a canvas, under their first variants."""
    check_number("variants", variants, 1, MOST_PUZZLES)
    chosen = {name: identifiers.rows(name)[:variants] for name in tasks}
    count = sum(len(getattr(tasks[name], split)) * len(rows) for name, rows in chosen.items())
    if not 0 < count <= MOST_PUZZLES:
        raise InputError(f"That makes {count:,} {split} pairs; give 1 to {MOST_PUZZLES:,}.")
    canvases, about = np.zeros((2, count, side**2), np.uint8), list[tuple[int, str, int, str]]()
    for name, rows in chosen.items():
        for number, pair in enumerate(getattr(tasks[name], split)):
            if max(*pair.input.shape, *pair.output.shape) > side:
                raise InputError(
                    f"Task {name!r} does not fit this model's canvas of {side}x{side}."
                )
            for row in rows:
                variant = identifiers.variant(row)[1]
                canvases[:, len(about)] = [canvas.paint(variant.apply(x), side) for x in pair]
                about.append((row, name, number, str(variant)))
    own_rows, *columns = map(np.array, zip(*about, strict=True))
    fields = Fields(zip(("task", "pair", "variant"), columns, strict=True))
    return Pairs(canvases[0], canvases[1], own_rows.astype(np.int32), fields=fields)
