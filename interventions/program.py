"""What a sweep fixes when it compiles, and what passes in and out of each call."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree

from interventions.binding import Source
from interventions.records import Keep, Labelled, Metrics, Recording
from interventions.sites import Model

WHOLE, BY_LANE, BY_STEP_AND_LANE = (
    PartitionSpec(),
    PartitionSpec("lane"),
    PartitionSpec(None, "lane"),
)

# In place of a condition's number: the example's own unedited run, and its reference's.
UNEDITED, REFERENCE = -1, -2

Kept = dict[int, Array]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One kind of op at one site. `rank` is its place among a condition's edits there."""

    site: str
    rank: int
    structure: Any
    leaves: tuple[tuple[tuple[int, ...], str], ...]
    source: Source | None

    @property
    def run(self) -> str | None:
        """The kind of run that its op reads, if any."""
        return self.source.run if self.source else None


@dataclasses.dataclass(frozen=True)
class Program:
    """All that is fixed when a sweep compiles. `positions` is the padded length of sequences."""

    steps: int
    positions: int | None
    slots: tuple[Slot, ...]
    precision: str
    mesh: Mesh
    recordings: tuple[Recording, ...] = ()
    metrics: Metrics | None = None
    by_step: bool = False
    halt: bool = False

    @functools.cached_property
    def keeps(self) -> tuple[Keep, ...]:
        """What a trace holds, by number, for sources and records."""
        sources = [slot.source.keep for slot in self.slots if slot.source]
        return tuple(dict.fromkeys(sources + [each.keep for each in self.recordings]))

    def keeps_at(self, site: str) -> dict[int, Keep]:
        """Returns what is kept at one site, by number."""
        return {number: keep for number, keep in enumerate(self.keeps) if keep.site == site}

    def kept_for(self, slot: int) -> int:
        """Returns the number of what a slot reads."""
        source: Any = self.slots[slot].source
        return self.keeps.index(source.keep)

    def place(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        """Puts arrays on the devices."""
        return jax.device_put(tree, NamedSharding(self.mesh, spec))


class Setting(NamedTuple):
    """How one lane uses one slot. `varying` has the op's leaves that are not shared."""

    on: Any
    masks: Mapping[str, Any]
    varying: Sequence[Any]
    source_step: Any
    reads: Any


class Lane(NamedTuple):
    """One row of work."""

    example: PyTree
    index: Any
    settings: Sequence[Setting]
    selections: Sequence[Any]
    # The condition, or else UNEDITED or REFERENCE.
    condition: Any


class Shared(NamedTuple):
    """What every lane sees: the weights and, for each slot, shared leaves and any mean."""

    model: Model
    seed: Any
    leaves: Sequence[Sequence[Any]]
    means: Sequence[Any]


class Trace(NamedTuple):
    """A run, with a leading step axis on every array.

    `output` and `kept_in_readout` have one entry unless the program reads out at every step.
    """

    carry: PyTree
    kept: Kept
    output: PyTree
    kept_in_readout: Kept

    def of(self, number: int) -> Array:
        """Returns what was kept under this number."""
        return (self.kept | self.kept_in_readout)[number]


class Scores(NamedTuple):
    """What goes back to the host. `sound` is false if the output holds NaN."""

    metrics: dict[str, Labelled]
    records: dict[str, Array]
    sound: Any


class Rows(NamedTuple):
    """Scores, and the rows that the first of them belong to."""

    examples: Int[np.ndarray, "row"]
    conditions: Int[np.ndarray, "row"]
    scores: Scores
