"""Does the model rhyme at all? Nothing else means anything unless it does."""

import numpy as np
import pandas as pd
import xarray as xr

from analysis.effects.claims import HOLDS
from analysis.rhymes import OUTCOMES
from analysis.statistics import PERCENT
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.rhyme.bench import Bench
from experiments.rhyme.view import View, by_word, conclude, percent
from experiments.study.verdicts import Claim

_SHOWN = 12


def run(bench: Bench) -> dict[str, xr.Dataset]:
    """Samples second lines for every first line."""
    about = {
        "example": np.arange(len(bench.lines)),
        "word": ("example", [line.word for line in bench.lines]),
        "line": ("example", [line.text for line in bench.lines]),
    }
    return {"baseline": bench.sampled([line.prompt() for line in bench.lines]).assign_coords(about)}


def _chance(view: View) -> np.ndarray:
    """Returns how often each line's word rhymes with what was written for the other lines."""
    scored, rule = view["baseline"].isel(condition=0), view.rule
    counted = np.where(scored.stopped | rule.paper, scored.last_word, "")
    totals = pd.Series(counted.ravel()).value_counts().drop("", errors="ignore")
    by_ending: dict[str, set[str]] = {}
    for last in totals.index:
        for ending in rule.endings(last):
            by_ending.setdefault(ending, set()).add(last)
    hits = {
        word: totals[
            [
                x
                for x in set().union(*(by_ending.get(e, ()) for e in rule.endings(word)))
                if rule.outcome(word, x) == "rhyme"
            ]
        ].sum()
        for word in set(scored.word.values)
    }
    others = (
        np.array([hits[word] for word in scored.word.values]) - scored.rhymes.sum("draw").values
    )
    return 100 * others / max(counted.size - counted.shape[1], 1)


def report(view: View) -> Report:
    """Tests the rate of rhymes against that of second lines dealt to the wrong first lines."""
    scored = view["baseline"]

    def rate(values: np.ndarray) -> np.ndarray:
        return by_word(values, scored.rhymes)

    own, chance = rate(percent(scored.rhymes, edit="none")), rate(_chance(view))
    text = "The model rhymes more often than chance."
    claim = Claim(text, {"": own - chance}, above=0, paper=view.published("Rhymes in {unpatched}%"))
    outcomes = {name: rate(percent(scored.outcome == name, edit="none")) for name in OUTCOMES}
    rows = [
        (name, shown(x, within=PERCENT))
        for name, x in (outcomes | {"rhyme by chance": chance}).items()
    ]
    first = scored.isel(condition=0, draw=0, example=slice(_SHOWN))
    examples = {"First line": first.line, "Second line": first.text, "Outcome": first.outcome}
    sections = [
        Section(
            "Outcomes",
            "The unit is the rhyme word. Chance is how often a word rhymes with the second lines "
            "that were written for other first lines. A line is unfinished if it has no word, or "
            "runs to the limit of tokens.",
            table=pd.DataFrame(rows, columns=["Outcome", "Share (%)"]),
        ),
        Section("The first samples", "As the model wrote them.", table=pd.DataFrame(examples)),
    ]
    finding = f"The model rhymes in {int(scored.rhymes.sum()):,} of {scored.rhymes.size:,} samples."
    return conclude("Baseline", [finding], [claim], sections)


def rhymes_above_chance(baseline: Report) -> bool:
    """Says whether the other parts can be read as evidence."""
    return baseline.verdicts is not None and baseline.verdicts.verdict[0] == HOLDS
