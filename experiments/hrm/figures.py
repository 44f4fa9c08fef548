"""The one style of the HRM studies' figures: a state, a group or a model has one colour in all."""

from collections.abc import Mapping

from analysis import Estimate
from analysis.figures import of_estimates
from analysis.figures.display import Plot
from analysis.figures.panels import Curve
from experiments.hrm import paper

_BLUE, _RED, _GREEN, _PINK, _GREY, _ORANGE, _SKY, _PURPLE = range(8)
STYLES = {
    **dict.fromkeys(["Ours", "z_H", "z_H on entry", "HRM", "TRM"], _BLUE),
    **dict.fromkeys(["z_L", "z_L on entry", "Recurrent Transformer"], _RED),
    **dict.fromkeys(["Solved", "Right", "Universal Transformer"], _GREEN),
    **dict.fromkeys(["Plain Transformer"], _PINK),
    **dict.fromkeys([paper.LABEL, "Constant guess", "Stop a step later"], _GREY),
    **dict.fromkeys(["z_L throughout", "GRU"], _ORANGE),
    **dict.fromkeys(["z_H throughout", "Studied HRM", "Studied TRM"], _SKY),
    **dict.fromkeys(["Failed", "Wrong"], _PURPLE),
}


def curves(
    panels: Mapping[str, Mapping[str, Curve | float]],
    xlabel: str,
    ylabel: str = "",
    shared: list[list[str]] | None = None,
) -> Plot:
    """Plots curves in panels. With a `ylabel` they measure one thing, and all share their axes."""
    together = shared or ([list(panels)] if ylabel else [])
    return of_estimates.curves(panels, xlabel, ylabel, styles=STYLES, shared=together)


def dots(panels: Mapping[str, Mapping[str, Estimate]], xlabel: str) -> Plot:
    """Plots estimates in panels that share one scale."""
    return of_estimates.dots(panels, xlabel, styles=STYLES, shared=True)
