"""What each schedule cannot do. Whole rows can do everything."""

import enum
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp

from interventions.planning.job import Job
from interventions.sites import Site
from interventions.store.identity import descends_from_built_in, is_built_in
from interventions.tap import CannotRecallError, Tap, Window

Schedule = Literal["packs", "gradients", "generation"]


class Need(enum.Enum):
    """Something that a job may ask of a schedule, as a message names it."""

    HALT = "halt=True"
    FREEZE = "freeze"
    UNDER = "under="
    OTHER_STEP = "a donor's value from another step"
    READOUT_EDIT = "an edit of the readout"
    WHOLE_SEQUENCE = "a site that is not one token's alone"
    PASSED_ON = "a site whose value passes from token to token"
    BOTH_WAYS = "a model whose prompt attends both ways"
    OWN_METHODS = "a subclass of a built-in model, or one with replaced parts"
    REPEATED_RECALL = "a model that recalls one name twice at the same loop indices"


# A sweep that packs cannot take runs as whole rows. The other two refuse the job.
CANNOT: dict[Schedule, tuple[Need, ...]] = {
    "packs": (
        Need.BOTH_WAYS,
        Need.HALT,
        Need.FREEZE,
        Need.OTHER_STEP,
        Need.READOUT_EDIT,
        Need.WHOLE_SEQUENCE,
        Need.PASSED_ON,
        Need.OWN_METHODS,
        Need.REPEATED_RECALL,
    ),
    "gradients": (Need.FREEZE, Need.UNDER),
    "generation": (Need.WHOLE_SEQUENCE, Need.REPEATED_RECALL),
}


def obstacle(schedule: Schedule, job: Job) -> Need | None:
    """Returns the first thing that a job needs and a schedule cannot do, if there is one."""
    return next((need for need in CANNOT[schedule] if _IS_NEEDED[need](job)), None)


def recalled_in_a_step(job: Job) -> dict[str, jax.ShapeDtypeStruct]:
    """Returns the shapes of the keys and values that a causal model recalls in one step."""

    def step(model: Any, example: Any) -> Any:
        window = Window(jnp.arange(job.program.positions or 1), lambda name, x, at: x, {})
        at, watched = {job.layout.step_axis: jnp.int32(0)}, job.program.watched
        tap = Tap(lambda site, x, at: (x, {}), at, window=window, watched=watched)
        model.step(model.init(example), example, jnp.int32(0), tap)
        return tap.recalled

    return jax.eval_shape(step, job.shared.model, job.examples.take(0))


def _reads_another_step(job: Job) -> bool:
    readers = (plan for plan in job.plan.slot_plans if plan.slot.run in ("donor", "edited"))
    return not all(plan.reads_its_own_step for plan in readers)


def _watches_a_whole_sequence(job: Job) -> bool:
    """Says whether a watched site's value for one token may depend on later tokens."""

    def is_one_tokens(site: Site) -> bool:
        # Later keys are arbitrary in a window. Our own models give them no weight.
        keys_are_masked = "key" not in site.axes or descends_from_built_in(job.shared.model)
        return "position" in site.axes and keys_are_masked

    sites = [job.layout.sites[name] for name in job.program.watched]
    return not all(is_one_tokens(site) for site in sites if site.loops)


def _replaces_methods(job: Job) -> bool:
    """Changed code inherits the methods that a pack calls, but not the promise that they make."""
    return descends_from_built_in(job.shared.model) and not is_built_in(job.shared.model)


def _repeats_a_recall(job: Job) -> bool:
    if is_built_in(job.shared.model):
        return False
    try:
        recalled_in_a_step(job)
    # The second comes of a recall inside a loop that is not a `tap.scan`.
    except (CannotRecallError, jax.errors.UnexpectedTracerError):
        return True
    return False


_IS_NEEDED: dict[Need, Callable[[Job], bool]] = {
    Need.HALT: lambda job: job.program.halt,
    Need.FREEZE: lambda job: any(slot.run == "own" for slot in job.program.slots),
    Need.UNDER: lambda job: any(slot.run == "edited" for slot in job.program.slots),
    Need.OTHER_STEP: _reads_another_step,
    Need.READOUT_EDIT: lambda job: any(
        not job.layout.sites[slot.site].loops for slot in job.program.slots
    ),
    Need.WHOLE_SEQUENCE: _watches_a_whole_sequence,
    Need.PASSED_ON: lambda job: any(job.layout.sites[x].passed_on for x in job.program.watched),
    Need.BOTH_WAYS: lambda job: getattr(job.shared.model, "attends_both_ways", False),
    Need.OWN_METHODS: _replaces_methods,
    Need.REPEATED_RECALL: _repeats_a_recall,
}
