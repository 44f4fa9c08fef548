"""Runs generation: deals examples and conditions out to lanes, and each lane's samples to turns."""

import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool

from interventions.devices.sizing import size_in_bytes
from interventions.language.records import Labelled
from interventions.planning.job import Job
from interventions.rounding import ceil_div, round_up
from interventions.running.generation.kernel import Request, Written, decode, prefill
from interventions.running.program import BY_LANE, UNEDITED, Rows, Scores
from interventions.running.rows.worker import lanes_of, shared_of


class Generator:
    """A worker that writes `samples` continuations of up to `most` tokens for each row."""

    def __init__(
        self, job: Job, most: int, samples: int, sampler: Any, stops: Bool[np.ndarray, "token"]
    ) -> None:
        self._job, self._most, self._samples = job, most, samples
        self._request = functools.partial(Request, sampler, stops)
        edited = [number for number, terms in enumerate(job.plan.terms) if terms]
        # A condition with no edits takes the baseline's texts.
        self._conditions = np.array([UNEDITED, *edited])
        self._unedited = np.setdiff1d(np.arange(len(job.plan.terms)), edited)
        self.work = job.examples.count * len(self._conditions)
        activations = {name: size_in_bytes(x) for name, x in job.layout.activations.items()}
        stacked = 3 * activations["k"] + sum(
            2 * activations[s.site] for s in job.program.slots if s.run
        )
        self._block, held = job.device_budget.sequences(
            per_sequence=2 * job.program.steps * stacked + sum(activations.values())
        )
        self._turn = ceil_div(samples, ceil_div(samples, held))
        needed = ceil_div(self.work, job.copies)
        suits = 1 << ((held // self._turn).bit_length() - 1)
        lanes = (
            job.device_budget.halved(job.lanes)
            if job.lanes
            else min(suits, 1 << (needed - 1).bit_length())
        )
        self.sizes = (lanes, self._turn, self._block)
        blank: Any = np.zeros((1, samples, most), np.float32)
        self.score_shapes = _scores(Written(blank.astype(np.int32), blank))

    def launch(self, todo: Bool[np.ndarray, "example column"]) -> Iterator[tuple[Any, int]]:
        job, program, shared = self._job, self._job.program, shared_of(self._job)
        positions: Any = job.examples.positions
        size = min(round_up(int(positions.lengths.max()), 8), positions.size)
        lanes = self.sizes[0] * job.copies
        read = functools.partial(prefill, program, size, shared)

        def placed(examples: np.ndarray, conditions: np.ndarray) -> Any:
            return program.place(lanes_of(job, examples, conditions), BY_LANE)

        nothing, unedited = [None] * len(program.slots), np.full(lanes, UNEDITED)
        for first in range(0, self.work, lanes):
            rows, used = np.arange(first, first + lanes), min(lanes, self.work - first)
            examples, index = np.divmod(rows.clip(max=self.work - 1), len(self._conditions))
            conditions = self._conditions[index]
            copied = todo[examples[index == 0][:, None], self._unedited]
            if not (todo[examples, conditions].any() or copied.any()):
                yield None, used
                continue
            donors = [
                read(placed(slot_plan.donors(conditions, examples), unedited), nothing).kept[number]
                if slot_plan.slot.run == "donor"
                else None
                for number, slot_plan in enumerate(job.plan.slot_plans)
            ]
            own = placed(examples, conditions)
            prefilled = read(own, donors)._replace(kept={})
            turns = np.arange(round_up(self._samples, self._turn)).reshape(-1, self._turn)
            sizes, live = (self._most, self._block), program.place(rows < self.work, BY_LANE)
            parts = [
                decode(program, *sizes, shared, request, own, prefilled, live)
                for request in map(self._request, turns)
            ]
            yield (examples[:used], conditions[:used], parts), used

    def rows(self, outputs: tuple[np.ndarray, np.ndarray, list[Written]]) -> Iterator[Rows]:
        examples, conditions, parts = outputs
        written = jax.tree.map(lambda *x: np.concatenate(x, 1)[:, : self._samples], *parts)
        yield Rows(examples, conditions, _scores(written))
        for condition in self._unedited:
            yield Rows(examples, np.where(conditions < 0, condition, conditions), _scores(written))


def _scores(written: Written) -> Scores:
    metrics = {name: Labelled(x, ("draw", "token")) for name, x in written._asdict().items()}
    return Scores(metrics, {}, ~np.isnan(written.log_probs).any((1, 2)))
