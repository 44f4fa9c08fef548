"""Each example's gradient with respect to an array among an edit's `params`.

This serves gates that are not cells of a site, such as one for each feature of a dictionary.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from interventions.devices.hosts import fetch
from interventions.planning.job import Job
from interventions.rounding import ceil_div
from interventions.running.driver import Progress
from interventions.running.gradients.kernel import Gated, Objective, scored, with_donor
from interventions.running.gradients.worker import lanes_for_gradients
from interventions.running.program import BY_LANE, WHOLE, Program, Shared
from interventions.running.rows.worker import lanes_of, shared_of
from interventions.store.functions import keyed, traced


def parameter_gradients(
    job: Job,
    objective: Objective,
    points: Sequence[Float[np.ndarray, "gate"]],
    progress: Progress | None = None,
) -> tuple[Float[np.ndarray, "example"], Float[np.ndarray, "example gate"]]:
    """Returns the objective at the first point, and the mean of its gradients at the others.

    Args:
        job: Prepared with `gradients=True`, for one condition of one term.
        objective: `fn(output, example)`, a differentiable number.
        points: Values to put in place of the last array of the term's params. If there is only
            one, it serves for the gradient too.
        progress: Called with the work done and the total.
    """
    example, count = job.examples.take(0), job.examples.count
    goal = keyed(objective, lambda: traced(objective, job.output(), example, gradients=True))
    passes = count * len(points)
    lanes = job.copies * lanes_for_gradients(job, ceil_div(passes, job.copies), len(points[0]))
    shared, stacked = shared_of(job), np.asarray(points, np.float32)
    values, sums = np.zeros(count, np.float32), np.zeros((count, stacked.shape[1]), np.float32)
    for first in range(0, passes, lanes):
        # Lanes that are left over repeat the last pass.
        numbers = np.minimum(np.arange(first, first + lanes), passes - 1)
        examples, which = np.divmod(numbers, len(points))
        conditions = np.zeros(lanes, int)
        donors = job.examples.take(job.plan.slot_plans[0].donors(conditions, examples))
        rows = Gated(lanes_of(job, examples, conditions), donors, stacked[which])
        found = _gradients(job.program, goal, shared, job.program.place(rows, BY_LANE))
        scores, gradients = (np.asarray(fetch(x)) for x in found)
        for lane in range(min(lanes, passes - first)):
            if which[lane] == 0:
                values[examples[lane]] = scores[lane]
            if which[lane] > 0 or len(points) == 1:
                sums[examples[lane]] += gradients[lane]
        if progress:
            progress(min(first + lanes, passes), passes)
    return values, sums / max(len(points) - 1, 1)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _gradients(
    program: Program, objective: Objective, shared: Shared, rows: Gated
) -> tuple[Float[Array, "lane"], Float[Array, "lane gate"]]:
    def one(shared: Shared, row: Gated) -> tuple[Array, Array]:
        forward = with_donor(program, 0, shared, row)

        def value(gates: Array) -> Array:
            gated = shared._replace(leaves=[[*shared.leaves[0][:-1], gates]])
            return scored(objective, dataclasses.replace(forward, shared=gated), program.steps)

        return jax.value_and_grad(value)(row.gates)

    return program.on_devices(jax.vmap(one, (None, 0)), (WHOLE, BY_LANE), BY_LANE, shared, rows)
