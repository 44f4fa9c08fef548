"""Starts for small models that skip the long plateau before they find the grid.

Each changes a fresh model in place. All its weights then train as usual.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from hrm_jax.base import Fixed, PuzzleModel
from hrm_jax.layers import Stack
from hrm_jax.sudoku.board import UNITS, UNITS_OF_CELL

# Positions must outweigh tokens, yet sharper attention than this learns more slowly.
_POSITION_LENGTH, _MATCH_GAIN, _VALUE_GAIN = 2.0, 0.7, 2.0
# Waves that fit these numbers of times along a side, and the moves in rows and columns.
_WAVES, _MOVES = np.array([1, 2, 4]), ((-1, 0), (1, 0), (0, -1), (0, 1))


def attend_to_units(model: PuzzleModel, key: PRNGKeyArray) -> None:
    """Makes the heads take turns to match on Sudoku's rows, columns and boxes.

    A cell's position vector becomes the sum of one direction each for its three units.
    """
    config = model.config
    units = jax.random.orthogonal(key, config.width)[: len(UNITS)]
    positions = _POSITION_LENGTH * units[UNITS_OF_CELL].sum(axis=0) / 3**0.5
    match = jnp.zeros((config.width, config.heads, config.head_width))
    for head in range(config.heads):
        match = match.at[:, head, :9].set(_MATCH_GAIN * units.reshape(3, 9, -1)[head % 3].T)
    _wire(model, units, positions, match, match)


def attend_to_neighbours(model: PuzzleModel, key: PRNGKeyArray) -> None:
    """Makes the heads take turns to attend to the cell above, below, to the left and to the right.

    A cell's position vector holds waves along its row and column, which a query shifts by a cell.
    """
    config, side = model.config, math.isqrt(model.config.cells or 0)
    directions = jax.random.orthogonal(key, config.width)[: 4 * len(_WAVES)]

    def waves(rows_and_columns: np.ndarray) -> np.ndarray:
        # With one more place than a side has, no edge is the neighbour of the other.
        phases = np.multiply.outer(rows_and_columns, 2j * np.pi * _WAVES / (side + 1))
        return np.exp(phases).reshape(len(phases), -1)

    cells = waves(np.column_stack(np.divmod(np.arange(side**2), side)))
    positions = _POSITION_LENGTH * np.hstack([cells.real, cells.imag]) / np.sqrt(cells.shape[1])
    shifts = np.zeros((2, len(directions), config.heads, config.head_width))
    for head, turn in enumerate(waves(np.resize(_MOVES, (config.heads, 2)))):
        cos, sin = np.diag(turn.real), np.diag(turn.imag)
        shift = np.block([[cos, sin], [-sin, cos]])
        shifts[:, :, head, : len(directions)] = shift, np.eye(len(directions))
    queries, keys = _MATCH_GAIN * jnp.einsum("dw,kdhc->kwhc", directions, shifts)
    _wire(model, directions, positions @ directions, queries, keys)


def _wire(
    model: PuzzleModel,
    directions: Float[Array, "direction width"],
    positions: Float[Array, "cell width"],
    *matches: Float[Array, "width head channel"],
) -> None:
    """Sets positions, queries and keys. At first nothing else uses the positions' directions."""
    config = model.config
    model.position_table[...] = model.position_table[...].at[config.first_cell :].set(positions)
    away = jnp.eye(config.width) - directions.T @ directions
    starts = [part for part in vars(model).values() if isinstance(part, Fixed)]
    for weight in (model.embedding, *starts):
        weight[...] = weight[...] @ away
    # The start vectors stay exact in bfloat16, as upstream stores them.
    for weight in starts:
        weight[...] = weight[...].astype(jnp.bfloat16).astype(jnp.float32)
    for stack in [part for part in vars(model).values() if isinstance(part, Stack)]:
        attention = stack.blocks.attention
        values = _VALUE_GAIN * away @ attention.qkv[..., 2 * config.width :]
        both = (jnp.broadcast_to(x.reshape(config.width, -1), values.shape) for x in matches)
        attention.qkv[...] = jnp.concatenate([*both, values], axis=-1)
        for weight in (attention.out, stack.blocks.mlp.down):
            weight[...] = weight[...] @ away
