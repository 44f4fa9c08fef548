"""A start for small Sudoku models that skips the long plateau before they find the grid."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from hrm_jax.model import Reasoner
from hrm_jax.sudoku.board import UNITS, UNITS_OF_CELL

# Positions must outweigh tokens, yet sharper attention than this learns more slowly.
_POSITION_LENGTH, _MATCH_GAIN = 2.0, 0.7


def attend_to_units(model: Reasoner, key: PRNGKeyArray) -> None:
    """Sets positions, queries and keys in place. They then train as ordinary weights.

    A cell's position vector becomes the sum of one direction each for its row, column and
    box. The heads take turns to match on rows, columns and boxes.
    """
    config = model.config
    units = jax.random.orthogonal(key, config.width)[: len(UNITS)]
    positions = _POSITION_LENGTH * units[UNITS_OF_CELL].sum(axis=0) / 3**0.5
    model.position_table[...] = model.position_table[...].at[config.first_cell :].set(positions)
    match = jnp.zeros((config.width, config.heads, config.head_width))
    for head in range(config.heads):
        match = match.at[:, head, :9].set(_MATCH_GAIN * units.reshape(3, 9, -1)[head % 3].T)
    queries_and_keys = jnp.tile(match.reshape(config.width, config.width), 2)
    for stack in (model.L, model.H) if config.arch == "hrm" else (model.L,):
        qkv = stack.blocks.attention.qkv
        qkv[...] = qkv[...].at[..., : 2 * config.width].set(queries_and_keys)
