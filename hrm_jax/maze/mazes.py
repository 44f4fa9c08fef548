"""A set of mazes as the examples of a sweep, and the scores of one answer."""

import dataclasses
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from hrm_jax.base import Output
from hrm_jax.grids import Grids, share_right
from hrm_jax.maze.paths import END, OPEN, PATH, START
from interventions import Labelled
from interventions.extend import known_as


@known_as("maze")
def metrics(
    output: Output, maze: Grids, unedited: Output, reference: Output | None = None
) -> dict[str, Array | Labelled]:
    """Returns the standard metrics, and the tokens themselves as `answer`."""
    board = output.logits.argmax(-1)
    wrong, free = board != maze.solution, maze.question == OPEN
    marked, wanted = board == PATH, jnp.asarray(maze.solution == PATH)
    start, end = jnp.asarray(maze.question == START), maze.question == END
    connected = (_reached(start, (marked & free) | start | end) & end).any()
    intact = (jnp.where(marked & free, OPEN, board) == maze.question).all()
    others = {"hamming_to_unedited": unedited}
    others |= {} if reference is None else {"hamming_to_reference": reference}
    return {
        "cell_accuracy": share_right(wrong),
        "solved": ~wrong.any(),
        "connected": connected,
        "optimal": connected & intact & (marked.sum() <= wanted.sum()),
        "path_overlap": share_right(marked != wanted, marked | wanted),
        "hamming": wrong.sum(),
        **{name: (board != other.logits.argmax(-1)).sum() for name, other in others.items()},
        "givens_overwritten": (wrong & ~free).sum(),
        "answer": Labelled(board.astype(jnp.int8), ("cell",)),
    }


def _reached(start: Bool[Array, "cell"], free: Bool[Array, "cell"]) -> Bool[Array, "cell"]:
    """Floods the free cells from the start."""
    square = (math.isqrt(len(free)), -1)

    def spread(state: tuple[Array, Array]) -> tuple[Array, Array]:
        wide = jnp.pad(wet := state[0], 1)
        near = wet | wide[:-2, 1:-1] | wide[2:, 1:-1] | wide[1:-1, :-2] | wide[1:-1, 2:]
        near &= free.reshape(square)
        return near, (near != wet).any()

    wet, _ = jax.lax.while_loop(lambda s: s[1], spread, (start.reshape(square), jnp.bool(True)))
    return wet.ravel()


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Mazes(Grids):
    """Square mazes and their solutions, as tokens. Get one from `read` or `generate`."""

    vocab: ClassVar[int] = 6
    token_offset: ClassVar[int] = 0
    metrics: ClassVar = staticmethod(metrics)

    def caption(self, example: int) -> str:
        return f"Maze {example}"
