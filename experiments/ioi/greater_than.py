"""Hanna et al.'s task: after "from the year 1732 to the year 17", later years should be likelier.

The score is the probability of the later two-digit endings minus that of the others. The corrupt
prompt starts from the year 01.
"""

import itertools
from typing import Any

import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

import analysis
import interventions as iv
import llm_jax
from experiments.ioi import paper
from experiments.ioi.bench import Bench, published
from experiments.output import wording
from experiments.output.report import Report, Section
from experiments.study.suite import CannotRunError, Datasets, Results
from experiments.study.verdicts import Claim, conclude
from llm_jax import scoring

# Model-written.
_NOUNS = (
    "war siege drought famine voyage dispute alliance truce revolt reign feud plague marriage "
    "journey project dynasty occupation rivalry campaign partnership"
)
_EDGES, _DRAWN = 200, 40
_RANGE = (-1, 1)


def probability_difference(output: llm_jax.Output, example: Any) -> Float[Array, ""]:
    """Returns the summed probability of the answers minus that of the foils."""
    swapped = example._replace(answer=example.foil)
    return jnp.exp(scoring.log_prob(output, example)) - jnp.exp(scoring.log_prob(output, swapped))


def run(bench: Bench) -> Results:
    """Scores the edges on half of the nouns, and runs circuits on the others."""
    model, protocol = bench.model, bench.protocol
    choosing, held_out = (
        llm_jax.encode_pairs(model, _pairs(bench, count, half), bos=bench.has_bos)
        for half, count in enumerate((protocol.scoring, protocol.circuits))
    )
    options, circuits, scores = {"objective": probability_difference}, {}, {}
    if bench.is_published:
        inside, outside = _published(model)
        circuits = {"published circuit": ~outside, "all but the published circuit": ~inside}
    for method in ("eap-ig", "eap"):
        scores[method] = bench.run("Scoring", iv.score_edges, *choosing, method=method, **options)
        count = min(_EDGES, scores[method].sizes["edge"])
        circuits[f"top {_EDGES} by {method}"] = top = iv.Circuit.top(model, scores[method], count)
    order = np.random.default_rng(bench.seed).permutation(len(top.graph))
    circuits[f"{_EDGES} at random"] = top.first(order, count)
    ran = bench.run("Circuits", iv.run_circuit, *held_out, circuits, **options)
    return Results.of({"greater_than": ran}, greater_than_scores=scores["eap-ig"])


def _pairs(bench: Bench, count: int, half: int) -> list[llm_jax.Pair]:
    endings = [bench.ids(f"{year:02}") for year in range(100)]
    years = [
        (century, year)
        for century, year in itertools.product(range(11, 18), range(2, 99))
        if all(
            bench.ids(f" {century}{x:02}") == bench.ids(f" {century}") + endings[x]
            for x in (year, 1)
        )
    ]
    if not years or any(len(ids) != 1 for ids in endings):
        raise CannotRunError("The tokenizer does not cut years into two tokens of two digits.")
    rng, nouns, pairs = np.random.default_rng([bench.seed, half]), _NOUNS.split()[half::2], []
    for century, year in rng.choice(years, count).tolist():
        text = (
            f"The {rng.choice(nouns)} lasted from the year {century}{{:02}} to the year {century}"
        )
        later, others = ({ids[0] for ids in x} for x in (endings[year + 1 :], endings[: year + 1]))
        pairs.append(llm_jax.Pair(text.format(year), text.format(1), later, others))
    return pairs


def _published(model: llm_jax.Decoder) -> tuple[iv.Circuit, iv.Circuit]:
    """Returns the published edges into the late MLPs and the logits, and the other edges there."""
    mlps = [f"m{layer}" for layer in paper.GREATER_THAN_MLPS]
    heads = [f"a{layer}.h{head}" for layer, head in paper.GREATER_THAN_HEADS]
    into = iv.Circuit.of(model, [("*", receiver) for receiver in (*mlps, "logits")])
    inside = into & iv.Circuit.of(model, [(sender, "*") for sender in (*heads, *mlps)])
    return inside, into - inside


def report(datasets: Datasets) -> Report:
    """Reports each circuit's probability difference beside the published one."""
    ran = datasets["greater_than"]
    values = {"whole model": ran.full.values, "no edge": ran.empty.values}
    values |= {name: ran.objective.sel(circuit=name).values for name in ran.circuit.values.tolist()}
    claimed: dict[str, tuple[str, dict[str, Any]]] = {
        "whole model": ("The model favours later years, by over 0.5", {"above": 0.5}),
        "published circuit": ("So does the published circuit alone", {"above": 0.5}),
        "all but the published circuit": ("Without it, the model does not", {"below": 0}),
        f"top {_EDGES} by eap-ig": (
            f"EAP-IG's strongest {_EDGES} edges favour them by over 0.5",
            {"above": 0.5},
        ),
    }
    figures = {name: published(datasets, paper.GREATER_THAN.get(name, "")) for name in values}
    claims = [
        Claim(text, {"": values[name]}, within=_RANGE, paper=figures[name], digits=3, **bound)
        for name, (text, bound) in claimed.items()
        if name in values
    ]
    shown = {name: wording.shown(x, 3, _RANGE) for name, x in values.items()}
    table = pd.DataFrame({"Circuit": list(values), "Ours": list(shown.values())})
    table = table.assign(Paper=list(figures.values())) if any(figures.values()) else table
    about = f"The probability difference on {ran.sizes['example']:,} prompts with held-out nouns."
    about += published(
        datasets,
        " The published circuit is run as edges: the logits and MLPs 8 to 11 read only those MLPs "
        "and its seven heads, and all other inputs are left whole. The prompts are ours.",
    )
    drawing = analysis.draw_circuit(datasets["greater_than_scores"], _DRAWN)
    sections = [
        Section("Circuits", about, table=table),
        Section("EAP-IG's strongest edges", "", drawing),
    ]
    findings = [
        f"The probability difference is {shown['whole model']}, and with EAP-IG's strongest "
        f"{_EDGES} edges {shown[f'top {_EDGES} by eap-ig']}."
    ]
    return conclude("Greater-than", findings, claims, sections)
