"""Where a recurrent model's state goes in the long run: to a fixed point, round a cycle, or on."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax.flatten_util import ravel_pytree
from jax.sharding import NamedSharding
from jaxtyping import Array, Float

import interventions as iv
from interventions.extend import (
    BY_LANE,
    WHOLE,
    Examples,
    Progress,
    check_number,
    finite_number,
    hosts,
    meshes,
    require_model,
)

KINDS = ("fixed point", "cycle", "settling", "drifting", "wandering")
_LANES_ON_A_CPU, _LANES_ELSEWHERE, _MOST_STEPS = 4, 128, 100_000


def orbits(
    model: iv.Model,
    data: Any,
    *,
    steps: int = 128,
    window: int = 32,
    exponents: int = 3,
    tolerance: float = 1e-3,
    seed: int = 0,
    progress: Progress | None = None,
) -> xr.Dataset:
    """Runs a model far past its own steps, and says how each example's state moves at the end.

    Lyapunov exponents come from pushing orthonormal vectors through each step's Jacobian, by JVP,
    and making them orthonormal again. The vectors first have `window` steps to line up.

    Args:
        model: One whose steps all share their weights, in float32.
        data: As for `sweep`.
        steps: How many to run; at least twice `window`.
        window: The last steps, over which the exponents are averaged and cycles are sought.
        exponents: How many of the leading ones to find.
        tolerance: Two states are the same if they differ by less than this share of their size.
        seed: For the vectors' start.
        progress: Called with the examples done and their total.

    Returns:
        `exponent` by `rank`, the log of the growth of a small change in one step; `move`, how far
        each step takes the state; `distance`, from the last state to that `lag` steps before; the
        `period`, or 0; and the `kind`. An orbit that has not closed is "settling" if a small change
        shrinks by a factor of e within the window, "wandering" if it grows by as much, and
        otherwise "drifting". Distances are shares of the state's size.
    """
    require_model(model)
    check_number("window", window, 2, _MOST_STEPS)
    check_number("steps", steps, 2 * window, getattr(model, "most_steps", _MOST_STEPS))
    finite_number("tolerance", tolerance)
    examples = Examples(model, data, [])
    like = jax.eval_shape(model.init, examples.take(0))
    if any(leaf.dtype != jnp.float32 for leaf in jax.tree.leaves(like)):
        raise iv.InputError("Orbits need a state in float32. Fewer bits would hide slow movement.")
    check_number("exponents", exponents, 1, sum(leaf.size for leaf in jax.tree.leaves(like)))

    mesh = meshes.mesh_for(model, None)
    lanes = _LANES_ON_A_CPU if mesh.devices.flat[0].platform == "cpu" else _LANES_ELSEWHERE
    size, parts = lanes * mesh.shape[meshes.LANE], []
    weights = model if meshes.mesh_of(model) else hosts.place(model, NamedSharding(mesh, WHOLE))
    for first in range(0, examples.count, size):
        rows = np.minimum(first + np.arange(size), examples.count - 1)
        block = hosts.place(examples.take(rows), NamedSharding(mesh, BY_LANE))
        with jax.default_matmul_precision("highest"):
            parts.append(hosts.fetch(_follow(weights, block, seed, steps, window, exponents)))
        if progress:
            progress(int(rows[-1]) + 1, examples.count)
    growth, move, distance = (np.concatenate(x)[: examples.count] for x in zip(*parts, strict=True))

    # A chaotic orbit can come back by chance, or through rounding.
    folds = window * growth[:, 0]
    is_closed = (distance < tolerance) & (folds < 1)[:, None]
    period = np.where(is_closed.any(1), is_closed.argmax(1) + 1, 0)
    # A state that spirals in comes back near itself before it stops. A cycle's moves stay large.
    period[(period > 1) & (distance[:, 0] < 10 * tolerance)] = 0
    kind = np.select([period == 1, period > 1, folds < -1, folds < 1], KINDS[:4], KINDS[4])
    return xr.Dataset(
        {
            "exponent": (("example", "rank"), growth),
            "move": (("example", "at_step"), move),
            "distance": (("example", "lag"), distance),
            "period": ("example", period),
            "kind": ("example", kind),
        },
        {
            "example": np.arange(examples.count),
            "rank": np.arange(exponents),
            "at_step": np.arange(steps),
            "lag": 1 + np.arange(window),
        },
    )


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _follow(model: iv.Model, block: Any, *settings: int) -> Any:
    return jax.vmap(lambda example: _follow_one(model, example, *settings))(block)


def _orthonormal(rows: Float[Array, "rank state"]) -> tuple[Array, Float[Array, "rank"]]:
    """Returns orthonormal rows by Gram-Schmidt, and the length that each had beyond those before.

    JAX's own QR can deadlock when every CPU core is a device.
    """

    def add(basis: Array, index: Array) -> tuple[Array, Array]:
        rest = rows[index]
        # Once is not enough in float32.
        for _ in range(2):
            rest -= (basis @ rest) @ basis
        length = jnp.maximum(jnp.linalg.norm(rest), jnp.finfo(rows.dtype).tiny)
        return basis.at[index].set(rest / length), length

    return jax.lax.scan(add, jnp.zeros_like(rows), jnp.arange(len(rows)))


def _follow_one(
    model: iv.Model, example: Any, seed: int, steps: int, window: int, count: int
) -> tuple[Float[Array, "rank"], Float[Array, "step"], Float[Array, "lag"]]:
    start, unravel = ravel_pytree(model.init(example))

    def step(state: Array, number: Array) -> Array:
        return ravel_pytree(model.step(unravel(state), example, number, iv.Tap()))[0]

    def apart(state: Array, other: Array) -> Array:
        size = jnp.maximum(jnp.linalg.norm(state), jnp.finfo(state.dtype).tiny)
        return jnp.linalg.norm(state - other, axis=-1) / size

    def plain(state: Array, number: Array) -> tuple[Array, Array]:
        return (after := step(state, number)), apart(after, state)

    def with_vectors(held: tuple[Array, Array], number: Array) -> tuple[Any, Any]:
        after, push = jax.linearize(lambda state: step(state, number), held[0])
        vectors, stretch = _orthonormal(jax.vmap(push)(held[1]))
        return (after, vectors), (jnp.log(stretch), apart(after, held[0]), held[0])

    early, aligning, last = jnp.split(jnp.arange(steps), [steps - 2 * window, steps - window])
    state, first_moves = jax.lax.scan(plain, start, early)
    vectors = jax.random.normal(jax.random.key(seed), (count, len(state)))
    held, (_, more_moves, _) = jax.lax.scan(with_vectors, (state, vectors), aligning)
    (state, _), (growth, last_moves, before) = jax.lax.scan(with_vectors, held, last)
    moves = jnp.concatenate([first_moves, more_moves, last_moves])
    return growth.mean(0), moves, apart(state, before[::-1])
