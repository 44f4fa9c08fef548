"""HRM and TRM, for one example. TRM is HRM with one stack doing both updates."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Int

from hrm_jax.base import Example, Fixed, PuzzleModel
from hrm_jax.layers import Hidden, Stack, truncated_normal
from interventions import InputError, Tap


class Carry(NamedTuple):
    """The two states that pass from step to step."""

    z_H: Hidden
    z_L: Hidden


class Reasoner(PuzzleModel):
    """A Hierarchical Reasoning Model or a Tiny Recursive Model, by `config.arch`."""

    def make_core(self, rngs: nnx.Rngs) -> None:
        config = self.config
        if config.is_baseline:
            raise InputError(f"A {config.arch} model is a Baseline. Make it with hrm_jax.build.")
        # Upstream stores these in bfloat16; rounding now lets a trained model go back unchanged.
        start = truncated_normal(rngs.params(), (2, config.width), 1.0).astype(jnp.bfloat16)
        self.H_init = Fixed(start[0].astype(jnp.float32))
        self.L_init = Fixed(start[1].astype(jnp.float32))
        if config.arch == "hrm":
            self.H = Stack(config, config.H_layers, rngs)
        self.L = Stack(config, config.L_layers, rngs)

    def init(self, example: Example) -> Carry:
        return Carry(self.everywhere(self.H_init, example), self.everywhere(self.L_init, example))

    def update(self, carry: Carry, x: Hidden, tap: Tap) -> Carry:
        """z_L = f_L(z_L + (z_H + x))."""
        z_L = self.L(carry.z_L + (carry.z_H + x), tap.within("L"))
        return Carry(carry.z_H, tap("z_L_update", z_L))

    def end_cycle(self, carry: Carry, tap: Tap) -> Carry:
        """z_H = f_H(z_H + z_L)."""
        stack = self.H if self.config.arch == "hrm" else self.L
        return Carry(tap("z_H_update", stack(carry.z_H + carry.z_L, tap.within("H"))), carry.z_L)

    def step(self, carry: Carry, example: Example, step: Int[Array, ""], tap: Tap) -> Carry:
        x = tap("input", self.embed(example))
        carry = self.cycles(Carry(tap("z_H", carry.z_H), tap("z_L", carry.z_L)), x, tap)
        return Carry(tap("z_H_exit", carry.z_H), tap("z_L_exit", carry.z_L))
