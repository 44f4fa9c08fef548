"""Add the difference between two families' mean states, and see whether the rhyme follows."""

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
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
from experiments.rhyme import couplets
from experiments.rhyme.bench import Bench, completions
from experiments.rhyme.view import (
    peak,
    score,
    tested,
)
from experiments.study.suite import CannotRunError, Results
from interventions.extend import BASELINE
from llm_jax.batch import Batch

STRENGTH = 1.5
POSITIONS = {"rhyme word": couplets.rhyme_word_end, "newline": couplets.newline}
LEAD_UP = {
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


def rhyme_families(bench: Bench) -> list[_Family]:
    """Returns the families that are steered. Their test lines end in words of their own."""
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
    families = rhyme_families(bench)
    prompts = llm_jax.encode(bench.model, [line.prompt() for line in bench.lines])
    means = _mean_states(bench, prompts, families)
    lines = np.array([line for family in families for line in family.test])
    own = np.repeat(np.arange(len(families)), [len(family.test) for family in families])
    towards = (own + 1) % len(families)
    about = xr.Dataset(
        coords={
            "example": lines,
            "word": ("example", [bench.lines[line].word for line in lines]),
            "target": ("example", [families[number].word for number in towards]),
            "choosing": ("example", bench.choosing(len(lines))),
        }
    )

    def steering(layers: Mapping[str, Iterable[int]], rows: np.ndarray) -> list[iv.Edit]:
        edits = []
        for number, (place, position) in enumerate(POSITIONS.items()):
            for layer in layers[place]:
                vectors = means[towards[rows], layer, number] - means[own[rows], layer, number]
                at: dict[str, Any] = {"layer": layer, "position": position}
                edit = iv.add("resid_post", iv.per_example(vectors), strength=STRENGTH, **at)
                edit = iv.compose(edit, name="steer")
                edits.append(edit.labelled(position=place, direction=None))
        return edits

    rows, every = np.arange(len(lines)), range(bench.model.config.layers)
    exact = bench.exact(_forced(bench, about), steering(dict.fromkeys(POSITIONS, every), rows))
    exact, layers = exact.assign_coords(about.coords), dict.fromkeys(POSITIONS, bench.layers)
    if bench.protocol.confirming:
        layers = {place: [peak(exact.target_family, position=place)] for place in POSITIONS}
        rows = np.flatnonzero(~about.choosing)
    how: dict[str, Any] = {"temperature": 0, "samples": 1} if bench.protocol.name == "paper" else {}
    edits, prompts = steering(layers, rows), prompts[lines[rows]]
    written = bench.write(prompts, edits, **how)
    steered = completions(written).assign(_lead_up(bench, prompts, written, edits))
    steered = steered.assign_coords(about.isel(example=rows).coords)
    again = _regenerate(bench, steered)
    return Results({"steering": steered, "steering_exact": exact, "regeneration": again})


def _forced(bench: Bench, about: xr.Dataset) -> llm_jax.Prompts:
    """Returns the steered lines up to the rhyme, with the pairs' second lines in turn."""
    seconds = itertools.cycle(pair.second for pair in bench.given)
    texts = [bench.lines[line].prompt(next(seconds)) for line in about.example.values]
    return bench.with_rhymes(
        llm_jax.encode(bench.model, texts),
        [bench.rhyming_tokens(word) for word in about.word.values],
        [bench.rhyming_tokens(word, echo=True) for word in about.target.values],
    )


def _mean_states(
    bench: Bench, prompts: llm_jax.Prompts, families: Sequence[_Family]
) -> Float[np.ndarray, "family layer position width"]:
    """Returns each family's mean block output over its training lines, at `POSITIONS`."""
    lines = [line for family in families for line in family.train]
    at = {"position": list(POSITIONS.values())}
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
        for name, x in zip(LEAD_UP, values, strict=True)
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


def with_hits(scored: xr.Dataset) -> xr.Dataset:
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

    hits, own = with_hits(score(steered, bench.rule)).hit, tested(steered)
    best = [
        iv.pick(own.text, position=place, layer=peak(hits, position=place)) for place in POSITIONS
    ]
    found = {
        "regenerated": xr.concat([again(texts) for texts in best], "condition"),
        "baseline_regenerated": again(own.baseline_text),
    }
    return xr.Dataset(found, attrs=steered.attrs).drop_vars(["word", "choosing"])
