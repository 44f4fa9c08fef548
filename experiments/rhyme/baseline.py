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
from experiments.rhyme.view import (
    View,
    by_word,
    conclude,
)
from experiments.study.points import percent
from experiments.study.suite import Results
from experiments.study.verdicts import Claim

_SHOWN = 12


def run(bench: Bench) -> Results:
    """Samples second lines for the first lines."""
    lines = bench.lines[: bench.protocol.sampled_lines]
    about = {
        "example": np.arange(len(lines)),
        "word": ("example", [line.word for line in lines]),
        "line": ("example", [line.text for line in lines]),
    }
    sampled = bench.sampled([line.prompt() for line in lines])
    return Results({"baseline": sampled.assign_coords(about)})


def _chance(view: View) -> xr.DataArray:
    """Returns how often each line's word rhymes with what was written for the other lines."""
    scored, rule = view["baseline"], view.rule
    counted = np.where(scored.baseline_stopped | rule.paper, scored.baseline_last_word, "")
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
    own = scored.baseline_rhymes.sum("draw")
    others = np.array([hits[word] for word in scored.word.values]) - own
    return 100 * others / max(counted.size - counted.shape[1], 1)


def report(view: View) -> Report:
    """Tests the rate of rhymes against that of second lines dealt to the wrong first lines."""
    scored = view["baseline"]
    rhymes = scored.baseline_rhymes
    own, chance = by_word(percent(rhymes)), by_word(_chance(view))
    text = "The model rhymes more often than chance."
    claim = Claim(text, {"": own - chance}, above=0, paper=view.published("Rhymes in {unpatched}%"))
    outcomes = {name: by_word(percent(scored.baseline_outcome == name)) for name in OUTCOMES}
    rows = [
        (name, shown(x, within=PERCENT))
        for name, x in (outcomes | {"rhyme by chance": chance}).items()
    ]
    first = scored.isel(draw=0, example=slice(_SHOWN))
    examples = {
        "First line": first.line,
        "Second line": first.baseline_text,
        "Outcome": first.baseline_outcome,
    }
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
    finding = f"The model rhymes in {int(rhymes.sum()):,} of {rhymes.size:,} samples."
    return conclude("Baseline", [finding], [claim], sections)


def rhymes_above_chance(baseline: Report) -> bool:
    """Says whether the other parts can be read as evidence."""
    return baseline.verdicts is not None and baseline.verdicts.verdict[0] == HOLDS
