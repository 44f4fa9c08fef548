"""The compiled programs that run whole rows: the steps of a model, for a chunk of lanes.

A lane holds one example for as long as a block lasts. Its baseline and all its conditions
run in that lane of the same executables, so an edit that does nothing has exactly no effect,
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

# The name, in a compiled program, of the branch that computes a step.
NEEDED = "needed"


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
        lambda shared, span, *own: _Run(program, shared, *own).run(span),
        in_axes=(None, None, 0, 1, 1, 1),
        out_axes=(1, 0),
        axis_name="row",
    )
    takes, gives = (WHOLE, WHOLE, BY_LANE, *[BY_STEP_AND_LANE] * 3), (BY_STEP_AND_LANE, BY_LANE)
    given = shared, span, lanes, baseline, donors, references
    trace, scores = program.on_devices(run, takes, gives, *given)
    return trace if spare is None else jax.tree.map(_overwrite, spare, trace), scores


@functools.partial(jax.jit, static_argnums=0, donate_argnames="spare")
def begin_chunk(program: Program, baseline: Trace, spare: Trace) -> Trace:
    """Returns a copy of the baseline, for `run_step` to change.

    These three programs do what `run_chunk` does, but the host chooses the steps. A GPU would
    stop at each of that program's branches, until the host had read which way to go.
    """
    copy = functools.partial(jax.tree.map, _overwrite)
    return program.on_devices(copy, BY_STEP_AND_LANE, BY_STEP_AND_LANE, spare, baseline)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="trace")
def run_step(
    program: Program,
    shared: Shared,
    index: Int[Array, ""],
    lanes: Lane,
    trace: Trace,
    donors: Sequence[Array | None],
) -> Trace:
    """Computes one step of a trace anew, from its earlier steps."""

    def run(shared: Shared, index: Array, lane: Lane, trace: Trace, donors: Any) -> Trace:
        return _Run(program, shared, lane, trace, donors, ()).redo(index)

    mapped = jax.vmap(run, in_axes=(None, None, 0, 1, 1), out_axes=1)
    takes = WHOLE, WHOLE, BY_LANE, BY_STEP_AND_LANE, BY_STEP_AND_LANE
    return program.on_devices(mapped, takes, BY_STEP_AND_LANE, shared, index, lanes, trace, donors)


@functools.partial(jax.jit, static_argnums=0, donate_argnames="trace")
def end_chunk(
    program: Program,
    shared: Shared,
    lanes: Lane,
    baseline: Trace,
    donors: Sequence[Array | None],
    references: Sequence[PyTree],
    trace: Trace,
) -> tuple[Trace, Scores]:
    """Reads out a trace whose steps are done, and scores it."""

    def run(shared: Shared, lane: Lane, *others: Any) -> tuple[Trace, Scores]:
        return _Run(program, shared, lane, *others[:-1]).end(others[-1])

    mapped = jax.vmap(run, in_axes=(None, 0, 1, 1, 1, 1), out_axes=(1, 0))
    takes, gives = (WHOLE, BY_LANE, *[BY_STEP_AND_LANE] * 4), (BY_STEP_AND_LANE, BY_LANE)
    given = shared, lanes, baseline, donors, references, trace
    return program.on_devices(mapped, takes, gives, *given)


def stops_early(program: Program) -> bool:
    """Says whether steps after the halt are skipped. They can be only if nothing looks at them."""
    return program.halt and not (program.by_step or program.captures)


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
    lane: Lane
    baseline: Trace | None
    donors: Sequence[Array | None]
    references: Sequence[PyTree]

    def run(self, span: Int[Array, "2"]) -> tuple[Trace, Scores]:
        program, model, forward = self.program, self.shared.model, self._forward

        def step(state: Any, index: Int[Array, ""]) -> tuple[Any, Any]:
            carry, held, halted = state
            compute = functools.partial(forward.step, carry, index, held)
            if (baseline := self.baseline) is None:
                carry, kept = compute()
            else:
                # This must stay one scalar for the chunk, or vmap would run both branches.
                needed = (span[0] <= index) & (index < span[1])
                if stops_early(program):
                    needed &= jax.lax.psum((~halted).astype(jnp.int32), "row") > 0
                with jax.named_scope(NEEDED):
                    carry, kept = jax.lax.cond(
                        needed, compute, lambda: _at(index, (baseline.carry, baseline.kept))
                    )
            read = self._readout(carry, index) if self._reads_every_step else None
            if read and program.halt:
                halted |= model.halts(read[0])  # type: ignore[attr-defined]
            return (carry, forward.hold(index, held, kept), halted), (carry, kept, read, halted)

        frozen = forward.frozen.items()
        held = {slot: jnp.zeros_like(self.baseline.of(n)[0]) for slot, n in frozen if self.baseline}
        state = (model.init(self.lane.example), held, jnp.bool(False))
        (carry, _, _), (carries, kept, read, halted) = jax.lax.scan(
            step, state, jnp.arange(program.steps)
        )
        trace = Trace(carries, kept, *(read or self._last_readout(carry)))
        return trace, self._score(trace, halted)

    def redo(self, index: Int[Array, ""]) -> Trace:
        """Returns the baseline with one step computed anew."""
        trace: Any = self.baseline
        start = self.shared.model.init(self.lane.example)
        carry = jax.tree.map(
            lambda first, each_step: jnp.where(index == 0, first, each_step[index - 1]),
            start,
            trace.carry,
        )
        held = {}
        for slot, number in self._forward.frozen.items():
            source = self.lane.slot_inputs[slot].source_step
            is_held = (source >= 0) & (source < index)
            held[slot] = jnp.where(is_held, trace.kept[number][source], 0)
        carries, kept = jax.tree.map(
            lambda each_step, x: jax.lax.dynamic_update_index_in_dim(each_step, x, index, 0),
            (trace.carry, trace.kept),
            self._forward.step(carry, index, held),
        )
        return trace._replace(carry=carries, kept=kept)

    def end(self, trace: Trace) -> tuple[Trace, Scores]:
        """Gives a trace the outputs of its carries, and scores them."""
        steps, model = jnp.arange(self.program.steps), self.shared.model
        if self._reads_every_step:
            read = jax.lax.map(lambda index: self._readout(_at(index, trace.carry), index), steps)
        else:
            read = self._last_readout(_at(-1, trace.carry))
        read = jax.tree.map(_overwrite, (trace.output, trace.kept_in_readout), read)
        trace = Trace(trace.carry, trace.kept, *read)
        halts = jax.vmap(model.halts)(trace.output) if self.program.halt else None  # type: ignore[attr-defined]
        return trace, self._score(trace, halts)

    @functools.cached_property
    def _forward(self) -> Forward:
        program = self.program
        return Forward(
            program.slots,
            self.shared,
            self.lane,
            program.every_position,
            from_banks(self.donors),
            captures=dict(enumerate(program.captures)),
            skipped=() if self.baseline else range(len(program.slots)),
            fusing=program.fusing,
            read_from=program.read_from,
        )

    @property
    def _reads_every_step(self) -> bool:
        return self.program.by_step or self.program.halt

    def _readout(self, carry: PyTree, index: Int[Array, ""]) -> tuple[PyTree, Kept]:
        model, example = self.shared.model, self.lane.example
        if not self.program.condense:
            return self._forward.readout(carry, index)
        scored = model.scored(example)  # type: ignore[attr-defined]
        return self.program.read(model, jax.tree.map(lambda x: x[scored], carry), example), {}

    def _last_readout(self, carry: PyTree) -> tuple[PyTree, Kept]:
        """Reads out the last step alone, with a step axis of length 1."""
        return jax.tree.map(lambda x: x[None], self._readout(carry, jnp.int32(0)))

    def _score(self, trace: Trace, halted: Bool[Array, "step"] | None) -> Scores:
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
