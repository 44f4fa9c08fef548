"""Runs of an HRM or a TRM with edges cut.

A norm acts on the sum after every part, so a part's output reaches nothing beyond its own block
directly. A block's input is the sum of up to three senders: two states and the embedding, or the
block before. Its receivers are each head's query, key and value, the MLP, and its own output. The
last two each have their own copy of the norm that follows the heads.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from hrm_jax.base import Example
from hrm_jax.edges import graph as edge_graph
from hrm_jax.edges.graph import INPUTS
from hrm_jax.layers import Block, Hidden, Stack, rms_norm, rope
from hrm_jax.model import Carry, Reasoner
from interventions import Tap


class Sent(NamedTuple):
    """What a block's senders output. A head's is kept before the output projection."""

    mixed: Array
    mlp: Hidden
    output: Hidden


class Senders(NamedTuple):
    """A value for every sender. Those of the blocks have the axes of their loops."""

    embed: Hidden
    L: Sent
    H: Sent


class Signal(NamedTuple):
    """A sender's output, and what a cut edge from it adds to that."""

    value: Hidden
    change: Hidden


@dataclasses.dataclass(frozen=True)
class CutRun:
    """One example's run with edges cut.

    `senders` has each one's source; or, with `changes_are_fixed`, what a cut edge from it adds.
    """

    model: Reasoner
    steps: int
    cut: Float[Array, "place"]
    senders: Senders
    changes_are_fixed: bool

    def whole(self, example: Example, x: Hidden) -> Hidden:
        """Runs from this embedding, and returns what the readout gets."""
        states = (z.astype(jnp.float32) for z in self.model.init(example))
        start = Carry(*(Signal(z, jnp.zeros_like(z)) for z in states))  # type: ignore[arg-type]
        # Each step is run again on the way back, so that only the states are held.
        one_step = jax.checkpoint(functools.partial(self.step, self.embedded(x)))
        return self.last(jax.lax.fori_loop(0, self.steps, one_step, start))

    def embedded(self, x: Hidden) -> Signal:
        """Returns the embedding as a sender."""
        return self._signal(x, self.senders.embed)

    def last(self, carry: Any) -> Hidden:
        """Returns what the readout gets of the last states."""
        return carry.z_H.value + self.cut[-1] * carry.z_H.change

    def step(self, x: Signal, step: Int[Array, ""], carry: Any) -> Any:
        """Runs one step. The carry holds a `Signal` for each state."""
        model = self.model
        high = model.H if model.config.arch == "hrm" else model.L
        low_cut, high_cut = edge_graph.by_level(self.cut, model.config, self.steps)

        def update(carry: Any, item: Any) -> tuple[Any, None]:
            return carry._replace(z_L=self._stack(model.L, [*carry, x], *item)), None

        def cycle(carry: Any, item: Any) -> tuple[Any, None]:
            carry = jax.lax.scan(update, carry, item[0])[0]
            return carry._replace(z_H=self._stack(high, list(carry), *item[1])), None

        items = (low_cut, self.senders.L), (high_cut, self.senders.H)
        return jax.lax.scan(cycle, carry, jax.tree.map(lambda x: x[step], items))[0]

    def _stack(self, stack: Stack, inputs: list[Signal], cut: Array, sent: Sent) -> Signal:
        def padded(changes: list[Hidden]) -> Float[Array, "input position width"]:
            return jnp.pad(jnp.stack(changes), ((0, INPUTS - len(changes)), (0, 0), (0, 0)))

        def one_block(carry: tuple[Hidden, Array], item: Any) -> tuple[Any, None]:
            output = self._block(*carry, *item)
            return (output.value, padded([output.change])), None

        start: Any = sum(x.value for x in inputs), padded([x.change for x in inputs])
        value, changes = jax.lax.scan(one_block, start, (stack.blocks, cut, sent))[0]
        return Signal(value, changes[0])

    def _block(self, x: Hidden, changes: Array, block: Block, cut: Array, sent: Sent) -> Signal:
        config = self.model.config
        inputs = x + jnp.tensordot(cut[:, :INPUTS], changes, 1)
        own = inputs[:-2].astype(config.dtype)
        if config.mixer == "attention":
            mixed, axis = self._heads(block, own, sent.mixed), -1
        else:
            signal = self._signal(block.mix(own[0].T, Tap(), "").T, sent.mixed)
            # The norm after this mixer runs along the positions.
            mixed, axis = signal._replace(change=signal.change[None]), -2
        summed = inputs[-2:] + mixed.value + jnp.tensordot(cut[-2:, INPUTS:-1], mixed.change, 1)
        for_mlp, for_output = rms_norm(summed.swapaxes(axis, -1), config.norm_eps).swapaxes(
            axis, -1
        )
        mlp = self._signal(block.mlp(for_mlp.astype(config.dtype), Tap(), ""), sent.mlp)
        output = rms_norm(for_output + mlp.value + cut[-1, -1] * mlp.change, config.norm_eps)
        return self._signal(output, sent.output)

    def _heads(self, block: Block, inputs: Array, source: Array) -> Signal:
        """Returns attention's output, and each head's change to it."""
        config, attention = self.model.config, block.attention
        weights = attention.qkv[...].astype(config.dtype).reshape(config.width, len(inputs), -1)
        q, k, v = jnp.split(jnp.einsum("rpd,drc->prc", inputs, weights), 3, axis=1)
        if config.positions == "rope":
            q, k = rope(q, config.rope_theta), rope(k, config.rope_theta)
        scores = jnp.einsum("qhc,khc->hqk", q, k, preferred_element_type=jnp.float32)
        pattern = jax.nn.softmax(scores * config.head_width**-0.5).astype(config.dtype)
        z = self._signal(jnp.einsum("hqk,khc->qhc", pattern, v), source)
        out = attention.out[...].reshape(config.heads, -1, config.width)
        return Signal(
            jnp.einsum("phc,hcd->pd", z.value, out), jnp.einsum("phc,hcd->hpd", z.change, out)
        )

    def _signal(self, value: Array, given: PyTree) -> Signal:
        change = given if self.changes_are_fixed else minus(given, value)
        return Signal(value.astype(jnp.float32), change)


def minus(source: Array, value: Array) -> Array:
    """Returns the difference, in float32."""
    return source.astype(jnp.float32) - value
