"""How large a puzzle model is, and how much arithmetic it does."""

import jax
from flax import nnx

from hrm_jax.base import PuzzleModel
from hrm_jax.config import Config


def parameters(model: PuzzleModel) -> int:
    """Counts the trained weights as upstream does, without the puzzle table."""
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param)))


def step_flops(config: Config, cells: int) -> int:
    """Returns the FLOPs of the matrix products in one step of one puzzle, without the readout."""
    width, length = config.width, config.first_cell + cells
    if config.arch == "gru":
        per_position = 6 * width**2
    elif config.mixer == "mlp":
        per_position = 3 * width * (config.neurons(length) + config.neurons(width))
    else:
        per_position = width * (4 * width + 2 * length + 3 * config.neurons(width))
    closing = config.L_layers if config.arch == "trm" else config.H_layers
    layers = config.H_cycles * (config.L_cycles * config.L_layers + closing)
    return 2 * length * per_position * layers
