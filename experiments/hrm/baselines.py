"""Section 4.1 and A.3: HRM beside models with no hierarchy, and with no recurrence."""

import json
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import xarray as xr

import convert
import interventions as iv
from convert import sources
from experiments.cli import terminal
from experiments.hrm.bench import Bench
from experiments.output import folders
from experiments.study.suite import Results
from hrm_jax import PuzzleModel, cost

STUDIED = "studied model"
NAMES = {
    "hrm": "HRM",
    "trm": "TRM",
    "recurrent": "Recurrent Transformer",
    "universal": "Universal Transformer",
    "transformer": "Plain Transformer",
    "gru": "GRU",
}


def checkpoints(source: str) -> Iterator[tuple[Path, int]]:
    """Yields each checkpoint of a training run with its update, or one checkpoint with 0."""
    last, named = sources.locate(source), sources.BASELINES.get(source, Path(source).expanduser())
    saved = sources.steps_in(named) if named != last and named.is_dir() else []
    for path in saved if last in saved else [last]:
        yield (
            path,
            int(path.name.removeprefix("step_")) if path in sources.steps_in(path.parent) else 0,
        )


def _batch(checkpoint: Path) -> int:
    """Returns the batch size that a checkpoint of ours was trained at, or 0 if it is not known."""
    try:
        return int(json.loads(checkpoint.with_name(folders.MANIFEST).read_bytes())["job"]["batch"])
    except (OSError, ValueError, KeyError, TypeError):
        return 0


def run(bench: Bench) -> Results:
    """Scores every checkpoint of every model after each of its steps, on the same puzzles."""
    puzzles = bench.puzzles("baselines")
    cells, sweeps, models = puzzles.question.shape[1], dict[str, xr.Dataset](), []

    def add(name: str, model: PuzzleModel, result: xr.Dataset, update: int, batch: int) -> None:
        part, steps = f"model_{len(sweeps)}", result.attrs["steps"]
        scores = result.drop_vars([n for n in result if "z_" in str(n) or "answer" in str(n)])
        sweeps[part] = scores.assign_coords(model=name, update=update)
        flops = steps * cost.step_flops(model.config, cells)
        about = (part, name, model.config.arch, update, batch, steps, cost.parameters(model), flops)
        models.append(about)

    add(STUDIED, bench.model, bench.unedited("baselines"), 0, 0)
    for source in bench.baselines:
        saved = list(checkpoints(source))
        for path, update in saved[-1:] if bench.is_twin else saved:
            model = convert.load(path, dtype=bench.model.config.dtype)
            model = model.untrained(bench.seed) if bench.is_twin else model
            steps = 1 if model.config.is_one_pass else bench.steps
            with terminal.spinner(f"Running {source}, {path.name}"):
                result = iv.sweep(
                    model,
                    puzzles,
                    steps=steps,
                    by_step=True,
                    seed=bench.seed,
                    out=bench.cache.shelf,
                )
            add(source, model, result, update, _batch(path))
    columns = ["part", "model", "arch", "update", "batch", "steps", "parameters", "flops"]
    table = pd.DataFrame(models, columns=columns).set_index("part")
    return Results.of(sweeps, models=table.to_xarray())
