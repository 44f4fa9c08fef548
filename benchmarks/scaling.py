"""Measures how a sweep's time and memory grow with its rows, and what saving costs. For Linux."""

import concurrent.futures
import multiprocessing
import tempfile
import time
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import tyro
from loading import peak

import convert
import interventions as iv
from hrm_jax import sudoku
from interventions.store import journal

# Examples and conditions: a hundred thousand rows, and a million in three ways.
_SHAPES = [(6_250, 16), (62_500, 16), (100, 1000), (1000, 1000), (10, 10_000), (10, 100_000)]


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
    for work in [*((rows, *shape) for shape in _SHAPES), (saving, repeats)]:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as own:
            print(own.submit(*work).result(), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
