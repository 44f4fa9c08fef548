"""Turns a sweep file's tables into edits and records. No value in them is ever run as code."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import interventions as iv
import llm_jax
from experiments.cli import flags
from hrm_jax.files import mapped_array
from interventions.extend import Record

# Each edit's own keys, and those that it cannot do without.
_EDITS: dict[str, tuple[str, ...]] = {
    "zero": (),
    "mean": ("per_position",),
    "resample": ("sample",),
    "reset": (),
    "restore": (),
    "freeze": (),
    "patch": ("donor", "under", "source_step", "source_layer", "source_position", "basis"),
    "knock_out": (),
    "project_out": ("basis",),
    "add": ("direction", "strength"),
    "noise": ("scale", "sample"),
}
_REQUIRED = {"project_out": "basis", "add": "direction"}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_KINDS |= {dict: "a table", list: "a list"}
_WORDS = ("all", "prompt", "continuation", "after_first")
Table = Mapping[str, Any]


@dataclasses.dataclass
class Reader:
    """Reads the tables of one file, for one model and its examples.

    Attributes:
        folder: Where paths start.
        read_examples: Reads a file of donors.
        donors: Those that go by a name. The first is the default, if there is one.
        loaded: All that has been read from other files.
    """

    sites: Mapping[str, iv.Site]
    count: int
    folder: Path
    read_examples: Callable[[Path], Any]
    donors: Mapping[str, Any]
    loaded: dict[str, Any] = dataclasses.field(default_factory=dict)

    def edit(self, table: Any) -> iv.Edit:
        """Returns the edit of one `[[conditions]]` table."""
        table = dict(_typed("An edit", table, dict))
        if "edit" not in table:
            _known(table, ["edit", "site", "name", "edits", *self._every_key()], "a condition")
            raise iv.InputError(f"It needs an edit. Choose from: {', '.join(_EDITS)}, compose.")
        kind = _typed("edit", table.pop("edit"), str).strip().lower()
        name = _typed("name", table.pop("name", ""), str) or None
        if kind == "compose":
            _known(table, ["edits"], kind)
            if not (parts := _typed("edits", table.get("edits", []), list)):
                raise iv.InputError("compose needs its edits, as a list of tables.")
            return iv.compose(*map(self.edit, parts), name=name)
        if kind == "apply":
            raise iv.InputError(
                "apply takes a function, so it needs Python. See interventions.apply."
            )
        if kind not in _EDITS:
            raise iv.InputError(
                f"There is no edit {kind!r}. {iv.suggest(kind, [*_EDITS, 'compose'])}"
            )
        site, axes = self._site(table, _EDITS[kind], kind)
        if kind in _REQUIRED and _REQUIRED[kind] not in table:
            raise iv.InputError(f"{kind} needs a {_REQUIRED[kind]}.")
        given = {
            key: self._selectors(key, value) if key in axes else self._argument(key, value)
            for key, value in table.items()
        }
        if kind == "patch" and self.donors and not given.keys() & {"donor", "under"}:
            given["donor"] = next(iter(self.donors.values()))
        return iv.compose(getattr(iv, kind)(site, **given), name=name)

    def record(self, table: Any) -> Record:
        """Returns the record of one `[[records]]` table, or of a site's name."""
        table = {"site": table} if isinstance(table, str) else dict(_typed("A record", table, dict))
        site, _ = self._site(table, ("name", "mean"), "a record")
        name, mean = _typed("name", table.pop("name", ""), str), table.pop("mean", [])
        mean = [_typed("mean", axis, str) for axis in (mean if isinstance(mean, list) else [mean])]
        where = {axis: self._selectors(axis, value) for axis, value in table.items()}
        return iv.record(
            _typed("A record's site", site, str), name=name or None, mean=mean, **where
        )

    def _every_key(self) -> list[str]:
        axes = [axis for site in self.sites.values() for axis in (*site.loops, *site.axes)]
        return axes + [key for keys in _EDITS.values() for key in keys]

    def _site(self, table: dict[str, Any], own: Iterable[str], what: str) -> tuple[Any, list[str]]:
        """Takes the site out of a table, and checks the other keys. Returns it and its axes."""
        if "site" not in table:
            _known(table, ["site", *own, *self._every_key()], what)
            raise iv.InputError(f"It needs a site, such as {next(iter(self.sites))!r}.")
        site = _swept("site", table.pop("site"), lambda v: _typed("site", v, str), lists=True)
        axes = []
        for name in [site] if isinstance(site, str) else site.values or ():
            if name not in self.sites:
                raise iv.InputError(f"There is no site {name!r}. {iv.suggest(name, self.sites)}")
            axes += [*self.sites[name].loops, *self.sites[name].axes]
        _known(table, [*own, *axes, "name"], what)
        return site, axes

    def _selectors(self, key: str, value: Any) -> Any:
        return _swept(key, value, lambda one: _selector(key, one), indexed=True)

    def _argument(self, key: str, value: Any) -> Any:
        match key:
            case "under":
                return self.edit(value)
            case "donor":
                return _swept(key, value, self._donor)
            case "basis" | "direction":
                if isinstance(value, dict) and isinstance(value.get("each"), str):
                    value = {**value, "each": list(self._array(key, value["each"]))}
                return _swept(key, value, lambda one: self._array(key, one))
            case "per_position" | "sample" | "strength" | "scale":
                kind = {"per_position": bool, "sample": int}.get(key, float)
                return _swept(key, value, lambda one: _typed(key, one, kind), lists=True)
        return self._selectors(key, value)

    def _donor(self, value: Any) -> Any:
        if isinstance(value, dict):
            _known(value, ["shift"], "a donor")
            shift = _typed("shift", value.get("shift"), int) % self.count
            return (np.arange(self.count) + shift) % self.count
        if isinstance(value, list):
            return [_typed("A donor's index", index, int) for index in value]
        if not isinstance(value, str):
            return _typed("donor", value, int)
        if value not in self.donors and value not in self.loaded:
            self.loaded[value] = self.read_examples(self.folder / Path(value).expanduser())
        return self.donors[value] if value in self.donors else self.loaded[value]

    def _array(self, key: str, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        path = self.folder / Path(value).expanduser()
        try:
            array = np.array(mapped_array(path))
        except OSError as error:
            raise iv.InputError(f"Cannot read {path}: {error.strerror}.") from None
        if array.dtype.kind not in "fiu" or not array.ndim:
            raise iv.InputError(f"{key} needs an array of numbers from numpy.save; {path} is not.")
        self.loaded[value] = array
        return array


def _swept(
    key: str, value: Any, read: Callable[[Any], Any], *, lists: bool = False, indexed: bool = False
) -> Any:
    """Reads a value, or the values of `{ each = ... }`. With `lists`, a list is swept too."""
    if isinstance(value, str) and value.strip().lower() == "each":
        value = {"each": True}
    if lists and isinstance(value, list):
        value = {"each": value}
    if not isinstance(value, dict) or "each" not in value:
        return read(value)
    _known(value, ["each", "name"], key)
    name, values = _typed("name", value.get("name", ""), str) or None, value["each"]
    if values is True and indexed:
        return iv.each(name=name)
    if isinstance(values, dict):
        return iv.each({label: read(one) for label, one in values.items()}, name=name)
    values = flags.indices(values, key) if isinstance(values, str) else values
    if not isinstance(values, list):
        raise iv.InputError(f"To sweep {key}, list its values, as in {key} = {{ each = [...] }}.")
    return iv.each(map(read, values), name=name)


def _selector(key: str, value: Any) -> Any:
    if isinstance(value, list):
        if any(isinstance(member, list) for member in value):
            raise iv.InputError(
                f"{key} = {value} is a nested list, but a list selects the same in every example. "
                f"Flatten it; or, for a condition each, write {key} = {{ each = {value} }}."
            )
        members = [_selector(key, member) for member in value]
        return [one for member in members for one in (member if type(member) is list else [member])]
    if isinstance(value, dict):
        _known(value, ["each", "holding", "occurrence", "whole"], key)
        occurrence = value.get("occurrence") and _typed("occurrence", value["occurrence"], int)
        whole = _typed("whole", value.get("whole", False), bool)
        return llm_jax.holding(
            _typed("holding", value.get("holding"), str), occurrence, whole=whole
        )
    if not isinstance(value, str):
        return _typed(key, value, int)
    if (word := value.strip().lower()) in _WORDS:
        return word
    if match := re.fullmatch(r"(-?\d{1,9})?\s*:\s*(-?\d{1,9})?", word):
        return slice(*(None if end is None else int(end) for end in match.groups()))
    found = flags.indices(value, key)
    return found if len(found) > 1 else found[0]


def _typed(key: str, value: Any, kind: type) -> Any:
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise iv.InputError(f"{key} must be {_KINDS[kind]}, not {value!r}.")
    return value


def _known(table: Table, keys: Iterable[str], what: str) -> None:
    allowed = list(dict.fromkeys(keys))
    if stray := [key for key in table if key not in allowed]:
        raise iv.InputError(f"{stray[0]} is not a key of {what}. {iv.suggest(stray[0], allowed)}")
