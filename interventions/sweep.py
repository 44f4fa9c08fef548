"""`sweep`: run a model on examples under every condition of some edits."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import xarray as xr

from interventions import records
from interventions.edits import Edit
from interventions.errors import InputError
from interventions.job import prepare
from interventions.packed.runner import PackedRunner, can_pack
from interventions.records import Metrics, Record
from interventions.results import Results
from interventions.runner import Runner
from interventions.sites import Model


def sweep(
    model: Model,
    data: Any,
    edits: Edit | Sequence[Edit] | None = None,
    *,
    record: str | Record | Sequence[str | Record] = (),
    metrics: Metrics | None = None,
    reference: Any = None,
    steps: int | None = None,
    by_step: bool = False,
    halt: bool = False,
    seed: int = 0,
    precision: str = "highest",
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> xr.Dataset:
    """Runs every example unedited and under every condition, in one compiled program.

    Each condition starts from the unedited run at the first step that it edits. Everything
    is checked before anything is compiled.

    Args:
        model: Anything with `init`, `step`, `readout`, `sites` and `num_steps`.
        data: Arrays with a leading example axis, such as `sudoku.Puzzles`; or prompts.
        edits: One edit, whose `each` arguments become dimensions of the result; or a list,
            whose conditions lie along `condition`; or None to run unedited.
        record: Sites to keep, by name or as `record(...)`.
        metrics: `fn(output, example, unedited_output)`, returning a dict of arrays for one
            example. By default `data.metrics`.
        reference: Examples to compare with, given like a donor. They run unedited, are scored
            as `reference_<name>`, and their output is a fourth argument to `metrics`.
        steps: How many steps to run. By default the model's own number.
        by_step: Also score the output after every step, as `<metric>_by_step` (or `_by_layer`).
        halt: Score the first step at which the model halts, and add `steps_run`.
        seed: For `noise` and `resample`.
        precision: Of float32 matrix products. Accelerators are faster below "highest".
        lanes: Rows that each device runs at once. By default, chosen from its memory.
        devices: By default, all local devices.
        progress: Called with the work done and the total.

    Returns:
        Each metric and record over `example` and the conditions, and its unedited value
        over `example` as `baseline_<name>`.
    """
    job = prepare(
        model,
        data,
        edits,
        seed=seed,
        precision=precision,
        lanes=lanes,
        devices=devices,
        steps=steps,
        halt=halt,
        reference=reference,
    )
    requests = [record] if isinstance(record, str | Record) else record
    recordings = tuple(records.resolve(request, job.layout) for request in requests)
    own = getattr(data, "metrics", None)
    if not (metrics or own or recordings):
        raise InputError("There is nothing to measure. Pass metrics=, record=, or both.")
    if hasattr(reference, "metrics") and reference.metrics != own:
        raise InputError("The reference must be scored like the data: give both their answers.")
    program = dataclasses.replace(
        job.program, recordings=recordings, metrics=metrics or own, by_step=by_step
    )
    job = dataclasses.replace(job, program=program)

    runner = PackedRunner(job) if can_pack(job) else Runner(job)
    results = Results(job, runner.score_shapes)
    for rows in runner.run(counter(progress, runner.work)):
        results.add(rows)
    packed = isinstance(runner, PackedRunner)
    return results.dataset({**job.describe(runner.lanes), "halt": int(halt), "packed": int(packed)})


def counter(progress: Callable[[int, int], None] | None, total: int) -> Callable[[int], None]:
    """Returns a function that adds up work as it is done, and reports it to `progress`."""
    done = 0

    def advance(work: int) -> None:
        nonlocal done
        done += int(work)
        if progress:
            progress(done, total)

    return advance
