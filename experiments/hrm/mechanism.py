"""How a digit is ruled out of a cell, and which edit of the state puts one there.

The first half uses minimal pairs, in which one given is all that rules a digit out of a cell. Parts
are chosen on half of the pairs, and tested on the others.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

import analysis
import interventions as iv
from experiments.cli import terminal
from experiments.hrm import planted, setting
from experiments.hrm.bench import Bench
from experiments.study.suite import CannotRunError, Results
from hrm_jax import Output, sudoku
from hrm_jax.sudoku.rules import MinimalPairs

STACKS, RANK, NEURONS, EDGES = ["L", "H"], 9, 32, (10, 20, 40, 80)
PLANTED = "planted_"
_FEWEST_PAIRS, _PLANTED_PUZZLES, _PAIRS_FOR_EDGES = 8, 256, 128
_CELL = iv.field("cell")


def margin(output: Output, puzzle: Any) -> Float[Array, ""]:
    """Returns how far a pair's digit is behind the mean log-probability of all nine in its cell."""
    digits = output.log_probs[puzzle.fields["cell"], 2:]
    return digits.mean() - digits[puzzle.fields["digit"] - 1]


def _metrics(output: Output, puzzle: Any, unedited: Output) -> dict[str, Any]:
    in_cell = output.log_probs[puzzle.fields["cell"]]
    return {"margin": margin(output, puzzle), "log_probs": iv.Labelled(in_cell, ("token",))}


def run(bench: Bench) -> Results:
    """Studies the model, and then one whose mechanism we planted."""
    if not bench.is_sudoku or bench.model.config.mixer != "attention":
        raise CannotRunError("It is about Sudoku's rules, in a model with attention.")
    bench.require("mechanism", steps=setting.STEPS, puzzles=2 * _FEWEST_PAIRS)
    found = _examine(bench, is_studied=not bench.is_twin)
    tabulated = {name: found[name] for name in ("heads", "neurons", "subspaces", "setting")}
    if not bench.is_twin:
        model, axes = planted.sudoku(bench.seed)
        sizes = {"mechanism": min(bench.count("mechanism"), _PLANTED_PUZZLES)}
        cache = dataclasses.replace(bench.cache, prefix=PLANTED)
        theirs = _examine(
            dataclasses.replace(bench, model=model, sizes=sizes, cache=cache), is_studied=False
        )
        theirs["bases"]["ruled_out"] = ("rank", "width"), axes[planted.RULED_OUT]
        theirs["vectors"]["planted"] = ("digit", "width"), axes[planted.DIGIT]
        found |= {PLANTED + name: x for name, x in theirs.items()}
    return Results(found, tabulated)


def _examine(bench: Bench, *, is_studied: bool) -> dict[str, xr.Dataset]:
    puzzles: Any = bench.puzzles("mechanism")
    pairs = sudoku.minimal_pairs(puzzles, seed=bench.seed)
    if len(pairs.clean) < _FEWEST_PAIRS:
        raise CannotRunError(f"Only {len(pairs.clean)} of these puzzles have a minimal pair.")
    held_out = analysis.held_out(len(puzzles), share=0.5, seed=bench.seed)
    is_tested = held_out[pairs.clean.fields["puzzle"]]
    choosing, tested = (MinimalPairs(*(x[own] for x in pairs)) for own in (~is_tested, is_tested))
    corrupt = _first_step(bench, tested.corrupt)
    about = {name: ("example", x) for name, x in tested.clean.fields.items()}
    about |= {"corrupt_margin": ("example", corrupt.margin.values)}
    edit = iv.patch([f"{x}.z" for x in STACKS], donor=tested.corrupt, head=iv.each, cell=_CELL)
    return {
        "heads": _first_step(bench, tested.clean, edit).drop_dims("at_token"),
        "pairs": xr.Dataset(about),
        "boards": _boards(bench, tested),
        **_neurons(bench, choosing, tested),
        **_edges(bench, choosing, tested),
        **_subspaces(bench, pairs, is_tested),
        **setting.run(bench, pairs, is_tested, is_studied=is_studied),
    }


def _first_step(bench: Bench, puzzles: Any, edits: Any = None, **options: Any) -> xr.Dataset:
    """Sweeps the first step alone, in which the model has only the givens to go by."""
    return bench.sweep(puzzles, edits, steps=1, metrics=_metrics, **options)


def _attributed(bench: Bench, puzzles: Any, edit: iv.Edit) -> xr.DataArray:
    options: dict[str, Any] = {"objective": margin, "steps": 1, "out": bench.cache.shelf}
    with terminal.spinner("Attributing"):
        return iv.attribute(bench.model, puzzles, edit, **options).attribution


def _boards(bench: Bench, pairs: MinimalPairs) -> xr.Dataset:
    """Returns each head's attention from the pairs' cells, and the first pair's attributions."""
    records = [
        iv.record(f"{stack}.pattern", name=stack, cell=_CELL, key_cell="all") for stack in STACKS
    ]
    ran = _first_step(bench, pairs.clean, record=records)
    kept = ("example", "at_head", "at_key_cell")
    weights = [ran[x].mean([axis for axis in ran[x].dims if axis not in kept]) for x in STACKS]
    blank = sudoku.Puzzles(0 * pairs.clean.question[:1], pairs.clean.solution[:1])
    blank = blank.with_fields(**pairs.clean[0].fields)
    edit = iv.patch("input", donor=blank, cell=iv.each)
    return xr.Dataset(
        {
            "attention": (("stack", "example", "head", "cell"), np.array(weights)),
            "attribution": ("cell", _attributed(bench, pairs.clean[0], edit).values[0]),
            "question": ("cell", pairs.clean.question[0]),
        },
        {"stack": STACKS},
    )


def _neurons(bench: Bench, choosing: MinimalPairs, tested: MinimalPairs) -> dict[str, xr.Dataset]:
    """Ranks the neurons for each digit, and patches a pair's own best, and another digit's."""
    sites, rng = [f"{stack}.mlp_post" for stack in STACKS], np.random.default_rng(bench.seed)
    edit = iv.patch(sites, donor=choosing.corrupt, neuron=iv.each, cell=_CELL)
    scores = -_attributed(bench, choosing.clean, edit).transpose("example", "site", "neuron").values
    is_digit = choosing.clean.fields["digit"] == np.arange(1, 10)[:, None]
    by_digit = np.tensordot(is_digit / np.maximum(is_digit.sum(1, keepdims=True), 1), scores, 1)
    flat, digit = by_digit.reshape(9, -1), tested.clean.fields["digit"] - 1
    is_top = (-flat).argsort(1, kind="stable").argsort(1) < NEURONS
    chosen = {
        "its digit's": is_top[digit],
        "the next digit's": is_top[(digit + 1) % 9],
        "random": rng.permuted(is_top[digit], axis=1),
        "all": np.ones_like(is_top[digit]),
    }
    edits = []
    for name, masks in chosen.items():
        gates = masks.reshape(len(digit), len(sites), -1).swapaxes(0, 1).astype(np.float32)
        how: dict[str, Any] = {"donor": tested.corrupt, "part": jnp.multiply, "cell": _CELL}
        terms = (
            iv.patch(x, params=iv.per_example(own), **how)
            for x, own in zip(sites, gates, strict=True)
        )
        edits.append(iv.compose(*terms, name=name))
    ranking = xr.Dataset(
        {"score": (("digit", "stack", "neuron"), by_digit)},
        {"digit": range(1, 10), "stack": STACKS},
    )
    return {
        "neurons": _first_step(bench, tested.clean, edits).drop_dims("at_token"),
        "ranking": ranking,
    }


def _edges(bench: Bench, choosing: MinimalPairs, tested: MinimalPairs) -> dict[str, xr.Dataset]:
    options: dict[str, Any] = {"objective": margin, "out": bench.cache.shelf}
    some, others = (
        MinimalPairs(*(x[:_PAIRS_FOR_EDGES] for x in own)) for own in (choosing, tested)
    )
    with terminal.spinner("Scoring edges"):
        try:
            scores = iv.score_edges(bench.model, *some, steps=1, **options)
            sizes = [size for size in EDGES if size < scores.sizes["edge"]]
            curve = iv.faithfulness(bench.model, *others, scores, sizes=sizes, **options)
        except iv.InputError:
            # An untrained model may hardly tell the two of a pair apart, which edges refuse.
            if bench.is_twin:
                return {}
            raise
    return {"edge_scores": scores, "circuits": curve}


def _like_corrupt(output: Output, puzzle: Any) -> Float[Array, ""]:
    """Returns minus the squared distance of the cell's centred scores from the donor's."""
    gap = (output.log_probs[puzzle.fields["cell"]] - puzzle.fields["wanted"])[2:]
    return -gap.var()


def _subspaces(bench: Bench, pairs: MinimalPairs, is_tested: np.ndarray) -> dict[str, xr.Dataset]:
    """Learns the subspace of each state through which a cell's candidates reach its answer.

    The edits are of the two inputs of the step's last update of z_H. The objective cannot be
    raised by overshooting the donor.
    """
    config, recipe = bench.model.config, analysis.EditRecipe(updates=bench.protocol.edit_updates)
    places: dict[str, tuple[str, dict[str, Any]]] = {
        "z_L": ("z_L_update", {"cycle": -1, "l_cycle": -1}),
        "z_H": ("z_H_update", {"cycle": -2}) if config.H_cycles > 1 else ("z_H", {}),
    }
    wanted = _first_step(bench, pairs.corrupt).log_probs.values
    clean, corrupt = (x.with_fields(wanted=wanted) for x in pairs)
    edits, bases = [], []
    for state, (site, where) in places.items():
        where |= {"cell": _CELL}
        with terminal.progress_bar(f"Learning a subspace of {state}") as progress:
            fitted = analysis.fit_edit(
                bench.model,
                clean,
                analysis.das(site, RANK, donor=corrupt, **where),
                held_out=is_tested,
                objective=_like_corrupt,
                controls=(),
                recipe=recipe,
                steps=1,
                seed=bench.seed,
                progress=progress,
                out=bench.cache.shelf,
            )
        bases.append(fitted.params["basis"])
        rng = np.random.default_rng(bench.seed)
        spans = {
            "learned": bases[-1],
            "random": analysis.geometry.random_directions(RANK, config.width, rng),
            "whole": None,
        }
        for name, basis in spans.items():
            patch = iv.patch(site, donor=pairs.corrupt[is_tested], basis=basis, **where)
            edits.append(iv.compose(patch, name=f"{state}, {name}"))
    ran = _first_step(bench, pairs.clean[is_tested], edits).drop_dims("at_token")
    learned = xr.Dataset({"basis": (("state", "rank", "width"), bases)}, {"state": list(places)})
    return {"subspaces": ran, "bases": learned}
