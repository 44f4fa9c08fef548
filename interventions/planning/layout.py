"""The sizes of a model's sites on given data, and selections checked against them."""

import dataclasses
import functools
import uuid
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from interventions.errors import InputError, suggest
from interventions.language.by_example import PerExample, is_traced
from interventions.language.each import Label
from interventions.language.places import AMONG, Places
from interventions.planning.examples import Examples
from interventions.planning.positions import RAGGED, SCORED, Positions, Selection, selection_of
from interventions.sites import Model, Site, step_axis
from interventions.tap import Coordinates, Tap


@dataclasses.dataclass(frozen=True)
class Layout:
    """A model's sites, with one example's activation and the length of each axis.

    Attributes:
        steps: How many steps, or layers, the run has.
        activations: The shape and type that each site taps, for one example and without its loops.
        sizes: For each site, the length of each of its loops and axes.
        step_axis: The model's name for its steps, such as "layer".
        scored: For each prompt, how many positions its readout scores: the prompt's last, and
            those that predict later tokens of the answer and the foil. None for other data.
        recorded: The selections that differ by example and that the compiled program reads, for
            records and means. The program knows each by its index in this list.
    """

    steps: int
    sites: Mapping[str, Site]
    activations: Mapping[str, jax.ShapeDtypeStruct]
    sizes: Mapping[str, Mapping[str, int]]
    step_axis: str
    examples: Examples
    scored: Int[np.ndarray, "sequence"] | None
    recorded: list[Selection] = dataclasses.field(default_factory=list)
    # Each `per_example` selector is resolved once, for all the conditions that share it.
    _own_masks: dict[Any, Bool[np.ndarray, "example size"]] = dataclasses.field(
        default_factory=dict
    )

    @property
    def positions(self) -> Positions | None:
        """What resolves positions, if the examples are sequences."""
        return self.examples.positions

    def register(self, selection: Selection) -> int:
        """Adds a selection to `recorded`, unless it is there, and returns its index."""
        if not any(selection is other for other in self.recorded):
            self.recorded.append(selection)
        return [selection is other for other in self.recorded].index(True)

    @property
    def dtype(self) -> str:
        """The type that the model computes in."""
        return str(next(iter(self.activations.values())).dtype)

    def operand(self, site: str) -> jax.ShapeDtypeStruct:
        """Returns what an op is given at a site: its activation, or in a sequence one token's."""
        whole = self.activations[site]
        if not self.positions:
            return whole
        sizes = zip(self.sites[site].axes, whole.shape, strict=True)
        return whole.update(shape=tuple(size for axis, size in sizes if axis != "position"))

    def ragged(self, axis: str) -> Positions | None:
        """Returns `positions` if this axis runs along a prompt, and so varies in length."""
        return self.positions if axis in RAGGED else None

    def pads(self, axis: str) -> bool:
        """Says whether this is the axis of scored positions, and some example has it padded."""
        return axis == SCORED and self.scored is not None and np.ptp(self.scored) > 0

    def scored_rows(self, site: str, selector: Any) -> list[Int[np.ndarray, "selected"]]:
        """Returns the scored positions that a selector picks in each sequence, without padding."""
        assert self.scored is not None
        assert self.positions
        picked = self.indices(site, SCORED, selector)
        rows = [picked[picked < count] for count in self.scored]
        # "all", or a slice without an end, takes as many places as each example has.
        is_open = isinstance(selector, slice) and (selector.start or 0) >= 0 and not selector.stop
        needed = 1 if is_open or selector is None or isinstance(selector, str) else len(picked)
        for example, row in enumerate(rows[: self.positions.count]):
            if len(row) < needed:
                raise InputError(
                    f"scored={selector!r} is not in example {example}, whose answer and foil are "
                    f"scored at {self.scored[example]} places. Place 0 follows the prompt."
                )
        return rows

    def site(self, name: Any) -> Site:
        """Returns the site of this name."""
        if not isinstance(name, str):
            raise InputError(f"A site is a name such as {next(iter(self.sites))!r}, not {name!r}.")
        if name not in self.sites:
            if scoped := [repr(site) for site in self.sites if site.endswith(f".{name}")]:
                raise InputError(f"There is no site {name!r}. Did you mean {' or '.join(scoped)}?")
            raise InputError(f"There is no site {name!r}. {suggest(name, self.sites)}")
        return self.sites[name]

    def existing(self, site: str) -> Bool[np.ndarray, "*loops"]:
        """Marks the turns of its loops at which a site is tapped."""
        return self.site(site).exists([self.sizes[site][loop] for loop in self.site(site).loops])

    def size(self, site: str, axis: str) -> int:
        """Returns the length of one axis of a site."""
        spans, sizes = self.site(site).spans, self.sizes[site]
        if axis not in sizes:
            sizes = {**sizes, **{span.name: sizes[span.axis] - span.start for span in spans}}
        if axis not in sizes:
            raise InputError(f"Site {site!r} has no axis {axis!r}. It has: {', '.join(sizes)}.")
        if positions := self.ragged(axis):
            return int(positions.lengths[: positions.count].max())
        return sizes[axis]

    def indices(
        self, site: str, axis: str, selector: Any, argument: str | None = None
    ) -> Int[np.ndarray, "selected"]:
        """Returns the indices that a selector picks. Negative ones count from the end."""
        size = self.size(site, axis)
        said = f"{argument or axis}={selector!r}"
        if isinstance(selector, PerExample):
            raise InputError(f"{said} cannot differ by example here.")
        outside = f"{said} is out of range: at site {site!r}, {axis} runs from 0 to {size - 1}."
        if selector is None or (isinstance(selector, str) and selector == "all"):
            return np.arange(size)
        if isinstance(selector, slice):
            if any(abs(end or 0) > size for end in (selector.start, selector.stop)):
                raise InputError(outside)
            selector = np.arange(size)[selector]
        if isinstance(selector, range) and len(selector) > 2 * size:
            raise InputError(outside)
        if isinstance(selector, list | tuple) and any(np.iterable(x) for x in selector):
            raise InputError(
                f"{said} is not a selection. A flat list selects its members in every example. For "
                "other places in each, write per_example([...]); for a condition of each list, "
                "each([...])."
            )
        picked = np.atleast_1d(np.asarray(sorted(selector) if type(selector) is set else selector))
        if picked.dtype == bool and picked.shape == (size,):
            picked = np.flatnonzero(picked)
        if not picked.size:
            raise InputError(f"{said} selects nothing at site {site!r}.")
        if picked.ndim > 1 or picked.dtype.kind not in "iu":
            raise InputError(
                f"{said} is not a selection. Give a whole number, a list or range of them, "
                f"a slice, {size} booleans, each or per_example."
            )
        picked = picked.astype(int)
        if ((picked < -size) | (picked >= size)).any():
            raise InputError(outside)
        return picked % size

    def indices_by_example(
        self, site: str, axis: str, selector: PerExample, argument: str | None = None
    ) -> list[Int[np.ndarray, "selected"]]:
        """Returns the indices that each example's own selector picks."""
        selector = self.examples.values_of(selector)
        if is_traced(selector.values):
            raise InputError(f"{argument or axis} is checked on the host, so it cannot be traced.")
        selector.require(self.examples.count, argument or axis)
        rows = []
        for example, own in enumerate(selector.values):
            try:
                rows.append(self.indices(site, axis, own, argument))
            except InputError as error:
                raise InputError(f"Example {example}: {error}") from None
        return rows

    def index(
        self, site: str, axis: str, selector: Any, argument: str | None = None
    ) -> int | Int[np.ndarray, "example"]:
        """Returns the one index that a selector must pick, or each example's."""
        if by_example := isinstance(selector, PerExample):
            rows = self.indices_by_example(site, axis, selector, argument)
        else:
            rows = [self.indices(site, axis, selector, argument)]
        if any(len(row) != 1 for row in rows):
            raise InputError(f"{argument or axis} must be one number here, not {selector!r}.")
        return np.concatenate(rows) if by_example else int(rows[0][0])

    def masks(
        self, site: str, where: Mapping[str, Any], swept: frozenset[str]
    ) -> dict[str, Bool[np.ndarray, "*example size"]]:
        """Returns a mask for every loop and axis of a site, by example where those differ.

        Args:
            site: Its name.
            where: The selectors. An axis that has none is selected whole.
            swept: The axes whose selector came from an `each`. Some prompts may lack those.
        """
        for axis in where.keys() - {AMONG}:
            self.size(site, axis)
        masks, spans = {}, self.site(site).spans_in(where)
        sizes = {span.name: self.size(site, span.name) for span in spans.values()}
        for axis, size in {**self.sizes[site], **sizes}.items():
            if positions := self.ragged(axis):
                selection = positions.select(where.get(axis), swept=axis in swept, argument=axis)
                masks[axis] = selection.mask
            elif isinstance(own := where.get(axis), PerExample) and not self.pads(axis):
                if (key := (site, axis, own)) not in self._own_masks:
                    rows = self.indices_by_example(site, axis, own)
                    self._own_masks[key] = selection_of(rows, size, own.name, False).mask
                masks[axis] = self._own_masks[key]
            else:
                masks[axis] = np.full(size, axis not in where)
                if axis in where and self.pads(axis):
                    self.scored_rows(site, where[axis])
                if axis in where:
                    masks[axis][self.indices(site, axis, where[axis])] = True
        for axis, span in spans.items():
            own = masks.pop(span.name)
            masks[axis] = np.pad(own, [(0, 0)] * (own.ndim - 1) + [(span.start, 0)])
        return masks

    def joint_mask(self, site: str, chosen: Any) -> tuple[tuple[str, ...], Bool[np.ndarray, "..."]]:
        """Returns the axes of a set of places, in the site's order, and its mask over them."""
        if not isinstance(chosen, Places):
            raise InputError(f"among takes places(axes, members), not {chosen!r}.")
        mask = np.zeros([self.size(site, axis) for axis in chosen.axes], bool)
        if uneven := [axis for axis in chosen.axes if self.ragged(axis) or self.pads(axis)]:
            raise InputError(
                f"{uneven[0]} differs from prompt to prompt, so it cannot be an axis of places. "
                f"Select it beside them, and compose an edit for each {uneven[0]}."
            )
        for member in chosen.members:
            selectors = zip(chosen.axes, member, strict=True)
            mask[np.ix_(*(self.indices(site, *pair) for pair in selectors))] = True
        mask, named = mask ^ chosen.inverted, list(chosen.axes)
        for axis, span in self.site(site).spans_in(named).items():
            mask = np.pad(mask, [(span.start * (name == span.name), 0) for name in named])
            named[named.index(span.name)] = axis
        axes = tuple(axis for axis in self.sizes[site] if axis in named)
        return axes, mask.transpose(list(map(named.index, axes)))

    def label(self, site: str, axis: str, selector: Any) -> Label:
        """Returns a selection as results show it: a number, "all", or numbers with spaces."""
        if axis == AMONG:
            return repr(selector)
        if positions := self.ragged(axis):
            self.size(site, axis)
            return positions.label(selector, axis)
        if isinstance(selector, PerExample):
            self.size(site, axis)
            return selector.name
        picked = np.unique(self.indices(site, axis, selector))
        if len(picked) == 1 and not (selector is None or isinstance(selector, str)):
            return int(picked[0])
        return "all" if len(picked) == self.size(site, axis) else " ".join(map(str, picked))


def survey(model: Model, architecture: str | None, examples: Examples, steps: int) -> Layout:
    """Traces a step and the readout without running them, and checks the model's site table.

    A model with the same `architecture`, if one is given, is not traced again.
    """
    sites = model.sites
    known = architecture or uuid.uuid4().hex, tuple(sites.items())
    tapped = _tap_everything.eval_shape(known, model, examples.take(0))
    if missing := sites.keys() - tapped.keys():
        raise InputError(f"The model lists sites that it never taps: {', '.join(sorted(missing))}.")
    activations, sizes = {}, {}
    for name, site in sites.items():
        shape = (steps, *tapped[name].shape) if site.loops else tapped[name].shape
        activations[name] = jax.ShapeDtypeStruct(shape[len(site.loops) :], tapped[name].dtype)
        sizes[name] = dict(zip(site.loops + site.axes, shape, strict=True))
    positions, scored = examples.positions, None
    if positions:
        # Padding repeats the first place.
        places = np.asarray(model.scored(examples.take(slice(None))))  # type: ignore[attr-defined]
        scored = 1 + (places != places[:, :1]).sum(1)
    return Layout(steps, sites, activations, sizes, step_axis(sites), examples, scored)


@functools.partial(jax.jit, static_argnums=0)
def _tap_everything(known: Hashable, model: Model, example: PyTree) -> dict[str, Array]:
    """Returns every site's activation. `known` makes JAX trace a changed model again."""
    sites = model.sites

    def visit(name: str, x: Array, at: Coordinates) -> tuple[Array, dict[str, Array]]:
        if name not in sites:
            raise InputError(f"The model taps {name!r}, which its table of sites lacks.")
        if (tuple(at), x.ndim) != (sites[name].loops, len(sites[name].axes)):
            raise InputError(
                f"The model taps {name!r} with shape {x.shape} inside loops {tuple(at)}, but "
                f"its table says axes {sites[name].axes} inside loops {sites[name].loops}."
            )
        return x, {name: x}

    step = jnp.int32(0)
    tap = Tap(visit, {step_axis(sites): step})
    carry = model.step(model.init(example), example, step, tap)
    model.readout(carry, example, Tap(visit, kept=tap.kept))
    return tap.kept
