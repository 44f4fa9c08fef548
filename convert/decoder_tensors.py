"""Hugging Face's names for a decoder's tensors, and streaming them onto the devices."""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from convert import weights
from interventions import InputError, hosts
from interventions.meshes import Split
from llm_jax import Config, Decoder

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_OUTSIDE = {"embedding": _EMBEDDING, "head": _HEAD, "final_norm": "model.norm.weight"}
_IGNORED = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*rotary_emb\.inv_freq")
_TEXT_TOWER = {"language_model.": "", "model.language_model.": "model."}
_ALIGNMENT = 64


class Stored(NamedTuple):
    """A tensor that has not been read yet."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]


def names(config: Config) -> dict[str, list[str]]:
    """Returns, for each of our weights, its tensor's name, or that of each layer's."""
    parts = {name: f"self_attn.{name}_proj" for name in "qkvo"}
    parts |= {name: f"mlp.{name}_proj" for name in ("gate", "up", "down")}
    parts |= {"q_norm": "self_attn.q_norm", "k_norm": "self_attn.k_norm"}
    parts |= {"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
    if config.norms_outputs:
        # Here that name belongs to the norm of attention's output.
        parts |= {"attn_out_norm": parts["mlp_norm"], "mlp_norm": "pre_feedforward_layernorm"}
        parts |= {"mlp_out_norm": "post_feedforward_layernorm"}

    def in_layers(name: str) -> list[str]:
        tensor = f"{parts[name.removesuffix('_bias')]}.{'bias' if '_bias' in name else 'weight'}"
        return [f"model.layers.{layer}.{tensor}" for layer in range(config.layers)]

    return {
        name: [_OUTSIDE[name]] if name in _OUTSIDE else in_layers(name) for name in config.shapes()
    }


def tensors(model: Decoder) -> Iterator[tuple[str, np.ndarray]]:
    """Yields a model's weights under Hugging Face's names. On a CPU they are not copied."""
    for name, theirs in names(model.config).items():
        weight = np.asarray(model.weights[name][...])
        yield from zip(theirs, weight[None] if name in _OUTSIDE else weight, strict=True)


def assemble(
    config: Config, stored: Mapping[str, Stored], split: Split
) -> tuple[Config, dict[str, Array]]:
    """Checks every tensor, then reads them one at a time and sends them to the devices."""
    config, stored = _settle_head(config, _text_tower(stored))
    table, shapes = names(config), config.shapes() | config.layer_shapes()
    weights.check_shapes({each: shapes[name] for name in table for each in table[name]}, stored)
    kinds = {
        name: functools.reduce(jnp.promote_types, (stored[each].dtype for each in theirs))
        for name, theirs in table.items()
    }

    def read(name: str, dtype: np.dtype) -> np.ndarray:
        with np.errstate(over="ignore"):
            tensor = stored[name].read().astype(dtype, copy=False)
        if not np.isfinite(tensor).all():
            raise InputError(f"The tensor {name} is not finite in {dtype}.")
        return tensor

    found, described = {}, outline(config, kinds, split)
    # Reading a tensor takes room for a copy of it, so the largest go while there is most room.
    for name in sorted(table, key=lambda name: -math.prod(shapes[name])):
        like = described[name]
        parts = map(functools.partial(read, dtype=like.dtype), table[name])
        found[name] = (_in_shards if like.sharding else _whole)(like, parts).block_until_ready()
    return config, {name: found[name] for name in table}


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


def _text_tower(stored: Mapping[str, Stored]) -> dict[str, Stored]:
    kept: dict[str, Stored] = {}
    for name, tensor in stored.items():
        prefix = next((prefix for prefix in _TEXT_TOWER if name.startswith(prefix)), "")
        plain = _TEXT_TOWER.get(prefix, "") + name.removeprefix(prefix)
        if not _IGNORED.fullmatch(name):
            # A second tensor for the same place keeps its name, and is reported as unused.
            kept[name if plain in kept or (prefix and plain in stored) else plain] = tensor
    return kept


def _settle_head(config: Config, stored: dict[str, Stored]) -> tuple[Config, dict[str, Stored]]:
    """Follows transformers where a tied head is stored: it unties one that differs."""
    if config.tied and _HEAD in stored:
        stored.setdefault(_EMBEDDING, stored[_HEAD])
        head, embedding = stored[_HEAD], stored[_EMBEDDING]
        if head is not embedding and not np.array_equal(head.read(), embedding.read()):
            return config.model_copy(update={"tied": False}), stored
        del stored[_HEAD]
    return config, stored
