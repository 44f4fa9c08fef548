"""A self-contained HTML report: sections of text, figures, boards and tables."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jinja2
import pandas as pd

from analysis import statistics
from hrm_jax.arc.variants import PALETTE
from hrm_jax.boards import Board
from hrm_jax.viewer import View

if TYPE_CHECKING:
    from analysis.figures.circuit import Drawing
    from analysis.figures.display import Plot

# Columns of sentences, which read better from the left.
PROSE = (
    "Claim",
    "Condition",
    "The paper's claims",
    "Added controls",
    "Finding",
    "First line",
    "Second line",
    "Why",
)
# A column of claims for which a terminal has no room.
TWIN = "Untrained twin"
METHOD = (
    "Intervals are Student's t, with each end moved out by a few pseudo-examples at the extreme "
    "on its side, to allow for rare and large changes. A yes-or-no share gets Clopper and "
    "Pearson's exact interval, and a ratio of means Fieller's."
)
CORRECTED = f"With 95% intervals that all hold at once, by Bonferroni's correction. {METHOD}"


@dataclasses.dataclass(frozen=True)
class Section:
    """A heading and a paragraph, then whichever of the rest it has."""

    heading: str
    text: str
    figure: "Plot | Drawing | None" = None
    boards: Sequence[Sequence[Board]] = ()
    table: pd.DataFrame | None = None
    view: View | None = None

    @functools.cached_property
    def image(self) -> str | None:
        """The figure as HTML, drawn once however many pages show it."""
        return self.figure.html(self.heading) if self.figure else None


@dataclasses.dataclass(frozen=True)
class Report:
    """What a study found.

    Attributes:
        table: Its summary, formatted for people to read.
        verdicts: From `judge`, if it tests claims. The table then leads the page.
        notes: How to read the page.
        parts: The reports that it gathers, by the names of their folders.
    """

    title: str
    findings: Sequence[str]
    table: pd.DataFrame
    sections: Sequence[Section]
    verdicts: pd.DataFrame | None = None
    notes: Sequence[str] = ()
    parts: Mapping[str, "Report"] = dataclasses.field(default_factory=dict)

    def html(self, manifest: Mapping[str, Any]) -> str:
        """Returns the page, which needs no other file and no network."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader("experiments.output"),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        page = environment.get_template("report.html")
        return page.render(report=self, manifest=manifest, prose=PROSE, palette=PALETTE)


def without_intervals(rows: pd.DataFrame) -> str:
    """Says how many rows of a summary have no interval and why, or returns "" if all have one.

    That is the interval of the change, or for the unedited run that of the mean.
    """
    low = rows.corrected_low.where(rows.edit != "none", rows.low)
    return statistics.without_intervals(rows.reason.where(low.isna(), "").to_numpy())
