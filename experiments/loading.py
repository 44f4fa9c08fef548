"""What every command that runs a model on puzzles does first."""

from typing import Any

import convert
import interventions as iv
from convert import weights
from experiments import arguments, terminal
from hrm_jax import PuzzleModel
from hrm_jax.grids import Grids
from interventions.job import MOST_STEPS, check_number


def reasoner(command: arguments.Running) -> tuple[PuzzleModel, int]:
    """Returns the model, and the steps to run it for."""
    check_number("--seed", command.seed, 0, 2**32 - 1)
    iv.use_cpu_cores()
    with terminal.spinner("Loading"):
        model = convert.load(command.model, dtype=command.dtype, config=command.config)
    if not isinstance(model, PuzzleModel):
        raise iv.InputError(f"{command.model} is a decoder. Puzzles need an HRM or a TRM.")
    steps = model.num_steps if command.steps is None else command.steps
    if not 1 <= steps <= MOST_STEPS:
        raise iv.InputError(f"--steps must be from 1 to {MOST_STEPS:,}, not {steps}.")
    return model, steps


def job(
    name: str, model: PuzzleModel, puzzles: Grids, command: arguments.Running
) -> dict[str, Any]:
    """Returns the part of a manifest that these inputs decide."""
    return {
        "command": name,
        "architecture": model.config.model_dump(exclude={"dtype"}),
        "weights_sha256": weights.digest(model),
        "data_sha256": weights.digest(puzzles),
        "examples": len(puzzles),
        "dtype": command.dtype,
        "seed": command.seed,
        "precision": "highest",
    }
