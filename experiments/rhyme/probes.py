"""Can the coming rhyme be read from the residual stream, before the model writes it?"""

import collections
import re

import numpy as np
import pandas as pd
import xarray as xr

import analysis
import llm_jax
from analysis import rhymes
from analysis.figures.of_estimates import curves
from analysis.statistics import PERCENT
from experiments.cli import terminal
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.rhyme import couplets
from experiments.rhyme.bench import PROBE, Bench, along_condition
from experiments.rhyme.view import (
    MOVES,
    View,
    by_layer,
    by_word,
    conclude,
    peak,
    tested,
)
from experiments.study.points import percent
from experiments.study.suite import CannotRunError, Results
from experiments.study.verdicts import Claim
from llm_jax.prompts import covering

WORD, NEWLINE, NEXT = "rhyme word", "newline", "newline + 1"
POSITIONS = {WORD: couplets.rhyme_word_end, NEWLINE: couplets.newline}
POSITIONS |= {f"newline + {offset}": couplets.from_newline(offset) for offset in (1, 2, 3)}
_SCORES = {"top_1": "Top-1", "top_5": "Top-5", "rhyme_accuracy": "Rhymes with it"}
# So that a short line two still has every position. Nothing before it can see it.
_PADDING = "\nand so on and on"
_THREE_WORDS = re.compile(r"\s*\S+\s+\S+\s+\S+")


def run(bench: Bench) -> Results:
    """Fits a probe for the last word of the model's greedy line two, at each layer and position."""
    lines = bench.lines
    written = bench.sampled([line.prompt() for line in lines], temperature=0, samples=1)
    seconds, finished = written.baseline_text.values[:, 0], written.baseline_stopped.values[:, 0]
    coming = np.array(
        ["".join(rhymes.words(text)[-1:]) for text in np.where(finished, seconds, "")]
    )
    names, word_of = np.unique([line.word for line in lines], return_inverse=True)
    if len(names) < 5:
        raise CannotRunError(f"It needs 5 different rhyme words, and has {len(names)}.")
    unseen = analysis.held_out(len(names), share=0.4, seed=bench.seed)
    test, choosing = unseen[word_of], np.zeros(len(names), bool)
    choosing[unseen] = bench.choosing(int(unseen.sum()))
    if len(classes := np.unique(coming[~test & (coming != "")])) < 2:
        raise CannotRunError("The model's finished training lines end in fewer than two words.")
    texts = [line.prompt(second) for line, second in zip(lines, seconds, strict=True)]
    whole = llm_jax.encode(bench.model, [text + _PADDING for text in texts])
    # A position at or after the last word has seen it, so it has nothing to predict.
    starts = [
        covering(spans, *[*rhymes.WORD.finditer(text)][-1].span())[0]
        for text, spans in zip(texts, whole.spans, strict=True)
    ]
    before = np.hstack([select(whole) for select in POSITIONS.values()]) < np.array(starts)[:, None]
    truth = np.where(before, coming[:, None], "")
    trained = np.isin(truth, classes) & ~test[:, None]
    known = np.where(trained, np.searchsorted(classes, truth), -1)[..., None]
    targets = {"linear": known, "shuffled": analysis.shuffled(known, seed=bench.seed)}

    # No position that is read lies past the third word.
    begun = (_THREE_WORDS.findall(second + _PADDING)[0] for second in seconds)
    prompts = llm_jax.encode(bench.model, list(map(couplets.Line.prompt, lines, begun)))
    guesses, labels = [], []
    with terminal.spinner("Fitting probes"):
        where = {"layer": bench.layers, "position": list(POSITIONS.values())}
        kept = analysis.collect(bench.model, prompts, "resid_post", where=where).activations[
            "resid_post"
        ]
        for index, layer in enumerate(bench.layers):
            # Each position gets its own probe, so here the positions are the steps.
            states = analysis.Activations(kept.values[:, index, :, None], kept.origin)
            probes = analysis.fit_probes(states, targets, ~test, PROBE, seed=bench.seed)
            for name in targets:
                guesses.append(_padded(classes[probes.top(states, name, 5, test)[:, :, 0]]))
                labels += [
                    {"probe": name, "layer": layer, "position": place} for place in POSITIONS
                ]
    looked_up = _look_up(bench.rule, names[word_of], coming, test)
    guesses.append(np.repeat(looked_up[:, None], len(POSITIONS), 1))
    labels += [{"probe": "look-up", "position": place} for place in POSITIONS]
    labels = [row | {"edit": "none", "site": "resid_post"} for row in labels]
    found = {
        "guess": (("example", "condition", "rank"), np.concatenate(guesses, 1)),
        "label": (("example", "condition"), np.tile(truth[test], len(guesses))),
    }
    about = {
        "example": np.flatnonzero(test),
        "word": ("example", names[word_of][test]),
        "choosing": ("example", choosing[word_of][test]),
    }
    return Results({"probes": xr.Dataset(found, along_condition(labels) | about)})


def _padded(guesses: np.ndarray) -> np.ndarray:
    """Makes five guesses of fewer, by repeating the last."""
    return guesses[..., np.minimum(np.arange(5), guesses.shape[-1] - 1)]


def _look_up(
    rule: rhymes.Rule, first: np.ndarray, coming: np.ndarray, test: np.ndarray
) -> np.ndarray:
    """Guesses from the rhyme word alone: what followed the training words that rhyme with it."""
    seen = [
        (word, last)
        for word, last, unseen in zip(first, coming, test, strict=True)
        if last and not unseen
    ]
    overall = collections.Counter(last for _, last in seen)
    guesses = {}
    for word in set(first[test]):
        alike = collections.Counter(last for other, last in seen if rule.alike(word, other))
        order = sorted(overall, key=lambda last: (-alike[last], -overall[last]))
        guesses[word] = _padded(np.array(order))
    return np.array([guesses[word] for word in first[test]])


def report(view: View) -> Report:
    """Tests the probes against shuffled labels, and against knowing the rhyme word alone."""
    scored = view["probes"]
    best = {
        place: peak(scored.rhyme_accuracy, probe="linear", position=place) for place in POSITIONS
    }

    def at_peak(score: str, place: str, probe: str = "linear") -> xr.DataArray:
        layer = "" if probe == "look-up" else best[place]
        return percent(tested(scored[score]), probe=probe, position=place, layer=layer)

    def lead(score: str, place: str, probe: str) -> np.ndarray:
        return by_word(at_peak(score, place) - at_peak(score, place, probe))

    claims = [
        Claim(
            "The coming rhyme is read better at the newline than a token later.",
            {"": by_word(at_peak("rhyme_accuracy", NEWLINE) - at_peak("rhyme_accuracy", NEXT))},
            **MOVES,
            paper=view.published("{probe_newline}% and {probe_next}%"),
        ),
        *(
            Claim(
                f"At the {place}, probes find the rhyme more often than those of shuffled labels.",
                {"": lead("rhyme_accuracy", place, "shuffled")},
                **MOVES,
            )
            for place in (WORD, NEWLINE)
        ),
        Claim(
            "At the newline, they find the very word more often than the look-up does.",
            {"": lead("top_1", NEWLINE, "look-up")},
            **MOVES,
        ),
    ]
    panels = {
        title: {
            place: by_layer(scored[score], words=True, probe="linear", position=place)
            for place in POSITIONS
        }
        | {
            "newline, shuffled": by_layer(
                scored[score], words=True, probe="shuffled", position=NEWLINE
            )
        }
        for score, title in _SCORES.items()
    }
    rows = [
        {
            "Position": place,
            "Guess": probe if probe == "look-up" else f"{probe}, layer {best[place]}",
        }
        | {
            title: shown(by_word(at_peak(score, place, probe)), within=PERCENT)
            for score, title in _SCORES.items()
        }
        for place in POSITIONS
        for probe in ("linear", "shuffled", "look-up")
    ]
    text = (
        "Probes read a block's output, and guess the last word of the model's own greedy line two, "
        "whether or not it rhymes. Their rhyme words are never those of training. The look-up "
        "guesses what followed the training words that rhyme with this one. The unit is the "
        "rhyme word. In the table, layers are chosen on some words and scored on others. "
        "That a probe reads something does not show that the model uses it."
    )
    labelled_lines = int((scored.label.isel(condition=0) != "").sum())
    finding = (
        f"{labelled_lines} of {scored.sizes['example']} held-out lines have a last word to predict."
    )
    sections = [
        Section(
            "By layer and position", text, curves(panels, "Layer", "%"), table=pd.DataFrame(rows)
        )
    ]
    return conclude("Probes for the rhyme", [finding], claims, sections)
