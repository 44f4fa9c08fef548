"""Finds the grid of conditions that the `each` arguments of some edits span."""

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from interventions.errors import InputError
from interventions.language.each import Each, Label, scalar_label
from interventions.language.edits import Edit, Term
from interventions.planning.layout import Layout
from interventions.planning.swept import Swept

MOST_CONDITIONS = 1_000_000


class EditGrid(NamedTuple):
    """One edit, and the labels along each dimension that it sweeps. Its cells are conditions."""

    edit: Edit
    dimensions: Mapping[str, tuple[Label, ...]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each dimension."""
        return tuple(map(len, self.dimensions.values()))

    def terms(self, chosen: Mapping[str, Sequence[int]] | None = None) -> tuple[Term, ...]:
        """Returns the edit's terms with a `Swept`, or its only value, in place of every `each`.

        `chosen` narrows some dimensions to these indices.
        """
        if not self.dimensions:
            return self.edit.terms

        def replaced(argument: str, given: Any) -> Any:
            if not isinstance(given, Each):
                return given
            name = given.name or argument
            values = given.values or range(len(self.dimensions[name]))
            if chosen and name in chosen:
                return self.along(name, [values[index] for index in chosen[name]])
            return self.along(name, values)

        return tuple(with_values(term, replaced) for term in self.edit.terms)

    def terms_at(self, cell: int) -> tuple[Term, ...]:
        """Returns the terms of one condition. Cells count in row-major order."""
        indices = zip(self.dimensions, np.unravel_index(cell, self.shape), strict=True)
        return self.terms({name: [int(index)] for name, index in indices})

    def along(self, dimension: str, values: Sequence[Any]) -> Any:
        """Returns values that vary along one dimension as a `Swept`, or a single one as it is."""
        if len(values) == 1:
            return values[0]
        shape = [-1 if name == dimension else 1 for name in self.dimensions]
        return Swept(values, np.arange(len(values)).reshape(shape))


class Condition(NamedTuple):
    """One cell of a grid: terms with nothing left to sweep."""

    terms: tuple[Term, ...]


class Conditions(Sequence[Condition]):
    """The cells of some grids, one grid after another. Only messages need to look one up."""

    def __init__(self, grids: Sequence[EditGrid]) -> None:
        self._grids = grids
        self._firsts = [0, *itertools.accumulate(math.prod(grid.shape) for grid in grids)]

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, number: Any) -> Any:
        number = range(len(self))[number]
        which = bisect.bisect_right(self._firsts, number) - 1
        return Condition(self._grids[which].terms_at(number - self._firsts[which]))


@dataclasses.dataclass(frozen=True)
class Grid:
    """All the conditions of a sweep.

    Attributes:
        parts: The grid of each edit.
        is_list: Whether the edits came as a list, so that results have the one dimension
            `condition` in place of theirs.
    """

    parts: Sequence[EditGrid]
    is_list: bool

    @functools.cached_property
    def conditions(self) -> Conditions:
        """The conditions, by number."""
        return Conditions(self.parts)

    @property
    def shape(self) -> dict[str, int]:
        """The length of each dimension that the conditions span in results."""
        if self.is_list:
            return {"condition": len(self.conditions)}
        return {name: len(labels) for name, labels in self.parts[0].dimensions.items()}


def expand(edits: Edit | Sequence[Edit], layout: Layout) -> Grid:
    """Returns the grid of one edit, or the grids of several laid along `condition`."""
    listed: list[Any] = list(edits) if isinstance(edits, list | tuple) else [edits]
    if not listed or not all(isinstance(edit, Edit) for edit in listed):
        raise InputError(f"Expected an edit such as zero(site), or a list of them; got {edits!r}.")
    parts = [EditGrid(edit, _dimensions(edit, layout)) for edit in listed]
    if (total := sum(math.prod(part.shape) for part in parts)) > MOST_CONDITIONS:
        raise InputError(
            f"This sweep has {total:,} conditions; the limit is {MOST_CONDITIONS:,}. Split it."
        )
    return Grid(parts, is_list=not isinstance(edits, Edit))


def baseline_grid(baseline: Edit | None, layout: Layout) -> EditGrid | None:
    """Returns a baseline as a grid of one cell, or None if it edits nothing."""
    if baseline is None:
        return None
    if not isinstance(baseline, Edit):
        raise InputError(f"baseline takes one edit, not {baseline!r}. Join several with compose.")
    if swept := list(_dimensions(baseline, layout)):
        raise InputError(
            f"A baseline is one run, but {baseline!r} sweeps {swept[0]!r}. Run a sweep for each "
            "baseline, or compose it with the edits."
        )
    return EditGrid(baseline, {}) if baseline.terms else None


def with_values(term: Term, replace: Callable[[str, Any], Any]) -> Term:
    """Returns a term with `replace(name, value)` for its site, its selectors and its arguments.

    It reaches the values of dicts, and the terms of an edit that is read `under`.
    """

    def visit(name: str, value: Any) -> Any:
        if type(value) is dict:
            return {key: visit(key, inner) for key, inner in value.items()}
        if isinstance(value, Edit):
            return Edit(tuple(with_values(inner, replace) for inner in value.terms), value.name)
        return replace(name, value)

    swept = term.swept | {name for name, _ in swept_in(term.where)}
    where, arguments = visit("", term.where), visit("", term.arguments)
    return Term(term.kind, visit("site", term.site), where, arguments, swept)


def _dimensions(edit: Edit, layout: Layout) -> dict[str, tuple[Label, ...]]:
    """Returns the labels along each swept dimension."""
    dimensions: dict[str, tuple[Label, ...]] = {}
    for term in all_terms(edit):
        for argument, swept in swept_in({"site": term.site, **term.where, **term.arguments}):
            name = swept.name or argument
            if name in ("example", "condition", "edit"):
                raise InputError(f"Results already use the name {name!r}. Choose another.")
            for labels in _labels(term, argument, swept, layout):
                if dimensions.setdefault(name, labels) != labels:
                    raise InputError(
                        f"{edit!r} sweeps {name!r} over two different sets of values. Name one, "
                        "as in each(name='other'), or pass the edits as a list."
                    )
                if len(set(labels)) < len(labels):
                    raise InputError(f"{edit!r} sweeps {name!r} over the same value twice.")
    if clash := [name for name in dimensions if name in edit.labels]:
        raise InputError(
            f"{edit!r} sweeps {clash[0]!r}, so one label cannot stand for it. Choose another name, "
            "or label its values by giving each a dict."
        )
    return dimensions


def donors_of(edits: Any) -> Iterator[Any]:
    """Yields every donor that some edits name, and every set that they take a mean over."""
    for edit in edits if isinstance(edits, list | tuple) else [edits]:
        for term in all_terms(edit) if isinstance(edit, Edit) else ():
            donor = term.arguments.get("donor", term.arguments.get("over"))
            yield from (donor.values or ()) if isinstance(donor, Each) else (donor,)


def all_terms(edit: Edit) -> Iterator[Term]:
    """Yields an edit's terms, each after those of any edit that it reads under."""
    for term in edit.terms:
        if under := term.arguments.get("under"):
            yield from all_terms(under)
        yield term


def swept_in(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Each]]:
    """Yields every `each` among some arguments and in their dicts, with the name it stands at."""
    for name, value in arguments.items():
        if isinstance(value, Each):
            yield name, value
        elif type(value) is dict:
            yield from swept_in(value)


def _labels(term: Term, argument: str, swept: Each, layout: Layout) -> Iterator[tuple[Label, ...]]:
    """Yields the labels of a swept argument, once for each site that they depend on."""
    reads = term.kind == "patch" and argument.startswith("source_")
    axis = argument.removeprefix("source_") if reads else argument
    if swept.labels:
        yield swept.labels
    elif argument in term.where or reads:
        for site in (term.site.values or ()) if isinstance(term.site, Each) else (term.site,):
            selectors = swept.values or range(layout.size(site, axis))
            yield tuple(layout.label(site, axis, selector) for selector in selectors)
    elif swept.values:
        labels = tuple(label for v in swept.values if (label := scalar_label(v)) is not None)
        yield labels if len(labels) == len(swept.values) else tuple(range(len(swept.values)))
    else:
        raise InputError(f"{argument}=each needs its values, as in {argument}=each([...]).")
