"""A task's grids of colours, and its variants: one symmetry and one map of colours for them all."""

from typing import NamedTuple

import numpy as np
from jaxtyping import UInt8

Grid = UInt8[np.ndarray, "row column"]
LONGEST_SIDE, COLOURS = 30, "0123456789"
# The colours as ARC's own viewer shows them.
PALETTE = (
    *("#000000", "#0074d9", "#ff4136", "#2ecc40", "#ffdc00"),
    *("#aaaaaa", "#f012be", "#ff851b", "#7fdbff", "#870c25"),
)

# In upstream's order. Turns are anticlockwise.
_SYMMETRIES = (
    np.asarray,
    np.rot90,
    lambda grid: np.rot90(grid, 2),
    lambda grid: np.rot90(grid, 3),
    np.fliplr,
    np.flipud,
    np.transpose,
    lambda grid: np.fliplr(np.rot90(grid)),
)
_INVERSES = (0, 3, 2, 1, 4, 5, 6, 7)


class Pair(NamedTuple):
    """A grid, and what a task makes of it."""

    input: Grid
    output: Grid


class RawTask(NamedTuple):
    """A task's demonstrations, and the pairs that it is tested on."""

    train: list[Pair]
    test: list[Pair]


class Variant(NamedTuple):
    """One of eight symmetries, and the ten digits that the colours become. Black stays black."""

    symmetry: int = 0
    colours: str = COLOURS

    def apply(self, grid: Grid) -> Grid:
        """Returns a grid as this variant shows it."""
        return _SYMMETRIES[self.symmetry](self._map()[grid])

    def undo(self, grid: Grid) -> Grid:
        """Returns the grid that `apply` would turn into this one."""
        return _SYMMETRIES[_INVERSES[self.symmetry]](self._map().argsort().astype(np.uint8)[grid])

    def __str__(self) -> str:
        return f"t{self.symmetry} {self.colours}"

    @classmethod
    def parse(cls, text: str) -> "Variant":
        """Undoes `str`."""
        return cls(int(text[1]), text[3:])

    def _map(self) -> UInt8[np.ndarray, "10"]:
        return np.frombuffer(self.colours.encode(), np.uint8) - np.uint8(ord("0"))
