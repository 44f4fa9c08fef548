"""Makes mazes of scattered walls with a long way through, and their rotations and reflections."""

import math
from collections.abc import Callable

import numpy as np
import scipy

from hrm_jax.grids import MOST_PUZZLES, Grids
from hrm_jax.maze.mazes import Mazes
from hrm_jax.maze.paths import END, OPEN, START, WALL, Maze, graph, solve
from interventions import InputError
from interventions.extend import check_number

LONGEST_SIDE = 100
# Near the share at which the open cells fall apart, where paths are longest.
_WALLS = (0.35, 0.43)
_MOST_TRIES = 5000


def generate(
    count: int,
    side: int = 30,
    shortest: int | None = None,
    *,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Mazes:
    """Makes mazes. With the same other arguments, a longer set extends a shorter one.

    Args:
        count: How many.
        side: Cells along each edge.
        shortest: The fewest moves from start to goal. By default 111 at a side of 30, where
            upstream's hard mazes take more than 110, and otherwise twice the side.
        seed: Any whole number from 0.
        progress: Called with the mazes made and `count`.
    """
    check_number("count", count, 1, MOST_PUZZLES)
    check_number("side", side, 3, LONGEST_SIDE)
    check_number("seed", seed, 0, 2**32 - 1)
    if shortest is None:
        shortest = 111 if side == 30 else 2 * side
    check_number("shortest", shortest, 1, side**2)
    questions = []
    for number in range(count):
        questions.append(_draw(side, shortest, np.random.default_rng([seed, number])))
        if progress:
            progress(number + 1, count)
    return Mazes(np.array(questions), np.array([solve(question) for question in questions]))


def _draw(side: int, shortest: int, rng: np.random.Generator) -> Maze:
    for _ in range(_MOST_TRIES):
        free = rng.random((side, side)) >= rng.uniform(*_WALLS)
        regions = scipy.ndimage.label(free)[0].ravel()
        if not free.any() or (sizes := np.bincount(regions)[1:]).max() <= shortest:
            continue
        moves = graph(free.ravel())
        # The cell farthest from any other is one end of a long path.
        start = scipy.sparse.csgraph.breadth_first_order(
            moves, np.argmax(regions == 1 + sizes.argmax())
        )[0][-1]
        distance = scipy.sparse.csgraph.shortest_path(moves, unweighted=True, indices=start)
        if len(ends := np.flatnonzero(np.isfinite(distance) & (distance >= shortest))):
            maze = np.where(free.ravel(), OPEN, WALL).astype(np.uint8)
            maze[rng.permutation([start, rng.choice(ends)])] = START, END
            return maze
    raise InputError(
        f"No maze of side {side} had a path of {shortest} moves in {_MOST_TRIES:,} tries. "
        "Ask for a shorter one."
    )


def augment(mazes: Grids, *, seed: int | np.random.Generator = 0) -> Mazes:
    """Returns each maze under one of the eight rotations and reflections, drawn at random."""
    cells = np.arange(mazes.question.shape[-1]).reshape(math.isqrt(mazes.question.shape[-1]), -1)
    orders = np.array([np.rot90(x, turns).ravel() for x in (cells, cells.T) for turns in range(4)])
    order = np.random.default_rng(seed).choice(orders, len(mazes))
    return Mazes(*(np.take_along_axis(x, order, 1) for x in (mazes.question, mazes.solution)))
