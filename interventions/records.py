"""What a sweep keeps of a run: records of sites, and metrics with named axes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from interventions.each import Each
from interventions.errors import InputError
from interventions.layout import Layout

# For each axis: an index, which drops the axis; some indices; or None for all of it.
Picks = tuple[int | tuple[int, ...] | None, ...]
# Scores one example, given the model's output, the example and the unedited output.
Metrics = Callable[[Any, Any, Any], Mapping[str, Any]]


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


def record(
    site: str,
    *,
    name: str | None = None,
    mean: str | Sequence[str] = (),
    fn: Callable[[Array], Array] | None = None,
    **where: Any,
) -> Record:
    """Keeps a site's activations, after any edits there, in float32.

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
    """What the program keeps at each visit to a site. `Keep(site)` is the whole activation."""

    site: str
    picks: Picks = ()
    mean: tuple[int, ...] = ()
    fn: Callable[[Array], Array] | None = None

    def __call__(self, x: Shaped[Array, "*axes"]) -> Shaped[Array, "..."]:
        x = take(x, self.picks)
        if self.mean:
            x = x.astype(jnp.float32).mean(self.mean)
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
    for axis, selector in request.where.items():
        selector = selector.values if isinstance(selector, Each) else selector
        indices = layout.indices(request.site, axis, selector).tolist()
        picks[axis] = indices[0] if isinstance(selector, int | np.integer) else tuple(indices)
    coords = {
        axis: pick
        for axis, size in layout.sizes[request.site].items()
        if isinstance(pick := picks.get(axis, tuple(range(size))), tuple)
    }
    left = [axis for axis in site.axes if axis in coords]
    if wrong := [axis for axis in request.mean if axis not in left]:
        raise InputError(
            f"Cannot average {request.site!r} over {wrong[0]!r}. Choose from: {', '.join(left)}."
        )
    mean = tuple(sorted({left.index(axis) for axis in request.mean}))
    # What `fn` returns has axes that we cannot name.
    gone = site.axes if request.fn else request.mean
    return Recording(
        request.name,
        Keep(request.site, tuple(map(picks.get, site.axes)), mean, request.fn),
        tuple(map(picks.get, site.loops)),
        tuple((axis, indices) for axis, indices in coords.items() if axis not in gone),
    )
