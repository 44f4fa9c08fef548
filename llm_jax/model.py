"""One decoder for every family in `families`, for one sequence. A step is a layer, or a loop."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from interventions import InputError, Site, Tap
from interventions.extend import Sites, overview
from llm_jax import direct_logits, experts, layer_inputs, layers, loops, strips
from llm_jax.batch import Batch
from llm_jax.block import Block, Hidden, capped, norm
from llm_jax.config import MOST_LOOPS, Config
from llm_jax.layers import STREAM, Carry, stream_of
from llm_jax.sites import site_table
from llm_jax.vocabulary import Vocabulary
from llm_jax.weights import in_place, table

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
        """A step is a layer, or in a looped model a loop."""
        return self.config.looping.loops if self.config.looping else self.config.layers

    @property
    def most_steps(self) -> int:
        """Loops can go on for longer than they did in training."""
        return MOST_LOOPS if self.config.looping else self.config.layers

    @property
    def attends_both_ways(self) -> bool:
        """Whether each token of a prompt sees all the others."""
        return self.config.both_ways

    @property
    def sparsity(self) -> int:
        """How many experts there are for each that a token uses."""
        return own.count // own.chosen if (own := self.config.experts) else 1

    def flops_by_token(self, steps: int) -> float | None:
        """Returns those of a token's products with weights, if layers differ or have experts."""
        config = self.config
        if config.is_plain and not config.experts:
            return None
        runs = config.runs_of_layers(steps)
        return 2 * sum(
            math.prod(shape) * runs[list(layers)].sum() / (self.sparsity if len(shape) > 2 else 1)
            for shape, layers, _ in table(config).values()
            if len(shape) > 1
        )

    @property
    def sites(self) -> dict[str, Site]:
        """Every place that can be edited or recorded."""
        return Sites(site_table(self.config))

    def __repr__(self) -> str:
        config = self.config
        heads = f"{config.heads} heads on {config.kv_heads} KV heads"
        sizes = f"{config.layers} layers, width {config.width}, {heads}, {config.dtype}"
        if own := config.experts:
            sizes += f", {own.chosen} of {own.count} experts"
        sizes += f", {config.looping.loops} loops" if config.looping else ""
        return overview(self, f"{config.features.title}: {sizes}")

    __str__ = __repr__

    def untrained(self, seed: int) -> "Decoder":
        """Returns the same architecture, with weights as they are when training starts."""
        gain = float(self.config.features.norm != "rms_plus_one")

        def fresh(number: int, name: str, like: Array) -> Array:
            if name.endswith(("norm", "bias", "gain")):
                return jnp.full_like(like, gain * name.endswith("norm") + name.endswith("gain"))
            key = jax.random.fold_in(jax.random.key(seed), number)
            layout = getattr(like, "sharding", None)
            draw = jax.jit(
                jax.nn.initializers.normal(_START), static_argnums=(1, 2), out_shardings=layout
            )
            return draw(key, like.shape, like.dtype)

        named = enumerate(self.config.shapes())
        weights = {
            name: fresh(number, name, self.weights[name].get_value()) for number, name in named
        }
        return Decoder(self.config, weights, self.vocabulary)

    def spell(self, token: int) -> str:
        """Returns one token as text."""
        return self.vocabulary.piece(token)

    def init(self, example: Batch) -> Carry:
        """Returns what enters the first step: the embedded tokens, and any other state."""
        x = self.embed(example)
        others = layers.nothing_shared(self.config, x) | loops.start(self, x)
        return {STREAM: x, **others} if others else x

    def embed(self, example: Batch) -> Hidden:
        """Returns the embedded tokens, with their positions if those are learned."""
        config = self.config
        x = self._look_up("embedding", example.tokens)
        if config.features.scales_embedding:
            x = x * jnp.asarray(config.width**0.5, config.dtype)
        if config.embedding_scale != 1:
            x = (x.astype(jnp.float32) * config.embedding_scale).astype(x.dtype)
        if config.features.positions == "learned":
            x = x + self._look_up("position_embedding", example.places)
        return x

    def step(self, carry: Carry, example: Batch, index: Int[Array, ""], tap: Tap) -> Carry:
        """Runs one layer, or one loop of a looped model."""
        if self.config.looping:
            return loops.step(self, carry, example, index, tap)
        return self.layer(carry, example, index, tap)

    def layer(self, carry: Carry, example: Batch, index: Int[Array, ""], tap: Tap) -> Carry:
        """Runs one block."""
        config, block = self.config, self.block(index)
        x = tap("resid_pre", stream_of(carry))
        attended, shared = layers.attention(block, x, example, carry, tap)
        attended = tap("attn_out", attended)
        if config.parallel:
            x = x + (attended + tap("mlp_out", layers.mlp(block, x, tap)))
        else:
            x = tap("resid_mid", x + attended)
            x = x + tap("mlp_out", layers.mlp(block, x, tap))
        if config.layer_input_width:
            x = x + layer_inputs.added(block, x, example, tap.here(self.embed(example)), tap)
        if config.features.scales_stream:
            x = x * block.weights["stream_gain"]
        x = tap("resid_post", x)
        return carry | shared | {STREAM: x} if isinstance(carry, dict) else x

    def block(self, layer: Int[Array, ""]) -> Block:
        """Returns one layer's attention and MLP."""
        return Block(self.config, self.weights, layer)

    def focus(self, step: Int[Array, ""]) -> "Decoder":
        """Returns a decoder whose stacks hold only this step's layer, ready to use."""
        ready = {name: weight[...] for name, weight in self.weights.items()}
        own = self.block(step).weights
        for name in () if self.config.looping else own:
            # One that is multiplied in strips is widened there, and an expert's when it is used.
            if (stack := ready[name]).ndim == 3 and strips.suits(stack):
                ready[name] = jax.lax.dynamic_slice_in_dim(*in_place(stack, own.place(name)), 1)
            elif name not in experts.MATRICES:
                ready[name] = own[name][None]
        return Decoder(self.config, ready)

    def scored(self, example: Batch) -> Int[Array, "*example scored"]:
        """Returns the positions whose next token is scored."""
        return example.scored

    def readout(self, carry: Carry, example: Batch, tap: Tap) -> Output:
        """Returns logits for the scored positions alone."""
        return self.read(stream_of(carry)[example.scored], tap)

    def read(self, x: Carry, tap: Tap) -> Output:
        """Applies the final norm and the output head to the carry at the scored positions."""
        return self._output(self._for_head(tap("readout", stream_of(x))), tap)

    def final_norm(self, x: Array) -> Array:
        """Applies the norm that follows the last block."""
        return norm(x, "final_norm", self.weights, self.config)

    def _for_head(self, x: Array) -> Array:
        """Applies the final norm, unless every loop ends with it."""
        return self.final_norm(x) if self.config.features.between_loops == "stream" else x

    def _output(self, x: Float[Array, "scored width"], tap: Tap) -> Output:
        config = self.config
        head = self.weights["embedding" if config.tied else "head"][...]
        return Output(tap("logits", capped(_unembed(x, head), config.logit_cap)))

    def logits_of(self, x: Float[Array, "width"], tokens: Int[Array, "token"]) -> Array:
        """Returns what `read` gives a few tokens, without the others' logits."""
        config = self.config
        head = self._look_up("embedding" if config.tied else "head", tokens)
        x = self._for_head(x)
        return capped(jnp.dot(head, x, preferred_element_type=jnp.float32), config.logit_cap)

    def lens(
        self, x: Float[Array, "*place width"], site: str = "resid_post"
    ) -> Float[Array, "*place token"]:
        """Returns the log-probabilities that the readout gives a residual from any layer.

        A state that has been through the final norm, at the end of a loop, is not normalised again.
        """
        rows = x.reshape(-1, x.shape[-1]).astype(self.config.dtype)
        if "resid" in site and self.config.features.between_loops != "stream":
            rows = self.final_norm(rows)
        return self.read(rows, Tap()).log_probs.reshape(*x.shape[:-1], -1)

    def lens_at(self, site: str) -> Callable[[Array], Array]:
        """Returns the lens for one site."""
        return functools.partial(self.lens, site=site) if self.config.looping else self.lens

    def check_lens(self, site: str) -> None:
        """Refuses the lens on what a part adds, which would pass for that part's attribution."""
        if site in self.sites and not (self.sites[site].state or re.search("resid|readout", site)):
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
        stored, indices = in_place(self.weights[name][...], rows)
        return stored[indices].astype(self.config.dtype)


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
