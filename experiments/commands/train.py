"""`scanlens train`: reads a config, then trains, saves and resumes."""

import functools
import math
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import hrm_jax
from convert import native, new_folders, sources, weights
from experiments.cli import arguments, cluster, signals, terminal
from experiments.output import files, folders
from hrm_jax import tasks
from hrm_jax.grids import Grids
from hrm_jax.training import Run, Trainer, TrainState
from interventions import InputError, suggest
from interventions.extend import fetch, require_still_locked

CONFIGS = Path(hrm_jax.__file__).parent / "configs"
LOG = "log.csv"
_LOG_EVERY = 100


def read_config(name: str) -> Run:
    """Reads a TOML file, or a shipped config by name."""
    shipped = {path.stem: path for path in sorted(CONFIGS.glob("*.toml"))}
    path = shipped.get(name, Path(name))
    if not path.is_file():
        raise InputError(f"{name} is neither a file nor a shipped config. {suggest(name, shipped)}")
    run = Run.read(path)
    if run.data.path and name not in shipped:
        data = run.data.model_copy(update={"path": path.parent / run.data.path.expanduser()})
        return run.model_copy(update={"data": data})
    return run


def train(command: arguments.Train) -> None:
    """Trains to the end, or to `--until`, from the folder's last checkpoint if it has one."""
    run = _with_flags(read_config(command.config), command)
    cluster.join(command)
    task = tasks.of(run.model)
    if run.data.path and run.data.path.exists():
        with terminal.spinner("Reading"):
            task = task.for_training(run.data.path, run.data.variants if run.data.augment else 0)
        run = run.model_copy(update={"model": task.config})
    puzzles = _puzzles(run, task)
    trainer = Trainer(run, puzzles, jax.devices(), task)
    settings = run.model_dump(mode="json", exclude={"save_every": True, "data": {"path"}})
    manifest = folders.describe(
        {"command": "train", **settings, "data_sha256": weights.digest(puzzles)},
        {"config": command.config, "data": str(run.data.path or "generated")},
    )
    name = f"train-{Path(command.config).stem}"
    with folders.claimed(command.out, name, manifest, anywhere=True) as folder:
        done = _train(trainer, folder, min(command.until or run.updates, run.updates))
    terminal.say(f"Trained for {done:,} updates. Use it with --model {folder}")


def _train(trainer: Trainer, folder: Path, end: int) -> int:
    run, (state, log) = trainer.run, _resume(trainer, folder)
    done, hosts = int(state.done), cluster.hosts()
    with terminal.progress_bar("Training") as progress, signals.postponed(hosts) as stop:
        while done < end:
            progress(done, end)
            goal = min(
                end, *(done - done % every + every for every in (_LOG_EVERY, run.save_every))
            )
            state, scores = trainer.advance(state, goal - done, stop.is_due)
            done = int(state.done)
            if not math.isfinite(scores["loss"]):
                raise InputError(f"The loss is not finite by update {done}. Lower the rate.")
            log.append({"update": done, **scores})
            if done % run.save_every == 0 or done == end or stop.agreed:
                hosts.decide(functools.partial(_save, fetch(state), log, folder, trainer.task))
                terminal.say(f"Saved update {done:,} of {run.updates:,}, loss {scores['loss']:.3f}")
            if stop.agreed and done < end:
                stop.now()
    return done


def _with_flags(run: Run, command: arguments.Train) -> Run:
    settings = run.model_dump()
    settings["seed"] = run.seed if command.seed is None else command.seed
    settings["model"]["dtype"] = command.dtype or run.model.dtype
    settings["data"]["path"] = command.data or run.data.path
    return Run.checked(settings, "The command line")


def _puzzles(run: Run, task: tasks.Task) -> Grids:
    data = run.data
    if data.path is None:
        if data.puzzles is None:
            raise InputError("There are no puzzles to train on. Pass --data, or set data.puzzles.")
        with terminal.progress_bar("Generating puzzles") as progress:
            return task.generate(data.puzzles, data.givens, seed=run.seed, progress=progress)
    if not data.path.exists():
        raise InputError(f"There are no puzzles at {data.path}. Name them with --data.")
    puzzles = tasks.read(task, data.path, split="train")
    # A built folder is already a draw of puzzles, each with its variants.
    if data.puzzles is None or data.path.is_dir():
        return puzzles
    return puzzles[np.random.default_rng(run.seed).permutation(len(puzzles))[: data.puzzles]]


def _resume(trainer: Trainer, folder: Path) -> tuple[TrainState, list[dict]]:
    """Reads the last checkpoint in the first process, and gives it to any others."""
    hosts, like = cluster.hosts(), jax.eval_shape(trainer.start)
    arrays = {name: np.zeros(x.shape, x.dtype) for name, x in weights.flatten(like).items()}

    def read() -> tuple[str, list[dict]] | None:
        for unfinished in filter(new_folders.is_unfinished, list(folder.glob("step_[0-9]*"))):
            new_folders.discard(unfinished)
        if not (saved := sources.steps_in(folder)):
            return None
        stored = weights.fill(like, native.read_part(saved[-1], "training"))
        arrays.update({name: np.array(x) for name, x in weights.flatten(stored).items()})
        log = pd.read_csv(folder / LOG).to_dict("records") if (folder / LOG).exists() else []
        return str(saved[-1]), log

    if not (found := hosts.decide(read)):
        return trainer.start(), []
    hosts.share(list(arrays.values()))
    terminal.say(f"Resuming from {found[0]}")
    state = weights.fill(like, arrays)
    return state, [row for row in found[1] if row["update"] <= int(state.done)]


def _save(state: TrainState, log: list[dict], folder: Path, task: tasks.Task) -> None:
    """Adds a checkpoint. Earlier ones keep their model but give up the state for resuming."""
    require_still_locked(folder)
    with files.staged(folder) as scratch:
        pd.DataFrame(log).to_csv(scratch / LOG, index=False, float_format="%.6g")
        for name, content in task.files().items():
            (scratch / name).write_bytes(content)
    earlier = sources.steps_in(folder)
    with new_folders.new_folder(folder / f"step_{int(state.done)}", native.DESCRIPTION) as scratch:
        native.write(scratch, state.trained_model(), state)
    for checkpoint in earlier:
        shutil.rmtree(checkpoint / "training", ignore_errors=True)
