"""What an edit does to an activation: pure functions whose fields a sweep can vary."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

Activation = Float[Array, "*axes"]


class Context(NamedTuple):
    """What the engine hands an op: a value from elsewhere, if it asked for one, and a key."""

    source: Activation | None
    key: PRNGKeyArray


Op = Callable[[Activation, Context], Activation]


def along(op: Op, axis: int, indices: Int[Array, "slice"]) -> Op:
    """Returns an op that applies `op` to each slice of an axis, with a key for its index."""

    def mapped(x: Activation, context: Context) -> Activation:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(context.key, indices)
        return jax.vmap(op, (axis, Context(axis, 0)), axis)(x, Context(context.source, keys))  # type: ignore[arg-type]

    return mapped


def orthonormal(rows: Float[Array, "rank width"]) -> Float[Array, "rank width"]:
    """Returns orthonormal rows with the same span, by Gram-Schmidt, which can be differentiated.

    A row that depends on those before it, up to rounding, becomes zero.
    """

    def add(basis: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        index, row = item
        rest = row
        # Once is not enough in float32.
        for _ in range(2):
            rest -= jnp.dot(jnp.dot(basis, rest, precision="highest"), basis, precision="highest")
        is_new = (rest**2).sum() > 1e-12 * (row**2).sum()
        length = jnp.sqrt(jnp.where(is_new, (rest**2).sum(), 1))
        return basis.at[index].set(jnp.where(is_new, rest / length, 0)), None

    rows = rows.astype(jnp.float32)
    return jax.lax.scan(add, jnp.zeros_like(rows), (jnp.arange(len(rows)), rows))[0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Replace:
    """Returns the source, or zeros if there is none."""

    def __call__(self, x: Activation, context: Context) -> Activation:
        return jnp.broadcast_to(0 if context.source is None else context.source, x.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReplaceWithin:
    """Returns x + ((source - x) Bᵀ) B, in float32, for orthonormal rows B."""

    basis: Float[Array, "rank width"]

    def __call__(self, x: Activation, context: Context) -> Activation:
        wide = x.astype(jnp.float32)
        difference = Replace()(x, context) - wide
        return wide + (difference @ self.basis.T) @ self.basis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ReplacePart:
    """Returns x + fn(source) - fn(x), in float32. `fn` is called as in `Apply`."""

    fn: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    params: PyTree

    def __call__(self, x: Activation, context: Context) -> Activation:
        # One call for both, so that equal values round alike and then cancel exactly.
        both = jnp.stack([x, Replace()(x, context).astype(x.dtype)]).astype(jnp.float32)
        own, donated = jax.vmap(Apply(self.fn, self.params), (0, None))(both, context)
        return both[0] + (donated - own)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class KnockOut:
    """Returns attention weights without some keys, scaled to their former sum, in float32."""

    keys: Bool[Array, "key"]

    def __call__(self, x: Activation, context: Context) -> Activation:
        left, removed = (
            jnp.where(keys, x, 0).astype(jnp.float32) for keys in (~self.keys, self.keys)
        )
        total, lost = left.sum(-1, keepdims=True), removed.sum(-1, keepdims=True)
        # A query that lost nothing keeps its bits, and one that has no key left gets zeros.
        return left + left / jnp.where(total > 0, total, 1) * lost


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProjectOut:
    """Returns x - (x Bᵀ) B, in float32, for orthonormal rows B. Zero rows are inert padding."""

    basis: Float[Array, "rank width"]

    def __call__(self, x: Activation, context: Context) -> Activation:
        wide = x.astype(jnp.float32)
        return wide - (wide @ self.basis.T) @ self.basis


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Add:
    """Returns x + strength * direction, in float32."""

    direction: Float[Array, "*trailing"]
    strength: Float[Array, ""]

    def __call__(self, x: Activation, context: Context) -> Activation:
        return x.astype(jnp.float32) + self.strength * jnp.broadcast_to(self.direction, x.shape)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """Returns x plus normal noise of deviation `scale`, in float32."""

    scale: Float[Array, ""]
    sample: Int[Array, ""]

    def __call__(self, x: Activation, context: Context) -> Activation:
        key = jax.random.fold_in(context.key, self.sample)
        return x.astype(jnp.float32) + self.scale * jax.random.normal(key, x.shape, jnp.float32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Apply:
    """Returns fn(x, params), or fn(x) if there are no params."""

    fn: Callable[..., Any] = dataclasses.field(metadata={"static": True})
    params: PyTree

    def __call__(self, x: Activation, context: Context) -> Activation:
        return self.fn(x) if self.params is None else self.fn(x, self.params)
