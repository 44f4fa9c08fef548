"""What a sweep keeps of a run: records of sites, and metrics with named axes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from interventions.each import Each, brief
from interventions.errors import InputError
from interventions.layout import Layout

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

    Among prompts of mixed lengths, a position that one lacks is NaN, and `mean` skips it.

    Args:
        site: What to keep.
        name: The variable in the result; by default the site's name.
        mean: Axes of the activation to average over, on the device.
        fn: A JAX function to apply to the selected and averaged activation, on the device.
        **where: Selectors, as for edits. One number drops the axis, as in NumPy.
    """
    return Record(site, name or site, (mean,) if isinstance(mean, str) else tuple(mean), fn, where)


@dataclasses.dataclass(frozen=True)
class Keep:
    """What the program keeps at each visit to a site. `Keep(site)` is the whole activation.

    `ragged` pairs each axis that is picked by example with the number of a lane's selection.
    """

    site: str
    picks: Picks = ()
    mean: tuple[int, ...] = ()
    fn: Callable[[Array], Array] | None = None
    ragged: tuple[tuple[int, int], ...] = ()
    decoded: bool = False

    def __call__(
        self,
        x: Shaped[Array, "*axes"],
        selections: Sequence[Int[Array, "selected"]] = (),
        model: Any = None,
    ) -> Shaped[Array, "..."]:
        for axis, number in self.ragged:
            indices = jnp.where(selections[number] < 0, x.shape[axis], selections[number])
            x = jnp.take(x.astype(jnp.float32), indices, axis, mode="fill", fill_value=np.nan)
        x = take(x, self.picks)
        if self.mean:
            x = (jnp.nanmean if self.ragged else jnp.mean)(x.astype(jnp.float32), self.mean)
        x = model.lens(x) if self.decoded else x
        return jnp.asarray(self.fn(x.astype(jnp.float32))) if self.fn else x


@dataclasses.dataclass(frozen=True)
class Recording:
    """A record checked against a model. `coords` are the indices along the axes that it keeps."""

    name: str
    keep: Keep
    loops: Picks
    coords: tuple[tuple[str, tuple[int, ...]], ...]


def take(x: Shaped[Array, "..."], picks: Picks) -> Shaped[Array, "..."]:
    """Picks along the leading axes of x, each on its own."""
    for axis, pick in reversed(list(enumerate(picks))):
        if pick is not None:
            x = jnp.take(x, np.array(pick), axis=axis)
    return x


def resolve(request: Record | str, layout: Layout) -> Recording:
    """Checks a record, or the name of a site to keep whole."""
    request = request if isinstance(request, Record) else record(request)
    site = layout.site(request.site)
    picks: dict[str, int | tuple[int, ...]] = {}
    coords, ragged = {}, []
    for axis in dict.fromkeys([*layout.sizes[request.site], *request.where]):
        layout.size(request.site, axis)
        selector = request.where.get(axis)
        selector = selector.values if isinstance(selector, Each) else selector
        single = isinstance(selector, int | np.integer)
        if positions := layout.ragged(axis):
            selection = positions.select(selector, argument=axis)
            ragged.append((site.axes.index(axis), positions.keep(selection)))
            count = int((selection.indices[: positions.count] >= 0).sum(1).max())
            indices = labels = tuple(range(count))
            single |= callable(selector) and count == 1
            if (
                isinstance(selector, list | tuple | range)
                and np.asarray(selector).dtype.kind == "i"
            ):
                labels = tuple(map(int, selector))
        else:
            indices = labels = tuple(layout.indices(request.site, axis, selector).tolist())
        if axis in request.where or positions:
            picks[axis] = indices[0] if single else indices
        if not single:
            coords[axis] = labels
    left = [axis for axis in site.axes if axis in coords]
    if wrong := [axis for axis in request.mean if axis not in left]:
        raise InputError(
            f"Cannot average {request.site!r} over {wrong[0]!r}. Choose from: {', '.join(left)}."
        )
    mean = tuple(sorted({left.index(axis) for axis in request.mean}))
    # What `fn` returns has axes that we cannot name.
    gone = site.axes[-1:] if request.decoded else site.axes if request.fn else request.mean
    on_axes = tuple(map(picks.get, site.axes))
    return Recording(
        request.name,
        Keep(request.site, on_axes, mean, request.fn, tuple(ragged), request.decoded),
        tuple(map(picks.get, site.loops)),
        tuple((axis, indices) for axis, indices in coords.items() if axis not in gone),
    )
