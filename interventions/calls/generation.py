"""`continue_sequences`: the engine's part of generation. It knows nothing of text."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from interventions.errors import InputError
from interventions.language.records import Recording
from interventions.planning.job import Job
from interventions.planning.positions import RAGGED
from interventions.running.driver import Progress, drive
from interventions.running.generation.worker import DRAW, Generator, Writing
from interventions.running.limits import obstacle
from interventions.running.program import UNEDITED
from interventions.store import Out

_MASKED_AT_ONCE = 1 << 20


def continue_sequences(
    job: Job,
    writing: Writing,
    recordings: Sequence[Recording],
    out: Out,
    progress: Progress | None,
    options: dict[str, Any],
) -> xr.Dataset:
    """Writes after each prompt of a job, unedited and under each condition.

    Args:
        job: For a causal model, with room after each prompt for the tokens to come.
        writing: How to choose those.
        recordings: From `resolve_all`. One that reaches past the prompts gets a `draw` axis.
        out: As for `sweep`.
        progress: As for `sweep`.
        options: JSON values for all in `writing` that decides the results.

    Returns:
        `tokens` and their `log_probs` over `draw` and `at_token`, and the records.
    """
    recordings = tuple(_by_draw(job, found, writing.samples) for found in recordings)
    job = dataclasses.replace(job, program=dataclasses.replace(job.program, recordings=recordings))
    if need := obstacle("generation", job):
        raise InputError(f"generate cannot take {need.value}. Use sweep.")
    _require_sources_in_prompts(job)
    result = drive(
        job,
        lambda job: Generator(job, writing),
        out=out,
        progress=progress,
        attrs={},
        options=options,
    )
    return result.rename({f"at_{DRAW}": DRAW})


def _by_draw(job: Job, recording: Recording, samples: int) -> Recording:
    """Gives a record an axis of draws, if it selects any token that is to be written."""
    positions: Any = job.examples.positions
    capture, ours = recording.capture, slice(positions.count)
    axes = job.layout.sites[capture.site].axes
    late = [
        axis
        for axis, number in capture.ragged
        if axes[axis] in RAGGED
        and (job.layout.recorded[number].indices[ours] >= positions.lengths[ours, None]).any()
    ]
    if not late:
        return recording
    left = [axis for axis, pick in enumerate(capture.picks) if not isinstance(pick, int)]
    averaged = {left[place] for place in capture.mean}
    if capture.fn and not capture.decoded and not averaged >= set(late):
        raise InputError(
            f"The fn of the record {recording.name!r} would get generated tokens, whose number is "
            "not known when it compiles. Average them with mean=, or apply it to the result."
        )
    return dataclasses.replace(recording, coords=((DRAW, tuple(range(samples))), *recording.coords))


def _require_sources_in_prompts(job: Job) -> None:
    """Refuses edits that read another run at tokens that have not been written yet."""
    positions: Any = job.examples.positions
    count, every = positions.count, np.arange(len(job.plan.starts))
    here, grid = np.arange(positions.size), len(job.grid.conditions)
    for slot_plan in job.plan.slot_plans:
        site = job.layout.sites[slot_plan.slot.site]
        if slot_plan.slot.run not in ("donor", "edited"):
            continue
        users = every[slot_plan.on(every)]
        size = max(_MASKED_AT_ONCE // (count * positions.size), 1)
        for some in np.split(users, range(size, len(users), size)):
            conditions, examples = np.repeat(some, count), np.tile(np.arange(count), len(some))
            beyond = here >= positions.lengths[examples, None]
            if "position" in site.axes:
                writes = slot_plan.mask("position", conditions, examples)
                # A run that is read `under=` ends with its prompt.
                is_under = (conditions >= grid) & (conditions != job.plan.baseline)
                writes = writes & ~(beyond & is_under[:, None])
            else:
                writes = beyond
            donors = slot_plan.donors(conditions, examples)
            reads_late = slot_plan.reads(conditions, examples) >= positions.lengths[donors, None]
            if (wrong := (writes & (beyond | reads_late)).any(1)).any():
                raise InputError(
                    f"{_named(job, int(conditions[wrong.argmax()]))} needs a donor's value of "
                    f"{slot_plan.slot.site!r} for tokens that are yet to be generated. Select "
                    "positions in the prompt, such as position='prompt' or -1."
                )


def _named(job: Job, condition: int) -> str:
    if condition >= len(job.grid.conditions):
        return "An edit given as under=" if condition != job.plan.baseline else "The baseline"
    terms = ", ".join(map(repr, job.grid.conditions[condition].terms))
    return terms if job.plan.baseline == UNEDITED else f"{terms}, or the baseline,"
