"""Estimates every edge's score at once: its sender's change times its receiver's gradient.

The gradients are averaged over the points first, and multiplied by the changes once. A pass costs
no more than an ordinary one: it does not give each head an input of its own, but finds the gradient
by each head's query, key and value, and takes that back through the norm afterwards.

The norm makes u = f P x of an input x, where P centres it (or does nothing) and f is a number for
each token. A head's query is q = W (gain * u) + constant. If g is the gradient by q, that by x is

    P (gain * Wᵀ f g) - u (f g · W (gain * u)) / width.

`Probes` are zeros that are put where their gradients are the two factors with f g in them.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from llm_jax.block import Block, standardised
from llm_jax.edges import apart, plain
from llm_jax.edges.plain import Final, Past, Sent, Sources, Stream
from llm_jax.edges.rows import Row, View
from llm_jax.model import Decoder


class Probes(NamedTuple):
    """Added to each head's query, key and value; scaling them; and added to the MLP's input."""

    added: tuple[Float[Array, "*layer token head channel"], ...]
    scaling: tuple[Float[Array, "*layer token head"], ...]
    mlp: Float[Array, "*layer token width"]


def scores(
    model: Decoder, rows: Row, sources: Sources, total: Callable[[Final], Array], points: int
) -> tuple[Float[Array, "place"], Final]:
    """Returns the estimates, and the clean run, which is the last of the points."""
    config, view = model.config, plain.view_of(rows)
    clean = plain.embedded(model, rows.live)
    by_head = (config.layers, len(clean), config.heads)
    zeros = Probes(
        (jnp.zeros((*by_head, config.head_width)),) * 3,
        (jnp.zeros(by_head),) * 3,
        jnp.zeros((config.layers, *clean.shape)),
    )

    def objective(probes: Probes, at_logits: Stream, x: Stream) -> tuple[Array, Any]:
        # Products are kept for the way back, and all else is computed again. Otherwise JAX would
        # keep a copy of every layer's weights.
        @functools.partial(
            jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False
        )
        def one_layer(x: Stream, item: tuple[Array, Past, Probes]) -> tuple[Stream, Any]:
            return _layer(model.block(item[0]), x, view, *item[1:])

        last, seen = jax.lax.scan(one_layer, x, (jnp.arange(config.layers), sources.past, probes))
        final = plain.scored(rows, last + at_logits)
        return total(final), (final, *seen)

    def one_point(carry: Any, share: Array) -> tuple[Any, Any]:
        x = (share * clean + (1 - share) * sources.sent.embed).astype(config.dtype)
        gradient = jax.grad(objective, (0, 1), has_aux=True)
        (found, at_logits), (final, units, z, mlp) = gradient(zeros, jnp.zeros(x.shape), x)
        sums = jax.tree.map(jnp.add, carry[0], (found.added, found.mlp, at_logits))
        return (sums, (final, z, mlp)), (units, found.scaling)

    latest = (
        jnp.zeros(sources.final.shape),
        *(jnp.zeros(x.shape, config.dtype) for x in (sources.sent.z, sources.sent.mlp)),
    )
    start = (zeros.added, zeros.mlp, jnp.zeros(clean.shape)), latest
    shares = (jnp.arange(1, points + 1) / points).at[-1].set(1)
    ((added, at_mlp, at_logits), (final, z, mlp)), (units, scaling) = jax.lax.scan(
        one_point, start, shares
    )
    changes = apart.sender_changes(model, sources.sent, Sent(clean, z, mlp))
    # The barrier keeps this one transposition out of the loop.
    changes = jax.lax.optimization_barrier(changes.reshape(len(changes), -1).T)

    def into_heads(layer: Array) -> Float[Array, "receiver sender"]:
        own_added = jnp.concatenate([x[layer] for x in added], 1)
        own_scaling = jnp.concatenate([x[:, layer] for x in scaling], 2)
        gradients = _by_inputs(model.block(layer), own_added, own_scaling, units[:, layer])
        return gradients.reshape(len(gradients), -1) @ changes

    heads = jax.lax.map(into_heads, jnp.arange(config.layers))
    others = jnp.concatenate([at_mlp, at_logits[None]]).reshape(config.layers + 1, -1) @ changes
    layers = jnp.concatenate([heads, others[:-1, None]], 1)
    return jnp.concatenate([layers.ravel(), others[-1]]) / points, final


def _layer(block: Block, x: Stream, view: View, past: Past, probes: Probes) -> tuple[Stream, Any]:
    """Returns the layer's output; and its first norm's u, its heads' z and its MLP's output."""
    config = block.config
    unit, factor = standardised(x, config)
    scaled, factor = (unit * _gain(block)).astype(config.dtype), factor[..., None]

    def by_head(y: Array) -> Array:
        return apart.for_query_heads(y.reshape(len(y), -1, config.head_width), config.heads)

    def probed(name: str, added: Array, scaling: Array) -> Array:
        varying = by_head(block.product(name, scaled, jnp.float32))
        y = varying + factor * (added + scaling[..., None] * varying)
        if config.features.norm == "layer":
            y += by_head(block.product(name, block.weights["attn_norm_bias"][None], jnp.float32))
        if name in config.biases:
            y += by_head(block.weights[f"{name}_bias"][None])
        return y.astype(config.dtype)

    q, k, v = map(probed, "qkv", probes.added, probes.scaling)
    z = apart.attended(block, q, k, v, view, past)
    middle = x + apart.written(block, z)[0].astype(config.dtype)
    read = (x if config.parallel else middle) + probes.mlp
    added = apart.mlp_output(block, read)
    return middle + added, (unit, z, added)


def _by_inputs(
    block: Block,
    added: Float[Array, "token receiver channel"],
    scaling: Float[Array, "point token receiver"],
    units: Float[Array, "point token width"],
) -> Float[Array, "receiver token width"]:
    """Returns the gradient by the input of each query, key and value, summed over the points."""
    config = block.config
    stored = (apart.by_head(block, name) for name in "qkv")
    weights = jnp.concatenate([jnp.repeat(x, config.heads // len(x), 0) for x in stored])
    weights = weights * _gain(block)
    if config.features.norm == "layer":
        weights -= weights.mean(-1, keepdims=True)
    through = jnp.einsum("trc,rcd->rtd", added, weights)
    return through - jnp.einsum("ptr,ptd->rtd", scaling / config.width, units)


def _gain(block: Block) -> Float[Array, "width"]:
    gain = block.weights["attn_norm"].astype(jnp.float32)
    return 1 + gain if block.config.features.norm == "rms_plus_one" else gain
