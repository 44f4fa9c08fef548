"""Scores one run of one prompt. An answer of several tokens is scored whole.

A set of answers is scored by the log of its summed probability.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from interventions import InputError
from interventions.extend import known_as
from llm_jax.batch import Batch, Target
from llm_jax.layers import Carry, stream_of
from llm_jax.model import Output

Score = Float[Array, ""]
_PLACES_AT_ONCE = 8


class Condensed(NamedTuple):
    """All that the standard metrics read of an output, whatever the answer's length.

    Attributes:
        logits: Of the token after the prompt.
        normaliser: The log of the sum of their exponentials, found once for all comparisons.
        answer: The log-probability of each of its tokens, laid out as in its `Target`.
        foil: The same for the foil.
    """

    logits: Float[Array, "token"]
    normaliser: Score
    answer: Float[Array, "*member target"]
    foil: Float[Array, "*member target"]

    @property
    def log_probs(self) -> Float[Array, "1 token"]:
        """Of the token after the prompt."""
        return (self.logits - self.normaliser)[None]


def condense(read: Callable[[Array], Output], carry: Carry, example: Batch) -> Condensed:
    """Stands for `read(carry)`, and holds the logits of only a few positions at a time."""
    x = stream_of(carry)
    size = min(len(x), _PLACES_AT_ONCE)

    def part(start: Array | int, found: Condensed | None) -> Condensed:
        logits = read(jax.lax.dynamic_slice_in_dim(x, start, size)).logits
        normalisers = jax.nn.logsumexp(logits, axis=-1)

        def picked(target: Target, earlier: Array | float) -> Array:
            rows = target.rows - start
            here = (rows >= 0) & (rows < size)
            rows = rows * here
            return jnp.where(here, logits[rows, target.tokens] - normalisers[rows], earlier)

        if found is None:
            return Condensed(
                logits[0], normalisers[0], picked(example.answer, 0.0), picked(example.foil, 0.0)
            )
        return Condensed(
            jnp.where(start == 0, logits[0], found.logits),
            jnp.where(start == 0, normalisers[0], found.normaliser),
            picked(example.answer, found.answer),
            picked(example.foil, found.foil),
        )

    if len(x) == size:
        return part(0, None)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: part(0, None)))
    # A last part that is short overlaps the one before.
    return jax.lax.fori_loop(
        0,
        math.ceil(len(x) / size),
        lambda number, found: part(jnp.minimum(number * size, len(x) - size), found),
        blank,
    )


@known_as("log_prob")
def log_prob(output: Output | Condensed, example: Batch) -> Score:
    """Returns the log-probability of the whole answer."""
    answer = example.answer
    if isinstance(output, Condensed):
        return _total(output.answer, answer)
    return _total(output.log_probs[answer.rows, answer.tokens], answer)


@known_as("logit_diff")
def logit_diff(output: Output | Condensed, example: Batch) -> Score:
    """Returns the answer's log-probability minus the foil's.

    For single tokens, that is the difference of their logits.
    """
    if isinstance(output, Condensed):
        return _total(output.answer, example.answer) - _total(output.foil, example.foil)
    # All first tokens are read at the prompt's end, where the normaliser cancels.
    scores = output.log_probs.at[0].set(output.logits[0].astype(jnp.float32))
    answer, foil = (_total(scores[t.rows, t.tokens], t) for t in (example.answer, example.foil))
    return answer - foil


def gives_answer(output: Output, example: Batch) -> Bool[Array, ""]:
    """Says whether greedy decoding would give the answer, or a member of a set of them."""
    answer = example.answer
    is_likeliest = output.logits.argmax(-1)[answer.rows] == answer.tokens
    return ((is_likeliest | ~answer.real).all(-1) & answer.real[..., 0]).any()


def kl(output: Output | Condensed, other: Output | Condensed) -> Score:
    """Returns KL(other || output) of the token after the prompt, in nats."""
    ours, theirs = output.log_probs[0], other.log_probs[0]
    return jnp.sum(jnp.exp(theirs) * (theirs - ours))


def _total(by_token: Float[Array, "*member target"], target: Target) -> Score:
    totals = jnp.where(target.real, by_token, 0).sum(-1)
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

    @property
    def condense(self) -> Callable[..., Any] | None:
        """What the engine may give it in place of a whole output. A user's code needs that."""
        return None if self.extra else condense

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
