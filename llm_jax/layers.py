"""A block's two halves. Each runs whichever kind of attention, or of MLP, its layer has."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array

from interventions import Tap
from llm_jax import experts, linear_attention
from llm_jax.batch import Batch
from llm_jax.block import Block, Hidden
from llm_jax.config import Config

# What passes from step to step: the residual stream alone, or a dict that has it under STREAM
# beside shared keys and values or a looped model's states.
Carry = Any
STREAM = "stream"


def stream_of(carry: Carry) -> Hidden:
    """Returns the residual stream, which is also what the readout gets."""
    return carry[STREAM] if isinstance(carry, dict) else carry


def nothing_shared(config: Config, x: Hidden) -> dict[str, Array]:
    """Returns zeros in place of the keys and values that some layers hand on to later ones."""
    return {name: jnp.zeros((len(x), *shape), x.dtype) for name, shape in _shared(config).items()}


def attention(
    block: Block, x: Hidden, example: Batch, carry: Carry, tap: Tap
) -> tuple[Hidden, dict[str, Array]]:
    """Returns what attention adds to the residual stream, and any keys and values to hand on."""
    x, larger = block.norm("attn_norm", x), dataclasses.replace(block, scope="global")
    kinds: Any = {
        "attention": lambda found, tap: block.attention(x, example, found[1], tap),
        "global": lambda found, tap: larger.attention(x, example, found[1], tap),
        "linear": lambda found, tap: (linear_attention.output(block, x, example, tap), found[1]),
    }
    found = jnp.zeros_like(x), {name: carry[name] for name in _shared(block.config)}
    for part, body in kinds.items():
        found = block.if_it_has(part, body, found, tap)
    return block.output("attn", found[0], tap), found[1]


def mlp(block: Block, x: Hidden, tap: Tap) -> Hidden:
    """Returns what the MLP, and any experts, add to the residual stream."""
    normed, wider = block.norm("mlp_norm", x), dataclasses.replace(block, scope="wide")
    kinds: Any = {
        "mlp": lambda _, tap: block.mlp(normed, tap),
        "wide": lambda _, tap: wider.mlp(normed, tap),
        "experts": lambda plain, tap: experts.output(block, x, normed, plain, tap),
    }
    output = jnp.zeros_like(x)
    for part, body in kinds.items():
        output = block.if_it_has(part, body, output, tap)
    return block.output("mlp", output, tap)


def _shared(config: Config) -> dict[str, tuple[int, int]]:
    """Returns the shape of one token's keys and values, for each kind of layer that shares them."""
    kinds = {"": config, "global_": config.global_heads} if config.layers_sharing_kv else {}
    return {
        prefix + name: (own.kv_heads, own.head_width)
        for prefix, own in kinds.items()
        for name in "kv"
        if own
    }
