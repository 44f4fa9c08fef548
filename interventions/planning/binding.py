"""Checks one term against a model, and turns it into an op, masks and a source."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Int, PyTree

from interventions.errors import InputError
from interventions.language import ops
from interventions.language.by_example import PerExample, value_in
from interventions.language.edits import Term
from interventions.language.places import AMONG
from interventions.language.records import Capture
from interventions.planning import existence, means
from interventions.planning.columns import compact
from interventions.planning.layout import Layout
from interventions.planning.positions import SCORED
from interventions.planning.swept import Swept, for_values, once_per_selector, values_of

SAME_STEP = -1
_SOURCE_STEPS = ("source_step", "source_layer", "source_loop")


@dataclasses.dataclass(frozen=True)
class Source:
    """Where an op finds the value that it writes.

    Attributes:
        run: A donor's unedited run, the mean of such runs, a run under another edit, or this run.
        capture: What that run must keep.
        over: For a mean, the examples of the pool that it is over, unless they are the sweep's own.
    """

    run: Literal["donor", "mean", "edited", "own"]
    capture: Capture
    over: range | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Bound:
    """A term that is ready to run. Any of its arrays and numbers is `Swept` if the term's were.

    Attributes:
        op: Its leaves are arrays, numbers or `PerExample`.
        masks: What is selected on each axis: [size], a `LongMask`, or [example, size].
        source: Where the op's other value comes from, if it takes one.
        source_step: The step of that run to read: SAME_STEP, a number, or [example].
        donors: Each example's donor, as a place in the pool: [example].
        reads: The donor's position to read at each position, [example, position], unless it is
            the same one.
        joint: The axes of any set of places. Its mask is flattened, as `masks[AMONG]`.
    """

    site: str
    op: ops.Op
    masks: dict[str, Any]
    source: Source | None = None
    source_step: Any = SAME_STEP
    donors: Any = None
    reads: Any = None
    joint: tuple[str, ...] = ()

    @property
    def one_op(self) -> ops.Op:
        """The op as the first condition and example have it. The others' have the same shapes."""
        return jax.tree.map(lambda leaf: value_in(values_of(leaf)[0], 0), self.op)


class Binder:
    """Binds the terms of one call. `seed` draws the donors of `resample`."""

    def __init__(self, layout: Layout, seed: int) -> None:
        self._layout, self._seed = layout, seed
        self._mask = once_per_selector(self._find_mask)

    def bind(self, term: Term) -> Bound:
        """Returns what the program needs to apply `term`.

        Its selectors and arguments may be `Swept`, as far as all their values need the same slot.
        Each part of the result is then found once for each of the values that it depends on.
        """
        layout, bound = self._layout, self._where_it_exists(term, self._without_places(term))
        if values_of(chosen := term.where.get(AMONG))[0] is None:
            return bound

        def joint_mask(places: Any) -> Any:
            existence.require_among(layout, term.site, places)
            return compact(layout.joint_mask(term.site, places)[1].ravel())

        def steps_among(steps: Any, places: Any) -> Any:
            return compact(np.asarray(steps) & np.asarray(places).reshape(layout.steps, -1).any(1))

        axes, _ = layout.joint_mask(term.site, values_of(chosen)[0])
        masks = bound.masks | {AMONG: for_values(joint_mask, chosen)}
        if (steps := layout.step_axis) in axes:
            if term.kind == "freeze":
                raise InputError(
                    f"freeze holds one {steps}, so that cannot be an axis of its places."
                )
            # This lets a condition start at its first edited step.
            masks[steps] = for_values(steps_among, masks[steps], masks[AMONG])
        return dataclasses.replace(bound, masks=masks, joint=axes)

    def _where_it_exists(self, term: Term, bound: Bound) -> Bound:
        """Narrows a term to the layers that have its site."""
        if self._layout.site(term.site).only is None:
            return bound
        masks, steps = bound.masks, self._layout.step_axis
        # A freeze selects the step that it holds, and may have no later step to act in.
        held = {steps: masks[steps]} if term.kind == "freeze" else {}
        masks = masks | {steps: self._masks(term)[steps]}
        source = None if np.all(values_of(bound.source_step)[0] == SAME_STEP) else bound.source_step
        masks = existence.narrowed(self._layout, term.site, masks, term.where, term.swept, source)
        return dataclasses.replace(bound, masks=masks | held)

    def _without_places(self, term: Term) -> Bound:
        """Binds all of a term but its `among`."""
        layout = self._layout
        name, given, steps, examples = term.site, term.arguments, layout.step_axis, layout.examples
        site, masks = layout.site(name), self._masks(term)
        params = _swept_by_leaf(given.get("params"))
        for argument, value in given.items():
            for leaf in jax.tree.leaves(params) if argument == "params" else [value]:
                for own in values_of(leaf):
                    if isinstance(own, PerExample):
                        own.require(examples.count, argument)

        def replace(source: Source, step: Any = SAME_STEP, donors: Any = None) -> Bound:
            reads = None if donors is None else _reads(term, layout, donors)
            op: Any = ops.Replace()
            if given.get("basis") is not None:
                op = ops.ReplaceWithin(given["basis"])
            elif "part" in given:
                op = ops.ReplacePart(given["part"], params)
            return Bound(name, op, masks, source, step, donors, reads)

        op: Any
        match term.kind:
            case "mean":
                over = None if given["over"] is None else examples.rows_of(given["over"])
                averaged = over or range(examples.count)
                kept = functools.partial(
                    means.kept_for, name, layout, averaged, given["per_position"]
                )
                # The positions decide only whether there is a mean for them.
                capture = values_of(for_values(kept, masks.get("position")))[0]
                return replace(Source("mean", capture, over))
            case "resample":
                donors = for_values(examples.others, self._seed, given["sample"])
                return replace(Source("donor", Capture(name)), donors=donors)
            case "restore":
                return replace(Source("donor", Capture(name)), donors=examples.donors(None))
            case "patch":
                source = Source("edited" if given["under"] else "donor", Capture(name))
                step = for_values(_source_step, name, layout, *map(given.get, _SOURCE_STEPS))
                return replace(source, step, for_values(examples.donors, given["donor"]))
            case "reset":
                if not site.state:
                    states = ", ".join(other for other, s in layout.sites.items() if s.state)
                    raise InputError(
                        f"Only a state can be reset, not {name!r}. Choose from: {states}."
                    )
                return replace(Source("donor", Capture(site.state.entry)), 0, examples.donors(None))
            case "freeze":
                if steps not in term.where:
                    raise InputError(
                        f"freeze needs the {steps} whose value it holds, as in {steps}=3."
                    )
                step = for_values(layout.index, name, steps, term.where[steps])
                masks[steps] = for_values(_steps_after, step, layout.steps)
                return replace(
                    Source("own", Capture(site.state.exit if site.state else name)), step
                )
            case "project_out":
                op = ops.ProjectOut(given["basis"])
            case "knock_out":
                span = site.spans_in(term.where).get("key")
                keys = values_of(term.where.get(span.name if span else "key"))
                if site.axes[-1] != "key" or any(x is None for x in keys):
                    raise InputError("knock_out takes an attention pattern, and the key to block.")
                op = ops.KnockOut(for_values(_blocked_keys, masks["key"], examples.count))
                masks["key"] = for_values(_all_keys, masks["key"])
            case "add":
                op = ops.Add(given["direction"], given["strength"])
            case "noise":
                op = ops.Noise(given["scale"], given["sample"])
            case "apply":
                op = ops.Apply(given["fn"], params)
            case _:
                op = ops.Replace()
        return Bound(name, op, masks)

    def _masks(self, term: Term) -> dict[str, Any]:
        """Returns what a term selects on each axis of its site."""
        spans = self._layout.site(term.site).spans_in(term.where)
        names = {axis: axis for axis in [*self._layout.sizes[term.site], *term.where]}
        for axis, span in spans.items():
            names[axis] = names.pop(span.name)
        return {
            axis: for_values(self._mask, term.site, name, name in term.swept, term.where.get(name))
            for axis, name in names.items()
            if axis != AMONG
        }

    def _find_mask(self, site: str, name: str, is_swept: bool, selector: Any) -> Any:
        swept = frozenset([name] if is_swept else [])
        (axis,) = self._layout.site(site).spans_in([name]) or [name]
        return compact(self._layout.masks(site, {name: selector}, swept)[axis])


def steps_in(mask: Any) -> Int[np.ndarray, "selected"]:
    """Returns the steps that any example selects, given a term's mask on that axis."""
    return (np.asarray(mask) if mask.ndim == 1 else mask.any(0)).nonzero()[0]


def _swept_by_leaf(params: PyTree) -> PyTree:
    """Turns each `Swept` of pytrees, which share a structure, into a pytree of `Swept` arrays."""

    def transposed(node: Any) -> PyTree:
        if not isinstance(node, Swept) or jax.tree_util.all_leaves(node.values[:1]):
            return node
        return jax.tree.map(lambda *leaves: Swept(leaves, node.index), *node.values)

    is_swept = params is not None and any(isinstance(x, Swept) for x in jax.tree.leaves(params))
    return jax.tree.map(transposed, params) if is_swept else params


def _steps_after(step: int | Int[np.ndarray, "example"], steps: int) -> Any:
    return compact(np.arange(steps) > np.expand_dims(step, -1))


def _blocked_keys(mask: Any, examples: int) -> PerExample:
    keys = np.atleast_2d(mask)
    return PerExample(np.broadcast_to(keys[:examples], (examples, keys.shape[1])), "key")


def _all_keys(mask: Any) -> Any:
    """Selects every key wherever one is blocked, since the others' weights change too."""
    blocked = np.asarray(mask)
    return compact(blocked | blocked.any(-1, keepdims=True))


def _source_step(site: str, layout: Layout, *given: Any) -> int | Int[np.ndarray, "example"]:
    """Returns the step that a patch reads, from the one of `_SOURCE_STEPS` that applies."""
    step: Any = SAME_STEP
    ours = named if (named := f"source_{layout.step_axis}") in _SOURCE_STEPS else "source_step"
    for argument, selector in zip(_SOURCE_STEPS, given, strict=True):
        if selector is not None:
            if argument != ours:
                raise InputError(f"This model takes {ours}, not {argument}.")
            step = layout.index(site, layout.step_axis, selector, argument)
    return step


def _reads(term: Term, layout: Layout, donors: Any) -> Any:
    """Returns `Bound.reads`, and refuses donors that do not line up with their examples."""
    axes, sources = layout.site(term.site).axes, term.arguments.get("source_position")
    reads_elsewhere = any(source is not None for source in values_of(sources))
    if not (positions := layout.positions) or "position" not in axes:
        if reads_elsewhere:
            raise InputError("source_position is for prompts, at a site that has positions.")
        if SCORED in axes and layout.pads(SCORED):
            for_values(_require_scored_alike, term.site, layout, term.where.get(SCORED), donors)
        return None
    if "key" in axes:
        if reads_elsewhere:
            raise InputError(f"{term.site!r} cannot be read from another position.")
        for_values(positions.align, positions.select("prompt"), None, donors)
    select = functools.partial(positions.select, swept="position" in term.swept)
    return for_values(
        positions.align, for_values(select, term.where.get("position")), sources, donors
    )


def _require_scored_alike(
    site: str, layout: Layout, selector: Any, donors: Int[np.ndarray, "example"]
) -> None:
    """Refuses to read a donor's padding, or its foil in place of an answer."""
    assert layout.scored is not None
    later = layout.indices(site, SCORED, selector).any()
    if later and (unequal := layout.scored[donors] != layout.scored[: len(donors)]).any():
        raise InputError(
            f"Example {unequal.argmax()} and its donor have answers or foils of other lengths, so "
            f"{site!r} does not line up. Select scored=0, the place that follows the prompt."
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
