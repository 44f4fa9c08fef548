"""The wiring of a looped decoder: the wiring of a plain one in each stage, and states between."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from interventions import Tap
from interventions.extend import Graph
from llm_jax import loops
from llm_jax.edges import apart, cutting, plain, stages
from llm_jax.edges.cutting import Cut
from llm_jax.edges.ends import Ends
from llm_jax.edges.plain import Final, Past, Sent, Stream, Stretch
from llm_jax.edges.rows import Row
from llm_jax.edges.stages import END, START
from llm_jax.layers import STREAM
from llm_jax.model import Decoder

# Given a stage's number, its layers and its input, returns what its state's receiver gets, and
# the part of that which is the input.
RunStage = Callable[[int, Stretch, Stream], tuple[Stream, Stream]]


class Outputs(NamedTuple):
    """What every sender gives: each stage's input and parts, and the embedding and the states."""

    sent: list[Sent]
    states: dict[int, Stream]


class Sources(NamedTuple):
    """What cut edges carry, what the readout then gets, and each stage's shared tokens."""

    outputs: Outputs
    final: Final
    past: list[Past]


class Trace(NamedTuple):
    """What cutting one edge adds to its receiver: by sender in each stage, and by state."""

    changes: list[Float[Array, "sender token width"]]
    states: dict[int, Stream]
    past: list[Past]


@dataclasses.dataclass(frozen=True)
class LoopedWiring(Ends):
    """See `interventions.circuits.wiring`. The config has the number of loops to run."""

    @property
    def steps(self) -> int:
        assert self.config.looping
        return self.config.looping.loops

    @property
    def graph(self) -> Graph:
        return stages.graph_of(self.config)

    def totals(self, model: Decoder, rows: Row, weights: Float[Array, "row"]) -> tuple[Any, Any]:
        _, outputs = self._uncut(model, rows, rows.live.tokens, self._past(model, rows))
        shares = plain.shares_of(rows, weights)
        sums, counts = zip(*(plain.summed(sent, shares) for sent in outputs.sent), strict=True)
        states = {n: shares @ x.astype(jnp.float32) for n, x in outputs.states.items()}
        return Outputs(list(sums), states), Outputs(
            list(counts), dict.fromkeys(states, counts[0].embed)
        )

    def sources(self, model: Decoder, rows: Row, means: Outputs | None) -> Sources:
        past = self._past(model, rows)
        if means is None:
            _, outputs = self._uncut(model, rows, rows.corrupt, past)
        else:
            kind = plain.kinds_of(rows)
            states = {number: x[kind] for number, x in means.states.items()}
            outputs = Outputs([plain.spread(sent, kind) for sent in means.sent], states)
        return Sources(outputs, plain.scored(rows, self._read_out(model, outputs.states)), past)

    def unedited(self, model: Decoder, rows: Row, sources: Sources) -> Final:
        return plain.scored(rows, self._uncut(model, rows, rows.live.tokens, sources.past)[0])

    def run(self, model: Decoder, rows: Row, sources: Sources, cut: Float[Array, "place"]) -> Final:
        (by_stage, by_link), given = self._parts(cut), sources.outputs

        def run_stage(number: int, stack: Stretch, x: Stream) -> tuple[Stream, Stream]:
            own, sent = by_stage[number], given.sent[number]
            within = plain.Sources(sent, sources.final, sources.past[number])
            last = cutting.last_input(own, x.astype(jnp.float32), stack, rows, within)
            return last, x + own[-1, 0] * (sent.embed - x)

        def link(receiver: int, sender: int, x: Stream) -> Stream:
            return x + by_link[receiver, sender] * (given.states[sender] - x)

        x = plain.embedded(model, rows.live).astype(jnp.float32)
        return plain.scored(rows, self._through(model, x, run_stage, link)[0])

    def trace(self, model: Decoder, rows: Row, sources: Sources) -> Trace:
        (_, own), given = self._uncut(model, rows, rows.live.tokens, sources.past), sources.outputs
        pairs = zip(self._stacks(model), given.sent, own.sent, strict=True)
        states = {n: given.states[n].astype(jnp.float32) - x for n, x in own.states.items()}
        return Trace([apart.sender_changes(*pair) for pair in pairs], states, sources.past)

    def gradient_scores(
        self,
        model: Decoder,
        rows: Row,
        sources: Sources,
        total: Callable[[Final], Array],
        points: int,
    ) -> tuple[Float[Array, "place"], Final]:
        trace, clean = self.trace(model, rows, sources), plain.embedded(model, rows.live)

        def objective(cut: Array, x: Stream) -> tuple[Array, Final]:
            final = self._shifted(model, rows, trace, x, cut)
            return total(final), final

        def one_point(sums: Array, share: Array) -> tuple[Array, Final]:
            x = share * clean + (1 - share) * sources.outputs.states[START]
            found, final = jax.grad(objective, has_aux=True)(jnp.zeros_like(sums), x)
            return sums + found, final

        shares = (jnp.arange(1, points + 1) / points).at[-1].set(1)
        sums, finals = jax.lax.scan(one_point, jnp.zeros(self.graph.size), shares)
        return sums / points, finals[-1]

    def cut_each(
        self, model: Decoder, row: Row, clean: Trace, stage: Array, places: Int[Array, "edge"]
    ) -> Final:
        run = functools.partial(self._shifted, model, row, clean, plain.embedded(model, row.live))
        return jax.vmap(run)(jax.nn.one_hot(places, self.graph.size))[:, 0]

    def _shifted(self, model: Decoder, rows: Row, trace: Trace, x: Stream, cut: Array) -> Final:
        """Runs from x, adding to each receiver its edges' shares of the clean run's changes.

        With one edge, that is exactly the run in which it is cut.
        """
        (by_stage, by_link), view = self._parts(cut), plain.view_of(rows)

        def run_stage(number: int, stack: Stretch, entering: Stream) -> tuple[Stream, Stream]:
            own, changes = by_stage[number], trace.changes[number]

            @functools.partial(jax.checkpoint, prevent_cse=False)
            def one_layer(x: Stream, item: tuple[Array, Cut, Past]) -> tuple[Stream, None]:
                layer, shares, past = item
                inputs = x + jnp.tensordot(shares, changes, 1)
                return x + cutting.added_by_layer(stack.block(layer), inputs, view, past), None

            count = len(stack.layers)
            items = jnp.arange(count), own[:-1].reshape(count, -1, len(changes)), trace.past[number]
            x = jax.lax.scan(one_layer, entering, items)[0]
            return x + jnp.tensordot(own[-1], changes, 1), entering + own[-1, 0] * changes[0]

        def link(receiver: int, sender: int, x: Stream) -> Stream:
            return x + by_link[receiver, sender] * trace.states[sender]

        return plain.scored(rows, self._through(model, x.astype(jnp.float32), run_stage, link)[0])

    def _uncut(
        self, model: Decoder, rows: Row, tokens: Array, past: list[Past]
    ) -> tuple[Stream, Outputs]:
        """Runs some tokens in place of the live ones. Returns what is read out, and all outputs."""
        sent = []

        def run_stage(number: int, stack: Stretch, x: Stream) -> tuple[Stream, Stream]:
            last, own, _ = plain.run(stack, rows, x, past[number])
            sent.append(own)
            return last, x

        x = plain.embedded(model, rows.live._replace(tokens=tokens))
        last, states = self._through(model, x, run_stage)
        return last, Outputs(sent, states)

    def _past(self, model: Decoder, rows: Row) -> list[Past]:
        """Runs the shared tokens."""
        found = []

        def run_stage(number: int, stack: Stretch, x: Stream) -> tuple[Stream, Stream]:
            last, own = plain.run_shared(stack, rows, x)
            found.append(own)
            return last, x

        self._through(model, plain.embedded(model, rows.shared), run_stage)
        return found

    def _through(
        self,
        model: Decoder,
        x: Stream,
        run_stage: RunStage,
        link: Callable[[int, int, Stream], Stream] = lambda receiver, sender, x: x,
    ) -> tuple[Stream, dict[int, Stream]]:
        """Runs every stage from an embedding. Returns what the readout gets, and the states."""
        states, stacks = {START: x}, self._stacks(model)
        for number, stage in enumerate(stages.stages_of(self.config)):
            first, *others = stage.reads
            x = states[first]
            if others:
                x = link(number, first, x) + link(number, others[0], states[others[0]])
            if stage.starts_low:
                x = x + model.weights["z_L_start"][...].astype(x.dtype)
            leaving, entering = run_stage(number, stacks[number], x)
            states[number] = loops.updated(model, entering, leaving) if stage.is_looped else leaving
        read = {n: link(END, n, states[n]) for n in stages.read_by_logits(self.config)}
        return self._read_out(model, read), states

    def _read_out(self, model: Decoder, states: Mapping[int, Stream]) -> Stream:
        *earlier, last = (states[number] for number in stages.read_by_logits(self.config))
        if not earlier:
            return last
        carry = loops.no_exits(last)
        for state in (*earlier, last):
            carry = loops.exits(model, carry, state, Tap())
        return carry[STREAM]

    def _stacks(self, model: Decoder) -> list[Stretch]:
        return [Stretch(model, stage.layers) for stage in stages.stages_of(self.config)]

    def _parts(self, cut: Float[Array, "place"]) -> tuple[list[Cut], dict[tuple[int, int], Array]]:
        """Returns each stage's matrix of shares, and each link's share."""
        shapes = [stages.shape_of(self.config, stage) for stage in stages.stages_of(self.config)]
        *by_stage, by_link = jnp.split(cut, np.prod(shapes, 1).cumsum())
        matrices = [x.reshape(shape) for x, shape in zip(by_stage, shapes, strict=True)]
        return matrices, dict(zip(stages.links(self.config), by_link, strict=True))
