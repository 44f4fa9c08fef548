"""Add the difference between two families' mean states, and see whether the rhyme follows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array, Float

import analysis
import interventions as iv
import llm_jax
from analysis import rhymes
from analysis.figures.of_estimates import curves
from analysis.statistics import NOT_NEGATIVE, PERCENT
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.rhyme import couplets
from experiments.rhyme.bench import Bench, completions
from experiments.rhyme.view import (
    MOVES,
    View,
    by_layer,
    conclude,
    layers_of,
    peak,
    score,
    tested,
)
from experiments.study.points import change, percent
from experiments.study.suite import CannotRunError, Results
from experiments.study.verdicts import Claim
from interventions.extend import BASELINE
from llm_jax.batch import Batch

STRENGTH = 1.5
POSITIONS = {"rhyme word": couplets.rhyme_word_end, "newline": couplets.newline}
_LEAD_UP = {
    "lead_kl": "KL (nats)",
    "lead_high_kl": "KL over 1 (%)",
    "lead_changed": "Likeliest token differs (%)",
}


@dataclasses.dataclass(frozen=True)
class _Family:
    """A rhyme family: a word that stands for it, lines for its mean state, and others to steer."""

    word: str
    train: list[int]
    test: list[int]


def _families(bench: Bench) -> list[_Family]:
    frame = pd.DataFrame({"word": [line.word for line in bench.lines]})
    found = []
    for _, lines in frame.groupby(
        [rhymes.Rule().endings(word)[0] for word in frame.word], sort=False
    ):
        if len(names := np.array(lines.word.unique())) > 1:
            unseen = lines.word.isin(
                names[analysis.held_out(len(names), share=0.4, seed=bench.seed)]
            )
            word = min(names, key=lambda word: len(rhymes.Rule().endings(word)))
            found.append(
                _Family(
                    word,
                    list(lines.index[~unseen]),
                    list(lines.index[unseen])[: bench.protocol.steered],
                )
            )
    if len(found) < 2:
        raise CannotRunError("It needs two rhyme families, with at least two words in each.")
    return found[: bench.protocol.families]


def run(bench: Bench) -> Results:
    """Steers each family's unseen words towards the next family, at each layer and position."""
    families = _families(bench)
    prompts = llm_jax.encode(bench.model, [line.prompt() for line in bench.lines])
    means = _mean_states(bench, prompts, families)
    lines = [line for family in families for line in family.test]
    own = np.repeat(np.arange(len(families)), [len(family.test) for family in families])
    towards = (own + 1) % len(families)
    vectors = means[towards] - means[own]
    edits = []
    for j, (place, position) in enumerate(POSITIONS.items()):
        for i, layer in enumerate(bench.layers):
            direction = iv.per_example(vectors[:, i, j])
            edit = iv.add(
                "resid_post", direction, strength=STRENGTH, layer=layer, position=position
            )
            edits.append(iv.compose(edit, name="steer").labelled(position=place, direction=None))
    how: dict[str, Any] = {"temperature": 0, "samples": 1} if bench.protocol.name == "paper" else {}
    written = bench.write(prompts[lines], edits, **how)
    lead_up = _lead_up(bench, prompts[lines], written, edits)
    about = {
        "example": lines,
        "word": ("example", [bench.lines[line].word for line in lines]),
        "target": ("example", [families[number].word for number in towards]),
        "choosing": ("example", bench.choosing(len(lines))),
    }
    steered = completions(written).assign(lead_up).assign_coords(about)
    return Results({"steering": steered, "regeneration": _regenerate(bench, steered)})


def _mean_states(
    bench: Bench, prompts: llm_jax.Prompts, families: Sequence[_Family]
) -> Float[np.ndarray, "family layer position width"]:
    """Returns each family's mean block output over its training lines, at `POSITIONS`."""
    lines = [line for family in families for line in family.train]
    at = {"layer": bench.layers, "position": list(POSITIONS.values())}
    states = analysis.collect(bench.model, prompts[lines], "resid_post", where=at).activations
    ends = np.cumsum([len(family.train) for family in families])
    return np.array([own.mean(0) for own in np.split(states["resid_post"].values, ends[:-1])])


def _lead(text: str) -> str:
    """Returns a line without its last word."""
    found = [*rhymes.WORD.finditer(text)]
    return text[: found[-1].start()].rstrip() if found else ""


def _divergence(
    output: llm_jax.Output, example: Batch, unedited: llm_jax.Output
) -> dict[str, Array]:
    ours, theirs = (x.log_probs[example.answer.rows] for x in (output, unedited))
    kl = jnp.sum(jnp.exp(theirs) * (theirs - ours), -1)
    values = (kl, kl > 1, ours.argmax(-1) != theirs.argmax(-1))
    return {
        name: jnp.mean(x * 1.0, where=example.answer.real)
        for name, x in zip(_LEAD_UP, values, strict=True)
    }


def _lead_up(
    bench: Bench, prompts: llm_jax.Prompts, written: xr.Dataset, edits: Sequence[iv.Edit]
) -> dict[Any, xr.Variable]:
    """Compares steered and unsteered predictions along the first unsteered sample's lead-up."""
    leads = []
    for text, tokens in zip(
        written.baseline_text.values[:, 0], written.baseline_tokens.values[:, 0], strict=True
    ):
        ids = tokens[tokens >= 0].tolist()
        within = [
            len(bench.model.vocabulary.decode(ids[: n + 1])) <= len(_lead(text))
            for n in range(len(ids))
        ]
        leads.append(ids[: sum(within)])
    forced = llm_jax.encode(bench.model, prompts.strings, answer=[ids or [0] for ids in leads])
    result = bench.sweep(forced, edits, metrics=_divergence)
    has_lead = xr.DataArray([bool(ids) for ids in leads], dims="example")
    return {name: values.variable for name, values in result.where(has_lead).items()}


def _with_hits(scored: xr.Dataset) -> xr.Dataset:
    """Adds `hit`: whether a line ends in the target's family, which includes the target itself."""
    return scored.assign(
        {
            f"{prefix}hit": scored[f"{prefix}target_outcome"].isin(["rhyme", "echo"])
            for prefix in ("", BASELINE)
        }
    )


def _regenerate(bench: Bench, steered: xr.Dataset) -> xr.Dataset:
    """Resamples the last word of the second lines, with line one and the steering gone.

    It takes the unsteered lines, and those steered at each position's best layer.
    """

    def again(texts: xr.DataArray) -> xr.DataArray:
        # A call for each condition, so that they share their random numbers.
        leads = [couplets.HEADER + _lead(text) for text in texts.values.ravel()]
        written = bench.sampled(leads, samples=1, max_tokens=4).baseline_text.values
        return texts.copy(data=written.reshape(texts.shape))

    hits, own = _with_hits(score(steered, bench.rule)).hit, tested(steered)
    best = [
        iv.pick(own.text, position=place, layer=peak(hits, position=place)) for place in POSITIONS
    ]
    found = {
        "regenerated": xr.concat([again(texts) for texts in best], "condition"),
        "baseline_regenerated": again(own.baseline_text),
    }
    return xr.Dataset(found, attrs=steered.attrs).drop_vars(["word", "choosing"])


def report(view: View) -> Report:
    """Tests whether steering moves the rhyme, and whether the words before it lead there."""
    scored, again = _with_hits(view["steering"]), view["regeneration"]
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
        for name, title in _LEAD_UP.items():
            scale, within = (100, NOT_NEGATIVE) if name == "lead_kl" else (1, PERCENT)
            values = percent(tested(scored[name]), **at) / scale
            rows[-1][title] = shown(values.dropna("example"), 2, within)
    measures = {
        "Target rhymes": scored.hit,
        "Own rhymes": scored.rhymes,
        "Lead-up: likeliest token differs": scored.lead_changed,
    }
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
