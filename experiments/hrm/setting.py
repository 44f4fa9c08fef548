"""The mechanism study's second half: an edit that writes a chosen digit into a chosen blank.

The edit adds one of nine vectors, so its rank is at most nine. Every vector, the controls' too, is
as long as a cell's state. The digit is never the solution's, so the model has reason to resist it.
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

# The edit acts in the last two of so many steps.
STEPS, _EDITED = 4, [2, 3]
LEARNED, PROBE, GIVEN = "learned", "the probe's directions", "the digit as a given"
_PUZZLES_FOR_A_PROBE = 128
Vectors = Float[Any, "9 width"]


def _place(puzzle: Any) -> tuple[Array, Array, Array]:
    """Returns the chosen cell, the chosen digit's token, and the cell's peers."""
    cell = puzzle.fields["cell"]
    return cell, puzzle.fields["digit"] + 1, jnp.asarray(PEERS)[cell]


def _objective(output: Output, puzzle: Any) -> Float[Array, ""]:
    """Returns the log-probability that the cell has the digit, and that none of its peers does."""
    (cell, token, peers), log_probs = _place(puzzle), output.log_probs
    return log_probs[cell, token] + jnp.log1p(-0.9999 * jnp.exp(log_probs[peers, token])).sum()


def _metrics(output: Output, puzzle: Any, unedited: Output) -> dict[str, Array]:
    (cell, token, peers), answer = _place(puzzle), output.logits.argmax(-1)
    is_set, are_clear = answer[cell] == token, (answer[peers] != token).all()
    return {
        "success": is_set & are_clear,
        "cell_set": is_set,
        "peers_clear": are_clear,
        "cells_changed": (answer != unedited.logits.argmax(-1)).sum(),
    }


def _add(x: Array, params: dict[str, Array]) -> Array:
    return x + params["vectors"][params["digit"] - 1]


def _edit(site: str, vectors: Vectors, steps: Any = tuple(_EDITED)) -> iv.Edit:
    params = {"vectors": vectors, "digit": iv.field("digit")}
    return iv.apply(site, _add, params, cell=iv.field("cell"), step=steps)


def _full_length(weights: dict[str, Vectors], *_: Any) -> dict[str, Vectors]:
    vectors = weights["vectors"]
    return {"vectors": vectors / jnp.sqrt((vectors**2).mean(1, keepdims=True))}


def _choose(puzzles: Any, seed: int) -> tuple[Any, np.ndarray]:
    """Gives each puzzle a blank and a wrong candidate for it. Also says which puzzles have any."""
    is_wrong = puzzles.solution[..., None] != np.arange(1, 10)
    options = sudoku.candidates(puzzles.question) & is_wrong
    draws = np.random.default_rng(seed).random(options.shape) * options
    cell, digit = np.divmod(draws.reshape(len(puzzles), -1).argmax(1), 9)
    has_any = options.any((1, 2))
    return puzzles.with_fields(cell=cell, digit=digit + 1)[has_any], has_any


def _written(puzzles: Any, digits: Any) -> Any:
    """Returns the puzzles with a digit, or 0, in each one's chosen cell."""
    question = puzzles.question.copy()
    question[np.arange(len(puzzles)), puzzles.fields["cell"]] = digits
    return dataclasses.replace(puzzles, question=question)


def run(
    bench: Bench, held_out: Bool[np.ndarray, "example"], pairs: MinimalPairs, is_studied: bool
) -> dict[str, xr.Dataset]:
    """Learns the edit, and scores it on held-out puzzles beside its controls.

    A model that is only a control is spared the fits on which no claim rests.
    """
    puzzles, has_any = _choose(bench.puzzles("mechanism"), bench.seed)
    held_out, rng, model = held_out[has_any], np.random.default_rng(bench.seed), bench.model
    recipe = analysis.EditRecipe(updates=bench.protocol.edit_updates, batch=8)
    start = {"vectors": 0.1 * rng.normal(size=(9, model.config.width))}

    def fit(name: str, learnable: analysis.Learnable) -> dict[str, Any]:
        with terminal.progress_bar(f"Learning to set a digit: {name}") as progress:
            options: dict[str, Any] = {"steps": STEPS, "seed": bench.seed, "out": bench.cache.shelf}
            return analysis.fit_edit(
                model,
                puzzles,
                learnable,
                held_out=held_out,
                objective=_objective,
                controls=(),
                recipe=recipe,
                progress=progress,
                **options,
            ).params

    def learned(site: str) -> Vectors:
        learnable = analysis.Learnable(
            lambda params: _edit(site, params["vectors"]), start, _full_length, _full_length
        )
        return fit(site, learnable)["vectors"]

    vectors, tested = learned("z_H_update"), puzzles[held_out]
    unembedding = np.asarray(model.unembedding[...]).T[2:]
    embedding = np.asarray(model.embedding[...])
    controls = {
        PROBE: _probe_directions(bench, puzzles[~held_out][:_PUZZLES_FOR_A_PROBE]),
        "the answer head's directions": unembedding - unembedding.mean(0),
        "the input's directions": embedding[2:] - embedding[1],
        "random directions": start["vectors"],
    }
    scale = np.sqrt(model.config.width)
    added = {LEARNED: vectors} | {
        n: np.float32(scale * geometry.unit(x)) for n, x in controls.items()
    }
    edits = {name: _edit("z_H_update", own) for name, own in added.items()}
    edits["learned, stopped a step early"] = _edit("z_H_update", vectors, _EDITED[:-1])
    if is_studied:
        edits["learned for z_H on entry"] = _edit("z_H", learned("z_H"))
        edits["learned for z_L"] = _edit("z_L_update", learned("z_L_update"))
        where: dict[str, Any] = {"cell": iv.field("cell"), "step": _EDITED}
        donors = _written(puzzles, puzzles.fields["digit"])
        basis = fit("DAS", analysis.das("z_H_update", 9, donor=donors, **where))["basis"]
        edits["DAS, from the digit as a given"] = iv.patch(
            "z_H_update", donor=donors[held_out], basis=basis, **where
        )
    given = _written(tested, tested.fields["digit"])
    edits[GIVEN] = iv.patch("input", donor=given, step=_EDITED)
    named = [iv.compose(edit, name=name) for name, edit in edits.items()]
    return {
        "setting": bench.sweep(tested, named, steps=STEPS, metrics=_metrics),
        "forks": _forks(bench, pairs, added),
        "vectors": xr.Dataset({"vector": (("digit", "width"), vectors)}, {"digit": range(1, 10)}),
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


def _forks(bench: Bench, pairs: MinimalPairs, added: dict[str, Vectors]) -> xr.Dataset:
    """Blanks the given in which a pair differs, and writes the corrupt one's digit by an edit.

    Either digit there leaves a unique solution, so this shows whether other cells follow the
    choice.
    """
    source, rows = pairs.clean.fields["source"], np.arange(len(pairs.clean))
    forks = (pairs.clean.solution != pairs.corrupt.solution) & (np.arange(81) != source[:, None])
    digit = pairs.corrupt.question[rows, source].astype(int)
    chosen = pairs.corrupt.with_fields(cell=source, digit=digit, forks=forks)

    def metrics(output: Output, puzzle: Any, unedited: Output) -> dict[str, Array]:
        is_right = output.logits.argmax(-1) == puzzle.labels
        return {"followed": is_right.mean(where=puzzle.fields["forks"])}

    steps = slice(_EDITED[0], None)
    throughout = {name: _edit("z_H_update", added[name], steps) for name in (LEARNED, PROBE)}
    throughout[GIVEN] = iv.patch("input", donor=chosen, step=steps)
    named = [iv.compose(edit, name=name) for name, edit in throughout.items()]
    return bench.sweep(_written(chosen, 0), named, metrics=metrics)
