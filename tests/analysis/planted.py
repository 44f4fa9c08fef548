"""A model whose state holds two facts: one that its output uses, and a decoy that it ignores."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

import interventions as iv

WIDTH = 32
AXES = np.linalg.qr(np.random.default_rng(0).normal(size=(WIDTH, WIDTH)))[0].T.astype(np.float32)
USED, DECOY = AXES[:2]
_STATE = iv.State("h", "h_exit")


class Planted(NamedTuple):
    """Its state is the example itself, which it never sees again, and its answer is one sign."""

    reads: np.ndarray = USED

    num_steps = 2
    sites = {  # noqa: RUF012
        "h": iv.Site(("step",), ("position", "width"), state=_STATE),
        "h_exit": iv.Site(("step",), ("position", "width"), state=_STATE),
        "out": iv.Site((), ("position", "width")),
    }

    def init(self, example):
        return example["state"]

    def step(self, h, example, step, tap):
        return tap("h_exit", tap("h", h))

    def readout(self, h, example, tap):
        return tap("out", h) @ self.reads


def accuracy(output, example, unedited):
    # The threshold is off zero so that what rounding leaves of an erased fact cannot be read.
    return {"accuracy": jnp.mean((output > 0.3) == example["used"])}


def examples(count=100, positions=10):
    rng = np.random.default_rng(1)
    used, decoy = rng.random((2, count, positions)) < 0.5
    state = rng.normal(0, 0.25, (count, positions, WIDTH))
    state += (2 * used[..., None] - 1) * USED + (2 * decoy[..., None] - 1) * DECOY
    return {"state": state.astype(np.float32), "used": used, "decoy": decoy}
