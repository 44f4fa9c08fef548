"""Gives each device a pack at a time, and reads the rows' scores out of it."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool

from interventions.devices.sizing import size_in_bytes
from interventions.planning.costs import memory_beside
from interventions.planning.job import Job
from interventions.rounding import ceil_div
from interventions.running.packs.kernel import (
    SCORED_AT_ONCE,
    Geometry,
    Reading,
    read_pack,
    run_pack,
)
from interventions.running.packs.packing import Batch, Packer
from interventions.running.program import BY_LANE, UNEDITED, Rows, Scores
from interventions.running.rows.worker import described, lanes_of, shared_of
from interventions.store.identity import descends_from_built_in, is_built_in
from interventions.tap import CannotRecallError, Tap, Window

# Each tile gathers the keys of a whole sequence, so tiles grow with the sequences.
_TILES_IN_A_SEQUENCE = 16
_ROW_BYTES, _OUTPUT_BYTES = 64 << 20, 128 << 20
# A reading holds each row's unedited run and its reference too, so a few more rows repay those.
_FEWEST_READ, _ENOUGH_READ = 4, 8


def can_pack(job: Job) -> bool:
    """Says whether each edit acts on single tokens within one step, and only metrics are wanted."""
    program = job.program
    if not (program.positions and program.slots) or program.recordings:
        return False
    sites = [job.layout.sites[slot.site] for slot in program.slots]
    return (
        not (program.by_step or program.halt)
        and all(
            len(s.loops) == 1 and s.axes[0] == "position" and "key" not in s.axes for s in sites
        )
        and all(slot.run in (None, "donor", "mean") for slot in program.slots)
        and all(b.reads_its_own_step for terms in job.plan.terms for b in terms)
        and _works_on_windows(job)
    )


def _works_on_windows(job: Job) -> bool:
    """Says whether a causal model can run some of its positions apart from the others."""
    model = job.shared.model
    if descends_from_built_in(model):
        # Changed code inherits the methods that a pack calls, but not the promise that they make.
        return is_built_in(model)

    def step(model: Any, example: Any) -> Any:
        window = Window(jnp.arange(job.program.positions or 1), lambda name, x: x)
        tap = Tap(at={job.layout.step_axis: jnp.int32(0)}, window=window)
        return model.step(model.init(example), example, jnp.int32(0), tap)

    try:
        jax.eval_shape(step, model, job.examples.take(0))
    except CannotRecallError:
        return False
    return True


class PackedRunner:
    """A worker for a job that `can_pack`."""

    def __init__(self, job: Job) -> None:
        model: Any = job.shared.model
        self._job, self._geometry = job, _geometry(job)
        self._packer = Packer(job, self._geometry)
        self._parts = self._packer.parts()
        self.sizes = (self._geometry.lanes, self._geometry.chunks)
        self.work = sum(map(self._packer.cost, self._parts))

        examples = job.examples.take(np.zeros(job.copies, int))
        scored = np.asarray(model.scored(examples))
        fitting = job.device_budget.halved(_OUTPUT_BYTES) // size_in_bytes(job.output())
        fewest = _ENOUGH_READ if job.program.condense else min(fitting, _ENOUGH_READ)
        self._batch = max(
            job.device_budget.halved(SCORED_AT_ONCE) // scored.shape[1], fewest, _FEWEST_READ
        )
        others = [scored[:, 0]] * (1 + (job.references is not None))
        carry = jax.eval_shape(lambda model, x: jax.vmap(model.init)(x), model, examples)
        carry = jax.tree.map(lambda x: x.update(shape=(len(x), *x.shape[2:])), carry)
        reading = Reading(examples, scored, others)
        self.score_shapes = read_pack.eval_shape(job.program, model, carry, reading)

    @property
    def steps_computed(self) -> float:
        """The steps of all tokens, counted in whole rows."""
        unedited = sum(map(self._packer.unedited_tokens, self._parts)) * self._job.program.steps
        return (self.work + unedited) / (self._job.program.positions or 1)

    def launch(self, todo: Bool[np.ndarray, "example column"]) -> Iterator[tuple[Any, int]]:
        program, copies, shared = self._job.program, self._job.copies, shared_of(self._job)
        # Any part that holds an example scores it unedited too. These need nothing more.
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
            laid = [self._packer.lay_out(part, self._batch) for part in parts]
            packs = [pack for pack, _ in laid]
            idle = packs[0]._replace(active=0 * packs[0].active)
            carry = run_pack(
                program, self._geometry, shared, self._spread(dict(enumerate(packs)), idle)
            )
            readings = []
            for turn in range(max(len(batches) for _, batches in laid)):
                due: dict[int, Batch] = {
                    d: b[turn] for d, (_, b) in enumerate(laid) if turn < len(b)
                }
                spare = next(iter(due.values())).reading
                reading = self._spread({d: batch.reading for d, batch in due.items()}, spare)
                scores = read_pack(program, shared.model, carry, reading)
                readings.append(({d: batch[1:] for d, batch in due.items()}, scores))
            yield readings, cost

    def rows(self, outputs: list[tuple[dict[int, Any], Scores]]) -> Iterator[Rows]:
        copies = self._job.copies
        for batches, scores in outputs:
            by_copy = jax.tree.map(lambda x: x.reshape(copies, -1, *x.shape[1:]), scores)
            for copy, (examples, conditions, places) in batches.items():
                picked = jax.tree.map(lambda x, at=(copy, places): x[at], by_copy)
                yield Rows(examples, conditions, picked)

    def device_memory(self) -> int:
        """Compiles its programs, and returns what a device needs. Weights may be mere outlines."""
        job, (pack, batches) = self._job, self._packer.lay_out(self._parts[0], self._batch)
        program, shared = job.program, described(job)
        running = run_pack.lower(program, self._geometry, shared, self._spread({}, pack))
        carry = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), running.out_info)
        carry = program.place(carry, BY_LANE)
        reading = read_pack.lower(
            program, shared.model, carry, self._spread({}, batches[0].reading)
        )
        # A program is not given the weights that it leaves unread, but the device holds them.
        return job.device_budget.shared + max(
            memory_beside(running, given=size_in_bytes(pack)),
            memory_beside(reading, given=size_in_bytes(carry) // job.copies),
        )

    def _spread(self, by_device: dict[int, Any], spare: Any) -> Any:
        trees: Sequence[Any] = [by_device.get(d, spare) for d in range(self._job.copies)]
        joined = jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
        return self._job.program.place(joined, BY_LANE)


def _geometry(job: Job) -> Geometry:
    """Sizes a pack by the model, the length of sequences and the device, never by their number."""
    size, slots = job.program.positions or 1, len(job.program.slots)
    tile = 1 << (max(size // _TILES_IN_A_SEQUENCE, 1).bit_length() - 1)
    by_site = {site: size_in_bytes(x) // size for site, x in job.layout.activations.items()}
    per_token = sum(by_site[name] for name, site in job.layout.sites.items() if site.loops)
    # One edited row must fit, with its example, its reference and its donors.
    fewest = slots + 3
    chunk, tokens = job.device_budget.tokens(length=size + tile, fewest=fewest, per_token=per_token)
    lanes = job.device_budget.halved(job.lanes or chunk // tile)
    chunks = ceil_div(tokens, lanes * tile)
    row = size_in_bytes(lanes_of(job, np.zeros(1, int), np.full(1, UNEDITED)))
    return Geometry(tile, lanes, chunks, min(max(_ROW_BYTES // row, fewest), chunks * lanes))
