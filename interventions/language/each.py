"""`each` marks an argument of an edit as an axis of the sweep."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from interventions.errors import InputError
from interventions.language.by_example import PerExample, is_traced

Label = int | float | str


@dataclasses.dataclass(frozen=True, eq=False)
class Each:
    """Stands for every index of an axis (`step=each`), or for given values (`each([1, 2])`).

    Attributes:
        values: None stands for every index.
        labels: How results name the values, if a mapping gave that.
        name: The dimension of results, if it is not named after the argument.
    """

    values: tuple[Any, ...] | None = None
    labels: tuple[Label, ...] | None = None
    name: str | None = None

    def __call__(
        self, values: Iterable[Any] | Mapping[Any, Any] | None = None, *, name: str | None = None
    ) -> "Each":
        """Sweeps over `values`, or over every index of the axis if there are none.

        Args:
            values: One value for each condition. The keys of a mapping label them.
            name: The result's dimension; by default the argument's name. Arguments that
                share a name vary together, and the others form a grid.
        """
        if values is None:
            return Each(name=name)
        if isinstance(values, str) or not np.iterable(values):
            raise InputError(f"each takes a list of values, such as each([{values!r}]).")
        if isinstance(values, Mapping):
            swept = Each(tuple(values.values()), tuple(map(_label, values)), name)
        else:
            swept = Each(tuple(values), None, name)
        if not swept.values:
            raise InputError("each was given no values, so there is nothing to run.")
        return swept

    def __repr__(self) -> str:
        given = [] if self.values is None else [brief(list(self.labels or self.values))]
        given += [f"name={self.name!r}"] * bool(self.name)
        return f"each({', '.join(given)})" if given else "each"


each = Each()


def brief(value: Any) -> str:
    """Returns an argument as short text: an array by its shape, and a function by its name."""
    if (label := scalar_label(value)) is not None:
        return repr(label)
    if isinstance(value, list) or type(value) is tuple:
        shown = [*map(brief, value[:3]), f"... {len(value)} in all"]
        return f"[{', '.join(map(brief, value) if len(value) <= 6 else shown)}]"
    if type(value) is dict:
        return f"{{{', '.join(f'{name!r}: {brief(x)}' for name, x in value.items())}}}"
    if hasattr(value, "shape"):
        return f"<array {' x '.join(map(str, value.shape))}>"
    return getattr(value, "__name__", None) or repr(value).partition("\n")[0]


def scalar_label(value: Any) -> Label | None:
    """Returns a number or a string as a plain Python value, and None for anything else."""
    if isinstance(value, int | float | str):
        return value
    if getattr(value, "shape", None) != ():
        return None
    return value.item() if isinstance(value, np.generic) or not is_traced(value) else None


def _label(key: Any) -> Label:
    label = scalar_label(key)
    return str(key) if label is None else label


def for_each(value: Any, prepare: Callable[[Any], Any]) -> Any:
    """Applies `prepare` to an argument, or to each of its swept values and each example's."""
    if isinstance(value, PerExample):
        return value.map(prepare)
    if not isinstance(value, Each):
        return prepare(value)
    if value.values is None:
        return value
    return dataclasses.replace(value, values=tuple(for_each(x, prepare) for x in value.values))
