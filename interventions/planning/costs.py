"""What a sweep will cost, found without running it."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from interventions.devices.cards import compiled
from interventions.devices.roofline import TimeBound
from interventions.planning.job import Job
from interventions.tap import Tap


class Estimate(NamedTuple):
    """The size of a sweep. Memory and disk are in bytes.

    Attributes:
        rows: One for each example and condition, and for each example unedited.
        flops: Of the matrix products in its steps, without donors' runs or readouts.
        mesh: Copies of the weights, and devices to a copy.
        weights: What one device holds of them.
        device_memory: What one device needs in all, by the compiler's count, if it compiled.
        available: What JAX may use of one device.
        host_memory: For the results.
        disk: For the chunks and streamed records in an output folder.
        time_bound: For virtual devices, if it compiled: a model of the least time it could take.
    """

    examples: int
    conditions: int
    rows: int
    flops: int
    mesh: tuple[int, int]
    lanes: int
    weights: int
    device_memory: int | None
    available: int
    host_memory: int
    disk: int
    time_bound: TimeBound | None = None


def step_flops(job: Job) -> int:
    """Returns the FLOPs of the matrix products in one step of one example.

    A model with branches or experts counts its own, since its program does not show what runs.
    """
    counted = getattr(job.shared.model, "flops_by_token", None)
    if counted and (flops := counted(job.program.steps)):
        return round(flops * (job.program.positions or 1) / job.program.steps)

    def step(model: Any, example: Any) -> Any:
        return model.step(model.init(example), example, np.int32(0), Tap())

    return _flops(jax.make_jaxpr(step)(job.shared.model, job.examples.take(0)).jaxpr)


def _flops(jaxpr: core.Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            left, product = (x.aval.shape for x in (equation.invars[0], equation.outvars[0]))  # type: ignore[attr-defined]
            (summed, _), _ = equation.params["dimension_numbers"]
            total += 2 * math.prod(product) * math.prod(left[axis] for axis in summed)
        inner = sum(map(_flops, core.jaxprs_in_params(equation.params)))
        total += inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total


def device_memory(lowered: jax.stages.Lowered) -> int:
    """Compiles a program, and returns what it needs on each device."""
    used: Any = compiled(lowered).memory_analysis()
    held = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return held + used.temp_size_in_bytes


def scratch_memory(lowered: jax.stages.Lowered) -> int:
    """Does the same without any arguments, or the outputs that take their place."""
    used: Any = compiled(lowered).memory_analysis()
    return used.output_size_in_bytes - used.alias_size_in_bytes + used.temp_size_in_bytes


def memory_beside(lowered: jax.stages.Lowered, *, given: int) -> int:
    """Does the same without the weights. `given` is the size of its other arguments."""
    used: Any = compiled(lowered).memory_analysis()
    return given + used.output_size_in_bytes + used.temp_size_in_bytes
