"""Runs each expert on just the tokens that give it a weight.

Model code is written for one sequence, which has too few tokens for each expert. So the lanes of
any `vmap` around it are joined, each expert's matrices are read once, and its tokens are taken a
tile at a time. Tiles have one size, so a token's rounding does not depend on the others.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from interventions import InputError
from llm_jax.block import activated
from llm_jax.weights import in_place

# The stacks of the gate, up and down matrices, each [layer, expert, out, in].
Matrices = tuple[Array, ...]
Tokens = Float[Array, "token width"]
Weights = Float[Array, "token expert"]
# A tile is this share of all tokens, within limits. An expert's last tile is partly padding.
_TILES_IN_ALL_TOKENS, _SMALLEST_TILE, _LARGEST_TILE = 32, 8, 512


class How(NamedTuple):
    """What is fixed when it compiles.

    Attributes:
        apart: Whether to return each expert's output, and not their sum.
        every_gradient: Whether a weight of 0 gets its gradient too, which runs every expert.
    """

    activation: str
    apart: bool
    every_gradient: bool


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def weighted(
    how: How, matrices: Matrices, layer: Int[Array, ""], x: Tokens, weights: Weights
) -> Float[Array, "token *expert width"]:
    """Returns the experts' outputs times their weights, in float32."""
    return _over_all_lanes(functools.partial(_forward, how))((matrices, layer), x, weights)


def _saving(how: How, *given: Any) -> tuple[Array, Any]:
    if any(stack.perturbed for stack in given[0]):
        raise InputError("Gradients by the experts' own matrices are not implemented.")
    values = jax.tree.map(lambda primal: primal.value, given)
    return weighted(how, *values), values


def _gradients(how: How, saved: Any, by_output: Array) -> tuple[Any, ...]:
    matrices, layer, x, weights = saved
    backward = _over_all_lanes(functools.partial(_backward, how))
    return None, None, *backward((matrices, layer), x, weights, by_output)


weighted.defvjp(_saving, _gradients, symbolic_zeros=True)


def _forward(how: How, stacks: Any, x: Tokens, weights: Weights) -> Array:
    def add_tile(total: Array, expert: Array, own: Matrices, rows: Array) -> Array:
        output = _expert(how, own, *_picked(x, weights, expert, rows))
        return total.at[(rows, expert) if how.apart else rows].add(output, mode="drop")

    shape = (*weights.shape, x.shape[1]) if how.apart else x.shape
    return _for_tiles(stacks, weights != 0, x.dtype, add_tile, jnp.zeros(shape, jnp.float32))


def _backward(
    how: How, stacks: Any, x: Tokens, weights: Weights, by_output: Array
) -> tuple[Tokens, Weights]:
    def add_tile(totals: Any, expert: Array, own: Matrices, rows: Array) -> Any:
        _, pull_back = jax.vjp(
            functools.partial(_expert, how, own), *_picked(x, weights, expert, rows)
        )
        by_x, by_weight = pull_back(
            by_output.at[(rows, expert) if how.apart else rows].get(mode="clip")
        )
        return (
            totals[0].at[rows].add(by_x.astype(jnp.float32), mode="drop"),
            totals[1].at[rows, expert].set(by_weight, mode="drop"),
        )

    zeros = jnp.zeros(x.shape, jnp.float32), jnp.zeros_like(weights)
    needed = (weights != 0) | how.every_gradient
    by_x, by_weights = _for_tiles(stacks, needed, x.dtype, add_tile, zeros)
    return by_x.astype(x.dtype), by_weights


def _picked(x: Tokens, weights: Weights, expert: Array, rows: Array) -> tuple[Array, Array]:
    return x.at[rows].get(mode="clip"), weights.at[rows, expert].get(mode="clip")


def _expert(how: How, own: Matrices, x: Tokens, weight: Float[Array, "token"]) -> Tokens:
    gate, up = (jnp.einsum("ti,oi->to", x, matrix) for matrix in own[:2])
    neurons = activated(how.activation, gate) * up
    output = jnp.einsum("ti,oi->to", neurons, own[2], preferred_element_type=jnp.float32)
    return weight[:, None] * output


def _for_tiles(
    stacks: tuple[Matrices, Array],
    needed: Bool[Array, "token expert"],
    dtype: Any,
    body: Callable[[Any, Array, Matrices, Array], Any],
    state: Any,
) -> Any:
    """Runs `state = body(state, expert, its matrices, rows)` for each tile of each expert's tokens.

    The rows that pad an expert's last tile lie past the last token.
    """
    (matrices, layer), (tokens, experts) = stacks, needed.shape
    size = min(max(tokens // _TILES_IN_ALL_TOKENS, _SMALLEST_TILE), _LARGEST_TILE)
    so_far = jnp.cumsum(needed.T, 1, jnp.int32)
    (used,) = jnp.nonzero(so_far[:, -1], size=experts)

    def one_expert(number: Array, state: Any) -> Any:
        expert = used[number]

        def matrix(stack: Array) -> Array:
            stack, index = in_place(stack, expert)
            corner = jnp.array([layer, index, 0, 0], jnp.int32)
            return jax.lax.dynamic_slice(stack, corner, (1, 1, *stack.shape[2:]))[0, 0]

        own, counted = tuple(matrix(x).astype(dtype) for x in matrices), so_far[expert]

        def one_tile(tile: Array, state: Any) -> Any:
            wanted = tile * size + jnp.arange(size)
            return body(state, expert, own, (counted <= wanted[:, None]).sum(1))

        return jax.lax.fori_loop(0, (counted[-1] + size - 1) // size, one_tile, state)

    return jax.lax.fori_loop(0, jnp.count_nonzero(so_far[:, -1]), one_expert, state)


def _over_all_lanes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `vmap` join its lanes along the token axis of every argument but the first."""
    joined = jax.custom_batching.custom_vmap(function)

    @joined.def_vmap
    def rule(lanes: int, is_mapped: list[Any], stacks: Any, *arrays: Array) -> tuple[Any, Any]:
        if any(jax.tree.leaves(is_mapped[0])):
            raise InputError("The lanes of a vmap must share the experts and their layer.")
        flat = (
            jax.lax.collapse(x if mapped else jnp.broadcast_to(x, (lanes, *x.shape)), 0, 2)
            for x, mapped in zip(arrays, is_mapped[1:], strict=True)
        )
        found = jax.tree.map(lambda y: y.reshape(lanes, -1, *y.shape[1:]), joined(stacks, *flat))
        return found, jax.tree.map(lambda _: True, found)

    return joined
