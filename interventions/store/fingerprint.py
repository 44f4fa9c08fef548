"""A sweep's fingerprint: a digest of each thing that decides its results.

A folder resumes, and shards merge, only if their fingerprints are equal. So the fingerprint of a
given sweep may never change, unless its numbers do.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from interventions.language.by_example import PerExample
from interventions.planning.columns import LongMask
from interventions.planning.job import Job
from interventions.planning.labels import coordinates_of
from interventions.planning.plan import SlotPlan
from interventions.results.frame import Frame
from interventions.running.program import UNEDITED, Slot
from interventions.store.corrections import WIDE_SCORES
from interventions.store.functions import OPAQUE
from interventions.store.trees import digest

# Fields that only some fingerprints have. The second is random, so that nothing ever matches it.
CORRECTIONS, ONE_RUN = "corrections", "callbacks"
OPAQUE_CODE = "There is no telling whether a callback, or a custom_vmap rule, has changed."
_FEWEST_BYTES_DIGESTED, _ROWS_AT_ONCE = 256, 4096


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
        "edits": _edits(job, frame),
        "metrics": _fingerprint_in(program, "metrics"),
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
    names = [_fingerprint_in(holder, "fn") for holder in (*ops, *program.captures)]
    names += [program.architecture, _fingerprint_in(program, "metrics")]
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


def _edits(job: Job, frame: Frame) -> str:
    """Returns the SHA-256 of every slot, its inputs in each condition, and the conditions' labels.

    Labels of the user's own are left out, as they change no number.
    """
    hasher = hashlib.sha256()

    def add(*parts: Any) -> None:
        hasher.update("".join(map(json.dumps, parts)).encode())

    add(digest(job.examples.donors_apart()))
    for slot_plan in job.plan.slot_plans:
        add(*_described(slot_plan.slot))
        for text in _rows_as_json(slot_plan):
            hasher.update(text.encode())
    add(frame.grid)
    coords = frame.coords
    if any(part.edit.labels for part in job.grid.parts):
        coords = coordinates_of(job.grid, job.layout, custom=False)
    for name, labels in coords.items():
        if set(labels.dims) <= set(frame.grid):
            add((name, labels.values.tolist()))
    if job.plan.baseline != UNEDITED:
        add(("baseline", job.plan.baseline))
    return hasher.hexdigest()


def _described(slot: Slot) -> Iterator[Any]:
    """Yields what a slot does, as JSON values."""
    capture = slot.source and slot.source.capture
    yield slot.site, slot.rank, slot.kind.__name__, slot.leaves, slot.run
    yield capture and (capture.site, capture.mean)
    yield from slot.joint
    if capture and capture.first_and_rest:
        yield "first and rest"
    if slot.source and (over := slot.source.over):
        yield over.start, over.stop
    yield _fingerprint_in(slot.structure.unflatten([None] * len(slot.leaves)), "fn")


def _rows_as_json(slot_plan: SlotPlan) -> Iterator[str]:
    """Yields `[condition, source step, under, [arrays]]` for each row of a slot, in long strings.

    Stored sweeps are recognised by this text, so it must stay just as `json.dumps` writes it. Each
    value is put into words only once.
    """
    arrays = [*slot_plan.leaves, *slot_plan.masks.values()]
    arrays += [slot_plan.donor, slot_plan.source_positions]
    steps = slot_plan.source_step.map(lambda step: json.dumps(np.asarray(step).tolist()), axes=0)
    columns = [steps, *(column.map(_as_json, axes=0) for column in arrays)]
    texts = [np.array(column.values, object) for column in columns]
    template = f"[%d, %s, %s, [{', '.join(['%s'] * len(arrays))}]]"
    users = slot_plan.conditions
    for first in range(0, len(users), _ROWS_AT_ONCE):
        conditions = users[first : first + _ROWS_AT_ONCE]
        rows = slot_plan.row_of[conditions]
        step, *others = (
            text[column.index[rows]].tolist() for text, column in zip(texts, columns, strict=True)
        )
        unders = ["null"] * len(rows) if slot_plan.under is None else slot_plan.under[rows].tolist()
        fields = zip(conditions.tolist(), step, unders, *others, strict=True)
        yield "".join(map(template.__mod__, fields))


def _as_json(x: Any) -> str:
    """Returns a number as text, a small array as its bytes in hex, and a large one as a digest."""
    if x is None or type(x) in (float, int):
        return f'"{x!r}"'
    if isinstance(x, PerExample):
        return f'["per example", {_as_json(x.array)}]'
    if isinstance(x, LongMask):
        x = np.asarray(x)
    if not isinstance(x, np.ndarray) and np.isscalar(x):
        return json.dumps(repr(np.asarray(x).item()))
    return f'"{np.asarray(x).tobytes().hex() if x.nbytes < _FEWEST_BYTES_DIGESTED else digest(x)}"'


def _records(job: Job) -> Iterator[Any]:
    """Yields what each record keeps, as JSON values."""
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
        yield _fingerprint_in(capture, "fn")
        yield from ((axis, digest(selections[n])) for axis, n in recording.ragged_loops)


def _fingerprint_in(holder: Any, attribute: str) -> str | None:
    """Returns the fingerprint of the function in an object's attribute, if it has one."""
    return getattr(getattr(holder, attribute, None), "fingerprint", None)
