"""A decoder's attention, MLP and norms, for one sequence.

In 16 bits, the values that pass between operations are rounded. Attention scores and logits are
not: a softmax reads their differences, which can be far smaller than they are.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from interventions import Tap
from llm_jax import rope, strips
from llm_jax.batch import Batch
from llm_jax.config import Config, Part
from llm_jax.weights import OfLayer

Hidden = Float[Array, "position width"]
Carry = TypeVar("Carry")

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclasses.dataclass(frozen=True)
class Block:
    """One layer, given the stacked weights of all.

    `scope` is "global" or "wide" for a part with shapes of its own, whose weights and sites have
    that before their names.
    """

    config: Config
    stacks: Any
    layer: Int[Array, ""]
    scope: str = ""

    @property
    def weights(self) -> OfLayer:
        """The layer's own."""
        return OfLayer(self.config, self.stacks, self.layer)

    def if_it_has(
        self, part: Part, body: Callable[[Carry, Tap], Carry], carry: Carry, tap: Tap
    ) -> Carry:
        """Runs `carry = body(carry, tap)` if this layer has a part."""
        has_it = np.isin(np.arange(self.config.layers), self.config.layers_with(part))
        if has_it.all() or not has_it.any():
            return body(carry, tap) if has_it.all() else carry
        return tap.when(jnp.asarray(has_it)[self.layer], body, carry)

    def attention(
        self, x: Hidden, example: Batch, shared: Mapping[str, Array], tap: Tap
    ) -> tuple[Hidden, dict[str, Array]]:
        """Returns attention's output for a normalised x, and the keys and values to hand on.

        `shared` has those of earlier layers, in a model where some layers have none of their own.
        """
        config, count, own = self.config, len(x), self._within(tap)
        heads = config.global_heads if self.scope and config.global_heads else config
        head_width = heads.head_width
        places = tap.here(example.places)

        def by_head(name: str) -> Array:
            return self.linear(name, x).reshape(count, -1, head_width)

        def turned(name: str, y: Array, tap: Tap) -> Array:
            y = self.norm(self._named(f"{name}_norm"), y) if config.features.norms_heads else y
            return self.rotate(self._within(tap)(name, y), places)

        def keys_and_values(_: Any, tap: Tap) -> list[Array]:
            k = by_head("k")
            v = by_head("v") if self._named("v") in self.weights else k
            v = standardised(v, config)[0].astype(v.dtype) if config.features.norms_values else v
            return [turned("k", k, tap), self._within(tap)("v", v)]

        q, names = turned("q", by_head("q"), tap), [self._named(name) for name in "kv"]
        earlier: Any = [shared.get(name) for name in names]
        k, v = self.if_it_has("own_kv", keys_and_values, earlier, tap)
        handed_on = {**shared, **dict(zip(names, (k, v), strict=True))} if shared else {}
        k, v = own.recall("k", k), own.recall("v", v)

        visible = self.visible(example, tap)
        # A fused kernel multiplies its scores by one constant, and does nothing else to them.
        fusable = not config.score_cap and not config.scores_divided_by_depth
        z = tap.attention("pattern", q, k, v, config.score_scale, visible) if fusable else None
        z = self.attend(q, k, v, visible, tap) if z is None else z
        z = own("z", gated(z, by_head("head_gate")) if config.features.gates_heads else z)
        return self.linear("o", z.reshape(count, -1)), handed_on

    def visible(self, example: Any, tap: Tap) -> Bool[Array, "position key"]:
        """Says which keys each query sees in this layer."""
        window = jnp.asarray(self.config.windows)[self.layer]
        return example.visible(tap, window, self.config.both_ways)

    def attend(self, q: Array, k: Array, v: Array, visible: Array, tap: Tap) -> Array:
        """Returns each head's weighted sum of the values that it sees."""
        config, count, kv_heads = self.config, len(q), k.shape[1]
        # Consecutive query heads share a KV head.
        q = q.reshape(count, kv_heads, -1, q.shape[-1])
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
        """Returns the MLP's output for a normalised x."""
        if self.config.features.gated_mlp:
            neurons = self.activate(self.linear("gate", x)) * self.linear("up", x)
        else:
            neurons = self.activate(self.linear("up", x))
        return self.linear("down", self._within(tap)("mlp_post", neurons))

    def activate(self, x: Array) -> Array:
        """Applies the family's activation."""
        return activated(self.config.activation, x)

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
        width = config.rotary_width or x.shape[-1]
        kind = jnp.asarray(np.minimum(config.windows, 1))[self.layer]
        frequencies = jnp.stack([rope.frequencies(each, width) for each in ropes])
        gains = jnp.array([rope.amplitude(each) for each in ropes])
        return rope.rotate(x, places, frequencies[kind], gains[kind])

    def linear(self, name: str, x: Array) -> Array:
        """Applies the named projection, with any bias."""
        if name not in self.config.biases:
            return self.product(name, x, None).astype(x.dtype)
        # A bias is added before rounding, since it may cancel most of the product.
        bias = self.weights[self._named(f"{name}_bias")]
        return (self.product(name, x, jnp.float32) + bias).astype(x.dtype)

    def product(self, name: str, x: Array, dtype: Any) -> Array:
        """Multiplies by the named matrix, giving at least the precision of `dtype`."""
        name = self._named(name)
        if strips.suits(stack := self.stacks[name][...]):
            return strips.product(x, stack, self.weights.place(name))
        return jnp.einsum("pi,oi->po", x, self.weights[name], preferred_element_type=dtype)

    def norm(self, name: str, x: Array) -> Array:
        """Applies the named norm."""
        return norm(x, name, self.weights, self.config)

    def _named(self, name: str) -> str:
        return f"{self.scope}_{name}" if self.scope else name

    def _within(self, tap: Tap) -> Tap:
        return tap.within(self.scope) if self.scope else tap


def activated(kind: str, x: Array) -> Array:
    """Applies an activation in float32. In 16 bits, GELU's cube can overflow."""
    return _ACTIVATIONS[kind](x.astype(jnp.float32)).astype(x.dtype)


def gated(x: Array, gate: Array) -> Array:
    """Returns x times the sigmoid of a gate."""
    return x * jax.nn.sigmoid(gate.astype(jnp.float32)).astype(x.dtype)


def norm(x: Array, name: str, weights: Any, config: Config) -> Array:
    """Applies the named norm, in float32. Each kind rounds where it does in transformers."""
    unit, kind = standardised(x, config)[0], config.features.norm
    if kind == "gainless":
        return unit.astype(x.dtype)
    gain = weights[name][...].astype(x.dtype)
    match kind:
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
