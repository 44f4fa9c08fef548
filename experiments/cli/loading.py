"""What every command that runs a model does first."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import jax

import convert
import interventions as iv
import llm_jax
from convert import huggingface, sources, weights
from experiments.cli import cluster, flags, terminal
from experiments.cli.shared_flags import ReasonerFlags
from hrm_jax import Config, PuzzleModel
from hrm_jax.grids import Grids
from hrm_jax.task import Task
from interventions.extend import Identity, host_memory, size_in_bytes
from llm_jax import Decoder

_MOST_DEVICES, _SHARE_FOR_WEIGHTS = 16, 0.4
_LARGE_TABLE = 100_000_000


def task(command: ReasonerFlags, variants: int = 1) -> Task:
    """Returns the task of a command's model, which reads its puzzles."""
    iv.use_cpu_cores()
    how: dict[str, Any] = {"config": command.config, "identifiers": command.identifiers}
    return convert.task_of(command.model, **how, variants=variants)


def reasoner(command: ReasonerFlags, task: Task, puzzles: Grids) -> tuple[PuzzleModel, int]:
    """Returns the model for some puzzles, and the steps to run it for."""
    how: dict[str, Any] = {"dtype": command.dtype, "config": command.config, "mesh": command.mesh}
    rows = puzzles.identifier if has_large_table(task.config) else None
    with terminal.spinner("Loading"):
        model = convert.load(command.model, **how, rows=rows)
    return model, command.steps or model.num_steps


def has_large_table(config: Config) -> bool:
    """Says whether the commands load only the rows of a puzzle table that their data needs."""
    return not config.held_rows and 4 * config.identifiers * config.puzzle_width > _LARGE_TABLE


def decoder(command: str, source: str, dtype: Any, mesh: str | None) -> Decoder:
    """Returns the model of a command that takes only decoders."""
    checkpoint = sources.locate(source)
    if not sources.holds_decoder(checkpoint):
        raise iv.InputError(
            f"{command} needs a decoder, such as GPT-2, Pythia, Llama, Qwen or Gemma, and "
            f"{source} is not one."
        )
    if not cluster.is_joined():
        use_cores_for_decoders([checkpoint], mesh)
    return convert.load(checkpoint, dtype=dtype, mesh=mesh, devices=jax.devices())


def looped(model: Decoder, repeat: str | None, loops: int | None) -> Decoder:
    """Applies the flags that name layers to repeat, and their number of loops."""
    layers = None if repeat is None else flags.indices(repeat, "--repeat")
    return llm_jax.looped(model, layers, loops=loops)


def require_plain(command: str, source: str, model: Decoder) -> None:
    """Refuses a model for a study that counts on every layer being alike, and running once."""
    if not model.config.is_plain:
        raise iv.InputError(
            f"{command} needs layers that are all alike and run once, and those of {source} are "
            "not. Use patch or sweep."
        )


def use_cores_for_decoders(checkpoints: Iterable[Path], mesh: str | None) -> None:
    """Makes each CPU core a device, unless a mesh is given or a model is too large for that.

    CPU devices share the weights, but each plans with its own part of the host's memory.
    """
    outlines = (huggingface.outline(folder, "float32", lambda *_: {}) for folder in checkpoints)
    size = max(map(size_in_bytes, outlines))
    devices = min(os.cpu_count() or 1, _MOST_DEVICES)
    if mesh is None and size * devices <= _SHARE_FOR_WEIGHTS * host_memory():
        iv.use_cpu_cores()


def is_reasoner(source: str) -> bool:
    """Says whether a checkpoint is a puzzle model's, without starting JAX."""
    return not sources.holds_decoder(sources.locate(source, weights=False))


def fingerprint(model: PuzzleModel | Decoder) -> dict[str, Any]:
    """Returns the part of a manifest that a model decides."""
    identity = Identity.of(model)
    found = {"architecture": identity.settings, "weights_sha256": identity.weights}
    if isinstance(model, Decoder):
        found["tokenizer_sha256"] = model.vocabulary.digest()
        # A study keeps its finished parts by this alone, without their sweeps' fingerprints.
        found |= {} if model.config.dtype == "float32" else {"attention_scores": "float32"}
    return found


def job(name: str, model: PuzzleModel, puzzles: Grids, command: ReasonerFlags) -> dict[str, Any]:
    """Returns the part of a manifest that these inputs decide."""
    return {
        "command": name,
        **fingerprint(model),
        "data_sha256": weights.digest(puzzles),
        "examples": len(puzzles),
        "dtype": command.dtype,
        "seed": command.seed,
        "precision": "highest",
    }
