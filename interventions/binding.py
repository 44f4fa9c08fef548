"""Checks one term against a model, and turns it into an op, masks and a source."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np
from jaxtyping import Bool, Int

from interventions import ops
from interventions.edits import Term
from interventions.errors import InputError
from interventions.examples import Examples
from interventions.layout import Layout
from interventions.records import Keep

SAME_STEP = -1


@dataclasses.dataclass(frozen=True)
class Source:
    """Where an op's value comes from: a donor's unedited run, the mean of those, or this run."""

    run: Literal["donor", "mean", "own"]
    keep: Keep


@dataclasses.dataclass(frozen=True, eq=False)
class Bound:
    """A term that is ready to run."""

    site: str
    op: ops.Op
    masks: dict[str, Bool[np.ndarray, "size"]]
    source: Source | None = None
    source_step: int = SAME_STEP
    donors: Int[np.ndarray, "example"] | None = None


def bind(term: Term, layout: Layout, examples: Examples, seed: int) -> Bound:
    """Returns what the program needs to apply `term`."""
    name, given = term.site, term.arguments
    site = layout.site(name)
    masks = layout.masks(name, term.where)

    def replace(source: Source, step: int = SAME_STEP, donors: Any = None) -> Bound:
        return Bound(name, ops.Replace(), masks, source, step, donors)

    op: Any
    match term.kind:
        case "mean":
            pooled = "position" in site.axes and not given["per_position"]
            axes = (site.axes.index("position"),) if pooled else ()
            return replace(Source("mean", Keep(name, mean=axes)))
        case "resample":
            donors = examples.others(seed, given["sample"])
            return replace(Source("donor", Keep(name)), donors=donors)
        case "patch":
            step = SAME_STEP
            if given["source_step"] is not None:
                step = layout.index(name, "step", given["source_step"], "source_step")
            return replace(Source("donor", Keep(name)), step, examples.donors(given["donor"]))
        case "reset":
            if not site.state:
                states = ", ".join(other for other, s in layout.sites.items() if s.state)
                raise InputError(f"Only a state can be reset, not {name!r}. Choose from: {states}.")
            return replace(Source("donor", Keep(site.state.entry)), 0, examples.donors(None))
        case "freeze":
            step = layout.index(name, "step", term.where["step"])
            masks["step"] = np.arange(layout.steps) > step
            return replace(Source("own", Keep(site.state.exit if site.state else name)), step)
        case "project_out":
            op = ops.ProjectOut(given["basis"])
        case "add":
            op = ops.Add(given["direction"], given["strength"])
        case "noise":
            op = ops.Noise(given["scale"], given["sample"])
        case "apply":
            op = ops.Apply(given["fn"], given["params"])
        case _:
            op = ops.Replace()
    return Bound(name, op, masks)


def check_fit(term: Term, op: ops.Op, layout: Layout) -> None:
    """Refuses an op whose arrays do not fit its site, without running it."""
    x = layout.activations[term.site]
    axes = ", ".join(f"{a}: {n}" for a, n in zip(layout.site(term.site).axes, x.shape, strict=True))
    misfit = f"{term!r} does not fit its site, whose axes are ({axes})"
    try:
        y = jax.eval_shape(lambda op, x: op(x, ops.Context(None, jax.random.key(0))), op, x)
    except (TypeError, ValueError) as error:
        raise InputError(f"{misfit}: {str(error).splitlines()[0]}") from error
    if getattr(y, "shape", None) != x.shape:
        raise InputError(f"{misfit}: it returns {getattr(y, 'shape', y)}.")
