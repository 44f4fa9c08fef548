"""Checks a model, data and edits against each other, on the host, before anything compiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from interventions.edits import Edit, compose
from interventions.errors import InputError, suggest
from interventions.examples import Examples
from interventions.grid import Grid, donors_of, expand
from interventions.layout import Layout, survey
from interventions.plan import Plan, plan
from interventions.program import Program, Shared
from interventions.sites import Model

MOST_STEPS = 100_000
_PRECISIONS = ("highest", "high", "default")


@dataclasses.dataclass(frozen=True)
class Job:
    """Work that is known to be valid. `program` has its slots, and measures nothing yet."""

    examples: Examples
    references: Int[np.ndarray, "example"] | None
    layout: Layout
    grid: Grid
    plan: Plan
    program: Program
    shared: Shared
    lanes: int | None

    @property
    def devices(self) -> list[jax.Device]:
        """All that will run."""
        return list(self.program.mesh.devices.flat)

    def describe(self, lanes: int) -> dict[str, Any]:
        """Returns what a result records of how it was computed."""
        return {
            "steps": self.program.steps,
            "step_axis": self.layout.step_axis,
            "seed": int(self.shared.seed),
            "dtype": str(next(iter(self.layout.activations.values())).dtype),
            "precision": self.program.precision,
            "lanes": lanes,
            "devices": f"{len(self.devices)} x {self.devices[0].device_kind}",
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
    reference: Any = None,
) -> Job:
    """Returns a job, or raises the first mistake. The arguments are those of `sweep`."""
    steps = model.num_steps if steps is None else steps
    check_number("steps", steps, 1, getattr(model, "most_steps", MOST_STEPS))
    check_number("seed", seed, 0, 2**32 - 1)
    check_number("lanes", 1 if lanes is None else lanes, 1, 2**20)
    if precision not in _PRECISIONS:
        raise InputError(f"There is no precision {precision!r}. {suggest(precision, _PRECISIONS)}")
    if halt and not hasattr(model, "halts"):
        raise InputError("halt=True needs a model with a `halts` method.")

    edits = compose() if edits is None else edits
    examples = Examples(model, data, [reference, *donors_of(edits)])
    references = None if reference is None else examples.donors(reference)
    layout = survey(model, examples.take(0), steps, examples.positions)
    grid = expand(edits, layout)
    planned = plan(grid.conditions, layout, examples, seed=seed, halt=halt)
    slots = tuple(usage.slot for usage in planned.usages)
    mesh = Mesh(np.array(devices or jax.local_devices()), ("lane",))
    size = examples.positions.size if examples.positions else None
    program = Program(steps, size, slots, precision, mesh, halt=halt)
    leaves = [usage.shared for usage in planned.usages]
    shared = Shared(model, np.uint32(seed), leaves, [None] * len(slots))
    return Job(examples, references, layout, grid, planned, program, shared, lanes)


def check_number(name: str, value: int, low: int, high: int) -> None:
    """Refuses anything but a whole number in a range."""
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")
