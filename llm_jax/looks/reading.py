"""Runs a sweep that reads the logits at any positions of the prompts, a few at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int, Shaped

import interventions as iv
from interventions.extend import ceil_div, round_up
from llm_jax.batch import Batch
from llm_jax.layers import Carry, stream_of
from llm_jax.looks.inputs import Chosen, Edits, within_prompts
from llm_jax.looks.labels import at_places
from llm_jax.model import Decoder, Output
from llm_jax.prompts import Prompts

_PLACES_AT_ONCE = 16
Kept = dict[str, Shaped[Array, "place ..."]]


class Summary(Protocol):
    """Says what to keep of some places' logits. It is a frozen dataclass, known by its repr."""

    def __call__(self, logits: Float[Array, "place token"], following: Int[Array, "place"]) -> Kept:
        """`following` has the token that comes next in the row, whether or not it is text."""


class Read(NamedTuple):
    """What a summary kept.

    Attributes:
        frame: The sweep's coordinates and attributes, with no values.
        values: By name, with and without `baseline_`: the dimensions of the examples and
            conditions, and an array over those, the chosen places and any further axes.
    """

    frame: xr.Dataset
    values: dict[str, tuple[tuple[Any, ...], np.ndarray]]


def read(
    model: Decoder,
    prompts: Prompts,
    edits: Edits,
    selector: Any,
    chosen: Chosen,
    summary: Summary,
    options: dict[str, Any],
) -> Read:
    """Sweeps the edits, and summarises the logits at the positions that a selector has chosen.

    Where a prompt lacks a place or a condition, numbers are NaN.
    """
    own = {field.name: getattr(prompts, field.name) for field in dataclasses.fields(Prompts)}
    data = _ScoredAt(**own, selector=selector)
    result = iv.sweep(model, data, edits, metrics=_Metrics(summary), **options)
    scored = _scored([prompts], selector)
    numbers = [{index: place for place, index in enumerate(row)} for row in scored]
    rows = zip(numbers, chosen.indices.tolist(), strict=True)
    places = np.array([[own.get(index, -1) for index in row] for own, row in rows])
    values = {}
    for name, found in result.data_vars.items():
        leading = found.dims[: found.dims.index("at_place")]
        values[str(name)] = leading, at_places(found.variable, "at_place", places).values
    return Read(result.drop_vars([*values, "at_place"]), values)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _ScoredAt(Prompts):
    """Prompts that are scored at the positions of a selector, and not along their answers."""

    selector: Any = None

    def arrays(self, size: int, *others: Prompts) -> Batch:
        rows = _scored([self, *others], self.selector)
        most = max(map(len, rows))
        # Rounded up, so that similar texts share a compiled program. Padding repeats place 0.
        count = round_up(most, 8) if most > 2 else most
        scored: Any = np.array([row + row[:1] * (count - len(row)) for row in rows], np.int32)
        return super().arrays(size, *others)._replace(scored=scored)


def _scored(sets: Sequence[Prompts], selector: Any) -> list[list[int]]:
    """Returns the positions to score. The prompt's last comes first, as it does in any sweep."""
    lasts = (len(ids) - 1 for prompts in sets for ids in prompts.ids)
    rows = zip(lasts, within_prompts(sets, selector), strict=True)
    return [list(dict.fromkeys([last, *row])) for last, row in rows]


def _following(example: Batch) -> Int[Array, "scored"]:
    return jnp.take(example.tokens, example.scored + 1, mode="clip")


@dataclasses.dataclass(frozen=True)
class _InParts:
    """Stands for a model's readout, and holds the logits of only a few places at a time."""

    summary: Summary

    def __call__(self, read: Callable[[Array], Output], carry: Carry, example: Batch) -> Kept:
        x = stream_of(carry)
        size = min(len(x), _PLACES_AT_ONCE)
        places = np.arange(ceil_div(len(x), size) * size).clip(max=len(x) - 1).reshape(-1, size)
        parts = x[places], _following(example)[places]
        kept = jax.lax.map(lambda part: self.summary(read(part[0]).logits, part[1]), parts)
        return {name: y.reshape(-1, *y.shape[2:])[: len(x)] for name, y in kept.items()}


@dataclasses.dataclass(frozen=True)
class _Metrics:
    """Gives a summary to the engine. An edit of the readout brings whole outputs here."""

    summary: Summary

    @property
    def fingerprint(self) -> str:
        return f"decoder, {self.summary!r}"

    @property
    def condense(self) -> _InParts:
        return _InParts(self.summary)

    def __call__(self, output: Output | Kept, example: Batch, unedited: Any) -> dict[str, Any]:
        if isinstance(output, Output):
            output = self.summary(output.logits, _following(example))
        return {name: iv.Labelled(values, ("place",)) for name, values in output.items()}
