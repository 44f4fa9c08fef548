"""Gives each device a pack at a time, and reads the rows' scores out of it."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from interventions.devices.roofline import Call
from interventions.devices.sizing import size_in_bytes
from interventions.planning.costs import memory_beside
from interventions.planning.job import Job
from interventions.rounding import ceil_div
from interventions.running.limits import obstacle
from interventions.running.packs.changes import Changes
from interventions.running.packs.kernel import run_pack
from interventions.running.packs.pack import Finished, Geometry, steps_kept
from interventions.running.packs.packing import Destinations, Packer
from interventions.running.packs.reading import Batch, read_pack, scored_at_once
from interventions.running.program import BY_LANE, UNEDITED, Rows, Scores
from interventions.running.rows.worker import calls_for_means, described, lanes_of, shared_of

# Each tile gathers the keys of a whole sequence, so tiles grow with the sequences.
_TILES_IN_A_SEQUENCE = 16
_ROW_BYTES, _OUTPUT_BYTES = 64 << 20, 128 << 20
# What a pack may keep for records and `by_step`, for each token that it holds.
_KEPT_BYTES_PER_TOKEN = 32 << 10
# A batch holds each row's baseline and its reference too, so a few more rows repay those.
_FEWEST_READ, _ENOUGH_READ = 4, 8


def can_pack(job: Job) -> bool:
    """Says whether a job edits sequences, and needs nothing that packs cannot do."""
    return bool(job.program.positions and job.program.slots) and not obstacle("packs", job)


class PackedRunner:
    """A worker for a job that `can_pack`."""

    def __init__(self, job: Job) -> None:
        model: Any = job.shared.model
        one_row = _finished_row(job)
        self._job, self._geometry = job, _geometry(job, size_in_bytes(one_row[1:]))
        self._packer = Packer(job, self._geometry)
        self._parts = self._packer.parts()
        self.sizes = (self._geometry.lanes, self._geometry.chunks, self._geometry.rows)
        self.work = sum(map(self._packer.cost, self._parts))

        zeros, budget = np.zeros(job.copies, int), job.device_budget
        lanes = lanes_of(job, zeros, zeros + UNEDITED)
        scored = np.asarray(model.scored(lanes.example))
        fitting = budget.halved(_OUTPUT_BYTES) // size_in_bytes(job.output())
        fewest = _ENOUGH_READ if job.program.condense else min(fitting, _ENOUGH_READ)
        rows = max(budget.halved(scored_at_once(job.program)) // scored.shape[1], fewest)
        self._batch = max(min(rows, self._geometry.rows), _FEWEST_READ)
        compared = [zeros] * (1 + (job.references is not None))
        batch = Batch(zeros, lanes.example, lanes.selections, scored, compared)
        finished = jax.tree.map(lambda x: x.update(shape=(job.copies, *x.shape)), one_row)
        self.score_shapes = read_pack.eval_shape(job.program, model, finished, batch)

    @property
    def steps_computed(self) -> float:
        """The steps of all tokens, counted in whole rows."""
        needs = sum(map(self._packer.cost_of_needs, self._parts))
        return (self.work + needs) / (self._job.program.positions or 1)

    def launch(self, todo: Bool[np.ndarray, "example column"]) -> Iterator[tuple[Any, int]]:
        program, copies, shared = self._job.program, self._job.copies, shared_of(self._job)
        # Any part that holds an example scores its baseline too. These need nothing more.
        edited, unedited = np.split(todo, [len(self._job.grid.conditions)], 1)
        unscored = np.asarray(unedited.any(1) & ~edited.any(1))
        for first in range(0, len(self._parts), copies):
            parts = self._parts[first : first + copies]
            cost = sum(map(self._packer.cost, parts))
            if not any(
                (todo[p.examples, p.conditions] | unscored[p.examples]).any() for p in parts
            ):
                yield None, cost
                continue
            unscored[np.concatenate([part.examples for part in parts])] = False
            packs, batches = zip(
                *(self._packer.lay_out(p, self._batch) for p in parts), strict=True
            )
            never = packs[0].running._replace(length=0 * packs[0].running.length)
            idle = packs[0]._replace(used=np.array([0]), running=never)
            finished = run_pack(
                program, self._geometry, shared, self._spread(dict(enumerate(packs)), idle)
            )
            readings = []
            for turn in range(max(map(len, batches))):
                due = {copy: own[turn] for copy, own in enumerate(batches) if turn < len(own)}
                spare, _ = next(iter(due.values()))
                batch = self._spread({copy: batch for copy, (batch, _) in due.items()}, spare)
                scores = read_pack(program, shared.model, finished, batch)
                readings.append(({copy: where for copy, (_, where) in due.items()}, scores))
            yield readings, cost

    def rows(self, outputs: list[tuple[dict[int, Destinations], Scores]]) -> Iterator[Rows]:
        copies = self._job.copies
        # Any number of rows that change nothing share one place, and each gets a copy of it.
        size = max(_ROW_BYTES * copies // size_in_bytes(self.score_shapes), 1)
        for destinations, scores in outputs:
            by_copy = jax.tree.map(lambda x: x.reshape(copies, -1, *x.shape[1:]), scores)
            for copy, where in destinations.items():
                for first in range(0, len(where.places), size):
                    examples, conditions, places = (x[first : first + size] for x in where)
                    picked = jax.tree.map(lambda x, at=(copy, places): x[at], by_copy)
                    yield Rows(examples, conditions, picked)

    def device_memory(self) -> int:
        """Compiles its programs, and returns what a device needs. Weights may be mere outlines."""
        job, (running, reading) = self._job, self._lowered
        pack, _ = self._packer.lay_out(self._parts[0], self._batch)
        # A program is not given the weights that it leaves unread, but the device holds them.
        return job.device_budget.shared + max(
            memory_beside(running, given=size_in_bytes(pack)),
            memory_beside(reading, given=size_in_bytes(running.out_info) // job.copies),
        )

    def calls(self) -> list[Call]:
        """Returns its programs, and how much of each the busiest copy of the weights runs."""
        copies, (running, reading) = self._job.copies, self._lowered
        turns, readings = np.zeros(copies, int), np.zeros(ceil_div(len(self._parts), copies), int)
        for number, part in enumerate(self._parts):
            pack, batches = self._packer.lay_out(part, self._batch)
            turns[number % copies] += np.sum(pack.running.length)
            readings[number // copies] = max(readings[number // copies], len(batches))
        return [
            Call(running, len(readings), {"running": int(turns.max())}),
            Call(reading, int(readings.sum())),
            *calls_for_means(self._job),
        ]

    @functools.cached_property
    def _lowered(self) -> tuple[jax.stages.Lowered, jax.stages.Lowered]:
        """The program that runs a pack, and the one that reads it."""
        job, (pack, batches) = self._job, self._packer.lay_out(self._parts[0], self._batch)
        program, shared = job.program, described(job)
        running = run_pack.lower(program, self._geometry, shared, self._spread({}, pack))
        finished = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), running.out_info)
        finished = program.place(finished, BY_LANE)
        batch = self._spread({}, batches[0][0])
        return running, read_pack.lower(program, shared.model, finished, batch)

    def _spread(self, by_copy: dict[int, Any], spare: Any) -> Any:
        """Gives each copy of the weights its own arrays, or the spare ones if it has none."""
        trees: Sequence[Any] = [by_copy.get(copy, spare) for copy in range(self._job.copies)]
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
        return self._job.program.place(joined, BY_LANE)


def _finished_row(job: Job) -> Finished:
    """Returns the shapes that a finished pack has for one address, and for one row."""
    program, layout, example = job.program, job.layout, job.examples.take(0)
    model: Any = job.shared.model

    def shaped(tree: Any, *leading: int, skip: int = 0) -> Any:
        return jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((*leading, *x.shape[skip:]), x.dtype), tree
        )

    selections, captured = [selection.indices[0] for selection in layout.recorded], {}
    for recording in filter(lambda recording: recording.loops, program.recordings):
        site = recording.capture.site
        inner = [layout.sizes[site][loop] for loop in layout.sites[site].loops[1:]]
        one = jax.eval_shape(recording.capture, layout.activations[site], selections, model)
        captured[recording.name] = shaped(one, len(steps_kept(recording, program.steps)), *inner)
    carry = jax.eval_shape(lambda model, example: model.init(example), model, example)
    by_step = shaped(carry, program.steps, len(model.scored(example)), skip=1)
    return Finished(shaped(carry, skip=1), by_step if program.by_step else None, captured)


def _geometry(job: Job, kept_per_row: int) -> Geometry:
    """Sizes a pack by the model, the edits, the sequences' length and the device.

    The number of sequences has no say, since another size would round differently.
    """
    size, layout, budget = job.program.positions or 1, job.layout, job.device_budget
    tile = 1 << (max(size // _TILES_IN_A_SEQUENCE, 1).bit_length() - 1)
    per_token = sum(
        whole // size * math.prod(layout.sizes[name][loop] for loop in loops[1:])
        for name, whole in job.built.items()
        if (loops := layout.sites[name].loops)
    )
    # One row must fit with its reference, its baseline, its example, the runs that it reads
    # `under=`, and the donors of all those.
    changes, order = Changes(job), job.plan.order
    edited_runs = int(changes.counts(order).max())
    fewest = edited_runs * (len(job.program.slots) + 1) + 2 + (job.plan.baseline != UNEDITED)
    chunk, tokens = budget.tokens(
        length=size + tile,
        fewest=fewest,
        per_token=per_token + kept_per_row // size,
        sparsity=getattr(job.shared.model, "sparsity", 1),
    )
    lanes = budget.halved(job.lanes or chunk // tile)
    chunks = ceil_div(tokens, lanes * tile) + int(changes.depths(order).max())
    row = size_in_bytes(lanes_of(job, np.zeros(1, int), np.full(1, UNEDITED)))
    rows = min(_ROW_BYTES // row, _KEPT_BYTES_PER_TOKEN * tokens // max(kept_per_row, 1))
    return Geometry(tile, lanes, chunks, min(max(rows, fewest), chunks * lanes))
