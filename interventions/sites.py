"""What the engine asks of a model, and the table of places where it can be edited."""

import dataclasses
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import jax
import numpy as np
from jaxtyping import Array, Bool, Int, PyTree

from interventions.errors import InputError
from interventions.tap import Tap


@dataclasses.dataclass(frozen=True)
class State:
    """One part of the carry, named by the sites where it enters and leaves a step."""

    entry: str
    exit: str


@dataclasses.dataclass(frozen=True)
class Span:
    """Another way to select along an axis, which counts from `start`: cells after a prefix."""

    name: str
    axis: str
    start: int


@dataclasses.dataclass(frozen=True)
class Site:
    """A place in a model.

    Attributes:
        loops: The loops around it, outermost first: the model's name for its steps
            ("step", or a decoder's "layer"), then each `tap.scan`. Empty in the readout.
        axes: The axes of one example's activation.
        about: What it holds, in a few words.
        state: The part of the carry that it is a value of, if any. `reset` and `freeze` use it.
        spans: Further selectors, each of which stands in for one of `axes`.
        only: In a model of sequences, where it is tapped, if that is not at every turn of its
            loops. Each entry has, for each loop, some indices or None for all.
        on_demand: Whether the model builds it only if `tap.watches` it, because it is large.
        passed_on: Whether each token's value is computed from the one before, by `tap.token`.
    """

    loops: tuple[str, ...]
    axes: tuple[str, ...]
    about: str = ""
    state: State | None = None
    spans: tuple[Span, ...] = ()
    only: tuple[tuple[tuple[int, ...] | None, ...], ...] | None = None
    on_demand: bool = False
    passed_on: bool = False

    def __post_init__(self) -> None:
        # Lists would make it unhashable.
        for name in ("loops", "axes", "spans"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    def exists(self, sizes: Sequence[int]) -> Bool[np.ndarray, "*loops"]:
        """Marks the turns at which it is tapped, given the length of each loop."""
        exists = np.full(sizes, self.only is None)
        for entry in self.only or ():
            given = zip(entry, sizes, strict=True)
            picks = [[i for i in own or range(size) if i < size] for own, size in given]
            exists[np.ix_(*(np.array(own, int) for own in picks))] = True
        return exists

    @property
    def where_it_is(self) -> str:
        """`only`, in words."""

        def words(loop: str, indices: tuple[int, ...]) -> str:
            if indices == (-1,):
                return f"the last {loop}"
            is_a_stretch = len(indices) > 2 and indices[-1] - indices[0] == len(indices) - 1
            listed = f"{indices[0]} to {indices[-1]}" if is_a_stretch else str(list(indices))[1:-1]
            return f"{loop}{'s' * (len(indices) > 1)} {listed}"

        entries = (reversed(list(zip(self.loops, x, strict=True))) for x in self.only or ())
        return "; ".join(" of ".join(words(n, x) for n, x in entry if x) for entry in entries)

    def spans_in(self, names: Iterable[str]) -> dict[str, Span]:
        """Returns the spans among some selectors' names, by the axis that each stands in for."""
        names = set(names)
        found = {span.axis: span for span in self.spans if span.name in names}
        if both := [span for span in found.values() if span.axis in names]:
            raise InputError(f"Give {both[0].name} or {both[0].axis}, not both.")
        return found


class Sites(dict[str, Site]):
    """A model's sites by name. It prints as a table."""

    def __repr__(self) -> str:
        rows = [("site", "loops", "axes", "holds")]
        for name, site in self.items():
            about = site.about + (f" ({site.where_it_is})" if site.only else "")
            rows.append((name, ", ".join(site.loops), ", ".join(site.axes), about))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def overview(model: "Model", heading: str) -> str:
    """Returns a model's size and its sites, to print."""
    count = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(model))
    return f"{heading}, {count:,} weights\n\n{Sites(model.sites)!r}"


class Model(Protocol):
    """A pytree of weights with these members, written for one example.

    More are optional. `check(examples)` refuses data that the model cannot take, `halts(output)`
    says whether to stop, for `sweep(..., halt=True)`, `lens(x)` decodes a state, `spell(token)`
    gives a token's text, and `most_steps` limits the steps of a model that has weights for each.
    `lens_at(site)` gives the lens for one site, if they differ.
    """

    @property
    def num_steps(self) -> int:
        """How many steps a run takes by default."""

    @property
    def sites(self) -> Mapping[str, Site]:
        """Every site that `step` and `readout` tap."""

    def init(self, example: Any) -> PyTree:
        """Returns the carry that enters step 0."""

    def step(self, carry: Any, example: Any, step: Int[Array, ""], tap: Tap) -> PyTree:
        """Returns the carry that leaves this step."""

    def readout(self, carry: Any, example: Any, tap: Tap) -> PyTree:
        """Returns the output that metrics score."""


@runtime_checkable
class Causal(Model, Protocol):
    """A model of sequences, in which no position depends on a later one.

    Its carry has a leading position axis, and its `step` works on any window of positions,
    through `tap.here` and `tap.recall`. That lets the engine skip and cache earlier positions.

    Two more members are optional. With `attends_both_ways`, the tokens of a prompt see each other,
    so the engine never parts them. `sparsity` is the model's weights over those that one token
    uses, and packs run so many times more tokens at once.
    """

    def focus(self, step: Int[Array, ""]) -> "Causal":
        """Returns a model for running this one step many times. It may be the same model."""

    def scored(self, example: Any) -> Int[Array, "*example scored"]:
        """Returns the positions that the readout reads."""

    def read(self, carry: Any, tap: Tap) -> PyTree:
        """Returns the output, given the carry at the scored positions alone."""


def require_model(model: Any) -> None:
    """Refuses what is not a model, and says what it seems to be."""
    members = ("num_steps", "sites", "init", "step", "readout")
    if not (lacking := [name for name in members if not hasattr(model, name)]):
        return
    if isinstance(model, str | os.PathLike):
        advice = f"Load it first, with convert.load({str(model)!r})."
    elif type(model) in (list, tuple, dict):
        advice = "This takes one model at a time. sweep, attribute, lens and generate take several."
    else:
        advice = f"It lacks {', '.join(lacking)}. The model comes first, and then the data."
    raise InputError(f"Expected a model, not {type(model).__name__}. {advice}")


def step_axis(sites: Mapping[str, Site]) -> str:
    """Returns a model's name for its steps."""
    return next((site.loops[0] for site in sites.values() if site.loops), "step")
