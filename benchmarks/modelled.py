"""Models the least time of two sweeps on an H100, from the programs that XLA compiles for one.

Nothing here is measured, and no card is needed: only the extra `h100`. The sweeps are those that
device.py times on a real one.
"""

import contextlib
import json
import tempfile
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import numpy as np
import tyro
from flax import nnx
from shapes import SHAPES

import convert
import interventions as iv
import llm_jax
from hrm_jax import Config, Reasoner, sudoku
from interventions import attention
from interventions.devices import cards, roofline

CARD = cards.CARDS["h100"]
Job = Literal["ablation", "grid", "split-grid"]
Attention = Literal["plain", "fused"]


def ablation() -> tuple[Any, ...]:
    """Zeroes z_H and z_L of the released HRM at each step and at all, for 5,000 puzzles."""
    model = Reasoner(Config(dtype="bfloat16"), nnx.Rngs(0))
    edit = iv.zero(["z_H", "z_L"], step=iv.each([*range(model.num_steps), "all"]))
    return model, sudoku.read("bundled")[np.arange(5000) % 96], edit


def grid(name: str, count: int) -> tuple[Any, ...]:
    """Patches each block's input at each position, for 16 pairs that differ in token 0 of 32."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(SHAPES[name]))
        devices = iv.virtual_devices("h100", count)
        model = convert.outline(folder, dtype="bfloat16", mesh=(1, count), devices=devices)
        clean = np.random.default_rng(0).integers(999, size=(16, 32))
        corrupt = np.column_stack([clean[:, 0] + 1, clean[:, 1:]])
        targets = {"answer": [[1]] * 16, "foil": [[2]] * 16}
        run, donor = (llm_jax.encode(model, ids, **targets) for ids in (corrupt, clean))
    return model, run, iv.patch("resid_pre", donor=donor, layer=iv.each, position=iv.each)


def show_kernels(calls: list[roofline.Call], most: int) -> None:
    """Prints the kernels that take longest, with the bytes of a run that products do not hide."""
    kernels = [kernel for call in calls for kernel in roofline.kernels(call, CARD)]
    for step, runs, bound in sorted(kernels, key=lambda kernel: -kernel.bound.seconds)[:most]:
        source = step.attribute(r'op_name="([^"]*)"')[-36:]
        shapes = " ".join(f"{shape.dtype}{list(shape.sizes)}" for shape in step.results)
        megabytes = bound.traffic * CARD.bandwidth / max(runs, 1) / 1e6
        times = f"{bound.products:7.3f} + {bound.traffic + bound.exchange:6.3f} s"
        print(f"  {times} {runs:9,.0f} x {megabytes:6.1f} MB  {step.name}  {shapes}  {source}")


def main(
    jobs: tuple[Job, ...] = ("ablation", "grid", "split-grid"),
    kinds: tuple[Attention, ...] = ("plain", "fused"),
    kernels: int = 0,
) -> None:
    """Prints a row for each job and kind of attention, and below it this many of its kernels."""
    sweeps = {
        "ablation": ablation,
        "grid": lambda: grid("Llama-3.1-8B", 1),
        "split-grid": lambda: grid("Llama-3.1-70B", 8),
    }
    print("| Sweep | Attention | GB a card | Bound, s | Products | Traffic | Exchange | Waits |")
    print("|---" * 8 + "|")
    for job in jobs:
        # Split weights have only plain attention.
        for kind in ("plain",) if job == "split-grid" else kinds:
            plain = mock.patch.object(attention, "kernel_for", return_value=None)
            watched = mock.patch.object(roofline, "time_bound", wraps=roofline.time_bound)
            with plain if kind == "plain" else contextlib.nullcontext(), watched as modelled:
                cost: Any = iv.estimate(*sweeps[job](), device="h100")
            bound = cost.time_bound
            cells = [job, kind, f"{cost.device_memory / 1e9:.1f}", f"{bound.seconds:.2f}"]
            cells += [f"{part:.2f} ({part / bound.seconds:.0%})" for part in bound[:3]]
            print("|", " | ".join([*cells, f"{bound.waits:,}"]), "|", flush=True)
            show_kernels(modelled.call_args.args[0], kernels)


if __name__ == "__main__":
    tyro.cli(main)
