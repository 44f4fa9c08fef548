"""Expands the `each` arguments of an edit into a labelled grid of conditions."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from interventions.errors import InputError
from interventions.language.each import Each, Label, scalar_label
from interventions.language.edits import Edit, Term
from interventions.planning.layout import Layout
from interventions.planning.lazy import Lazy

MOST_CONDITIONS = 1_000_000


@dataclasses.dataclass(frozen=True)
class Condition:
    """One cell of a grid: terms with nothing left to sweep, and its place on each dimension."""

    name: str
    terms: tuple[Term, ...]
    place: Mapping[str, Label]
    custom: Mapping[str, Label | None]

    def labels(self, layout: Layout, *, custom: bool) -> dict[str, Label]:
        """Returns its columns in results."""
        described = [_describe(term, layout) for term in self.terms]
        labels: dict[str, Label] = {"edit": self.name, "site": "", layout.step_axis: ""}
        for column in dict.fromkeys(itertools.chain(*described)):
            values = [columns.get(column, "") for columns in described]
            labels[column] = values[0] if len(set(values)) == 1 else " & ".join(map(_shown, values))
        found = {**labels, **self.place, **(self.custom if custom else {})}
        return {column: label for column, label in found.items() if label is not None}


@dataclasses.dataclass(frozen=True)
class Grid:
    """Conditions in row-major order, and the length of each dimension that they span."""

    conditions: Sequence[Condition]
    shape: Mapping[str, int]


def expand(edits: Edit | Sequence[Edit], layout: Layout, admit: Callable[[int], None]) -> Grid:
    """Returns the grid of one edit, or the grids of several laid along `condition`.

    `admit` is told the number of conditions before they are made, and may refuse them.
    """
    listed: list[Any] = list(edits) if isinstance(edits, list | tuple) else [edits]
    if not listed or not all(isinstance(edit, Edit) for edit in listed):
        raise InputError(f"Expected an edit such as zero(site), or a list of them; got {edits!r}.")
    dimensions = [_dimensions(edit, layout) for edit in listed]
    shapes = [tuple(map(len, labels.values())) for labels in dimensions]
    firsts = [0, *itertools.accumulate(map(math.prod, shapes))]
    if (total := firsts[-1]) > MOST_CONDITIONS:
        raise InputError(
            f"This sweep has {total:,} conditions; the limit is {MOST_CONDITIONS:,}. Split it."
        )
    admit(total)

    def make(number: int) -> Condition:
        which = bisect.bisect_right(firsts, number) - 1
        cell = map(int, np.unravel_index(number - firsts[which], shapes[which]))
        labels = dimensions[which]
        return _condition(listed[which], labels, dict(zip(labels, cell, strict=True)))

    conditions = Lazy(lambda: total, make)
    if isinstance(edits, Edit):
        return Grid(conditions, {name: len(labels) for name, labels in dimensions[0].items()})
    return Grid(conditions, {"condition": total})


def _dimensions(edit: Edit, layout: Layout) -> dict[str, tuple[Label, ...]]:
    """Returns the labels along each swept dimension."""
    dimensions: dict[str, tuple[Label, ...]] = {}
    for term in _terms(edit):
        for argument, swept in _swept({"site": term.site, **term.where, **term.arguments}):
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


def baseline_terms(baseline: Edit | None, layout: Layout) -> tuple[Term, ...]:
    """Returns the terms of a baseline, which must be one condition."""
    if baseline is None:
        return ()
    if not isinstance(baseline, Edit):
        raise InputError(f"baseline takes one edit, not {baseline!r}. Join several with compose.")
    if swept := list(_dimensions(baseline, layout)):
        raise InputError(
            f"A baseline is one run, but {baseline!r} sweeps {swept[0]!r}. Run a sweep for each "
            "baseline, or compose it with the edits."
        )
    return baseline.terms


def donors_of(edits: Any) -> Iterator[Any]:
    """Yields every donor that some edits name, and every set that they take a mean over."""
    for edit in edits if isinstance(edits, list | tuple) else [edits]:
        for term in _terms(edit) if isinstance(edit, Edit) else ():
            donor = term.arguments.get("donor", term.arguments.get("over"))
            yield from (donor.values or ()) if isinstance(donor, Each) else (donor,)


def _terms(edit: Edit) -> Iterator[Term]:
    """Yields an edit's terms, each after those of any edit that it reads under."""
    for term in edit.terms:
        if under := term.arguments.get("under"):
            yield from _terms(under)
        yield term


def _swept(arguments: Mapping[str, Any]) -> Iterator[tuple[str, Each]]:
    for name, value in arguments.items():
        if isinstance(value, Each):
            yield name, value
        elif type(value) is dict:
            yield from _swept(value)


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


def _condition(
    edit: Edit, dimensions: Mapping[str, Sequence[Label]], cell: Mapping[str, int]
) -> Condition:
    def pick(argument: str, value: Any) -> Any:
        if isinstance(value, Each):
            index = cell[value.name or argument]
            return value.values[index] if value.values else index
        if type(value) is dict:
            return {name: pick(name, inner) for name, inner in value.items()}
        if isinstance(value, Edit):
            return Edit(tuple(map(settle, value.terms)), value.name)
        return value

    def settle(term: Term) -> Term:
        swept = frozenset(name for name, _ in _swept(term.where))
        where, arguments = pick("", term.where), pick("", term.arguments)
        return Term(term.kind, pick("site", term.site), where, arguments, swept)

    place = {name: dimensions[name][index] for name, index in cell.items()}
    return Condition(edit.name, tuple(map(settle, edit.terms)), place, edit.labels)


def _shown(label: Label) -> str:
    return "_" if label == "" else str(label)


def _describe(term: Term, layout: Layout) -> dict[str, Label]:
    """Returns a term's site, selections and scalar arguments."""
    where = {layout.step_axis: None, **term.where} if layout.site(term.site).loops else term.where
    labels = {axis: layout.label(term.site, axis, selector) for axis, selector in where.items()}
    for name, value in term.arguments.items():
        if (label := scalar_label(value)) is not None:
            labels[name] = label
    return {"site": term.site, **labels}
