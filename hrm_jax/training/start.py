"""A start for small Sudoku models that skips the long plateau before they find the grid."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from hrm_jax.base import Fixed, PuzzleModel
from hrm_jax.layers import Stack
from hrm_jax.sudoku.board import UNITS, UNITS_OF_CELL

# Positions must outweigh tokens, yet sharper attention than this learns more slowly.
_POSITION_LENGTH, _MATCH_GAIN, _VALUE_GAIN = 2.0, 0.7, 2.0


def attend_to_units(model: PuzzleModel, key: PRNGKeyArray) -> None:
    """Changes a fresh model in place. All its weights then train as usual.

    A cell's position vector becomes the sum of one direction each for its row, column and
    box. The heads take turns to match on rows, columns and boxes, and at first nothing else
    reads or writes those 27 directions.
    """
    config = model.config
    units = jax.random.orthogonal(key, config.width)[: len(UNITS)]
    positions = _POSITION_LENGTH * units[UNITS_OF_CELL].sum(axis=0) / 3**0.5
    model.position_table[...] = model.position_table[...].at[config.first_cell :].set(positions)
    match = jnp.zeros((config.width, config.heads, config.head_width))
    for head in range(config.heads):
        match = match.at[:, head, :9].set(_MATCH_GAIN * units.reshape(3, 9, -1)[head % 3].T)
    away = jnp.eye(config.width) - units.T @ units
    starts = [part for part in vars(model).values() if isinstance(part, Fixed)]
    for weight in (model.embedding, *starts):
        weight[...] = weight[...] @ away
    # The start vectors stay exact in bfloat16, as upstream stores them.
    for weight in starts:
        weight[...] = weight[...].astype(jnp.bfloat16).astype(jnp.float32)
    for stack in [part for part in vars(model).values() if isinstance(part, Stack)]:
        attention = stack.blocks.attention
        values = _VALUE_GAIN * away @ attention.qkv[..., 2 * config.width :]
        matches = jnp.broadcast_to(match.reshape(config.width, config.width), values.shape)
        attention.qkv[...] = jnp.concatenate([matches, matches, values], axis=-1)
        for weight in (attention.out, stack.blocks.mlp.down):
            weight[...] = weight[...] @ away
