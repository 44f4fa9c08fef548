"""Several models' results in one figure, each beside any that were published for it."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

import analysis
from analysis.figures.of_estimates import dots
from analysis.statistics import PERCENT
from experiments.output.report import Section
from experiments.rhyme import paper
from experiments.rhyme.patching import NEWLINE, WORD
from experiments.rhyme.view import View, percent

# Each panel's score, the condition that it is taken under, and its name among published figures.
_PANELS = {
    "Unpatched: clean rhyme": ("rhymes", {"edit": "none"}, "unpatched"),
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


def compare(views: Mapping[str, View]) -> tuple[Section, pd.DataFrame]:
    """Returns the figure, and its numbers. A model whose patching has not run is left out."""
    panels: dict[str, dict[str, analysis.Estimate]] = {title: {} for title in _PANELS}
    rows = []
    for name, view in views.items():
        for title, (score, labels, field) in _PANELS.items() if "patching" in view.stored else ():
            found = {
                "ours": analysis.mean_interval(
                    percent(view["patching"][score], **labels), within=PERCENT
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
    ) + f" There is no patching for {', '.join(missing)}." * bool(missing)
    return Section(
        "Where each model keeps its rhyme", text, dots(panels, "%") if rows else None
    ), pd.DataFrame(rows)
