"""Cuts grids into sections, in each of which every term needs just one slot, and numbers them.

A slot is fixed by a term's site, the run that it reads and the shapes of its arrays. Most grids
vary none of those, and are one section.
"""

import collections
import itertools
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from interventions.language.by_example import PerExample
from interventions.language.each import Each
from interventions.language.edits import Term
from interventions.language.places import AMONG
from interventions.planning.grid import EditGrid, all_terms, swept_in, with_values
from interventions.planning.swept import Swept

# A number for each cell of a section. For an edit that sweeps nothing, it is a plain integer.
Numbers = Int[np.ndarray, "*grid"] | int
# The arguments that become an op's arrays, and those that choose which mean is read.
_ARRAYS = ("direction", "strength", "scale", "sample", "basis", "params")
_CHOOSE_A_MEAN = ("per_position", "over")


class Section(NamedTuple):
    """Conditions that have the same terms, but for `Swept` values.

    Attributes:
        conditions: Their numbers in the plan, rising.
        unders: By the place of each term that reads `under` an edit, the conditions that it reads.
    """

    terms: Sequence[Term]
    conditions: Numbers
    unders: dict[int, Numbers]

    def first_alike(self) -> Numbers:
        """Returns, for each of its conditions, the first that has the very same terms.

        A run that is read `under` repeats along the dimensions that only its reader sweeps.
        """
        if isinstance(self.conditions, int):
            return self.conditions
        shapes = [(1,) * self.conditions.ndim]

        def note_shape(name: str, value: Any) -> None:
            if isinstance(value, Swept):
                shapes.append(value.index.shape)

        for term in self.terms:
            with_values(term, note_shape)
        return self.conditions[tuple(map(slice, np.broadcast_shapes(*shapes)))]


class _Run(NamedTuple):
    """The terms of a run, and the term that reads it: its section's `unders`, and its place."""

    terms: Sequence[Term]
    reader: tuple[dict[int, Numbers], int] | None = None


def sections_of(grids: Sequence[EditGrid]) -> tuple[list[Section], int]:
    """Returns the sections of some grids, and the number of their conditions.

    The grids' cells come first. Each run that one of them reads `under` is a further condition,
    in the order of the readers, and so on for the runs that those read.
    """
    sections, count = [], 0
    waiting = collections.deque(
        (math.prod(grid.shape), [(cells, [_Run(terms)]) for cells, terms in _cut(grid)])
        for grid in grids
    )
    while waiting:
        size, parts = waiting.popleft()
        runs_per_cell, further = len(parts[0][1]), []
        for cells, runs in parts:
            read = []
            for offset, (terms, reader) in enumerate(runs):
                sections.append(
                    section := Section(terms, count + cells * runs_per_cell + offset, {})
                )
                if reader:
                    unders, place = reader
                    unders[place] = section.conditions
                for place, term in enumerate(terms):
                    if under := term.arguments.get("under"):
                        read.append(_Run(under.terms, (section.unders, place)))
            if read:
                further.append((cells, read))
        count += size * runs_per_cell
        if further:
            waiting.append((size, further))
    return sections, count


def _cut(grid: EditGrid) -> Iterator[tuple[Numbers, Sequence[Term]]]:
    """Yields the cells of each section of a grid, and its terms."""
    if not grid.dimensions:
        yield 0, grid.edit.terms
        return
    keys: dict[str, list[Sequence[Hashable]]] = collections.defaultdict(list)
    for term in all_terms(grid.edit):
        for dimension, own in _slot_keys(term):
            if len(set(own)) > 1:
                keys[dimension].append(own)
    # For each dimension that is cut, the groups of its indices whose keys agree.
    cuts = []
    for own_keys in keys.values():
        groups = collections.defaultdict(list)
        for index, key in enumerate(zip(*own_keys, strict=True)):
            groups[key].append(index)
        cuts.append(groups.values())
    for groups_chosen in itertools.product(*cuts):
        chosen = dict(zip(keys, groups_chosen, strict=True))
        indices = [
            np.array(chosen[name]) if name in chosen else np.arange(len(labels))
            for name, labels in grid.dimensions.items()
        ]
        yield np.ravel_multi_index(np.ix_(*indices), grid.shape), grid.terms(chosen)


def _slot_keys(term: Term) -> Iterator[tuple[str, Sequence[Hashable]]]:
    """Yields the dimension of each swept argument that can change a term's slot, and its keys.

    Values with equal keys lead to the same slot.
    """
    apart = {"site": term.site} | {name: term.arguments.get(name) for name in _CHOOSE_A_MEAN}
    for name, given in apart.items():
        if isinstance(given, Each):
            yield given.name or name, range(len(given.values or ()))
    if isinstance(among := term.where.get(AMONG), Each):
        yield among.name or AMONG, [getattr(x, "axes", type(x)) for x in among.values or ()]
    for name, swept in swept_in({name: term.arguments.get(name) for name in _ARRAYS}):
        yield swept.name or name, list(map(_form, swept.values or ()))


def _form(value: Any) -> Any:
    """Returns the structure, shapes and types of an argument's arrays, as a key."""
    if (kind := type(value)) is float or kind is int:
        return kind
    if isinstance(value, PerExample):
        return kind, _form(value.array)
    if kind is np.ndarray or isinstance(value, np.generic | jax.Array):
        return kind, value.shape, value.dtype
    leaves, structure = jax.tree.flatten(value)
    if len(leaves) == 1 and leaves[0] is value:
        return kind, np.shape(value), np.asarray(value).dtype
    return structure, *map(_form, leaves)
