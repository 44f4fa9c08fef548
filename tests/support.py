"""Paths, reference batches and a tiny model for tests of the engine."""

import dataclasses
import re
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

import interventions as iv
from hrm_jax.training.losses import Batch
from llm_jax import strips

DATA = Path(__file__).parent / "data"
RANDOM_MODELS = ["hrm-rope", "hrm-learned", "trm-attention", "trm-mlp"]


def reference(name):
    """Returns a reference folder's batch and its expected arrays."""
    expected = dict(np.load(DATA / name / "expected.npz"))
    return Batch(expected["tokens"], expected["labels"], expected["puzzle_identifiers"]), expected


def assert_each_condition_matches(rows, ours):
    """Compares cells right with upstream's, a condition at a time. `rows` is of `expected.csv`.

    Rounding may move one unsolved puzzle. Some conditions differ from each other in no more than
    that, so none may be nearer to another's expected values than to its own.
    """
    keys = [key for key in ("edit", "site", "step", "source_step") if key in rows]
    table = rows.assign(ours=np.round(ours), theirs=rows.cells_right.astype(int))
    ours, theirs = (
        table.pivot(index="example", columns=keys, values=n) for n in ("ours", "theirs")
    )
    for condition in ours:
        moved = ours[condition] != theirs[condition]
        assert moved.sum() <= 1, condition
        assert moved.sum() == theirs.ne(ours[condition], axis=0).sum().min(), condition


STATE = iv.State("h", "h_exit")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Toy:
    """Five steps of two layers, h = tanh(h W + x), on 3 positions of width 4."""

    weights: np.ndarray
    num_steps: ClassVar = 5
    sites: ClassVar = {
        "h": iv.Site(("step",), ("position", "width"), state=STATE),
        "pre": iv.Site(("step", "layer"), ("position", "width")),
        "h_update": iv.Site(("step", "layer"), ("position", "width"), state=STATE),
        "h_exit": iv.Site(("step",), ("position", "width"), state=STATE),
        "out": iv.Site((), ("position", "width")),
    }

    def init(self, example):
        return jnp.full((3, 4), 0.5)

    def step(self, carry, example, step, tap):
        def layer(h, weight, tap):
            return tap("h_update", jnp.tanh(tap("pre", h @ weight + example)))

        return tap("h_exit", tap.scan("layer", layer, tap("h", carry), self.weights))

    def readout(self, carry, example, tap):
        return tap("out", 2 * carry)

    def halts(self, output):
        return output[0, 0] > 1


def toy(examples=7, seed=0):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(2, 4, 4)).astype(np.float32)
    return Toy(weights), 0.5 * rng.normal(size=(examples, 3, 4)).astype(np.float32)


def toy_metrics(output, example, unedited):
    return {
        "y": iv.Labelled(output, ("position", "width")),
        "moved": jnp.abs(output - unedited).max(),
    }


def toy_sweep(edits=None, *, examples=7, **options):
    return iv.sweep(*toy(examples), edits, **{"metrics": toy_metrics, "lanes": 2, **options})


def toy_by_hand(x, hook=None, steps=5):
    """Runs the toy in NumPy, from the first step. Returns its output and all that it saw.

    `hook(site, step, layer, value, seen)` may return a new value.
    """
    weights, seen = toy()[0].weights.astype(np.float64), {}

    def visit(site, step, layer, value):
        changed = hook(site, step, layer, value.copy(), seen) if hook else None
        seen[site, step, layer] = value if changed is None else changed
        return seen[site, step, layer]

    h = np.full((3, 4), 0.5)
    for step in range(steps):
        h = visit("h", step, None, h)
        for layer in range(2):
            pre = visit("pre", step, layer, h @ weights[layer] + x)
            h = visit("h_update", step, layer, np.tanh(pre))
        h = visit("h_exit", step, None, h)
    return visit("out", None, None, 2 * h), seen


def collectives(program):
    """Returns the operations in a compiled program's text that pass data between devices."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective"
    return re.findall(rf"[\w-]*(?:{kinds})[\w-]*(?=\()", program)


class Stop(KeyboardInterrupt):
    pass


def stop_after(chunks):
    """Returns a progress function that interrupts a run, as Ctrl-C would."""
    seen = []

    def progress(done, total):
        seen.append(done)
        if len(seen) == chunks:
            raise Stop

    return progress


def takes_strips(devices, axes, shape=(2, 2048, 2048)):
    """Says whether a weight would be multiplied in strips, in a program for a mesh of devices."""
    found, whole = [], jax.sharding.PartitionSpec()
    mapped = jax.shard_map(
        lambda weight: found.append(strips.suits(weight)),
        mesh=jax.sharding.Mesh(devices, axes),
        in_specs=whole,
        out_specs=None,
        axis_names={"lane"},
    )
    jax.eval_shape(mapped, jax.ShapeDtypeStruct(shape, "float32"))
    return found[0]
