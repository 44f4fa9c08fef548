"""Names all that decides a sweep's results, so that other work is never taken for it."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from interventions.language.by_example import PerExample
from interventions.planning.job import Job
from interventions.results.frame import Frame, labels_of
from interventions.running.program import UNEDITED
from interventions.store.corrections import WIDE_SCORES
from interventions.store.functions import OPAQUE
from interventions.store.trees import digest

# Fields that only some fingerprints have. The second is random, so that nothing ever matches it.
CORRECTIONS, ONE_RUN = "corrections", "callbacks"
OPAQUE_CODE = "There is no telling whether a callback, or a custom_vmap rule, has changed."
_FEWEST_BYTES_REMEMBERED = 256


def of(job: Job, frame: Frame) -> dict[str, Any]:
    """Returns the fields of a job's fingerprint, as JSON values."""
    program, layout = job.program, job.layout
    references = None if job.references is None else job.examples.take(job.references)
    corrections = set(layout.positions.corrections) if layout.positions else set()
    if layout.positions and layout.dtype != "float32":
        corrections.add(WIDE_SCORES)
    return {
        **({CORRECTIONS: "; ".join(sorted(corrections))} if corrections else {}),
        "weights": digest(job.shared.model),
        "architecture": program.architecture,
        "data": digest([job.examples.take(np.arange(job.examples.count)), references]),
        **({"fields": digest(labels)} if (labels := job.examples.labels(())) else {}),
        "edits": hashed(_edits(job, frame)),
        "metrics": _name(program, "metrics"),
        "records": hashed(_records(job)),
        "seed": int(job.shared.seed),
        "dtype": layout.dtype,
        "precision": program.precision,
        "steps": int(program.steps),
        "by_step": bool(program.by_step),
        "halt": bool(program.halt),
        "shard": "/".join(map(str, job.shard)),
    }


def is_opaque(job: Job, *others: Any) -> bool:
    """Says whether a job runs code that no fingerprint can cover. `others` are more of those."""
    program = job.program
    ops = [slot.structure.unflatten([None] * len(slot.leaves)) for slot in program.slots]
    names = [_name(holder, "fn") for holder in (*ops, *program.captures)]
    names += [program.architecture, _name(program, "metrics")]
    return any(str(name).startswith(OPAQUE) for name in (*names, *others))


def explained(differing: Sequence[str], ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Returns a sentence on why two fingerprints differ, where a field's name does not say."""
    if ONE_RUN in differing:
        return f" {OPAQUE_CODE} So a run that has one is never resumed."
    if CORRECTIONS in ours and CORRECTIONS not in theirs:
        return (
            f" If scanlens 0.1.0 began it, its rows cannot be mixed with new ones, since now "
            f"{ours[CORRECTIONS]}. open_results still reads them."
        )
    return ""


def hashed(parts: Any) -> str:
    """Returns the SHA-256 of some JSON values, one after another."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(json.dumps(part).encode())
    return hasher.hexdigest()


def _edits(job: Job, frame: Frame) -> Iterator[Any]:
    remembered: dict[int, tuple[Any, str]] = {}

    def short(x: Any) -> Any:
        if isinstance(x, PerExample):
            return ["per example", short(x.array)]
        if x is None or np.isscalar(x):
            return repr(np.asarray(x).item())
        if x.nbytes < _FEWEST_BYTES_REMEMBERED:
            return np.asarray(x).tobytes().hex()
        if id(x) not in remembered:
            remembered[id(x)] = x, digest(x)
        return remembered[id(x)][1]

    yield digest(job.examples.donors_apart())
    for slot_plan in job.plan.slot_plans:
        slot, op = slot_plan.slot, slot_plan.first.op
        capture = slot.source and slot.source.capture
        yield slot.site, slot.rank, type(op).__name__, slot.leaves, slot.run
        yield capture and (capture.site, capture.mean)
        yield from slot.joint
        if capture and capture.first_and_rest:
            yield "first and rest"
        if slot.source and (over := slot.source.over):
            yield over.start, over.stop
        yield _name(slot.structure.unflatten([None] * len(slot.leaves)), "fn")
        for number, bound in slot_plan.bound.items():
            arrays = [*jax.tree.leaves(bound.op), *bound.masks.values(), bound.donors, bound.reads]
            step = np.asarray(bound.source_step).tolist()
            yield number, step, bound.under, list(map(short, arrays))
    yield frame.grid
    for name, labels in labels_of(job.grid, job.layout, custom=False).items():
        yield name, labels.values.tolist()
    if job.plan.baseline != UNEDITED:
        yield "baseline", job.plan.baseline


def _records(job: Job) -> Iterator[Any]:
    selections = [selection.indices for selection in job.layout.recorded]
    for recording in job.program.recordings:
        capture = recording.capture
        yield (
            recording.name,
            recording.loops,
            recording.coords,
            capture.site,
            capture.picks,
            capture.mean,
        )
        yield [(axis, digest(selections[number])) for axis, number in capture.ragged]
        yield _name(capture, "fn")
        yield from ((axis, digest(selections[n])) for axis, n in recording.ragged_loops)


def _name(holder: Any, function: str) -> str | None:
    return getattr(getattr(holder, function, None), "fingerprint", None)
