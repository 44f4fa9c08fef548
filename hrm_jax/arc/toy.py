"""Small tasks in ARC's format, each a simple rule with its own colours and direction.

They are for trying ARC's tools in minutes. With dozens of demonstrations each, they say nothing of
reasoning from a few.
"""

from collections.abc import Callable

import numpy as np

from hrm_jax.arc.variants import Grid, Pair, RawTask, Variant
from interventions.extend import check_number

SIDE = 6
_DEMONSTRATIONS, _TESTS, _FILLED = 48, 2, 0.4


def _moved_down(grid: np.ndarray) -> np.ndarray:
    return np.pad(grid, ((1, 0), (0, 0)))[:-1]


def _beside_ones(grid: Grid) -> np.ndarray:
    ones = np.pad(grid == 1, 1)
    return ones[:-2, 1:-1] | ones[2:, 1:-1] | ones[1:-1, :-2] | ones[1:-1, 2:]


# Inputs have the colours 1 to 3. A task shows its rule under a variant of its own.
_RULES: dict[str, Callable[[Grid], np.ndarray]] = {
    "recolour": lambda grid: np.where(grid == 1, 4, grid),
    "shift": _moved_down,
    "shadow": lambda grid: np.where((grid == 0) & _moved_down(grid > 0), 4, grid),
    "halo": lambda grid: np.where((grid == 0) & _beside_ones(grid), 4, grid),
    "ray": lambda grid: np.where((grid == 0) & ((grid == 1).cumsum(0) > 0), 1, grid),
    "mirror": np.flipud,
    "fall": lambda grid: np.take_along_axis(grid, (grid > 0).argsort(0, kind="stable"), 0),
    "trim": lambda grid: grid[:-1],
}


def generate(count: int = 64, *, seed: int = 0) -> dict[str, RawTask]:
    """Returns tasks by name, which fit a canvas of 6x6. A longer set extends a shorter one."""
    check_number("count", count, 1, 100_000)
    check_number("seed", seed, 0, 2**32 - 1)
    tasks = {}
    for number in range(count):
        rng, rule = np.random.default_rng([seed, number]), list(_RULES)[number % len(_RULES)]
        colours = "0" + "".join(rng.permutation(list("123456789")))
        variant, pairs = Variant(int(rng.integers(8)), colours), dict[bytes, Pair]()
        while len(pairs) < _DEMONSTRATIONS + _TESTS:
            shape = rng.integers(3, SIDE, 2)
            grid = (rng.integers(1, 4, shape) * (rng.random(shape) < _FILLED)).astype(np.uint8)
            if not np.array_equal(made := _RULES[rule](grid).astype(np.uint8), grid):
                pairs[grid.tobytes()] = Pair(variant.apply(grid), variant.apply(made))
        drawn = list(pairs.values())
        tasks[f"{rule}-{seed}-{number}"] = RawTask(drawn[_TESTS:], drawn[:_TESTS])
    return tasks
