"""Lets a call take several models, or checkpoints of one, as the dimension `model`."""

import contextlib
import dataclasses
import functools
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from interventions.devices import roofline
from interventions.devices.hosts import Hosts
from interventions.errors import InputError
from interventions.language.each import Label, scalar_label
from interventions.planning.costs import Estimate
from interventions.results.by_model import MODEL, joined, require_alike
from interventions.sites import Causal, require_model
from interventions.store import by_model as stored
from interventions.store.folders import Shelf, folder_of

# The arguments that may hold token ids, and all that may be given as a function of the model.
_HOLDING_TOKENS = ("prompts", "texts", "tokens", "stop", "answer", "foil")
_BY_MODEL = ("data", "edits", "baseline", "reference", "record", *_HOLDING_TOKENS)
# Each model counts for this much progress, since a later one's work is not known beforehand.
_PROGRESS_OF_ONE = 1000


@dataclasses.dataclass(frozen=True)
class Deferred:
    """A model that is loaded when its turn comes, and dropped afterwards.

    Attributes:
        load: Returns the model.
        outline: Returns it without values in its weights, so that a call can be checked early.
    """

    load: Callable[[], Any]
    outline: Callable[[], Any] | None = None


def over_models(call: Callable[..., xr.Dataset]) -> Callable[..., xr.Dataset]:
    """Lets a call that takes `progress` and `out` also take a list or a dict of models.

    A dict's keys label them. A member may be a function that loads a model, or a `Deferred`. The
    data, edits, records and reference may then each be a function of the model.
    """
    return _wrapped(call, lambda runs: runs.results())


def estimate_over_models(call: Callable[..., Estimate]) -> Callable[..., Estimate]:
    """Lets `estimate` take several models as `over_models` does, and adds up their costs."""
    return _wrapped(call, lambda runs: _total(runs.estimates()))


def _total(costs: Sequence[Estimate]) -> Estimate:
    """Returns the cost of sweeps that run in turn. A device must suit the most demanding."""
    summed = ("conditions", "rows", "flops", "host_memory", "disk")
    largest = max(costs, key=lambda cost: (cost.device_memory or 0, cost.weights))
    sums: Any = {name: sum(getattr(cost, name) for cost in costs) for name in summed}
    if largest.time_bound:
        sums["time_bound"] = roofline.total(cost.time_bound for cost in costs if cost.time_bound)
    return largest._replace(**sums)


@contextlib.contextmanager
def about_model(label: Label) -> Iterator[None]:
    """Says in any error which model it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"Model {label!r}: {error}") from None


def _wrapped(call: Callable[..., Any], run: Callable[["_Runs"], Any]) -> Callable[..., Any]:
    signature = inspect.signature(call)

    @functools.wraps(call)
    def for_one_or_several(*positional: Any, **keywords: Any) -> Any:
        if type(positional[0] if positional else keywords.get("model")) not in (list, tuple, dict):
            return call(*positional, **keywords)
        signature.bind(*positional, **keywords)
        arguments = dict(zip(signature.parameters, positional, strict=False)) | keywords
        return run(_Runs(call, _labelled(arguments.pop("model")), arguments))

    return for_one_or_several


def _labelled(models: Any) -> dict[Label, Any]:
    """Returns each model or `Deferred`, by its label."""
    if not models:
        raise InputError("There are no models.")
    found = {}
    for key, model in models.items() if isinstance(models, dict) else enumerate(models):
        if (label := scalar_label(key)) is None or label != label:
            raise InputError(f"A model's label is text or a number, not {key!r}.")
        if callable(model) and not hasattr(model, "sites"):
            model = Deferred(model)
        if not isinstance(model, Deferred):
            with about_model(label):
                require_model(model)
        found[label] = model
    return found


class _Checked(NamedTuple):
    """What a call's checks have shown: who would run it, and what must be alike in all models."""

    hosts: Hosts
    outline: dict[str, Any]


class _ChecksPassed(Exception):
    """Ends a call that was made only to be checked. Its argument is a `_Checked`."""


class _StopBeforeRunning:
    """A call's `progress` that ends it once everything is checked, before anything is compiled."""

    def before_running(self, job: Any, frame: Any) -> None:
        outline = {"examples": frame.examples, "dimensions": list(frame.grid)}
        outline["results"] = [prefix + name for prefix in frame.unedited for name in frame.fields]
        if MODEL in (*frame.coords, *frame.fields):
            raise InputError(f"Results of several models use the name {MODEL!r}. Choose another.")
        raise _ChecksPassed(_Checked(job.hosts, outline))

    def __call__(self, done: int, work: int) -> None:
        raise AssertionError("The driver must call before_running first.")


class _Runs:
    """One call, made for each model in turn."""

    def __init__(
        self, call: Callable[..., Any], models: Mapping[Label, Any], arguments: dict[str, Any]
    ) -> None:
        self._call, self._models, self._arguments = call, models, arguments
        out = arguments.get("out")
        self._folder = None if isinstance(out, Shelf) else folder_of(out)
        self._own: dict[Label, dict[str, Any]] = {}
        self._spelling: dict[int, str] = {}

    def estimates(self) -> list[Estimate]:
        """Returns each model's cost, from its outline if it has one."""
        costs = []
        for label, given in self._models.items():
            with about_model(label):
                model = (given.outline or given.load)() if isinstance(given, Deferred) else given
                costs.append(self._call(model, **self._arguments_for(label, model)))
            del model
            gc.collect()
        return costs

    def results(self) -> xr.Dataset:
        """Checks the call for all models, runs them, and joins their results."""
        checked = {label: found for label in self._models if (found := self._check(label))}
        if checked:
            require_alike({label: found.outline for label, found in checked.items()})
        devices = self._arguments.get("devices") or jax.local_devices()
        hosts = next(iter(checked.values())).hosts if checked else Hosts(devices)
        labels, folder = list(self._models), self._folder
        begun = hosts.decide(lambda: stored.begun(folder, labels)) if folder else []
        # Stored work goes first: a folder of other work is then refused before anything joins it.
        results = {label: self._run(label, turn) for turn, label in enumerate(begun)}
        if folder:
            hosts.decide(lambda: stored.write_labels(folder, labels))
        for label in (label for label in labels if label not in begun):
            results[label] = self._run(label, len(results))
        return joined({label: results[label] for label in labels})

    def _check(self, label: Label) -> _Checked | None:
        """Makes all of the call's checks on one model, unless that would need its weights."""
        model = self._models[label]
        with about_model(label):
            if not isinstance(model, Deferred):
                arguments = self._own[label] = self._arguments_for(label, model)
            elif not model.outline:
                return None
            else:
                model = model.outline()
                try:
                    arguments = self._arguments_for(label, model)
                except InputError:
                    raise
                # The user's function may read the weights. It is checked when they are loaded.
                except (TypeError, AttributeError):
                    return None
            try:
                self._call(model, **arguments | {"progress": _StopBeforeRunning()})
            except _ChecksPassed as passed:
                return passed.args[0]
        return None

    def _run(self, label: Label, turn: int) -> xr.Dataset:
        model, progress = self._models[label], self._arguments.get("progress")

        def overall(done: int, work: int) -> None:
            own = _PROGRESS_OF_ONE * done // max(work, 1)
            progress(turn * _PROGRESS_OF_ONE + own, len(self._models) * _PROGRESS_OF_ONE)  # type: ignore[misc]

        with about_model(label):
            if isinstance(model, Deferred):
                # The last job refers to itself, and so holds its weights until it is collected.
                gc.collect()
                model = model.load()
            arguments = self._own.pop(label, None) or self._arguments_for(label, model)
            return self._call(model, **arguments | ({"progress": overall} if progress else {}))

    def _arguments_for(self, label: Label, model: Any) -> dict[str, Any]:
        require_model(model)
        self._require_same_spelling(model)
        arguments = {
            name: value(model) if name in _BY_MODEL and callable(value) else value
            for name, value in self._arguments.items()
        }
        return arguments | ({"out": stored.folder_for(self._folder, label)} if self._folder else {})

    def _require_same_spelling(self, model: Any) -> None:
        """Refuses token ids, given once for all models, that two of them read as other text."""
        if not isinstance(model, Causal) or not hasattr(model, "spell"):
            return
        for name in _HOLDING_TOKENS:
            for token in _token_ids(self._arguments.get(name)):
                text = model.spell(token)
                if (earlier := self._spelling.setdefault(token, text)) != text:
                    raise InputError(
                        f"{name} holds token {token}, which is {text!r} here and {earlier!r} to "
                        f"an earlier model. Give {name} as a function of the model."
                    )


def _token_ids(given: Any) -> set[int]:
    if isinstance(given, list | tuple | range | np.ndarray):
        return {token for member in given for token in _token_ids(member)}
    return {int(given)} if isinstance(given, int | np.integer) and 0 <= given < 2**31 else set()
