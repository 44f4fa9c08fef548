"""One supervised update for one example: how far its gradient flows, and the losses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from hrm_jax.base import Output, PuzzleModel, log_stablemax
from hrm_jax.training.config import Objective
from interventions import Tap


class Batch(NamedTuple):
    """Labelled examples. Label 0 is not scored."""

    tokens: Int[np.ndarray, "*example cell"]
    labels: Int[np.ndarray, "*example cell"]
    identifier: Int[np.ndarray, "*example"]


def truncated_step(model: PuzzleModel, carry: PyTree, example: Batch, gradient: str) -> PyTree:
    """Returns what `model.step` does, with the gradient flowing only as far as is asked."""
    config, tap = model.config, Tap()
    x = model.embed(example)
    if gradient == "full":
        return model.cycles(carry, x, tap)
    # Detaching the inputs, not the result, spares the early updates their saved activations.
    fixed, fixed_x, carry = jax.lax.stop_gradient((model, x, carry))
    carry = jax.lax.fori_loop(
        0, config.H_cycles - 1, lambda _, carry: fixed.cycle(carry, fixed_x, tap), carry
    )
    if gradient == "last_cycle":
        return model.cycle(carry, x, tap)
    carry = jax.lax.fori_loop(
        0, config.L_cycles - 1, lambda _, carry: fixed.update(carry, fixed_x, tap), carry
    )
    return model.end_cycle(model.update(carry, x, tap), tap)


def density(state: Float[Array, "cell width"]) -> Float[Array, ""]:
    """Returns the mean over cells of mean |z| / rms z: 0.8 for noise, and less for sparse states.

    The cells' mean is taken away first. Else one large, constant channel would pass for sparsity.
    """
    centred = (state - state.mean(0)).astype(jnp.float32)
    return (abs(centred).mean(-1) * jax.lax.rsqrt((centred**2).mean(-1) + 1e-8)).mean()


def supervise(
    model: PuzzleModel,
    carry: PyTree,
    example: Batch,
    is_last: Bool[Array, ""],
    objective: Objective,
) -> tuple[PyTree, Output, dict[str, Float[Array, ""]]]:
    """Runs a span of steps. Returns the carry, the last output, and scores by name.

    Losses are means over the span, and accuracies are the last step's. `is_last` says that this
    step is the last allowed, which makes halting the only action.
    """
    if objective.span == 1:
        return _supervise_step(model, carry, example, is_last, objective)

    def step(carry: PyTree, ends: Bool[Array, ""]) -> tuple[PyTree, PyTree]:
        carry, *found = _supervise_step(model, carry, example, ends, objective)
        return carry, found

    ends = jnp.zeros(objective.span, bool).at[-1].set(is_last)
    carry, (outputs, scores) = jax.lax.scan(step, carry, ends)
    scores = {name: x.mean() if "loss" in name else x[-1] for name, x in scores.items()}
    return carry, jax.tree.map(lambda x: x[-1], outputs), scores


def _supervise_step(
    model: PuzzleModel,
    carry: PyTree,
    example: Batch,
    is_last: Bool[Array, ""],
    objective: Objective,
) -> tuple[PyTree, Output, dict[str, Float[Array, ""]]]:
    carry = truncated_step(model, carry, example, objective.gradient)
    output = model.readout(carry, example, Tap())
    logits = output.logits.astype(jnp.float32)
    log_p = log_stablemax(logits) if objective.loss == "stablemax" else jax.nn.log_softmax(logits)
    counted = example.labels != 0
    weights = counted / jnp.maximum(counted.sum(), 1)
    right = logits.argmax(-1) == example.labels
    solved = (right | ~counted).all().astype(jnp.float32)
    token_loss = -(weights * jnp.take_along_axis(log_p, example.labels[:, None], -1)[:, 0]).sum()
    halt_loss = optax.sigmoid_binary_cross_entropy(output.q_logits[0], solved)
    continue_loss = jnp.zeros(())
    if model.config.halting == "compare" and (objective.max_steps or model.num_steps) > 1:
        fixed, ahead = jax.lax.stop_gradient((model, carry))
        q = fixed.readout(fixed.step(ahead, example, jnp.int32(0), Tap()), example, Tap()).q_logits
        target = jax.nn.sigmoid(jnp.where(is_last, q[0], q.max()))
        continue_loss = optax.sigmoid_binary_cross_entropy(output.q_logits[1], target)
    scores = {
        "loss": token_loss + objective.halt_weight * (halt_loss + continue_loss),
        "token_loss": token_loss,
        "halt_loss": halt_loss,
        "continue_loss": continue_loss,
        "cell_accuracy": (weights * right).sum(),
        "solved": solved,
    }
    if objective.sparsity:
        scores["sparsity_loss"] = density(carry[0][model.config.first_cell :])
        scores["loss"] += objective.sparsity * scores["sparsity_loss"]
    return carry, output, scores
