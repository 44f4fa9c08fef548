"""Turns a sweep file's tables into edits and records. No value in them is ever run as code."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

import interventions as iv
import llm_jax
from experiments.commands.sweep import selectors
from experiments.commands.sweep.data import Data
from experiments.commands.sweep.selectors import known, swept, typed
from hrm_jax.files import mapped_array
from interventions.extend import Record

# Each edit's own keys. `_REQUIRED` has those that it cannot do without.
_EDITS: dict[str, tuple[str, ...]] = {
    "zero": (),
    "mean": ("per_position", "over"),
    "resample": ("sample",),
    "reset": (),
    "restore": (),
    "freeze": (),
    "patch": (
        "donor",
        "under",
        "source_step",
        "source_layer",
        "source_loop",
        "source_position",
        "basis",
    ),
    "knock_out": (),
    "force_expert": (),
    "ban_expert": (),
    "project_out": ("basis",),
    "add": ("direction", "strength"),
    "noise": ("scale", "sample"),
}
_REQUIRED = dict.fromkeys(["force_expert", "ban_expert"], "expert")
_REQUIRED |= {"project_out": "basis", "add": "direction"}
_NUMBERS = {"sample": int, "strength": float, "scale": float}


@dataclasses.dataclass
class Reader:
    """Reads the tables of one file, for one model and its examples.

    Attributes:
        folder: Where paths start.
        loaded: All that has been read from other files, by name.
    """

    sites: Mapping[str, iv.Site]
    data: Data
    folder: Path
    loaded: dict[str, Any] = dataclasses.field(default_factory=dict)

    def edit(self, table: Any) -> iv.Edit:
        """Returns the edit of one `[[conditions]]` table."""
        table = dict(typed("An edit", table, dict))
        if "edit" not in table:
            known(
                table,
                ["edit", "site", "name", "edits", "among", "labels", *self._every_key()],
                "a condition",
            )
            raise iv.InputError(f"It needs an edit. Choose from: {', '.join(_EDITS)}, compose.")
        kind = typed("edit", table.pop("edit"), str).strip().lower()
        name = typed("name", table.pop("name", ""), str) or None
        labels = typed("labels", table.pop("labels", {}), dict)
        if kind == "compose":
            known(table, ["edits", "name", "labels"], kind)
            if not (parts := typed("edits", table.get("edits", []), list)):
                raise iv.InputError("compose needs its edits, as a list of tables.")
            return iv.compose(*map(self.edit, parts), name=name).labelled(**labels)
        if kind == "apply":
            raise iv.InputError(
                "apply takes a function, so it needs Python. See interventions.apply."
            )
        if kind not in _EDITS:
            raise iv.InputError(
                f"There is no edit {kind!r}. {iv.suggest(kind, [*_EDITS, 'compose'])}"
            )
        is_of_experts = kind.endswith("_expert")
        if is_of_experts and table.setdefault("site", "router") != "router":
            raise iv.InputError(f"{kind} acts on the router. Leave its site out.")
        site, axes = self._site(table, (*_EDITS[kind], "among", "labels"), kind)
        if kind in _REQUIRED and _REQUIRED[kind] not in table:
            raise iv.InputError(f"{kind} needs {'an' if is_of_experts else 'a'} {_REQUIRED[kind]}.")
        given = {
            key: self._selectors(key, value) if key in axes else self._argument(key, value)
            for key, value in table.items()
        }
        if kind == "patch" and self.data.paired and not given.keys() & {"donor", "under"}:
            given["donor"] = self.data.paired.donor
        edit = (
            getattr(llm_jax, kind)(**given) if is_of_experts else getattr(iv, kind)(site, **given)
        )
        return iv.compose(edit, name=name).labelled(**labels)

    def record(self, table: Any) -> Record:
        """Returns the record of one `[[records]]` table, or of a site's name."""
        table = {"site": table} if isinstance(table, str) else dict(typed("A record", table, dict))
        site, _ = self._site(table, ("name", "mean"), "a record")
        name, mean = typed("name", table.pop("name", ""), str), table.pop("mean", [])
        mean = [typed("mean", axis, str) for axis in (mean if isinstance(mean, list) else [mean])]
        where = {axis: self._selectors(axis, value) for axis, value in table.items()}
        return iv.record(typed("A record's site", site, str), name=name or None, mean=mean, **where)

    def _every_key(self) -> list[str]:
        axes = [axis for site in self.sites.values() for axis in _selectors_of(site)]
        return axes + [key for keys in _EDITS.values() for key in keys]

    def _site(self, table: dict[str, Any], own: Iterable[str], what: str) -> tuple[Any, list[str]]:
        """Takes the site out of a table, and checks the other keys. Returns it and its axes."""
        if "site" not in table:
            known(table, ["site", *own, *self._every_key()], what)
            raise iv.InputError(f"It needs a site, such as {next(iter(self.sites))!r}.")
        site = swept("site", table.pop("site"), lambda v: typed("site", v, str), lists=True)
        axes = []
        for name in [site] if isinstance(site, str) else site.values or ():
            if name not in self.sites:
                raise iv.InputError(f"There is no site {name!r}. {iv.suggest(name, self.sites)}")
            axes += _selectors_of(self.sites[name])
        known(table, [*own, *axes, "name"], what)
        return site, axes

    def _selectors(self, key: str, value: Any) -> Any:
        in_prompts = isinstance(self.data.examples, llm_jax.Prompts)
        read = functools.partial(selectors.selector, key, in_prompts=in_prompts)
        return swept(key, value, self._by_example(key, read), indexed=True)

    def _argument(self, key: str, value: Any) -> Any:
        match key:
            case "under":
                return self.edit(value)
            case "among":
                return swept(key, value, selectors.places)
            case "over":
                return swept(key, value, self._averaged)
            case "donor":
                return swept(key, value, self._donor)
            case "basis" | "direction":
                if isinstance(value, dict) and isinstance(value.get("each"), str):
                    value = {**value, "each": list(self._array(key, value["each"]))}
                return swept(key, value, self._by_example(key, functools.partial(self._array, key)))
            case "per_position":
                return swept(key, value, lambda one: typed(key, one, bool), lists=True)
            case "sample" | "strength" | "scale":
                number = self._by_example(key, lambda one: typed(key, one, _NUMBERS[key]))
                return swept(key, value, number, lists=True)
        return self._selectors(key, value)

    def _by_example(self, key: str, read: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Extends a reader of one value to `{ field = ... }` and `{ per_example = ... }`."""

        def read_any(value: Any) -> Any:
            if not isinstance(value, dict) or not value.keys() & {"field", "per_example"}:
                return read(value)
            if "field" in value:
                return selectors.field(key, value)
            known(value, ["per_example", "name"], key)
            if isinstance(values := value["per_example"], str):
                values = self._array(key, values).tolist()
            rows = self.data.kept(key, len(typed("per_example", values, list)))
            name = typed("name", value.get("name", "per example"), str)
            return iv.per_example([read(values[row]) for row in rows], name=name)

        return read_any

    def _donor(self, value: Any) -> Any:
        count = len(self.data.examples)
        if isinstance(value, dict):
            known(value, ["shift", "field", "per_example", "name"], "a donor")
            if value.keys() & {"field", "per_example"}:
                if self.data.rows != count:
                    raise iv.InputError("Skipping pairs renumbers them. Give donors in a file.")
                given = self._by_example("donor", lambda one: typed("donor", one, int))(value)
                # The rows are in the file's order, so a column can index them.
                return given.read(self.data.examples.fields) if "field" in value else given
            return (np.arange(count) + typed("shift", value.get("shift"), int) % count) % count
        if isinstance(value, list):
            return [typed("A donor's index", index, int) for index in value]
        if not isinstance(value, str):
            return typed("donor", value, int)
        return self._examples(value, value, self.data.read_donors)

    def _averaged(self, value: Any) -> Any:
        return self._examples(typed("over", value, str), f"over {value}", self.data.read_whole)

    def _examples(self, source: str, name: str, read: Callable[[Path], Any]) -> Any:
        """Returns the other prompts of the pairs, or a file's examples, which are read once."""
        if source in self.data.named_donors:
            return self.data.named_donors[source]
        if name not in self.loaded:
            self.loaded[name] = read(self.folder / Path(source).expanduser())
        return self.loaded[name]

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


def _selectors_of(site: iv.Site) -> list[str]:
    return [*site.loops, *site.axes, *(span.name for span in site.spans)]
