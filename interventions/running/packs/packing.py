"""Deals the rows of a job into packs, and lays each pack out. All on the host."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int

from interventions.planning.job import Job
from interventions.rounding import round_up
from interventions.running.packs.changes import NOWHERE, Changes, Column, Runs
from interventions.running.packs.pack import Geometry, Pack, Place, Row, Turns
from interventions.running.packs.reading import Batch
from interventions.running.program import REFERENCE, UNEDITED
from interventions.running.rows.worker import lanes_of

_ROWS_AT_ONCE = 4096
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Part(NamedTuple):
    """The rows of the result that one pack gives.

    Attributes:
        tokens: How many each computes. One with none is one that its edits cannot change.
    """

    examples: Column
    conditions: Column
    tokens: Column

    @property
    def runs(self) -> Runs:
        """Its examples and conditions."""
        return Runs(self.examples, self.conditions)


class Destinations(NamedTuple):
    """Which rows of the result a batch gives, and the place in the batch that has each."""

    examples: Column
    conditions: Column
    places: Column


class Packer:
    """Cuts a job into parts that each fit in a pack, and lays them out."""

    def __init__(self, job: Job, geometry: Geometry) -> None:
        assert job.examples.positions
        self._job, self._geometry, self._changes = job, geometry, Changes(job)
        self._extents = round_up(job.examples.positions.extents, geometry.tile)

    def parts(self) -> list[Part]:
        """Returns parts of about equal cost, as many for each device."""
        job, own = self._job, np.array(self._job.own)
        # Early steps cost more, so any stretch of this order holds a fair mix of them.
        order = np.concatenate(
            [
                group[np.argsort(np.arange(len(group)) * _GOLDEN_RATIO % 1)]
                for group in job.plan.groups
            ]
        )
        runs = Runs(np.repeat(own, len(order)), np.tile(order, len(own)))
        work = Part(*runs, self._tokens(runs))
        needs = self._needs(work)
        distinct = np.unique(needs)
        sizes = dict(
            zip(distinct.tolist(), self._tokens(self._runs(distinct)).tolist(), strict=True)
        )
        # Each level of `under=` begins a new chunk.
        unusable = self._changes.depths(order).max() * (self._geometry.chunk - self._geometry.tile)

        def cuts(share: float) -> list[int]:
            return list(self._cuts(work, needs, sizes, self._geometry.tokens - unusable, share))

        parts = round_up(len(cuts(np.inf)), job.copies)
        ends = cuts(max(work.tokens.sum(), 1) / parts)
        return [_rows(work, slice(*span)) for span in itertools.pairwise([0, *ends])]

    def cost(self, part: Part) -> int:
        """Returns the tokens times the steps that a part's own rows compute, and at least 1."""
        steps = self._job.program.steps - self._job.plan.starts[part.conditions]
        return int(part.tokens @ steps) + 1

    def cost_of_needs(self, part: Part) -> int:
        """Returns the same for the runs that those rows start from or read."""
        needed = self._runs(np.unique(self._needs(part)))
        starts, stops = self._steps(needed)
        return int(self._tokens(needed) @ (stops - starts))

    def lay_out(self, part: Part, batch: int) -> tuple[Pack, list[tuple[Batch, Destinations]]]:
        """Returns a part's pack, and the batches of this size that read it."""
        job, geometry, changes = self._job, self._geometry, self._changes
        own = self._keys(part.runs.only(part.tokens > 0))
        keys = np.concatenate([np.unique(self._needs(part)), own])
        # Whole runs have start 0 and come first in `keys`, so they stay ahead of their readers.
        depths = changes.depths(self._runs(keys).conditions)
        order = np.lexsort((self._steps(self._runs(keys))[0], depths))
        keys, depths, by_key = keys[order], depths[order], np.argsort(keys[order])
        runs = self._runs(keys)

        def rows_of(some: Runs) -> Column:
            return by_key[np.searchsorted(keys, self._keys(some), sorter=by_key)]

        tokens, (starts, stops) = self._tokens(runs), self._steps(runs)
        first, spans = self._extents[runs.examples] - tokens, self._spans(tokens, depths)
        origins = np.cumsum(spans) - spans - first
        place = Place(origins, origins[rows_of(changes.homes(runs))], first, starts)
        sources = [source and _rows(place, rows_of(source)) for source in changes.sources(runs)]
        rows = Row(lanes_of(job, *runs), place, sources)

        tiles = np.repeat(np.arange(len(keys)), spans // geometry.tile)
        running = self._turns(tiles, starts, stops)
        tiles = _padded(tiles, geometry.chunks * geometry.lanes)
        pack = Pack(_padded(rows, geometry.rows), np.array([len(keys)]), tiles, running)

        homes = changes.homes(part.runs)
        computed = part.runs.under(np.where(part.tokens > 0, part.conditions, homes.conditions))
        scored = [rows_of(runs) for runs in (computed, homes, *self._references(part))]
        return pack, list(self._batches(part, rows, scored, batch))

    def _keys(self, runs: Runs) -> Column:
        """Returns one number for each run. Those of unedited runs are the least."""
        return (runs.conditions.astype(np.int64) - UNEDITED) * len(self._extents) + runs.examples

    def _runs(self, keys: Column) -> Runs:
        """Undoes `_keys`."""
        conditions, examples = np.divmod(keys, len(self._extents))
        return Runs(examples, conditions + UNEDITED)

    def _is_whole(self, runs: Runs) -> Bool[np.ndarray, "row"]:
        return (runs.conditions == UNEDITED) | (runs.conditions == self._job.plan.baseline)

    def _tokens(self, runs: Runs) -> Column:
        """Returns how many tokens each run computes, in whole tiles."""
        first, partial = np.zeros(len(runs.examples), int), ~self._is_whole(runs)
        first[partial] = self._changes.first(runs.only(partial))
        tokens = self._extents[runs.examples] - first + first % self._geometry.tile
        return np.where(first == NOWHERE, 0, tokens)

    def _steps(self, runs: Runs) -> tuple[Column, Column]:
        """Returns the first step that each run computes, and the step after its last."""
        plan, whole = self._job.plan, self._is_whole(runs)
        starts = np.where(whole, 0, plan.starts[runs.conditions])
        return starts, np.where(whole, self._job.program.steps, plan.stops[runs.conditions])

    def _references(self, part: Part) -> list[Runs]:
        if (references := self._job.references) is None:
            return []
        return [Runs(references[part.examples], np.full(len(part.examples), UNEDITED))]

    def _needs(self, part: Part) -> Int[np.ndarray, "row need"]:
        """Returns the keys of the other runs that must share a pack with each row."""
        runs, baseline = part.runs, self._job.plan.baseline
        # A row that changes nothing is its baseline, and so needs only what that does.
        computed = runs.under(np.where(part.tokens > 0, runs.conditions, baseline))
        needed = [*self._changes.needs(computed), *self._references(part)]
        return np.column_stack(list(map(self._keys, needed)))

    def _cuts(
        self, work: Part, needs: np.ndarray, sizes: dict[int, int], capacity: int, share: float
    ) -> Iterator[int]:
        """Yields where each part ends: when its pack is full, or it has its share of tokens."""
        held: set[int] = set()
        tokens = rows = dealt = parts = 0
        table = np.column_stack([work.tokens, needs])
        pieces = np.split(table, range(_ROWS_AT_ONCE, len(table), _ROWS_AT_ONCE))
        for number, (own, *needed) in enumerate(row for piece in pieces for row in piece.tolist()):
            new = set(needed) - held
            full = tokens + own + sum(sizes[key] for key in new) > capacity
            full |= rows + bool(own) + len(new) > self._geometry.rows
            if full or (own and dealt >= (parts + 1) * share):
                yield number
                held, new, tokens, rows, parts = set(), set(needed), 0, 0, parts + 1
            held |= new
            tokens += own + sum(sizes[key] for key in new)
            rows += bool(own) + len(new)
            dealt += own
        yield len(needs)

    def _spans(self, tokens: Column, depths: Column) -> Column:
        """Returns the addresses that each row takes up, with padding after each level's last.

        A row reads another's edited values, so that one's chunk must have finished the step.
        """
        spans = tokens.copy()
        for last in np.flatnonzero(np.diff(depths)):
            spans[last] += -spans[: last + 1].sum() % self._geometry.chunk
        return spans

    def _turns(self, tiles: Column, starts: Column, stops: Column) -> Turns:
        """Returns the chunks that run at each step."""
        geometry, steps = self._geometry, np.arange(self._job.program.steps)[:, None]
        edges = np.arange(0, len(tiles), geometry.lanes)
        due = np.logical_or.reduceat((starts[tiles] <= steps) & (steps < stops[tiles]), edges, 1)
        due = np.pad(due, ((0, 0), (0, geometry.chunks - len(edges))))
        return Turns(np.argsort(~due, axis=1, kind="stable"), due.sum(1))

    def _batches(
        self, part: Part, rows: Row, scored: list[Column], size: int
    ) -> Iterator[tuple[Batch, Destinations]]:
        """Yields batches that each hold the rows that their other rows are compared with.

        `scored` has, for each row of the part, the pack's row of its own run, of its baseline,
        and of any reference.
        """
        positions = np.asarray(self._job.shared.model.scored(rows.lane.example))  # type: ignore[attr-defined]
        origins, homes, first, _ = (column[:, None] for column in rows.place)
        addresses = positions + np.where(positions < first, homes, origins)
        # A batch has a place for each distinct row, together with those it is compared with.
        places: dict[tuple[int, ...], int] = {}
        destinations: dict[tuple[int, int], int] = {}

        def batch() -> tuple[Batch, Destinations]:
            own, *others = _padded(np.array(list(places)), size).T
            place_of = {key[0]: place for key, place in places.items()}
            compared = [np.array([place_of[row] for row in other]) for other in others]
            example, selections = _rows((rows.lane.example, rows.lane.selections), own)
            examples, conditions = np.array(list(destinations)).T
            return (
                Batch(own, example, selections, addresses[own], compared),
                Destinations(examples, conditions, np.array(list(destinations.values()))),
            )

        columns = np.column_stack([part.examples, part.conditions, *scored])
        for example, condition, row, *others in columns.tolist():
            wanted = {UNEDITED: (others[0], *others), condition: (row, *others)}
            if len(others) > 1:
                wanted[REFERENCE] = (others[1],) * 3
            if len(places) + len(set(wanted.values()) - places.keys()) > size:
                yield batch()
                places, destinations = {}, {}
            for column, key in wanted.items():
                destinations[example, column] = places.setdefault(key, len(places))
        yield batch()


def _rows(tree: Any, indices: Any) -> Any:
    return jax.tree.map(lambda x: x[indices], tree)


def _padded(tree: Any, size: int) -> Any:
    """Repeats the last row to fill a fixed size."""
    return jax.tree.map(lambda x: x[np.minimum(np.arange(size), len(x) - 1)], tree)
