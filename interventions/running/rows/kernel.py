"""The one compiled program of a sweep: a scan over steps, for a chunk of lanes.

A lane holds one example for as long as a block lasts. Its baseline and all its conditions
run in that lane of the same executable, so an edit that does nothing has exactly no effect,
and no lane ever reads from another.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from interventions.language.records import Labelled
from interventions.running.forward import Forward, from_banks
from interventions.running.program import (
    BY_LANE,
    BY_STEP_AND_LANE,
    REFERENCE,
    WHOLE,
    Kept,
    Lane,
    Program,
    Scores,
    Shared,
    Trace,
)
from interventions.running.scoring import by_step, is_sound, measure, recorded
from interventions.sites import step_axis


@functools.partial(jax.jit, static_argnums=0, donate_argnames="spare")
def run_chunk(
    program: Program,
    shared: Shared,
    span: Int[Array, "2"],
    lanes: Lane,
    baseline: Trace | None,
    donors: Sequence[Array | None],
    references: Sequence[PyTree],
    spare: Trace | None,
) -> tuple[Trace, Scores]:
    """Runs lanes for the steps from `span[0]` up to `span[1]`; the rest are their baseline's.

    `donors` has, for each slot, what the donor's run kept. `references` has the output of the
    reference's run, if there is one. `spare` gives up its buffers to the new trace. With None for
    all those and the baseline, this serves only to find the shapes of a trace.
    """
    run = jax.vmap(
        lambda *arguments: _Run(program, *arguments).run(),
        in_axes=(None, None, 0, 1, 1, 1),
        out_axes=(1, 0),
        axis_name="row",
    )
    takes, gives = (WHOLE, WHOLE, BY_LANE, *[BY_STEP_AND_LANE] * 3), (BY_STEP_AND_LANE, BY_LANE)
    given = shared, span, lanes, baseline, donors, references
    trace, scores = program.on_devices(run, takes, gives, *given)
    return trace if spare is None else jax.tree.map(_overwrite, spare, trace), scores


def _overwrite(old: Array, new: Array) -> Array:
    """Returns `new`, at no cost. JAX drops an unread argument, and with it the donation.

    `keep_unused` would say the same, but it can crash the compiler of JAX 0.11.
    """
    return jax.lax.dynamic_update_slice(old, new, (0,) * new.ndim)


@dataclasses.dataclass(frozen=True)
class _Run:
    """The run of one lane."""

    program: Program
    shared: Shared
    span: Int[Array, "2"]
    lane: Lane
    baseline: Trace | None
    donors: Sequence[Array | None]
    references: Sequence[PyTree]

    def run(self) -> tuple[Trace, Scores]:
        program, model, example = self.program, self.shared.model, self.lane.example
        forward = Forward(
            program.slots,
            self.shared,
            self.lane,
            program.every_position,
            from_banks(self.donors),
            captures=dict(enumerate(program.captures)),
            skipped=() if self.baseline else range(len(program.slots)),
            fusing=program.fusing,
        )
        reads_every_step = program.by_step or program.halt
        # Steps after the halt can be skipped only if nothing looks at them.
        stops_early = program.halt and not (program.by_step or program.captures)

        def readout(carry: PyTree, index: Int[Array, ""]) -> tuple[PyTree, Kept]:
            if not program.condense:
                return forward.readout(carry, index)
            return program.read(model, carry[model.scored(example)], example), {}  # type: ignore[attr-defined]

        def step(state: Any, index: Int[Array, ""]) -> tuple[Any, Any]:
            carry, held, halted = state
            compute = functools.partial(forward.step, carry, index, held)
            if (baseline := self.baseline) is None:
                carry, kept = compute()
            else:
                # This must stay one scalar for the chunk, or vmap would run both branches.
                needed = (self.span[0] <= index) & (index < self.span[1])
                if stops_early:
                    needed &= jax.lax.psum((~halted).astype(jnp.int32), "row") > 0
                carry, kept = jax.lax.cond(
                    needed, compute, lambda: _at(index, (baseline.carry, baseline.kept))
                )
            read = readout(carry, index) if reads_every_step else None
            if read and program.halt:
                halted |= model.halts(read[0])  # type: ignore[attr-defined]
            return (carry, forward.hold(index, held, kept), halted), (carry, kept, read, halted)

        frozen = forward.frozen.items()
        held = {slot: jnp.zeros_like(self.baseline.of(n)[0]) for slot, n in frozen if self.baseline}
        state = (model.init(example), held, jnp.bool(False))
        (carry, _, _), (carries, kept, read, halted) = jax.lax.scan(
            step, state, jnp.arange(program.steps)
        )
        if not reads_every_step:
            read = jax.tree.map(lambda x: x[None], readout(carry, jnp.int32(0)))
        trace = Trace(carries, kept, *read)
        return trace, self._score(trace, halted)

    def _score(self, trace: Trace, halted: Bool[Array, "step"]) -> Scores:
        program, model, condition = self.program, self.shared.model, self.lane.condition

        def unless_own(own: Bool[Array, ""], output: PyTree) -> PyTree:
            output = trace.output if output is None else output
            return jax.tree.map(functools.partial(jnp.where, own), trace.output, output)

        def final(output: PyTree) -> PyTree:
            halts = jax.vmap(model.halts)(output) if program.halt else None  # type: ignore[attr-defined]
            return _at(_last(halts), output)

        def score(output: PyTree, *others: PyTree) -> dict[str, Labelled]:
            return measure(program.metrics, output, self.lane.example, *others)

        others = [unless_own(condition < 0, self.baseline and self.baseline.output)]
        others += [unless_own(condition == REFERENCE, output) for output in self.references]
        last = _last(halted if program.halt else None)
        output = _at(last, trace.output)
        metrics = score(output, *map(final, others))
        if program.by_step:
            metrics |= by_step(jax.vmap(score)(trace.output, *others), step_axis(model.sites))
        if program.halt:
            metrics["steps_run"] = Labelled(last + 1, ())
        records = {}
        for recording in program.recordings:
            kept = trace.of(program.captures.index(recording.capture))
            kept = kept if recording.loops else kept[last]
            records[recording.name] = recorded(recording, kept, self.lane.selections)
        return Scores(metrics, records, is_sound(trace.output if program.by_step else output))


def _last(halts: Bool[Array, "step"] | None) -> Int[Array, ""]:
    """Returns the step whose output counts."""
    return jnp.int32(-1) if halts is None else halts.at[-1].set(True).argmax()


def _at(index: Any, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)
