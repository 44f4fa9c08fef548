"""Chooses the next token: the likeliest, or a draw after temperature, top-k and top-p."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from llm_jax.model import Output


class Sampler(NamedTuple):
    """A setting that is None is not used. With no temperature, the choice is greedy."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None

    def __call__(
        self, output: Output, key: PRNGKeyArray
    ) -> tuple[Int[Array, ""], Float[Array, ""]]:
        """Returns the next token, and its log-probability before any narrowing."""
        if self.temperature is None:
            token = output.logits[0].argmax()
        else:
            token = jax.random.categorical(key, self.narrowed(output.logits[0]))
        return token, output.log_probs[0, token]

    def narrowed(self, logits: Float[Array, "token"]) -> Float[Array, "token"]:
        """Returns the logits to draw from. Ties stay, and so does the token that crosses top_p."""
        logits = logits.astype(jnp.float32) / (
            1.0 if self.temperature is None else self.temperature
        )
        if self.top_k is not None:
            kept = _leading(jax.nn.softmax(logits), jnp.ones_like(logits), self.top_k)
            logits = jnp.where(kept, logits, -jnp.inf)
        if self.top_p is not None:
            probabilities = jax.nn.softmax(logits)
            logits = jnp.where(_leading(probabilities, probabilities, self.top_p), logits, -jnp.inf)
        return logits


def _leading(
    probabilities: Float[Array, "token"], weights: Float[Array, "token"], budget: float
) -> Bool[Array, "token"]:
    """Marks each token for which the weight of all likelier ones is under the budget."""
    # Positive floats are ordered as their bits are, and 30 halvings cost less than a sort.
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)

    def lower(number: Array, cut: Array) -> Array:
        trial = cut - (1 << (29 - number))
        return jnp.where(jnp.where(bits > trial, weights, 0).sum() < budget, trial, cut)

    return bits >= jax.lax.fori_loop(0, 30, lower, jnp.int32(2**30 - 1))
