"""Scores one run of one prompt. An answer of several tokens is scored whole.

A set of answers is scored by the log of its summed probability.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from interventions import InputError
from interventions.functions import known_as
from llm_jax.batch import Batch, Target
from llm_jax.model import Output

Score = Float[Array, ""]


@known_as("log_prob")
def log_prob(output: Output, example: Batch) -> Score:
    """Returns the log-probability of the whole answer."""
    return _total(output.log_probs, example.answer)


@known_as("logit_diff")
def logit_diff(output: Output, example: Batch) -> Score:
    """Returns the answer's log-probability minus the foil's.

    For single tokens, that is the difference of their logits.
    """
    answer, foil = example.answer, example.foil
    # All first tokens are read at the prompt's end, where the normaliser cancels.
    scores = output.log_probs.at[0].set(output.logits[0].astype(jnp.float32))
    return _total(scores, answer) - _total(scores, foil)


def kl(output: Output, other: Output) -> Score:
    """Returns KL(other || output) of the token after the prompt, in nats."""
    ours, theirs = output.log_probs[0], other.log_probs[0]
    return jnp.sum(jnp.exp(theirs) * (theirs - ours))


def _total(scores: Float[Array, "scored token"], target: Target) -> Score:
    totals = jnp.where(target.real, scores[target.rows, target.tokens], 0).sum(-1)
    return jax.nn.logsumexp(totals, where=target.real[:, 0]) if totals.ndim else totals


@dataclasses.dataclass(frozen=True)
class Metrics:
    """The standard metrics, for prompts with or without answers and foils, and a user's own."""

    answer: bool
    foil: bool
    extra: Callable[..., Mapping[str, Any]] | None = None

    @property
    def fingerprint(self) -> str | None:
        """Its name in a stored sweep, unless it runs a user's code."""
        return None if self.extra else f"decoder, answer={self.answer}, foil={self.foil}"

    def __call__(
        self, output: Output, example: Batch, unedited: Output, reference: Output | None = None
    ) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        if self.foil:
            scores["logit_diff"] = logit_diff(output, example)
        if self.answer:
            scores["log_prob"] = log_prob(output, example)
        scores["kl"] = kl(output, unedited)
        if reference is not None:
            scores["kl_to_reference"] = kl(output, reference)
        extra = self.extra(output, example, unedited) if self.extra else {}
        if not isinstance(extra, Mapping) or extra.keys() & scores.keys():
            raise InputError(f"metrics must return a dict, with names other than {list(scores)}.")
        return {**scores, **extra}
