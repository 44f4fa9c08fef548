"""A grid as a model sees it: on a square canvas of tokens, with marks where it ends."""

import math
from typing import Any

import numpy as np
from jaxtyping import Int, Integer, UInt8

from hrm_jax.arc.variants import Grid

PAD, END, BLACK = range(3)
Canvas = UInt8[np.ndarray, "cell"]


def paint(grid: Grid, side: int, top: int = 0, left: int = 0) -> Canvas:
    """Places a grid. END fills the row below and the column to the right, but not their corner."""
    canvas, bottom, right = np.zeros((side, side), np.uint8), top + len(grid), left + grid.shape[1]
    canvas[top:bottom, left:right] = grid + BLACK
    canvas[bottom : bottom + 1, left:right] = canvas[top:bottom, right : right + 1] = END
    return canvas.ravel()


def lift(canvas: Canvas) -> Grid:
    """Undoes `paint`, wherever the grid was placed."""
    square = _square(canvas)
    is_colour = square >= BLACK
    return square[np.ix_(is_colour.any(1), is_colour.any(0))] - np.uint8(BLACK)


def extent(answer: Integer[Any, "cell"]) -> tuple[Int[Any, ""], Int[Any, ""]]:
    """Returns the size of the largest rectangle of colours at the origin, in NumPy or in JAX.

    Of equal ones it takes that with the fewest rows. Without any, it has no columns.
    """
    square = _square(answer)
    is_inside = (square >= BLACK).cumprod(1).cumprod(0)
    widths = is_inside.sum(1)
    last = (widths * np.arange(1, len(square) + 1)).argmax()
    return last + 1, widths[last]


def crop(answer: Integer[np.ndarray, "cell"]) -> Grid:
    """Returns the grid that a model's answer stands for, which may be empty."""
    rows, columns = extent(answer)
    return (_square(answer)[:rows, :columns] - BLACK).astype(np.uint8)


def _square(canvas: Any) -> Any:
    return canvas.reshape(math.isqrt(len(canvas)), -1)
