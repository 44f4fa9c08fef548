"""Sections 5.2 and 5.3: what can be read from the states, and how the probes' weights lie."""

import dataclasses

import numpy as np
import xarray as xr

from experiments.hrm import paper, targets
from experiments.hrm.bench import STATES, Bench
from experiments.hrm.results import Results

AS_PAPER = "linear, split by cell"
# The probes whose weights the paper compares.
COMPARED = (*targets.VIOLATIONS, "correct")
_GROUPS = 10


def paper_steps(bench: Bench) -> list[int]:
    """Returns the steps that the paper's tables show."""
    return list(dict.fromkeys(map(bench.scaled, paper.PROBE_STEPS)))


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
        mlp = bench.workshop.probes(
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
    return dataclasses.replace(Results.of_scores(merged, **weights), fitted=fitted)


def _weights(bench: Bench) -> xr.Dataset:
    """Refits four probes of z_H without each group of puzzles in turn, to see how far they move."""
    train, labels, steps = ~bench.held_out(), bench.labels(), paper_steps(bench)
    groups = min(_GROUPS, int(train.sum()))
    group = (np.cumsum(train) % groups)[:, None, None]
    without = {
        f"{name} {n}": np.where(group == n, -1, labels[name][:, steps])
        for n in range(groups)
        for name in COMPARED
    }
    activations = bench.activations("z_H").at(steps)
    probes = bench.workshop.probes(
        "jackknife-z_H", activations, without, train, bench.protocol.linear, seed=bench.seed
    )
    missing = np.full(activations.values.shape[-1], np.nan)
    found = [
        [probes.direction(name, step) if probes.learned(name, step) else missing for step in steps]
        for name in without
    ]
    directions = np.reshape(found, (groups, len(COMPARED), len(steps), -1))
    axes = ("without_group", "target", "step", "width")
    return xr.Dataset({"direction": (axes, directions)}, {"target": list(COMPARED), "step": steps})
