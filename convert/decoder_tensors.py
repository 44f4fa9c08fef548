"""Streams a checkpoint's tensors onto the devices as a decoder's weights, and back."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from convert import decoder_table, weights
from convert.decoder_table import Tensor
from convert.weight_files import FLOATS, Stored
from interventions import InputError
from interventions.extend import Split, hosts
from llm_jax import Config, Decoder

_ALIGNMENT = 64


def tensors(model: Decoder) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a model's weights as Hugging Face stores them.

    On a CPU, only those that are fused or transposed are copied.
    """
    on_host = {name: np.asarray(weight[...]) for name, weight in model.weights.items()}
    for tensor in decoder_table.table(model.config):
        yield tensor.name, tensor.join([on_host[name][tensor.index] for name in tensor.holds])


def assemble(
    config: Config, stored: Mapping[str, Stored], split: Split
) -> tuple[Config, dict[str, Array]]:
    """Checks every tensor, then reads them one at a time and sends them to the devices."""
    names = decoder_table.standard_names(config, stored)
    config, stored = _settle_head(config, {new: stored[old] for new, old in names.items()})
    table, shapes = decoder_table.table(config, stored), config.shapes() | config.layer_shapes()
    stored = {name: stored[name] for name in decoder_table.without_spares(config, table, stored)}
    others = [
        f"not floats of 16 bits or more: {name} is {tensor.dtype}"
        for name, tensor in stored.items()
        if tensor.dtype not in FLOATS
    ]
    weights.check_shapes({tensor.name: tensor.shape for tensor in table}, stored, others)
    holders = {name: [tensor for tensor in table if name in tensor.holds] for name in shapes}
    kinds = {
        name: functools.reduce(
            jnp.promote_types, (jnp.dtype(stored[tensor.name].dtype) for tensor in own)
        )
        for name, own in holders.items()
    }

    def read(tensor: Tensor, name: str, dtype: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore"):
            part = tensor.part(stored[tensor.name].read(), name).astype(dtype, copy=False)
        if not _is_finite(part):
            raise InputError(
                f"The tensor {names.get(tensor.name, tensor.name)} is not finite in {dtype}."
            )
        return part

    def by_layer(name: str, dtype: np.dtype) -> Iterator[np.ndarray]:
        """Yields a weight's value in each layer. Its experts may be stored one by one."""
        for _, own in itertools.groupby(holders[name], lambda tensor: tensor.index[:1]):
            parts = [read(tensor, name, dtype) for tensor in own]
            yield np.stack(parts) if len(parts) > 1 else parts.pop().reshape(shapes[name])

    found, described = {}, outline(config, kinds, split)
    # Reading a tensor takes room for a copy of it, so the largest go while there is most room.
    for name in sorted(shapes, key=lambda name: -math.prod(shapes[name])):
        like = described[name]
        parts = by_layer(name, like.dtype)
        found[name] = (_in_shards if like.sharding else _whole)(like, parts).block_until_ready()
    return config, {name: found[name] for name in shapes}


def outline(
    config: Config, stored: Mapping[str, Any], split: Split
) -> dict[str, jax.ShapeDtypeStruct]:
    """Describes each weight. It keeps its stored type, unless that to compute in is narrower."""
    described = {
        name: jax.ShapeDtypeStruct(
            shape, min(map(jnp.dtype, (stored[name], config.dtype)), key=lambda t: t.itemsize)
        )
        for name, shape in config.shapes().items()
    }
    shardings = split(described, config.split_axes())
    return {name: x.update(sharding=shardings.get(name)) for name, x in described.items()}


def _is_finite(x: np.ndarray) -> bool:
    """Says whether floats hold no infinity or NaN. NumPy is slow at that in 16 bits."""
    if x.itemsize != 2 or not x.size:
        return bool(np.isfinite(x).all())
    # As integers, floats of one sign are in order of size, with infinity and then NaN on top.
    # The top of the signed ones is positive if any is, and that of the unsigned ones negative.
    tops = np.array([x.view(np.int16).max().view(np.uint16), x.view(np.uint16).max()])
    return bool(np.isfinite(tops.view(x.dtype).astype(np.float32)).all())


def _whole(like: jax.ShapeDtypeStruct, tensors: Iterator[np.ndarray]) -> Array:
    stack = _aligned(like.shape, like.dtype)
    for layer, tensor in enumerate(tensors):
        stack.reshape(-1, *tensor.shape)[layer] = tensor
    return jax.device_put(stack, may_alias=True)


def _in_shards(like: jax.ShapeDtypeStruct, tensors: Iterator[np.ndarray]) -> Array:
    """Fills a weight on the devices. Each gets only its own part, and the host holds one tensor."""
    stack = None
    for layer, tensor in enumerate(tensors):
        if tensor.shape == like.shape:
            return hosts.place(tensor, like.sharding)
        # As bits, since a CPU would widen a whole 16-bit stack to write into it.
        bits = hosts.place(tensor.view(f"uint{8 * tensor.itemsize}")[None], like.sharding)
        if stack is None:
            stack = jnp.zeros(like.shape, bits.dtype, device=like.sharding)
        stack = _set_layer(stack, bits, layer).block_until_ready()
    return _as_floats(stack, like.dtype)


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: Array, tensor: Array, layer: int) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(stack, tensor, layer, 0)


_as_floats = jax.jit(jax.lax.bitcast_convert_type, static_argnums=1)


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns an empty array that a CPU device can take over without a copy."""
    size = math.prod(shape) * dtype.itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _settle_head(config: Config, stored: dict[str, Stored]) -> tuple[Config, dict[str, Stored]]:
    """Follows transformers where a tied head is stored: it unties one that differs."""
    untied = config.model_copy(update={"tied": False})
    names = {tensor.holds[0]: tensor.name for tensor in decoder_table.table(untied)}
    if config.tied and (head := stored.get(names["head"])):
        embedding = stored.setdefault(names["embedding"], head)
        if head is not embedding and not _same(head, embedding):
            return untied, stored
        del stored[names["head"]]
    return config, stored


def _same(one: Stored, other: Stored) -> bool:
    readable = one.dtype in FLOATS and other.dtype in FLOATS
    return readable and np.array_equal(one.read(), other.read())
