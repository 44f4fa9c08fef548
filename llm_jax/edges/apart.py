"""One layer of a decoder with its receivers and its senders apart.

Each query head has a query, a key and a value of its own, also where heads share a KV head. Each
receiver has its own copy of the norm before it.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from interventions import Tap
from llm_jax import layers
from llm_jax.block import Block
from llm_jax.edges.plain import Past, Sent, Stack, Stream
from llm_jax.edges.rows import View

Heads = Float[Array, "token head channel"]


def by_head(block: Block, name: str) -> Float[Array, "stored_head channel width"]:
    """Returns the weights of "q", "k" or "v"."""
    return block.weights[name].reshape(-1, block.config.head_width, block.config.width)


def for_query_heads(x: Float[Array, "*token stored_head channel"], heads: int) -> Array:
    """Repeats each KV head for the query heads that share it."""
    return jnp.repeat(x, heads // x.shape[-2], axis=-2)


def projected(block: Block, name: str, inputs: Float[Array, "head token width"]) -> Heads:
    """Returns each head's query, key or value, from that head's own input."""
    config, weights = block.config, by_head(block, name)
    x = block.norm("attn_norm", inputs.astype(config.dtype))
    x = x.reshape(len(weights), -1, config.width)
    y = jnp.einsum("ktd,kcd->ktc", x, weights, preferred_element_type=jnp.float32)
    if name in config.biases:
        y += block.weights[f"{name}_bias"].reshape(len(weights), 1, -1)
    return y.reshape(config.heads, -1, config.head_width).swapaxes(0, 1).astype(config.dtype)


def attended(block: Block, q: Heads, k: Heads, v: Heads, view: View, past: Past) -> Heads:
    """Returns each head's output, before the output projection."""
    config = block.config
    if config.features.norms_heads:
        q, k = block.norm("q_norm", q), block.norm("k_norm", k)
    q, k = (block.rotate(x, view.places.ravel()) for x in (q, k))

    def one_row(q: Array, own: Past, view: View, past: Past) -> Array:
        k, v = (
            jnp.concatenate([for_query_heads(earlier, config.heads), x])
            for earlier, x in zip(past, own, strict=True)
        )
        visible = block.visible(view, Tap())
        return block.attend(q, k, v, visible, Tap())

    by_row = jax.tree.map(lambda x: x.reshape(*view.places.shape, *x.shape[1:]), (q, Past(k, v)))
    return jax.vmap(one_row)(by_row[0], by_row[1], view, past).reshape(q.shape)


def written(block: Block, z: Heads) -> tuple[Stream, Stream]:
    """Returns what attention adds, and the same before any norm of its output; in float32."""
    raw = block.linear("o", z.reshape(len(z), -1).astype(block.config.dtype))
    return block.output("attn", raw, Tap()).astype(jnp.float32), raw.astype(jnp.float32)


def mlp_output(block: Block, x: Stream) -> Stream:
    """Returns what the MLP adds, given its input."""
    return layers.mlp(block, x.astype(block.config.dtype), Tap())


def head_changes(block: Block, source: Heads, z: Heads) -> Float[Array, "head token width"]:
    """Returns what each head's source would change in attention's output, before any norm."""
    config = block.config
    weights = block.weights["o"].reshape(config.width, config.heads, -1)
    change = (source.astype(jnp.float32) - z).astype(config.dtype)
    return jnp.einsum("thc,dhc->htd", change, weights, preferred_element_type=jnp.float32)


def after_output_norm(model: Stack, layer: Any, raw: Stream, changes: Array) -> Array:
    """Returns what each change of attention's raw output becomes in the residual stream."""
    if not model.config.features.norms_outputs:
        return changes
    block = model.block(layer)
    return block.output("attn", raw + changes, Tap()) - block.output("attn", raw, Tap())


def sender_changes(model: Stack, source: Sent, own: Sent) -> Float[Array, "sender token width"]:
    """Returns what a receiver's input changes by, if just its edge from each sender is cut."""
    embed = source.embed.astype(jnp.float32) - own.embed
    heads = model.config.heads

    def add_layer(layer: Array, changes: Array) -> Array:
        block, z = model.block(layer), own.z[layer]
        by_heads = head_changes(block, source.z[layer], z)
        by_heads = after_output_norm(model, layer, written(block, z)[1], by_heads)
        by_mlp = source.mlp[layer].astype(jnp.float32) - own.mlp[layer]
        return with_layer(changes, layer, jnp.concatenate([by_heads, by_mlp[None]]))

    changes = jnp.zeros((1 + model.config.layers * (heads + 1), *embed.shape)).at[0].set(embed)
    return jax.lax.fori_loop(0, model.config.layers, add_layer, changes)


def with_layer(by_sender: Array, layer: Any, own: Float[Array, "head+1 token width"]) -> Array:
    """Writes the values of one layer's heads and MLP among those of all senders."""
    return jax.lax.dynamic_update_slice_in_dim(by_sender, own, 1 + layer * len(own), 0)
