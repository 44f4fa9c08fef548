"""Trains a sparse autoencoder on batches that stream from the host."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, PyTree
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from analysis import geometry
from analysis.activations.reading import Activations
from analysis.activations.streaming import Stream
from analysis.fitted.autoencoder import Autoencoder
from interventions import InputError
from interventions.extend import Settings

Batch = Float[np.ndarray, "row width"]


class AutoencoderRecipe(Settings):
    """An autoencoder's size, and how it is trained.

    Attributes:
        k: Keep this many features at each position (TopK).
        l1: The loss is the mean squared error plus this times the mean of h. Both are means over
            their last axis, so the pressure on one feature falls as the dictionary grows.
        anneal: Let the rate fall to zero over the last fifth.
        redraws: How many times, evenly spaced, features that have not fired since the last time
            are pointed at badly reconstructed activations.
    """

    features: PositiveInt
    k: PositiveInt | None = None
    l1: NonNegativeFloat = 0.0
    updates: PositiveInt = 1000
    batch: PositiveInt = 1024
    lr: PositiveFloat = 4e-3
    anneal: bool = True
    redraws: NonNegativeInt = 4

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.k is None) == (self.l1 == 0):
            raise ValueError("give either k or l1, to make the features sparse")
        if (self.k or 0) > self.features:
            raise ValueError(f"k = {self.k} is more than the {self.features} features")
        return self


def fit_autoencoder(
    activations: Activations | Stream,
    recipe: AutoencoderRecipe,
    train: Bool[np.ndarray, "example"] | None = None,
    *,
    seed: int = 0,
) -> Autoencoder:
    """Fits a dictionary to every step and counted position of all or the `train` examples.

    The device holds the weights and two batches, however many activations there are. A stream's
    examples are documents. It is passed over as often as the recipe's updates need, and the host
    holds only a buffer in which to shuffle it.
    """
    rng = np.random.default_rng(seed)
    batches = _batches(activations, recipe, train, rng)
    first = next(batches)
    # Training sees unit variance, so one rate suits activations of any size.
    centre, scale = first.mean(0), float(first.var(0).mean() ** 0.5) or 1.0
    decoder = jnp.asarray(geometry.unit(rng.normal(size=(recipe.features, len(centre)))))
    gain = 1.0 if recipe.k else min(2 * len(centre) / recipe.features, 1)
    zeros = jnp.zeros(recipe.features), jnp.zeros(len(centre))
    fitted = Autoencoder(
        gain * decoder.T, zeros[0], decoder, zeros[1], recipe.k, activations.origin
    )
    state, fired = optax.scale_by_adam().init(fitted), jnp.zeros(recipe.features, bool)
    redraw_at = set(np.linspace(0, recipe.updates, recipe.redraws + 2, dtype=int)[1:-1]) - {0}
    for done, (rate, batch) in enumerate(zip(_rates(recipe), batches, strict=False)):
        x = (batch - centre) / scale
        if done in redraw_at:
            fitted, fired = _redraw(fitted, np.asarray(fired), x, rng), jnp.zeros_like(fired)
        jax.block_until_ready(fired)
        fitted, state, fired = _update(fitted, state, fired, x, rate, recipe.l1 / scale)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(fitted)):
        raise InputError("The autoencoder diverged. Lower the rate.")
    return dataclasses.replace(
        fitted, encoder_bias=scale * fitted.encoder_bias, centre=centre + scale * fitted.centre
    )


def _batches(
    activations: Activations | Stream,
    recipe: AutoencoderRecipe,
    train: Bool[np.ndarray, "example"] | None,
    rng: np.random.Generator,
) -> Iterator[Batch]:
    """Yields a batch that sets the scale, and then one for each update."""
    if isinstance(activations, Stream):
        batches = activations.draws(train, recipe.batch, recipe.updates, rng)
        first = next(batches)
        return itertools.chain([first, first], batches)
    train = np.ones(len(activations), bool) if train is None else np.asarray(train)
    if train.dtype != bool or train.shape != (len(activations),) or not train.any():
        raise InputError(f"train is a boolean mask that chooses among {len(activations)} examples.")
    return activations.draws(np.flatnonzero(train), recipe.batch, recipe.updates, rng)


def _rates(recipe: AutoencoderRecipe) -> list[float]:
    """Returns the learning rate of each update."""
    fifth: Any = recipe.updates / 5
    last = 0.0 if recipe.anneal else recipe.lr
    schedule = optax.linear_schedule(recipe.lr, last, fifth, transition_begin=4 * fifth)
    # In float32 the rates would round differently, and a seed would give another autoencoder.
    with jax.enable_x64():
        return np.asarray(schedule(np.arange(recipe.updates))).tolist()


@functools.partial(jax.jit, donate_argnums=1)
def _update(
    fitted: Autoencoder,
    state: PyTree,
    fired: Bool[Array, "feature"],
    x: Float[Array, "row width"],
    rate: float,
    l1: float,
) -> tuple[Autoencoder, PyTree, Bool[Array, "feature"]]:
    def loss(fitted: Autoencoder) -> tuple[Float[Array, ""], Float[Array, "row feature"]]:
        h = fitted.encode(x)
        return jnp.mean((fitted.decode(h) - x) ** 2) + l1 * h.mean(), h

    # As in scoring. By default a GPU or TPU would round each product to fewer bits.
    with jax.default_matmul_precision("highest"):
        gradient, h = jax.grad(loss, has_aux=True)(fitted)
    # Only the part that turns a decoder row counts, since its length is fixed.
    along = (gradient.decoder * fitted.decoder).sum(1, keepdims=True) * fitted.decoder
    gradient = dataclasses.replace(gradient, decoder=gradient.decoder - along)
    steps: Any
    steps, state = optax.scale_by_adam().update(gradient, state)
    fitted = optax.tree.add_scale(fitted, -rate, steps)
    decoder = fitted.decoder / jnp.linalg.norm(fitted.decoder, axis=1, keepdims=True)
    return dataclasses.replace(fitted, decoder=decoder), state, fired | (h > 0).any(0)


def _redraw(
    fitted: Autoencoder, fired: Bool[np.ndarray, "feature"], x: Batch, rng: np.random.Generator
) -> Autoencoder:
    if fired.all():
        return fitted
    with jax.default_matmul_precision("highest"):
        missed = x - np.asarray(fitted.decode(fitted.encode(x)))
    errors = (missed.astype(float) ** 2).sum(1)
    if not errors.any():
        return fitted
    fresh = geometry.unit(missed[rng.choice(len(x), len(fired), p=errors / errors.sum())])
    length = np.linalg.norm(fitted.encoder, axis=0).mean()
    return dataclasses.replace(
        fitted,
        encoder=jnp.where(fired, fitted.encoder, 0.5 * length * fresh.T),
        encoder_bias=jnp.where(fired, fitted.encoder_bias, 0),
        decoder=jnp.where(fired[:, None], fitted.decoder, fresh),
    )
