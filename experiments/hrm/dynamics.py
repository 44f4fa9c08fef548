"""Where the states go in a long run, how much the start matters, and what restarts gain."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr

import analysis
import interventions as iv
from experiments.cli import terminal
from experiments.hrm import planted
from experiments.hrm.bench import STATES, Bench
from experiments.study.suite import CannotRunError, Results
from hrm_jax import Output

# The deviations of the noise on both starting states, whose own size is 1.
SCALES = (0.01, 0.3, 1.0)
RESTARTS = (2, 4, 8)
_MAP_SIDE, _MAP_REACH, _PLANTED_STARTS = 21, 1.0, 16


def run(bench: Bench) -> Results:
    """Follows each puzzle for many steps, and then spends as many on several shorter runs."""
    if bench.model.config.dtype != "float32":
        raise CannotRunError("It needs --dtype float32, since fewer bits would hide slow movement.")
    bench.require("dynamics", puzzles=4)
    puzzles, steps = bench.puzzles("dynamics"), bench.protocol.long_run
    window = {"steps": steps, "window": steps // 4, "seed": bench.seed}

    def follow() -> xr.Dataset:
        with terminal.progress_bar("Following orbits") as progress:
            return analysis.dynamics.orbits(bench.model, puzzles, progress=progress, **window)

    long = bench.sweep(puzzles, steps=steps, by_step=True)
    answers, scored = long.answer_by_step.values, puzzles.labels[:, None] != 0
    changed = ((answers[:, 1:] != answers[:, :-1]) & scored).any(-1)
    orbits = bench.cache.scores("orbits", follow).assign(
        solved=("example", long.solved.values),
        solved_by_step=(("example", "at_step"), long.solved_by_step.values),
        answer_changes=("example", changed[:, -window["window"] :].any(1)),
    )

    # The scale is chosen on a quarter of the puzzles, and restarts are scored on the others.
    held_out = analysis.held_out(len(puzzles), share=0.75, seed=bench.seed)
    basins = _restarted(bench, puzzles[~held_out], iv.each(SCALES), max(RESTARTS), steps)
    scale = float(chosen(basins, "vote").mean("example").idxmax("scale"))
    restarts = {
        f"restarts_{count}": _restarted(bench, puzzles[held_out], scale, count, steps)
        for count in RESTARTS
    }
    others = {"split": xr.Dataset({"held_out": ("example", held_out)}), "basins": basins}
    if not bench.is_twin:
        others |= {"map": _basin_map(bench, puzzles[~held_out], basins), "planted": _planted(bench)}
    return Results.of(
        {"orbits": orbits[["exponent", "period", "solved", "answer_changes", "kind"]]},
        course=orbits[["move", "solved_by_step"]],
        **restarts,
        **others,
    )


def _metrics(output: Output, puzzle: Any, unedited: Output) -> dict[str, Any]:
    standard = puzzle.metrics(output, puzzle, unedited)
    answer = iv.Labelled(jnp.where(puzzle.labels != 0, standard["answer"].values, 0), ("cell",))
    scores = {name: standard[name] for name in ("solved", "hamming")}
    return scores | {"answer": answer, "confidence": jax.nn.sigmoid(output.q_logits[0])}


def _restarted(bench: Bench, puzzles: Any, scale: Any, count: int, budget: int) -> xr.Dataset:
    """Shares a budget of steps among some runs, each from its own noisy start."""
    noisy = (iv.noise(state, scale=scale, sample=iv.each(range(count)), step=0) for state in STATES)
    return bench.sweep(puzzles, iv.compose(*noisy), steps=budget // count, metrics=_metrics)


def chosen(restarts: xr.Dataset, rule: str) -> xr.DataArray:
    """Says whether a rule picks a restart that solves the puzzle.

    "vote" takes the commonest whole answer, and of equals the most confident. "confidence" goes by
    the halting head alone. "any" looks at the solution, so no rule can beat it.
    """
    if rule == "any":
        return restarts.solved.any("sample")
    score = restarts.confidence.astype(float) / 2
    if rule == "vote":
        score = score + alike(restarts)
    return restarts.solved.isel(sample=score.argmax("sample"), drop=True)


def alike(restarts: xr.Dataset) -> xr.DataArray:
    """Counts, for each restart, those of its puzzle that give the same whole answer."""
    answers = restarts.answer
    return (answers == answers.rename(sample="other")).all("at_cell").sum("other")


def _basin_map(bench: Bench, puzzles: Any, basins: xr.Dataset) -> xr.Dataset:
    """Moves the start of z_H over a plane, in the puzzle whose restarts are most evenly split."""
    example = int(abs(basins.solved.mean(["scale", "sample"]) - 0.5).argmin("example"))
    config, side = bench.model.config, min(_MAP_SIDE, bench.protocol.long_run // 3)
    shape = (2, config.first_cell + puzzles.question.shape[1], config.width)
    axes = np.random.default_rng(bench.seed).normal(size=shape)
    moves = np.linspace(-_MAP_REACH, _MAP_REACH, side).round(6).tolist()
    edits = (
        iv.add("z_H", axis, strength=iv.each(moves, name=name), step=0)
        for name, axis in zip(("up", "across"), axes, strict=True)
    )
    ran = bench.sweep(puzzles[example], iv.compose(*edits), metrics=_metrics)
    return ran[["hamming"]].isel(example=0, drop=True)


def _planted(bench: Bench) -> xr.Dataset:
    """Follows the logistic map, whose kinds of orbit and exponents are known."""
    r = np.repeat(np.array(list(planted.LOGISTIC), np.float32), _PLANTED_STARTS)
    starts = np.random.default_rng(bench.seed).uniform(0.1, 0.9, len(r)).astype(np.float32)
    found = analysis.dynamics.orbits(planted.Logistic(), {"r": r, "start": starts}, exponents=1)
    return found[["exponent", "kind"]].assign(r=("example", r))
