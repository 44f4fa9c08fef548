"""Section 5.3 and A.9: the angles between probes, and how few dimensions they span."""

import itertools
from collections.abc import Callable

import numpy as np
import pandas as pd

import analysis
from analysis import geometry, pooled
from analysis.effects.claims import Sample
from analysis.statistics import COSINE, PERCENT, Range
from experiments.hrm import paper
from experiments.hrm.probes import COMPARED, paper_steps
from experiments.hrm.view import View
from experiments.output import wording
from experiments.output.report import Section
from experiments.output.wording import number
from experiments.study.verdicts import Claim

_ONE_CLASS = "one class in training"
Statistic = Callable[[np.ndarray], float]


def examine(view: View) -> tuple[list[Claim], list[Section]]:
    """Returns the claims about the four probes' weights, and their tables."""
    refitted, as_paper = view["weights"].direction, view["weights"].paper_direction

    def ours(statistic: Statistic, names: tuple[str, ...], step: int) -> Sample:
        fits = refitted.sel(target=list(names), step=step).values
        return (
            _ONE_CLASS
            if np.isnan(fits).any()
            else pooled.jackknife(np.array([*map(statistic, fits)]))
        )

    def cells(
        statistic: Statistic, names: tuple[str, ...], step: int, digits: int, within: Range
    ) -> dict[str, str]:
        weights = as_paper.sel(target=list(names), step=step).values
        theirs = _ONE_CLASS
        if not np.isnan(weights).any():
            theirs = number(statistic(weights), digits, False)
        test = analysis.compare({"": ours(statistic, names, step)}, within=within).iloc[0]
        form = wording.fixed(digits, signed=False)
        worded = test.reason or wording.estimate(test["mean"], test.low, test.high, form)
        return {"Ours, the paper's way": theirs, "Ours, split by puzzle": worded}

    def cosine(weights: np.ndarray) -> float:
        return geometry.cosines(weights)[0, 1]

    def share(component: int) -> Statistic:
        return lambda weights: 100 * geometry.pca(weights).shares[component]

    pairs = {" and ".join(pair): pair for pair in itertools.combinations(COMPARED, 2)}
    angles = {name: ours(cosine, pair, view.last) for name, pair in pairs.items()}
    claims = [
        Claim(
            "The three violation probes point the same way (cosine).",
            {name: x for name, x in angles.items() if "correct" not in name},
            above=0.5,
            paper="0.67 to 0.73",
            digits=2,
            within=COSINE,
        ),
        Claim(
            "The correctness probe points against them (cosine).",
            {name: x for name, x in angles.items() if "correct" in name},
            below=0,
            paper="-0.55 to -0.59",
            digits=2,
            within=COSINE,
        ),
        Claim(
            "One component holds most of these four probes' variance (%).",
            {"": ours(share(0), COMPARED, view.last)},
            above=50,
            within=PERCENT,
            paper="76.9",
        ),
    ]
    cosines = [
        {"Probes": name, "Paper": paper.COSINES[pair]} | cells(cosine, pair, view.last, 2, COSINE)
        for name, pair in pairs.items()
    ]
    published = {view.scaled(step): shares for step, shares in paper.PROBE_PCA.items()}
    spans = [
        {"Step": step, "Component": n + 1, "Paper": published[step][n]}
        | cells(share(n), COMPARED, step, 1, PERCENT)
        for step in paper_steps(view)
        for n in range(3)
    ]
    sections = [
        Section(
            "Cosines between probes (Table 5)",
            "At the last step. Intervals are jackknives: the probes are fitted again without each "
            "tenth of the training puzzles in turn. The paper's way is one fit, and has none.",
            table=pd.DataFrame(cosines),
        ),
        Section(
            "Components of the four probes (A.9)",
            "Percent of the variance. Any four centred vectors span at most three dimensions, so "
            "that three components hold it all is no finding.",
            table=pd.DataFrame(spans),
        ),
    ]
    return claims, sections
