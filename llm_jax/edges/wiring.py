"""Gives the engine a decoder's edges. See `interventions.circuits.wiring`."""

import dataclasses
from typing import Any

from interventions import InputError
from interventions.extend import Graph, check_number, make_wiring
from llm_jax.config import MOST_LOOPS
from llm_jax.edges import cutting, gradients, looped, plain
from llm_jax.edges.ends import Ends
from llm_jax.edges.graph import graph_of
from llm_jax.edges.rows import Row
from llm_jax.model import Decoder


@dataclasses.dataclass(frozen=True)
class DecoderWiring(Ends):
    """The wiring of every decoder with this config, if it has no loops."""

    totals = staticmethod(plain.totals)
    sources = staticmethod(plain.sources)
    run = staticmethod(cutting.run)
    trace = staticmethod(cutting.trace)
    cut_each = staticmethod(cutting.cut_each)
    gradient_scores = staticmethod(gradients.scores)

    @property
    def steps(self) -> int:
        return self.config.layers

    @property
    def graph(self) -> Graph:
        return graph_of(self.config.layers, self.config.heads, self.config.parallel)

    def unedited(self, model: Decoder, rows: Row, sources: plain.Sources) -> plain.Final:
        last = plain.run(model, rows, plain.embedded(model, rows.live), sources.past)[0]
        return plain.scored(rows, last)


@make_wiring.register
def _of_decoder(model: Decoder, steps: int | None) -> Any:
    config = model.config
    if config.linear or config.features.scales_stream:
        raise InputError(
            f"{config.features.title} has no graph of edges, since its layers are of several "
            "kinds. Patch its parts with sweep, attribute or screen."
        )
    if config.looping:
        check_number("steps", loops := model.num_steps if steps is None else steps, 1, MOST_LOOPS)
        looping = config.looping.model_copy(update={"loops": loops})
        return looped.LoopedWiring(config.model_copy(update={"looping": looping}))
    if steps not in (None, model.num_steps):
        raise InputError("A decoder's edges span all its layers. steps= is for models with loops.")
    return DecoderWiring(model.config)
