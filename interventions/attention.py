"""Fused attention, for runs in which nothing looks at the pattern."""

import ctypes
import functools
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float

from interventions.devices import cards
from interventions.devices.meshes import MODEL

# Several units in the last place of bfloat16, for outputs of size 1.
_AGREES_WITHIN = 0.05
# Compiling cuDNN's kernel needs the card. For a virtual one, an opaque call takes its place.
_STAND_IN = "scanlens_attention_stand_in"
_DO_NOTHING = ctypes.CFUNCTYPE(None)(lambda: None)


class Kernel(NamedTuple):
    """An implementation of `jax.nn.dot_product_attention`, and the calls that it is trusted with.

    Attributes:
        masked: Whether those have a mask, or have none.
        widest: The most channels in a head.
    """

    name: str
    masked: bool
    widest: int = 128

    def suits(self, q: Float[Array, "position head channel"], visible: Array | None) -> bool:
        """Says whether it takes this call."""
        fits = q.shape[-1] % 8 == 0 and q.shape[-1] <= self.widest
        return fits and self.masked == (visible is not None)


def kernel_for(mesh: Mesh, dtype: Any, *, masked: bool) -> Kernel | None:
    """Returns cuDNN's kernel where it applies: on a GPU, in 16 bits, with whole weights."""
    device = mesh.local_devices[0]
    if device.platform != "gpu" or jnp.dtype(dtype).itemsize != 2 or MODEL in mesh.shape:
        return None
    # cuDNN's limit on heads doubled with Hopper. Other makers' cards have no such number.
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    widths = (256, 128) if major.isdigit() and int(major) >= 9 else (128,)
    if cards.is_virtual(device):
        return Kernel(_STAND_IN, masked, widths[0])
    for kernel in (Kernel("cudnn", masked, widest) for widest in widths):
        if not (fault := fault_of(kernel, device, dtype)):
            return kernel
    warnings.warn(f"Fused attention is not used here: {fault}.", stacklevel=1)
    return None


@functools.cache
def fault_of(kernel: Kernel, device: jax.Device, dtype: Any) -> str:
    """Compares a kernel with plain attention, mapped over lanes. Returns what is wrong, if any.

    What cuDNN accepts depends on the card and on the versions of cuDNN and JAX.
    """
    rng = np.random.default_rng(0)
    for queries, keys, kv_heads, channels in [
        (82, 82, 4, 64),
        (15, 15, 2, kernel.widest),
        (1, 23, 2, 64),
    ]:
        shapes = [(queries, 4), (keys, kv_heads), (keys, kv_heads)]
        qkv = [rng.normal(size=(3, *shape, channels)).astype(dtype) for shape in shapes]
        visible = (rng.random((3, queries, keys)) < 0.5) | (np.arange(keys) == 0)
        arguments = jax.device_put((*qkv, visible if kernel.masked else None), device)
        try:
            ours, plain = (np.asarray(_mapped(n, *arguments), float) for n in (kernel.name, "xla"))
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            return str(error).partition("\n")[0] or type(error).__name__
        if not np.abs(ours - plain).max() < _AGREES_WITHIN:
            return "its results differ"
    return ""


@functools.partial(jax.jit, static_argnums=0)
def _mapped(name: str, q: Array, k: Array, v: Array, visible: Array | None) -> Array:
    scale = q.shape[-1] ** -0.5
    return jax.vmap(lambda q, k, v, seen: fused(name, q, k, v, scale, seen))(q, k, v, visible)


def fused(
    name: Any,
    q: Float[Array, "position head channel"],
    k: Float[Array, "key kv_head channel"],
    v: Float[Array, "key kv_head channel"],
    scale: float,
    visible: Bool[Array, "position key"] | None = None,
) -> Float[Array, "position head channel"]:
    """Returns softmax(scale q kᵀ) v by the kernel of this name, without building the pattern.

    The lanes of any `vmap` around it become the kernel's batch. JAX's own rule for mapping cuDNN
    would need a mask for each head, and all of q, k and v mapped along their first axis.
    """

    @jax.custom_batching.custom_vmap
    def batched(q: Array, k: Array, v: Array, mask: Array | None) -> Array:
        if name == _STAND_IN:
            return _stand_in(q, k, v, mask)
        return jax.nn.dot_product_attention(q, k, v, mask=mask, scale=scale, implementation=name)

    @batched.def_vmap
    def over_lanes(lanes: int, is_mapped: list[Any], *arrays: Any) -> tuple[Array, bool]:
        def joined(x: Array, mapped: bool) -> Array:
            return jax.lax.collapse(x if mapped else jnp.broadcast_to(x, (lanes, *x.shape)), 0, 2)

        z = batched(*jax.tree.map(joined, list(arrays), list(is_mapped)))
        return z.reshape(lanes, -1, *z.shape[1:]), True

    return batched(q[None], k[None], v[None], None if visible is None else visible[None, None])[0]


def _stand_in(q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    """Has the operands, result and layouts of cuDNN's call, which takes a mask as a bias."""
    _register_stand_in()
    bias = [] if mask is None else [jnp.where(mask, 0, -jnp.inf).astype(q.dtype)]
    result = jax.ShapeDtypeStruct(q.shape, q.dtype)
    return jax.ffi.ffi_call(_STAND_IN, result, custom_call_api_version=2)(q, k, v, *bias)


@functools.cache
def _register_stand_in() -> None:
    """Gives the call a target, without which XLA would not compile it. It is never run."""
    jax.ffi.register_ffi_target(_STAND_IN, jax.ffi.pycapsule(_DO_NOTHING), "CUDA", api_version=0)
