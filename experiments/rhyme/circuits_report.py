"""The report of the circuits part."""

import numpy as np
import pandas as pd
import xarray as xr

import interventions as iv
from analysis import mean_interval
from analysis.figures.of_estimates import curves, matrices
from analysis.figures.panels import Curve
from analysis.statistics import POINTS
from experiments.output.report import Report, Section
from experiments.output.wording import number
from experiments.rhyme.circuits import LAST, NEWLINE, PLACES, ranked
from experiments.rhyme.view import (
    MARGIN,
    MOVES,
    View,
    conclude,
)
from experiments.study.points import change
from experiments.study.verdicts import Claim

_LISTED, _CLAIMED = 5, 5


def report(view: View) -> Report:
    """Tests the chosen heads and MLPs on pairs that played no part in choosing them."""
    sampled, exact, ranks = view["circuits"], view["circuits_exact"], view["ranks"]
    # Each panel's result, its metric, and the place that is patched.
    measures = {
        "Newline, sampled": (sampled, "target_rhymes", NEWLINE),
        "Newline, exact": (exact, "target_family", NEWLINE),
        "Before the rhyme, exact": (exact, "target_family", LAST),
    }

    def sizes(edit: str) -> list[int]:
        return sorted(set(iv.pick(exact.k, edit=edit).values.tolist()))

    k = max(k for k in sizes("MLPs by effect") if k <= _CLAIMED)

    def effect(title: str, edit: str, k: int = k) -> xr.DataArray:
        result, metric, place = measures[title]
        return change(result, metric, edit=edit, position=place, k=k)

    def lead(title: str, edit: str, control: str) -> dict[str, xr.DataArray]:
        return {"": effect(title, edit) - effect(title, control)}

    newline, _, last = measures
    claims = [
        Claim(
            f"At the newline, the top {k} heads bring on the corrupt rhyme more than random ones.",
            lead(newline, "heads by effect", "random heads"),
            **MOVES,
        ),
        Claim(
            f"At the newline, the {k} heads that attend most to the rhyme word bring it on.",
            {"": effect(newline, "heads by attention")},
            **MOVES,
            paper=view.published("5 heads reach {five_heads}%"),
        ),
        Claim(
            "The top heads at the newline read it straight from the rhyme word.",
            {"": effect(newline, "path")},
            **MOVES,
        ),
        Claim(
            f"At the newline, the top {k} MLPs bring it on.",
            {"": effect(newline, "MLPs by effect")},
            **MOVES,
        ),
        Claim(
            f"Before the rhyme, the top {k} heads raise its probability more than random ones.",
            lead(last, "heads by effect", "random heads"),
            **MOVES,
        ),
        Claim(
            "The top heads before the rhyme read it straight from the rhyme word.",
            {"": effect(last, "path")},
            **MOVES,
        ),
    ]
    edits = [str(edit) for edit in dict.fromkeys(exact.edit.values) if edit != "corrupt"]
    panels = {}
    for title, (result, metric, _) in measures.items():
        ceiling = change(result, metric, edit="corrupt").mean()
        lines = {"Ceiling: corrupt run": Curve(sizes("path"), np.full(len(sizes("path")), ceiling))}
        for edit in edits:
            changes = np.array([effect(title, edit, size) for size in sizes(edit)])
            lines[edit] = Curve(sizes(edit), *mean_interval(changes, within=POINTS))
        panels[title] = lines
    rows = [
        {
            "Position": place,
            "Ranked by": measure,
            "Head": "L{}H{}".format(*head),
            "Effect (points)": number(float(ranks.effect.sel(position=place)[head]), 2),
            "Attention to the rhyme word": number(
                float(ranks.attention.sel(position=place)[head]), 2, False
            ),
        }
        for place in PLACES
        for measure in ("effect", "attention")
        for head in ranked(ranks[measure].sel(position=place))[:_LISTED]
    ]
    effects = {place.capitalize(): ranks.effect.sel(position=place).values for place in PLACES}
    sections = [
        Section(
            "Single heads",
            "The change in the corrupt family's probability when one head gives its corrupt output "
            "at one position. These pairs did the choosing, so the largest effects are overstated.",
            matrices(effects, "Head", "Layer", "Change (points)"),
            table=pd.DataFrame(rows),
        ),
        Section(
            "The top k together",
            f"On {exact.sizes['example']} other pairs. A path patch changes only the keys and "
            "values that the top heads read at the rhyme word, and holds all else that they see. "
            "Random heads are others from the same layers.",
            curves(panels, "k", "Change (points)"),
        ),
    ]
    tops = []
    for place in PLACES:
        alone = change(exact, "target_family", edit="heads by effect", position=place, k=1).mean()
        head = "L{}H{}".format(*ranked(ranks.effect.sel(position=place))[0])
        found = f"{head}, worth {alone:+.1f} points on the test pairs" if alone > MARGIN else "none"
        tops.append(f"Head that carries the rhyme alone ({place}): {found}.")
    return conclude("Circuits", [" ".join(tops)], claims, sections)
