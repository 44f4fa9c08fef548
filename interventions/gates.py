"""The compiled program of attribution: the gradient of an objective with respect to gates.

At its slot's site, a run takes x + gate * (edited - x). A gate of 0 is the unedited run, and a
gate of 1 is the edit.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, PyTree

from interventions.editing import Editor
from interventions.errors import InputError
from interventions.program import BY_LANE, WHOLE, Lane, Program, Shared
from interventions.sites import step_axis
from interventions.tap import Coordinates, Tap, Visitor

# Takes the output and the example. Returns one number.
Objective = Callable[[Any, Any], Array]


class Gated(NamedTuple):
    """One row of work. `gates` has the site's loops and axes; one of length 1 is shared."""

    lane: Lane
    donor: PyTree
    gates: Float[ArrayLike, "*site"]


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def gate_gradients(
    program: Program, number: int, objective: Objective, shared: Shared, rows: Gated
) -> tuple[Float[Array, "lane"], Float[Array, "lane *site"]]:
    """Returns the objective in each lane, and its gradient with respect to one slot's gates."""
    slot = program.slots[number]

    def one(shared: Shared, row: Gated) -> tuple[Array, Array]:
        positions = jnp.arange(program.positions) if program.positions else None
        editor = Editor(shared, number, slot, row.lane.settings[number], row.lane.index, positions)
        bank = None
        if slot.source and slot.run == "donor":
            kept = slot.source.keep.site
            _, banks = _forward(
                program, shared, row.donor, lambda s, x, _: (x, {s: x} if s == kept else {})
            )
            bank = banks[kept]

        def value(gates: Array) -> Array:
            def visit(site: str, x: Array, at: Coordinates) -> tuple[Array, dict[str, Array]]:
                if site != slot.site:
                    return x, {}
                gate = gates[tuple(at[loop] for loop in editor.site.loops)]
                edited = editor.edited(x, at, editor.source(at, bank)).astype(x.dtype)
                return (x + gate * (edited.astype(jnp.float32) - x)).astype(x.dtype), {}

            output, _ = _forward(program, shared, row.lane.example, visit)
            score = jnp.asarray(objective(output, row.lane.example))
            if score.shape or not jnp.issubdtype(score.dtype, jnp.floating):
                raise InputError(f"An objective returns one float, not {jax.typeof(score)}.")
            return score.astype(jnp.float32)

        return jax.value_and_grad(value)(row.gates)

    return program.on_devices(jax.vmap(one, (None, 0)), (WHOLE, BY_LANE), BY_LANE, shared, rows)


def _forward(
    program: Program, shared: Shared, example: PyTree, visit: Visitor
) -> tuple[PyTree, dict[Any, Array]]:
    """Returns the output and what was kept. Gradients flow through every step."""
    model, axis = shared.model, step_axis(shared.model.sites)

    # Each step is run again on the way back, so that only the carries are held.
    @jax.checkpoint
    def step(carry: PyTree, index: Array) -> tuple[PyTree, dict[Any, Array]]:
        tap = Tap(visit, {axis: index})
        return model.step(carry, example, index, tap), tap.kept

    carry, kept = jax.lax.scan(step, model.init(example), jnp.arange(program.steps))
    tap = Tap(visit, {axis: jnp.int32(0)})
    output = model.readout(carry, example, tap)
    return output, kept | {name: x[None] for name, x in tap.kept.items()}
