"""Runs of a decoder with edges cut: any set of them at once, or each of some alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from llm_jax.block import Block, gated
from llm_jax.edges import apart, plain
from llm_jax.edges.apart import Heads
from llm_jax.edges.plain import Final, Past, Sources, Stack, Stream
from llm_jax.edges.rows import Row, View
from llm_jax.model import Decoder

Cut = Float[Array, "receiver sender"]


class Changes(NamedTuple):
    """Each sender's source minus its output in this run, and attention's raw output.

    Where a norm follows attention, as in Gemma, the heads' changes are those before it.
    """

    by_sender: Float[Array, "sender token width"]
    raw: Float[Array, "layer token width"]


class Trace(NamedTuple):
    """What enters each layer of the clean run, and what cutting one edge adds to its receiver."""

    inputs: Float[Array, "layer token width"]
    changes: Float[Array, "sender token width"]
    past: Past


def run(model: Decoder, rows: Row, sources: Sources, cut: Float[Array, "place"]) -> Final:
    """Gives each receiver the residual stream plus the changes of its cut edges."""
    config, x = model.config, plain.embedded(model, rows.live).astype(jnp.float32)
    by_receiver = cut.reshape(-1, 1 + config.layers * (config.heads + 1))
    return plain.scored(rows, last_input(by_receiver, x, model, rows, sources))


@jax.custom_vjp
def last_input(cut: Cut, x: Stream, model: Stack, rows: Row, sources: Sources) -> Stream:
    """Returns what the receiver after the last layer gets, if x enters the first; in float32."""
    return _forward(cut, x, model, rows, sources)[0]


def _forward(cut: Cut, x: Stream, model: Stack, rows: Row, sources: Sources) -> tuple[Stream, Any]:
    layers = model.config.layers
    by_sender = jnp.zeros((cut.shape[1], *x.shape)).at[0].set(sources.sent.embed - x)

    def one_layer(carry: tuple[Stream, Changes], item: tuple[Array, Cut]) -> tuple[Any, Stream]:
        (x, changes), (layer, own_cut) = carry, item
        # The changes of this layer and of later ones are still 0.
        inputs = x + _mixed(model, changes, own_cut)
        added, own = _layer(model, rows, sources, layer, inputs, own_cut[-1])
        by_sender = apart.with_layer(changes.by_sender, layer, own.by_sender)
        return (x + added, Changes(by_sender, changes.raw.at[layer].set(own.raw))), x

    start = x, Changes(by_sender, jnp.zeros((layers, *x.shape)))
    (x, changes), entering = jax.lax.scan(one_layer, start, _by_layer(cut, layers))
    last = x + _mixed(model, changes, cut[-1:])[0]
    return last, (cut, model, rows, sources, entering, changes)


def _backward(saved: Any, by_last: Stream) -> tuple[Any, ...]:
    """Returns the gradients by `cut` and by x.

    Left to itself, JAX would keep the changes as each layer saw them. Each is written once, so the
    final ones serve all.
    """
    cut, model, rows, sources, entering, changes = saved
    config, unmix = model.config, _unmixer(model, changes)
    by_changes, by_last_cut = unmix(cut[-1:], by_last[None])

    def one_layer(carry: tuple[Stream, Changes], item: Any) -> tuple[Any, Cut]:
        (by_x, by_changes), ((layer, own_cut), x) = carry, item
        first = 1 + layer * (config.heads + 1)
        is_earlier = jnp.arange(cut.shape[1]) < first
        inputs = x + _mixed(model, changes, is_earlier * own_cut)
        by_own = jax.lax.dynamic_slice_in_dim(by_changes.by_sender, first, config.heads + 1)
        call = functools.partial(_layer, model, rows, sources, layer)
        pull_back = jax.vjp(call, inputs, own_cut[-1])[1]
        by_inputs, by_mlp_cut = pull_back((by_x, Changes(by_own, by_changes.raw[layer])))
        more, by_cut = unmix(is_earlier * own_cut, by_inputs)
        # As a product, this sum is many times quicker on a CPU.
        by_x += jnp.tensordot(jnp.ones(len(by_inputs)), by_inputs, 1)
        by_changes = jax.tree.map(jnp.add, by_changes, more)
        return (by_x, by_changes), (is_earlier * by_cut).at[-1].add(by_mlp_cut)

    items = _by_layer(cut, config.layers), entering
    (by_x, by_changes), by_cut = jax.lax.scan(one_layer, (by_last, by_changes), items, reverse=True)
    by_cut = jnp.concatenate([by_cut.reshape(-1, cut.shape[1]), by_last_cut])
    return by_cut, by_x - by_changes.by_sender[0], None, None, None


last_input.defvjp(_forward, _backward)


def _unmixer(model: Stack, changes: Changes) -> Callable[[Cut, Array], tuple[Changes, Cut]]:
    """Returns the function that takes the gradient by `_mixed`'s result back to its arguments."""
    if model.config.features.norms_outputs:
        return lambda cut, by: jax.vjp(functools.partial(_mixed, model), changes, cut)[1](by)
    # JAX's own rule would transpose all the changes in every layer.
    columns = jax.lax.optimization_barrier(changes.by_sender.reshape(len(changes.by_sender), -1).T)

    def unmix(cut: Cut, by_inputs: Array) -> tuple[Changes, Cut]:
        by_changes = Changes(jnp.tensordot(cut.T, by_inputs, 1), jnp.zeros_like(changes.raw))
        return by_changes, by_inputs.reshape(len(cut), -1) @ columns

    return unmix


def _by_layer(cut: Cut, layers: int) -> tuple[Int[Array, "layer"], Array]:
    return jnp.arange(layers), cut[:-1].reshape(layers, -1, cut.shape[1])


def _layer(
    model: Stack,
    rows: Row,
    sources: Sources,
    layer: Int[Array, ""],
    inputs: Float[Array, "receiver token width"],
    mlp_cut: Float[Array, "sender"],
) -> tuple[Stream, Changes]:
    """Returns what a layer adds, and its own changes. `inputs` are from the layers before it."""
    config, block = model.config, model.block(layer)
    past = jax.tree.map(lambda x: x[layer], sources.past)
    z = _heads(block, inputs, plain.view_of(rows), past)
    attended, raw = apart.written(block, z)
    by_heads, read = apart.head_changes(block, sources.sent.z[layer], z), inputs[-1]
    if not config.parallel:
        from_heads = jax.lax.dynamic_slice_in_dim(
            mlp_cut, 1 + layer * (config.heads + 1), config.heads
        )
        change = jnp.tensordot(from_heads, by_heads, 1)
        read += attended + apart.after_output_norm(model, layer, raw, change)
    added = apart.mlp_output(block, read).astype(jnp.float32)
    by_sender = jnp.concatenate([by_heads, (sources.sent.mlp[layer] - added)[None]])
    return attended + added, Changes(by_sender, raw)


def _heads(
    block: Block, inputs: Float[Array, "receiver token width"], view: View, past: Past
) -> Heads:
    parts = zip("qkv", jnp.split(inputs[:-1], 3), strict=True)
    q, k, v = (apart.projected(block, name, own) for name, own in parts)
    z = apart.attended(block, q, k, v, view, past)
    if not block.config.features.gates_heads:
        return z
    # A head's gate reads what its query does.
    return gated(z, apart.projected(block, "head_gate", inputs[: block.config.heads]))


def added_by_layer(
    block: Block, inputs: Float[Array, "receiver token width"], view: View, past: Past
) -> Stream:
    """Returns what a layer adds. `inputs` lack only what its heads send to its own MLP."""
    attended = apart.written(block, _heads(block, inputs, view, past))[0]
    read = inputs[-1] if block.config.parallel else inputs[-1] + attended
    return attended + apart.mlp_output(block, read)


def _mixed(model: Stack, changes: Changes, cut: Cut) -> Float[Array, "receiver token width"]:
    """Returns what the cut edges add to each receiver's input."""
    config = model.config
    if not config.features.norms_outputs:
        return jnp.tensordot(cut, changes.by_sender, 1)

    # Each receiver mixes a layer's heads first, and then applies its own copy of their norm.
    @jax.checkpoint
    def add_layer(total: Array, layer: Array) -> tuple[Array, None]:
        first, senders = 1 + layer * (config.heads + 1), config.heads + 1
        shares = jax.lax.dynamic_slice_in_dim(cut, first, senders, 1)
        own = jax.lax.dynamic_slice_in_dim(changes.by_sender, first, senders)
        by_heads = jnp.tensordot(shares[:, :-1], own[:-1], 1)
        by_heads = apart.after_output_norm(model, layer, changes.raw[layer], by_heads)
        return total + by_heads + shares[:, -1, None, None] * own[-1], None

    by_embed = cut[:, 0, None, None] * changes.by_sender[0]
    return jax.lax.scan(add_layer, by_embed, jnp.arange(config.layers))[0]


def trace(model: Decoder, rows: Row, sources: Sources) -> Trace:
    """Runs the clean prompts, for `cut_each`."""
    _, own, inputs = plain.run(model, rows, plain.embedded(model, rows.live), sources.past)
    return Trace(inputs, apart.sender_changes(model, sources.sent, own), sources.past)


def cut_each(
    model: Decoder, row: Row, clean: Trace, layer: Int[Array, ""], places: Int[Array, "edge"]
) -> Final:
    """Runs one row for each of some edges into one layer, from that layer on.

    Edges into the logits go with the last layer.
    """
    config, block, count = model.config, model.block(layer), len(places)
    # From here on, each edge has a row of its own.
    rows = jax.tree.map(lambda x: jnp.repeat(x, count, 0), row)
    view, x = plain.view_of(rows), jnp.tile(clean.inputs[layer], (count, 1))

    def past_at(layer: Array) -> Past:
        return jax.tree.map(lambda x: jnp.repeat(x[layer], count, 0), clean.past)

    receivers, senders = jnp.divmod(places, len(clean.changes))
    in_layer = 3 * config.heads + 1
    chosen = receivers - layer * in_layer == jnp.arange(in_layer + 1)[:, None]
    added = (chosen[:, :, None, None] * clean.changes[senders]).reshape(in_layer + 1, *x.shape)
    x = (x + added_by_layer(block, x + added[:-1], view, past_at(layer))).astype(config.dtype)

    def later_layer(layer: Array, x: Stream) -> Stream:
        return plain.step(model, x, view, layer, past_at(layer))[0]

    last = jax.lax.fori_loop(layer + 1, config.layers, later_layer, x)
    return plain.scored(rows, last + added[-1])
