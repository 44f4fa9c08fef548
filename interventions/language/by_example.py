"""`per_example` and `field` mark a selector or an argument that has a value for each example."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, PyTree, Shaped

from interventions.errors import InputError, suggest
from interventions.language.fields import from_cells


@dataclasses.dataclass(frozen=True, eq=False)
class PerExample:
    """Made by `per_example`. `values` is a tuple, or an array with a leading example axis."""

    values: Any
    name: str

    @functools.cached_property
    def array(self) -> Shaped[np.ndarray, "example ..."]:
        """The values stacked, for an argument that is a number or an array."""
        if is_traced(self.values):
            return self.values
        try:
            array = np.asarray(self.values)
        except ValueError:
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{self!r} must hold numbers, or arrays of one shape.")
        return array

    def require(self, count: int, argument: str) -> None:
        """Refuses any other number of values."""
        if len(self.values) != count:
            raise InputError(f"{argument} has {len(self.values)} values for {count} examples.")

    def map(self, prepare: Callable[[Any], Any]) -> "PerExample":
        """Returns `prepare` of each example's value."""
        if is_traced(self.values):
            return PerExample(jax.vmap(prepare)(self.values), self.name)
        return PerExample(tuple(map(prepare, self.values)), self.name)

    def padded(self) -> "PerExample":
        """Adds rows of zeros to each example's matrix, until all have as many rows."""
        if is_traced(self.values):
            return self
        most = max(map(len, self.values), default=0)
        return self.map(lambda rows: np.pad(rows, ((0, most - len(rows)), (0, 0))))

    def __repr__(self) -> str:
        return f"per_example(<{len(self.values)} values>)"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FromField(PerExample):
    """Made by `field`. It has no values until `read` takes them from the data.

    Attributes:
        pending: What an edit's constructor would have done to the values, had it had them.
    """

    pending: tuple[Callable[[PerExample], PerExample], ...] = ()

    def read(self, fields: Mapping[str, Any]) -> PerExample:
        """Returns its values in data with these fields."""
        if self.name not in fields:
            advice = suggest(self.name, fields) if fields else "Add it with with_fields."
            raise InputError(f"The data has no field {self.name!r}. {advice}")
        column = fields[self.name]
        if column.dtype.kind == "U":
            cells = column.tolist()
            example = next((n for n, x in enumerate(cells) if from_cells([x]) == [x]), 0)
            raise InputError(
                f"{self!r} needs numbers, and example {example} has the text {cells[example]!r}. "
                f"To select where a field's text stands in each prompt, write {self.name!r} alone."
            )
        is_uneven = column.dtype == object
        found = PerExample(tuple(column) if is_uneven else column, self.name)
        try:
            for step in self.pending:
                found = step(found)
        except InputError as error:
            raise InputError(f"{self!r}: {error}") from None
        return found

    def require(self, count: int, argument: str) -> None:
        """Refuses it, since it has reached code that needs its values without being read."""
        raise InputError(f"{argument}={self!r} cannot be read here. Use per_example.")

    def map(self, prepare: Callable[[Any], Any]) -> "FromField":
        """Puts off `prepare` until the values are read."""
        return FromField((), self.name, (*self.pending, lambda found: found.map(prepare)))

    def padded(self) -> "FromField":
        """Puts off the padding until the values are read."""
        return FromField((), self.name, (*self.pending, PerExample.padded))

    def __repr__(self) -> str:
        return f"field({self.name!r})"


def per_example(values: Iterable[Any], *, name: str = "per example") -> PerExample:
    """Gives each example its own selector or argument, in the order of the examples.

    `zero("z_H", position=per_example([3, [4, 5]]))` zeroes position 3 of the first example, and
    positions 4 and 5 of the second. Without this mark, a list means the same in every example.

    Args:
        values: What the selector or argument would be for each example alone.
        name: How results label the selection.
    """
    if isinstance(values, str | Mapping | set) or not np.iterable(values):
        raise InputError(f"per_example takes a list or an array, in order; not {values!r}.")
    if is_traced(values):
        return PerExample(values, name)
    return PerExample(np.array(values) if hasattr(values, "shape") else tuple(values), name)


def field(name: str) -> FromField:
    """Gives each example its own selector or argument, from a field of the data.

    `zero("z_H", position=field("cell"))` is like `per_example`, but the values stay with their
    examples however the data is sliced, shuffled or joined. Add them with `data.with_fields`.
    """
    if not isinstance(name, str):
        raise InputError(f"field takes a field's name, not {name!r}. For values, use per_example.")
    return FromField((), name)


def is_traced(tree: PyTree) -> bool:
    """Says whether any array in a tree is one that `jax.grad` or the like is tracing."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def value_in(value: Any, example: int) -> Any:
    """Returns a number or an array as one example has it."""
    return value.array[example] if isinstance(value, PerExample) else value


def owners_of(count: int, other_sets: Iterable[int]) -> Int[np.ndarray, "pool"]:
    """Says whose values each example takes, and then each donor in sets of these sizes.

    A donor takes those of its example. One that serves all the examples has none, and gets -1.
    """
    sizes = [count, *other_sets]
    return np.concatenate([np.arange(n) if n == count else np.full(n, -1) for n in sizes])


def subset(tree: PyTree, chosen: Int[np.ndarray, "chosen"], count: int) -> PyTree:
    """Returns the arguments of an edit or a record, with each `per_example` cut to `chosen`."""
    if isinstance(tree, FromField):
        return tree
    if isinstance(tree, PerExample):
        tree.require(count, "per_example")
        return PerExample(tuple(tree.values[example] for example in chosen), tree.name)
    if type(tree) is dict:
        # JAX would sort the keys, which changes the order of a result's labels.
        return {name: subset(value, chosen, count) for name, value in tree.items()}
    if not any(isinstance(leaf, PerExample) for leaf in jax.tree.leaves(tree)):
        return tree
    return jax.tree.map(lambda leaf: subset(leaf, chosen, count), tree)
