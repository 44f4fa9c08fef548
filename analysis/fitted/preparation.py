"""What a published autoencoder does to each token before encoding it, and undoes after decoding."""

import dataclasses
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Scaling = Literal["norm", "layer_norm"]
_EPSILON = 1e-5


class Prepared(NamedTuple):
    """An autoencoder's input. Its output y stands for the activation y * gain + shift."""

    values: Float[Array, "*batch width"]
    gain: Any
    shift: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Preparation:
    """Turns a site's raw activation into what the autoencoder was trained on.

    Attributes:
        offset: Subtracted first. It is the bias that TransformerLens folds out of z.
        centred: Whether a token's mean over the width is subtracted, as in TransformerLens's
            centred weights. A model with LayerNorm never reads that mean.
        scaling: "norm" scales a token to the root of the width. "layer_norm" centres it, and
            divides it by its sample deviation plus 1e-5; as in SAELens, the gain omits the 1e-5.
    """

    offset: Float[Array, "width"] | None = None
    centred: bool = dataclasses.field(default=False, metadata={"static": True})
    scaling: Scaling | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def steps(self) -> list[str]:
        """What it does, in words."""
        steps = ["value bias removed"] * (self.offset is not None) + ["centred"] * self.centred
        return steps + [f"scaled by {self.scaling}"] * bool(self.scaling)

    def __call__(self, x: Float[Array, "*batch width"]) -> Prepared:
        shift: Any = 0.0 if self.offset is None else self.offset
        if self.centred or self.scaling == "layer_norm":
            shift = shift + (x - shift).mean(-1, keepdims=True)
        x, width = x - shift, x.shape[-1]
        if self.scaling is None:
            return Prepared(x, 1.0, shift)
        squares = (x**2).sum(-1, keepdims=True)
        # A token of zeros, which an earlier edit may leave, must have a gradient too.
        is_zero = squares == 0
        squares = jnp.where(is_zero, width, squares)
        if self.scaling == "norm":
            gain = jnp.sqrt(squares / width)
            return Prepared(x / gain, gain, shift)
        deviation = jnp.where(is_zero, 0, jnp.sqrt(squares / (width - 1)))
        return Prepared(x / (deviation + _EPSILON), deviation, shift)
