"""Fused attention, for runs in which nothing looks at the pattern."""

import functools
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from interventions.devices.meshes import MODEL

# Several units in the last place of bfloat16, for outputs of size 1.
_AGREES_WITHIN = 0.05


def fused(
    kernel: Any,
    q: Float[Array, "position head channel"],
    k: Float[Array, "key kv_head channel"],
    v: Float[Array, "key kv_head channel"],
    scale: float,
    visible: Bool[Array, "position key"] | None = None,
) -> Float[Array, "position head channel"]:
    """Returns softmax(scale q kᵀ) v without building the pattern."""
    mask = None if visible is None else visible[None, None]
    return jax.nn.dot_product_attention(
        q[None], k[None], v[None], mask=mask, scale=scale, implementation=kernel
    )[0]


def suits(q: Float[Array, "position head channel"]) -> bool:
    """Says whether the kernel takes heads of this size."""
    return q.shape[-1] % 8 == 0 and q.shape[-1] <= 128


def kernel_for(mesh: Mesh, dtype: Any) -> str | None:
    """Returns cuDNN's kernel where it applies: on a GPU, in 16 bits, with whole weights."""
    device = mesh.local_devices[0]
    applies = device.platform == "gpu" and jnp.dtype(dtype).itemsize == 2
    return (
        "cudnn" if applies and MODEL not in mesh.shape and works("cudnn", device, dtype) else None
    )


@functools.cache
def works(kernel: str, device: jax.Device, dtype: Any) -> bool:
    """Compares a kernel with plain attention, mapped over lanes as a sweep maps it.

    What cuDNN accepts under `vmap` depends on the card and on the versions of cuDNN and JAX.
    """
    rng = np.random.default_rng(0)
    for queries, keys, kv_heads, masked in [(82, 82, 4, 0), (16, 16, 2, 1), (1, 24, 2, 1)]:
        shapes = [(queries, 4), (keys, kv_heads), (keys, kv_heads)]
        qkv = [rng.normal(size=(3, *shape, 64)).astype(dtype) for shape in shapes]
        visible = (rng.random((3, queries, keys)) < 0.5) | (np.arange(keys) == 0)
        arguments = jax.device_put((*qkv, visible if masked else None), device)
        try:
            ours, plain = (np.asarray(_mapped(k, *arguments), float) for k in (kernel, "xla"))
            fault = "" if np.abs(ours - plain).max() < _AGREES_WITHIN else "its results differ"
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            fault = str(error).partition("\n")[0] or type(error).__name__
        if fault:
            warnings.warn(f"Fused attention is not used here: {fault}.", stacklevel=1)
            return False
    return True


@functools.partial(jax.jit, static_argnums=0)
def _mapped(kernel: str, *arguments: Any) -> Array:
    return jax.vmap(lambda q, k, v, visible: fused(kernel, q, k, v, 0.125, visible))(*arguments)
