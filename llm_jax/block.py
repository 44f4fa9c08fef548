"""A decoder's attention, MLP and norms, for one sequence.

In 16 bits, the values that pass between operations are rounded. Attention scores and logits are
not: a softmax reads their differences, which can be far smaller than they are.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from interventions import Tap
from llm_jax import rope, strips
from llm_jax.batch import Batch
from llm_jax.config import Config

Hidden = Float[Array, "position width"]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer. `weights` are its own, and `stacks` those of all layers."""

    config: Config
    weights: Mapping[str, Array]
    stacks: Any
    layer: Int[Array, ""]

    def attention(self, x: Hidden, example: Batch, tap: Tap) -> Hidden:
        """Returns what attention adds to the residual stream."""
        config, count = self.config, len(x)
        x = self.norm("attn_norm", x)
        q, k, v = (self.linear(name, x).reshape(count, -1, config.head_width) for name in "qkv")
        if config.features.norms_heads:
            q, k = self.norm("q_norm", q), self.norm("k_norm", k)
        places = tap.here(example.places)
        q, k = self.rotate(tap("q", q), places), self.rotate(tap("k", k), places)
        k, v = tap.recall("k", k), tap.recall("v", tap("v", v))

        visible = example.visible(tap, jnp.asarray(config.windows)[self.layer])
        # A fused kernel multiplies its scores by one constant, and does nothing else to them.
        fusable = not config.score_cap and not config.scores_divided_by_depth
        z = tap.attention("pattern", q, k, v, config.score_scale, visible) if fusable else None
        z = tap("z", self.attend(q, k, v, visible, tap) if z is None else z)
        return self.output("attn", self.linear("o", z.reshape(count, -1)), tap)

    def attend(self, q: Array, k: Array, v: Array, visible: Array, tap: Tap) -> Array:
        """Returns each head's weighted sum of the values that it sees."""
        config, count, kv_heads = self.config, len(q), k.shape[1]
        # Consecutive query heads share a KV head.
        q = q.reshape(count, kv_heads, -1, config.head_width)
        scores = jnp.einsum("qkgc,tkc->kgqt", q, k, preferred_element_type=jnp.float32)
        scores = scores.reshape(config.heads, count, -1) * config.score_scale
        if config.scores_divided_by_depth:
            scores = scores / (self.layer + 1)
        scores = capped(scores, config.score_cap)
        pattern = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min))
        # Masked again, so that no edit lets a token see padding or the future.
        pattern = jnp.where(visible, tap("pattern", pattern.astype(v.dtype)), 0)
        z = jnp.einsum("kgqt,tkc->qkgc", pattern.reshape(kv_heads, -1, count, len(v)), v)
        return z.reshape(count, config.heads, -1)

    def mlp(self, x: Hidden, tap: Tap) -> Hidden:
        """Returns what the MLP adds to the residual stream."""
        x = self.norm("mlp_norm", x)
        if self.config.features.gated_mlp:
            neurons = self._activate(self.linear("gate", x)) * self.linear("up", x)
        else:
            neurons = self._activate(self.linear("up", x))
        return self.output("mlp", self.linear("down", tap("mlp_post", neurons)), tap)

    def _activate(self, x: Array) -> Array:
        # In 16 bits, GELU's constants would be rounded, and its cube can overflow.
        return _ACTIVATIONS[self.config.activation](x.astype(jnp.float32)).astype(x.dtype)

    def output(self, part: str, x: Hidden, tap: Tap) -> Hidden:
        """Applies the norm that follows "attn" or "mlp", in a family that has one."""
        if not self.config.features.norms_outputs:
            return x
        return self.norm(f"{part}_out_norm", tap(f"{part}_raw", x))

    def rotate(self, x: Array, places: Int[Array, "position"]) -> Array:
        """Applies this layer's RoPE, in a family that has one."""
        config = self.config
        if config.features.positions != "rotary":
            return x
        ropes = [config.rope, config.local_rope or config.rope]
        width = config.rotary_width or config.head_width
        kind = jnp.asarray(np.minimum(config.windows, 1))[self.layer]
        frequencies = jnp.stack([rope.frequencies(each, width) for each in ropes])
        gains = jnp.array([rope.amplitude(each) for each in ropes])
        return rope.rotate(x, places, frequencies[kind], gains[kind])

    def linear(self, name: str, x: Array) -> Array:
        """Applies the named projection, with any bias."""
        if name not in self.config.biases:
            return self.product(name, x, None).astype(x.dtype)
        # A bias is added before rounding, since it may cancel most of the product.
        return (self.product(name, x, jnp.float32) + self.weights[f"{name}_bias"]).astype(x.dtype)

    def product(self, name: str, x: Array, dtype: Any) -> Array:
        """Multiplies by the named matrix, giving at least the precision of `dtype`."""
        if strips.suits(stack := self.stacks[name][...]):
            return strips.product(x, stack, self.layer)
        return jnp.einsum("pi,oi->po", x, self.weights[name], preferred_element_type=dtype)

    def norm(self, name: str, x: Array) -> Array:
        """Applies the named norm."""
        return norm(x, name, self.weights, self.config)


def in_place(weight: Array, index: Any) -> tuple[Array, Array]:
    """Ties a 16-bit weight to its index, or XLA widens all of it ahead of the loop on a CPU."""
    narrow = weight.dtype.itemsize < 4
    return jax.lax.optimization_barrier((weight, index)) if narrow else (weight, index)


def norm(x: Array, name: str, weights: Any, config: Config) -> Array:
    """Applies the named norm, in float32. Each kind rounds where it does in transformers."""
    unit, gain = standardised(x, config)[0], weights[name][...].astype(x.dtype)
    match config.features.norm:
        case "rms":
            return gain * unit.astype(x.dtype)
        case "rms_plus_one":
            return (unit * (1 + gain.astype(jnp.float32))).astype(x.dtype)
        case "layer":
            return (unit * gain + weights[f"{name}_bias"][...].astype(x.dtype)).astype(x.dtype)


def standardised(x: Array, config: Config) -> tuple[Array, Array]:
    """Returns x as a norm has it before its gain, in float32, and the factor that scaled it."""
    wide = x.astype(jnp.float32)
    if config.features.norm == "layer":
        wide = wide - jnp.mean(wide, -1, keepdims=True)
    factor = jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.norm_eps)
    return wide * factor, factor


def capped(x: Array, cap: float | None) -> Array:
    """Squashes x smoothly to within plus or minus `cap`, if there is one."""
    return cap * jnp.tanh(x / cap) if cap else x
