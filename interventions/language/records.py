"""What a sweep keeps of a run: records of sites, and metrics with named axes."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from interventions.errors import InputError
from interventions.language.each import brief

# For each axis: an index, which drops the axis; some indices; or None for all of it.
Picks = tuple[int | tuple[int, ...] | None, ...]
# Scores one example, given the output, the example, the unedited output and any reference's.
Metrics = Callable[..., Mapping[str, Any]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Labelled:
    """A metric that is not a scalar, with the names of its axes."""

    values: Shaped[Array, "..."]
    axes: tuple[str, ...] = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A request to keep a site's activations. Made by `record`."""

    site: str
    name: str
    mean: tuple[str, ...]
    fn: Callable[[Array], Array] | None
    where: Mapping[str, Any]
    # Whether the model's lens turns the last axis into log-probabilities before `fn`.
    decoded: bool = False

    def __repr__(self) -> str:
        given = {"name": self.name != self.site and self.name, "mean": self.mean, "fn": self.fn}
        given = {name: value for name, value in given.items() if value} | dict(self.where)
        shown = [f"{name}={brief(value)}" for name, value in given.items()]
        return f"record({', '.join([repr(self.site), *shown])})"


def record(
    site: str,
    *,
    name: str | None = None,
    mean: str | Sequence[str] = (),
    fn: Callable[[Array], Array] | None = None,
    **where: Any,
) -> Record:
    """Keeps a site's activations, after any edits there, in float32.

    Of prompts it keeps the prompt alone, unless `position`, `key` or `scored` asks for more. A
    position that a prompt lacks is NaN, and neither `mean` nor `fn` sees it. A mean over positions
    leaves out the first token, unless `position` names 0.

    Args:
        site: What to keep.
        name: The variable in the result; by default the site's name.
        mean: Axes of the activation to average over, on the device.
        fn: A JAX function to apply to the selected and averaged activation, on the device.
        **where: Selectors, as for edits. One number drops the axis, as in NumPy.
    """
    return Record(site, name or site, (mean,) if isinstance(mean, str) else tuple(mean), fn, where)


@dataclasses.dataclass(frozen=True)
class Capture:
    """What the program keeps at each visit to a site. `Capture(site)` is the whole activation.

    Attributes:
        picks: The same selection in every example, after that of `ragged`.
        mean: The axes to average over, among those that `picks` leaves.
        ragged: For each axis whose selection differs by example, its place among the site's axes
            and the number of its selection in `Layout.recorded`.
        decoded: Whether the model's lens comes before `fn`.
        trimmed: Like `ragged`, for the axes of `fn`'s argument whose lengths differ by example.
        lengths: The combinations of their lengths that occur.
        first_and_rest: Keep just two values along the ragged axis: the first, and the others' sum.
    """

    site: str
    picks: Picks = ()
    mean: tuple[int, ...] = ()
    fn: Callable[[Array], Array] | None = None
    ragged: tuple[tuple[int, int], ...] = ()
    decoded: bool = False
    trimmed: tuple[tuple[int, int], ...] = ()
    lengths: tuple[tuple[int, ...], ...] = ()
    first_and_rest: bool = False

    def __call__(
        self,
        x: Shaped[Array, "*axes"],
        selections: Sequence[Int[Array, "selected"]] = (),
        model: Any = None,
    ) -> Shaped[Array, "..."]:
        x = self.argument(x, selections, model)
        if not self.trimmed:
            return jnp.asarray(self.fn(x.astype(jnp.float32))) if self.fn else x
        own = jnp.stack([(selections[number] >= 0).sum() for _, number in self.trimmed])
        branches = self.branches(x)

        # Lanes take turns, since under vmap each would run the branches of all lengths.
        @jax.custom_batching.sequential_vmap
        def for_its_length(which: Int[Array, ""], x: Array) -> Array:
            return jax.lax.switch(which, branches, x)

        return for_its_length((np.array(self.lengths) == own).all(1).argmax(), x)

    def argument(
        self, x: Shaped[Array, "*axes"], selections: Sequence[Int[Array, "selected"]], model: Any
    ) -> Shaped[Array, "..."]:
        """Returns the selected and averaged activation, with NaN for padding."""
        x = gather(x, self.ragged, selections)
        if self.first_and_rest:
            first, rest = jnp.split(x, [1], axis := self.ragged[0][0])
            x = jnp.concatenate([first, jnp.nansum(rest, axis, keepdims=True)], axis)
        x = take(x, self.picks)
        if self.mean:
            x = (jnp.nanmean if self.ragged else jnp.mean)(x.astype(jnp.float32), self.mean)
        if not self.decoded:
            return x
        return (model.lens_at(self.site) if hasattr(model, "lens_at") else model.lens)(x)

    def branches(self, like: Shaped[Array, "..."]) -> list[Callable[[Array], Array]]:
        """Returns `fn` for each of `lengths`. Results of unequal shapes are padded with NaN."""

        def on_real_tokens(lengths: tuple[int, ...], x: Array) -> Array:
            for (axis, _), length in zip(self.trimmed, lengths, strict=True):
                x = jax.lax.slice_in_dim(x, 0, length, axis=axis)
            return jnp.asarray(self.fn(x) if self.fn else x)

        def padded(branch: Callable[[Array], Array], x: Array) -> Array:
            y = branch(x).astype(jnp.float32)
            ends = [(0, most - size) for most, size in zip(largest, y.shape, strict=True)]
            return jnp.pad(y, ends, constant_values=np.nan)

        branches = [functools.partial(on_real_tokens, lengths) for lengths in self.lengths]
        shapes = {jax.eval_shape(branch, like).shape for branch in branches}
        if len(set(map(len, shapes))) > 1:
            raise InputError(
                f"The fn of a record of {self.site!r} must return the same number of axes for "
                f"prompts of every length. It returns the shapes {sorted(shapes)[:4]}."
            )
        largest = np.max(list(shapes), 0)
        return [functools.partial(padded, b) if len(shapes) > 1 else b for b in branches]


@dataclasses.dataclass(frozen=True)
class Recording:
    """A record checked against a model.

    Attributes:
        loops: What it picks along the site's loops, after `ragged_loops`, as in `Capture`.
        coords: The indices along each axis that it keeps.
        tokens: If it holds single tokens, the number of their selection in `Layout.recorded`.
    """

    name: str
    capture: Capture
    loops: Picks
    coords: tuple[tuple[str, tuple[int, ...]], ...]
    tokens: int | None
    ragged_loops: tuple[tuple[int, int], ...]


def gather(
    x: Shaped[Array, "..."],
    ragged: Sequence[tuple[int, int]],
    selections: Sequence[Int[Array, "selected"]],
) -> Shaped[Array, "..."]:
    """Picks this example's own selections along some axes. Padding, which is -1, gives NaN."""
    for axis, number in ragged:
        indices = jnp.where(selections[number] < 0, x.shape[axis], selections[number])
        x = jnp.take(x.astype(jnp.float32), indices, axis, mode="fill", fill_value=np.nan)
    return x


def take(x: Shaped[Array, "..."], picks: Picks) -> Shaped[Array, "..."]:
    """Picks along the leading axes of x, each on its own."""
    for axis, pick in reversed(list(enumerate(picks))):
        if pick is not None:
            x = jnp.take(x, np.array(pick), axis=axis)
    return x
