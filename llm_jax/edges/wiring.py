"""Gives the engine a decoder's edges. See `interventions.circuits.wiring`."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from interventions import InputError, Tap
from interventions.extend import Graph, make_wiring
from llm_jax import scoring
from llm_jax.batch import Batch
from llm_jax.config import Config
from llm_jax.edges import cutting, gradients, plain
from llm_jax.edges.graph import graph_of
from llm_jax.edges.rows import Row, Rows
from llm_jax.model import Decoder, Output


@dataclasses.dataclass(frozen=True)
class DecoderWiring:
    """The wiring of every decoder with this config."""

    config: Config

    totals = staticmethod(plain.totals)
    sources = staticmethod(plain.sources)
    run = staticmethod(cutting.run)
    trace = staticmethod(cutting.trace)
    cut_each = staticmethod(cutting.cut_each)
    gradient_scores = staticmethod(gradients.scores)
    kl = staticmethod(scoring.kl)

    @property
    def steps(self) -> int:
        return self.config.layers

    @property
    def graph(self) -> Graph:
        return graph_of(self.config.layers, self.config.heads, self.config.parallel)

    def layout(self, clean: Batch, corrupt: Batch | None) -> Rows:
        return Rows(self.config, clean, corrupt)

    def unedited(self, model: Decoder, rows: Row, sources: plain.Sources) -> plain.Final:
        last = plain.run(model, rows, plain.embedded(model, rows.live), sources.past)[0]
        return plain.scored(rows, last)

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


@make_wiring.register
def _of_decoder(model: Decoder, steps: int | None) -> Any:
    if steps not in (None, model.num_steps):
        raise InputError("A decoder's edges span all its layers. steps= is for HRM and TRM.")
    return DecoderWiring(model.config)
