"""What can be learned: any edit with arrays; or subspaces, masks and steering vectors."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

import interventions as iv
from interventions.extend import SiteShape, check_number, finite_number, site_shape

Params = dict[str, Any]
_MOST_TERMS = 256
# A mask's gates are sigmoid(weight / temperature), which falls from 1 to this.
_LAST_TEMPERATURE = 0.05


def _unchanged(weights: Params, *_: Any) -> Params:
    return weights


def _same_size_at_random(params: Params, rng: np.random.Generator) -> Params:
    def redrawn(x: Any) -> np.ndarray:
        drawn = rng.normal(size=np.shape(x))
        return (drawn * np.linalg.norm(np.ravel(x)) / np.linalg.norm(drawn)).astype(np.float32)

    return jax.tree.map(redrawn, params)


@dataclasses.dataclass(frozen=True)
class Learnable:
    """An edit with arrays to learn. Only the first two attributes are needed.

    Attributes:
        edit: Makes the edit from a dict of arrays, with JAX operations.
        start: The weights that training starts from; or a function of the model, the data, the
            number of steps and a NumPy generator that returns them.
        during: Turns the weights into the edit's arrays, given the share of training that is done.
        finished: Does so once it is over.
        penalty: A function of the edit's arrays, which is added to the loss.
        random: Returns arrays like the learned ones, drawn at random. By default, of equal norm.
        whole: An edit that patches all of the site, as a ceiling to compare with.
    """

    edit: Callable[[Params], iv.Edit]
    start: Params | Callable[[Any, Any, int | None, np.random.Generator], Params]
    during: Callable[[Params, Float[Array, ""]], Params] = _unchanged
    finished: Callable[[Params], Params] = _unchanged
    penalty: Callable[[Params], Float[Array, ""]] | None = None
    random: Callable[[Params, np.random.Generator], Params] = _same_size_at_random
    whole: iv.Edit | None = None


def das(site: str, rank: int, *, donor: Any, **where: Any) -> Learnable:
    """Distributed alignment search: learns the subspace in which to patch a site from donors.

    The data's answers should be those that the patched runs ought to give. The result's `basis`
    has orthonormal rows. `donor` and the selectors are those of `patch`.
    """
    whole = iv.patch(site, donor=donor, **where)

    def start(model: Any, data: Any, steps: int | None, rng: np.random.Generator) -> Params:
        shape = _shape(model, data, site, where, steps)
        check_number("rank", rank, 1, width := shape.sizes[shape.axes[-1]])
        return {"basis": rng.normal(size=(rank, width))}

    def orthonormal(weights: Params) -> Params:
        return {
            "basis": np.linalg.qr(np.asarray(weights["basis"], float).T)[0].T.astype(np.float32)
        }

    return Learnable(
        lambda params: iv.patch(site, donor=donor, basis=params["basis"], **where),
        start,
        finished=orthonormal,
        random=lambda params, rng: orthonormal(_same_size_at_random(params, rng)),
        whole=whole,
    )


def mask(
    site: str, over: str | Sequence[str], *, donor: Any, sparsity: float = 0.01, **where: Any
) -> Learnable:
    """Learns which heads, neurons or channels of a site to patch from donors.

    Args:
        site: Where to patch.
        over: The axes that the mask has, such as "neuron" or ["layer", "head"]. Its shape is the
            site's size on each, with the loops first.
        donor: As for `patch`.
        sparsity: What each member of the mask adds to the loss.
        **where: As for `patch`, for the site's other axes.
    """
    axes, cost = (
        [over] if isinstance(over, str) else list(over),
        finite_number("sparsity", sparsity),
    )
    whole = iv.patch(site, donor=donor, **where)
    if both := [axis for axis in axes if axis in where]:
        raise iv.InputError(f"The mask chooses along {both[0]}, so that takes no selector.")

    def start(model: Any, data: Any, steps: int | None, rng: np.random.Generator) -> Params:
        shape = _shape(model, data, site, where, steps)
        known = [*model.sites[site].loops, *shape.axes]
        if unknown := [axis for axis in axes if axis not in known]:
            raise iv.InputError(
                f"A mask of {site!r} has no axis {unknown[0]!r}. {iv.suggest(unknown[0], known)}"
            )
        loops = {axis: shape.sizes[axis] for axis in model.sites[site].loops if axis in axes}
        if (terms := int(np.prod(list(loops.values())))) > _MOST_TERMS:
            raise iv.InputError(
                f"That mask spans {terms:,} turns of loops; the limit is {_MOST_TERMS}."
            )
        # The name holds the loops, so that a stored mask says how to apply itself.
        sizes = [shape.sizes[axis] if axis in axes else 1 for axis in shape.axes]
        return {" ".join(["mask", *loops]): np.zeros([*loops.values(), *sizes])}

    def edit(params: Params) -> iv.Edit:
        ((name, gates),) = params.items()
        loops = name.split()[1:]

        # An edit's function is not told its layer, so each has a term of its own.
        def term(at: tuple[int, ...]) -> iv.Edit:
            selectors: dict[str, Any] = where | dict(zip(loops, at, strict=True))
            return iv.patch(site, donor=donor, part=jnp.multiply, params=gates[at], **selectors)

        turns = itertools.product(*map(range, gates.shape[: len(loops)]))
        return iv.compose(*map(term, turns), name="mask")

    def each_array(function: Callable[..., Any]) -> Callable[..., Params]:
        return lambda params, *more: {name: function(x, *more) for name, x in params.items()}

    return Learnable(
        edit,
        start,
        during=each_array(lambda x, done: jax.nn.sigmoid(x / _LAST_TEMPERATURE**done)),
        finished=each_array(lambda x: (np.asarray(x) > 0).astype(np.float32)),
        penalty=lambda params: cost * sum(x.sum() for x in params.values()),
        random=each_array(lambda x, rng: rng.permutation(x.ravel()).reshape(x.shape)),
        whole=whole,
    )


def steering(site: str, *, length: float | None = None, **where: Any) -> Learnable:
    """Learns one vector to add at a site, along its last axis.

    `length` fixes its norm. Without that, a vector may grow until it drowns the input.
    """
    iv.zero(site, **where)
    if length is not None and finite_number("length", length) <= 0:
        raise iv.InputError(f"length must be above 0, not {length}.")

    def start(model: Any, data: Any, steps: int | None, rng: np.random.Generator) -> Params:
        shape = _shape(model, data, site, where, steps)
        drawn = rng.normal(size=shape.sizes[shape.axes[-1]])
        # Learning in units of the site's own values suits one rate to all models.
        return {"direction": drawn * (0.1 if length else 0.0), "unit": np.array(shape.typical)}

    def vector(weights: Params, *_: Any) -> Params:
        x = weights["direction"]
        scale = length / jnp.linalg.norm(x) if length else jax.lax.stop_gradient(weights["unit"])
        return {"direction": scale * x}

    return Learnable(
        lambda params: iv.add(site, params["direction"], **where),
        start,
        during=vector,
        finished=vector,
    )


def _shape(model: Any, data: Any, site: str, where: Mapping[str, Any], steps: Any) -> SiteShape:
    own = {name: x for name, x in where.items() if not name.startswith("source_")}
    return site_shape(model, data, site, own, steps)
