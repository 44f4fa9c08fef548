"""One decoder for every family in `families`, for one sequence. A step is a layer.

In 16 bits, the values that pass between operations are rounded. Attention scores and logits are
not: a softmax reads their differences, which can be far smaller than they are.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from interventions import InputError, Site, Tap
from interventions.extend import Sites, overview
from llm_jax import direct_logits, rope, strips
from llm_jax.batch import Batch
from llm_jax.config import Config
from llm_jax.sites import site_table
from llm_jax.vocabulary import Vocabulary

Hidden = Float[Array, "position width"]

_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}
_TOKENS_CAST_AT_ONCE = 2048


class Output(NamedTuple):
    """The logits of the next token, at the scored positions. The first is the prompt's last."""

    logits: Float[Array, "scored token"]

    @property
    def log_probs(self) -> Float[Array, "scored token"]:
        """In float32."""
        return jax.nn.log_softmax(self.logits.astype(jnp.float32))


class Decoder(nnx.Module):
    """A causal language model. `weights` has the names and shapes of `config.shapes()`."""

    def __init__(
        self, config: Config, weights: Mapping[str, Any], vocabulary: Vocabulary | None = None
    ) -> None:
        self.config, self.vocabulary = config, vocabulary or Vocabulary(None)
        self.weights = nnx.Dict({name: nnx.Param(weight) for name, weight in weights.items()})

    @property
    def num_steps(self) -> int:
        """A step is a layer."""
        return self.config.layers

    most_steps = num_steps

    @property
    def sites(self) -> dict[str, Site]:
        """Every place that can be edited or recorded."""
        return Sites(site_table(self.config))

    def __repr__(self) -> str:
        config = self.config
        heads = f"{config.heads} heads on {config.kv_heads} KV heads"
        sizes = f"{config.layers} layers, width {config.width}, {heads}, {config.dtype}"
        return overview(self, f"{config.features.title}: {sizes}")

    __str__ = __repr__

    def spell(self, token: int) -> str:
        """Returns one token as text."""
        return self.vocabulary.piece(token)

    def init(self, example: Batch) -> Hidden:
        """Returns the embedded tokens, with their positions if those are learned."""
        config = self.config
        x = self._look_up("embedding", example.tokens)
        if config.features.scales_embedding:
            x = x * jnp.asarray(config.width**0.5, config.dtype)
        if config.features.positions == "learned":
            x = x + self._look_up("position_embedding", example.places)
        return x

    def step(self, x: Hidden, example: Batch, layer: Int[Array, ""], tap: Tap) -> Hidden:
        """Runs one block."""
        block = _Block(self.config, self._of_layer(layer), self.weights, layer)
        x = tap("resid_pre", x)
        attended = tap("attn_out", block.attention(x, example, tap))
        if self.config.parallel:
            return tap("resid_post", x + (attended + tap("mlp_out", block.mlp(x, tap))))
        x = tap("resid_mid", x + attended)
        return tap("resid_post", x + tap("mlp_out", block.mlp(x, tap)))

    def focus(self, layer: Int[Array, ""]) -> "Decoder":
        """Returns a decoder whose stacks hold only this layer, ready to use."""
        ready = {name: weight[None] for name, weight in self._of_layer(layer).items()}
        # One that is multiplied in strips is widened there.
        for name in ready:
            if (stack := self.weights[name][...]).ndim == 3 and strips.suits(stack):
                ready[name] = jax.lax.dynamic_slice_in_dim(*_in_place(stack, layer), 1)
        return Decoder(self.config, ready)

    def scored(self, example: Batch) -> Int[Array, "*example scored"]:
        """Returns the positions whose next token is scored."""
        return example.scored

    def readout(self, x: Hidden, example: Batch, tap: Tap) -> Output:
        """Returns logits for the scored positions alone."""
        return self.read(x[example.scored], tap)

    def read(self, x: Float[Array, "scored width"], tap: Tap) -> Output:
        """Applies the final norm and the output head."""
        config = self.config
        x = _norm(tap("readout", x), "final_norm", self.weights, config)
        head = self.weights["embedding" if config.tied else "head"][...]
        return Output(tap("logits", _capped(_unembed(x, head), config.logit_cap)))

    def lens(self, x: Float[Array, "*place width"]) -> Float[Array, "*place token"]:
        """Returns the log-probabilities that the readout gives a residual from any layer."""
        rows = x.reshape(-1, x.shape[-1]).astype(self.config.dtype)
        return self.read(rows, Tap()).log_probs.reshape(*x.shape[:-1], -1)

    def check_lens(self, site: str) -> None:
        """Refuses the lens on what a part adds, which would pass for that part's attribution."""
        if site in self.sites and not self.sites[site].state and site != "readout":
            raise InputError(
                f"{site!r} is one part's output, not the residual stream. The lens would scale it "
                "by its own size, so a tiny output would look as decisive as a large one. For what "
                "a part adds to the logits, use llm_jax.direct_attribution."
            )

    def promotes(
        self, directions: Float[ArrayLike, "direction width"], site: str, **where: Any
    ) -> Float[Array, "direction token"]:
        """Returns what adding each direction at a site does to the logits, on the direct path."""
        head = self.weights["embedding" if self.config.tied else "head"][...]
        with jax.default_matmul_precision("highest"):
            read = direct_logits.as_read_by_head(self.config, self.weights, directions, site, where)
            logits = _unembed(read, head)
        return logits - logits.mean(-1, keepdims=True)

    def check(self, examples: Batch) -> None:
        """Refuses tokens that this model cannot read; JAX would clamp them silently."""
        config = self.config
        for tokens in (examples.tokens, examples.answer.tokens, examples.foil.tokens):
            if len(bad := np.argwhere((tokens < 0) | (tokens >= config.vocab))):
                raise InputError(
                    f"Example {bad[0, 0]} has token {tokens[tuple(bad[0])]}; "
                    f"this model's run from 0 to {config.vocab - 1}."
                )
        if (lengths := examples.places.max(-1) + 1).max() > config.context:
            raise InputError(
                f"Example {lengths.argmax()} needs {lengths.max():,} positions, and this model "
                f"has {config.context:,}. Shorten the prompt, or what follows it."
            )

    def _look_up(self, name: str, rows: Int[np.ndarray, "position"]) -> Hidden:
        table, indices = _in_place(self.weights[name][...], rows)
        return table[indices].astype(self.config.dtype)

    def _of_layer(self, layer: Int[Array, ""]) -> dict[str, Array]:
        def pick(stack: Array) -> Array:
            # The index is clamped, so a stack of one serves every layer.
            one = jax.lax.dynamic_index_in_dim(*_in_place(stack, layer), keepdims=False)
            return one.astype(self.config.dtype)

        return {name: pick(self.weights[name][...]) for name in self.config.layer_shapes()}


@dataclasses.dataclass(frozen=True)
class _Block:
    config: Config
    weights: Mapping[str, Array]
    stacks: Any
    layer: Int[Array, ""]

    def attention(self, x: Hidden, example: Batch, tap: Tap) -> Hidden:
        config, count = self.config, len(x)
        x = self._norm("attn_norm", x)
        q, k, v = (self._linear(name, x).reshape(count, -1, config.head_width) for name in "qkv")
        if config.features.norms_heads:
            q, k = self._norm("q_norm", q), self._norm("k_norm", k)
        places = tap.here(example.places)
        q, k = self._rotate(tap("q", q), places), self._rotate(tap("k", k), places)
        k, v = tap.recall("k", k), tap.recall("v", tap("v", v))

        visible = example.visible(tap, jnp.asarray(config.windows)[self.layer])
        # A fused kernel multiplies its scores by one constant, and does nothing else to them.
        fusable = not config.score_cap and not config.scores_divided_by_depth
        z = tap.attention("pattern", q, k, v, config.score_scale, visible) if fusable else None
        z = tap("z", self._attend(q, k, v, visible, tap) if z is None else z)
        return self._output("attn", self._linear("o", z.reshape(count, -1)), tap)

    def _attend(self, q: Array, k: Array, v: Array, visible: Array, tap: Tap) -> Array:
        config, count = self.config, len(q)
        # Consecutive query heads share a KV head.
        q = q.reshape(count, config.kv_heads, -1, config.head_width)
        scores = jnp.einsum("qkgc,tkc->kgqt", q, k, preferred_element_type=jnp.float32)
        scores = scores.reshape(config.heads, count, -1) * config.score_scale
        if config.scores_divided_by_depth:
            scores = scores / (self.layer + 1)
        scores = _capped(scores, config.score_cap)
        pattern = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min))
        # Masked again, so that no edit lets a token see padding or the future.
        pattern = jnp.where(visible, tap("pattern", pattern.astype(v.dtype)), 0)
        z = jnp.einsum("kgqt,tkc->qkgc", pattern.reshape(config.kv_heads, -1, count, len(v)), v)
        return z.reshape(count, config.heads, -1)

    def mlp(self, x: Hidden, tap: Tap) -> Hidden:
        x = self._norm("mlp_norm", x)
        if self.config.features.gated_mlp:
            neurons = self._activate(self._linear("gate", x)) * self._linear("up", x)
        else:
            neurons = self._activate(self._linear("up", x))
        return self._output("mlp", self._linear("down", tap("mlp_post", neurons)), tap)

    def _activate(self, x: Array) -> Array:
        # In 16 bits, GELU's constants would be rounded, and its cube can overflow.
        return _ACTIVATIONS[self.config.activation](x.astype(jnp.float32)).astype(x.dtype)

    def _output(self, part: str, x: Hidden, tap: Tap) -> Hidden:
        if not self.config.features.norms_outputs:
            return x
        return self._norm(f"{part}_out_norm", tap(f"{part}_raw", x))

    def _rotate(self, x: Array, places: Int[Array, "position"]) -> Array:
        config = self.config
        if config.features.positions != "rotary":
            return x
        ropes = [config.rope, config.local_rope or config.rope]
        width = config.rotary_width or config.head_width
        kind = jnp.asarray(np.minimum(config.windows, 1))[self.layer]
        frequencies = jnp.stack([rope.frequencies(each, width) for each in ropes])
        gains = jnp.array([rope.amplitude(each) for each in ropes])
        return rope.rotate(x, places, frequencies[kind], gains[kind])

    def _linear(self, name: str, x: Array) -> Array:
        # A bias is added before rounding, since it may cancel most of the product.
        has_bias = name in self.config.biases
        if strips.suits(stack := self.stacks[name][...]):
            y = strips.product(x, stack, self.layer)
        else:
            wide = jnp.float32 if has_bias else None
            y = jnp.einsum("pi,oi->po", x, self.weights[name], preferred_element_type=wide)
        return (y + self.weights[f"{name}_bias"] if has_bias else y).astype(x.dtype)

    def _norm(self, name: str, x: Array) -> Array:
        return _norm(x, name, self.weights, self.config)


def _in_place(weight: Array, index: Any) -> tuple[Array, Array]:
    """Ties a 16-bit weight to its index, or XLA widens all of it ahead of the loop on a CPU."""
    narrow = weight.dtype.itemsize < 4
    return jax.lax.optimization_barrier((weight, index)) if narrow else (weight, index)


def _norm(x: Array, name: str, weights: Any, config: Config) -> Array:
    """Applies the named norm, in float32. Each kind rounds where it does in transformers."""
    wide, gain = x.astype(jnp.float32), weights[name][...].astype(x.dtype)
    if config.features.norm == "layer":
        wide = wide - jnp.mean(wide, -1, keepdims=True)
    unit = wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.norm_eps)
    match config.features.norm:
        case "rms":
            return gain * unit.astype(x.dtype)
        case "rms_plus_one":
            return (unit * (1 + gain.astype(jnp.float32))).astype(x.dtype)
        case "layer":
            return (unit * gain + weights[f"{name}_bias"][...].astype(x.dtype)).astype(x.dtype)


def _capped(x: Array, cap: float | None) -> Array:
    return cap * jnp.tanh(x / cap) if cap else x


def _unembed(
    x: Float[Array, "scored width"], head: Float[Array, "token width"]
) -> Float[Array, "scored token"]:
    """Returns x headᵀ in float32. A head of another type than x is cast a part at a time."""
    size = len(head) if head.dtype == x.dtype else min(len(head), _TOKENS_CAST_AT_ONCE)

    def part(number: Array, logits: Array) -> Array:
        # Both slices clamp alike, so a last part that is short overlaps the one before.
        rows = jax.lax.dynamic_slice_in_dim(*_in_place(head, number * size), size).astype(x.dtype)
        product = jnp.einsum("pi,oi->po", x, rows, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_slice_in_dim(logits, product, number * size, 1)

    parts = math.ceil(len(head) / size)
    return jax.lax.fori_loop(0, parts, part, jnp.zeros((len(x), len(head)), jnp.float32))
