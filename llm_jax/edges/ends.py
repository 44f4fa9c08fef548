"""What every decoder's wiring does before its layers and after them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from interventions import Tap
from llm_jax import scoring
from llm_jax.batch import Batch
from llm_jax.config import Config
from llm_jax.edges.rows import Rows
from llm_jax.model import Decoder, Output


@dataclasses.dataclass(frozen=True)
class Ends:
    """Lays out pairs, and reads out and scores what reaches the logits."""

    config: Config

    kl = staticmethod(scoring.kl)

    def layout(self, clean: Batch, corrupt: Batch | None) -> Rows:
        return Rows(self.config, clean, corrupt)

    def read(self, model: Decoder, final: Float[Array, "scored width"]) -> Output:
        return model.read(final.astype(self.config.dtype), Tap())

    def score(self, model: Decoder, final: Array, example: Batch, objective: Any) -> Array:
        answer, foil = example.answer.tokens, example.foil.tokens
        if objective.fingerprint != scoring.logit_diff.fingerprint or answer.shape != (1,):
            return objective(self.read(model, final), example)
        # The difference of two logits needs none of the others.
        logits = model.logits_of(
            final[0].astype(self.config.dtype), jnp.concatenate([answer, foil])
        )
        return logits[0] - logits[1]
