"""The edits that users write. They describe; `sweep` checks them against a model and runs them.

Every edit takes a site and then selectors, named after the site's axes: `step=3`,
`position=range(1, 10)`, `head=[0, 2]`. An axis left out is selected whole, and
`among=places(...)` keeps just a set of cells. Any argument may be `each`, which sweeps it, or
`per_example`, which gives each example its own.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import scipy
from jaxtyping import ArrayLike, Float, PyTree

from interventions.errors import InputError
from interventions.language import ops
from interventions.language.by_example import PerExample, is_traced
from interventions.language.each import Each, Label, brief, each, for_each, scalar_label

Sites = str | Sequence[str] | Each
Varied = Each | PerExample

# Results use these names, and names with these prefixes, for things other than labels.
_RESERVED = ("example", "condition", "edit", "draw", "done", "present")
_RESERVED_PREFIXES = ("at_", "baseline_", "reference_")
_REAL = (float, int, np.floating, np.integer)


@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    """One operation at one site, as the user wrote it.

    Attributes:
        kind: The function that made it, such as "zero".
        site: A site's name, or `each` of several.
        where: The selector of each axis that was given one.
        arguments: All else that the function took.
        swept: Once a grid has given the selectors their values, those that were an `each`.
    """

    kind: str
    site: Any
    where: Mapping[str, Any]
    arguments: Mapping[str, Any]
    swept: frozenset[str] = frozenset()

    def __repr__(self) -> str:
        given = {**self.arguments, **self.where}
        shown = [f"{name}={brief(value)}" for name, value in given.items() if value is not None]
        return f"{self.kind}({', '.join([repr(self.site), *shown])})"


@dataclasses.dataclass(frozen=True, eq=False)
class Edit:
    """Operations that act in one run. `name` fills the `edit` column of results."""

    terms: tuple[Term, ...]
    name: str
    labels: Mapping[str, Label | None] = dataclasses.field(default_factory=dict)

    def labelled(self, /, **columns: Label | None) -> "Edit":
        """Returns the same edit, with columns of your own on its conditions in results.

        `zero("z", layer=9, head=9).labelled(role="name mover")` adds the coordinate `role`. A
        name that results already have, such as `site` or `head`, is overridden, and None removes
        it. In a list, edits that lack a column have "" there. Labels change no number, so a
        stored sweep resumes under new ones.

        Args:
            **columns: Text or a number for each. None of them may be swept by the edit.
        """
        labels = dict(self.labels)
        for name, value in columns.items():
            if name in _RESERVED or name.startswith(_RESERVED_PREFIXES):
                advice = "Write compose(edit, name=...)." if name == "edit" else "Choose another."
                raise InputError(f"Results already use the name {name!r}. {advice}")
            labels[name] = label = scalar_label(value)
            if value is not None and not isinstance(label, int | float | str):
                raise InputError(
                    f"A label is text or one number, not {name}={brief(value)}. To label swept "
                    "values, give each a dict."
                )
        return dataclasses.replace(self, labels=labels)

    def __repr__(self) -> str:
        terms = ", ".join(map(repr, self.terms))
        return terms if len(self.terms) == 1 else f"compose({terms})"


def compose(*edits: Edit, name: str | None = None) -> Edit:
    """Makes several edits in one run. Those at the same site act in the order given.

    It keeps their own labels. Where two give one column different values, " & " joins those.
    """
    if strangers := [edit for edit in edits if not isinstance(edit, Edit)]:
        raise InputError(f"compose takes edits, one for each argument, not {strangers[0]!r}.")
    terms = tuple(term for edit in edits for term in edit.terms)
    if name == "none" and terms:
        raise InputError("The name 'none' marks the unedited run. Choose another.")
    name = name or "+".join(edit.name for edit in edits if edit.terms) or "none"
    labels: dict[str, Label | None] = {}
    for column in dict.fromkeys(column for edit in edits for column in edit.labels):
        given = [label for edit in edits if (label := edit.labels.get(column)) is not None]
        labels[column] = (
            " & ".join(map(str, given)) if len(set(given)) > 1 else next(iter(given), None)
        )
    return Edit(terms, name, labels)


def zero(site: Sites, **where: Any) -> Edit:
    """Sets the activation to zero."""
    return _edit("zero", site, where)


def mean(site: Sites, *, over: Any = None, per_position: bool | Each = False, **where: Any) -> Edit:
    """Sets it to its unedited mean over the sweep's examples and all positions.

    Each step, cycle and layer has its own mean. `per_position` averages over examples alone.
    In prompts, the first token has a mean of its own, and answers and foils do not count.
    `over` gives other examples, any number of them, to average in place of the sweep's.
    """
    if isinstance(per_position, PerExample):
        raise InputError("per_position says how the examples are pooled, so they all share it.")
    return _edit("mean", site, where, per_position=per_position, over=over)


def resample(site: Sites, *, sample: int | Varied = 0, **where: Any) -> Edit:
    """Sets it to its unedited value in another example, drawn by the seed and `sample`."""
    return _edit("resample", site, where, sample=for_each(sample, _sample))


def reset(site: Sites, **where: Any) -> Edit:
    """Sets a state to the value that it starts a run with."""
    return _edit("reset", site, where)


def restore(site: Sites, **where: Any) -> Edit:
    """Sets it to its unedited value. Composed with another edit, this blocks one of its routes."""
    return _edit("restore", site, where)


def freeze(site: Sites, **where: Any) -> Edit:
    """Holds it, in all later steps, at the value that this run gave it in `step` (`layer`, `loop`).

    A state is held at the value that left `step`. Freezing the site where it enters a step
    still lets it change inside each step; freezing its update site does not.
    """
    return _edit("freeze", site, where)


def patch(
    site: Sites,
    *,
    donor: Any = None,
    under: Edit | None = None,
    source_step: int | Varied | None = None,
    source_layer: int | Varied | None = None,
    source_loop: int | Varied | None = None,
    source_position: Any = None,
    basis: ArrayLike | Varied | None = None,
    part: Callable[..., Any] | None = None,
    params: PyTree = None,
    **where: Any,
) -> Edit:
    """Sets it to its value in another run, or at another place.

    Args:
        site: Where to read and write.
        donor: The index of one example; an index for each example; or other examples,
            one for each. Its run is unedited. By default, the example itself.
        under: In place of a donor, read a run of the example under this edit.
        source_step: The step to read. By default, the step being edited.
        source_layer: The same, for a model whose steps are layers.
        source_loop: The same, for a looped decoder. Each layer reads itself in that loop.
        source_position: The positions to read in a prompt: one, or as many as are written.
            By default `position`, resolved in the donor.
        basis: Patch only within the span of these rows, along the last axis.
        part: Patch only the part of x that this function returns: x + part(other) - part(x). It
            is called as `apply` calls its function.
        params: For `part`, as for `apply`.
        **where: Selectors.
    """
    sources = {"donor": donor, "under": under, "source_step": source_step}
    sources |= {"source_layer": source_layer, "source_loop": source_loop}
    sources |= {"source_position": source_position}
    if all(value is None for value in sources.values()):
        raise InputError("patch needs a donor or another place to read, or it changes nothing.")
    if under is not None and (donor is not None or not isinstance(under, Edit)):
        raise InputError("under takes one edit, and stands in place of a donor.")
    if part is not None or params is not None:
        if not callable(part) or isinstance(part, Each) or basis is not None:
            raise InputError("part takes one function, with any params, in place of a basis.")
        sources |= {"part": part, "params": params}
    span = None if basis is None else _of_one_rank(for_each(basis, _orthonormal))
    return _edit("patch", site, where, **sources, basis=span)


def knock_out(site: Sites, **where: Any) -> Edit:
    """Stops some queries from attending to `key`, at an attention pattern.

    The other keys' weights grow to make up for it, as if its score had been minus infinity.
    """
    return _edit("knock_out", site, where)


def project_out(site: Sites, basis: ArrayLike | Varied, **where: Any) -> Edit:
    """Removes the span of `basis`, one vector or rows of them, along the last axis.

    The rows need not be orthogonal, of unit length or independent. Nothing is centred.
    """
    return _edit("project_out", site, where, basis=_of_one_rank(for_each(basis, _orthonormal)))


def add(
    site: Sites, direction: ArrayLike | Varied, *, strength: float | Varied = 1.0, **where: Any
) -> Edit:
    """Adds `strength * direction`, broadcast over leading axes. It is not normalised."""
    direction = for_each(direction, lambda value: _finite("direction", value).astype(np.float32))
    strength = for_each(strength, lambda value: finite_number("strength", value))
    return _edit("add", site, where, direction=direction, strength=strength)


def noise(
    site: Sites, *, scale: float | Varied = 1.0, sample: int | Varied = 0, **where: Any
) -> Edit:
    """Adds normal noise of deviation `scale`.

    The draw depends on the sweep's seed, the example, `sample`, the site and the loop
    coordinates, so conditions that differ in anything else share their random numbers.
    """
    scale = for_each(scale, lambda value: finite_number("scale", value))
    return _edit("noise", site, where, scale=scale, sample=for_each(sample, _sample))


def apply(site: Sites, fn: Callable[..., Any], params: PyTree = None, **where: Any) -> Edit:
    """Sets it to `fn(x, params)`, or to `fn(x)` if there are no params.

    `fn` is a pure JAX function of one example's whole activation; selectors choose what is
    kept of its result. On prompts it gets one token's activation, without the position axis.
    `params` is a pytree of arrays. It may be `each`, and so may the values of a dict. Arrays
    that do not vary are shared by all conditions.
    """
    if not callable(fn) or isinstance(fn, Each):
        raise InputError(f"apply takes a site and then a function, not {fn!r}.")
    return _edit("apply", site, where, fn=fn, params=params)


def _edit(kind: str, site: Sites, where: Mapping[str, Any], **arguments: Any) -> Edit:
    if is_traced([getattr(x, "values", x) for x in where.values() if not isinstance(x, Mapping)]):
        raise InputError(
            "A selection cannot be traced, since it is checked on the host. To learn or vary one, "
            "give apply a mask as its params."
        )
    swept = each(site) if isinstance(site, list | tuple) else site
    return Edit((Term(kind, swept, where, arguments),), kind)


def _finite(name: str, value: Any) -> Float[np.ndarray, "..."]:
    if isinstance(value, jax.core.Tracer):
        return value  # type: ignore[return-value]
    try:
        array = np.asarray(value, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be numbers, not {value!r}.") from None
    if not array.size or np.count_nonzero(np.isfinite(array)) < array.size:
        raise InputError(f"{name} is empty, or holds NaN or infinity.")
    return array


def finite_number(name: str, value: Any) -> Any:
    """Returns an argument as a float, or refuses it under this name."""
    # A sweep may have a million of these, and NumPy is slow on one at a time.
    if isinstance(value, _REAL) and math.isfinite(value):
        return float(value)
    if (array := _finite(name, value)).ndim:
        raise InputError(
            f"{name} must be one number. To sweep it, write {name}=each([...]); to give each "
            "example its own, per_example([...])."
        )
    return array if is_traced(array) else float(array)


def _sample(value: Any) -> int:
    if not isinstance(value, int | np.integer) or not 0 <= value < 2**31:
        raise InputError(f"sample must be a whole number from 0, not {value!r}.")
    return int(value)


def _orthonormal(value: Any) -> Float[np.ndarray, "rank width"]:
    """Returns orthonormal rows with the span of a basis, padded with rows of zeros."""
    if (rows := _finite("basis", value)).ndim not in (1, 2):
        raise InputError(f"basis has shape {rows.shape}. To sweep several, write each(basis).")
    rows = rows.reshape(-1, rows.shape[-1])
    if is_traced(rows):
        return ops.orthonormal(rows)  # type: ignore[arg-type, return-value]
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    # Rows that are dependent up to float32 rounding must not add a direction of noise.
    basis = scipy.linalg.orth((rows / np.where(lengths, lengths, 1)).T, rcond=1e-6).T
    # Padding to a power of two lets a sweep over ranks share a few shapes.
    padded = 1 << max(len(basis) - 1, 0).bit_length()
    return np.pad(basis, ((0, padded - len(basis)), (0, 0))).astype(np.float32)


def _of_one_rank(basis: Any) -> Any:
    """Pads the examples' own bases with rows of zeros, so that they can be stacked."""
    if isinstance(basis, Each) and basis.values:
        return dataclasses.replace(basis, values=tuple(map(_of_one_rank, basis.values)))
    return basis.padded() if isinstance(basis, PerExample) else basis
