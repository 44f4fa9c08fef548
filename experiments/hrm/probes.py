"""Sections 5.2 and 5.3: what can be read from the states, and how the probes' weights lie."""

import dataclasses
from collections.abc import Iterable

import numpy as np
import xarray as xr

import analysis
from experiments.hrm import paper
from experiments.hrm.bench import STATES, Bench
from experiments.hrm.view import Setup
from experiments.study.suite import Results
from hrm_jax.sudoku.task import VIOLATIONS

AS_PAPER = "linear, split by cell"
# The probes whose weights the paper compares.
COMPARED = (*VIOLATIONS, "correct")
_GROUPS = 10


def paper_steps(setup: Setup) -> list[int]:
    """Returns the steps that the paper's tables show."""
    return list(dict.fromkeys(map(setup.scaled, paper.PROBE_STEPS)))


def run(bench: Bench) -> Results:
    """Fits linear probes at every step and MLPs at the paper's, and scores them."""
    test, labels, steps = bench.held_out(), bench.labels(), paper_steps(bench)
    # Under --paper the MLP has the paper's split, and is compared with the paper's linear probe.
    mlp_test = bench.held_out_cells() if bench.protocol.name == "paper" else test
    few = {name: values[:, steps] for name, values in labels.items()}
    scores, fitted = {}, {}
    for state in STATES:
        activations = bench.activations(state)
        linear = fitted[f"linear-{state}"] = bench.probes(state)
        scores[state, "linear"] = linear.score(activations, bench.probe_targets(), test)
        some = activations.at(steps)
        mlp = bench.cache.probes(
            f"mlp-{state}", some, few, ~mlp_test, bench.protocol.mlp, seed=bench.seed
        )
        scores[state, "MLP"], fitted[f"mlp-{state}"] = mlp.score(some, few, mlp_test), mlp
    leaky = fitted["paper-z_H"] = bench.probes("z_H", as_paper=True)
    scores["z_H", AS_PAPER] = leaky.score(bench.activations("z_H"), labels, bench.held_out_cells())
    parts = [x.expand_dims(site=[site], probe=[probe]) for (site, probe), x in scores.items()]
    merged = xr.merge(parts, join="outer", compat="no_conflicts")
    merged = merged.assign(reason=merged.reason.fillna("not fitted").astype(str))
    merged = merged.sel(target=list(bench.probe_targets()))
    weights = {"weights": _weights(bench)} if bench.is_sudoku else {}
    results = Results.of(
        {"scores": merged}, split=bench.split(), mistakes=_mistakes(bench), **weights
    )
    return dataclasses.replace(results, fitted=fitted)


def _mistakes(bench: Bench) -> xr.Dataset:
    """Counts what the probe of the truth gives, on held-out cells that the model gets wrong.

    Elsewhere the truth is also the model's own answer, so a probe that reads either will do.
    """
    labels, test, last = bench.labels(), bench.held_out(), bench.last
    (own, *_, truth), counts = labels, []
    answers, solution = (labels[name][test, last] for name in (own, truth))
    is_wrong = (labels["correct"][test, last] == 0) & (solution >= 0)
    for state in STATES:
        read = bench.probes(state).top(bench.activations(state), truth, 1, test)[:, last, :, 0]
        # With two classes, a wrong answer is the one that is not the truth.
        gives_own = read != solution if truth in bench.binary else read == answers
        counts.append([(is_wrong & x).sum(1) for x in (read == solution, gives_own)])
    by_kind = np.swapaxes(counts, 0, 1)
    found = {
        name: (("site", "example"), x) for name, x in zip(("truth", "own"), by_kind, strict=True)
    }
    coords = {"site": STATES, "example": np.flatnonzero(test)}
    return xr.Dataset(found | {"wrong": ("example", is_wrong.sum(1))}, coords)


def _weights(bench: Bench) -> xr.Dataset:
    """Returns the directions of four probes of z_H, which are NaN where one was not fitted.

    `direction` is refitted without each group of puzzles in turn, to see how far it moves.
    `paper_direction` is the one fit by the paper's recipe.
    """
    train, labels, steps = ~bench.held_out(), bench.labels(), paper_steps(bench)
    groups = min(_GROUPS, int(train.sum()))
    group = (np.cumsum(train) % groups)[:, None, None]
    without = {
        f"{name} {n}": np.where(group == n, -1, labels[name][:, steps])
        for n in range(groups)
        for name in COMPARED
    }
    activations = bench.activations("z_H").at(steps)
    probes = bench.cache.probes(
        "jackknife-z_H", activations, without, train, bench.protocol.linear, seed=bench.seed
    )
    missing = np.full(activations.values.shape[-1], np.nan)

    def directions(fitted: analysis.Probes, names: Iterable[str]) -> np.ndarray:
        return np.array(
            [
                [fitted.direction(name, t) if fitted.learned(name, t) else missing for t in steps]
                for name in names
            ]
        )

    refitted = directions(probes, without).reshape(groups, len(COMPARED), len(steps), -1)
    axes = ("target", "step", "width")
    found = {
        "direction": (("without_group", *axes), refitted),
        "paper_direction": (axes, directions(bench.probes("z_H", as_paper=True), COMPARED)),
    }
    return xr.Dataset(found, {"target": list(COMPARED), "step": steps})
