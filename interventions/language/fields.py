"""The user's own values for each example, which travel with the data."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree, Shaped

from interventions.errors import InputError, suggest

Column = Shaped[np.ndarray, "example ..."]
_INT32 = np.iinfo(np.int32)
# A leading zero or space marks text, such as 007.
_NUMBER = r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?"
_NUMBERS = re.compile(rf"{_NUMBER}|\[ *{_NUMBER}( *, *{_NUMBER})* *\]", re.ASCII)


@jax.tree_util.register_pytree_with_keys_class
class Fields(dict[str, Any]):
    """Named columns with a value for each example. In a metric, they hold one example's values.

    A column is text, numbers, or arrays of numbers. Only numbers of one shape reach the devices,
    and so the metrics. The others serve as selectors and as labels.
    """

    @classmethod
    def of(cls, given: Mapping[str, Any], count: int) -> "Fields":
        """Checks the values of `count` examples. One number or string stands for all of them."""
        return cls({name: _column(name, values, count) for name, values in given.items()})

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, Any]]) -> "Fields":
        """Gathers the fields of single examples, which must all have the same ones."""
        names = list(dict.fromkeys(name for row in rows for name in row))
        for number, row in enumerate(rows):
            if lacking := [name for name in names if name not in row]:
                raise InputError(
                    f"Example {number} lacks the field {lacking[0]!r}. Give it to all, or to none."
                )
        return cls.of({name: [row[name] for row in rows] for name in names}, len(rows))

    def take(self, examples: Any) -> "Fields":
        """Returns the fields of the examples that an array of indices, or a slice, picks."""
        return Fields({name: column[examples] for name, column in self.items()})

    def joined(self, other: "Fields") -> "Fields":
        """Returns the fields of these examples, followed by those of others."""
        if uneven := sorted(self.keys() ^ other.keys()):
            raise InputError(
                f"Only one of the two sets has the field {uneven[0]!r}. Give it to both, with "
                "with_fields, and then join them."
            )
        both = {name: [*self[name], *other[name]] for name in self}
        return Fields({name: _column(name, values, len(values)) for name, values in both.items()})

    def for_devices(self) -> "Fields":
        """Returns the columns that a compiled program can hold without changing their values."""
        return Fields({name: column for name, column in self.items() if _fits_a_device(column)})

    def is_text(self, name: str) -> bool:
        """Says whether there is a column of text by this name."""
        return name in self and self[name].dtype.kind == "U"

    def __missing__(self, name: str) -> Any:
        advice = suggest(name, self) if self else "Add it to the data with with_fields."
        raise InputError(
            f"There is no field {name!r} here. {advice} A metric sees only fields whose values "
            "are numbers of one shape, within 32 bits."
        )

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
        """Gives JAX the columns, in an order that does not depend on how they were added."""
        names = tuple(sorted(self))
        return [(jax.tree_util.DictKey(name), self[name]) for name in names], names

    @classmethod
    def tree_unflatten(cls, names: Sequence[str], columns: Iterable[Any]) -> "Fields":
        """Undoes `tree_flatten_with_keys`."""
        return cls(zip(names, columns, strict=True))


def fields_of(data: Any) -> Fields:
    """Returns the fields that some data carries, which may be none."""
    fields = getattr(data, "fields", None)
    return fields if isinstance(fields, Fields) else Fields()


def replace_fields(data: PyTree, fields: Fields) -> PyTree:
    """Returns arrays of examples with other fields, if they have a place for any."""
    old = fields_of(data)
    return jax.tree.map(lambda x: fields if x is old else x, data, is_leaf=lambda x: x is old)


def from_cells(cells: Sequence[str]) -> list[Any]:
    """Reads a column of a CSV file: as numbers, or lists of them, if every cell is one."""
    return list(map(json.loads if all(map(_NUMBERS.fullmatch, cells)) else str, cells))


def _column(name: Any, values: Any, count: int) -> Column:
    if not isinstance(name, str) or not name.strip():
        raise InputError(f"A field's name is text, not {name!r}.")
    if isinstance(values, Mapping | Set):
        raise InputError(f"The field {name!r} takes a list or an array, in the examples' order.")
    is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
    if is_numeric and values.shape[:1] == (count,):
        return values.copy()
    rows = [values] * count if isinstance(values, str) or not np.iterable(values) else list(values)
    if len(rows) != count:
        raise InputError(f"The field {name!r} has {len(rows)} values for {count} examples.")
    if all(isinstance(row, str) for row in rows):
        return np.array(rows, str)
    arrays = [_numbers(name, example, row) for example, row in enumerate(rows)]
    if len({array.shape for array in arrays}) == 1:
        return np.stack(arrays)
    return np.fromiter(arrays, object, count)


def _numbers(name: str, example: int, value: Any) -> Shaped[np.ndarray, "..."]:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        array = np.array(None)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"Example {example} has {value!r:.60} as its {name!r}. A field is text in every "
            "example, or else a number or an array of numbers in every example."
        )
    return array


def _fits_a_device(column: Column) -> bool:
    if not isinstance(column, np.ndarray):
        return True
    if column.dtype.kind in "iu":
        return bool(((column >= _INT32.min) & (column <= _INT32.max)).all())
    return column.dtype.kind in "bf"
