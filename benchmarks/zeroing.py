"""Times the per-step zeroing sweep in scanlens and in PyTorch, side by side, on the CPU.

The job: for each puzzle, the unedited run and z_H zeroed at each of the 16 steps.
Run it on an idle machine with `make benchmark`.
"""

import dataclasses
import functools
import os
from typing import Literal

import jax
import numpy as np
import torch
import torch_zeroing
import tyro
from flax import nnx
from timing import matrix_rate, timed

import convert
import interventions as iv
from convert import upstream
from convert.torch_reasoner import TorchReasoner
from hrm_jax import Config, Reasoner, cost, sudoku


@dataclasses.dataclass(frozen=True)
class Options:
    """What to time."""

    sizes: tuple[Literal["bundled", "released"], ...] = ("bundled", "released")
    puzzles: int | None = None
    """By default 64 at the bundled size and 8 at the released size."""
    repeats: int = 3
    """Rounds. Every contender runs once in each, and its best time counts."""
    one_device: bool = False
    """Leave JAX with one CPU device, as a script that does not call use_cpu_cores has."""


@torch.inference_mode()
def fastest_batch(model: TorchReasoner, puzzles: sudoku.Puzzles) -> int:
    """Returns the batch size at which PyTorch runs all the puzzles through four steps fastest."""
    x = model.embed(torch.tensor(puzzles.tokens).long(), torch.tensor(puzzles.identifier).long())

    def run(batch: int) -> None:
        for part in x.split(batch):
            states = model.init(part)
            for _ in range(4):
                states = model.step(*states, part)

    sizes = [n for n in (2, 4, 8, 16, 32, 64) if n <= len(puzzles)] or [1]
    return min((timed(functools.partial(run, n))[1], n) for n in sizes * 5)[1]


def compare(size: str, count: int, repeats: int) -> None:
    """Prints one table."""
    model = convert.load("bundled") if size == "bundled" else Reasoner(Config(), nnx.Rngs(0))
    reference = TorchReasoner(model.config, upstream.state_dict(model))
    puzzles = sudoku.generate(count, (30, 35), seed=1)
    batch = fastest_batch(reference, puzzles)

    def ours() -> np.ndarray:
        result = iv.sweep(model, puzzles, iv.zero("z_H", step=iv.each))
        return np.column_stack([result.baseline_hamming, result.hamming])

    conditions = [(0, [step]) for step in range(model.num_steps)]
    theirs = functools.partial(torch_zeroing.sweep, reference, conditions)
    tuned = torch_zeroing.WithOneDNN(model.config, upstream.state_dict(model))
    tuned_batch = fastest_batch(tuned, puzzles)
    contenders = {
        "scanlens": ours,
        f"PyTorch with oneDNN, batches of {tuned_batch}, reusing prefixes": lambda: (
            torch_zeroing.sweep(tuned, conditions, tuned_batch, True, puzzles)
        ),
        f"PyTorch, batches of {batch}, reusing prefixes": lambda: theirs(batch, True, puzzles),
        f"PyTorch, batches of {batch}, rerunning": lambda: theirs(batch, False, puzzles),
        "PyTorch, one puzzle at a time": lambda: theirs(1, False, puzzles[: max(count // 8, 1)]),
    }
    rate, compiling, found, times = 0.0, 0.0, {}, dict.fromkeys(contenders, np.inf)
    for _ in range(repeats):
        rate = max(rate, matrix_rate("float32", "cpu"))
        for name, work in contenders.items():
            found[name], running, extra = timed(work)
            times[name], compiling = min(times[name], running / len(found[name])), compiling + extra

    print(f"\n{size} size, {count} puzzles, float32, best of {repeats}\n")
    print("| Way | Seconds a puzzle | Against scanlens | Same cells right |\n|---|---|---|---|")
    for name, taken in times.items():
        equal = (found[name] == found["scanlens"][: len(found[name])]).mean()
        print(f"| {name} | {taken:.3f} | {taken / times['scanlens']:.2f}x | {equal:.1%} |")
    if size == "released":
        print("\nRandom weights amplify rounding at every step, so final answers differ.")
    steps = model.num_steps
    achieved = (
        cost.step_flops(model.config, 81) * (steps + steps * (steps + 1) // 2) / times["scanlens"]
    )
    print(f"\nMatrix rate: {rate / 1e9:.0f} GFLOP/s.")
    print(f"scanlens: {achieved / 1e9:.0f} GFLOP/s, {achieved / rate:.0%} of it.")
    print(f"Compiling, not counted above: {compiling:.1f} s.", flush=True)


if __name__ == "__main__":
    options = tyro.cli(Options)
    jax.config.update("jax_platforms", "cpu")
    if not options.one_device:
        iv.use_cpu_cores()
    print(f"{os.cpu_count()} cores, jax {jax.__version__}, torch {torch.__version__}")
    for size in options.sizes:
        compare(size, options.puzzles or {"bundled": 64, "released": 8}[size], options.repeats)
