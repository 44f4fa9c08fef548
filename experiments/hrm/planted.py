"""Models whose workings we wrote, on which each study must find what is known to be there."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

import interventions as iv
from hrm_jax import Config, Reasoner
from hrm_jax.sudoku.board import UNITS_OF_CELL

_CONFIG = Config(
    width=64, heads=4, H_layers=1, L_layers=1, puzzle_width=0, positions="learned", steps=16
)
# The channels that hold a cell's units, its digit, the digits that it sees, and those ruled out.
_UNITS, DIGIT, _SEEN, RULED_OUT = np.split(np.arange(54), [27, 36, 45])


def sudoku(seed: int = 0, *, rotated: bool = True) -> tuple[Reasoner, Float[np.ndarray, "64 64"]]:
    """Returns an HRM that applies Sudoku's rules once, and the direction of each of its channels.

    In the L block, heads 0, 1 and 2 copy the digits of a cell's row, column and box, and neuron d
    rules out digit d + 1. Head 3 and the H block do nothing. A blank answers with any digit that is
    left. Unless it is `rotated`, each of those facts has a channel to itself.
    """
    rng, width = np.random.default_rng(seed), _CONFIG.width
    axes = np.linalg.qr(rng.normal(size=(width, width)))[0] if rotated else np.eye(width)
    model = jax.tree.map(jnp.zeros_like, Reasoner(_CONFIG, nnx.Rngs(0)))
    model.embedding[...] = model.embedding[...].at[2:].set(axes[DIGIT])
    # A blank is as long as a digit, so that the norms treat all cells alike.
    model.embedding[...] = model.embedding[...].at[1].set(axes[-1])
    model.position_table[...] = jnp.asarray(axes[UNITS_OF_CELL].sum(0))

    qkv, out = np.zeros((width, 3, 4, 16)), np.zeros((4, 16, width))
    for head, units in enumerate(_UNITS.reshape(3, 9)):
        qkv[:, 0, head, :9] = qkv[:, 1, head, :9] = 2 * axes[units].T
        qkv[:, 2, head, :9], out[head, :9] = axes[DIGIT].T, 0.5 * axes[_SEEN]
    gate_up, down = np.zeros((width, 2, 256)), np.zeros((256, width))
    gate_up[:, 0, :9], gate_up[:, 1, :9] = 4 * axes[_SEEN].T, axes[_UNITS].mean(0)[:, None]
    down[:9] = 8 * axes[RULED_OUT]
    blocks = model.L.blocks
    wired = {"qkv": qkv, "out": out}, {"gate_up": gate_up, "down": down}
    for part, weights in zip((blocks.attention, blocks.mlp), wired, strict=True):
        for name, values in weights.items():
            weight = getattr(part, name)
            weight[...] = jnp.asarray(values.reshape(weight.shape))

    # Every digit starts ahead of padding and of a blank, and ties are broken at random.
    digits = 20 * axes[DIGIT] - 4 * axes[RULED_OUT] + 0.01 * rng.normal(size=(9, width))
    others = np.tile(-20 * axes[_UNITS].sum(0), (2, 1))
    model.unembedding[...] = jnp.asarray(np.concatenate([others, digits]).T)
    return model, axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Logistic:
    """The map x -> r x (1 - x), with each example's own r and start. Its orbits are known."""

    num_steps = 1

    @property
    def sites(self) -> dict[str, iv.Site]:
        """Its one state."""
        return {"x": iv.Site(("step",), ("width",))}

    def init(self, example: Any) -> Float[Array, "1"]:
        """Returns the start."""
        return example["start"][None]

    def step(self, x: Array, example: Any, step: Array, tap: iv.Tap) -> Float[Array, "1"]:
        """Applies the map."""
        return example["r"] * (x := tap("x", x)) * (1 - x)

    def readout(self, x: Array, example: Any, tap: iv.Tap) -> Float[Array, "1"]:
        """Returns the state."""
        return x


# For each r, the kind of its orbits and their exponent. That of 3.9 is known only numerically.
LOGISTIC = {
    2.5: ("fixed point", np.log(0.5)),
    3.2: ("cycle", np.log(0.16) / 2),
    3.9: ("wandering", 0.496),
}
