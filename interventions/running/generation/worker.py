"""Runs generation: deals examples and conditions out to lanes, and each lane's samples to turns."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

from interventions.devices import hosts
from interventions.devices.sizing import size_in_bytes
from interventions.language.records import Labelled, Recording
from interventions.planning.job import Job
from interventions.rounding import ceil_div, round_up
from interventions.running.generation.kernel import (
    Prefill,
    PutTokens,
    Request,
    Written,
    decode,
    prefill,
    replay,
)
from interventions.running.limits import recalled_in_a_step
from interventions.running.program import BY_LANE, UNEDITED, Lane, Rows, Scores, Shared
from interventions.running.rows.worker import lanes_of, shared_of

Indices = Int[np.ndarray, "lane"]
Tokens = Int[np.ndarray, "lane sample written"]
DRAW = "draw"
_ROUND_PROMPTS_TO = 8


class Writing(NamedTuple):
    """How to continue each row.

    Attributes:
        most: The most tokens to write.
        samples: The draws for each row.
        choose: As in `Request`, and so is `stops`.
        cut: Given the examples and their tokens, sets those after a text's end to -1. It is for
            ends that only the host can see, such as a phrase.
    """

    most: int
    samples: int
    choose: Any
    stops: Bool[np.ndarray, "token"]
    put_tokens: PutTokens
    cut: Callable[[Indices, Tokens], Tokens]


class _Chunk(NamedTuple):
    """What the devices return for some rows: the tokens of each turn, and the records."""

    examples: Indices
    conditions: Indices
    turns: list[Written]
    records: dict[str, Array]


class Generator:
    """A worker that writes continuations. A record whose first axis is DRAW is taken of each."""

    def __init__(self, job: Job, writing: Writing) -> None:
        self._job, self._writing = job, writing
        every = np.arange(len(job.grid.conditions))
        has_terms = np.zeros(len(every), bool)
        for slot_plan in job.plan.slot_plans:
            has_terms |= slot_plan.on(every)
        # A condition with no edits takes the baseline's texts.
        self._conditions, self._unedited = np.r_[UNEDITED, every[has_terms]], every[~has_terms]
        self.work = job.examples.count * len(self._conditions)

        self._by_draw = tuple(filter(_is_by_draw, job.program.recordings))
        self._once = tuple(r for r in job.program.recordings if not _is_by_draw(r))
        blank: Any = np.zeros((job.copies, writing.samples, writing.most), np.float32)
        records = self._record_shapes()
        self.score_shapes = _scores(Written(blank.astype(np.int32), blank), records)

        activations = job.built
        read = sum(activations[slot.site] for slot in job.program.slots if slot.run)
        per_step = 3 * size_in_bytes(recalled_in_a_step(job)) + 4 * read
        self._block, held = job.device_budget.sequences(
            per_sequence=job.program.steps * per_step
            + sum(activations.values())
            + 2 * size_in_bytes(records) // (job.copies * writing.samples)
        )
        self._turn = ceil_div(writing.samples, ceil_div(writing.samples, held))
        needed = 1 << (ceil_div(self.work, job.copies) - 1).bit_length()
        suits = 1 << ((held // self._turn).bit_length() - 1)
        lanes = job.device_budget.halved(job.lanes) if job.lanes else min(suits, needed)
        self.sizes = (lanes, self._turn, self._block)

    def launch(self, todo: Bool[np.ndarray, "example column"]) -> Iterator[tuple[Any, int]]:
        job, lanes = self._job, self.sizes[0] * self._job.copies
        shared = shared_of(job)
        for first in range(0, self.work, lanes):
            rows, used = np.arange(first, first + lanes), min(lanes, self.work - first)
            examples, index = np.divmod(rows.clip(max=self.work - 1), len(self._conditions))
            columns = self._conditions[index]
            copied = todo[examples[index == 0][:, None], self._unedited]
            if not (todo[examples, columns].any() or copied.any()):
                yield None, used
                continue
            conditions = np.where(columns == UNEDITED, job.plan.baseline, columns)
            turns, records = self._write(shared, examples, conditions, rows < self.work)
            yield _Chunk(examples[:used], columns[:used], turns, records), used

    def rows(self, outputs: _Chunk) -> Iterator[Rows]:
        examples, conditions, turns, records = outputs
        scores = _scores(self._joined(turns), records)
        yield Rows(examples, conditions, scores)
        baselines = np.flatnonzero(conditions == UNEDITED)
        for condition in self._unedited:
            copied = jax.tree.map(lambda x: x[baselines], scores)
            yield Rows(examples[baselines], np.full(len(baselines), condition), copied)

    def _write(
        self, shared: Shared, examples: Indices, conditions: Indices, used: Bool[np.ndarray, "lane"]
    ) -> tuple[list[Written], dict[str, Array]]:
        """Runs one chunk of lanes. Returns each turn's tokens, and the records."""
        program, writing = self._job.program, self._writing
        lanes = self._lanes(examples, conditions)
        sources = self._sources(shared, examples, conditions, {})
        prompts = self._prefill(shared, lanes, sources)._replace(kept={})
        fixed = program, writing.put_tokens, writing.most, self._block, shared
        turns = [
            decode(
                *fixed,
                Request(writing.choose, writing.stops, samples),
                lanes,
                prompts,
                program.place(used, BY_LANE),
            )
            for samples in np.arange(round_up(writing.samples, self._turn)).reshape(-1, self._turn)
        ]

        def record(recordings: tuple[Recording, ...], tokens: Tokens) -> dict[str, Array]:
            placed = program.place(tokens, BY_LANE)
            return replay(program, writing.put_tokens, recordings, shared, lanes, sources, placed)

        records: dict[str, Array] = {}
        if self._once:
            nothing = np.full((len(examples), 1, writing.most), -1, np.int32)
            records |= {name: x[:, 0] for name, x in record(self._once, nothing).items()}
        if self._by_draw:
            tokens = np.asarray(self._joined(hosts.fetch(turns)).tokens)
            records |= record(self._by_draw, writing.cut(examples, tokens))
        return turns, records

    def _sources(
        self, shared: Shared, examples: Indices, conditions: Indices, known: dict[bytes, Prefill]
    ) -> list[Array | None]:
        """Returns, for each slot, what the run that it reads keeps of its prompt.

        `known` has the runs that were made already, since several slots often read the same.
        """
        slot_plans, sources = self._job.plan.slot_plans, list[Array | None]()
        for number, slot_plan in enumerate(slot_plans):
            if slot_plan.slot.run not in ("donor", "edited"):
                sources.append(None)
                continue
            donors, unders = slot_plan.donors(conditions, examples), slot_plan.unders(conditions)
            if (key := np.stack([donors, unders]).tobytes()) not in known:
                theirs: list[Array | None] = [None] * len(slot_plans)
                if (unders != UNEDITED).any():
                    theirs = self._sources(shared, donors, unders, known)
                known[key] = self._prefill(shared, self._lanes(donors, unders), theirs)
                known[key] = known[key]._replace(cache={})
            sources.append(known[key].kept[number])
        return sources

    def _prefill(self, shared: Shared, lanes: Lane, sources: list[Array | None]) -> Prefill:
        positions: Any = self._job.examples.positions
        size = min(round_up(int(positions.lengths.max()), _ROUND_PROMPTS_TO), positions.size)
        return prefill(self._job.program, size, shared, lanes, sources)

    def _lanes(self, examples: Indices, conditions: Indices) -> Lane:
        return self._job.program.place(lanes_of(self._job, examples, conditions), BY_LANE)

    def _joined(self, turns: list[Written]) -> Written:
        return jax.tree.map(lambda *x: np.concatenate(x, 1)[:, : self._writing.samples], *turns)

    def _record_shapes(self) -> dict[str, jax.ShapeDtypeStruct]:
        """Returns the shape of each record, for one lane of each copy of the weights."""
        job, writing, zeros = self._job, self._writing, np.zeros(self._job.copies, int)
        if not (recordings := job.program.recordings):
            return {}
        # Edits change no shapes, and their means and sources do not exist yet.
        unedited = dataclasses.replace(job.program, slots=())
        lanes = lanes_of(job, zeros, zeros + UNEDITED)._replace(slot_inputs=())
        tokens = np.zeros((job.copies, writing.samples, writing.most), np.int32)
        given: Any = job.shared._replace(leaves=(), means=()), lanes, [], tokens
        shapes = replay.eval_shape(unedited, writing.put_tokens, recordings, *given)
        for recording in self._once:
            x = shapes[recording.name]
            shapes[recording.name] = jax.ShapeDtypeStruct((len(x), *x.shape[2:]), x.dtype)
        return shapes


def _is_by_draw(recording: Recording) -> bool:
    return DRAW in dict(recording.coords)


def _scores(written: Written, records: dict[str, Any]) -> Scores:
    metrics = {name: Labelled(x, (DRAW, "token")) for name, x in written._asdict().items()}
    return Scores(metrics, records, ~np.isnan(written.log_probs).any((1, 2)))
