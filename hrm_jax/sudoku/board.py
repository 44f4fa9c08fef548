"""The geometry of a board: 81 digits in row order, with 0 for a blank."""

import numpy as np
from jaxtyping import UInt8

Boards = UInt8[np.ndarray, "board 81"]

CELLS = 81
ROW, COLUMN = np.divmod(np.arange(CELLS), 9)
BOX = ROW // 3 * 3 + COLUMN // 3
UNIT_KINDS = ("row", "column", "box")
# The cells of each of the 27 units, and the three units of each cell.
UNITS = np.concatenate([np.argsort(kind, kind="stable") for kind in (ROW, COLUMN, BOX)]).reshape(
    27, 9
)
UNITS_OF_CELL = np.stack([ROW, 9 + COLUMN, 18 + BOX])


def to_text(board: UInt8[np.ndarray, "81"]) -> str:
    """Returns 81 characters, with "." for a blank."""
    return "".join(".123456789"[digit] for digit in board)
