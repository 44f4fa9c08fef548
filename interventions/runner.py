"""Feeds the program block after block, keeping each block's baseline on the devices."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Int, PyTree

from interventions.chunk import run_chunk
from interventions.devices import lanes_per_device, size_in_bytes
from interventions.examples import Examples
from interventions.layout import Layout
from interventions.plan import UNEDITED, Plan
from interventions.program import (
    BY_LANE,
    BY_STEP_AND_LANE,
    WHOLE,
    Lane,
    Program,
    Scores,
    Shared,
    Trace,
)
from interventions.schedule import Block, blocks
from interventions.sites import Model


class Rows(NamedTuple):
    """Scores for some lanes, the rows that they belong to, and the steps that they took."""

    examples: Int[np.ndarray, "row"]
    conditions: Int[np.ndarray, "row"]
    scores: Scores
    work: int


class Runner:
    """Runs a plan. Making one only traces; nothing compiles or runs before `run`."""

    def __init__(
        self,
        program: Program,
        plan: Plan,
        model: Model,
        examples: Examples,
        layout: Layout,
        *,
        seed: int,
        lanes: int | None,
    ) -> None:
        self._program, self._plan, self._examples = program, plan, examples
        self._sources = [slot.source for slot in program.slots]
        self._no_donors: list[Any] = [None] * len(program.slots)
        leaves = [usage.shared for usage in plan.usages]
        self._shared = Shared(model, np.uint32(seed), leaves, self._no_donors)
        devices = list(program.mesh.devices.flat)
        one_each = self._lanes(np.zeros(len(devices), int), np.full(len(devices), UNEDITED))
        self._trace_shapes, self.score_shapes = run_chunk.eval_shape(
            program, self._shared, np.int32(0), one_each, None, self._no_donors
        )
        if lanes is None:
            # Alive at once: a blank trace, the baseline's, two chunks' and the donors'.
            traces = (4 + sum(map(bool, self._sources))) * size_in_bytes(self._trace_shapes)
            lanes = lanes_per_device(
                devices,
                widest=max(map(size_in_bytes, layout.activations.values())),
                per_lane=(traces + size_in_bytes(one_each)) // len(devices),
                shared=size_in_bytes(self._shared),
            )
        self.lanes = lanes * len(devices)
        self._blocks = blocks(examples.count, self.lanes, plan, program.steps)
        self.work = sum(block.cost(plan, program.steps) for block in self._blocks)

    def run(self) -> Iterator[Rows]:
        """Yields each block's baseline, then its conditions, one chunk behind the devices."""
        waiting = []
        for rows in self._launch():
            waiting.append(rows)
            if len(waiting) > 1:
                yield jax.device_get(waiting.pop(0))
        yield from jax.device_get(waiting)

    def _launch(self) -> Iterator[Rows]:
        steps = self._program.steps
        self._prepare()
        for block in self._blocks:
            examples = block.examples
            baseline, scores = self._unedited(examples)
            yield Rows(examples[: block.size], np.full(block.size, UNEDITED), scores, steps)
            traces = {examples.tobytes(): baseline}
            for conditions, start in block.chunks(self._plan):
                wanted = [usage.donors(conditions, examples) for usage in self._plan.usages]
                # Keep the baseline and this chunk's donors; the next chunk often wants them too.
                distinct = {donors.tobytes(): donors for donors in (examples, *wanted)}
                traces = {k: traces.get(k) or self._unedited(v)[0] for k, v in distinct.items()}
                banks = self._banks([traces[donors.tobytes()] for donors in wanted])
                lanes = self._lanes(examples, conditions)
                _, scores = self._call(start, lanes, baseline, banks)
                used = conditions != UNEDITED
                yield Rows(examples[used], conditions[used], scores, steps - start)

    def _prepare(self) -> None:
        """Puts the weights on the devices, and finds the means that edits need."""
        self._blank = self._place(
            jax.tree.map(
                lambda x: np.zeros((len(x), self.lanes, *x.shape[2:]), x.dtype), self._trace_shapes
            ),
            BY_STEP_AND_LANE,
        )
        totals = {
            number: np.zeros(self._kept(self._blank, number).shape)[:, 0]
            for number, source in enumerate(self._sources)
            if source and source.run == "mean"
        }

        def share_means() -> None:
            means = {n: (t / self._examples.count).astype(np.float32) for n, t in totals.items()}
            listed = [means.get(number) for number in range(len(self._sources))]
            self._shared = self._place(self._shared._replace(means=listed), WHOLE)

        share_means()
        if totals:
            for first in range(0, self._examples.count, self.lanes):
                block = Block(first, min(self.lanes, self._examples.count - first), self.lanes)
                trace, _ = self._unedited(block.examples)
                for number, total in totals.items():
                    kept = np.asarray(self._kept(trace, number))[:, : block.size]
                    total += kept.sum(axis=1, dtype=np.float64)
            share_means()

    def _unedited(self, examples: Int[np.ndarray, "lane"]) -> tuple[Trace, Scores]:
        lanes = self._lanes(examples, np.full(self.lanes, UNEDITED))
        return self._call(0, lanes, self._blank, self._banks([self._blank] * len(self._sources)))

    def _call(
        self, start: int, lanes: Lane, baseline: Trace, banks: list[Any]
    ) -> tuple[Trace, Scores]:
        lanes = self._place(lanes, BY_LANE)
        return run_chunk(self._program, self._shared, np.int32(start), lanes, baseline, banks)

    def _lanes(
        self, examples: Int[np.ndarray, "lane"], conditions: Int[np.ndarray, "lane"]
    ) -> Lane:
        settings = [usage.settings(conditions) for usage in self._plan.usages]
        return Lane(self._examples.take(examples), examples, conditions == UNEDITED, settings)

    def _banks(self, traces: list[Trace]) -> list[Any]:
        """Returns, for each slot that reads a donor, what it needs of that donor's trace."""
        return [
            self._kept(trace, number) if source and source.run == "donor" else None
            for number, (source, trace) in enumerate(zip(self._sources, traces, strict=True))
        ]

    def _kept(self, trace: Trace, slot: int) -> jax.Array:
        source: Any = self._sources[slot]
        return trace.of(self._program.keeps.index(source.keep))

    def _place(self, tree: PyTree, spec: jax.P) -> PyTree:
        return jax.device_put(tree, NamedSharding(self._program.mesh, spec))
