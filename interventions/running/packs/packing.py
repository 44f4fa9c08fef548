"""Finds the tokens that each row must compute, and deals the rows into packs. All on the host."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from interventions.planning.job import Job
from interventions.rounding import ceil_div, round_up
from interventions.running.packs.kernel import Geometry, Pack, Reading, Row
from interventions.running.program import REFERENCE, UNEDITED
from interventions.running.rows.worker import lanes_of

Column = Int[np.ndarray, "row"]
_ROWS_AT_ONCE = 4096
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Work(NamedTuple):
    """Rows to score. One with no `tokens` is one that its edits cannot change."""

    examples: Column
    conditions: Column
    first: Column
    tokens: Column


class Batch(NamedTuple):
    """A reading, and the place in it that scores each example and condition."""

    reading: Reading
    examples: Column
    conditions: Column
    places: Column


class Packer:
    """Cuts a job into parts that each fit in a pack, and lays them out."""

    def __init__(self, job: Job, geometry: Geometry) -> None:
        assert job.examples.positions
        self._job, self._geometry, self._positions = job, geometry, job.examples.positions
        self._extents = round_up(self._positions.extents, geometry.tile)

    def parts(self) -> list[Work]:
        """Returns parts of about equal cost, as many for each device."""
        job, own = self._job, np.array(self._job.own)
        # Early steps cost more, so any stretch of this order holds a fair mix of them.
        order = np.concatenate(
            [
                group[np.argsort(np.arange(len(group)) * _GOLDEN_RATIO % 1)]
                for group in job.plan.groups
            ]
        )
        first = np.column_stack([self._first(condition)[own] for condition in order]).ravel()
        first -= first % self._geometry.tile
        examples, conditions = np.repeat(own, len(order)), np.tile(order, len(own))
        changed = first < self._positions.extents[examples]
        work = Work(examples, conditions, first, changed * (self._extents[examples] - first))
        needs, devices = self._needs(work), job.copies
        parts = round_up(len(list(self._cuts(work, needs, np.inf))), devices)
        ends = list(self._cuts(work, needs, max(work.tokens.sum(), 1) / parts))
        return [_rows(work, slice(*span)) for span in itertools.pairwise([0, *ends])]

    def cost(self, work: Work) -> int:
        """Returns the tokens times the steps that a part's edited rows compute, and at least 1."""
        steps = self._job.program.steps - self._job.plan.starts[work.conditions]
        return int(work.tokens @ steps) + 1

    def unedited_tokens(self, work: Work) -> int:
        """Returns the tokens of the unedited sequences that a part reads."""
        return int(self._extents[np.unique(self._needs(work))].sum())

    def lay_out(self, work: Work, batch: int) -> tuple[Pack, list[Batch]]:
        """Returns a part's pack, and the batches that read it."""
        job, geometry = self._job, self._geometry
        starts = job.plan.starts[work.conditions]
        edited = np.flatnonzero(work.tokens)
        edited = edited[np.argsort(starts[edited], kind="stable")]
        sequences = np.unique(self._needs(work))

        def column(unedited: Any, values: Column) -> Column:
            return np.concatenate([np.broadcast_to(unedited, len(sequences)), values[edited]])

        examples, conditions = column(sequences, work.examples), column(UNEDITED, work.conditions)
        start, first = column(0, starts), column(0, work.first)
        tokens = column(self._extents[sequences], work.tokens)
        origin = np.cumsum(tokens) - tokens - first
        home, *donors = (
            origin[np.searchsorted(sequences, pool)]
            for pool in (examples, *(u.donors(conditions, examples) for u in job.plan.slot_plans))
        )
        rows = Row(lanes_of(job, examples, conditions), start, first, origin, home, donors)
        tiles = np.repeat(np.arange(len(tokens)), tokens // geometry.tile)
        due = np.bincount(start, tokens, job.program.steps).cumsum().astype(int)
        pack = Pack(
            _padded(rows, geometry.rows),
            _padded(tiles, geometry.chunks * geometry.lanes),
            ceil_div(due, geometry.chunk),
        )

        scored = np.asarray(job.shared.model.scored(rows.lane.example))  # type: ignore[attr-defined]
        addresses = scored + np.where(scored < first[:, None], home[:, None], origin[:, None])
        row_of = np.searchsorted(sequences, work.examples)
        row_of[edited] = len(sequences) + np.arange(len(edited))
        return pack, list(self._batches(work, row_of, rows, sequences, addresses, batch))

    def _first(self, condition: int) -> Int[np.ndarray, "example"]:
        """Returns the first position that a condition can change, or one past every end."""
        positions, count = self._positions, self._job.examples.count
        changed = np.zeros((count, positions.size), bool)
        for bound in self._job.plan.terms[condition]:
            mask = bound.masks["position"][:count]
            if bound.donors is not None:
                # While a donor's tokens are the example's own, so are its activations.
                here = np.arange(positions.size)
                moved = False if bound.reads is None else bound.reads != here
                mask = mask & (moved | (here >= positions.shared(bound.donors)[:, None]))
            changed |= mask
        changes = changed.any(1) & self._job.plan.present(condition, count)
        return np.where(changes, changed.argmax(1), positions.size + self._geometry.tile)

    def _needs(self, work: Work) -> Int[np.ndarray, "row sequence"]:
        """Returns the unedited sequences that each row reads."""
        job = self._job
        conditions = np.where(work.tokens > 0, work.conditions, UNEDITED)
        donors = [slot_plan.donors(conditions, work.examples) for slot_plan in job.plan.slot_plans]
        references = [] if job.references is None else [job.references[work.examples]]
        return np.column_stack([work.examples, *donors, *references])

    def _cuts(self, work: Work, needs: np.ndarray, share: float) -> Iterator[int]:
        """Yields where each part ends: when its pack is full, or it has its share of tokens."""
        geometry, extents = self._geometry, self._extents.tolist()
        held: set[int] = set()
        tokens = rows = dealt = parts = 0
        table = np.column_stack([work.tokens, needs])
        pieces = np.split(table, range(_ROWS_AT_ONCE, len(table), _ROWS_AT_ONCE))
        for number, (own, *needed) in enumerate(row for piece in pieces for row in piece.tolist()):
            new = set(needed) - held
            full = tokens + own + sum(extents[i] for i in new) > geometry.tokens
            full |= rows + bool(own) + len(new) > geometry.rows
            if full or (own and dealt >= (parts + 1) * share):
                yield number
                held, new, tokens, rows, parts = set(), set(needed), 0, 0, parts + 1
            held |= new
            tokens += own + sum(extents[i] for i in new)
            rows += bool(own) + len(new)
            dealt += own
        yield len(needs)

    def _batches(
        self,
        work: Work,
        row_of: Column,
        rows: Row,
        sequences: Column,
        addresses: Int[np.ndarray, "row scored"],
        size: int,
    ) -> Iterator[Batch]:
        """Yields batches that each hold the unedited rows that their others are compared with."""
        references = self._job.references
        homes = np.searchsorted(sequences, work.examples)
        compared = [homes]
        if references is not None:
            compared.append(np.searchsorted(sequences, references[work.examples]))
        # A place is a row, then the rows that it is compared with.
        places: dict[tuple[int, ...], int] = {}
        scored: dict[tuple[int, int], int] = {}

        def batch() -> Batch:
            own, *others = _padded(np.array(list(places)), size).T
            place_of = {key[0]: place for key, place in places.items()}
            indices = [np.array([place_of[row] for row in other]) for other in others]
            reading = Reading(_rows(rows.lane.example, own), addresses[own], indices)
            examples, conditions = np.array(list(scored)).T
            return Batch(reading, examples, conditions, np.array(list(scored.values())))

        columns = np.column_stack([work.examples, work.conditions, row_of, *compared])
        for example, condition, row, *others in columns.tolist():
            wanted = {UNEDITED: (others[0], *others), condition: (row, *others)}
            if references is not None:
                wanted[REFERENCE] = (others[1],) * 3
            if len(places) + len(set(wanted.values()) - places.keys()) > size:
                yield batch()
                places, scored = {}, {}
            for role, key in wanted.items():
                scored[example, role] = places.setdefault(key, len(places))
        yield batch()


def _rows(tree: Any, indices: Any) -> Any:
    return jax.tree.map(lambda x: x[indices], tree)


def _padded(tree: Any, size: int) -> Any:
    """Repeats the last row to fill a fixed size."""
    return jax.tree.map(lambda x: x[np.minimum(np.arange(size), len(x) - 1)], tree)
