"""One decoder for every family in `families`, for one sequence. A step is a layer."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from interventions import InputError, Site, Tap
from interventions.extend import Sites, overview
from llm_jax import direct_logits, strips
from llm_jax.batch import Batch
from llm_jax.block import Block, Hidden, capped, in_place, norm
from llm_jax.config import Config
from llm_jax.sites import site_table
from llm_jax.vocabulary import Vocabulary

_TOKENS_CAST_AT_ONCE = 2048
# The deviation of an untrained matrix, as in transformers.
_START = 0.02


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

    def untrained(self, seed: int) -> "Decoder":
        """Returns the same architecture, with weights as they are when training starts."""
        gain = float(self.config.features.norm != "rms_plus_one")

        def fresh(number: int, name: str, like: Array) -> Array:
            if name.endswith(("norm", "bias")):
                return jnp.full_like(like, gain * name.endswith("norm"))
            key = jax.random.fold_in(jax.random.key(seed), number)
            layout = getattr(like, "sharding", None)
            draw = jax.jit(
                jax.nn.initializers.normal(_START), static_argnums=(1, 2), out_shardings=layout
            )
            return draw(key, like.shape, like.dtype)

        named = enumerate(self.config.shapes())
        weights = {name: fresh(number, name, self.weights[name][...]) for number, name in named}
        return Decoder(self.config, weights, self.vocabulary)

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
        block = self.block(layer)
        x = tap("resid_pre", x)
        attended = tap("attn_out", block.attention(x, example, tap))
        if self.config.parallel:
            return tap("resid_post", x + (attended + tap("mlp_out", block.mlp(x, tap))))
        x = tap("resid_mid", x + attended)
        return tap("resid_post", x + tap("mlp_out", block.mlp(x, tap)))

    def block(self, layer: Int[Array, ""]) -> Block:
        """Returns one layer's attention and MLP."""
        return Block(self.config, self._of_layer(layer), self.weights, layer)

    def focus(self, layer: Int[Array, ""]) -> "Decoder":
        """Returns a decoder whose stacks hold only this layer, ready to use."""
        ready = {name: weight[None] for name, weight in self._of_layer(layer).items()}
        # One that is multiplied in strips is widened there.
        for name in ready:
            if (stack := self.weights[name][...]).ndim == 3 and strips.suits(stack):
                ready[name] = jax.lax.dynamic_slice_in_dim(*in_place(stack, layer), 1)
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
        x = norm(tap("readout", x), "final_norm", self.weights, config)
        head = self.weights["embedding" if config.tied else "head"][...]
        return Output(tap("logits", capped(_unembed(x, head), config.logit_cap)))

    def logits_of(self, x: Float[Array, "width"], tokens: Int[Array, "token"]) -> Array:
        """Returns what `read` gives a few tokens, without the others' logits."""
        config = self.config
        head = self._look_up("embedding" if config.tied else "head", tokens)
        x = norm(x, "final_norm", self.weights, config)
        return capped(jnp.dot(head, x, preferred_element_type=jnp.float32), config.logit_cap)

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

    def _look_up(self, name: str, rows: Int[ArrayLike, "position"]) -> Hidden:
        table, indices = in_place(self.weights[name][...], rows)
        return table[indices].astype(self.config.dtype)

    def _of_layer(self, layer: Int[Array, ""]) -> dict[str, Array]:
        def pick(stack: Array) -> Array:
            # The index is clamped, so a stack of one serves every layer.
            one = jax.lax.dynamic_index_in_dim(*in_place(stack, layer), keepdims=False)
            return one.astype(self.config.dtype)

        return {name: pick(self.weights[name][...]) for name in self.config.layer_shapes()}


def _unembed(
    x: Float[Array, "scored width"], head: Float[Array, "token width"]
) -> Float[Array, "scored token"]:
    """Returns x headᵀ in float32. A head of another type than x is cast a part at a time."""
    size = len(head) if head.dtype == x.dtype else min(len(head), _TOKENS_CAST_AT_ONCE)

    def part(number: Array, logits: Array) -> Array:
        # Both slices clamp alike, so a last part that is short overlaps the one before.
        rows = jax.lax.dynamic_slice_in_dim(*in_place(head, number * size), size).astype(x.dtype)
        product = jnp.einsum("pi,oi->po", x, rows, preferred_element_type=jnp.float32)
        return jax.lax.dynamic_update_slice_in_dim(logits, product, number * size, 1)

    parts = math.ceil(len(head) / size)
    return jax.lax.fori_loop(0, parts, part, jnp.zeros((len(x), len(head)), jnp.float32))
