"""What a sweep fixes when it compiles, and what passes in and out of each call."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree

from interventions.attention import Kernel
from interventions.devices import cards, hosts
from interventions.devices.meshes import LANE, MODEL, mesh_of, outline_of
from interventions.language.records import Capture, Labelled, Metrics, Recording
from interventions.planning.binding import Source
from interventions.sites import Model, Site
from interventions.tap import Fusing, Tap

WHOLE, BY_LANE, BY_STEP_AND_LANE = PartitionSpec(), PartitionSpec(LANE), PartitionSpec(None, LANE)

# In place of a condition's number: the example's own unedited run, and its reference's.
UNEDITED, REFERENCE = -1, -2

Kept = dict[int, Array]


@dataclasses.dataclass(frozen=True)
class Slot:
    """One kind of op at one site. `rank` is its place among a condition's edits there."""

    site: str
    rank: int
    # The op's class. JAX finds the structures of two dataclasses with as many fields equal.
    kind: type
    structure: Any
    leaves: tuple[tuple[tuple[int, ...], str], ...]
    source: Source | None
    # The axes of a set of places that narrows its selection.
    joint: tuple[str, ...] = ()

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
    # A fingerprint of the model's code and settings.
    architecture: str
    sites: tuple[tuple[str, Site], ...]
    recordings: tuple[Recording, ...] = ()
    metrics: Metrics | None = None
    by_step: bool = False
    halt: bool = False
    # The kernel for attention whose pattern nothing looks at, if the devices have one.
    kernel: Kernel | None = None
    # Given a causal model's `read`, the carry at its scored positions and the example, returns
    # what the metrics need of the output, without building all of it at once.
    condense: Callable[..., PyTree] | None = None

    @property
    def watched(self) -> frozenset[str]:
        """The sites that are edited, recorded or read from."""
        return frozenset(holder.site for holder in (*self.slots, *self.captures))  # type: ignore[attr-defined]

    @property
    def fusing(self) -> Fusing | None:
        """What a tap needs to offer that kernel."""
        return Fusing(self.kernel, self.watched) if self.kernel else None

    @functools.cached_property
    def captures(self) -> tuple[Capture, ...]:
        """What a trace holds, by number, for sources and records."""
        sources = [slot.source.capture for slot in self.slots if slot.source]
        return tuple(dict.fromkeys(sources + [each.capture for each in self.recordings]))

    @property
    def read_from(self) -> int:
        """The first step whose carry is read out."""
        return 0 if self.by_step or self.halt else self.steps - 1

    @property
    def every_position(self) -> Int[Array, "position"] | None:
        """The positions of a whole row, if the examples are sequences."""
        return jnp.arange(self.positions) if self.positions else None

    def read(self, model: Any, scored: PyTree, example: PyTree) -> PyTree:
        """Returns what the metrics get, from a causal model's carry at its scored positions."""
        read = functools.partial(model.read, tap=Tap())
        return self.condense(read, scored, example) if self.condense else read(scored)

    def kept_for(self, slot: int) -> int:
        """Returns the number of what a slot reads."""
        source: Any = self.slots[slot].source
        return self.captures.index(source.capture)

    def place(self, tree: PyTree, spec: PartitionSpec) -> PyTree:
        """Puts arrays on the devices. Weights that are split over them stay as they are.

        Virtual devices hold nothing, so they get the arrays' descriptions.
        """
        sharding = NamedSharding(self.mesh, spec)
        if cards.is_virtual(self.mesh.devices.flat[0]):
            tree = jax.tree.map(outline_of, tree)

        def put(x: Any) -> Any:
            if spec == BY_LANE and isinstance(x, np.ndarray):
                # Each chunk sends many small arrays, and this is twice as quick as device_put.
                x = np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype))
                return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)
            return x if mesh_of(x) == self.mesh else hosts.place(x, sharding)

        return jax.tree.map(put, tree)

    def on_devices(self, run: Callable[..., Any], takes: Any, gives: Any, *arguments: Any) -> Any:
        """Calls `run` on each copy of the weights, with its own part of the arguments.

        The compiler divides the work among the devices that share a copy.
        """
        mapped = jax.shard_map(
            run, mesh=self.mesh, in_specs=takes, out_specs=gives, axis_names={LANE}, check_vma=False
        )
        with jax.default_matmul_precision(self.precision):
            outputs = mapped(*arguments)
        if MODEL not in self.mesh.shape:
            return outputs
        # Outputs come back as inputs, and another layout of those would be another executable.
        layouts = jax.tree.map(functools.partial(NamedSharding, self.mesh), gives)
        return jax.lax.with_sharding_constraint(outputs, layouts)


class SlotInputs(NamedTuple):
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
    slot_inputs: Sequence[SlotInputs]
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
