"""Feeds the program block after block, keeping each block's baseline on the devices."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Int, PyTree

from interventions.chunk import run_chunk
from interventions.devices import lanes_per_device, size_in_bytes
from interventions.job import Job
from interventions.program import (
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
from interventions.schedule import Block, blocks

Indices = Int[np.ndarray, "lane"]
Item = TypeVar("Item")


class Runner:
    """Runs a job on whole examples. Making one only traces; nothing runs before `run`."""

    def __init__(self, job: Job) -> None:
        self._job, self._program, self._plan = job, job.program, job.plan
        self._shared = job.shared
        self._runs = [slot.run for slot in job.program.slots]
        self._traces: dict[bytes, Trace] = {}
        devices = len(job.devices)
        one_each = lanes_of(job, np.zeros(devices, int), np.full(devices, UNEDITED))
        self._trace_shapes, self.score_shapes = run_chunk.eval_shape(
            job.program,
            job.shared,
            np.zeros(2, np.int32),
            one_each,
            None,
            [None] * len(self._runs),
            [] if job.references is None else [None],
        )
        # Alive at once: a blank trace, the baseline's, two chunks', the donors' and a reference's.
        traces = 4 + sum(map(bool, self._runs)) + (job.references is not None)
        per_lane = traces * size_in_bytes(self._trace_shapes) + size_in_bytes(one_each)
        self.lanes = job.lanes or lanes_per_device(
            job.devices,
            widest=max(map(size_in_bytes, job.layout.activations.values())),
            per_lane=per_lane // devices,
            shared=size_in_bytes(job.shared),
        )
        self._all_lanes = self.lanes * devices
        self._blocks = blocks(job.examples.count, self._all_lanes, job.plan, job.program.steps)
        self.work = sum(block.cost(job.plan, job.program.steps) for block in self._blocks)

    def run(self, advance: Callable[[int], None]) -> Iterator[Rows]:
        """Yields each block's baseline, then its conditions. `advance` is told of work done."""
        for rows, work in one_behind(self._launch()):
            yield rows
            advance(work)

    def share(self) -> Shared:
        """Puts the weights on the devices, and finds the means that edits need."""
        job, lanes = self._job, self._all_lanes
        blank = jax.tree.map(
            lambda x: np.zeros((len(x), lanes, *x.shape[2:]), x.dtype), self._trace_shapes
        )
        self._blank = self._program.place(blank, BY_STEP_AND_LANE)
        totals = {
            number: np.zeros(blank.of(self._program.kept_for(number)).shape)[:, 0]
            for number, run in enumerate(self._runs)
            if run == "mean"
        }
        # In a mean over positions, a longer prompt counts for more.
        count, positions = job.examples.count, job.examples.positions
        lengths = positions.lengths[:count] if positions else np.ones(count)

        def share_means() -> None:
            means = [totals[n].astype(np.float32) if n in totals else None for n in numbers]
            self._shared = self._program.place(self._shared._replace(means=means), WHOLE)

        numbers = range(len(self._runs))
        share_means()
        for first in range(0, count if totals else 0, lanes):
            block = Block(first, min(lanes, count - first), lanes)
            trace, _ = self._unedited(block.examples)
            for number, total in totals.items():
                keep = self._program.kept_for(number)
                weights = lengths if self._program.keeps[keep].ragged else np.ones(count)
                kept = np.asarray(trace.of(keep), np.float64)[:, : block.size]
                total += np.tensordot(kept, weights[first:][: block.size] / weights.sum(), (1, 0))
        share_means()
        return self._shared

    def _launch(self) -> Iterator[tuple[Rows, int]]:
        steps, references = self._program.steps, self._job.references
        self.share()
        for block in self._blocks:
            examples, own = block.examples, block.examples[: block.size]
            outputs = []
            if references is not None:
                trace, scores = self._unedited(references[examples], REFERENCE)
                outputs = [trace.output]
                yield Rows(own, np.full(block.size, REFERENCE), scores), 0
            baseline, scores = self._unedited(examples, outputs=outputs)
            yield Rows(own, np.full(block.size, UNEDITED), scores), steps
            known = {examples.tobytes(): baseline}
            if references is not None:
                known[references[examples].tobytes()] = trace
            self._traces = {}
            for conditions, start in block.chunks(self._plan):
                # The next chunk often wants this one's donors too.
                earlier, self._traces = self._traces | known, {}
                _, scores = self._edited(examples, conditions, earlier, outputs)
                used = conditions != UNEDITED
                yield Rows(examples[used], conditions[used], scores), steps - start

    def _edited(
        self,
        examples: Indices,
        conditions: Indices,
        earlier: dict[bytes, Trace],
        outputs: list[PyTree],
    ) -> tuple[Trace, Scores]:
        """Runs a chunk, after the runs that it reads."""
        sources = []
        for usage in self._plan.usages:
            if ((unders := usage.unders(conditions)) != UNEDITED).any():
                sources.append(self._edited(examples, unders, earlier, outputs)[0])
                continue
            donors = usage.donors(conditions, examples)
            if (key := donors.tobytes()) not in self._traces:
                self._traces[key] = earlier.get(key) or self._unedited(donors)[0]
            sources.append(self._traces[key])
        used = conditions[conditions != UNEDITED]
        span = self._plan.starts[used].min(), self._plan.stops[used].max()
        return self._call(span, examples, conditions, earlier[examples.tobytes()], sources, outputs)

    def _unedited(
        self, examples: Indices, role: int = UNEDITED, outputs: list[PyTree] | None = None
    ) -> tuple[Trace, Scores]:
        blank = self._blank
        if outputs is None:
            outputs = [] if self._job.references is None else [blank.output]
        span, conditions = (0, self._program.steps), np.full(len(examples), role)
        return self._call(span, examples, conditions, blank, [blank] * len(self._runs), outputs)

    def _call(
        self,
        span: tuple[int, int],
        examples: Indices,
        conditions: Indices,
        baseline: Trace,
        sources: list[Trace],
        outputs: list[PyTree],
    ) -> tuple[Trace, Scores]:
        program = self._program
        lanes = program.place(lanes_of(self._job, examples, conditions), BY_LANE)
        banks: list[Any] = [
            trace.of(program.kept_for(number)) if run in ("donor", "edited") else None
            for number, (run, trace) in enumerate(zip(self._runs, sources, strict=True))
        ]
        limits = np.array(span, np.int32)
        return run_chunk(program, self._shared, limits, lanes, baseline, banks, outputs)


def lanes_of(job: Job, examples: Indices, conditions: Indices) -> Lane:
    """Returns the lanes that run these examples under these conditions."""
    settings = [usage.settings(conditions, examples) for usage in job.plan.usages]
    recorded = job.examples.positions.recorded if job.examples.positions else []
    selections = [selection.indices[examples] for selection in recorded]
    return Lane(job.examples.take(examples), examples, settings, selections, conditions)


def shared_of(job: Job) -> Shared:
    """Puts the weights on the devices, with any means, for a run of another kind."""
    if any(slot.run == "mean" for slot in job.program.slots):
        plain = dataclasses.replace(job.program, metrics=None)
        return Runner(dataclasses.replace(job, program=plain, lanes=None)).share()
    return job.program.place(job.shared, WHOLE)


def one_behind(launched: Iterable[Item]) -> Iterator[Item]:
    """Fetches each result only after the next has been launched, to keep the devices busy."""
    waiting = []
    for item in launched:
        waiting.append(item)
        if len(waiting) > 1:
            yield jax.device_get(waiting.pop(0))
    yield from jax.device_get(waiting)
