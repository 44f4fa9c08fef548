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
from experiments.rhyme.circuits import HEADS, MLPS, PLACES, RANDOM, claimed_size, ranked
from experiments.rhyme.patching import LAST, NEWLINE, WORD
from experiments.rhyme.view import (
    MARGIN,
    MOVES,
    View,
    conclude,
    has,
)
from experiments.study.points import change
from experiments.study.verdicts import Claim

_LISTED = 5


def report(view: View) -> Report:
    """Tests the chosen heads and MLPs on pairs that played no part in choosing them."""
    sampled, exact, ranks = view["circuits"], view["circuits_exact"], view["ranks"]
    # Each panel's result, its metric, and the place that is patched.
    measures = {
        "Newline, sampled": (sampled, "target_rhymes", NEWLINE),
        "Newline, exact": (exact, "target_family", NEWLINE),
        "Before the rhyme, exact": (exact, "target_family", LAST),
        "Read at the rhyme word, sampled": (sampled, "target_rhymes", WORD),
        "Read at the rhyme word, exact": (exact, "target_family", WORD),
    }
    measures = {title: x for title, x in measures.items() if has(x[0], position=x[2])}

    def sizes(result: xr.Dataset, **labels: str) -> list[int]:
        return sorted(set(iv.pick(result.k, **labels).values.tolist()))

    k = claimed_size(sizes(exact, edit=MLPS))

    def effect(title: str, edit: str, k: int = k) -> xr.DataArray:
        result, metric, place = measures[title]
        return change(result, metric, edit=edit, position=place, k=k)

    def lead(title: str, edit: str, control: str) -> dict[str, xr.DataArray]:
        return {"": effect(title, edit) - effect(title, control)}

    newline, last = next(iter(measures)), "Before the rhyme, exact"
    how = "" if "sampled" in newline else " (exact)"
    claims = [
        Claim(
            f"At the newline, the top {k} heads bring on the corrupt rhyme more than random "
            f"ones{how}.",
            lead(newline, HEADS, RANDOM),
            **MOVES,
        ),
        Claim(
            f"At the newline, the {k} heads that attend most to the rhyme word bring it on{how}.",
            {"": effect(newline, "heads by attention")},
            **MOVES,
            paper=view.published("5 heads reach {five_heads}%"),
        ),
        Claim(
            f"The top heads at the newline read it straight from the rhyme word{how}.",
            {"": effect(newline, "path")},
            **MOVES,
        ),
        Claim(
            f"At the newline, the top {k} MLPs bring it on{how}.",
            {"": effect(newline, MLPS)},
            **MOVES,
        ),
        Claim(
            f"Before the rhyme, the top {k} heads raise its probability more than random ones.",
            lead(last, HEADS, RANDOM),
            **MOVES,
        ),
        Claim(
            "The top heads before the rhyme read it straight from the rhyme word.",
            {"": effect(last, "path")},
            **MOVES,
        ),
    ]
    if (read := "Read at the rhyme word, sampled") in measures:
        text = f"If those {k} read the corrupt word, it is rhymed with more than if random ones do."
        claims.append(Claim(text, lead(read, HEADS, RANDOM), **MOVES))
    panels = {}
    for title, (result, metric, place) in measures.items():
        ceiling = change(result, metric, edit="corrupt").mean()
        lines: dict[str, Curve | float] = {"Ceiling: corrupt run": float(ceiling)}
        for edit in map(str, dict.fromkeys(iv.pick(result.edit, position=place).values)):
            own = sizes(result, edit=edit, position=place)
            changes = np.array([effect(title, edit, size) for size in own])
            lines[edit] = Curve(own, *mean_interval(changes, within=POINTS))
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
            "Under 'Read at the rhyme word', the top heads before the rhyme get the corrupt word's "
            "keys and values for all of line two, and so does any head that shares them. Random "
            "heads are others from the same layers.",
            curves(panels, "k", "Change (points)"),
        ),
    ]
    tops = []
    for place in PLACES:
        alone = change(exact, "target_family", edit=HEADS, position=place, k=1).mean()
        head = "L{}H{}".format(*ranked(ranks.effect.sel(position=place))[0])
        found = f"{head}, worth {alone:+.1f} points on the test pairs" if alone > MARGIN else "none"
        tops.append(f"Head that carries the rhyme alone ({place}): {found}.")
    return conclude("Circuits", [" ".join(tops)], claims, sections)
