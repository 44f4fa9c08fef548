"""The report of the circuits part."""

import numpy as np
import pandas as pd
import xarray as xr

from analysis import mean_interval
from analysis.figures.of_estimates import curves, matrices
from analysis.figures.panels import Curve
from analysis.statistics import POINTS
from experiments.output.report import Report, Section
from experiments.output.wording import number
from experiments.rhyme.circuits import LAST, NEWLINE, PLACES, ranked
from experiments.rhyme.view import MARGIN, MOVES, View, conclude, gain, where
from experiments.study.verdicts import Claim

_LISTED, _CLAIMED = 5, 5


def report(view: View) -> Report:
    """Tests the chosen heads and MLPs on pairs that played no part in choosing them."""
    rate, exact, ranks = (
        view["circuits"].target_rhymes,
        view["circuits_exact"].target_family,
        view["ranks"],
    )
    measures = {
        "Newline, sampled": (rate, NEWLINE),
        "Newline, exact": (exact, NEWLINE),
        "Before the rhyme, exact": (exact, LAST),
    }

    def counts(values: xr.DataArray, edit: str) -> list[int]:
        return sorted({int(k) for k in values.k.values[where(values, {"edit": edit})]})

    k = max(k for k in counts(exact, "MLPs by effect") if k <= _CLAIMED)

    def effect(title: str, edit: str, k: int = k) -> np.ndarray:
        values, place = measures[title]
        return gain(values, edit=edit, position=place, k=k)

    def lead(title: str, edit: str, control: str) -> dict[str, np.ndarray]:
        return {"": effect(title, edit) - effect(title, control)}

    sampled, _, last = measures
    claims = [
        Claim(
            f"At the newline, the top {k} heads bring on the corrupt rhyme more than random ones.",
            lead(sampled, "heads by effect", "random heads"),
            **MOVES,
        ),
        Claim(
            f"At the newline, the {k} heads that attend most to the rhyme word bring it on.",
            {"": effect(sampled, "heads by attention")},
            **MOVES,
            paper=view.published("5 heads reach {five_heads}%"),
        ),
        Claim(
            "The top heads at the newline read it straight from the rhyme word.",
            {"": effect(sampled, "path")},
            **MOVES,
        ),
        Claim(
            f"At the newline, the top {k} MLPs bring it on.",
            {"": effect(sampled, "MLPs by effect")},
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
    edits = [
        str(edit) for edit in dict.fromkeys(exact.edit.values) if edit not in ("none", "corrupt")
    ]
    panels = {}
    for title, (values, _) in measures.items():
        steps = counts(values, "path")
        ceiling = Curve(steps, [gain(values, edit="corrupt").mean()] * len(steps))
        panels[title] = {"Ceiling: corrupt run": ceiling} | {
            edit: Curve(
                ks, *mean_interval(np.array([effect(title, edit, k) for k in ks]), within=POINTS)
            )
            for edit in edits
            if (ks := counts(values, edit))
        }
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
            f"On {rate.sizes['example']} other pairs. A path patch changes only the keys and "
            "values that the top heads read at the rhyme word, and holds all else that they see. "
            "Random heads are others from the same layers.",
            curves(panels, "k", "Change (points)"),
        ),
    ]
    tops = []
    for place in PLACES:
        alone = gain(exact, edit="heads by effect", position=place, k=1).mean()
        head = "L{}H{}".format(*ranked(ranks.effect.sel(position=place))[0])
        found = f"{head}, worth {alone:+.1f} points on the test pairs" if alone > MARGIN else "none"
        tops.append(f"Head that carries the rhyme alone ({place}): {found}.")
    return conclude("Circuits", [" ".join(tops)], claims, sections)
