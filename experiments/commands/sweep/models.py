"""A sweep file's model, or its several models, each with the inputs that the file gives it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

import convert
import interventions as iv
from convert.sources import commit
from experiments.cli import loading, terminal
from experiments.commands.sweep import data
from experiments.commands.sweep.inputs import Inputs, arguments
from experiments.commands.sweep.spec import Spec
from interventions.extend import Deferred, about_model
from llm_jax import Decoder

# The arguments of `sweep` that depend on a model's sites or tokenizer.
_BY_MODEL = ("data", "edits", "record", "reference", "baseline")
# And the parts of a manifest that do.
_JOB_BY_MODEL = ("data_sha256", "edit_files_sha256", "steps")


class Target(NamedTuple):
    """The devices to split weights over, and the bytes to assume for each in place of its own."""

    devices: list[jax.Device]
    memory: int | None


class Single:
    """One model.

    Attributes:
        outline: What `estimate` takes. A decoder's has no weights.
        inputs: The other arguments, and their part of the manifest.
        examples: The data.
    """

    def __init__(self, spec: Spec, file: Path, target: Target) -> None:
        self._source = str(spec.model)
        self._model = _deferred(spec, self._source, target)
        self.outline = self._model.outline()  # type: ignore[misc]
        self.inputs = arguments(spec, file, self.outline, data.read(spec, self.outline))
        self.examples = self.inputs.given["data"]

    def load(self) -> tuple[Any, dict[str, Any]]:
        """Returns what `sweep` takes, and the part of a manifest that says which model it is."""
        model = self.outline
        if isinstance(model, Decoder):
            with terminal.spinner("Loading"):
                model = self._model.load()
        return model, loading.fingerprint(model)

    def sources(self) -> dict[str, Any]:
        """Says where the model came from."""
        return {"model": self._source}


class Several:
    """Models that are loaded one at a time. It has the members of `Single`."""

    def __init__(self, spec: Spec, file: Path, target: Target) -> None:
        self._spec, self._sources = spec, spec.models()
        self.outline = {label: _deferred(spec, x, target) for label, x in self._sources.items()}
        # Checkpoints of one architecture and tokenizer share their inputs.
        kinds, one_of_each = {}, dict[Any, tuple[Any, Any]]()
        for label, deferred in self.outline.items():
            with about_model(label):
                model = deferred.outline()  # type: ignore[misc]
            kinds[label] = _kind(model)
            one_of_each.setdefault(kinds[label], (label, model))
        found = _read_for_each(spec, one_of_each)
        by_kind = {}
        for kind, (label, model) in one_of_each.items():
            with about_model(label):
                by_kind[kind] = arguments(spec, file, model, found[kind])

        def for_its_model(name: str) -> Callable[[Any], Any]:
            return lambda model: by_kind[_kind(model)].given[name]

        given, job, pairs = next(iter(by_kind.values()))
        self.examples = given["data"]
        own = [
            {"label": label, **{name: by_kind[kind].job[name] for name in _JOB_BY_MODEL}}
            for label, kind in kinds.items()
        ]
        self.inputs = Inputs(
            given | {name: for_its_model(name) for name in _BY_MODEL if name in given},
            {"models": own} | {name: x for name, x in job.items() if name not in _JOB_BY_MODEL},
            pairs,
        )

    def load(self) -> tuple[Any, dict[str, Any]]:
        """Loads nothing yet. Each model's own folder says which weights it is for."""
        return self.outline, {}

    def sources(self) -> dict[str, Any]:
        """Says where the models came from, with the commit of any that is from the hub."""
        model = self._spec.model
        commits = {str(x): found for x in self._sources.values() if (found := commit(x))}
        listed = {"model": model if isinstance(model, str) else ", ".join(model.values())}
        return listed | ({"model_commits": commits} if commits else {})


def _deferred(spec: Spec, source: Any, target: Target) -> Deferred:
    how: dict[str, Any] = {"dtype": spec.dtype, "config": spec.config, "mesh": spec.mesh}
    how["devices"] = target.devices
    if loading.is_reasoner(source) and loading.has_large_table(
        (task := data.task_of(spec, source)).config
    ):
        how["rows"] = task.read(spec.data, spec.limit).identifier
    load = functools.partial(convert.load, source, **how)
    return Deferred(load, functools.partial(convert.outline, source, memory=target.memory, **how))


def _kind(model: Any) -> tuple[Any, ...]:
    """Returns all of a model that decides how a sweep file is read for it."""
    return model.config, getattr(model, "vocabulary", None)


def _read_for_each(spec: Spec, models: dict[Any, tuple[Any, Any]]) -> dict[Any, data.Data]:
    """Reads the data for each labelled model. A pair that one must skip is left out for all."""

    def read(skip: list[dict[str, Any]]) -> dict[Any, data.Data]:
        found = {}
        for kind, (label, model) in models.items():
            with about_model(label):
                found[kind] = data.read(spec, model, skip)
                _require_same_tokens(spec, next(iter(found.values())), model)
        return found

    found = read([])
    skip = [pair for own in found.values() if own.paired for pair in own.paired.skipped or ()]
    return read(skip) if skip and len(found) > 1 else found


def _require_same_tokens(spec: Spec, first: data.Data, model: Any) -> None:
    for prompts in (first.examples, *first.named_donors.values()) if first.has_ids else ():
        try:
            prompts.require_tokens_of(model)
        except iv.InputError:
            raise iv.InputError(
                f"{spec.data} has token ids, and this model's tokenizer is not the first model's. "
                "Write the prompts and answers as text."
            ) from None
