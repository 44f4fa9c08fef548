"""Joins the results of several models into one Dataset, along the dimension `model`."""

import collections
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Int
from xarray.core import indexing

from interventions.errors import InputError
from interventions.language.each import Label

MODEL = "model"
# For each dimension of the joined result: where one model's own result has each index, or -1.
Places = Mapping[Hashable, Int[np.ndarray, "joined"]]


def joined(results: Mapping[Label, xr.Dataset | None]) -> xr.Dataset:
    """Returns one result, in which every variable has a leading `model` dimension.

    Models are aligned by the labels of their conditions. Where one lacks a condition, such as a
    layer, its values are NaN and `present` is false. A coordinate has the new dimension only if
    it differs between models. Streamed records stay on disk until they are indexed.

    Args:
        results: By each model's label. None stands for a model that has not started.
    """
    parts = [result for result in results.values() if result is not None]
    _require_alike({label: result for label, result in results.items() if result is not None})
    aligned = {axis: _aligned(parts, axis) for axis in parts[0].dims}
    found = iter(range(len(parts)))
    numbers = [None if result is None else next(found) for result in results.values()]
    places = [{axis: own[n] for axis, (_, own) in aligned.items()} for n in range(len(parts))]
    sizes = {axis: len(own[0]) for axis, (_, own) in aligned.items()}

    def stack(name: Hashable, *, is_label: bool = False) -> _Stack:
        sources = [
            (parts[n][name].variable, places[n]) if n is not None and name in parts[n] else None
            for n in numbers
        ]
        return _Stack(sources, sizes, _filler(name) if is_label else np.nan)

    coords: dict[Hashable, Any] = {MODEL: _labels(list(results))}
    coords |= {axis: labels for axis, (labels, _) in aligned.items() if labels is not None}
    for name in dict.fromkeys(name for part in parts for name in part.coords):
        if name not in (*sizes, "present", "done"):
            coords[name] = stack(name, is_label=True).shared_if_equal()
    rows = ["example", *json.loads(parts[0].attrs.get("grid", "[]"))]
    for name in ("present", "done"):
        flags = [
            _flag(name, None if n is None else (parts[n], places[n]), {a: sizes[a] for a in rows})
            for n in numbers
        ]
        if not all(flag.all() for flag in flags):
            coords[name] = (MODEL, *rows), np.stack(flags)
    values = {name: stack(name).variable() for name in parts[0].data_vars}
    return xr.Dataset(values, coords, _attributes(parts))


def _require_alike(results: Mapping[Label, xr.Dataset]) -> None:
    def outline(result: xr.Dataset) -> dict[str, Any]:
        axes = {name: variable.dims for name, variable in result.data_vars.items()}
        return {"examples": result.sizes["example"], "results": axes}

    require_alike({label: outline(result) for label, result in results.items()})
    if any(MODEL in result.variables for result in results.values()):
        raise InputError(f"Results of several models use the name {MODEL!r}. Choose another.")


def require_alike(outlines: Mapping[Label, Mapping[str, Any]]) -> None:
    """Refuses models whose results could not be joined, given some facts about each."""
    (first, ours), *others = outlines.items()
    for label, theirs in others:
        if differing := [name for name in ours if ours[name] != theirs[name]]:
            what = differing[0]
            raise InputError(
                f"The models {first!r} and {label!r} differ in their {what}: {ours[what]} against "
                f"{theirs[what]}. Make those the same, or run each model by itself."
            )


def _aligned(
    parts: Sequence[xr.Dataset], axis: Hashable
) -> tuple[np.ndarray | None, list[Int[np.ndarray, "joined"]]]:
    """Returns a joined dimension's labels, if it has any, and where each part has them."""
    keys = [_keys(part, axis) for part in parts]
    if axis == "condition" and len(set(map(len, keys))) > 1:
        keys = list(map(_conditions, parts))
    union = list(dict.fromkeys(key for own in keys for key in own))
    if len(union) > max(map(len, keys)) and all(isinstance(key, int | float) for key in union):
        union.sort()
    lookups = ({key: place for place, key in enumerate(own)} for own in keys)
    places = [np.array([lookup.get(key, -1) for key in union], int) for lookup in lookups]
    if all(own == keys[0] for own in keys):
        # This keeps labels that repeat, as in a record of the positions [3, 3].
        places = [np.arange(len(keys[0]))] * len(parts)
        return parts[0][axis].values if axis in parts[0].coords else None, places
    if axis not in parts[0].coords:
        return None, places
    return np.arange(len(union)) if axis == "condition" else _labels(union), places


def _keys(part: xr.Dataset, axis: Hashable) -> list[Any]:
    return part[axis].values.tolist()


def _conditions(part: xr.Dataset) -> list[Any]:
    """Names each of a list of conditions by its labels, and by how many before it have those."""
    names = sorted(
        str(name)
        for name, label in part.coords.items()
        if label.dims == ("condition",) and name != "condition"
    )
    seen: collections.Counter[Any] = collections.Counter()
    keys = []
    for labels in zip(*(part[name].values.tolist() for name in names), strict=True):
        keys.append((labels, seen[labels]))
        seen[labels] += 1
    return keys


def _labels(labels: Sequence[Label]) -> np.ndarray:
    """Keeps numbers as numbers beside text."""
    is_mixed = len({isinstance(label, str) for label in labels}) > 1
    return np.array(labels, object if is_mixed else None)


def _filler(coordinate: Hashable) -> Label:
    return -1 if str(coordinate).endswith("token_index") else ""


def _flag(
    name: str, part: tuple[xr.Dataset, Places] | None, sizes: Mapping[str, int]
) -> np.ndarray:
    """Returns a model's `present` or `done`. A condition that it lacks is done, and not present."""
    if part is None:
        return np.full(tuple(sizes.values()), name == "present")
    result, places = part
    own = result[name].variable if name in result.coords else xr.Variable((), True)
    own = own.set_dims({axis: result.sizes[axis] for axis in sizes})
    return _Stack([(own, places)], sizes, name == "done").whole()[0]


def _attributes(parts: Sequence[xr.Dataset]) -> dict[str, Any]:
    """Keeps what all models share, and lists the rest for each model in `by_model`, as JSON."""
    first = parts[0].attrs
    shared = {n: x for n, x in first.items() if all(part.attrs.get(n) == x for part in parts)}
    own = [{n: x for n, x in part.attrs.items() if n not in shared} for part in parts]
    return shared | ({"by_model": json.dumps(own)} if any(own) else {})


class _Stack(xr.backends.BackendArray):
    """One variable of every model, as an array that reads only what is indexed.

    Args:
        sources: Each model's variable and its places, or None if it has no such variable.
        sizes: Of the joined dimensions.
        filler: What stands where a model has no value. Among text, NaN becomes "".
    """

    def __init__(
        self,
        sources: Sequence[tuple[xr.Variable, Places] | None],
        sizes: Mapping[Any, int],
        filler: Any,
    ) -> None:
        self._sources, given = sources, [source for source in sources if source]
        self._variables = [variable for variable, _ in given]
        self._axes = tuple(dict.fromkeys(axis for x in self._variables for axis in x.dims))
        self.shape = (len(sources), *(sizes[axis] for axis in self._axes))
        dtypes = [variable.dtype for variable in self._variables]
        is_text = {dtype.kind in "OU" for dtype in dtypes}
        self._filler = "" if filler is np.nan and True in is_text else filler
        gaps = any((places[axis] < 0).any() for _, places in given for axis in self._axes)
        self._own_dtype = np.result_type(*dtypes) if len(is_text) == 1 else np.dtype(object)
        self.dtype = self._own_dtype
        if (gaps or len(given) < len(sources)) and is_text == {False}:
            self.dtype = np.result_type(self.dtype, np.float32) if filler is np.nan else self.dtype
            self.dtype = np.dtype(object) if filler == "" else self.dtype

    def variable(self) -> xr.Variable:
        """Returns it as a variable, which is on disk if any of its sources is."""
        if not (streamed := [x.encoding for x in self._variables if "chunks" in x.encoding]):
            return xr.Variable((MODEL, *self._axes), self.whole())
        chunks = {"chunks": (1, *streamed[0]["chunks"])}
        return xr.Variable((MODEL, *self._axes), indexing.LazilyIndexedArray(self), None, chunks)

    def shared_if_equal(self) -> xr.Variable:
        """Returns it without the `model` dimension, if the models agree wherever they have it."""
        values, known = self.whole(), np.zeros(self.shape, bool)
        for number, source in enumerate(self._sources):
            if source:
                known[number, ...][np.ix_(*(source[1][axis] >= 0 for axis in self._axes))] = True
        first = np.take_along_axis(values, known.argmax(0)[None], 0)
        both_nan = (values != values) & (first != first)
        if ((values == first) | both_nan)[known].all() and known.any(0).all():
            return xr.Variable(self._axes, first[0, ...].astype(self._own_dtype))
        return xr.Variable((MODEL, *self._axes), values)

    def whole(self) -> np.ndarray:
        """Reads all of it."""
        return self._read((slice(None),) * len(self.shape))

    def __getitem__(self, key: indexing.ExplicitIndexer) -> np.ndarray:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        picks = [np.arange(size)[pick] for size, pick in zip(self.shape, key, strict=True)]
        models, *wanted = map(np.atleast_1d, picks)
        values = np.empty([len(models), *map(len, wanted)], self.dtype)
        for row, model in enumerate(models.tolist()):
            own = values[row, ...]
            if not (source := self._sources[model]):
                own[...] = self._filler
                continue
            variable, places = source
            found = {a: places[a][indices] for a, indices in zip(self._axes, wanted, strict=True)}
            if any((indices < 0).any() for indices in found.values()):
                own[...] = self._filler
            inside = {axis: indices[indices >= 0] for axis, indices in found.items()}
            if all(map(len, inside.values())):
                read = variable.isel(inside, missing_dims="ignore").load()
                read = read.set_dims({axis: len(indices) for axis, indices in inside.items()})
                own[np.ix_(*(indices >= 0 for indices in found.values()))] = read.values
        return values.reshape([len(pick) for pick in picks if pick.ndim])
