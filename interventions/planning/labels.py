"""The labels of conditions in results: what each one edits, where, and with which numbers."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import xarray as xr

from interventions.language.each import Label, scalar_label
from interventions.language.edits import Term
from interventions.planning.columns import Column
from interventions.planning.grid import EditGrid, Grid
from interventions.planning.layout import Layout
from interventions.planning.swept import Swept, for_values, once_per_selector, values_of

# By column: a label, or a `Swept` of them that has None where a cell lacks the column.
Labels = dict[str, Any]


def coordinates_of(grid: Grid, layout: Layout, *, custom: bool) -> dict[str, xr.Variable]:
    """Returns each column of labels as a coordinate, over the dimensions that it varies on.

    `custom` applies what `Edit.labelled` gave.
    """
    labeller = _Labeller(layout)
    by_edit = [labeller.of_edit(part) for part in grid.parts]
    if custom:
        for labels, part in zip(by_edit, grid.parts, strict=True):
            labels |= part.edit.labels
    names = (name for labels in by_edit for name, label in labels.items() if label is not None)
    if not grid.is_list:
        return {name: _over_dimensions(name, by_edit[0][name], grid) for name in names}
    coords, shapes = {}, [part.shape for part in grid.parts]
    for name in dict.fromkeys(names):
        column = Column.of([labels.get(name) for labels in by_edit], shapes)
        coords[name] = xr.Variable("condition", label_array(column.values)[column.index])
    return coords | {"condition": xr.Variable("condition", np.arange(len(grid.conditions)))}


def label_array(labels: Sequence[Label | None]) -> np.ndarray:
    """Returns labels as an array, with "" for None.

    Numbers stay numbers beside text, so that both `== 3` and `== "all"` work.
    """
    filled = ["" if label is None else label for label in labels]
    mixed = len({issubclass(kind, str) for kind in set(map(type, filled))}) > 1
    return np.array(filled, object if mixed else None)


def _over_dimensions(name: str, label: Any, grid: Grid) -> xr.Variable:
    """Returns a column of one edit's grid, without the other dimensions that it is constant on."""
    values, shape = label_array(values_of(label)), grid.shape
    cells = values[label.index] if isinstance(label, Swept) else values.reshape([1] * len(shape))
    kept = {}
    for axis, (dimension, size) in enumerate(shape.items()):
        first = cells.take([0], axis)
        if dimension != name and (cells == first).all():
            cells = first
        else:
            kept[dimension] = size
    sizes = [kept.get(dimension, 1) for dimension in shape]
    return xr.Variable(tuple(kept), np.broadcast_to(cells, sizes).reshape([*kept.values()]).copy())


class _Labeller:
    """Finds the labels that the engine gives to the conditions of one sweep."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._steps = layout, layout.step_axis
        self._selection = once_per_selector(self._find_selection)

    def of_edit(self, grid: EditGrid) -> Labels:
        """Returns the columns of an edit, in the order in which its cells first have them."""
        described = [self._of_term(term, grid.dimensions) for term in grid.terms()]
        labels: Labels = {"edit": grid.edit.name, "site": "", self._steps: ""}
        order = list(labels)
        for name in dict.fromkeys(itertools.chain(*described)):
            given = [columns.get(name) for columns in described]
            alone = len(given) == 1 or name in grid.dimensions
            labels[name] = given[0] if alone else for_values(_joined, *given)
        labels |= {name: grid.along(name, values) for name, values in grid.dimensions.items()}
        if not (cells := set(_where_columns_begin(described, grid))):
            return labels
        for cell in sorted({0, *cells}):
            order += [name for term in grid.terms_at(cell) for name in self._of_term(term, ())]
            order += grid.dimensions
        return {name: labels[name] for name in order}

    def _of_term(self, term: Term, dimensions: Collection[str]) -> Labels:
        """Returns a term's site, selections and scalar arguments.

        An axis that is one of `dimensions` is left blank, since they have labels already.
        """
        labels = {"site": term.site}
        for axis, selector in {self._steps: None, **term.where}.items():
            is_blank = axis in dimensions
            labels[axis] = (
                "" if is_blank else for_values(self._selection, term.site, axis, selector)
            )
        for name, value in term.arguments.items():
            if value is not None:
                labels[name] = for_values(scalar_label, value)
        return {name: label for name, label in labels.items() if _is_ever_given(label)}

    def _find_selection(self, site: str, axis: str, selector: Any) -> Label | None:
        if axis == self._steps and not self._layout.site(site).loops:
            return None
        return self._layout.label(site, axis, selector)


def _is_ever_given(label: Any) -> bool:
    if isinstance(label, Swept):
        return any(value is not None for value in label.values)
    return label is not None


def _where_columns_begin(described: Sequence[Labels], grid: EditGrid) -> Iterator[int]:
    """Yields the first cell that has each column which some cells lack."""
    for labels in described if grid.dimensions else ():
        for label in labels.values():
            if isinstance(label, Swept) and None in label.values:
                has_it = [value is not None for value in label.values]
                yield int(label.first_cells(grid.shape)[has_it].min())


def _joined(*labels: Label | None) -> Label | None:
    """Returns the label that the terms of a condition share, or else all of theirs."""
    if labels.count(None) == len(labels):
        return None
    given = ["" if label is None else label for label in labels]
    if len(set(given)) == 1:
        return given[0]
    return " & ".join("_" if label == "" else str(label) for label in given)
