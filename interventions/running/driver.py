"""Runs a job to its end: restores what is stored, runs the rest, and stores that as it comes."""

import contextlib
import json
import re
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import jax
import numpy as np
import xarray as xr
from jaxtyping import Bool

from interventions.devices import budget, hosts
from interventions.errors import InputError
from interventions.planning.job import Job
from interventions.results.dataset import Piece, Results
from interventions.results.frame import Frame
from interventions.running.program import UNEDITED, Rows, Scores
from interventions.store import Out, fingerprint, journal, streams

Todo = Bool[np.ndarray, "example column"]
Progress = Callable[[int, int], None]


class Worker(Protocol):
    """One way to run a job. Making one only traces; nothing runs before `launch`.

    `work` is its total cost, in any unit.
    """

    score_shapes: Scores
    work: int

    @property
    def sizes(self) -> tuple[int, ...]:
        """What decides its use of device memory. The first is its lanes."""

    def launch(self, todo: Todo) -> Iterator[tuple[Any, int]]:
        """Starts the chunks that hold rows to do, and yields each one's outputs and its cost.

        An example's unedited rows come no later than its others. A chunk that is skipped
        yields None.
        """

    def rows(self, outputs: Any) -> Iterator[Rows]:
        """Returns the rows in a chunk's outputs, once those are on the host."""


class _OutOfMemoryError(Exception):
    """Some device could not hold a chunk."""


def drive(
    job: Job,
    start: Callable[[Job], Worker],
    *,
    out: Out,
    progress: Progress | None,
    attrs: Mapping[str, Any],
    options: dict[str, Any] | None = None,
) -> xr.Dataset:
    """Returns a job's results.

    Args:
        job: What to run.
        start: Makes its worker.
        out: Where to store finished chunks.
        progress: Called with the work done and the total.
        attrs: For the result.
        options: All that decides the results and is not in the job.
    """
    worker = start(job)
    frame = Frame.of(job, worker.score_shapes, streams=journal.streams_to(out))
    budget.require_memory(budget.in_memory(frame.fields, frame.rows[0] * frame.rows[1]))
    # A call over several models first checks each, and ends here before anything runs.
    if before_running := getattr(progress, "before_running", None):
        before_running(job, frame)
    results, wanted = Results(frame), job.wanted()
    identity = (
        fingerprint.of(job, frame) | (options or {}) if out is not None or job.hosts.several else {}
    )
    job.hosts.require_same({**identity, "lanes": worker.sizes})
    if fingerprint.is_opaque(job, *(options or {}).values()):
        if job.shard[1] > 1:
            raise InputError(f"{fingerprint.OPAQUE_CODE} So its shards could not be merged.")
        identity[fingerprint.ONE_RUN] = uuid.uuid4().hex
    with journal.opened(out, identity, results, wanted, job.hosts) as stored:
        if stored.halvings:
            worker = start(job := job.halved(stored.halvings))
        todo = _with_unedited(wanted & ~results.done | stored.damaged, frame)
        if progress and not todo.any():
            progress(worker.work, worker.work)
        while todo.any():
            results.attrs = _noting_earlier({**job.describe(worker.sizes[0]), **attrs}, results)
            try:
                for piece in _pieces(job, worker, todo, progress):
                    if len((piece := piece.only(todo[piece.examples, piece.columns])).examples):
                        stored.add(streams.blanked(piece, frame), job.device_budget.halvings)
                        todo[piece.examples, piece.columns] = False
                # Anything left was dropped because its baseline came out differently.
                todo = wanted & ~results.done
                continue
            except _OutOfMemoryError as error:
                cause = str(error)
            # Outside the handler, whose traceback holds on to the device's buffers.
            stored.commit()
            job, worker = _smaller(job, start, worker.sizes, cause)
            todo = _with_unedited(wanted & ~results.done | todo, frame)
        stored.commit()
        return results.dataset(stored.streamed())


def _with_unedited(todo: Todo, frame: Frame) -> Todo:
    """Adds the unedited rows of each unfinished example, to see that they come out the same."""
    todo[todo.any(1), frame.conditions :] = True
    return todo


def _noting_earlier(attrs: dict[str, Any], results: Results) -> dict[str, Any]:
    """Adds the lanes and devices that the stored rows ran with, if those were others."""
    runs = json.loads(results.attrs.get("earlier", "[]"))
    if results.done.any():
        runs += [f"{run['lanes']} lanes on {run['devices']}" for run in (results.attrs, attrs)]
    others = [run for run in dict.fromkeys(runs) if run != runs[-1]]
    return attrs | ({"earlier": json.dumps(others)} if others else {})


def _smaller(
    job: Job, start: Callable[[Job], Worker], sizes: tuple[int, ...], cause: str
) -> tuple[Job, Worker]:
    job = job.halved(job.device_budget.halvings + 1)
    if (worker := start(job)).sizes == sizes:
        raise InputError(
            "A device ran out of memory with the smallest chunks. Record less, shorten prompts, "
            f"or split the weights over more devices.\n{cause}"
        )
    warnings.warn("A device ran out of memory. Going on with smaller chunks.", stacklevel=4)
    return job, worker


def _pieces(job: Job, worker: Worker, todo: Todo, progress: Progress | None) -> Iterator[Piece]:
    done = 0
    for outputs, work in _one_behind(worker.launch(todo), job.hosts):
        for rows in () if outputs is None else worker.rows(outputs):
            yield _checked(rows, job)
        done += int(work)
        if progress:
            progress(done, worker.work)


def _one_behind(launched: Iterator[tuple[Any, int]], group: hosts.Hosts) -> Iterator[Any]:
    """Yields each chunk's outputs, on the host, while the devices run the next chunk.

    Several processes fetch a chunk before they launch the next. They exchange it through the
    devices, where the exchange would otherwise wait for that next chunk to end.
    """
    causes: list[str] = []

    def fetched(chunk: Any) -> Any:
        with _noting_out_of_memory(causes):
            jax.block_until_ready(chunk)
        if group.any(bool(causes)):
            raise _OutOfMemoryError(causes[0] if causes else "")
        return hosts.fetch(chunk)

    running: Any = None
    while True:
        finished = fetched(running) if group.several else None
        newest, skipped = None, 0
        with _noting_out_of_memory(causes):
            for outputs, work in launched:
                if outputs is not None:
                    newest = outputs, work
                    break
                skipped += work
        if not group.several:
            finished = fetched(running)
        if finished:
            yield finished
        if skipped:
            yield None, skipped
        if not (running := newest):
            break
    # The processes must still agree that the last launch did not fail in one of them.
    fetched(None)


@contextlib.contextmanager
def _noting_out_of_memory(causes: list[str]) -> Iterator[None]:
    """Adds a lack of memory to `causes` in place of raising it, so that all processes can agree."""
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        if not re.search("RESOURCE_EXHAUSTED|Out of memory|MemoryError", cause):
            raise
        causes.append(cause)


def _checked(rows: Rows, job: Job) -> Piece:
    count, scores = len(rows.examples), rows.scores
    if len(broken := np.flatnonzero(~scores.sound[:count])):
        run = "with no edit"
        if rows.conditions[broken[0]] == UNEDITED != job.plan.baseline:
            run = "under the baseline's edit"
        if (condition := rows.conditions[broken[0]]) >= 0:
            run = f"under {', '.join(map(repr, job.grid.conditions[condition].terms))}"
        raise InputError(
            f"The model's output is NaN for example {rows.examples[broken[0]]} {run}, "
            "so no score would mean anything."
        )
    values = {name: metric.values for name, metric in scores.metrics.items()} | scores.records
    return Piece(
        rows.examples, rows.conditions, {n: np.asarray(x)[:count] for n, x in values.items()}
    )
