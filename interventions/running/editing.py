"""Applies one slot to one activation. `forward` calls it at each site."""

import math
import zlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from interventions.language import ops
from interventions.language.places import AMONG
from interventions.planning.binding import SAME_STEP
from interventions.planning.positions import RAGGED
from interventions.running.program import Shared, Slot, SlotInputs
from interventions.sites import Site, step_axis
from interventions.tap import Coordinates

# An op with arrays as large as an autoencoder's can cost more than the layer that it edits. It is
# run only where some lane selects something, and others are run everywhere and masked.
_NUMBERS_IN_A_COSTLY_OP = 1 << 22


class Editor(NamedTuple):
    """One slot, as one lane uses it.

    `positions` says which positions of a sequence the activations hold. It is None for
    examples that are not sequences.
    """

    shared: Shared
    number: int
    slot: Slot
    inputs: SlotInputs
    example: Int[Array, ""]
    positions: Int[Array, "position"] | None

    @property
    def site(self) -> Site:
        """Where the slot acts."""
        return self.shared.model.sites[self.slot.site]

    def put(self, x: Array, at: Coordinates, source: Array | None) -> Array:
        """Returns x with the selected values edited, given the op's source."""
        selected = self._selected(at)

        def edit() -> Array:
            return jnp.where(selected, self.edited(x, at, source).astype(x.dtype), x)

        if sum(math.prod(shape) for shape, _ in self.slot.leaves) < _NUMBERS_IN_A_COSTLY_OP:
            return edit()
        # The edit is the false branch, which is the one that cost estimates count.
        return jax.lax.cond(~_in_any_lane(selected.any()), lambda: x, edit)

    def source_step(self, at: Coordinates) -> Int[Array, ""]:
        """Returns the step of the donor's run to read."""
        step = self.inputs.source_step
        return jnp.where(step == SAME_STEP, self._step(at), step)

    def source(self, at: Coordinates, bank: Array | None) -> Array | None:
        """Returns the mean or the donor's value that the op needs here, if it needs one."""
        if (source := self.slot.source) is None:
            return None
        step, loops = self._step(at), self.shared.model.sites[source.capture.site].loops
        inner = tuple(at[loop] for loop in loops[1:])
        if source.run == "mean":
            value = jnp.expand_dims(
                self.shared.means[self.number][step, *inner], source.capture.mean
            )
            # Clipping sends every position after the first to the mean that they share.
            reads = self.positions
        else:
            assert bank is not None
            value = bank[self.source_step(at), *inner]
            reads = None if self.positions is None else self.inputs.reads[self.positions]
        if reads is None or "position" not in self.site.axes:
            return value
        return jnp.take(value, reads, self.site.axes.index("position"), mode="clip")

    def edited(self, x: Array, at: Coordinates, source: Array | None) -> Array:
        """Returns the op's result for all of x."""
        key = jax.random.key(self.shared.seed)
        name = zlib.crc32(self.slot.site.encode()) >> 1
        path: list[Any] = [self.example, name, *(at[loop] for loop in self.site.loops)]
        for data in path:
            key = jax.random.fold_in(key, data)
        leaves = zip(self.inputs.varying, self.shared.leaves[self.number], strict=True)
        op = self.slot.structure.unflatten([own if same is None else same for own, same in leaves])
        context, axes = ops.Context(source, key), self.site.axes
        if self.positions is None or "position" not in axes:
            return op(x, context)
        # An op sees one token at a time, so neither padding nor caching can change its result.
        if isinstance(op, ops.Noise) and "key" in axes:
            inner = [axis for axis in axes if axis != "position"].index("key")
            op = ops.along(op, inner, jnp.arange(x.shape[axes.index("key")]))
        return ops.along(op, axes.index("position"), self.positions)(x, context)

    def _step(self, at: Coordinates) -> Int[Array, ""]:
        return at[step_axis(self.shared.model.sites)]

    def _selected(self, at: Coordinates) -> Bool[Array, "*axes"]:
        masks, selected = self.inputs.masks, self.inputs.on
        for loop in self.site.loops:
            selected &= masks[loop][at[loop]]
        for axis in self.site.axes:
            windowed = axis == RAGGED[0] and self.positions is not None
            selected = selected[..., None] & (
                masks[axis][self.positions] if windowed else masks[axis]
            )
        if joint := self.slot.joint:
            every = (*self.site.loops, *self.site.axes)
            sizes = [len(masks[axis]) if axis in joint else 1 for axis in every]
            places = tuple(at[loop] if loop in joint else 0 for loop in self.site.loops)
            selected &= masks[AMONG].reshape(sizes)[places]
        return selected


@jax.custom_batching.custom_vmap
def _in_any_lane(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """Returns one answer for all the lanes of a `vmap`, so that a `cond` on it stays a branch."""
    return flag


@_in_any_lane.def_vmap
def _over_lanes(size: int, batched: Any, flags: Bool[Array, "lane"]) -> tuple[Array, bool]:
    return _in_any_lane(flags.any()), False


def settled(x: Array) -> Array:
    """Rounds x to its own type. XLA may pass on more bits than it stores for a later patch."""
    if x.dtype not in (jnp.bfloat16, jnp.float16):
        return x
    kind = jnp.finfo(x.dtype)
    return jax.lax.reduce_precision(x, exponent_bits=kind.nexp, mantissa_bits=kind.nmant)
