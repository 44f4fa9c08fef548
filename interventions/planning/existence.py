"""Checks selections against sites that only some layers have. An edit elsewhere would do nothing.

A swept place that lacks the site is absent from the result, as a position is from a short prompt.
One that was asked for by its number is refused.
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool

from interventions.errors import InputError
from interventions.language.places import Places
from interventions.planning.layout import Layout
from interventions.planning.swept import for_values, values_of

Mask = Bool[np.ndarray, "*example size"]


def narrowed(
    layout: Layout,
    site: str,
    masks: dict[str, Any],
    where: Mapping[str, Any],
    swept: frozenset[str],
    source_step: Any = None,
) -> dict[str, Any]:
    """Returns a term's masks, with no position selected wherever it could not act.

    Args:
        layout: The model's sites.
        site: The term's.
        masks: What it selects on each axis. Any may be `Swept`.
        where: Its selectors.
        swept: The names of those that came from an `each`.
        source_step: The step that it reads, if that is not the one that it writes. Layers that lack
            the site in that step are left out.
    """
    if layout.site(site).only is None:
        return masks
    loops, exists, masks = layout.site(site).loops, layout.existing(site), dict(masks)
    for axis in loops:
        if axis not in swept:
            require_at(layout, site, axis, values_of(where.get(axis))[0])
    acts: Any = True
    if source_step is not None:
        at_source = for_values(lambda step: exists[np.ravel(step)].all(0), source_step)
        acts = for_values(np.any, at_source)
        if len(loops) == 2:
            masks[loops[1]] = for_values(np.logical_and, masks[loops[1]], at_source)
    acts = for_values(functools.partial(_meets, exists), acts, *(masks[axis] for axis in loops))
    if all(values_of(acts)):
        return masks
    if not any(values_of(acts)) and not swept.intersection(loops):
        raise InputError(f"This edit selects no place that has {site!r}. {described(layout, site)}")
    return masks | {"position": for_values(_unless_absent, masks["position"], acts)}


def require_at(layout: Layout, site: str, axis: str, selector: Any) -> None:
    """Refuses a list of indices along one loop, or one index, if any of them lacks the site."""
    if selector is None or isinstance(selector, str | slice) or layout.site(site).only is None:
        return
    found = layout.masks(site, {axis: selector}, frozenset())[axis]
    if len(lacking := np.flatnonzero(np.atleast_2d(found).any(0) & ~_along(layout, site, axis))):
        raise InputError(f"There is no {site!r} in {axis} {lacking[0]}. {described(layout, site)}")


def require_among(layout: Layout, site: str, chosen: Places) -> None:
    """Does the same for the members of a set of places."""
    for member in () if chosen.inverted else chosen.members:
        for axis, selector in zip(chosen.axes, member, strict=True):
            if axis in layout.site(site).loops:
                require_at(layout, site, axis, selector)


def described(layout: Layout, site: str) -> str:
    """Says where a site exists."""
    return f"It is only in {layout.site(site).where_it_is}."


def _along(layout: Layout, site: str, axis: str) -> Mask:
    """Marks the indices of one loop at which a site ever exists."""
    others = (n for n, loop in enumerate(layout.site(site).loops) if loop != axis)
    return np.asarray(layout.existing(site).any(tuple(others)))


def _meets(exists: Bool[np.ndarray, "*loops"], has_source: bool, *masks: Mask) -> bool:
    chosen = [np.atleast_2d(mask).any(0) for mask in masks]
    return bool(has_source and exists[np.ix_(*chosen)].any())


def _unless_absent(positions: Mask, acts: bool) -> Mask:
    return positions if acts else np.zeros_like(positions)
