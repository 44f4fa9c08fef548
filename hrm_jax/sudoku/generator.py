"""Makes uniquely solvable puzzles with a chosen number of givens."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int

from hrm_jax.grids import MOST_PUZZLES
from hrm_jax.sudoku import solver
from hrm_jax.sudoku.board import CELLS, Boards
from hrm_jax.sudoku.puzzles import Puzzles
from interventions import InputError

# Removing cells at random leaves 22 givens in a few tries out of 100, and fewer hardly ever.
FEWEST_GIVENS = 22
_BATCH = 2048


def generate(
    count: int,
    givens: int | tuple[int, int] = (30, 35),
    *,
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Puzzles:
    """Returns `count` puzzles, each with exactly one solution.

    Puzzle i depends on `seed`, `givens` and i alone, so a longer set extends a shorter one.

    Args:
        count: How many to make.
        givens: A number, or the two ends of a range that is drawn from uniformly.
        seed: Names the set.
        progress: Called with the number made and `count`.
    """
    low, high = givens if isinstance(givens, tuple | list) else (givens, givens)
    if not FEWEST_GIVENS <= low <= high <= CELLS:
        raise InputError(f"givens must be from {FEWEST_GIVENS} to 81, lowest first; got {givens}.")
    if not 1 <= count <= MOST_PUZZLES:
        raise InputError(f"The number of puzzles must be from 1 to {MOST_PUZZLES:,}; got {count}.")
    if seed < 0:
        raise InputError(f"The seed must not be negative; got {seed}.")
    questions, solutions = np.zeros((2, count, CELLS), np.uint8)
    for first in range(0, count, _BATCH):
        todo = np.arange(first, min(first + _BATCH, count))
        rngs = {i: np.random.default_rng([seed, low, high, int(i)]) for i in todo}
        targets = np.array([rng.integers(low, high + 1) for rng in rngs.values()])
        while len(todo):
            draws = np.stack([rngs[i].random((CELLS, 10)) for i in todo])
            grids, filled = _fill(draws[..., :9])
            # A dead end has nothing to dig: its target is a full board.
            dug = _dig(grids, draws[..., 9].argsort(), np.where(filled, targets, CELLS))
            questions[todo], solutions[todo] = dug, grids
            again = ~filled | ((dug > 0).sum(axis=1) > targets)
            todo, targets = todo[again], targets[again]
        if progress:
            progress(first + len(rngs), count)
    return Puzzles(questions, solutions)


def _fill(liking: Float[np.ndarray, "board 81 9"]) -> tuple[Boards, Bool[np.ndarray, "board"]]:
    """Fills empty boards greedily with each cell's best-liked digit. Says which ones worked."""
    nodes = np.full((CELLS, len(liking)), solver.ANY_DIGIT)
    filled = np.ones(len(liking), bool)
    while len(boards := np.flatnonzero(filled & (np.bitwise_count(nodes) > 1).any(axis=0))):
        # The open cell with the fewest candidates: subtracting 2 wraps a settled one's to 255.
        cells = (np.bitwise_count(nodes[:, boards]) - np.uint8(2)).argmin(axis=0)
        allowed = (nodes[cells, boards, None] & solver.BIT_OF_DIGIT[1:]) > 0
        nodes[cells, boards] = 1 << np.where(allowed, liking[boards, cells], -1).argmax(axis=1)
        nodes[:, boards], filled[boards] = solver.propagate(np.take(nodes, boards, axis=1))
    return solver.digits(nodes), filled


def _dig(
    grids: Boards, order: Int[np.ndarray, "board 81"], targets: Int[np.ndarray, "board"]
) -> Boards:
    """Blanks cells in order, down to the target, keeping those that the solution needs."""
    questions = grids.copy()
    for cells in order.T:
        boards = np.flatnonzero((questions > 0).sum(axis=1) > targets)
        roots = solver.BIT_OF_DIGIT[questions[boards].T]
        # The cell is needed exactly if some solution has another digit there.
        roots[cells[boards], np.arange(len(boards))] ^= solver.ANY_DIGIT
        spare = boards[solver.search(roots, enough=1).count == 0]
        questions[spare, cells[spare]] = 0
    return questions
