"""An exact solver that searches many boards at once.

A search node holds nine candidate bits for each cell. Nodes lie along the last axis, so
one pass of NumPy propagates constraints in thousands of them.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, UInt16

from hrm_jax.sudoku.board import CELLS, UNITS, UNITS_OF_CELL, Boards

Nodes = UInt16[np.ndarray, "81 node"]

ANY_DIGIT = np.uint16(0b111111111)
BIT_OF_DIGIT = np.array([ANY_DIGIT, *(1 << np.arange(9))], np.uint16)
GAVE_UP = -1
MOST_GUESSES = 500_000
_NODES_AT_ONCE = 2048


class Solutions(NamedTuple):
    """For each board: 0, 1, 2 (for several) or `GAVE_UP`, and one solution if there is any."""

    count: Int[np.ndarray, "board"]  # type: ignore[assignment]
    board: Boards


def solve(boards: Boards) -> Solutions:
    """Solves boards of digits 0 to 9. A board without a solution gives all zeros."""
    return search(BIT_OF_DIGIT[np.asarray(boards).reshape(-1, CELLS).T], enough=2)


def search(roots: Nodes, *, enough: int) -> Solutions:
    """Searches depth first from each root, until it has `enough` solutions or no more."""
    total = roots.shape[1]
    found = Solutions(np.zeros(total, int), np.zeros((total, CELLS), np.uint8))
    guesses = np.zeros(total, int)
    for first in range(0, total, _NODES_AT_ONCE):
        owners = np.arange(first, min(first + _NODES_AT_ONCE, total))
        stack = [(roots[:, owners], owners)]
        while stack:
            nodes, owners = _pop(stack)
            np.add.at(guesses, owners, 1)
            wanted = (found.count[owners] < enough) & (guesses[owners] <= MOST_GUESSES)
            nodes, possible = propagate(np.compress(wanted, nodes, axis=1))
            nodes, owners = np.compress(possible, nodes, axis=1), owners[wanted][possible]
            complete = (np.bitwise_count(nodes) == 1).all(axis=0)
            np.add.at(found.count, owners[complete], 1)
            found.board[owners[complete]] = digits(nodes[:, complete])
            if not complete.all():
                children = _branch(np.compress(~complete, nodes, axis=1))
                stack += [(child, owners[~complete]) for child in children]
    unsettled = (found.count < enough) & (guesses > MOST_GUESSES)
    return Solutions(np.where(unsettled, GAVE_UP, np.minimum(found.count, enough)), found.board)


def digits(nodes: Nodes) -> Boards:
    """Returns the boards of nodes that have one candidate in every cell."""
    return np.bitwise_count(nodes.T - 1) + np.uint8(1)


def propagate(nodes: Nodes) -> tuple[Nodes, Bool[np.ndarray, "node"]]:
    """Places naked and hidden singles until none is left. Also says which nodes are possible."""
    result, possible = nodes.copy(), np.ones(nodes.shape[1], bool)
    active = np.arange(nodes.shape[1])
    while len(active):
        settled = (nodes & (nodes - 1)) == 0
        placed, placed_twice = seen_in_units(nodes * settled)
        new = nodes & ~(_of_cell(placed) * ~settled)
        once, twice = seen_in_units(new)
        forced = new & _of_cell(once & ~twice)
        new = forced | (new * (forced == 0))
        broken = (
            (placed_twice | (once ^ ANY_DIGIT)).any(axis=0)
            | (forced & (forced - 1)).any(axis=0)
            | ~new.all(axis=0)
        )
        moving = (new != nodes).any(axis=0) & ~broken
        possible[active[broken]] = False
        stable = ~moving & ~broken
        result[:, active[stable]] = new[:, stable]
        nodes, active = np.compress(moving, new, axis=1), active[moving]
    return result, possible


def seen_in_units(nodes: Nodes, times: int = 2) -> UInt16[np.ndarray, "times 27 node"]:
    """Returns the digits that each unit holds at least once, at least twice, and so on."""
    seen = np.zeros((times, len(UNITS), nodes.shape[1]), np.uint16)
    for cells in UNITS.T:
        bits = nodes[cells]
        seen[1:] |= seen[:-1] & bits
        seen[0] |= bits
    return seen


def _of_cell(units: UInt16[np.ndarray, "27 node"]) -> Nodes:
    rows, columns, boxes = UNITS_OF_CELL
    return units[rows] | units[columns] | units[boxes]


def _branch(nodes: Nodes) -> tuple[Nodes, Nodes]:
    """Splits each node on one candidate: without it, and with it.

    Either side should force something, so the cell is one with few candidates, many of
    which have only two places in a unit.
    """
    _, twice, thrice = seen_in_units(nodes, 3)
    paired = nodes & _of_cell(twice & ~thrice)
    candidates = np.bitwise_count(nodes)
    promise = 10 + 3 * np.bitwise_count(paired) + 3 * (candidates == 2).view(np.uint8) - candidates
    at = (promise * (candidates > 1)).argmax(axis=0), np.arange(nodes.shape[1])
    choices = np.where(paired[at], paired[at], nodes[at])
    lowest = choices & ~(choices - 1)
    without, taken = nodes.copy(), nodes.copy()
    without[at] ^= lowest
    taken[at] = lowest
    return without, taken


def _pop(stack: list[tuple[Nodes, np.ndarray]]) -> tuple[Nodes, Int[np.ndarray, "node"]]:
    """Takes entries off the stack until they make a full pass."""
    taken = [stack.pop()]
    while stack and sum(len(owners) for _, owners in taken) < _NODES_AT_ONCE:
        taken.append(stack.pop())
    nodes, owners = zip(*taken, strict=True)
    return np.concatenate(nodes, axis=1), np.concatenate(owners)
