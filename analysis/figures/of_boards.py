"""Values drawn on a square puzzle, such as what one cell attends to."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.patches import Rectangle
from numpy.typing import ArrayLike

from analysis.figures.display import Plot
from analysis.figures.heatmaps import signed
from interventions import InputError
from interventions.extend import ceil_div

_COLUMNS = 4


def plot_boards(
    panels: Mapping[str, ArrayLike],
    label: str = "",
    *,
    marks: Sequence[object] | None = None,
    framed: Sequence[int] = (),
) -> Plot:
    """Shades the cells of a board in each panel, on one scale with 0 as white.

    Args:
        panels: By title, a value for each cell in row order, as `record(..., key_cell="all")` has.
        label: What the values are.
        marks: What to write in each cell, such as a puzzle's `question`. 0 is left out.
        framed: Cells to draw a frame around.
    """
    boards = {str(title): np.asarray(values, float) for title, values in panels.items()}
    side = math.isqrt(next((values.size for values in boards.values()), 0))
    shapes = {values.shape for values in boards.values()}
    if not side or shapes != {(side**2,)} or (marks is not None and len(marks) != side**2):
        raise InputError(
            "Each panel, and any marks, must have one value for each cell of a square. Select "
            "with cell= or key_cell=, which leave out the prefix."
        )
    rows, columns = ceil_div(len(boards), _COLUMNS), min(len(boards), _COLUMNS)
    figure = Plot((1.2 + 2.1 * columns, 2.4 * rows))
    axes = list(figure.subplots(rows, columns, squeeze=False).flat)
    while len(axes) > len(boards):
        axes.pop().remove()
    reach = max(np.nanmax(abs(values), initial=0) for values in boards.values()) or 1
    for panel, (title, values) in zip(axes, boards.items(), strict=True):
        image = signed(panel, values.reshape(side, side), reach)
        panel.set(aspect="equal", xticks=[], yticks=[], ylim=(side - 0.5, -0.5))
        panel.set_title(title, fontsize=10)
        for edge in (2.5, 5.5) if side == 9 else ():
            for draw in (panel.axhline, panel.axvline):
                draw(edge, color="#333333", linewidth=0.8)
        for cell, mark in enumerate(() if marks is None else marks):
            ink = "white" if abs(values[cell]) > 0.6 * reach else "black"
            at = cell % side, cell // side
            panel.text(*at, str(mark or ""), ha="center", va="center", size=72 / side, color=ink)
        for cell in framed:
            corner = cell % side - 0.5, cell // side - 0.5
            panel.add_patch(Rectangle(corner, 1, 1, fill=False, edgecolor="#009e73", linewidth=2))
    bar = figure.colorbar(image, ax=axes, label=label, shrink=0.8)
    if all((values >= 0).all() for values in boards.values()):
        bar.ax.set_ylim(0, reach)
    return figure.as_written()
