"""Section 6.1: erase what a probe reads, and see whether the model misses it."""

import functools

import numpy as np
import xarray as xr

import analysis
import interventions as iv
from analysis import geometry
from experiments.cli import terminal
from experiments.hrm.bench import Bench
from experiments.study.suite import CannotRunError, Results
from hrm_jax.sudoku.task import VIOLATIONS

SUBSPACE = "subspace"
RANKS = (1, 4, 16)


def run(bench: Bench) -> Results:
    """Projects directions out of z_H as it enters every step, each beside its controls."""
    probes, best = bench.directions
    if not best:
        raise CannotRunError("Every target has one class, so no probe has a direction.")
    moments = bench.activations("z_H").moments().pooled()
    rng, width, draws = (
        np.random.default_rng(bench.seed),
        len(moments.mean),
        bench.protocol.controls,
    )
    together = [name for name in best if name in VIOLATIONS] or list(best)
    bases = {name: probes.direction(name, step)[None] for name, step in best.items()}
    bases[SUBSPACE] = np.concatenate([bases[name] for name in together])
    groups = {name: [basis] for name, basis in bases.items()}
    for name, basis in bases.items():
        matched = [geometry.matched_directions(basis, moments.second, rng) for _ in range(draws)]
        groups[f"matched to {name}"] = matched
    ranks = [rank for rank in RANKS if rank < width]
    for rank in sorted({*ranks, len(together)}):
        groups[f"random {rank}"] = [
            geometry.random_directions(rank, width, rng) for _ in range(draws)
        ]
    for rank in ranks:
        groups[f"top {rank}"] = [geometry.components(moments.covariance).directions[:rank]]
    edits = [
        iv.compose(iv.project_out("z_H", iv.each(group, name="draw")), name=name)
        for name, group in groups.items()
    ]
    for site in ("z_H_update", "readout"):
        erased = probes.erase(bench.model, site, {name: best[name] for name in together})
        edits.append(iv.compose(erased, name=f"{SUBSPACE} at {site}"))
    about = xr.Dataset(
        {
            "rank": ("edit", [len(group[0]) for group in groups.values()]),
            "removed": (
                "edit",
                [
                    np.mean([geometry.removed(x, moments.second) for x in g])
                    for g in groups.values()
                ],
            ),
        },
        {"edit": list(groups)},
    )
    result = bench.sweep(bench.puzzles("directions"), edits)
    with terminal.spinner("Probing again"):
        again = xr.concat(
            [
                bench.cache.scores(f"reprobed {n}", functools.partial(_reprobe, bench, n))
                for n in best
            ],
            "target",
        )
    binary = bench.binary
    # A target with no direction has no best step.
    steps = ("target", [best.get(name, np.nan) for name in binary])
    chosen = xr.Dataset({"best_step": steps}, {"target": binary})
    return Results.of({"erased": result}, bases=about, reprobed=again, probed=chosen)


def _reprobe(bench: Bench, target: str) -> xr.Dataset:
    """Fits new probes to z_H at the last step of a run without the target's direction."""
    (probes, best), last, test = bench.directions, bench.last, bench.held_out()
    puzzles, edit = (
        bench.puzzles("probes"),
        probes.erase(bench.model, "z_H", {target: best[target]}),
    )
    where = {"step": last, "position": bench.cells}
    erased = analysis.collect(
        bench.model,
        puzzles,
        ["z_H", "z_H_exit"],
        edit,
        where=where,
        steps=bench.steps,
        by_step=True,
    )
    labels = bench.labels_of(puzzles, erased.result.answer_by_step.values)[target]
    # What enters a step is what left the one before, and has that step's labels.
    places = {
        "unedited": (bench.activations("z_H").at([last]), bench.labels()[target][:, [last]]),
        "just erased": (erased.activations["z_H"], labels[:, [max(last - 1, 0)]]),
        "a step later": (erased.activations["z_H_exit"], labels[:, [last]]),
    }
    found = []
    for place, (activations, truth) in places.items():
        again = analysis.fit_probes(
            activations,
            {target: truth},
            ~test,
            bench.protocol.linear,
            seed=bench.seed,
        )
        scores = again.score(activations, {target: truth}, test)
        found.append(scores.squeeze("step", drop=True).expand_dims(place=[place]))
    return xr.concat(found, "place")
