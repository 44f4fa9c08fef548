"""Whether the model does the task at all, on the held-out sentences."""

import numpy as np
import pandas as pd
import xarray as xr

import interventions as iv
import llm_jax
from analysis.statistics import PERCENT, UNBOUNDED
from experiments.ioi import paper
from experiments.ioi.bench import Bench, published
from experiments.output import wording
from experiments.output.report import Report, Section
from experiments.study.suite import Datasets, Results
from experiments.study.verdicts import Claim, conclude

_SHOWN = 12


def run(bench: Bench) -> Results:
    """Scores each sentence, and the same with three other names."""
    pairs = [one.pair("abc") for one in bench.sentences(bench.protocol.knockouts, "held out")]
    clean, corrupt = llm_jax.encode_pairs(bench.model, pairs)
    ran = bench.run("Running", iv.sweep, clean, reference=corrupt)
    values = {
        "logit_diff": ran.baseline_logit_diff,
        "probability": np.exp(ran.baseline_log_prob),
        "abc_logit_diff": ran.reference_logit_diff,
    }
    texts = {"prompt": [pair.clean for pair in pairs], "answer": [pair.answer for pair in pairs]}
    scores = xr.Dataset(
        {name: ("example", np.asarray(x)) for name, x in values.items()},
        {name: ("example", x) for name, x in texts.items()} | {"example": range(len(pairs))},
    )
    return Results({"behaviour": scores})


def report(datasets: Datasets) -> Report:
    """Reports how clearly the model prefers the indirect object."""
    scores = datasets["behaviour"]
    differences = scores.logit_diff.values
    claims = [
        Claim(
            "The indirect object's logit exceeds the subject's",
            {"": differences},
            above=0,
            within=UNBOUNDED,
            paper=published(datasets, paper.LOGIT_DIFF),
            digits=2,
        ),
        Claim(
            "It does so in over nine sentences of ten (%)",
            {"": 100.0 * (differences > 0)},
            above=90,
            within=PERCENT,
            paper=published(datasets, paper.PREFERS_IO),
        ),
    ]
    theirs = published(datasets, f" Wang et al. have {paper.PROBABILITY}.")
    findings = [
        f"Over {len(differences):,} held-out sentences, the logit difference is "
        f"{wording.shown(differences, 2, UNBOUNDED)}. With three other names in each, it is "
        f"{wording.shown(scores.abc_logit_diff, 2, UNBOUNDED)}.",
        f"The indirect object's probability is "
        f"{wording.shown(100 * scores.probability, 1, PERCENT, '%')}.{theirs}",
    ]
    first = scores.isel(example=slice(_SHOWN))
    shown = [f"{value:+.2f}" for value in first.logit_diff.values]
    table = pd.DataFrame(
        {"prompt": first.prompt, "answer": first.answer, "logit difference": shown}
    )
    return conclude("The task", findings, claims, [Section("Some sentences", "", table=table)])
