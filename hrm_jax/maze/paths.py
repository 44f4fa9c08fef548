"""A maze's tokens, and shortest paths through one. A move goes to one of four neighbours."""

import math

import numpy as np
import scipy
from jaxtyping import Bool, UInt8

Maze = UInt8[np.ndarray, "cell"]

WALL, OPEN, START, END, PATH = range(1, 6)
# Each token's character in upstream's files, from token 1.
CHARACTERS = "# SGo"


def graph(free: Bool[np.ndarray, "cell"]) -> "scipy.sparse.csr_array":
    """Returns the moves between the free cells of a square."""
    cells = np.arange(len(free)).reshape(math.isqrt(len(free)), -1)
    here = np.concatenate([cells[:, :-1].ravel(), cells[:-1].ravel()])
    there = np.concatenate([cells[:, 1:].ravel(), cells[1:].ravel()])
    both = free[here] & free[there]
    moves = np.r_[here[both], there[both]], np.r_[there[both], here[both]]
    return scipy.sparse.csr_array((np.ones(2 * both.sum()), moves), shape=(len(free), len(free)))


def solve(maze: Maze) -> Maze | None:
    """Returns the maze with one of its shortest paths marked, or None if it has no path."""
    start, end = (int(np.argmax(maze == token)) for token in (START, END))
    _, before = scipy.sparse.csgraph.breadth_first_order(graph(maze != WALL), start)
    if (cell := before[end]) < 0:
        return None
    solution = maze.copy()
    while cell != start:
        solution[cell], cell = PATH, before[cell]
    return solution
