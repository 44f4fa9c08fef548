"""Checks one term against a model, and turns it into an op, masks and a source."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Bool, Int

from interventions.errors import InputError
from interventions.language import ops
from interventions.language.by_example import PerExample, value_in
from interventions.language.edits import Term
from interventions.language.places import AMONG
from interventions.language.records import Capture
from interventions.planning import means
from interventions.planning.examples import Examples
from interventions.planning.layout import Layout
from interventions.planning.positions import SCORED

SAME_STEP = -1


@dataclasses.dataclass(frozen=True)
class Source:
    """Where an op's value comes from.

    That is a donor's unedited run, the mean of such runs, a run under another edit, or this run.
    """

    run: Literal["donor", "mean", "edited", "own"]
    capture: Capture
    # For a mean, the examples of the pool that it is over, unless they are the sweep's own.
    over: range | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Bound:
    """A term that is ready to run.

    Attributes:
        op: Its leaves are arrays, or `PerExample`.
        masks: What is selected on each axis; for each example, if that differs.
        reads: The donor's position to read at each position, unless it is the same one.
        under: The plan's number for the condition whose run is read.
        joint: The axes of any set of places. Its mask is flattened, as `masks[AMONG]`.
    """

    site: str
    op: ops.Op
    masks: dict[str, Bool[np.ndarray, "*example size"]]
    source: Source | None = None
    source_step: int | Int[np.ndarray, "example"] = SAME_STEP
    donors: Int[np.ndarray, "example"] | None = None
    reads: Int[np.ndarray, "example position"] | None = None
    under: int | None = None
    joint: tuple[str, ...] = ()

    @property
    def reads_its_own_step(self) -> bool:
        """Whether it reads no step but the one that it edits."""
        return isinstance(self.source_step, int) and self.source_step == SAME_STEP

    @property
    def one_op(self) -> ops.Op:
        """The op as the first example has it. The others' have the same shapes."""
        return jax.tree.map(lambda leaf: value_in(leaf, 0), self.op)


def bind(term: Term, layout: Layout, examples: Examples, seed: int) -> Bound:
    """Returns what the program needs to apply `term`."""
    bound = _bind(term, layout, examples, seed)
    if (chosen := term.where.get(AMONG)) is None:
        return bound
    axes, mask = layout.joint_mask(term.site, chosen)
    masks = bound.masks | {AMONG: mask.ravel()}
    if (steps := layout.step_axis) in axes:
        if term.kind == "freeze":
            raise InputError(f"freeze holds one {steps}, so that cannot be an axis of its places.")
        # This lets a condition start at its first edited step.
        masks[steps] = masks[steps] & mask.reshape(layout.steps, -1).any(1)
    return dataclasses.replace(bound, masks=masks, joint=axes)


def _bind(term: Term, layout: Layout, examples: Examples, seed: int) -> Bound:
    name, given, steps = term.site, term.arguments, layout.step_axis
    site = layout.site(name)
    masks = layout.masks(name, term.where, term.swept)
    for argument, value in given.items():
        for leaf in jax.tree.leaves(value) if argument == "params" else [value]:
            if isinstance(leaf, PerExample):
                leaf.require(examples.count, argument)

    def replace(source: Source, step: Any = SAME_STEP, donors: Any = None) -> Bound:
        reads = None if donors is None else _reads(term, layout, donors)
        op = ops.Replace() if given.get("basis") is None else ops.ReplaceWithin(given["basis"])
        return Bound(name, op, masks, source, step, donors, reads)

    op: Any
    match term.kind:
        case "mean":
            over = None if given["over"] is None else examples.rows_of(given["over"])
            capture = means.kept_for(term, layout, masks, over or range(examples.count))
            return replace(Source("mean", capture, over))
        case "resample":
            donors = examples.others(seed, given["sample"])
            return replace(Source("donor", Capture(name)), donors=donors)
        case "restore":
            return replace(Source("donor", Capture(name)), donors=examples.donors(None))
        case "patch":
            source = Source("edited" if given["under"] else "donor", Capture(name))
            return replace(source, _source_step(term, layout), examples.donors(given["donor"]))
        case "reset":
            if not site.state:
                states = ", ".join(other for other, s in layout.sites.items() if s.state)
                raise InputError(f"Only a state can be reset, not {name!r}. Choose from: {states}.")
            return replace(Source("donor", Capture(site.state.entry)), 0, examples.donors(None))
        case "freeze":
            if steps not in term.where:
                raise InputError(f"freeze needs the {steps} whose value it holds, as in {steps}=3.")
            step = layout.index(name, steps, term.where[steps])
            masks[steps] = np.arange(layout.steps) > np.expand_dims(step, -1)
            return replace(Source("own", Capture(site.state.exit if site.state else name)), step)
        case "project_out":
            op = ops.ProjectOut(given["basis"])
        case "knock_out":
            if site.axes[-1] != "key" or term.where.get("key") is None:
                raise InputError("knock_out takes an attention pattern, and the key to block.")
            keys = masks["key"] if masks["key"].ndim == 2 else masks["key"][None]
            own = np.broadcast_to(keys[: examples.count], (examples.count, keys.shape[1]))
            op = ops.KnockOut(PerExample(own, "key"))  # type: ignore[arg-type]
            # The other keys' weights change too.
            masks["key"] = masks["key"] | masks["key"].any(-1, keepdims=True)
        case "add":
            op = ops.Add(given["direction"], given["strength"])
        case "noise":
            op = ops.Noise(given["scale"], given["sample"])
        case "apply":
            op = ops.Apply(given["fn"], given["params"])
        case _:
            op = ops.Replace()
    return Bound(name, op, masks)


def steps_in(mask: Bool[np.ndarray, "*example step"]) -> Int[np.ndarray, "selected"]:
    """Returns the steps that any example selects."""
    return np.flatnonzero(mask if mask.ndim == 1 else mask.any(0))


def _source_step(term: Term, layout: Layout) -> int | Int[np.ndarray, "example"]:
    step: Any = SAME_STEP
    ours = "source_layer" if layout.step_axis == "layer" else "source_step"
    for argument in ("source_step", "source_layer"):
        if (selector := term.arguments[argument]) is not None:
            if argument != ours:
                raise InputError(f"This model takes {ours}, not {argument}.")
            step = layout.index(term.site, layout.step_axis, selector, argument)
    return step


def _reads(
    term: Term, layout: Layout, donors: Int[np.ndarray, "example"]
) -> Int[np.ndarray, "example position"] | None:
    axes, source = layout.site(term.site).axes, term.arguments.get("source_position")
    if not (positions := layout.positions) or "position" not in axes:
        if source is not None:
            raise InputError("source_position is for prompts, at a site that has positions.")
        if SCORED in axes and layout.pads(SCORED):
            _require_scored_alike(term, layout, donors)
        return None
    selection = positions.select(term.where.get("position"), swept="position" in term.swept)
    if "key" in axes:
        if source is not None:
            raise InputError(f"{term.site!r} cannot be read from another position.")
        positions.align(positions.select("prompt"), None, donors)
    return positions.align(selection, source, donors)


def _require_scored_alike(term: Term, layout: Layout, donors: Int[np.ndarray, "example"]) -> None:
    """Refuses to read a donor's padding, or its foil in place of an answer."""
    assert layout.scored is not None
    later = layout.indices(term.site, SCORED, term.where.get(SCORED)).any()
    if later and (unequal := layout.scored[donors] != layout.scored[: len(donors)]).any():
        raise InputError(
            f"Example {unequal.argmax()} and its donor have answers or foils of other lengths, so "
            f"{term.site!r} does not line up. Select scored=0, the place that follows the prompt."
        )


def check_fit(term: Term, op: ops.Op, layout: Layout) -> None:
    """Refuses an op whose arrays do not fit its site, without running it."""
    x, names = layout.operand(term.site), layout.site(term.site).axes
    token = " for one token" if x.ndim < len(names) else ""
    names = tuple(axis for axis in names if not token or axis != "position")
    axes = ", ".join(f"{axis}: {size}" for axis, size in zip(names, x.shape, strict=True))
    misfit = f"{term!r} does not fit its site, whose axes{token} are ({axes})"
    try:
        y = jax.eval_shape(lambda op, x: op(x, ops.Context(None, jax.random.key(0))), op, x)
    except (TypeError, ValueError) as error:
        raise InputError(f"{misfit}: {str(error).splitlines()[0]}") from error
    if getattr(y, "shape", None) != x.shape:
        raise InputError(f"{misfit}: it returns {getattr(y, 'shape', y)}.")
