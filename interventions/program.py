"""What a sweep fixes when it compiles, and what passes in and out of each call."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, PyTree

from interventions.binding import Source
from interventions.records import Keep, Labelled, Metrics, Recording
from interventions.sites import Model

WHOLE, BY_LANE, BY_STEP_AND_LANE = (
    PartitionSpec(),
    PartitionSpec("lane"),
    PartitionSpec(None, "lane"),
)

Kept = dict[int, Array]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One kind of op at one site. `rank` is its place among a condition's edits there."""

    site: str
    rank: int
    structure: Any
    leaves: tuple[tuple[tuple[int, ...], str], ...]
    source: Source | None


@dataclasses.dataclass(frozen=True)
class Program:
    """All that is fixed when a sweep compiles."""

    steps: int
    slots: tuple[Slot, ...]
    recordings: tuple[Recording, ...]
    metrics: Metrics | None
    by_step: bool
    halt: bool
    precision: str
    mesh: Mesh

    @functools.cached_property
    def keeps(self) -> tuple[Keep, ...]:
        """What a trace holds, by number, for sources and records."""
        sources = [slot.source.keep for slot in self.slots if slot.source]
        return tuple(dict.fromkeys(sources + [each.keep for each in self.recordings]))


class Setting(NamedTuple):
    """How one lane uses one slot. `varying` has the op's leaves that are not shared."""

    on: Any
    masks: Mapping[str, Any]
    varying: Sequence[Any]
    source_step: Any


class Lane(NamedTuple):
    """One row of work."""

    example: PyTree
    index: Any
    is_baseline: Any
    settings: Sequence[Setting]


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
    sound: Bool[Array, ""]
