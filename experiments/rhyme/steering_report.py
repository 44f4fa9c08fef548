"""The report of the steering part."""

import pandas as pd

from analysis.figures.of_estimates import curves
from analysis.statistics import NOT_NEGATIVE, PERCENT
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.rhyme.steering import LEAD_UP, POSITIONS, STRENGTH, with_hits
from experiments.rhyme.view import MOVES, View, by_layer, conclude, layers_of, only_confirms, tested
from experiments.study.points import change, percent
from experiments.study.verdicts import Claim


def report(view: View) -> Report:
    """Tests whether steering moves the rhyme, and whether the words before it lead there."""
    scored, again = with_hits(view["steering"]), view["regeneration"]
    best = {place: layers_of(again, position=place)[0] for place in POSITIONS}
    moves = {
        place: change(tested(scored), "hit", position=place, layer=layer)
        for place, layer in best.items()
    }
    claims, rows, published = [], [], view.published("Reaches {steered_newline}%")
    for place, layer in best.items():
        at = {"position": place, "layer": layer}
        moved, led = moves[place], change(again, "in_target", position=place)
        claims += [
            Claim(
                f"Steering at the {place} brings on the target rhyme.",
                {"": moved},
                **MOVES,
                paper=published if place == "newline" else "",
            ),
            Claim(
                f"Steered at the {place}, the words before the rhyme lead to it by themselves.",
                {"": led},
                **MOVES,
            ),
        ]
        rows.append(
            {
                "Position": place,
                "Layer": layer,
                "Target rhymes (points)": shown(moved),
                "Regenerated (points)": shown(led),
            }
        )
        for name, title in LEAD_UP.items():
            scale, within = (100, NOT_NEGATIVE) if name == "lead_kl" else (1, PERCENT)
            values = percent(tested(scored[name]), **at) / scale
            rows[-1][title] = shown(values.dropna("example"), 2, within)
    measures = {
        "Target rhymes": scored.hit,
        "Own rhymes": scored.rhymes,
        "Lead-up: likeliest token differs": scored.lead_changed,
    }
    if only_confirms(scored):
        exact = view["steering_exact"]
        measures = {"Exact: target family": exact.target_family, "Own family": exact.word_family}
        for place, layer in best.items():
            raised = change(tested(exact), "target_family", position=place, layer=layer)
            text = f"Steering at the {place} raises the target family's probability."
            claims.append(Claim(text, {"": raised}, **MOVES))
    panels = {
        title: {place: by_layer(x, position=place) for place in POSITIONS}
        for title, x in measures.items()
    }
    text = (
        f"{STRENGTH} times the difference between two families' mean states is added to one "
        "block's output, at one position. The steered lines end in words that did not make the "
        "means. The lead-up is line two without its last word: steered and unsteered predictions "
        "are compared along the unsteered one. To regenerate, line one is removed and the last "
        "word is sampled again. The table's layers are chosen on other lines."
    )
    finding = "Steering changes the target rhyme by " + ", and ".join(
        f"{moved.mean():+.1f} points at the {place}" for place, moved in moves.items()
    )
    sections = [
        Section(
            "By layer and position", text, curves(panels, "Layer", "%"), table=pd.DataFrame(rows)
        )
    ]
    return conclude("Steering", [f"{finding}."], claims, sections)
