"""Trains the probes of every step and target together, in one program on the device."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from analysis.activations.reading import Activations
from analysis.activations.streaming import Stream
from analysis.fitted.probes import (
    Labels,
    Layer,
    Probes,
    Split,
    by_step,
    chosen_labels,
    examples_in,
    logits,
)
from interventions import InputError
from interventions.extend import Settings, ceil_div

MOST_CLASSES = 300_000


class ProbeRecipe(Settings):
    """How probes are trained. The defaults bring a linear probe close to its optimum.

    Attributes:
        hidden: ReLU units in each probe; 0 for a linear one.
        rows: About how many positions of each step an update sees, in whole examples.
        full_batch: Sum the gradient over all examples before each update, `rows` at a time.
        penalty: On the first layer's squared weights, times the activations' mean variance.
        decay: AdamW's decay.
        precondition: Start from the classes' frequencies, and take steps in whitened coordinates
            at a rate that falls to zero. That changes how soon the optimum is reached, not
            where it is.
        whiten: If False, each channel is only scaled, and is penalised by its own variance. That
            suits thousands of channels, or a few that are far larger than the rest.
    """

    hidden: NonNegativeInt = 0
    updates: PositiveInt = 400
    rows: PositiveInt = 1024
    full_batch: bool = False
    lr: PositiveFloat = 0.1
    penalty: NonNegativeFloat = 1e-4
    decay: NonNegativeFloat = 0.0
    precondition: bool = True
    whiten: bool = True


def fit_probes(
    activations: Activations | Stream,
    targets: Mapping[str, Labels],
    train: Split,
    recipe: ProbeRecipe = ProbeRecipe(),  # noqa: B008
    *,
    seed: int = 0,
) -> Probes:
    """Fits a classifier for each target at each step, by cross-entropy.

    Args:
        activations: What the probes read. Only an update's worth is ever on the device. A stream
            runs once, and its labelled tokens wait in a temporary file.
        targets: For each name, a class from 0 at each [example, step, position], or -1 for none.
            For a stream, a class for each document or for each token, as `corpus.labels` gives.
        train: The examples to train on, such as `~held_out(len(activations))`. A mask of
            [example, position] lets one example fall on both sides, which leaks. A stream's
            examples are its documents.
        recipe: How to train.
        seed: For the starting weights and the order of examples.
    """
    if not targets:
        raise InputError("There are no targets to probe.")
    if isinstance(activations, Stream):
        activations, targets, tokens = activations.labelled(targets, train)
        train = np.ones(len(tokens), bool)
    labels = chosen_labels(activations, targets, train)
    classes = [max(int(np.max(given)) + 1, 2) for given in targets.values()]
    if max(classes) > MOST_CLASSES:
        raise InputError(f"A label is {max(classes) - 1:,}; the limit is {MOST_CLASSES:,} classes.")
    counts = {
        name: np.array([np.bincount(step[step >= 0], minlength=size) for step in by_step(given)])
        for (name, given), size in zip(labels.items(), classes, strict=True)
    }
    used = examples_in(train)
    _, _, positions, width = activations.values.shape
    size = min(ceil_div(recipe.rows, positions), int(used.sum()))
    # With these weights, the expected loss of an update is each probe's mean over its labels.
    weights = np.array([1 / np.maximum(count.sum(1), 1) for count in counts.values()], np.float32)
    weights *= 1 if recipe.full_batch else used.sum() / size
    rng, preconditioner = np.random.default_rng(seed), _preconditioner(activations, used, recipe)
    params = [_initial_layers(rng, width, recipe, count) for count in counts.values()]
    stacked = np.stack(list(labels.values()), -1)
    state = _optimizer(recipe).init(params)
    for blocks in _batches(np.flatnonzero(used), size, recipe, rng):
        gradient = None
        for examples in blocks:
            truth = np.where((examples >= 0)[:, None, None, None], stacked[examples], -1)
            x = by_step(activations.read(examples))
            # Waiting for the last block keeps a long queue of them off the device.
            gradient = jax.block_until_ready(gradient)
            gradient = _add_gradient(gradient, params, preconditioner, x, by_step(truth), weights)
        params, state = _update(
            recipe, jax.block_until_ready(params), state, gradient, preconditioner
        )
    networks = _on_raw_activations(params, preconditioner)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(networks)):
        raise InputError("The probes diverged. Lower the rate.")
    return Probes(
        activations.origin, activations.steps, dict(zip(targets, networks, strict=True)), counts
    )


class _Preconditioner(NamedTuple):
    """The coordinates in which each step's first layer is trained.

    Attributes:
        centre: It is subtracted from the activations.
        mapping: Takes trained weights to raw ones: a whitening matrix, or a scale for each channel.
        variances: What each channel's squared raw weight is multiplied by in the penalty.
    """

    centre: Float[Array, "step width"]
    mapping: Float[Array, "step width *width"]
    variances: Float[Array, "step #width"]


def _preconditioner(
    activations: Activations, used: Bool[np.ndarray, "example"], recipe: ProbeRecipe
) -> _Preconditioner:
    centre, variances = activations.spread(used)
    # A step that never varies is left with rounding alone, which must not be blown up.
    floor = 1e-10 * (centre**2 + variances).sum(1, keepdims=True) + 1e-30
    typical = np.maximum(variances.mean(1, keepdims=True), floor)
    if not recipe.precondition:
        parts = 0 * centre, np.ones_like(centre), typical
    elif recipe.whiten:
        values, axes = np.linalg.eigh(activations.moments(used).covariance)
        scale = (np.maximum(values, 0) + 1e-3 * typical) ** -0.5
        parts = centre, axes * scale[:, None] @ axes.mT, typical
    else:
        variances = np.maximum(variances, floor / centre.shape[1])
        parts = centre, variances**-0.5, variances
    return _Preconditioner(*(jnp.asarray(part, jnp.float32) for part in parts))


def _initial_layers(
    rng: np.random.Generator, width: int, recipe: ProbeRecipe, counts: Int[np.ndarray, "step class"]
) -> list[Layer]:
    steps, classes = counts.shape
    outputs = classes if classes > 2 else 1
    sizes = [width, recipe.hidden, outputs] if recipe.hidden else [width, outputs]
    layers = [
        [rng.uniform(-1, 1, shape) / n**0.5 for shape in ((steps, n, m), (steps, m))]
        for n, m in itertools.pairwise(sizes)
    ]
    if recipe.precondition:
        odds = np.log(counts + 0.5)
        layers[-1] = [0 * layers[-1][0], (odds - odds[:, :1])[:, -outputs:]]
    return [Layer(*(jnp.asarray(part, jnp.float32) for part in layer)) for layer in layers]


def _batches(
    examples: Int[np.ndarray, "example"], size: int, recipe: ProbeRecipe, rng: np.random.Generator
) -> Iterator[Int[np.ndarray, "block size"]]:
    """Yields each update's blocks of examples, with -1 for padding."""
    waiting = examples[:0]
    for _ in range(recipe.updates):
        if recipe.full_batch:
            yield np.pad(examples, (0, -len(examples) % size), constant_values=-1).reshape(-1, size)
            continue
        if len(waiting) < size:
            waiting = np.concatenate([waiting, rng.permutation(examples)])
        yield waiting[None, :size]
        waiting = waiting[size:]


def _optimizer(recipe: ProbeRecipe) -> optax.GradientTransformation:
    falling = optax.cosine_decay_schedule(recipe.lr, recipe.updates)
    if recipe.precondition:
        return optax.adamw(falling, b2=0.95, weight_decay=recipe.decay)
    return optax.adamw(recipe.lr, weight_decay=recipe.decay)


@jax.jit
def _on_raw_activations(
    params: Sequence[Sequence[Layer]], preconditioner: _Preconditioner
) -> list[list[Layer]]:
    """Folds the preconditioner into each probe's first layer."""
    centre, mapping, _ = preconditioner
    networks = []
    for first, *others in params:
        if mapping.ndim == 2:
            weight = mapping[..., None] * first.weight
        else:
            weight = jnp.matmul(mapping, first.weight, precision="highest")
        bias = first.bias - jnp.einsum("sw,swo->so", centre, weight, precision="highest")
        networks.append([Layer(weight, bias), *others])
    return networks


@jax.jit
def _add_gradient(
    total: PyTree,
    params: PyTree,
    preconditioner: _Preconditioner,
    x: Float[Array, "step row width"],
    labels: Int[Array, "step row target"],
    weights: Float[Array, "target step"],
) -> PyTree:
    def loss(params: PyTree) -> Any:
        by_target = (
            optax.softmax_cross_entropy_with_integer_labels(outputs, jnp.maximum(labels[..., t], 0))
            for t, outputs in enumerate(logits(_on_raw_activations(params, preconditioner), x))
        )
        return sum(
            weights[t] @ losses.sum(1, where=labels[..., t] >= 0)
            for t, losses in enumerate(by_target)
        )

    with jax.default_matmul_precision("highest"):
        gradient = jax.grad(loss)(params)
    return gradient if total is None else optax.tree.add(total, gradient)


@functools.partial(jax.jit, static_argnums=0)
def _update(
    recipe: ProbeRecipe,
    params: PyTree,
    state: PyTree,
    gradient: PyTree,
    preconditioner: _Preconditioner,
) -> tuple[PyTree, PyTree]:
    def penalty(params: PyTree) -> Any:
        squares = sum(
            (network[0].weight ** 2).sum(2)
            for network in _on_raw_activations(params, preconditioner)
        )
        return recipe.penalty / 2 * (preconditioner.variances * squares).sum()

    gradient = optax.tree.add(gradient, jax.grad(penalty)(params))
    changes, state = _optimizer(recipe).update(gradient, state, params)
    return optax.apply_updates(params, changes), state
