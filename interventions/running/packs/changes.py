"""Finds, on the host, the tokens that a condition can change and the other runs that it reads."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from interventions.planning.job import Job
from interventions.planning.plan import SlotPlan
from interventions.running.program import UNEDITED
from interventions.store.identity import is_built_in

Column = Int[np.ndarray, "row"]
# In place of the first changed position of a run that changes nothing.
NOWHERE = 2**30
_MASKED_AT_ONCE = 1 << 20


class Runs(NamedTuple):
    """Examples of the pool, each under a condition or UNEDITED."""

    examples: Column
    conditions: Column

    def only(self, rows: Any) -> "Runs":
        """Returns some of them."""
        return Runs(self.examples[rows], self.conditions[rows])

    def under(self, conditions: Any) -> "Runs":
        """Returns the same examples under one other condition, or under one each."""
        return Runs(self.examples, np.broadcast_to(conditions, self.examples.shape))


class Changes:
    """Answers those two questions for the conditions of one job."""

    def __init__(self, job: Job) -> None:
        assert job.examples.positions
        self._job, self._plan, self._positions = job, job.plan, job.examples.positions
        # A user's model may read more of an example than its tokens.
        self._reads_only_tokens = is_built_in(job.shared.model)

    def homes(self, runs: Runs) -> Runs:
        """Returns the whole run that each starts from: the baseline, or else the unedited one."""
        from_baseline = (runs.conditions >= 0) & (runs.conditions < len(self._job.grid.conditions))
        from_baseline |= runs.conditions == self._plan.baseline
        return runs.under(np.where(from_baseline, self._plan.baseline, UNEDITED))

    def first(self, runs: Runs) -> Column:
        """Returns the first position at which each run can differ from its home, or NOWHERE."""
        size = max(_MASKED_AT_ONCE // self._positions.size, 1)
        blocks = (runs.only(slice(n, n + size)) for n in range(0, len(runs.examples), size))
        return np.concatenate([np.zeros(0, int), *map(self._first, blocks)])

    def sources(self, runs: Runs) -> list[Runs | None]:
        """Returns, for each slot, the run that each of these reads.

        Where a run does not use the slot, or reads one that changes nothing, that is a whole run.
        """
        found: list[Runs | None] = []
        homes = self.homes(runs)
        for slot_plan in self._plan.slot_plans:
            if slot_plan.slot.run not in ("donor", "edited"):
                found.append(None)
                continue
            on = slot_plan.on(runs.conditions)
            read = runs.under(slot_plan.unders(runs.conditions))
            if slot_plan.slot.run == "donor":
                read = read._replace(examples=slot_plan.donors(runs.conditions, runs.examples))
            else:
                read = read.under(np.where(self.first(read) == NOWHERE, UNEDITED, read.conditions))
            found.append(read._replace(conditions=np.where(on, read.conditions, homes.conditions)))
        return found

    def needs(self, runs: Runs) -> Iterator[Runs]:
        """Yields the home of each run, and every run that it reads, directly or not."""
        yield self.homes(runs)
        for source in filter(None, self.sources(runs)):
            yield source
            is_under = source.conditions != self.homes(source).conditions
            if is_under.any():
                yield from self.needs(source.under(np.where(is_under, source.conditions, UNEDITED)))

    def depths(self, conditions: Column) -> Column:
        """Returns the length of each condition's longest chain of runs read `under=`."""
        depths = np.zeros(len(conditions), int)
        for unders in self._unders(conditions):
            reading = unders != UNEDITED
            depths[reading] = np.maximum(depths[reading], 1 + self.depths(unders[reading]))
        return depths

    def counts(self, conditions: Column) -> Column:
        """Returns how many edited runs each condition takes: its own, and all read `under=`."""
        counts = np.ones(len(conditions), int)
        for unders in self._unders(conditions):
            counts[unders != UNEDITED] += self.counts(unders[unders != UNEDITED])
        return counts

    def _unders(self, conditions: Column) -> list[Column]:
        slot_plans = self._plan.slot_plans if len(conditions) else ()
        return [plan.unders(conditions) for plan in slot_plans if plan.slot.run == "edited"]

    def _first(self, runs: Runs) -> Column:
        plan, conditions = self._plan, runs.conditions
        # The terms of a baseline are in the conditions that start from it, and change nothing more.
        after_baseline = (self.homes(runs).conditions != UNEDITED) & (conditions != plan.baseline)
        edited_from = np.full(len(conditions), NOWHERE)
        if after_baseline.any():
            edited_from[after_baseline] = self._first(
                runs.only(after_baseline).under(plan.baseline)
            )
        first, absent = np.full(len(conditions), NOWHERE), np.zeros(len(conditions), bool)
        for slot_plan in plan.slot_plans:
            on = slot_plan.on(conditions)
            if after_baseline.any() and slot_plan.on(np.array([plan.baseline]))[0]:
                on = on & ~after_baseline
            if not on.any():
                continue
            users = runs.only(on)
            selected = slot_plan.mask("position", users.conditions, users.examples)
            changed = selected & self._differs(slot_plan, users, edited_from[on])
            first[on] = np.minimum(first[on], np.where(changed.any(1), changed.argmax(1), NOWHERE))
            absent[on] |= ~selected.any(1)
        idle = plan.starts[conditions] >= plan.stops[conditions]
        return np.where(absent | idle, NOWHERE, first)

    def _differs(
        self, slot_plan: SlotPlan, users: Runs, edited_from: Column
    ) -> Bool[np.ndarray, "#row position"]:
        """Marks where a slot may change a run that has been edited from some position on."""
        here = np.arange(self._positions.size)
        if slot_plan.slot.run == "edited":
            under = users.under(slot_plan.unders(users.conditions))
            alike = here < self._first(under)[:, None]
        elif slot_plan.slot.run == "donor":
            alike = self._like_donors(slot_plan, users)
        else:
            return np.ones((1, len(here)), bool)
        moved = slot_plan.reads(users.conditions, users.examples) != here
        return moved | ~alike | (here >= edited_from[:, None])

    def _like_donors(self, slot_plan: SlotPlan, users: Runs) -> Bool[np.ndarray, "row position"]:
        """Marks where a donor's activation is the example's own, unedited."""
        donors = slot_plan.donors(users.conditions, users.examples)
        is_itself = (donors == users.examples)[:, None]
        if not self._reads_only_tokens:
            return is_itself
        same = self._positions.same_tokens(users.examples, donors)
        # An activation depends on all the tokens so far, but an embedding on its own alone.
        alike = np.logical_and.accumulate(same, axis=1)
        layout, site = self._job.layout, slot_plan.slot.site
        # Layers may come before a loop's first state.
        is_embedding = layout.step_axis == "layer"
        if is_embedding and (state := layout.sites[site].state) and state.entry == site:
            steps = slot_plan.mask(layout.step_axis, users.conditions, users.examples)
            alike = np.where(steps[:, 1:].any(1, keepdims=True), alike, same)
        return is_itself | alike
