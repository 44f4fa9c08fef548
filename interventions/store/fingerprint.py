"""Names all that decides a sweep's results, so that other work is never taken for it.

A user's function counts by the program that it traces to, with the values that it closes over.
One of ours has a `fingerprint`, which stays the same across versions of JAX.
"""

import functools
import hashlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from interventions import ops
from interventions.frame import Frame
from interventions.job import Job
from interventions.scoring import measure
from interventions.settings import Settings
from interventions.tap import Tap
from interventions.trees import digest

_FEWEST_BYTES_REMEMBERED = 256


def of(job: Job, frame: Frame) -> dict[str, Any]:
    """Returns the fields of a job's fingerprint, as JSON values."""
    program, layout = job.program, job.layout
    references = None if job.references is None else job.examples.take(job.references)
    return {
        "weights": digest(job.shared.model),
        "architecture": _architecture(job),
        "data": digest([job.examples.take(np.arange(job.examples.count)), references]),
        "edits": hashed(_edits(job, frame)),
        "metrics": _metrics(job),
        "records": hashed(_records(job)),
        "seed": int(job.shared.seed),
        "dtype": layout.dtype,
        "precision": program.precision,
        "steps": program.steps,
        "by_step": program.by_step,
        "halt": program.halt,
        "shard": "/".join(map(str, job.shard)),
    }


def hashed(parts: Any) -> str:
    """Returns the SHA-256 of some JSON values, one after another."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(json.dumps(part).encode())
    return hasher.hexdigest()


def known_as(name: str) -> Callable[[Any], Any]:
    """Gives one of our functions its fingerprint. Change it when the function's values change."""

    def mark(function: Any) -> Any:
        function.fingerprint = name
        return function

    return mark


def of_function(function: Any, *arguments: Any, call: Callable[..., Any] | None = None) -> str:
    """Returns the fingerprint of a function, or of `call`, which calls it, on such arguments."""
    # `functools.wraps` copies the attribute to a function that may do something else.
    if (name := getattr(function, "fingerprint", None)) and not hasattr(function, "__wrapped__"):
        return name
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), arguments
    )
    # A new function each time, since JAX would not trace a known one again if its globals changed.
    traced = jax.jit(lambda *arguments: (call or function)(*arguments)).trace(*shapes)
    return hashed([traced.lower(lowering_platforms=("cpu",)).as_text()])


def output_of(job: Job) -> Any:
    """Returns the shapes of the model's output for one example."""
    return jax.eval_shape(_output, job.shared.model, job.examples.take(0))


def _output(model: Any, example: Any) -> Any:
    return model.readout(model.init(example), example, Tap())


def _architecture(job: Job) -> str:
    model = job.shared.model
    if isinstance(config := getattr(model, "config", None), Settings):
        wiring = config.model_dump(mode="json", exclude={"dtype"}, exclude_defaults=True)
        return hashed([type(model).__name__, wiring])

    def run(model: Any, example: Any, step: Any) -> Any:
        tap = Tap(lambda site, x, at: (x, {site: x}), {job.layout.step_axis: step})
        output = model.readout(model.step(model.init(example), example, step, tap), example, tap)
        return output, tap.kept, model.halts(output) if job.program.halt else None

    return of_function(run, model, job.examples.take(0), np.int32(0))


def _metrics(job: Job) -> str | None:
    if (metrics := job.program.metrics) is None:
        return None
    output = output_of(job)
    others = [output] * (1 + (job.references is not None))
    call = functools.partial(measure, metrics)
    return of_function(metrics, output, job.examples.take(0), *others, call=call)


def _edits(job: Job, frame: Frame) -> Iterator[Any]:
    remembered: dict[int, tuple[Any, str]] = {}

    def short(x: Any) -> Any:
        if x is None or np.isscalar(x):
            return repr(np.asarray(x).item())
        if x.nbytes < _FEWEST_BYTES_REMEMBERED:
            return np.asarray(x).tobytes().hex()
        if id(x) not in remembered:
            remembered[id(x)] = x, digest(x)
        return remembered[id(x)][1]

    yield digest(job.examples.donors_apart())
    for usage in job.plan.usages:
        slot, op = usage.slot, usage.first.op
        keep = slot.source and slot.source.keep
        yield slot.site, slot.rank, type(op).__name__, slot.leaves, slot.run
        yield keep and (keep.site, keep.mean)
        if isinstance(op, ops.Apply):
            context = ops.Context(None, None)  # type: ignore[arg-type]
            x = job.layout.operand(slot.site)
            yield of_function(op.fn, op, x, call=lambda op, x, context=context: op(x, context))
        for number, bound in usage.bound.items():
            arrays = [*jax.tree.leaves(bound.op), *bound.masks.values(), bound.donors, bound.reads]
            yield number, bound.source_step, bound.under, list(map(short, arrays))
    yield frame.grid
    for name, labels in frame.coords.items():
        if set(labels.dims) <= set(frame.grid):
            yield name, labels.values.tolist()


def _records(job: Job) -> Iterator[Any]:
    positions = job.examples.positions
    selections = [each.indices for each in positions.recorded] if positions else []
    for recording in job.program.recordings:
        keep = recording.keep
        yield recording.name, recording.loops, recording.coords, keep.site, keep.picks, keep.mean
        yield [(axis, digest(selections[number])) for axis, number in keep.ragged]
        if keep.fn:
            x = job.layout.activations[keep.site]
            yield of_function(keep, x, [each[0] for each in selections], job.shared.model)
