"""Gives the engine a reasoner's edges. See `interventions.circuits.wiring`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hrm_jax.base import Example, Output
from hrm_jax.config import Config
from hrm_jax.edges import graph as edge_graph
from hrm_jax.edges.cutting import CutRun, Senders, Sent, Signal, minus
from hrm_jax.layers import Hidden
from hrm_jax.model import Carry, Reasoner
from interventions import InputError, Tap
from interventions.extend import Graph, check_number, make_wiring

_MOST_STEPS = 10_000


class Sources(NamedTuple):
    """What cut edges carry, and the last z_H when all are cut."""

    senders: Senders
    final: Float[Array, "row slot position width"]


class Row(NamedTuple):
    """A clean puzzle and a corrupt one."""

    clean: Example
    corrupt: Example


class Rows:
    """The layout of some pairs: one in each row."""

    def __init__(self, wiring: "ReasonerWiring", clean: Example, corrupt: Example) -> None:
        if clean.tokens.shape != corrupt.tokens.shape:
            cells = clean.tokens.shape[1], corrupt.tokens.shape[1]
            raise InputError(f"The clean puzzles have {cells[0]} cells, the corrupt {cells[1]}.")
        self._wiring, self._pairs = wiring, Row(clean, corrupt)
        self.groups = list(np.arange(len(clean.tokens))[:, None])
        self.tokens = wiring.config.first_cell + clean.tokens.shape[1]
        read = (np.column_stack([x.identifier, x.tokens]) for x in self._pairs)
        self.keys = [(one.tobytes(), other.tobytes()) for one, other in zip(*read, strict=True)]

    def row(self, number: int) -> Row:
        """Returns the arrays of one row."""
        return jax.tree.map(lambda x: x[number], self._pairs)

    def row_bytes(self, points: int) -> int:
        """Returns about how much memory a row needs."""
        config = self._wiring.config
        low, high = (np.prod(shape[:-2]) for shape in edge_graph.shapes(config, self._wiring.steps))
        in_a_step = (low + high) // self._wiring.steps * 12 * (config.heads + 2)
        return int(4 * self.tokens * config.width * (9 * (low + high) + in_a_step))


@dataclasses.dataclass(frozen=True)
class ReasonerWiring:
    """The wiring of every reasoner with this config, over so many steps."""

    config: Config
    steps: int

    @property
    def graph(self) -> Graph:
        return edge_graph.graph_of(self.config, self.steps)

    def layout(self, clean: Example, corrupt: Example | None) -> Rows:
        return Rows(self, clean, clean if corrupt is None else corrupt)

    def totals(self, model: Reasoner, rows: Row, weights: Array) -> tuple[Senders, Senders]:
        def pooled(x: Array, axis: int) -> Array:
            return jnp.tensordot(weights, x.astype(jnp.float32), 1).mean(axis, keepdims=True)

        sent = jax.vmap(lambda x: self._plain(model, x)[0])(rows.clean)
        sums = Senders(
            pooled(sent.embed, 0),
            jax.tree.map(functools.partial(pooled, axis=4), sent.L),
            jax.tree.map(functools.partial(pooled, axis=3), sent.H),
        )
        return sums, jax.tree.map(lambda _: weights.sum(), sums)

    def sources(self, model: Reasoner, rows: Row, means: Senders | None) -> Sources:
        def of_row(row: Row) -> Sources:
            senders = self._plain(model, row.corrupt)[0] if means is None else means
            shape = model.init(row.clean).z_H.shape
            return Sources(senders, jnp.broadcast_to(senders.H.output[-1, -1, -1], (1, *shape)))

        return jax.vmap(of_row)(rows)

    def unedited(self, model: Reasoner, rows: Row, sources: Sources) -> Array:
        return jax.vmap(lambda x: self._plain(model, x)[0].H.output[-1, -1, -1:])(rows.clean)

    def run(self, model: Reasoner, rows: Row, sources: Sources, cut: Array) -> Array:
        def of_row(example: Example, senders: Senders) -> Array:
            run = CutRun(model, self.steps, cut, senders, changes_are_fixed=False)
            return run.whole(example, model.embed(example))[None]

        return jax.vmap(of_row)(rows.clean, sources.senders)

    def gradient_scores(
        self, model: Reasoner, rows: Row, sources: Sources, total: Callable[..., Array], points: int
    ) -> tuple[Array, Array]:
        own = jax.vmap(lambda x: self._plain(model, x)[0])(rows.clean)
        changes = jax.tree.map(lambda a, b: a.astype(jnp.float32) - b, sources.senders, own)

        def objective(cut: Array, share: Array) -> Array:
            def of_row(example: Example, changes: Senders) -> Array:
                run = CutRun(model, self.steps, cut, changes, changes_are_fixed=True)
                return run.whole(example, model.embed(example) + (1 - share) * changes.embed)[None]

            return total(jax.vmap(of_row)(rows.clean, changes))

        def add_point(sums: Array, share: Array) -> tuple[Array, None]:
            return sums + jax.grad(objective)(jnp.zeros_like(sums), share), None

        shares = (jnp.arange(1, points + 1) / points).at[-1].set(1)
        sums = jax.lax.scan(add_point, jnp.zeros(self.graph.size), shares)[0]
        return sums / points, own.H.output[:, -1, -1, -1:]

    def trace(self, model: Reasoner, rows: Row, sources: Sources) -> tuple[Senders, Carry]:
        return sources.senders, jax.vmap(lambda x: self._plain(model, x)[1])(rows.clean)

    def cut_each(self, model: Reasoner, row: Row, trace: Any, step: Array, places: Array) -> Array:
        example, (senders, entering) = jax.tree.map(lambda x: x[0], (row.clean, trace))
        left = Carry(senders.H.output[step - 1, -1, -1], senders.L.output[step - 1, -1, -1, -1])
        # Every run starts from the same states, so a cut edge from those changes nothing.
        states: Any = (
            Signal(own[step].astype(jnp.float32), (step > 0) * minus(source, own[step]))
            for source, own in zip(left, entering, strict=True)
        )
        start = Carry(*states)

        def of_edge(place: Array) -> Array:
            cut = (jnp.arange(self.graph.size) == place).astype(jnp.float32)
            run = CutRun(model, self.steps, cut, senders, changes_are_fixed=False)
            one_step = functools.partial(run.step, run.embedded(model.embed(example)))
            return run.last(jax.lax.fori_loop(step, self.steps, one_step, start))[None]

        return jax.vmap(of_edge)(places)

    def read(self, model: Reasoner, final: Hidden) -> Output:
        return model.readout((final.astype(self.config.dtype),), None, Tap())  # type: ignore[arg-type]

    def score(self, model: Reasoner, final: Hidden, example: Example, objective: Any) -> Array:
        return objective(self.read(model, final), example)

    def kl(self, output: Output, unedited: Output) -> Float[Array, ""]:
        """Returns the mean over the cells."""
        ours, theirs = output.log_probs, unedited.log_probs
        return (jnp.exp(theirs) * (theirs - ours)).sum(-1).mean()

    def _plain(self, model: Reasoner, example: Example) -> tuple[Senders, Carry]:
        """Runs the model itself. Returns its senders' outputs, and what entered each step."""
        sites = ("z" if self.config.mixer == "attention" else "mix_out", "mlp_out", "resid_post")

        def keep(site: str, x: Array, at: Any) -> tuple[Array, dict[str, Array]]:
            return x, {site: x} if site.partition(".")[2] in sites else {}

        def one_step(carry: Carry, step: Array) -> tuple[Carry, Any]:
            tap = Tap(keep)
            return model.step(carry, example, step, tap), (tap.kept, carry)

        kept, entering = jax.lax.scan(one_step, model.init(example), jnp.arange(self.steps))[1]
        low, high = (Sent(*(kept[f"{level}.{site}"] for site in sites)) for level in "LH")
        return Senders(model.embed(example), low, high), entering


@make_wiring.register
def _of_reasoner(model: Reasoner, steps: int | None) -> Any:
    steps = model.num_steps if steps is None else steps
    check_number("steps", steps, 1, _MOST_STEPS)
    return ReasonerWiring(model.config, int(steps))
