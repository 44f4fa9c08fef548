"""`sweep`: run a model on examples under every condition of some edits."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
import xarray as xr
from jax.sharding import Mesh
from jaxtyping import PyTree

from interventions import records
from interventions.edits import Edit, compose
from interventions.errors import InputError, suggest
from interventions.examples import Examples
from interventions.grid import expand
from interventions.layout import survey
from interventions.plan import plan
from interventions.program import Program
from interventions.records import Metrics, Record
from interventions.results import Results
from interventions.runner import Runner
from interventions.sites import Model

MOST_STEPS = 100_000
_PRECISIONS = ("highest", "high", "default")


def sweep(
    model: Model,
    data: PyTree,
    edits: Edit | Sequence[Edit] | None = None,
    *,
    record: str | Record | Sequence[str | Record] = (),
    metrics: Metrics | None = None,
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
        data: Arrays with a leading example axis, such as `sudoku.Puzzles`.
        edits: One edit, whose `each` arguments become dimensions of the result; or a list,
            whose conditions lie along `condition`; or None to run unedited.
        record: Sites to keep, by name or as `record(...)`.
        metrics: `fn(output, example, unedited_output)`, returning a dict of arrays for one
            example. By default `data.metrics`.
        steps: How many steps to run. By default the model's own number.
        by_step: Also score the output after every step, as `<metric>_by_step`.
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
    steps = model.num_steps if steps is None else steps
    _check_number("steps", steps, 1, MOST_STEPS)
    _check_number("seed", seed, 0, 2**32 - 1)
    _check_number("lanes", 1 if lanes is None else lanes, 1, 2**20)
    if precision not in _PRECISIONS:
        raise InputError(f"There is no precision {precision!r}. {suggest(precision, _PRECISIONS)}")
    if halt and not hasattr(model, "halts"):
        raise InputError("halt=True needs a model with a `halts` method.")

    examples = Examples(model, data)
    layout = survey(model, examples.take(0), steps)
    grid = expand(compose() if edits is None else edits, layout)
    planned = plan(grid.conditions, layout, examples, seed=seed, halt=halt)
    requests = [record] if isinstance(record, str | Record) else record
    recordings = tuple(records.resolve(request, layout) for request in requests)
    metrics = metrics or getattr(data, "metrics", None)
    if not (metrics or recordings):
        raise InputError("There is nothing to measure. Pass metrics=, record=, or both.")

    mesh = Mesh(np.array(devices or jax.local_devices()), ("lane",))
    slots = tuple(usage.slot for usage in planned.usages)
    program = Program(steps, slots, recordings, metrics, by_step, halt, precision, mesh)
    runner = Runner(program, planned, model, examples, layout, seed=seed, lanes=lanes)
    results = Results(examples.count, grid, recordings, runner.score_shapes)
    done = 0
    for rows in runner.run():
        results.add(rows)
        done += rows.work
        if progress:
            progress(int(done), runner.work)
    return results.dataset(
        {
            "steps": steps,
            "halt": int(halt),
            "seed": seed,
            "dtype": str(next(iter(layout.activations.values())).dtype),
            "precision": precision,
            "lanes": runner.lanes // mesh.size,
            "devices": f"{mesh.size} x {mesh.devices[0].device_kind}",
        }
    )


def _check_number(name: str, value: int, low: int, high: int) -> None:
    if not isinstance(value, int | np.integer) or not low <= value <= high:
        raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}.")
