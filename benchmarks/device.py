"""Measures whatever device JAX finds: against its own matrix rate, and against PyTorch.

On an accelerator the defaults are the real sizes, in bfloat16, with random weights: the paper's
ablation of 5,000 puzzles, and a patching grid of an 8B decoder. On a CPU they are small. PyTorch
runs on the same device, compiled and not, and is left out where it cannot.
"""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import torch
import torch_patching
import torch_zeroing
import transformers
import tyro
from flax import nnx
from shapes import SHAPES
from timing import matrix_rate, timed

import convert
import interventions as iv
import llm_jax
from convert import decoder_config, decoder_tensors, upstream
from convert.torch_reasoner import TorchReasoner
from hrm_jax import Config, Reasoner, sudoku

# Takes how many examples to run, and returns their scores.
Way = Callable[[int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Options:
    """What to time. Defaults in brackets are for a CPU."""

    jobs: tuple[Literal["ablation", "patching"], ...] = ("ablation", "patching")
    dtype: Literal["float32", "bfloat16"] | None = None
    """bfloat16 [float32]."""
    reasoner: Literal["bundled", "released"] | None = None
    """released [bundled]."""
    puzzles: int | None = None
    """5,000 [32]. PyTorch runs one batch of them."""
    batch: int | None = None
    """PyTorch's: 512 [32]."""
    decoder: str | None = None
    """A Llama in shapes.py: Llama-3.1-8B [SmolLM2-135M]."""
    pairs: int | None = None
    """16 [1]. They differ in their first token, so that no cell can be dropped."""
    tokens: int | None = None
    """32 [14]."""
    repeats: int = 2
    """Timed runs after the one that compiles. The best counts."""

    def settled(self, on_cpu: bool) -> "Options":
        """Fills in the defaults."""
        small = ("float32", "bundled", 32, 32, "SmolLM2-135M", 1, 14)
        real = ("bfloat16", "released", 5000, 512, "Llama-3.1-8B", 16, 32)
        names = ("dtype", "reasoner", "puzzles", "batch", "decoder", "pairs", "tokens")
        defaults = zip(names, small if on_cpu else real, strict=True)
        return dataclasses.replace(self, **{n: getattr(self, n) or x for n, x in defaults})


def ablation(options: Any, place: str | None) -> tuple[dict[str, Way], int, int, int]:
    """Zeroes z_H and z_L at each step and at all. Returns the ways, their counts, and the FLOPs."""
    model = Reasoner(Config(dtype=options.dtype), nnx.Rngs(0))
    if options.reasoner == "bundled":
        model = convert.load("bundled", dtype=options.dtype)
    # The time does not depend on the puzzle.
    puzzles = sudoku.read("bundled")[np.arange(options.puzzles) % 96]
    steps = range(model.num_steps)
    edit = iv.zero(["z_H", "z_L"], step=iv.each([*steps, "all"]))

    def ours(count: int) -> np.ndarray:
        result = iv.sweep(model, puzzles[:count], edit)
        return np.column_stack([result.baseline_hamming, result.hamming.values.reshape(count, -1)])

    ways: dict[str, Way] = {"scanlens": ours}
    conditions = [(state, at) for state in (0, 1) for at in (*([step] for step in steps), steps)]
    for compiled in (False, True) if place else ():
        kind = getattr(torch, options.dtype)
        theirs = TorchReasoner(model.config, upstream.state_dict(model), kind, place)
        theirs.step = torch.compile(theirs.step) if compiled else theirs.step
        for reuse, how in ((False, "rerunning"), (True, "reusing prefixes")):
            run = functools.partial(torch_zeroing.sweep, theirs, conditions, options.batch, reuse)
            ways[f"PyTorch, {how}{', compiled' * compiled}"] = lambda n, run=run: run(puzzles[:n])
    flops = iv.estimate(model, puzzles, edit, compile=False).flops
    return ways, options.puzzles, min(options.batch, options.puzzles), flops


def patching(options: Any, place: str | None) -> tuple[dict[str, Way], int, int, int]:
    """Patches each block's input at each position."""
    values, rng = SHAPES[options.decoder], np.random.default_rng(0)
    config = decoder_config.parse(values, options.decoder, options.dtype)
    weights = {}
    for number, (name, shape) in enumerate(config.shapes().items()):
        drawn = jax.random.normal(jax.random.key(number), shape, options.dtype)
        weights[name] = jnp.ones_like(drawn) if "norm" in name else 0.02 * drawn
    model = llm_jax.Decoder(config, weights)
    clean = rng.integers(config.vocab, size=(options.pairs, options.tokens))
    corrupt = np.column_stack([(clean[:, 0] + 1) % config.vocab, clean[:, 1:]])

    def arguments(count: int) -> tuple[Any, ...]:
        targets = {"answer": [[1]] * count, "foil": [[2]] * count}
        run, donor = (llm_jax.encode(model, ids[:count], **targets) for ids in (corrupt, clean))
        return model, run, iv.patch("resid_pre", donor=donor, layer=iv.each, position=iv.each)

    ways: dict[str, Way] = {"scanlens": lambda n: iv.sweep(*arguments(n)).logit_diff.values}
    if place:
        with torch.device(place):
            settings = transformers.AutoConfig.for_model(**values)
            theirs = transformers.AutoModelForCausalLM.from_config(settings, dtype=options.dtype)
        state = theirs.eval().requires_grad_(False).state_dict()
        for name, tensor in decoder_tensors.tensors(model):
            state[name].copy_(torch.from_numpy(tensor.astype(np.float32)))
        plain = [block.forward for block in theirs.model.layers]
        forwards = {"": plain, ", compiled": list(map(torch.compile, plain))}

        def run(way: Any, chosen: list[Any], count: int) -> np.ndarray:
            for block, forward in zip(theirs.model.layers, chosen, strict=True):
                block.forward = forward
            pairs = torch.tensor(np.stack([clean, corrupt], 1)[:count, :, None], device=place)
            return np.stack([way(theirs, *pair, 1, 2) for pair in pairs])

        for suffix, chosen in forwards.items():
            for how, way in torch_patching.BY_HAND.items():
                ways[f"PyTorch, {how}{suffix}"] = functools.partial(run, way, chosen)
    flops = iv.estimate(*arguments(options.pairs), compile=False).flops
    return ways, options.pairs, min(options.pairs, 2), flops


def report(name: str, ways: Mapping[str, Way], count: int, some: int, repeats: int) -> float:
    """Prints one table, and returns scanlens's seconds. The others' are scaled up from `some`."""
    print(f"\n{name}, {count:,} examples\n")
    print("| Way | Seconds | Against scanlens | Mean difference |\n|---|---|---|---|")
    found, times = {}, {}
    for way, work in ways.items():
        size = count if way == "scanlens" else some
        found[way] = work(some)
        runs = (timed(functools.partial(work, size))[1] for _ in range(repeats))
        times[way] = min(runs) * count / size
        gap = np.abs(found[way] - found["scanlens"]).mean()
        ratio = times[way] / times["scanlens"]
        print(f"| {way} | {times[way]:.2f} | {ratio:.2f}x | {gap:.1e} |", flush=True)
    return times["scanlens"]


if __name__ == "__main__":
    given = tyro.cli(Options)
    # PyTorch needs some of the card too.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    iv.use_cpu_cores()
    devices = jax.local_devices()
    platform = devices[0].platform
    chosen: Any = given.settled(platform == "cpu")
    torch_place = {"cpu": "cpu", "gpu": "cuda" if torch.cuda.is_available() else None}.get(platform)
    rate = matrix_rate(chosen.dtype, torch_place)
    versions = f"jax {jax.__version__}, torch {torch.__version__}"
    print(f"{len(devices)} x {devices[0].device_kind}, {versions}")
    if platform != "cpu" and devices[1:]:
        print("PyTorch runs on one of these devices, and scanlens on all.")
    print(f"{chosen}\nMatrix rate: {rate / 1e9:,.0f} GFLOP/s.")
    for job in chosen.jobs:
        *arguments, done = {"ablation": ablation, "patching": patching}[job](chosen, torch_place)
        achieved = done / report(job, *arguments, chosen.repeats)
        print(f"\nscanlens: {achieved / 1e9:,.0f} GFLOP/s, {achieved / rate:.0%} of that rate.")
