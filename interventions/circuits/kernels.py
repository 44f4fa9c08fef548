"""The compiled programs for edges. Each device runs its own rows, and nothing passes between them.

An array that one program hands to the next is the devices' parts laid end to end.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from interventions.circuits.wiring import Final, Objective, Wiring
from interventions.running.program import BY_LANE, WHOLE, Program

Values = Float[Array, "row slot"]


class Setup(NamedTuple):
    """All that is fixed when they compile. An objective of None is the KL divergence."""

    program: Program
    wiring: Wiring
    objective: Objective | None
    points: int = 1


class Batch(NamedTuple):
    """Rows, and the clean example in each of their slots. An empty slot has the weight 0."""

    rows: PyTree
    examples: PyTree
    weights: Values


def _compiled(run: Callable[..., Any]) -> Any:
    """Makes `run(setup, *common, *own)` a program that is called as `(setup, common, own)`.

    Every device gets the common arguments whole, and its part of the others.
    """

    def on_devices(setup: Setup, common: Any, own: Any) -> Any:
        def on_one(common: Any, own: Any) -> Any:
            return run(setup, *common, *own)

        return setup.program.on_devices(on_one, (WHOLE, BY_LANE), BY_LANE, common, own)

    on_devices.__name__ = run.__name__
    return jax.jit(on_devices, static_argnums=0)


def _by_slot(function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.vmap(jax.vmap(function))


def _outputs(setup: Setup, model: Any, final: Final) -> PyTree:
    return _by_slot(functools.partial(setup.wiring.read, model))(final)


def _measure(setup: Setup, model: Any, batch: Batch, sources: Any) -> Callable[[Final], Values]:
    """Returns the function that gives a run's objective in each slot."""
    wiring, objective = setup.wiring, setup.objective
    if objective is None:
        unedited = _outputs(setup, model, wiring.unedited(model, batch.rows, sources))
        return lambda final: _by_slot(wiring.kl)(_outputs(setup, model, final), unedited)
    score = _by_slot(lambda final, example: wiring.score(model, final, example, objective))
    return lambda final: score(final, batch.examples).astype(jnp.float32)


@_compiled
def totals(setup: Setup, model: Any, batch: Batch) -> PyTree:
    """Returns each device's sums and counts for the senders' means."""
    found = setup.wiring.totals(model, batch.rows, batch.weights[:, 0])
    return jax.tree.map(lambda x: x[None], found)


@_compiled
def sources(setup: Setup, model: Any, means: PyTree, batch: Batch) -> Any:
    """Returns what the runs of these rows share."""
    return setup.wiring.sources(model, batch.rows, means)


@_compiled
def ends(setup: Setup, model: Any, batch: Batch, shared: Any) -> tuple[Values, Values]:
    """Returns the objective with every edge kept, and with none."""
    measure = _measure(setup, model, batch, shared)
    return measure(setup.wiring.unedited(model, batch.rows, shared)), measure(shared.final)


@_compiled
def gradient_scores(setup: Setup, model: Any, batch: Batch, shared: Any) -> tuple[Array, ...]:
    """Returns each device's sum of the edges' estimates, and then what `ends` does."""
    measure = _measure(setup, model, batch, shared)

    def total(final: Final) -> Array:
        return (batch.weights * measure(final)).sum()

    scores, clean = setup.wiring.gradient_scores(model, batch.rows, shared, total, setup.points)
    return scores[None], measure(clean), measure(shared.final)


@_compiled
def mask_gradient(
    setup: Setup, model: Any, cut: Float[Array, "place"], batch: Batch, shared: Any
) -> tuple[Array, Array]:
    """Returns each device's sum of the objective under a soft mask, and its gradient."""
    measure = _measure(setup, model, batch, shared)

    def total(cut: Array) -> Array:
        return (batch.weights * measure(setup.wiring.run(model, batch.rows, shared, cut))).sum()

    value, gradient = jax.value_and_grad(total)(cut)
    return value[None], gradient[None]


@_compiled
def outputs(setup: Setup, model: Any, cut: Bool[Array, "place"], batch: Batch, shared: Any) -> Any:
    """Returns the model's outputs under one circuit."""
    final = setup.wiring.run(model, batch.rows, shared, cut.astype(jnp.float32))
    return _outputs(setup, model, final)


@_compiled
def compare(setup: Setup, batch: Batch, found: PyTree, unedited: PyTree) -> tuple[Values, Values]:
    """Returns the objective of some outputs, and their divergence from the unedited ones."""
    kl = _by_slot(setup.wiring.kl)(found, unedited)
    return _by_slot(setup.objective)(found, batch.examples) if setup.objective else kl, kl


@_compiled
def trace(setup: Setup, model: Any, batch: Batch, shared: Any) -> tuple[Any, Final]:
    """Returns what `cut_each` needs of one row."""
    wiring = setup.wiring
    return wiring.trace(model, batch.rows, shared), wiring.unedited(model, batch.rows, shared)


@_compiled
def cut_each(
    setup: Setup,
    model: Any,
    stage: Int[Array, ""],
    batch: Batch,
    traced: tuple[Any, Final],
    places: Int[Array, "edge"],
) -> Float[Array, "edge slot"]:
    """Returns the objective of one row with each of some edges cut alone."""
    wiring, objective = setup.wiring, setup.objective
    final = wiring.cut_each(model, batch.rows, traced[0], stage, places)
    # Each edge stands in for a row.
    examples, unedited = jax.tree.map(
        lambda x: jnp.repeat(x, len(places), 0),
        (batch.examples, _outputs(setup, model, traced[1])),
    )
    if objective is None:
        return _by_slot(wiring.kl)(_outputs(setup, model, final), unedited)
    return _by_slot(lambda one, example: wiring.score(model, one, example, objective))(
        final, examples
    )
