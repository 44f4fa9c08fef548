"""Turns a model's output into the scores that go back to the host."""

import collections
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from interventions.errors import InputError
from interventions.language.records import Labelled, Metrics, Recording, gather, take


def measure(
    metrics: Metrics | None, output: PyTree, example: PyTree, *others: PyTree
) -> dict[str, Labelled]:
    """Calls a metrics function. `others` are the unedited output and any reference's."""
    values = metrics(output, example, *others) if metrics else {}
    if not isinstance(values, Mapping):
        raise InputError("A metrics function must return a dict of names to arrays.")
    # JAX would sort the keys of a plain dict.
    labelled = collections.OrderedDict(
        (name, value if isinstance(value, Labelled) else Labelled(jnp.asarray(value), ()))
        for name, value in values.items()
    )
    return jax.tree.map(widen, labelled)


def by_step(metrics: Mapping[str, Labelled], axis: str) -> dict[str, Labelled]:
    """Names metrics whose values have a leading axis of steps."""
    return {
        f"{name}_by_{axis}": Labelled(metric.values, (axis, *metric.axes))
        for name, metric in metrics.items()
    }


def recorded(
    recording: Recording, captured: Array, selections: Sequence[Int[Array, "selected"]]
) -> Array:
    """Returns a record, given what was captured at every turn of its site's loops."""
    return take(gather(widen(captured), recording.ragged_loops, selections), recording.loops)


def is_sound(output: PyTree) -> Bool[Array, ""]:
    """Says whether an output is free of NaN."""
    return ~jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(output)]).any()


def widen(x: Array) -> Array:
    """Returns half-precision values in float32, and others as they are."""
    return x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x
