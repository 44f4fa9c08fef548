"""Qwen3.5's gated delta rule. Each head has a matrix S, which every token decays and then corrects:

    S *= exp(decay);    S += write * k (v - Sᵀk)ᵀ;    z = Sᵀq

Unrolled, z is a weighted sum of the earlier tokens' values, as in attention. So S, which is
megabytes for each token, is built only if something watches it.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from interventions import Tap
from llm_jax.batch import Batch
from llm_jax.block import Block, Hidden, standardised

_UNIT_EPS = 1e-6
Queries = Float[Array, "position head key_channel"]
Visible = Bool[Array, "position key"]
Pattern = Float[Array, "head position key"]


class _Writes(NamedTuple):
    """What each token does to the state, in float32. `decay` is a logarithm."""

    k: Float[Array, "key head key_channel"]
    v: Float[Array, "key head channel"]
    write: Float[Array, "key head"]
    decay: Float[Array, "key head"]


def output(block: Block, x: Hidden, example: Batch, tap: Tap) -> Hidden:
    """Returns the layer's output for a normalised x."""
    sizes, weights, tap = block.config.linear, block.weights, tap.within("linear")
    assert sizes
    visible, keys = block.visible(example, tap), sizes.key_heads * sizes.key_width
    mixed = _convolved(block, block.linear("linear_in", x), example, visible, tap)
    q, k, v = jnp.split(block.activate(mixed).astype(jnp.float32), [keys, 2 * keys], 1)
    q, k = (
        jnp.repeat(tap(name, _unit(y, sizes.key_width)), sizes.heads // sizes.key_heads, 1)
        for name, y in (("q", q), ("k", k))
    )
    v = tap("v", v.reshape(len(x), sizes.heads, -1))
    write = tap("write", jax.nn.sigmoid(block.product("linear_write", x, jnp.float32)))
    rate = jnp.exp(weights["linear_log_rate"].astype(jnp.float32))
    decay = block.product("linear_decay", x, jnp.float32) + weights["linear_decay_offset"]
    writes = _Writes(k, v, write, tap("decay", -rate * jax.nn.softplus(decay)))

    q = q * sizes.key_width**-0.5
    if tap.watches("state"):
        z = _through_states(q, writes, example, tap)
    else:
        writes = _Writes(*map(tap.recall, _Writes._fields, writes))
        pattern = (_pattern_of_some if tap.window else _pattern_of_all)(q, writes, visible)
        z = jnp.einsum("hqk,khc->qhc", pattern, writes.v)
    z = standardised(z, block.config)[0].astype(x.dtype) * weights["linear_gain"]
    gate = block.linear("linear_gate", x).reshape(z.shape).astype(jnp.float32)
    z = tap("z", (z * jax.nn.silu(gate)).astype(x.dtype))
    return block.linear("linear_o", z.reshape(len(x), -1))


def _convolved(block: Block, x: Array, example: Batch, visible: Visible, tap: Tap) -> Array:
    """Mixes each channel with its values at the last few tokens of the same branch."""
    kernel = block.weights["linear_kernel"][:, 0, ::-1].astype(jnp.float32)
    every, back = tap.recall("unmixed", x), tap.here(example.places)[:, None] - example.places
    total = x * kernel[:, 0]
    for lag in range(1, kernel.shape[1]):
        is_it = visible & (back == lag)
        total += jnp.where(is_it.any(1)[:, None], every[is_it.argmax(1)], 0) * kernel[:, lag]
    return total.astype(x.dtype)


def _unit(x: Array, width: int) -> Queries:
    x = x.reshape(len(x), -1, width)
    return x * jax.lax.rsqrt((x**2).sum(-1, keepdims=True) + _UNIT_EPS)


def _pattern_of_all(q: Queries, writes: _Writes, visible: Visible) -> Pattern:
    """Returns how much of each value each query gets, by one triangular system for each head."""
    # Summed back from each query, so that a long prompt's total does not swamp the recent decays.
    decays = jnp.where(visible, writes.decay.T[:, None], 0)
    later = jnp.pad(jax.lax.cumsum(decays, 2, reverse=True)[..., 1:], ((0, 0), (0, 0), (0, 1)))
    left, write = jnp.where(visible, jnp.exp(later), 0), writes.write.T
    corrections = write[..., None] * left * jnp.einsum("qhc,khc->hqk", writes.k, writes.k)
    reads = left * jnp.einsum("qhc,khc->hqk", q, writes.k)
    return reads @ _inverse(corrections) * write[:, None]


def _inverse(below: Float[Array, "*head size size"]) -> Float[Array, "*head size size"]:
    """Inverts the matrix that has these values below a diagonal of ones, a half at a time.

    JAX's own solver can deadlock when every CPU core is a device.
    """
    if (size := below.shape[-1]) == 1:
        return jnp.ones_like(below)
    half = (size + 1) // 2
    below = jnp.pad(below, [(0, 0)] * (below.ndim - 2) + [(0, size % 2)] * 2)
    first, second = _inverse(jnp.stack([below[..., :half, :half], below[..., half:, half:]]))
    corner = -second @ below[..., half:, :half] @ first
    return jnp.block([[first, jnp.zeros_like(first)], [corner, second]])[..., :size, :size]


def _pattern_of_some(q: Queries, writes: _Writes, visible: Visible) -> Pattern:
    """Does the same for a few queries, by taking each back through the tokens that it sees."""

    def undo(q: Queries, token: tuple[Array, ...]) -> tuple[Queries, Array]:
        k, write, decay, seen = token
        share = jnp.where(seen[:, None], write * (q * k).sum(-1), 0)
        earlier = jnp.exp(decay)[:, None] * (q - share[..., None] * k)
        return jnp.where(seen[:, None, None], earlier, q), share

    tokens = writes.k, writes.write, writes.decay, visible.T
    return jax.lax.scan(undo, q, tokens, reverse=True)[1].transpose(2, 1, 0)


def _through_states(q: Queries, writes: _Writes, example: Batch, tap: Tap) -> Array:
    """Returns z by the recurrence itself, so that an edit of a state reaches all later ones."""
    branches = tap.here(example.branches)
    is_first = branches != jnp.roll(branches, 1)

    def advance(states: tuple[Array, Array], token: tuple[Array, ...]) -> tuple[tuple, Array]:
        (latest, of_prompt), (index, k, v, write, decay) = states, token
        # Every branch goes on from the prompt's end.
        state = jnp.where(is_first[index], of_prompt, latest) * jnp.exp(decay)[:, None, None]
        correction = write[:, None] * (v - jnp.einsum("hkc,hk->hc", state, k))
        state = tap.token("state", state + k[..., None] * correction[:, None], index)
        return (state, jnp.where(branches[index] == 0, state, of_prompt)), state

    start = tap.before("state", jnp.zeros((*q.shape[1:], writes.v.shape[-1])))
    _, states = jax.lax.scan(advance, (start, start), (jnp.arange(len(q)), *writes))
    tap.tokens("state", states)
    tap.recall("state", states)
    return jnp.einsum("phkc,phk->phc", states, q)
