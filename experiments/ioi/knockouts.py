"""Whether some heads are enough: every other head, at every position, gets its mean output.

As in Wang et al., the mean is over sentences of the same template with three other names, and the
MLPs run freely.
"""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd
import xarray as xr

import analysis
import interventions as iv
import llm_jax
from analysis.figures import of_estimates
from analysis.statistics import UNBOUNDED
from experiments.ioi import paper
from experiments.ioi.bench import STANDARD, Bench, positions, published
from experiments.output.report import Report, Section
from experiments.study.suite import CannotRunError, Datasets, Results
from experiments.study.verdicts import Claim, conclude

Roles = Mapping[str, Sequence[paper.Head]]
_AXES = ("layer", "head")
_WITHOUT = "all but the name movers"


def run(bench: Bench) -> Results:
    """Runs the published circuit, the one that was found, random ones and none."""
    if not bench.found:
        raise CannotRunError("Path patching found no heads.")
    main = paper.ROLES if bench.is_published else bench.found
    circuits: dict[str, Roles] = {"published": paper.ROLES} if bench.is_published else {}
    circuits |= {"found": bench.found, "no heads": {}}
    for draw in range(bench.protocol.random):
        circuits[f"random {draw}"] = _at_random(main, bench, draw)
    # A mean over few sentences still holds their names, so a small run takes it over more.
    count = bench.protocol.knockouts
    drawn = bench.sentences(max(count, STANDARD.knockouts), "held out")
    kinds = np.array([2 * one.template + one.subject_first for one in drawn])
    values = np.zeros((len(circuits) + 2, count), np.float32)
    # The sentences of one template and order have their names at the same positions.
    for kind in np.unique(kinds[:count]):
        own = np.flatnonzero(kinds == kind)
        clean, abc = llm_jax.encode_pairs(bench.model, [drawn[n].pair("abc") for n in own])
        own = own[own < count]
        at = {name: int(x[0]) for name, x in positions(clean).items()}
        mean = functools.partial(iv.mean, "z", over=abc, per_position=True)
        edits = [_all_but(roles, at, mean) for roles in circuits.values()]
        edits.append(mean(position=at["END"], among=iv.places(_AXES, main["name mover"])))
        ran = bench.run("Knocking out heads", iv.sweep, clean[: len(own)], edits)
        values[:, own] = np.vstack([ran.logit_diff.T, ran.baseline_logit_diff])
    heads = [sum(map(len, roles.values())) for roles in circuits.values()]
    result = xr.Dataset(
        {"logit_diff": (("circuit", "example"), values)},
        {"circuit": [*circuits, _WITHOUT, "whole model"], "example": range(count)},
        {"heads": heads[0], "heads_found": heads[list(circuits).index("found")]},
    )
    return Results({"knockouts": result})


def _all_but(roles: Roles, at: Mapping[str, int], mean: Callable[..., iv.Edit]) -> iv.Edit:
    """Knocks out every head at every position, but for each role's heads where they write."""
    kept: dict[int, list[paper.Head]] = {at[name]: [] for name in paper.POSITIONS.values()}
    for role, heads in roles.items():
        kept[at[paper.POSITIONS[role]]] += heads
    elsewhere = [position for position in range(at["END"]) if position not in kept]
    spared = (mean(position=n, among=~iv.places(_AXES, heads)) for n, heads in kept.items())
    return iv.compose(mean(position=elsewhere), *spared)


def _at_random(roles: Roles, bench: Bench, draw: int) -> Roles:
    """Returns as many heads in each role, from the same layers."""
    rng, heads = np.random.default_rng([bench.seed, draw]), bench.model.config.heads
    unused = [
        itertools.cycle(rng.permutation(heads).tolist()) for _ in range(bench.model.num_steps)
    ]
    return {role: [(n, next(unused[n])) for n, _ in own] for role, own in roles.items()}


def report(datasets: Datasets) -> Report:
    """Reports each circuit's logit difference as a share of the whole model's."""
    result = datasets["knockouts"]
    scores, names = result.logit_diff, result.circuit.values.tolist()
    whole = scores.sel(circuit="whole model").values
    shares = {
        name: analysis.Ratio(100 * scores.sel(circuit=name).values, whole) for name in names[:-1]
    }
    main, heads = names[0], result.attrs["heads"]
    at_random = {
        name: analysis.Ratio(shares[main].numerator - x.numerator, whole)  # type: ignore[operator]
        for name, x in shares.items()
        if name.startswith("random")
    }
    common: dict[str, Any] = {"within": UNBOUNDED, "digits": 0}
    claims = [
        Claim(
            f"The {heads} {main} heads keep over three quarters of the logit difference (%)",
            {"": shares[main]},
            above=75,
            paper=published(datasets, paper.FAITHFULNESS),
            **common,
        ),
        Claim(
            "They keep more than random heads of the same layers (points)",
            at_random,
            above=0,
            **common,
        ),
        Claim(
            "Without the name movers, over three quarters remain: others take over (%)",
            {"": shares[_WITHOUT]},
            above=75,
            paper=published(datasets, paper.WITHOUT_NAME_MOVERS),
            **common,
        ),
    ]
    table = pd.concat(analysis.compare({name: x}) for name, x in shares.items())
    estimates = {str(n): analysis.Estimate(x["mean"], x.low, x.high) for n, x in table.iterrows()}
    kept = table["mean"]
    findings = [f"The {heads} {main} heads keep {kept[main]:.0f}% of the logit difference."]
    if main != "found":
        findings.append(
            f"The {result.attrs['heads_found']} heads found here keep {kept['found']:.0f}%."
        )
    figure = of_estimates.dots({"": estimates}, "share of the model's logit difference (%)")
    text = (
        "Outside a circuit, each head at each position gets its mean over sentences of the same "
        "template with three other names. The MLPs run freely. Held-out sentences."
    )
    return conclude(
        "A circuit of heads", findings, claims, [Section("What each keeps", text, figure)]
    )
