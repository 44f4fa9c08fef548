"""Products with large weights on a CPU, a strip of rows at a time.

XLA copies a layer's weight out of its stack, and widens it, before every product. For a large one
that takes longer than the product itself. A strip is still in the cache when it is multiplied.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

# In numbers, not bytes.
_SMALLEST_IN_STRIPS, _STRIP = 1 << 22, 1 << 20
_FEWEST_ROWS = 32


def suits(stack: Float[Array, "layer output input"]) -> bool:
    """Says whether a weight is large, and is traced for CPU devices that each hold all of it."""
    mesh: Any = jax.sharding.get_abstract_mesh()
    on_cpu = getattr(mesh.abstract_device, "device_kind", None) == "cpu"
    is_large = math.prod(stack.shape[1:]) >= _SMALLEST_IN_STRIPS and _rows(stack) >= _FEWEST_ROWS
    return on_cpu and mesh.are_all_axes_manual and is_large


def product(
    x: Float[Array, "position input"],
    stack: Float[Array, "layer output input"],
    layer: Int[Array, ""],
) -> Float[Array, "position output"]:
    """Returns x times the transpose of one layer's weight, in float32."""
    rows, (_, outputs, inputs) = _rows(stack), stack.shape

    def strip(first: Int[Array, ""]) -> Float[Array, "position row"]:
        # Tied to its index, or XLA widens the whole stack ahead of the loop.
        tied, first = jax.lax.optimization_barrier((stack, first))
        corner = jnp.array([layer, first, 0], jnp.int32)
        weight = jax.lax.dynamic_slice(tied, corner, (1, rows, inputs))[0].astype(x.dtype)
        return jnp.einsum("pi,oi->po", x, weight, preferred_element_type=jnp.float32)

    return jax.lax.map(strip, jnp.arange(0, outputs, rows)).swapaxes(0, 1).reshape(len(x), outputs)


def _rows(stack: Float[Array, "layer output input"]) -> int:
    """Returns the rows of a strip: the largest power of two that fits and divides the weight's."""
    _, outputs, inputs = stack.shape
    return math.gcd(outputs, 1 << max(_STRIP // inputs, _FEWEST_ROWS).bit_length() - 1)
