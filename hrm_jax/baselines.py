"""The four models that the HRM study compares with. Each has one state, z, and one stack."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from hrm_jax.base import Example, Fixed, PuzzleModel
from hrm_jax.config import Config
from hrm_jax.layers import Hidden, Stack, linear, matrix, truncated_normal
from hrm_jax.model import Reasoner
from interventions import Tap


class GRULayer(nnx.Module):
    """A gated recurrent unit that reads the positions left to right, as `torch.nn.GRU` does."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        # The columns hold the reset gate, the keep gate and the candidate, in that order.
        self.from_input = matrix(rngs, config.width, 3 * config.width)
        self.from_state = matrix(rngs, config.width, 3 * config.width)
        self.input_bias = nnx.Param(jnp.zeros(3 * config.width))
        self.state_bias = nnx.Param(jnp.zeros(3 * config.width))

    def __call__(self, x: Hidden, tap: Tap) -> Hidden:
        def read(h: Float[Array, "width"], seen: Float[Array, "3*width"]) -> tuple[Array, Array]:
            held = linear(h, self.from_state) + self.state_bias[...].astype(h.dtype)
            (r_x, k_x, n_x), (r_h, k_h, n_h) = jnp.split(seen, 3), jnp.split(held, 3)
            reset, keep = jax.nn.sigmoid(r_x + r_h), jax.nn.sigmoid(k_x + k_h)
            h = (1 - keep) * jnp.tanh(n_x + reset * n_h) + keep * h
            return h, h

        seen = linear(tap("resid_pre", x), self.from_input) + self.input_bias[...].astype(x.dtype)
        return tap("resid_post", jax.lax.scan(read, jnp.zeros_like(x[0]), seen)[1])


class Flat(NamedTuple):
    """The one state that passes from step to step."""

    z: Hidden


class Baseline(PuzzleModel):
    """z = f(z + x) in a Recurrent or Universal Transformer; z = f(x) in a plain one or a GRU."""

    def make_core(self, rngs: nnx.Rngs) -> None:
        config = self.config
        self.z_init = Fixed(truncated_normal(rngs.params(), (config.width,), 1.0))
        if config.arch == "gru":
            self.stack = Stack(config, config.L_layers, rngs, GRULayer)
        else:
            self.stack = Stack(config, config.L_layers, rngs)

    def init(self, example: Example) -> Flat:
        return Flat(self.everywhere(self.z_init, example))

    def update(self, carry: Flat, x: Hidden, tap: Tap) -> Flat:
        x = x if self.config.is_one_pass else carry.z + x
        return Flat(tap("z_update", self.stack(x, tap.within("block"))))

    def step(self, carry: Flat, example: Example, step: Int[Array, ""], tap: Tap) -> Flat:
        x = tap("input", self.embed(example))
        return Flat(tap("z_exit", self.cycles(Flat(tap("z", carry.z)), x, tap).z))


def build(config: Config, rngs: nnx.Rngs) -> PuzzleModel:
    """Makes an untrained model of any architecture."""
    return Baseline(config, rngs) if config.is_baseline else Reasoner(config, rngs)
