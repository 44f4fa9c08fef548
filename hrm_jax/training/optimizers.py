"""Upstream's two optimisers and its schedule, in optax."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from hrm_jax.training.config import Optimizer


class Atan2State(NamedTuple):
    """Updates made, and Adam's two moments."""

    updates: Int[Array, ""]
    mu: PyTree
    nu: PyTree


def scale_by_adam_atan2(b1: float, b2: float) -> optax.GradientTransformation:
    """Turns gradients into atan2(m, sqrt(v / (1 - b2^t))) / (1 - b1^t). There is no epsilon."""

    def init(params: PyTree) -> Atan2State:
        return Atan2State(jnp.zeros((), jnp.int32), *(optax.tree.zeros_like(params) for _ in "mv"))

    def update(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Atan2State]:
        t = state.updates + 1
        mu = optax.tree.update_moment(grads, state.mu, b1, 1)
        nu = optax.tree.update_moment(grads, state.nu, b2, 2)
        steps = jax.tree.map(
            lambda m, v: jnp.arctan2(m, jnp.sqrt(v / (1 - b2**t))) / (1 - b1**t), mu, nu
        )
        return steps, Atan2State(t, mu, nu)

    return optax.GradientTransformation(init, update)


def schedule(config: Optimizer, updates: int) -> optax.Schedule:
    """Returns the share of the full rate, given the number of updates already made."""
    decay_from = config.warmup + config.hold * (updates - config.warmup)

    def share(done: Any) -> Float[Array, ""]:
        t = done + 1
        phase = jnp.clip((t - decay_from) / max(updates - decay_from, 1), 0, 1)
        cosine = config.final_ratio + (1 - config.final_ratio) * (1 + jnp.cos(jnp.pi * phase)) / 2
        return jnp.where(t < config.warmup, t / max(config.warmup, 1), cosine)

    return share


def weight_optimizer(config: Optimizer, updates: int) -> optax.GradientTransformation:
    """Returns the optimiser of every weight but the puzzle table."""
    share = schedule(config, updates)

    def descend(scale: optax.GradientTransformation, lr: float) -> optax.GradientTransformation:
        return optax.chain(
            scale,
            optax.add_decayed_weights(config.weight_decay),
            optax.scale_by_learning_rate(lambda done: lr * share(done)),
        )

    optimizer = descend(scale_by_adam_atan2(*config.betas), config.lr)
    if config.muon_lr:
        matrices = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
        muon = optax.contrib.scale_by_muon(
            weight_dimension_numbers=lambda params: jax.tree.map(lambda _: matrices, params)
        )
        # Only the blocks' matrices have three axes: layer, inputs, outputs.
        optimizer = optax.partition(
            {"muon": descend(muon, config.muon_lr), "adam": optimizer},
            lambda params: jax.tree.map(lambda w: "muon" if w.ndim == 3 else "adam", params),
        )
    if config.clip:
        optimizer = optax.chain(optax.clip_by_global_norm(config.clip), optimizer)
    return optimizer


def sign_sgd_rows(
    table: Float[Array, "row width"],
    grads: Float[Array, "row width"],
    used: Bool[Array, "row"],
    lr: Float[Array, ""],
    weight_decay: float,
) -> Float[Array, "row width"]:
    """Returns w (1 - lr decay) - lr sign(g) for the rows in the batch; the others do not decay."""
    return jnp.where(used[:, None], table * (1 - lr * weight_decay) - lr * jnp.sign(grads), table)
