"""Measures how a sweep's time and memory grow with its rows, and what planning and saving cost.

For Linux.
"""

import concurrent.futures
import math
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import tyro
from loading import peak

import convert
import interventions as iv
from hrm_jax import sudoku
from interventions.extend import Scores, prepare
from interventions.results.frame import Frame
from interventions.store import fingerprint, journal

# Examples and conditions: a hundred thousand rows, and a million in three ways.
_SHAPES = [(6_250, 16), (62_500, 16), (100, 1000), (1000, 1000), (10, 10_000), (10, 100_000)]
# The dimensions that are planned: strengths alone, and then steps by coordinates by strengths.
_PLANNED = [(50_000,), (1_000_000,), (4, 8, 1_562), (4, 8, 31_250)]


class Tiny(NamedTuple):
    """Four steps of h = tanh(h W + x), at width 8."""

    weight: np.ndarray

    num_steps = 4
    sites = {"h": iv.Site(("step",), ("width",))}  # noqa: RUF012

    def init(self, example: Any) -> Any:
        return jnp.zeros_like(example)

    def step(self, h: Any, example: Any, step: Any, tap: iv.Tap) -> Any:
        return jnp.tanh(tap("h", h) @ self.weight + example)

    def readout(self, h: Any, example: Any, tap: iv.Tap) -> Any:
        return h


def distance(output: Any, example: Any, unedited: Any) -> dict[str, Any]:
    """The one metric."""
    return {"distance": jnp.linalg.norm(output - unedited)}


def rows(examples: int, conditions: int) -> str:
    """Returns a row of the table. The program has compiled before the clock starts."""
    iv.use_cpu_cores()
    rng = np.random.default_rng(0)
    model, data = Tiny(rng.normal(size=(8, 8))), rng.normal(size=(examples, 8)).astype(np.float32)

    def run(data: np.ndarray, count: int) -> Any:
        edit = iv.add("h", np.ones(8), strength=iv.each(np.linspace(0, 1, count)), step=1)
        with tempfile.TemporaryDirectory() as folder:
            return iv.sweep(model, data, edit, metrics=distance, out=folder)

    run(data[:10], 16)
    before, start = peak(), time.perf_counter()
    result = run(data, conditions)
    sizes = f"{result.nbytes / 1e6:.1f} | {(peak() - before) / 1e6:.0f} | {peak() / 1e6:.0f}"
    return f"| {examples:,} x {conditions:,} | {time.perf_counter() - start:.1f} | {sizes} |"


def planning(*shape: int) -> str:
    """Returns a row of the second table: the host's seconds of CPU before anything runs."""
    model, data = Tiny(np.eye(8)), np.zeros((10, 8), np.float32)
    options: dict[str, Any] = {"seed": 0, "precision": "highest", "lanes": None, "devices": None}
    where = {"step": 1} if len(shape) == 1 else {"step": iv.each, "width": iv.each}
    prepare(model, data, iv.zero("h"), **options)
    before, times = peak(), [time.process_time()]
    edit = iv.add("h", np.ones(8), strength=iv.each(np.linspace(0, 1, shape[-1])), **where)
    job = prepare(model, data, edit, **options)
    times.append(time.process_time())
    frame = Frame.of(job, Scores({}, {}, None), streams=False)
    times.append(time.process_time())
    fingerprint.of(job, frame)
    times.append(time.process_time())
    assert len(job.grid.conditions) == math.prod(shape)
    seconds = " | ".join(f"{part:.2f}" for part in np.diff(times))
    conditions = " x ".join(f"{length:,}" for length in shape)
    return f"| {conditions} | {seconds} | {(peak() - before) / 1e6:.0f} |"


def saving(repeats: int) -> str:
    """Times the bundled model's zeroing sweep with and without an output folder."""
    iv.use_cpu_cores()
    model, puzzles, edit = (
        convert.load("bundled"),
        sudoku.read("bundled"),
        iv.zero("z_H", step=iv.each),
    )
    commit, committing = journal.Journal.commit, []

    def timed_commit(self: journal.Journal) -> None:
        start = time.perf_counter()
        commit(self)
        committing.append(time.perf_counter() - start)

    journal.Journal.commit = timed_commit
    iv.sweep(model, puzzles[:1], edit)
    times = np.zeros((repeats, 2))
    for turn, saves in np.ndindex(times.shape):
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            iv.sweep(model, puzzles, edit, out=folder if saves else None)
            times[turn, saves] = time.perf_counter() - start
    plain, saved = times.min(0)
    return (
        f"{len(puzzles)} puzzles, best of {repeats}: {plain:.2f} s, and {saved:.2f} s with saving "
        f"({saved / plain - 1:+.1%}). The host spent {sum(committing) / times[:, 1].sum():.1%} of "
        "that committing."
    )


def main(repeats: int = 5) -> None:
    """Runs each measurement in a new process."""
    print("| Rows | Seconds | Results, MB | Growth, MB | Peak, MB |\n|---|---|---|---|---|")
    for shape in _SHAPES:
        _print_apart(rows, *shape)
    print("\n| Conditions | Plan, s | Labels, s | Fingerprint, s | Growth, MB |")
    print("|---|---|---|---|---|")
    for lengths in _PLANNED:
        _print_apart(planning, *lengths)
    print()
    _print_apart(saving, repeats)


def _print_apart(measure: Callable[..., str], *arguments: int) -> None:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own:
        print(own.submit(measure, *arguments).result(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
