"""The compiled program of attribution: the gradient of an objective with respect to gates.

At its slot's site, a run takes x + gate * (edited - x). A gate of 0 is the unedited run, and a
gate of 1 is the edit.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from interventions.errors import InputError
from interventions.running.forward import Forward, from_banks
from interventions.running.program import BY_LANE, WHOLE, Lane, Program, Shared

# Takes the output and the example. Returns one number.
Objective = Callable[[Any, Any], Array]


class Gated(NamedTuple):
    """The inputs of one backward pass: an example and its edit, its donor, and the gates.

    `gates` has the site's loops and axes. On an axis of length 1, one gate serves every index.
    """

    lane: Lane
    donor: PyTree
    gates: Float[ArrayLike, "*site"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def gate_gradients(
    program: Program, number: int, objective: Objective, shared: Shared, rows: Gated
) -> tuple[Float[Array, "lane"], Float[Array, "lane *site"]]:
    """Returns the objective in each lane, and its gradient with respect to one slot's gates."""
    others = set(range(len(program.slots))) - {number}

    def one(shared: Shared, row: Gated) -> tuple[Array, Array]:
        forward = with_donor(program, number, shared, row)

        def value(gates: Array) -> Array:
            gated = dataclasses.replace(forward, skipped=others, gates={number: gates})
            return scored(objective, gated, program.steps)

        return jax.value_and_grad(value)(row.gates)

    return program.on_devices(jax.vmap(one, (None, 0)), (WHOLE, BY_LANE), BY_LANE, shared, rows)


def with_donor(program: Program, number: int, shared: Shared, row: Gated) -> Forward:
    """Returns a row's forward pass, having run any donor that one of its slots reads."""
    slots, source = program.slots, program.slots[number].source
    banks: list[Array | None] = [None] * len(slots)
    forward = Forward(slots, shared, row.lane, program.every_position, from_banks(banks))
    if source and source.run == "donor":
        lane, captures = row.lane._replace(example=row.donor), {number: source.capture}
        donor = dataclasses.replace(
            forward, lane=lane, captures=captures, skipped=range(len(slots))
        )
        banks[number] = donor.whole(program.steps)[1][number]
    return forward


def scored(objective: Objective, forward: Forward, steps: int) -> Float[Array, ""]:
    """Runs a forward pass, and returns the objective of its output."""
    score = jnp.asarray(objective(forward.whole(steps)[0], forward.lane.example))
    if score.shape or not jnp.issubdtype(score.dtype, jnp.floating):
        raise InputError(f"An objective returns one float, not {jax.typeof(score)}.")
    return score.astype(jnp.float32)
