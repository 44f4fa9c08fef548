"""Hands a parsed command to its module, and runs those that are too short to have one.

A command's module is imported only when it runs, so that none waits for another's libraries.
"""

import contextlib
import importlib
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import pandas as pd
import platformdirs
import xarray as xr

import analysis
import convert
import interventions as iv
from convert import checkpoints, sources
from experiments.cli import arguments, flags, loading, terminal
from experiments.output import files, folders
from experiments.output.report import Report
from experiments.study import registry
from hrm_jax import arc, maze, sudoku, tasks
from hrm_jax.grids import Grids
from interventions.extend import tables
from llm_jax import transformers_cache, transformers_import

_CACHE_BYTES = 1_000_000_000


def run(command: arguments.Command, *, owns_process: bool = False) -> int:
    """Runs a parsed command, and returns its exit code.

    Args:
        command: What to do.
        owns_process: Whether no other code will run in this process.
    """
    if folder := _cache_folder():
        _cache_compilations(folder / "compiled")
    if owns_process and not isinstance(command, arguments.Verify):
        transformers_import.hide_torch()
        transformers_cache.keep_in(folder / "transformers" if folder else None)
    match command:
        case arguments.Study():
            module = importlib.import_module(registry.BY_NAME[command.name].module)
            return module.run(command.own_flags())
        case arguments.Demo():
            from experiments.commands import demo

            _sweep(command, "ablation", "demo", demo.run, demo.report)
        case arguments.Solve():
            _solve(command)
        case arguments.Patch():
            from experiments.commands import patch

            patch.run(command)
        case arguments.Circuit():
            from experiments.commands import circuit

            circuit.run(command)
        case arguments.Sweep():
            from experiments.commands.sweep import command as sweeps

            sweeps.run(command)
        case arguments.Merge():
            from experiments.commands.sweep import command as sweeps

            sweeps.merge(command)
        case arguments.Convert():
            checkpoints.require_free(command.destination)
            # Nothing is computed, and a host holds more than an accelerator does.
            jax.config.update("jax_platforms", "cpu")
            model = convert.load(command.source, config=command.config)
            if command.repeat is not None or command.loops is not None:
                model = loading.looped(model, command.repeat, command.loops)
            convert.save(model, command.destination, to=command.to)
            if names := sources.identifiers_beside(sources.locate(command.source)):
                shutil.copyfile(names, command.destination.expanduser() / names.name)
            count = sum(leaf.size for leaf in jax.tree.leaves(model))
            terminal.say(f"Wrote {count:,} weights to {command.destination}")
        case arguments.Verify():
            return _verify(command)
        case arguments.Train():
            from experiments.commands import train

            train.train(command)
        case arguments.Puzzles():
            _puzzles(command)
        case arguments.Identifiers():
            _identifiers(command)
    return 0


def _solve(command: arguments.Solve) -> None:
    from experiments.commands import solve

    options = {"halt": command.halt, "by_step": not command.halt}
    result, puzzles = _sweep(command, "solve", None, iv.sweep, solve.report, **options)
    for example in range(min(command.show, len(puzzles))):
        terminal.show_boards(solve.answered(result, puzzles, example))


def _sweep(
    command: arguments.Demo | arguments.Solve,
    name: str,
    default_folder: str | None,
    sweep: Callable[..., xr.Dataset],
    report_on: Callable[[xr.Dataset, pd.DataFrame, Grids], Report],
    **options: Any,
) -> tuple[xr.Dataset, Grids]:
    """Loads, checks the output folder, sweeps, writes the files and prints the summary."""
    task = loading.task(command, getattr(command, "variants", 1))
    with terminal.spinner("Reading"):
        puzzles = tasks.read(task, command.data, command.limit)
    model, steps = loading.reasoner(command, task, puzzles)
    options |= {"steps": steps, "seed": command.seed}
    job = loading.job(name, model, puzzles, command) | options
    manifest = folders.describe(job, {"model": command.model, "data": command.data})
    claim = folders.claimed(command.out, default_folder or name, manifest)
    with claim if command.out or default_folder else contextlib.nullcontext() as folder:
        with terminal.progress_bar(f"Running {len(puzzles):,} puzzles") as progress:
            result = sweep(model, puzzles, progress=progress, out=folder, **options)
        summary = analysis.summarise(result)
        report = report_on(result, summary, puzzles)
        files.publish(folder, manifest, result, tables(result), summary, report)
    return result, puzzles


def _verify(command: arguments.Verify) -> int:
    data = None
    if command.data:
        task = convert.task_of(command.source, config=command.config)
        data = tasks.read(task, command.data, command.limit)
    with terminal.spinner("Comparing with PyTorch"):
        gaps = convert.verify(
            command.source,
            data,
            steps=command.steps,
            length=command.length,
            seed=command.seed,
            dtype=command.dtype,
            config=command.config,
        )
    terminal.show_table(
        gaps.drop(columns="ok").map("{:.1e}".format).assign(ok=gaps.ok).reset_index()
    )
    if gaps.ok.all():
        terminal.say(f"The port matches PyTorch at every {gaps.index.name}, in {command.dtype}.")
        if command.dtype != "float32" and "relative" in gaps:
            terminal.say(
                f"Rounding to {command.dtype} moves a token's output by up to "
                f"{gaps.relative.max():.1%}, at {_place(gaps, gaps.relative.idxmax())}."
            )
        return 0
    first = gaps.ok.idxmin()
    if gaps.filter(like="limit").loc[first].isna().any():
        terminal.say(
            f"PyTorch itself is not finite in {command.dtype}, first at {_place(gaps, first)}. "
            "Run this model in a type with a wider range."
        )
    else:
        terminal.say(f"The port differs from PyTorch, first at {_place(gaps, first)}.")
    return 1


def _place(gaps: pd.DataFrame, row: object) -> str:
    return f"{gaps.index.name} {row}" if str(row).isdigit() else f"the {row}"


def _cache_folder() -> Path | None:
    """Returns a folder for what is kept between runs, or None. Without one all still works."""
    folder = platformdirs.user_cache_path("scanlens")
    try:
        # It holds machine code, so nobody else may write to it.
        folder.mkdir(0o700, parents=True, exist_ok=True)
        folder.chmod(0o700)
    except OSError:
        return None
    return folder


def _cache_compilations(folder: Path) -> None:
    """Keeps compiled programs between runs, unless JAX has been told where to keep them."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    with contextlib.suppress(OSError):
        folder.mkdir(exist_ok=True)
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _puzzles(command: arguments.Puzzles) -> None:
    _require_new(command.out)
    givens = flags.givens(command.givens)
    with terminal.progress_bar("Generating puzzles") as progress:
        options: dict[str, Any] = {"seed": command.seed, "progress": progress}
        if command.task == "arc":
            text = arc.to_json(arc.toy.generate(command.count, seed=command.seed))
        elif command.task == "maze":
            text = maze.to_csv(
                maze.generate(command.count, command.side, command.shortest, **options)
            )
        else:
            text = sudoku.to_csv(sudoku.generate(command.count, givens, **options))
    if command.out is None:
        sys.stdout.write(text)
        return
    _write_new(command.out, text)
    terminal.say(f"Wrote {command.count:,} puzzles to {command.out}")


def _identifiers(command: arguments.Identifiers) -> None:
    _require_new(command.out)
    subsets = list(map(arc.read_tasks, command.subsets))
    with terminal.progress_bar("Drawing variants") as progress:
        rows = arc.Identifiers.build(subsets, command.variants, progress)
    _write_new(command.out, rows.json().decode())
    terminal.say(f"Wrote {len(rows):,} rows to {command.out}. Its SHA-256 is {rows.sha256}")


def _require_new(path: Path | None) -> None:
    if path and path.exists():
        raise iv.InputError(f"{path} already exists. Choose a new file.")


def _write_new(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
