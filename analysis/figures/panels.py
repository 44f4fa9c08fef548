"""What the figures share: a row of panels, the styles of lines, and a line with its band."""

from typing import NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from analysis.figures.display import Plot
from analysis.statistics import Range, mean_interval
from interventions.extend import ceil_div

# A colour and a marker for each line, so that lines can be told apart without colour.
STYLES = (
    ("#0072b2", "o"),
    ("#d55e00", "s"),
    ("#009e73", "^"),
    ("#cc79a7", "D"),
    ("#555555", "v"),
    ("#e69f00", "P"),
    ("#56b4e9", "X"),
    ("#7b3294", "*"),
)


class Curve(NamedTuple):
    """A mean at each x, and the ends of its interval if it has one."""

    x: ArrayLike
    mean: ArrayLike
    low: ArrayLike | None = None
    high: ArrayLike | None = None

    @classmethod
    def of(cls, values: xr.DataArray, within: Range) -> "Curve":
        """Returns the mean over `example`, with its interval, along the other dimension."""
        values = values.transpose(..., "example")
        return cls(values[values.dims[0]].values, *mean_interval(values.values, within=within))


def panels_for(count: int, *, columns: int = 2, sharey: bool = False) -> tuple[Plot, list[Axes]]:
    """Returns a figure as wide as a report, and its panels in rows."""
    rows, columns = ceil_div(count, columns), min(count, columns)
    figure = Plot((9.6, 3.4 + 2.5 * (rows - 1)))
    panels = list(figure.subplots(rows, columns, sharey=sharey, squeeze=False).flat)
    while len(panels) > count:
        panels.pop().remove()
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
        panel.grid(axis="y", color="#e8e8e8")
        panel.set_axisbelow(True)
        panel.xaxis.set_major_locator(
            MaxNLocator(6, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
        )
    return figure, panels


def draw_curve(
    panel: Axes, curve: Curve, style: int, label: str = "", *, joined: bool = True
) -> Line2D:
    """Draws a line with a band around it, or if it is not `joined`, dots with a bar through each.

    `style` numbers the line among those of its figure.
    """
    colour, marker = STYLES[style % len(STYLES)]
    x, mean = np.asarray(curve.x, float), np.asarray(curve.mean, float)
    (line,) = panel.plot(
        x, mean, color=colour, marker=marker, markersize=4, label=label, ls="-" if joined else ""
    )
    if curve.low is None or curve.high is None:
        return line
    if joined:
        panel.fill_between(x, curve.low, curve.high, color=colour, alpha=0.18, linewidth=0)
    else:
        panel.vlines(x, curve.low, curve.high, color=colour)
    return line
