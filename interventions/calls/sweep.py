"""`sweep`: run a model on examples under every condition of some edits."""

import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
import xarray as xr

from interventions import attention
from interventions.calls.by_model import estimate_over_models, over_models
from interventions.devices import budget, cards, roofline
from interventions.devices.meshes import bytes_on_a_device, on_virtual_devices
from interventions.errors import InputError
from interventions.language.edits import Edit
from interventions.language.records import Metrics, Record
from interventions.planning.costs import Estimate, step_flops
from interventions.planning.job import Job, prepare
from interventions.planning.recordings import resolve_all
from interventions.results.frame import Frame
from interventions.running.driver import Progress, drive
from interventions.running.limits import obstacle
from interventions.running.packs.worker import PackedRunner, can_pack
from interventions.running.rows.worker import Runner
from interventions.running.scoring import measure
from interventions.sites import Model
from interventions.store.folders import CHUNKS, Out, folder_of
from interventions.store.functions import keyed, traced
from interventions.store.identity import is_built_in
from interventions.store.journal import disk_needed, streams_to

# The keywords of every kind of run, for functions that take them among their selectors.
RUN_OPTIONS = ("steps", "seed", "precision", "lanes", "devices", "progress", "out")
_MANY_CONDITIONS, _MANY_ROWS = 10_000, 1_000_000


@over_models
def sweep(
    model: Model,
    data: Any,
    edits: Edit | Sequence[Edit] | None = None,
    *,
    record: str | Record | Sequence[str | Record] = (),
    metrics: Metrics | Literal[False] | None = None,
    baseline: Edit | None = None,
    reference: Any = None,
    steps: int | None = None,
    by_step: bool = False,
    halt: bool = False,
    seed: int = 0,
    precision: str = "highest",
    pack: bool = True,
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Progress | None = None,
    out: Out = None,
    shard: tuple[int, int] = (0, 1),
) -> xr.Dataset:
    """Runs every example unedited and under every condition, in one compiled program.

    Each condition starts from the unedited run at the first step that it edits. Everything
    is checked before anything is compiled.

    Args:
        model: Anything with `init`, `step`, `readout`, `sites` and `num_steps`. A list or a dict
            of models adds the dimension `model`.
        data: Arrays with a leading example axis, such as `sudoku.Puzzles`; or prompts.
        edits: One edit, whose `each` arguments become dimensions of the result; or a list,
            whose conditions lie along `condition`; or None to run unedited.
        record: Sites to keep, by name or as `record(...)`.
        metrics: `fn(output, example, unedited_output)`, returning a dict of arrays for one
            example. By default `data.metrics`. False measures nothing, and only records.
        baseline: An edit that every condition goes on from, such as the noise of causal tracing.
            `baseline_<name>` and the metrics' third argument are then of the run under it alone.
            Donors, means, references and what `restore` restores stay unedited.
        reference: Examples to compare with, given like a donor. They run unedited, are scored
            as `reference_<name>`, and their output is a fourth argument to `metrics`.
        steps: How many steps to run. By default the model's own number.
        by_step: Also score the output after every step, as `<metric>_by_step` (or `_by_layer`).
        halt: Score the first step at which the model halts, and add `steps_run`.
        seed: For `noise` and `resample`.
        precision: Of float32 matrix products. Accelerators are faster below "highest".
        pack: False runs prompts whole, even tokens that no edit can change. It is slower, and
            serves as a check.
        lanes: Rows that each device runs at once. By default, chosen from its memory.
        devices: By default, those that the weights are split over, or else all local devices.
        progress: Called with the work done and the total.
        out: A folder for finished chunks and streamed records. The same call resumes from it.
        shard: `(i, n)` runs only part i, from 0, of n. `merge` joins their folders.

    Returns:
        Each metric and record over `example` and the conditions, and its unedited value
        over `example` as `baseline_<name>`.
    """
    options: dict[str, Any] = {"steps": steps, "halt": halt, "seed": seed, "precision": precision}
    options |= {"lanes": lanes, "devices": devices, "reference": reference, "shard": shard}
    job = _job(model, data, edits, record, metrics, by_step, out, baseline=baseline, **options)
    packed = pack and can_pack(job)
    kernel = job.program.kernel.name if job.program.kernel else "plain"
    attrs: dict[str, Any] = {"halt": int(halt), "packed": int(packed), "attention": kernel}
    if pack and not packed and job.program.positions and (need := obstacle("packs", job)):
        attrs["not_packed_because_of"] = need.value
    attrs |= {"unit": unit} if isinstance(unit := getattr(data, "unit", None), str) else {}
    return drive(job, PackedRunner if packed else Runner, out=out, progress=progress, attrs=attrs)


@estimate_over_models
def estimate(
    model: Model,
    data: Any,
    edits: Edit | Sequence[Edit] | None = None,
    *,
    record: str | Record | Sequence[str | Record] = (),
    metrics: Metrics | Literal[False] | None = None,
    by_step: bool = False,
    pack: bool = True,
    out: Out = None,
    device: str | None = None,
    count: int | None = None,
    memory: int | None = None,
    compile: bool = True,
    **options: Any,
) -> Estimate:
    """Checks a sweep and says what it will cost. It runs nothing, and writes nothing.

    The model may be an outline, with no values in its weights. The arguments are those of `sweep`,
    and also:

    Args:
        device: "h100" compiles for that card, which need not be here, and models the least time
            that the sweep could take on it. It needs the extra `h100`.
        count: How many such cards. By default one, or as many as the weights are split over.
        memory: Plans for accelerators on which JAX may use this many bytes.
        compile: False is quicker, and leaves out the program's memory and the time.
    """
    options = {"seed": 0, "precision": "highest", "lanes": None, "devices": None, **options}
    if device is not None:
        if options["devices"]:
            raise InputError("Give device= or devices=, not both. count= is the number of cards.")
        model, options["devices"] = on_virtual_devices(model, device, count)
    elif count is not None:
        raise InputError('count= is a number of cards, and needs their kind: device="h100".')
    job = _job(model, data, edits, record, metrics, by_step, out, memory=memory, **options)
    worker = PackedRunner(job) if pack and can_pack(job) else Runner(job)
    frame, wanted = Frame.of(job, worker.score_shapes, streams=streams_to(out)), job.wanted()
    card, device_memory, time_bound = cards.card_of(job.program.mesh.devices.flat[0]), None, None
    if compile:
        with cards.not_caching() if card else contextlib.nullcontext():
            device_memory = worker.device_memory()
            time_bound = roofline.time_bound(worker.calls(), card) if card else None
    return Estimate(
        examples=len(job.own),
        conditions=len(job.plan.order),
        rows=int(np.count_nonzero(wanted)),
        flops=round(worker.steps_computed * step_flops(job)),
        mesh=(job.copies, job.program.mesh.size // job.copies),
        lanes=worker.sizes[0],
        weights=bytes_on_a_device(model, job.program.mesh),
        device_memory=device_memory,
        available=job.device_budget.memory,
        host_memory=budget.in_memory(frame.fields, wanted.size),
        disk=0 if out is None else disk_needed(frame, wanted),
        time_bound=time_bound,
    )


def _job(
    model: Model,
    data: Any,
    edits: Edit | Sequence[Edit] | None,
    record: str | Record | Sequence[str | Record],
    metrics: Metrics | Literal[False] | None,
    by_step: bool,
    out: Out,
    **options: Any,
) -> Job:
    """Returns a job that measures and records."""

    def admit(examples: int, conditions: int) -> None:
        """Sizes a large sweep's results from an unedited run's, since planning it takes long."""
        if conditions > _MANY_CONDITIONS or examples * conditions > _MANY_ROWS:
            bare = _job(
                model, data, None, record, metrics, by_step, out, **options | {"shard": (0, 1)}
            )
            frame = Frame.of(bare, Runner(bare).score_shapes, streams=streams_to(out))
            rows = examples * (conditions + len(frame.unedited))
            budget.require_memory(budget.in_memory(frame.fields, rows))
            if (folder := folder_of(out)) and not (folder / CHUNKS).exists():
                rows //= options.get("shard", (0, 1))[1]
                budget.require_disk(budget.on_disk(frame.fields, rows, rows), folder)

    if not (metrics is None or metrics is False or callable(metrics)):
        raise InputError(
            f"metrics is a function of (output, example, unedited), not {metrics!r}. Leave it out "
            "for the standard ones."
        )
    job = prepare(model, data, edits, admit=admit if edits else None, **options)
    recordings = resolve_all(record, job)
    own, reference = getattr(data, "metrics", None), options.get("reference")
    chosen = _no_scores if metrics is False else metrics or own
    if not (recordings or (chosen and metrics is not False)):
        raise InputError("There is nothing to measure. Pass metrics=, record=, or both.")
    if reference is not None and getattr(reference, "metrics", own) != own:
        raise InputError("The reference must be scored like the data: give both their answers.")
    kernel = attention.kernel_for(
        job.program.mesh, job.layout.dtype, masked=bool(job.program.positions)
    )
    program = dataclasses.replace(
        job.program,
        recordings=recordings,
        metrics=_keyed_metrics(chosen, job),
        by_step=by_step,
        kernel=kernel,
    )
    if is_built_in(model) and all(job.layout.sites[site].loops for site in program.watched):
        program = dataclasses.replace(program, condense=getattr(chosen, "condense", None))
    return dataclasses.replace(job, program=program)


def _no_scores(*outputs: Any) -> dict[str, Any]:
    return {}


def _keyed_metrics(metrics: Metrics | None, job: Job) -> Metrics | None:
    def trace() -> str:
        output, *others = [job.output()] * (2 + (job.references is not None))
        return traced(functools.partial(measure, metrics), output, job.examples.take(0), *others)

    return keyed(metrics, trace) if metrics else None
