"""Several models' results in one figure, each beside any that were published for it."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

import analysis
from analysis.figures.of_estimates import dots
from analysis.statistics import PERCENT
from experiments.output.report import Report, Section
from experiments.rhyme import paper
from experiments.rhyme.patching import NEWLINE, WORD
from experiments.rhyme.view import (
    View,
)
from experiments.study.points import percent

# Each panel's score, the condition that it is taken under, and its name among published figures.
_PANELS: dict[str, tuple[str, dict[str, str], str]] = {
    "Unpatched: clean rhyme": ("baseline_rhymes", {}, "unpatched"),
    "Rhyme word patched": (
        "target_rhymes",
        {"edit": "patch", "position": WORD, "layer": "all"},
        "all_word",
    ),
    "Newline patched": (
        "target_rhymes",
        {"edit": "patch", "position": NEWLINE, "layer": "all"},
        "all_newline",
    ),
}


class Comparison(NamedTuple):
    """The page, and the numbers in its figure."""

    report: Report
    numbers: pd.DataFrame


def report(
    views: Mapping[str, View], overviews: Mapping[str, Report], *, with_parts: bool
) -> Comparison:
    """Compares models by name. With `with_parts`, their parts' reports follow on the same page."""
    figure, numbers = _figure(views)
    findings, sections, pages = [], [figure], {}
    for name, overview in overviews.items():
        routes = [overview.parts[x] for x in ("patching", "circuits") if x in overview.parts]
        sentences = [*overview.findings, *(part.findings[0] for part in routes)]
        findings.append(f"{name}. {' '.join(sentences)}")
        for section in overview.sections:
            sections.append(dataclasses.replace(section, heading=f"{name}: {section.heading}"))
        for part, own in overview.parts.items() if with_parts else ():
            pages[f"{name}-{part}"] = dataclasses.replace(own, title=f"{name}: {own.title}")
    first = next(iter(overviews.values()))
    page = Report(first.title, findings, pd.DataFrame(), sections, None, first.notes, pages)
    return Comparison(page, numbers)


def _figure(views: Mapping[str, View]) -> tuple[Section, pd.DataFrame]:
    """Returns the figure, and its numbers. A model whose patching has not run is left out."""
    panels: dict[str, dict[str, analysis.Estimate]] = {title: {} for title in _PANELS}
    rows = []
    for name, view in views.items():
        for title, (metric, labels, field) in _PANELS.items() if "patching" in view.stored else ():
            found = {
                "ours": analysis.mean_interval(
                    percent(view["patching"][metric], **labels).values, within=PERCENT
                )
            }
            if published := paper.published(view.model):
                found["published"] = analysis.Estimate(
                    *np.array([getattr(published, field), np.nan, np.nan])
                )
            for whose, estimate in found.items():
                panels[title][name if whose == "ours" else f"{name}, published"] = estimate
                rows.append({"model": name, "whose": whose, "measure": title, **estimate._asdict()})
    missing = [name for name, view in views.items() if "patching" not in view.stored]
    text = (
        "Percent of sampled second lines, with 95% intervals over pairs. The patches are at all "
        "layers at once, and count rhymes with the corrupt word. Published figures are Ma and "
        "Rui's, on their five pairs and by their rule, and have no interval here."
    )
    if missing:
        text += f" There is no patching for {', '.join(missing)}."
    figure = dots(panels, "%") if rows else None
    return Section("Where each model keeps its rhyme", text, figure), pd.DataFrame(rows)
