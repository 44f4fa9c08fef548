"""The table of a decoder's weights, and one layer's view of their stacks."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

if TYPE_CHECKING:
    from llm_jax.config import Config

Shapes = dict[str, tuple[int, ...]]
# The axis of each large weight that is split over devices. Its heads and neurons stay whole.
_SPLIT = dict.fromkeys(["q", "k", "v", "head_gate", "gate", "up", "linear_in", "linear_gate"], 0)
_SPLIT |= dict.fromkeys(["o", "down", "linear_o", "embedding", "head", "layer_embedding"], 1)
_SPLIT |= {"expert_gate": 1, "expert_up": 1, "expert_down": 2}


class Weight(NamedTuple):
    """A weight's shape, the layers that each have one, and any axis that it is split along."""

    shape: tuple[int, ...]
    layers: tuple[int, ...]
    split: int | None


@functools.lru_cache(32)
def table(config: "Config") -> dict[str, Weight]:
    """Returns every weight by name. One outside the blocks has no layers."""
    width, features, has = config.width, config.features, config.layers_with
    every, found = tuple(range(config.layers)), dict[str, Weight]()

    def add(shapes: Shapes, layers: tuple[int, ...] | None, prefix: str = "") -> None:
        for name, shape in shapes.items() if layers != () else ():
            found[prefix + name] = Weight(shape, layers or (), _SPLIT.get(name))

    def norms(size: int, *names: str) -> Shapes:
        biases = [f"{name}_bias" for name in names] if features.norm == "layer" else []
        return {} if features.norm == "gainless" else dict.fromkeys([*names, *biases], (size,))

    def mlp(neurons: int) -> Shapes:
        gate: Shapes = {"gate": (neurons, width)} if features.gated_mlp else {}
        return gate | {"up": (neurons, width), "down": (width, neurons)}

    add(_outside(config) | norms(width, "final_norm"), None)
    kinds: list[tuple[str, Any, tuple[int, ...]]] = [("", config, has("attention"))]
    kinds += [("global_", config.global_heads, has("global"))] if config.global_heads else []
    for prefix, own, layers in kinds:
        queries, keys = (own.head_width * heads for heads in (config.heads, own.kv_heads))
        add({"q": (queries, width)}, layers, prefix)
        with_keys = tuple(n for n in layers if n in has("own_kv"))
        values = [] if getattr(own, "values_from_keys", False) else ["v"]
        add(dict.fromkeys(["k", *values], (keys, width)), with_keys, prefix)
        gate: Shapes = {"head_gate": (queries, width)} if features.gates_heads else {}
        add({"o": (width, queries)} | gate, layers, prefix)
    add(mlp(config.neurons), has("mlp"))
    add(mlp(2 * config.neurons), has("wide"), "wide_")
    for name in (prefix + name for name in config.biases for prefix in ("", "global_")):
        if name in found:
            add({f"{name}_bias": found[name].shape[:1]}, found[name].layers)
    add(norms(width, "attn_norm", "mlp_norm"), every)
    if features.norms_outputs:
        add(norms(width, "attn_out_norm", "mlp_out_norm"), every)
    for prefix, own, layers in kinds if features.norms_heads else ():
        add(norms(own.head_width, "q_norm"), layers, prefix)
        add(norms(own.head_width, "k_norm"), tuple(n for n in layers if n in has("own_kv")), prefix)
    add(_linear_attention(config), has("linear"))
    add(_experts(config), has("experts"))
    if extra := config.layer_input_width:
        gated = {"layer_input_gate": (extra, width), "layer_input_down": (width, extra)}
        add(gated | norms(width, "layer_input_out_norm"), every)
    add({"stream_gain": (1,)} if features.scales_stream else {}, every)
    return found


def _outside(config: "Config") -> Shapes:
    width, features = config.width, config.features
    shapes: Shapes = {"embedding": (config.vocab, width)}
    if features.positions == "learned":
        shapes["position_embedding"] = (config.context, width)
    if not config.tied:
        shapes["head"] = (config.vocab, width)
    if extra := config.layer_input_width:
        shapes["layer_embedding"] = (config.vocab, config.layers * extra)
        shapes["layer_projection"] = (config.layers * extra, width)
        shapes["layer_projection_norm"] = (extra,)
    if features.between_loops == "norm_and_gate":
        shapes |= {"exit_gate": (1, width), "exit_gate_bias": (1,)}
    return shapes | ({"z_L_start": (width,)} if features.between_loops == "two_states" else {})


def _linear_attention(config: "Config") -> Shapes:
    if not (own := config.linear):
        return {}
    width, values = config.width, own.heads * own.head_width
    mixed = 2 * own.key_heads * own.key_width + values
    return {
        "linear_in": (mixed, width),
        "linear_kernel": (mixed, 1, own.kernel),
        "linear_gate": (values, width),
        "linear_write": (own.heads, width),
        "linear_decay": (own.heads, width),
        "linear_decay_offset": (own.heads,),
        "linear_log_rate": (own.heads,),
        "linear_gain": (own.head_width,),
        "linear_o": (width, values),
    }


def _experts(config: "Config") -> Shapes:
    if not (own := config.experts):
        return {}
    width = config.width
    shapes: Shapes = {"router": (own.count, width)}
    shapes |= dict.fromkeys(["expert_gate", "expert_up"], (own.count, own.neurons, width))
    shapes["expert_down"] = (own.count, width, own.neurons)
    if config.features.beside_experts == "gated":
        shapes["shared_gate"] = (1, width)
    if config.features.beside_experts == "normed":
        norms = ["router_norm", "experts_norm", "experts_out_norm", "shared_out_norm"]
        shapes |= dict.fromkeys(norms, (width,)) | {"expert_gain": (own.count,)}
    return shapes


@dataclasses.dataclass(frozen=True)
class OfLayer(Mapping[str, Array]):
    """One layer's weights, in the type to compute in. Each is taken from its stack when read."""

    config: "Config"
    stacks: Any
    layer: Int[Array, ""]

    def place(self, name: str) -> Int[Array, ""]:
        """Returns where this layer lies in a weight's stack, if it has that weight."""
        layers = table(self.config)[name].layers
        if len(layers) == self.config.layers:
            return self.layer
        places = np.searchsorted(layers, np.arange(self.config.layers)).clip(max=len(layers) - 1)
        return jnp.asarray(places, jnp.int32)[self.layer]

    def __getitem__(self, name: str) -> Array:
        # The index is clamped, so a stack of one serves every layer.
        tied = in_place(self.stacks[name][...], self.place(name))
        return jax.lax.dynamic_index_in_dim(*tied, keepdims=False).astype(self.config.dtype)

    def __contains__(self, name: object) -> bool:
        return name in table(self.config)

    def __iter__(self) -> Iterator[str]:
        return iter(self.config.layer_shapes())

    def __len__(self) -> int:
        return len(self.config.layer_shapes())


def in_place(weight: Array, index: Any) -> tuple[Array, Array]:
    """Ties a 16-bit weight to its index, or XLA widens all of it ahead of the loop on a CPU."""
    narrow = weight.dtype.itemsize < 4
    return jax.lax.optimization_barrier((weight, index)) if narrow else (weight, index)
