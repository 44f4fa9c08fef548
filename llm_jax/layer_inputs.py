"""Gemma 4's inputs to each layer: a small embedding of the token, which the stream gates.

So a token's identity enters at every layer, and no patch of the stream removes it.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from interventions import Tap
from llm_jax.batch import Batch
from llm_jax.block import Block, Hidden, norm
from llm_jax.weights import in_place


def added(block: Block, x: Hidden, example: Batch, embedded: Hidden, tap: Tap) -> Hidden:
    """Returns what this layer's input adds to the stream x. `embedded` entered the first layer."""
    config, size = block.config, block.config.layer_input_width
    table, first = in_place(block.stacks["layer_embedding"][...], block.layer * size)

    def of_token(token: Array) -> Array:
        return jax.lax.dynamic_slice(table, (token, first), (1, size))[0].astype(x.dtype)

    looked_up = jax.vmap(of_token)(tap.here(example.tokens)) * jnp.asarray(size**0.5, x.dtype)
    stack, first = in_place(block.stacks["layer_projection"][...], block.layer * size)
    matrix = jax.lax.dynamic_slice_in_dim(stack, first, size).astype(x.dtype)
    projected = jnp.einsum("pi,oi->po", embedded, matrix) * config.width**-0.5
    projected = norm(projected, "layer_projection_norm", block.stacks, config)
    given = tap("layer_input", (projected + looked_up) * 2**-0.5)
    output = block.linear(
        "layer_input_down", block.activate(block.linear("layer_input_gate", x)) * given
    )
    return tap("layer_input_out", block.norm("layer_input_out_norm", output))
