"""Feeds the program block after block, keeping each block's baseline on the devices."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from interventions.devices import cards, hosts
from interventions.devices.meshes import outline_of
from interventions.devices.roofline import Call
from interventions.devices.sizing import size_in_bytes
from interventions.planning import means
from interventions.planning.costs import device_memory, scratch_memory
from interventions.planning.job import Job
from interventions.rounding import ceil_div
from interventions.running.program import (
    BY_LANE,
    BY_STEP_AND_LANE,
    REFERENCE,
    UNEDITED,
    WHOLE,
    Lane,
    Rows,
    Scores,
    Shared,
    Trace,
)
from interventions.running.rows.blocks import Block, blocks
from interventions.running.rows.kernel import (
    NEEDED,
    begin_chunk,
    end_chunk,
    run_chunk,
    run_step,
    stops_early,
)

Indices = Int[np.ndarray, "lane"]
# The example in each lane of a trace.
Held = tuple[int, ...]
_ALL = slice(None)


class Runner:
    """A worker that runs whole examples."""

    def __init__(self, job: Job) -> None:
        self._job, self._program, self._plan = job, job.program, job.plan
        self._shared = job.shared
        # A CPU takes a branch at no cost, and halting needs one on any device.
        self._host_steps = not (job.device_budget.on_cpu or stops_early(job.program))
        self._runs = [slot.run for slot in job.program.slots]
        # Unedited runs, by their examples: those that this chunk reads, and those at hand before.
        self._traces, self._earlier = dict[Held, Trace](), dict[Held, Trace]()
        # Traces that may still be read, and those whose buffers the next calls can take.
        self._live, self._spare = list[Trace](), list[Trace]()
        one_each = lanes_of(job, np.zeros(job.copies, int), np.full(job.copies, UNEDITED))
        self.trace_shapes, self.score_shapes = run_chunk.eval_shape(
            job.program,
            job.shared,
            np.zeros(2, np.int32),
            one_each,
            None,
            [None] * len(self._runs),
            [] if job.references is None else [None],
            None,
        )
        # Alive at once: a blank trace, the baseline's, a chunk's, a reference's, and the donors'
        # of two chunks. A baseline that is an edit comes on top of the unedited run.
        traces = 3 + (job.references is not None) + 2 * sum(map(bool, self._runs))
        traces += job.plan.baseline != UNEDITED
        per_lane = traces * size_in_bytes(self.trace_shapes) + size_in_bytes(one_each)
        widest = max(job.built.values())
        # Counted over all shards, so that they round alike.
        rows = job.examples.count * max(len(job.grid.conditions), 1)
        rows = ceil_div(max([rows, *map(len, self._averaged)]), job.copies)
        lanes = job.device_budget.lanes(
            widest=widest, per_lane=per_lane // job.copies, given=job.lanes, rows=rows
        )
        self.sizes, self._all_lanes = (lanes,), lanes * job.copies
        self._held = per_lane // job.copies * lanes
        # `run_chunk`'s own count covers the baseline, one trace to write, and the donors' banks.
        self._held_apart = (traces - 2) * size_in_bytes(self.trace_shapes) // job.copies * lanes
        self._blocks = blocks(job.own, self._all_lanes, job.plan, job.program.steps)
        self.work = sum(block.cost(job.plan, job.program.steps) for block in self._blocks)

    @property
    def steps_computed(self) -> float:
        """Steps of one example, in all lanes, without the donors' runs."""
        references = (self._job.references is not None) * len(self._blocks) * self._program.steps
        return (self.work + references) * self._all_lanes

    def launch(self, todo: Bool[np.ndarray, "example column"]) -> Iterator[tuple[Any, int]]:
        steps, references = self._program.steps, self._job.references
        self.share()
        for block in self._blocks:
            examples, own = block.examples, block.examples[: block.size]
            if not todo[own].any():
                yield None, block.cost(self._plan, steps)
                continue
            self._traces, self._earlier, known, outputs = {}, {}, {}, []
            self._release()
            if references is not None:
                trace, scores = self._whole(references[examples], role=REFERENCE)
                known[tuple(references[examples].tolist())], outputs = trace, [trace.output]
                yield Rows(own, np.full(block.size, REFERENCE), scores), 0
            self._earlier = known
            baseline, scores = self._whole(examples, self._plan.baseline, outputs)
            yield Rows(own, np.full(block.size, UNEDITED), scores), steps
            if self._plan.baseline == UNEDITED:
                known.setdefault(tuple(examples.tolist()), baseline)
            for conditions, start in block.chunks(self._plan):
                used = conditions != UNEDITED
                if not todo[examples[used], conditions[used]].any():
                    yield None, steps - start
                    continue
                # The next chunk often wants this one's donors too.
                self._earlier, self._traces = self._traces | known, {}
                self._release(baseline, *self._earlier.values())
                # With no edit anywhere, the baseline's scores serve, and are not read out again.
                if self._program.slots:
                    _, scores = self._edited(examples, conditions, baseline, outputs)
                yield Rows(examples[used], conditions[used], scores), steps - start

    def rows(self, outputs: Rows) -> Iterator[Rows]:
        yield outputs

    def device_memory(self) -> int:
        """Compiles its programs, and returns what a device needs. Weights may be mere outlines."""
        if not self._host_steps:
            return device_memory(*self._lowered) + self._held_apart
        # No one program is given all the weights, or all the traces.
        scratch = max(map(scratch_memory, self._lowered))
        return self._job.device_budget.shared + self._held + scratch

    def calls(self, *, only_means: bool = False) -> list[Call]:
        """Returns its programs, and how much of each a device runs.

        Runs of donors and of `under=` edits are left out, and so are the steps that `halt` may
        skip.
        """
        job, steps = self._job, self._program.steps
        spans = [steps] * sum(ceil_div(len(rows), self._all_lanes) for rows in self._averaged)
        for block in () if only_means else self._blocks:
            spans += [steps] * (1 + (job.references is not None))
            chunks = block.chunks(job.plan) if self._program.slots else ()
            spans += [len(range(*self._span(chunk.conditions))) for chunk in chunks]
        if self._host_steps:
            return list(map(Call, self._lowered, (len(spans), sum(spans), len(spans))))
        certain = len(self._blocks) if stops_early(self._program) else sum(spans)
        return [Call(self._lowered[0], len(spans), {NEEDED: certain})]

    @functools.cached_property
    def _lowered(self) -> list[jax.stages.Lowered]:
        """The programs that `_call` runs, in order."""
        program, examples = self._program, np.zeros(self._all_lanes, int)
        lanes = lanes_of(self._job, examples, examples + UNEDITED)
        trace = self._in_all_lanes()
        shared = described(self._job, trace)
        outputs = [] if self._job.references is None else [trace.output]
        span, lanes, _, banks = self._arguments((0, 0), lanes, trace, [trace] * len(self._runs))
        if not self._host_steps:
            return [run_chunk.lower(program, shared, span, lanes, trace, banks, outputs, trace)]
        return [
            begin_chunk.lower(program, trace, trace),
            run_step.lower(program, shared, span[0], lanes, trace, banks),
            end_chunk.lower(program, shared, lanes, trace, banks, outputs, trace),
        ]

    def share(self) -> Shared:
        """Puts the weights on the devices, and finds the means that edits need."""
        job, lanes = self._job, self._all_lanes
        cards.require_real(job.program.mesh.devices.flat[0])
        self._blank = self._zeros()
        totals = {
            number: np.zeros(np.delete(self._blank.of(self._program.kept_for(number)).shape, 1))
            for number, run in enumerate(self._runs)
            if run == "mean"
        }
        sources: dict[int, Any] = {n: self._program.slots[n].source for n in totals}
        over = {n: source.over or range(job.examples.count) for n, source in sources.items()}

        def share_means() -> None:
            found: list[Any] = [None] * len(self._runs)
            for n, total in totals.items():
                found[n] = means.finished(sources[n].capture, job.layout, over[n], total)
            self._shared = self._program.place(self._shared._replace(means=found), WHOLE)

        share_means()
        for rows in dict.fromkeys(over.values()):
            numbers = (number for number in totals if over[number] == rows)
            weights = {n: means.weights_of(sources[n].capture, job.layout, rows) for n in numbers}
            for first in range(0, len(rows), lanes):
                block = Block(rows[first], min(lanes, len(rows) - first), lanes)
                trace, _ = self._whole(block.examples)
                for number, shares in weights.items():
                    kept = hosts.fetch(trace.of(self._program.kept_for(number)))[:, : block.size]
                    own = shares[first:][: block.size]
                    totals[number] += np.tensordot(np.array(kept, np.float64), own, (1, 0))
                self._release()
        share_means()
        return self._shared

    @property
    def _averaged(self) -> set[Any]:
        """Each stretch of the examples that some edit takes a mean over."""
        sources: list[Any] = [slot.source for slot in self._program.slots if slot.run == "mean"]
        return {source.over or range(self._job.examples.count) for source in sources}

    def _in_all_lanes(self) -> Trace:
        def widened(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((len(x), self._all_lanes, *x.shape[2:]), x.dtype)

        return self._program.place(jax.tree.map(widened, self.trace_shapes), BY_STEP_AND_LANE)

    def _zeros(self) -> Trace:
        return jax.tree.map(hosts.zeros, self._in_all_lanes())

    def _release(self, *needed: Trace) -> None:
        """Gives up all traces but these."""
        kept = {id(trace): trace for trace in needed}
        self._spare += [trace for trace in self._live if id(trace) not in kept]
        self._live = list(kept.values())

    def _unedited(self, examples: Indices, read: Bool[np.ndarray, "lane"] | slice = _ALL) -> Trace:
        """Returns an unedited run that has these examples, at least in the lanes that are `read`.

        It is made only if none is at hand.
        """
        at_hand, wanted = self._earlier | self._traces, tuple(examples.tolist())
        key = next((held for held in at_hand if (examples == held)[read].all()), wanted)
        self._traces[key] = at_hand.get(key) or self._whole(examples)[0]
        return self._traces[key]

    def _whole(
        self,
        examples: Indices,
        condition: int = UNEDITED,
        outputs: list[PyTree] | None = None,
        role: int = UNEDITED,
    ) -> tuple[Trace, Scores]:
        """Runs every step under one condition, and scores the run against itself.

        `outputs` has the reference's output, and `role` is REFERENCE for the reference's own run.
        """
        if outputs is None:
            outputs = [] if self._job.references is None else [self._blank.output]
        conditions = np.full(len(examples), condition)
        sources = self._sources(examples, conditions, outputs)
        lanes = lanes_of(self._job, examples, conditions)
        lanes = lanes._replace(condition=np.full(len(examples), role))
        return self._call((0, self._program.steps), lanes, self._blank, sources, outputs)

    def _edited(
        self, examples: Indices, conditions: Indices, start_from: Trace, outputs: list[PyTree]
    ) -> tuple[Trace, Scores]:
        """Runs a chunk from its first edited step. The steps before it are `start_from`'s."""
        sources = self._sources(examples, conditions, outputs)
        lanes = lanes_of(self._job, examples, conditions)
        return self._call(self._span(conditions), lanes, start_from, sources, outputs)

    def _span(self, conditions: Indices) -> tuple[int, int]:
        """Returns the first step that a chunk computes, and the step after its last."""
        used = conditions[conditions != UNEDITED]
        return self._plan.starts[used].min(), self._plan.stops[used].max()

    def _sources(
        self, examples: Indices, conditions: Indices, outputs: list[PyTree]
    ) -> list[Trace]:
        """Returns, for each slot, the run that it reads."""
        sources = []
        for slot_plan in self._plan.slot_plans:
            if slot_plan.slot.run not in ("donor", "edited") or not slot_plan.on(conditions).any():
                sources.append(self._blank)
            elif slot_plan.slot.run == "donor":
                donors = slot_plan.donors(conditions, examples)
                sources.append(self._unedited(donors, slot_plan.on(conditions)))
            else:
                unders, unedited = slot_plan.unders(conditions), self._unedited(examples)
                sources.append(self._edited(examples, unders, unedited, outputs)[0])
        return sources

    def _call(
        self,
        span: tuple[int, int],
        lanes: Lane,
        start_from: Trace,
        sources: list[Trace],
        outputs: list[PyTree],
    ) -> tuple[Trace, Scores]:
        given = self._arguments(span, lanes, start_from, sources)
        spare = self._spare.pop() if self._spare else self._zeros()
        if self._host_steps:
            program, shared, (_, lanes, _, banks) = self._program, self._shared, given
            trace = begin_chunk(program, start_from, spare)
            for index in np.arange(*span, dtype=np.int32):
                trace = run_step(program, shared, index, lanes, trace, banks)
            trace, scores = end_chunk(program, shared, lanes, start_from, banks, outputs, trace)
        else:
            trace, scores = run_chunk(self._program, self._shared, *given, outputs, spare)
        self._live.append(trace)
        return trace, scores

    def _arguments(
        self, span: tuple[int, int], lanes: Lane, start_from: Trace, sources: list[Trace]
    ) -> tuple[Any, ...]:
        program = self._program
        banks = [
            trace.of(program.kept_for(number)) if run in ("donor", "edited") else None
            for number, (run, trace) in enumerate(zip(self._runs, sources, strict=True))
        ]
        return np.array(span, np.int32), program.place(lanes, BY_LANE), start_from, banks


def lanes_of(job: Job, examples: Indices, conditions: Indices) -> Lane:
    """Returns the lanes that run these examples under these conditions."""
    slot_inputs = [slot_plan.slot_inputs(conditions, examples) for slot_plan in job.plan.slot_plans]
    selections = [selection.indices[examples] for selection in job.layout.recorded]
    return Lane(job.examples.take(examples), examples, slot_inputs, selections, conditions)


def shared_of(job: Job) -> Shared:
    """Puts the weights on the devices, with any means, for a run of another kind."""
    cards.require_real(job.program.mesh.devices.flat[0])
    if any(slot.run == "mean" for slot in job.program.slots):
        return _for_means(job).share()
    return job.program.place(job.shared, WHOLE)


def calls_for_means(job: Job) -> list[Call]:
    """Returns the programs that `shared_of` runs."""
    has_means = any(slot.run == "mean" for slot in job.program.slots)
    return _for_means(job).calls(only_means=True) if has_means else []


def _for_means(job: Job) -> Runner:
    plain = dataclasses.replace(job.program, metrics=None)
    return Runner(dataclasses.replace(job, program=plain, lanes=None))


def described(job: Job, trace: Trace | None = None) -> Shared:
    """Returns the shapes and layouts of what `shared_of` returns, given those of a trace."""
    found: list[Any] = [None] * len(job.program.slots)
    for number in (n for n, slot in enumerate(job.program.slots) if slot.run == "mean"):
        trace = trace or Runner(job).trace_shapes
        steps, _, *shape = trace.of(job.program.kept_for(number)).shape
        found[number] = jax.ShapeDtypeStruct((steps, *shape), np.float32)

    return job.program.place(jax.tree.map(outline_of, job.shared._replace(means=found)), WHOLE)
