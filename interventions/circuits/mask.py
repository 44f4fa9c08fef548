"""Learns one order of the edges that makes good circuits of every size.

Each update draws a size, and keeps each edge by sigmoid((importance - threshold) / temperature),
with the threshold at which those shares add up to that size. This follows Arora et al.'s
description of MAttr (arXiv 2609.25518).
"""

import functools
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import Field, PositiveFloat, PositiveInt

from interventions.circuits import kernels
from interventions.circuits.task import Task
from interventions.devices import hosts
from interventions.errors import InputError
from interventions.rounding import ceil_div
from interventions.running.driver import Progress
from interventions.running.program import WHOLE
from interventions.settings import Settings
from interventions.store import Out
from interventions.store.trees import flatten

_TEMPERATURE = 0.5
# The smallest circuit that is trained for, as a share of the edges.
_SMALLEST = 0.001
_BISECTIONS = 40
# So far beyond an importance, a threshold keeps all of its edge or none.
_SATURATED = 20 * _TEMPERATURE


class MaskRecipe(Settings):
    """How a mask is learned.

    Attributes:
        aim: "match" keeps the circuit's output near the model's, by KL divergence. "raise" pushes
            the objective as far from the corrupt run's as it will go, also past the model's own.
            That is what MIB's CPR rewards, and such a circuit no longer behaves like the model.
        updates: Of Adam.
        batch: About how many pairs each update sees.
        rate: Adam's.
        seed: For the sizes and the batches.
    """

    aim: Literal["match", "raise"] = "match"
    updates: Annotated[int, Field(gt=0, le=1_000_000)] = 500
    batch: PositiveInt = 16
    rate: PositiveFloat = 0.05
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0


def learn(
    task: Task, recipe: MaskRecipe, towards_corrupt: float, out: Out, progress: Progress
) -> tuple[Float[np.ndarray, "edge"], Float[np.ndarray, "update"]]:
    """Returns each edge's importance, from 0 up, and the loss at each update."""
    graph, rows = task.wiring.graph, len(task.layout.groups)
    setup, sign = task.setup._replace(objective=None), 1.0
    if recipe.aim == "raise":
        if task.setup.objective is None:
            raise InputError("aim='raise' needs an objective other than the KL divergence.")
        setup, sign = task.setup, towards_corrupt
    rows_at_once = min(ceil_div(recipe.batch * rows, task.count), rows)
    importance = np.zeros(len(graph), np.float32)
    learned = importance, _adam(recipe.rate).init(importance)
    structure, names = jax.tree.structure(learned), list(flatten(learned))
    start = {"done": np.array(0), "losses": np.zeros(recipe.updates, np.float32)}
    with task.stored(out, recipe.model_dump(), **start, **flatten(learned)) as state:
        learned = jax.tree.unflatten(structure, [state[name] for name in names])
        for update in range(int(state["done"]), recipe.updates):
            progress(update, recipe.updates)
            rng = np.random.default_rng([recipe.seed, update])
            kept = _shares_kept(learned[0], np.float32(_draw_size(rng, recipe) * len(graph)))
            cut = task.program.place(graph.spread(1 - np.asarray(kept)), WHOLE)
            drawn = rng.choice(rows, rows_at_once, replace=False).tolist()
            loss, gradient = _mean_gradient(task, setup, cut, drawn)
            state["losses"][update] = sign * loss
            learned = _updated(learned, kept, -sign * gradient[graph.place], recipe.rate)
            state.commit(done=np.array(update + 1), **flatten(learned))
    progress(recipe.updates, recipe.updates)
    importance = np.asarray(learned[0])
    return importance - importance.min(), state["losses"]


def _draw_size(rng: np.random.Generator, recipe: MaskRecipe) -> float:
    """Draws a share of the edges.

    CPR weighs all shares alike. A large circuit matches the model with little help, so to match it
    each order of magnitude is drawn as often.
    """
    return rng.uniform(_SMALLEST, 1) if recipe.aim == "raise" else _SMALLEST ** (1 - rng.uniform())


def _mean_gradient(
    task: Task, setup: kernels.Setup, cut: Float[Array, "place"], rows: list[int]
) -> tuple[float, Float[np.ndarray, "place"]]:
    """Returns the mean objective of some rows, and its gradient by the share that is cut."""
    total, gradient, pairs = 0.0, np.zeros(cut.shape, np.float32), 0
    for dealt in task.batches(rows, of=len(rows)):
        own = (dealt.batch, task.sources(dealt))
        values, gradients = hosts.fetch(kernels.mask_gradient(setup, (task.weights, cut), own))
        total, gradient = total + values.sum(), gradient + gradients.sum(0)
        pairs += int(np.count_nonzero(dealt.pairs >= 0))
    return total / pairs, gradient / pairs


@jax.jit
def _shares_kept(importance: Float[Array, "edge"], size: Float[Array, ""]) -> Float[Array, "edge"]:
    def kept(threshold: Array) -> Array:
        return jax.nn.sigmoid((importance - threshold) / _TEMPERATURE)

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bounds
        middle = (low + high) / 2
        too_many = kept(middle).sum() > size
        return jnp.where(too_many, middle, low), jnp.where(too_many, high, middle)

    bounds = importance.min() - _SATURATED, importance.max() + _SATURATED
    return kept(jax.lax.fori_loop(0, _BISECTIONS, halve, bounds)[0])


@functools.partial(jax.jit, static_argnames="rate")
def _updated(
    learned: tuple[Array, Any],
    kept: Float[Array, "edge"],
    by_share: Float[Array, "edge"],
    rate: float,
) -> tuple[Array, Any]:
    """Takes one step, given the loss's gradient by each edge's share kept."""
    importance, moments = learned
    slope = kept * (1 - kept) / _TEMPERATURE
    # The threshold moves too, so that what one edge gains the others lose.
    gradient = slope * (by_share - (slope * by_share).sum() / jnp.maximum(slope.sum(), 1e-30))
    change, moments = _adam(rate).update(gradient, moments)
    return importance + change, moments


def _adam(rate: float) -> Any:
    # Optax is slow to import, and only this method needs it.
    import optax

    return optax.adam(rate)
