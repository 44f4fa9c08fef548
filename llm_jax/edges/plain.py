"""Runs of rows with no edge cut, through the decoder's own step, and what the senders output.

Outside attention, the live tokens of all rows lie on one axis, `token`.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from interventions import Tap
from interventions.extend import Window
from llm_jax.block import Block
from llm_jax.config import Config
from llm_jax.edges.rows import Row, Tokens, View
from llm_jax.model import Decoder

Stream = Float[Array, "token width"]
Final = Float[Array, "row slot scored width"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stretch:
    """Some neighbouring layers of a decoder, which stand for a whole one and count from 0."""

    model: Decoder
    layers: range = dataclasses.field(metadata={"static": True})

    @property
    def config(self) -> Config:
        """The sizes."""
        whole = self.model.config
        return whole.model_copy(update={"windows": tuple(whole.windows[n] for n in self.layers)})

    def block(self, layer: Int[Array, ""]) -> Block:
        """As for a decoder."""
        return self.model.block(self.layers.start + layer)

    def layer(self, x: Stream, view: Any, layer: Int[Array, ""], tap: Tap) -> Stream:
        """As for a decoder."""
        return self.model.layer(x, view, self.layers.start + layer, tap)


Stack = Decoder | Stretch


class Past(NamedTuple):
    """The keys, after RoPE, and the values of the shared tokens."""

    k: Float[Array, "*layer row shared kv_head channel"]
    v: Float[Array, "*layer row shared kv_head channel"]


class Sent(NamedTuple):
    """The senders' outputs. A head's is kept before the output projection, where it is small."""

    embed: Stream
    z: Float[Array, "layer token head channel"]
    mlp: Float[Array, "layer token width"]


class Sources(NamedTuple):
    """What cut edges carry, what the readout then gets, and the shared tokens."""

    sent: Sent
    final: Final
    past: Past


def view_of(rows: Row) -> View:
    """Returns the live tokens, which see the shared ones and each other."""
    return View(rows.live, jax.tree.map(lambda *x: jnp.concatenate(x, -1), rows.shared, rows.live))


def embedded(model: Decoder, tokens: Tokens) -> Stream:
    """Returns the embedding's output."""
    return model.embed(jax.tree.map(jnp.ravel, tokens))


def scored(rows: Row, x: Stream) -> Final:
    """Returns the residual stream at each slot's scored positions."""
    by_row = x.reshape(len(rows.scored), -1, x.shape[-1])
    return jax.vmap(lambda own, positions: own[positions])(by_row, rows.scored)


def step(
    model: Stack, x: Stream, view: View, layer: Int[Array, ""], past: Past | None
) -> tuple[Stream, dict[str, Array], Past]:
    """Runs one layer. Returns its output, its `z` and `mlp_out`, and its own keys and values."""

    def one_row(x: Array, view: Any, past: Past | None) -> Any:
        def recall(name: str, own: Array, at: Any) -> Array:
            return own if past is None else jnp.concatenate([getattr(past, name), own])

        def keep(site: str, value: Array, at: Any) -> tuple[Array, dict[str, Array]]:
            return value, {site: value} if site in ("z", "mlp_out") else {}

        tap = Tap(keep, window=Window(jnp.arange(len(x)), recall, {}), watched=frozenset())
        return (model.layer(x, view, layer, tap), tap.kept), Past(**tap.recalled)

    by_row, own = jax.vmap(one_row)(x.reshape(*view.places.shape, -1), view, past)
    x, kept = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), by_row)
    return x, kept, own


def run(model: Stack, rows: Row, x: Stream, past: Past) -> tuple[Stream, Sent, Array]:
    """Runs the live tokens from this embedding. Also returns what entered each layer."""

    def one_layer(x: Stream, item: tuple[Array, Past]) -> tuple[Stream, Any]:
        output, kept, _ = step(model, x, view_of(rows), *item)
        return output, (kept, x)

    last, (kept, inputs) = jax.lax.scan(one_layer, x, (jnp.arange(model.config.layers), past))
    return last, Sent(x, kept["z"], kept["mlp_out"]), inputs


def past_of(model: Decoder, rows: Row) -> Past:
    """Runs the shared tokens."""
    return run_shared(model, rows, embedded(model, rows.shared))[1]


def run_shared(model: Stack, rows: Row, x: Stream) -> tuple[Stream, Past]:
    """Does that from their embedding, and also returns what leaves the last layer."""
    config = model.config
    if not rows.shared.tokens.size:
        shape = (config.layers, *rows.shared.tokens.shape, config.kv_heads, config.head_width)
        return x, Past(*jnp.zeros((2, *shape), config.dtype))

    def one_layer(x: Stream, layer: Array) -> tuple[Stream, Past]:
        x, _, own = step(model, x, View(rows.shared, rows.shared), layer, None)
        return x, own

    return jax.lax.scan(one_layer, x, jnp.arange(config.layers))


def totals(model: Decoder, rows: Row, weights: Float[Array, "row"]) -> tuple[Sent, Sent]:
    """Sums the senders' outputs over first tokens, and over the prompts' later tokens.

    The first token's activations are often a hundred times as large as the others'.
    """
    _, sent, _ = run(model, rows, embedded(model, rows.live), past_of(model, rows))
    return summed(sent, shares_of(rows, weights))


def shares_of(rows: Row, weights: Float[Array, "row"]) -> Float[Array, "2 token"]:
    """Returns how much each token counts among first tokens, and among later ones."""
    live = rows.live
    counts = weights[:, None] * ((live.slots >= 0) & (live.branches == 0))
    return (counts * jnp.stack([live.places == 0, live.places > 0])).reshape(2, -1)


def summed(sent: Sent, kinds: Float[Array, "2 token"]) -> tuple[Sent, Sent]:
    """Returns the sums of some outputs with those shares, and the sums of the shares."""
    sent, count = jax.tree.map(lambda x: x.astype(jnp.float32), sent), kinds.sum(1)
    sums = Sent(kinds @ sent.embed, jnp.einsum("kt,lthc->lkhc", kinds, sent.z), kinds @ sent.mlp)
    return sums, Sent(count[:, None], count[:, None, None], count[:, None])


def kinds_of(rows: Row) -> Int[Array, "token"]:
    """Returns which of the two means each token takes."""
    return (rows.live.places > 0).ravel().astype(jnp.int32)


def spread(means: Sent, kind: Int[Array, "token"]) -> Sent:
    """Returns each token's means."""
    return Sent(means.embed[kind], means.z[:, kind], means.mlp[:, kind])


def sources(model: Decoder, rows: Row, means: Sent | None) -> Sources:
    """Runs the shared tokens; and the corrupt prompts, unless cut edges carry means."""
    past = past_of(model, rows)
    if means is None:
        corrupt = embedded(model, rows.live._replace(tokens=rows.corrupt))
        last, sent, _ = run(model, rows, corrupt, past)
        return Sources(sent, scored(rows, last), past)

    def add_layer(x: Array, item: tuple[Array, Array, Array]) -> tuple[Array, None]:
        block, z = model.block(item[0]), item[1].reshape(2, -1).astype(model.config.dtype)
        return x + block.output("attn", block.linear("o", z), Tap()) + item[2], None

    by_layer = (jnp.arange(model.config.layers), means.z, means.mlp)
    last = jax.lax.scan(add_layer, means.embed, by_layer)[0]
    kind = kinds_of(rows)
    return Sources(spread(means, kind), scored(rows, last[kind]), past)
