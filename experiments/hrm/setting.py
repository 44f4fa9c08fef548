"""The mechanism study's second half: an edit that writes a chosen digit into a chosen blank.

A fork is a minimal pair with its one differing given left blank. Either digit there leaves a unique
solution, so it is known what the peers should become. The chosen digit is one that the model would
not answer by itself. The edit adds one of nine vectors, so its rank is at most nine.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Bool, Float

import analysis
import interventions as iv
from analysis import geometry
from experiments.cli import terminal
from experiments.hrm.bench import Bench
from hrm_jax import Output, sudoku
from hrm_jax.sudoku.rules import PEERS, MinimalPairs

# An edit is learned on so many steps, and then kept on through all of the model's.
STEPS = 3
LEARNED, GIVEN = "learned", "the digit as a given"
# The probe's directions are tried at several multiples of the length of a cell's state.
PROBES = {f"the probe's directions x {length:g}": length for length in (0.5, 1, 2)}
_PUZZLES_FOR_A_PROBE, _MOST_TESTED = 128, 256
Vectors = Float[Any, "9 width"]


def _metrics(output: Output, puzzle: Any, unedited: Output) -> dict[str, Array]:
    cell, forks = puzzle.fields["cell"], puzzle.fields["forks"]
    is_right, peers = output.logits.argmax(-1) == puzzle.labels, jnp.asarray(PEERS)[cell]
    return {
        "success": is_right[cell] & (is_right | ~forks)[peers].all(),
        "cell_set": is_right[cell],
        "followed": is_right.mean(where=forks),
        "solved": is_right.all(),
    }


def _add(x: Array, params: dict[str, Array]) -> Array:
    return x + params["vectors"][params["digit"] - 1]


def _edit(vectors: Vectors, site: str = "z_H_update") -> iv.Edit:
    params = {"vectors": vectors, "digit": iv.field("digit")}
    return iv.apply(site, _add, params, cell=iv.field("cell"))


def _full_length(weights: dict[str, Vectors], *_: Any) -> dict[str, Vectors]:
    vectors = weights["vectors"]
    return {"vectors": vectors / jnp.sqrt((vectors**2).mean(1, keepdims=True))}


def _forks(bench: Bench, pairs: MinimalPairs) -> tuple[Any, Any]:
    """Returns each pair's fork with its chosen solution, and the same with that digit given."""
    cell, rows = pairs.clean.fields["source"], np.arange(len(pairs.clean))
    is_cell = np.arange(81) == cell[:, None]
    blank = dataclasses.replace(pairs.clean, question=pairs.clean.question * ~is_cell)
    own = bench.sweep(blank).answer.values[rows, cell]
    takes_clean = (own == pairs.corrupt.question[rows, cell])[:, None]
    question, solution = (
        np.where(takes_clean, *(getattr(x, part) for x in pairs)) for part in blank.arrays()
    )
    forks = (pairs.clean.solution != pairs.corrupt.solution) & ~is_cell
    given = sudoku.Puzzles(question, solution)
    given = given.with_fields(cell=cell, digit=solution[rows, cell].astype(int), forks=forks)
    return dataclasses.replace(given, question=blank.question), given


def run(
    bench: Bench, pairs: MinimalPairs, held_out: Bool[np.ndarray, "pair"], *, is_studied: bool
) -> dict[str, xr.Dataset]:
    """Learns the edit, and scores it on held-out forks beside its controls.

    A model that is only a control is spared the fits on which no claim rests.
    """
    (forks, given), model = _forks(bench, pairs), bench.model
    start = {
        "vectors": 0.1 * np.random.default_rng(bench.seed).normal(size=(9, model.config.width))
    }
    recipe = analysis.EditRecipe(updates=bench.protocol.edit_updates, batch=8)

    def fit(name: str, learnable: analysis.Learnable) -> dict[str, Any]:
        with terminal.progress_bar(f"Learning to set a digit: {name}") as progress:
            return analysis.fit_edit(
                model,
                forks,
                learnable,
                held_out=held_out,
                controls=(),
                recipe=recipe,
                steps=STEPS,
                seed=bench.seed,
                progress=progress,
                out=bench.cache.shelf,
            ).params

    def learned(site: str) -> Vectors:
        learnable = analysis.Learnable(
            lambda params: _edit(params["vectors"], site), start, _full_length, _full_length
        )
        return fit(site, learnable)["vectors"]

    def along(directions: Vectors, length: float = 1) -> iv.Edit:
        return _edit(np.float32(length * np.sqrt(model.config.width) * geometry.unit(directions)))

    tested, vectors = np.flatnonzero(held_out)[:_MOST_TESTED], learned("z_H_update")
    probed = _probe_directions(bench, pairs.clean[~held_out][:_PUZZLES_FOR_A_PROBE])
    edits = {LEARNED: _edit(vectors)} | {name: along(probed, x) for name, x in PROBES.items()}
    edits["random directions"] = along(start["vectors"])
    if is_studied:
        edits["learned for z_L"] = _edit(learned("z_L_update"), "z_L_update")
        cell = iv.field("cell")
        basis = fit("DAS", analysis.das("z_H_update", 9, donor=given, cell=cell))["basis"]
        edits["DAS, from the digit as a given"] = iv.patch(
            "z_H_update", donor=given[tested], basis=basis, cell=cell
        )
    edits[GIVEN] = iv.patch("input", donor=given[tested])
    named = [iv.compose(edit, name=name) for name, edit in edits.items()]
    both = {"learned": vectors, "probed": probed}
    return {
        "setting": bench.sweep(forks[tested], named, metrics=_metrics),
        "vectors": xr.Dataset(
            {n: (("digit", "width"), x) for n, x in both.items()}, {"digit": range(1, 10)}
        ),
    }


def _probe_directions(bench: Bench, puzzles: Any) -> Vectors:
    """Returns the direction of each digit in a linear probe of the model's own answer."""
    where = {"step": STEPS - 1, "cell": "all"}
    found = analysis.collect(bench.model, puzzles, "z_H_exit", where=where, steps=STEPS)
    labels, train = {"digit": found.result.answer.values[:, None]}, np.ones(len(puzzles), bool)
    probes = bench.cache.probes(
        "digit",
        found.activations["z_H_exit"],
        labels,
        train,
        bench.protocol.linear,
        seed=bench.seed,
    )
    # A digit that the model never answers has no direction, and so no edit.
    seen: Any = (
        np.flatnonzero(probes.counts["digit"][0]) if probes.learned("digit", STEPS - 1) else []
    )
    nothing = np.zeros(bench.model.config.width)
    return np.array(
        [probes.direction("digit", STEPS - 1, d) if d in seen else nothing for d in range(1, 10)]
    )
