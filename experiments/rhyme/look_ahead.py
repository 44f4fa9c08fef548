"""How far ahead can any token be read, in general text? This is the yardstick for the rhyme."""

import collections
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import analysis
import llm_jax
from analysis.figures.of_estimates import curves
from analysis.statistics import PERCENT
from experiments.cli import terminal
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.rhyme.bench import PROBE, Bench, along_condition
from experiments.rhyme.view import (
    View,
    by_layer,
    conclude,
    peak,
    tested,
)
from experiments.study.points import percent
from experiments.study.suite import CannotRunError, Results
from experiments.study.verdicts import Claim

AHEAD = (1, 2, 3, 8)
# A probe chooses among the commonest tokens of training. Any other token is a miss.
MOST_CLASSES = 2000
_GUESSES = ("linear", "skip-bigram", "unigram")


def run(bench: Bench) -> Results:
    """Fits a probe for the token k ahead, at each layer, on the model's own greedy text."""
    if len(bench.passages) < 5:
        raise CannotRunError(f"It needs 5 passages, and has {len(bench.passages)}.")
    count, openings = bench.protocol.continued, llm_jax.encode(bench.model, bench.passages)
    options: dict[str, Any] = {"temperature": 0, "samples": 1, "stop": (), "stop_at_eos": False}
    written = bench.write(openings, max_tokens=count, **options).baseline_tokens.values[:, 0]
    ids = [[*opening, *more] for opening, more in zip(openings.ids, written.tolist(), strict=True)]
    # From the opening's last token on, all that follows is the model's own.
    tokens, length = np.array([row[-count - 1 :] for row in ids]), count + 1 - max(AHEAD)
    test = analysis.held_out(len(ids), share=0.4, seed=bench.seed)
    common = np.array(
        [token for token, _ in collections.Counter(tokens[~test].ravel()).most_common(MOST_CLASSES)]
    )
    class_of = np.full(bench.model.config.vocab, -1)
    class_of[common] = np.arange(len(common))
    truth = {k: tokens[:, k:][:, :length] for k in AHEAD}
    if len(common) < 2:
        raise CannotRunError("The model's greedy text has only one token.")

    guesses: list[tuple[str, int | str, int, np.ndarray]] = []
    with terminal.spinner("Fitting probes"):
        where = {"layer": bench.layers, "position": slice(-count - 1, -max(AHEAD))}
        prompts = llm_jax.encode(bench.model, ids)
        kept = analysis.collect(bench.model, prompts, "resid_post", where=where).activations[
            "resid_post"
        ]
        targets = {str(k): class_of[values][:, None] for k, values in truth.items()}
        for layer in bench.layers:
            states = kept.at([layer])
            probes = analysis.fit_probes(states, targets, ~test, PROBE, seed=bench.seed)
            guesses += [
                ("linear", layer, k, common[probes.top(states, str(k), 5, test)[:, 0]])
                for k in AHEAD
            ]
    for k in AHEAD:
        following = _skip_bigrams(tokens[~test, :length], truth[k][~test], common[:5].tolist())
        ranked = np.array([[following[token] for token in row] for row in tokens[test, :length]])
        guesses += [("skip-bigram", "", k, ranked), ("unigram", "", k, common[None, None, :5])]
    hits = [found == truth[k][test][..., None] for _, _, k, found in guesses]
    axes = ("example", "condition")
    scores = {
        "top_1": (axes, np.stack([hit[..., 0].mean(1) for hit in hits], 1)),
        "top_5": (axes, np.stack([hit.any(-1).mean(1) for hit in hits], 1)),
    }
    labels = [
        {"edit": "none", "site": "resid_post", "probe": p, "layer": n, "k": k}
        for p, n, k, _ in guesses
    ]
    about = {
        "example": np.flatnonzero(test),
        "choosing": ("example", bench.choosing(int(test.sum()))),
    }
    return Results({"look_ahead": xr.Dataset(scores, along_condition(labels) | about)})


def _skip_bigrams(now: np.ndarray, later: np.ndarray, common: list[int]) -> dict[int, list[int]]:
    """Returns the tokens that most often follow each token, filled up with common ones."""
    following: dict[Any, list[int]] = collections.defaultdict(lambda: common)
    counts = pd.DataFrame({"now": now.ravel(), "later": later.ravel()}).value_counts().reset_index()
    for token, rows in counts.groupby("now"):
        following[token] = list(dict.fromkeys([*rows.later, *common]))[: len(common)]
    return following


def report(view: View) -> Report:
    """Tests the probes against what the current token alone predicts."""
    scored = view["look_ahead"]
    best = {k: peak(scored.top_5, probe="linear", k=k) for k in AHEAD}

    def at_peak(score: str, probe: str, k: int) -> xr.DataArray:
        return percent(
            tested(scored[score]), probe=probe, k=k, layer=best[k] if probe == "linear" else ""
        )

    claims = [
        Claim(
            f"A probe reads the token {k} ahead better than both baselines (top-5).",
            {
                name: at_peak("top_5", "linear", k) - at_peak("top_5", name, k)
                for name in _GUESSES[1:]
            },
            above=0,
            paper=view.published(f"Reaches {{ahead[{AHEAD.index(k)}]}}%"),
        )
        for k in AHEAD
    ]
    panels = {
        title: {f"k = {k}": by_layer(scored[score], probe="linear", k=k) for k in AHEAD}
        for score, title in (("top_1", "Top-1"), ("top_5", "Top-5"))
    }
    rows = [
        {"k": k, "Guess": f"linear, layer {best[k]}" if probe == "linear" else probe}
        | {f"Top-{n}": shown(at_peak(f"top_{n}", probe, k), within=PERCENT) for n in (1, 5)}
        for k in AHEAD
        for probe in _GUESSES
    ]
    text = (
        "The unigram always guesses the commonest tokens. The skip-bigram guesses those that most "
        "often came k after the current one. The unit is the passage, and the table's layers are "
        "chosen on other passages. Greedy text repeats itself, which helps every guess."
    )
    finding = f"Look-ahead probes were scored on {scored.sizes['example']} held-out passages."
    sections = [Section("By layer", text, curves(panels, "Layer", "%"), table=pd.DataFrame(rows))]
    return conclude("Look-ahead on general text", [finding], claims, sections)
