"""What Sudoku's rules say of a cell, and pairs of puzzles that differ in one such fact."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int, Integer
from numpy.typing import ArrayLike

from hrm_jax.sudoku import solver
from hrm_jax.sudoku.board import CELLS, UNIT_KINDS, UNITS_OF_CELL
from hrm_jax.sudoku.puzzles import Puzzles
from interventions import InputError

# By kind of unit, whether two different cells share one.
SHARES_UNIT = (UNITS_OF_CELL[:, :, None] == UNITS_OF_CELL[:, None]) & ~np.eye(CELLS, dtype=bool)
PEERS = np.nonzero(SHARES_UNIT.any(0))[1].reshape(CELLS, 20)
_PUZZLES_AT_ONCE = 256


def peers(cell: ArrayLike, unit: str | None = None) -> Int[np.ndarray, "*cell peer"]:
    """Returns the 20 cells that share a unit with one, or the 8 in its "row", "column" or "box"."""
    cells = np.asarray(cell)
    if cells.dtype.kind not in "iu" or ((cells < 0) | (cells >= CELLS)).any():
        raise InputError(f"A cell is a number from 0 to 80, in row order; not {cell!r:.60}.")
    if unit is None:
        return PEERS[cells]
    if unit not in UNIT_KINDS:
        raise InputError(f"A unit is one of {', '.join(UNIT_KINDS)}; not {unit!r}.")
    return np.nonzero(SHARES_UNIT[UNIT_KINDS.index(unit)])[1].reshape(CELLS, 8)[cells]


def candidates(boards: Integer[np.ndarray, "*board 81"]) -> Bool[np.ndarray, "*board 81 9"]:
    """Says which digits, from 1, no peer of a blank holds. A filled cell has only its own."""
    holds = np.asarray(boards)[..., None] == np.arange(1, 10)
    return np.where(holds.any(-1, keepdims=True), holds, ~holds[..., PEERS, :].any(-2))


def relabel(puzzles: Puzzles, digits: ArrayLike) -> Puzzles:
    """Returns the puzzles with digit d written as `digits[d - 1]`, for all or for each of them."""
    order = np.asarray(digits)
    is_shaped = order.shape in ((9,), (len(puzzles), 9)) and order.dtype.kind in "iu"
    if not is_shaped or (np.sort(order) != np.arange(1, 10)).any():
        raise InputError(
            "relabel takes the digits 1 to 9 in some order, or an order for each puzzle."
        )
    table = np.pad(np.broadcast_to(order, (len(puzzles), 9)), ((0, 0), (1, 0))).astype(np.uint8)
    boards = (np.take_along_axis(table, x, 1) for x in (puzzles.question, puzzles.solution))
    return Puzzles(*boards, fields=puzzles.fields)


class MinimalPairs(NamedTuple):
    """Puzzles that differ in one given, each with a unique solution. Both have the same fields.

    In `clean`, the given at `source` is all that rules `digit` out of `cell`. In `corrupt` it is
    another digit, and `digit` is the solution at `cell`. `unit` is the one unit that the two cells
    share, as an index of row, column and box. `puzzle` is the pair's place among those given.
    """

    clean: Puzzles
    corrupt: Puzzles


def minimal_pairs(puzzles: Puzzles, *, seed: int = 0) -> MinimalPairs:
    """Draws one pair from each puzzle that has any. Most with under 35 givens do."""
    found, questions, solutions = [], [], []
    for first in range(0, len(puzzles), _PUZZLES_AT_ONCE):
        block = puzzles.question[first : first + _PUZZLES_AT_ONCE]
        # Each given, changed to each digit that none of its peers is given.
        is_free = ~(block[..., None] == np.arange(1, 10))[:, PEERS].any(2)
        is_new = (block[..., None] > 0) & (block[..., None] != np.arange(1, 10))
        owner, source, other = np.nonzero(is_free & is_new)
        changed = block[owner]
        changed[np.arange(len(owner)), source] = other + 1
        solved = solver.solve(changed)
        for own in np.unique(owner[solved.count == 1]):
            tried = np.flatnonzero((owner == own) & (solved.count == 1))
            digits = block[own, source[tried]]
            # By try, unit and cell: where the digit moves to, if it shares just that unit.
            shares = SHARES_UNIT[:, source[tried]].swapaxes(0, 1)
            moved = (solved.board[tried] == digits[:, None]) & (shares.sum(1) == 1)
            if len(choices := np.argwhere(shares & moved[:, None])):
                n, unit, cell = np.random.default_rng([seed, first + own]).choice(choices)
                found.append((first + own, source[tried[n]], cell, digits[n], unit))
                questions.append(changed[tried[n]])
                solutions.append(solved.board[tried[n]])
    if not found:
        raise InputError("No given of these puzzles can change and leave a unique solution.")
    names = ("puzzle", "source", "cell", "digit", "unit")
    about = dict(zip(names, np.array(found, np.int32).T, strict=True))
    clean = puzzles[about["puzzle"]].with_fields(**about)
    return MinimalPairs(
        clean, Puzzles(np.array(questions), np.array(solutions), fields=clean.fields)
    )
