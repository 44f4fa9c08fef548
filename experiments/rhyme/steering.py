"""Add the difference between two families' mean states, and see whether the rhyme follows."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Array

import analysis
import interventions as iv
import llm_jax
from analysis import rhymes
from analysis.figures.of_estimates import curves
from analysis.statistics import NOT_NEGATIVE, PERCENT
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.rhyme import couplets
from experiments.rhyme.bench import Bench, Condition, completions, labelled, with_baseline
from experiments.rhyme.view import MOVES, View, conclude, gain, peak, percent, score, tested, where
from experiments.study.verdicts import CannotRunError, Claim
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
    """A word that stands for it, the lines that give its mean state, and others to steer."""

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


def run(bench: Bench) -> dict[str, xr.Dataset]:
    """Steers each family's unseen words towards the next family, at each layer and position."""
    families, model = _families(bench), bench.model
    prompts = llm_jax.encode(model, [line.prompt() for line in bench.lines])
    at = {"layer": bench.layers, "position": list(POSITIONS.values())}
    means = [
        analysis.collect(model, prompts[family.train], "resid_post", where=at)
        .activations["resid_post"]
        .values.mean(0)
        for family in families
    ]
    how: dict[str, Any] = {"temperature": 0, "samples": 1} if bench.protocol.name == "paper" else {}
    parts = []
    for number, family in enumerate(families):
        towards = (number + 1) % len(families)
        vectors, own = np.asarray(means[towards] - means[number]), prompts[family.test]
        conditions = [
            Condition(
                iv.add(
                    "resid_post", vectors[i, j], strength=STRENGTH, layer=layer, position=select
                ),
                {"edit": "steer", "site": "resid_post", "layer": layer, "position": place},
            )
            for j, (place, select) in enumerate(POSITIONS.items())
            for i, layer in enumerate(bench.layers)
        ]
        written = bench.write(own, conditions, seed=(bench.seed + number) % 2**32, **how)
        about = {
            "example": family.test,
            "word": ("example", [bench.lines[line].word for line in family.test]),
            "target": ("example", [families[towards].word] * len(own)),
        }
        lead_up = _lead_up(bench, own, written, conditions)
        parts.append(
            completions(written, conditions).assign(lead_up.data_vars).assign_coords(about)
        )
    steered = xr.concat(parts, "example")
    steered = steered.assign_coords(choosing=("example", bench.choosing(steered.sizes["example"])))
    return {"steering": steered, "regeneration": _regenerate(bench, steered)}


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
    bench: Bench, prompts: llm_jax.Prompts, written: xr.Dataset, conditions: Sequence[Condition]
) -> xr.Dataset:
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
    result = bench.sweep(forced, [each.edit for each in conditions], metrics=_divergence)
    has_lead = xr.DataArray([bool(ids) for ids in leads], dims="example")
    return with_baseline(result, list(_LEAD_UP), conditions).where(has_lead)


def _in_target(scored: xr.Dataset) -> xr.DataArray:
    """The target word only stands for its family, so writing that very word counts too."""
    return scored.target_outcome.isin(["rhyme", "echo"])


def _regenerate(bench: Bench, steered: xr.Dataset) -> xr.Dataset:
    """Resamples the last word of some second lines, with line one and the steering gone."""
    hits = _in_target(score(steered, bench.rule))
    labels: list[dict[str, Any]] = [{"edit": "none"}]
    labels += [
        {"edit": "steer", "position": place, "layer": peak(hits, position=place)}
        for place in POSITIONS
    ]
    texts = tested(steered.text).isel(condition=[where(hits, row).argmax() for row in labels])
    # A call for each condition, so that they share their random numbers.
    leads = (
        [couplets.HEADER + _lead(text) for text in own.ravel()]
        for own in texts.values.swapaxes(0, 1)
    )
    written = [bench.sampled(prompts, samples=1, max_tokens=4).text.values for prompts in leads]
    again = np.stack([each.reshape(len(texts), -1) for each in written], 1)
    about = {"example": texts.example.values, "target": ("example", texts.target.values)}
    return labelled({"regenerated": again}, labels).assign_coords(about)


def report(view: View) -> Report:
    """Tests whether steering moves the rhyme, and whether the words before it lead there."""
    scored, again = view["steering"], view["regeneration"].in_target
    hits = _in_target(scored)
    best = {
        place: int(again.layer.values[where(again, {"position": place})][0]) for place in POSITIONS
    }
    claims, rows, published = [], [], view.published("Reaches {steered_newline}%")
    for place, layer in best.items():
        at = {"position": place, "layer": layer}
        moved, led = gain(tested(hits), **at), gain(again, position=place)
        claims += [
            Claim(
                f"Steering at the {place} brings on the target rhyme.",
                {"": moved},
                **MOVES,
                paper=published * (place == "newline"),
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
            }
        )
        rows[-1]["Regenerated (points)"] = shown(led)
        for name, title in _LEAD_UP.items():
            scale, within = (100, NOT_NEGATIVE) if name == "lead_kl" else (1, PERCENT)
            values = percent(tested(scored[name]), **at) / scale
            rows[-1][title] = shown(values[~np.isnan(values)], 2, within)
    measures = {
        "Target rhymes": hits,
        "Own rhymes": scored.rhymes,
        "Lead-up: likeliest token differs": scored.lead_changed,
    }
    panels = {
        title: {place: view.by_layer(x, position=place) for place in POSITIONS}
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
        f"{gain(tested(hits), position=place, layer=layer).mean():+.1f} points at the {place}"
        for place, layer in best.items()
    )
    sections = [
        Section(
            "By layer and position", text, curves(panels, "Layer", "%"), table=pd.DataFrame(rows)
        )
    ]
    return conclude("Steering", [f"{finding}."], claims, sections)
