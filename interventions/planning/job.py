"""Checks a model, data and edits against each other, on the host, before anything compiles."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Bool, Int, PyTree

from interventions.devices import meshes
from interventions.devices.hosts import Hosts
from interventions.devices.sizing import DeviceBudget, memory_of, size_in_bytes
from interventions.errors import InputError, suggest
from interventions.language.edits import Edit, compose
from interventions.planning.examples import Examples
from interventions.planning.grid import Grid, baseline_grid, donors_of, expand
from interventions.planning.layout import Layout, survey
from interventions.planning.plan import Plan
from interventions.planning.slots import plan
from interventions.running.program import Program, Shared
from interventions.sites import Model, require_model
from interventions.store.identity import architecture_of
from interventions.tap import Tap

MOST_STEPS = 100_000
_PRECISIONS = ("highest", "high", "default")


@dataclasses.dataclass(frozen=True)
class Job:
    """A model, data and edits that have been checked against each other, ready for a worker.

    Attributes:
        examples: The sweep's own, and then its donors and references.
        references: Each example's reference, as a place among those, if it has one.
        layout: The sizes of the model's sites.
        grid: The conditions.
        plan: How each condition uses each slot.
        program: All that compilation depends on. `prepare` gives it no metrics or records.
        shared: The weights, and the other arrays that every lane sees.
        lanes: How many rows a device runs at once, if the user chose.
        device_budget: The memory that there is for those.
        shard: Its number among the parts of a sweep, and their count.
        own: The examples of that part. The plan's groups hold its conditions.
    """

    examples: Examples
    references: Int[np.ndarray, "example"] | None
    layout: Layout
    grid: Grid
    plan: Plan
    program: Program
    shared: Shared
    lanes: int | None
    device_budget: DeviceBudget
    shard: tuple[int, int]
    own: range

    @property
    def copies(self) -> int:
        """How many copies of the weights run side by side."""
        return self.program.mesh.shape[meshes.LANE]

    @property
    def hosts(self) -> Hosts:
        """The processes that run it."""
        return Hosts(self.program.mesh.devices.flat)

    @property
    def built(self) -> dict[str, int]:
        """The bytes of one example's activation, at each site that the model will build."""
        layout, watched = self.layout, self.program.watched
        return {
            name: size_in_bytes(layout.activations[name])
            for name, site in layout.sites.items()
            if name in watched or not site.on_demand
        }

    def output(self) -> PyTree:
        """Returns the shapes of the model's output for one example."""

        def read(model: Model, example: PyTree) -> PyTree:
            return model.readout(model.init(example), example, Tap())

        return jax.eval_shape(read, self.shared.model, self.examples.take(0))

    def halved(self, times: int) -> "Job":
        """Returns the job with the work of one device call halved this often, to save memory."""
        return dataclasses.replace(self, device_budget=self.device_budget._replace(halvings=times))

    def wanted(self) -> Bool[np.ndarray, "example column"]:
        """Marks this shard's rows. The unedited columns follow the conditions."""
        conditions = len(self.grid.conditions)
        columns = conditions + 1 + (self.references is not None)
        wanted = np.zeros((self.examples.count, columns), bool)
        wanted[self.own.start : self.own.stop, np.r_[self.plan.order, conditions:columns]] = True
        return wanted

    def describe(self, lanes: int) -> dict[str, Any]:
        """Returns what a result records of how it was computed."""
        devices = self.program.mesh.devices
        return {
            "steps": int(self.program.steps),
            "step_axis": self.layout.step_axis,
            "seed": int(self.shared.seed),
            "dtype": self.layout.dtype,
            "precision": self.program.precision,
            "lanes": int(lanes),
            "devices": f"{devices.size} x {devices.flat[0].device_kind}",
            "mesh": f"{self.copies}x{devices.size // self.copies}",
        }


def prepare(
    model: Model,
    data: Any,
    edits: Edit | Sequence[Edit] | None,
    *,
    seed: int,
    precision: str,
    lanes: int | None,
    devices: Sequence[jax.Device] | None,
    steps: int | None = None,
    halt: bool = False,
    gradients: bool = False,
    reference: Any = None,
    baseline: Edit | None = None,
    shard: tuple[int, int] = (0, 1),
    memory: int | None = None,
    admit: Callable[[int, int], None] | None = None,
) -> Job:
    """Returns a job, or raises the first mistake.

    `memory` stands in for an accelerator's, and `admit` may refuse the numbers of examples and
    conditions before those are planned. `gradients` says that the run will be differentiated. The
    other arguments are those of `sweep`.
    """
    require_model(model)
    steps = model.num_steps if steps is None else steps
    check_number("steps", steps, 1, getattr(model, "most_steps", MOST_STEPS))
    check_number("seed", seed, 0, 2**32 - 1)
    check_number("lanes", 1 if lanes is None else lanes, 1, 2**20)
    check_precision(precision)
    if not isinstance(shard, tuple) or len(shard) != 2:
        raise InputError(
            f"A shard is its number and the count of them, like (0, 4); not {shard!r}."
        )
    check_number("The count of shards", shard[1], 1, 1_000_000)
    check_number("A shard's number", shard[0], 0, shard[1] - 1)
    if halt and not hasattr(model, "halts"):
        raise InputError("halt=True needs a model with a `halts` method.")

    edits = compose() if edits is None else edits
    examples = Examples(model, data, [reference, *donors_of(edits), *donors_of(baseline)])
    references = None if reference is None else examples.references(reference)
    edits, baseline = examples.with_values(edits), examples.with_values(baseline)
    architecture = architecture_of(model, examples.take(0), halt=halt, gradients=gradients)
    layout = survey(model, architecture, examples, steps)
    grid, baseline_alone = expand(edits, layout), baseline_grid(baseline, layout)
    if admit:
        admit(examples.count, len(grid.conditions))
    planned = plan(grid, baseline_alone, layout, seed=seed, halt=halt, gradients=gradients)
    own, planned = _shard_of(shard, examples.count, planned)
    slots = tuple(slot_plan.slot for slot_plan in planned.slot_plans)
    mesh = meshes.mesh_for(model, devices)
    size = examples.positions.size if examples.positions else None
    sites = tuple(layout.sites.items())
    program = Program(steps, size, slots, precision, mesh, architecture, sites, halt=halt)
    leaves = [slot_plan.shared for slot_plan in planned.slot_plans]
    shared = Shared(model, np.uint32(seed), leaves, [None] * len(slots))
    on_cpu = not memory and mesh.devices.flat[0].platform == "cpu"
    memory = memory or memory_of(list(mesh.devices.flat))
    device_budget = DeviceBudget(on_cpu, memory, meshes.bytes_on_a_device(shared, mesh))
    return Job(
        examples,
        references,
        layout,
        grid,
        planned,
        program,
        shared,
        lanes,
        device_budget,
        shard,
        own,
    )


def _shard_of(shard: tuple[int, int], examples: int, planned: Plan) -> tuple[range, Plan]:
    """Returns a shard's stretch of the examples or, if those are too few, its conditions."""
    number, count = shard
    if count > (most := max(examples, len(planned.order))):
        raise InputError(f"This sweep can be cut into at most {most:,} shards, not {count:,}.")
    if count <= examples:
        return range(number * examples // count, (number + 1) * examples // count), planned
    is_own = np.zeros(len(planned.order), bool)
    is_own[planned.order[number::count]] = True
    groups = [group[is_own[group]] for group in planned.groups]
    return range(examples), dataclasses.replace(planned, groups=groups)


def check_precision(precision: str) -> None:
    """Refuses anything but a precision of matrix products."""
    if precision not in _PRECISIONS:
        raise InputError(f"There is no precision {precision!r}. {suggest(precision, _PRECISIONS)}")


def check_number(name: str, value: int, low: int, high: int) -> None:
    """Refuses anything but a whole number in a range."""
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")
