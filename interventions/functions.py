"""Tells users' functions apart by what they compute.

JAX goes by a function's identity. In a notebook that would compile again whenever a cell redefines
one, and would miss that a global which one reads has changed.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from interventions.trees import digest


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A function that equals any other with its fingerprint."""

    fingerprint: str
    function: Callable[..., Any] = dataclasses.field(compare=False)

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


def known_as(name: str) -> Callable[[Any], Any]:
    """Gives one of our functions a fingerprint that lasts across versions of JAX.

    Change it when the function's values change.
    """

    def mark(function: Any) -> Any:
        function.fingerprint = name
        return function

    return mark


def keyed(function: Any, trace: Callable[[], str]) -> Keyed:
    """Returns a function under its own fingerprint, or else under the one that `trace` finds."""
    # `functools.wraps` copies the attribute to a function that may do something else.
    own = None if hasattr(function, "__wrapped__") else getattr(function, "fingerprint", None)
    return Keyed(own or trace(), function)


def traced(call: Callable[..., Any], *arguments: Any) -> str:
    """Returns a digest of what a call computes from such arguments, and of the values it holds."""
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), arguments
    )
    # A new function each time, since JAX would not trace a known one again.
    program, outputs = jax.make_jaxpr(lambda *given: call(*given), return_shape=True)(*shapes)
    text = (
        f"{program} {jax.tree.structure(outputs)} {digest(list(map(_plain, _constants(program))))}"
    )
    return hashlib.sha256(text.encode()).hexdigest()


def _constants(program: Any) -> Iterator[Any]:
    yield from getattr(program, "consts", ())
    jaxpr = getattr(program, "jaxpr", program)
    read = [*(x for equation in jaxpr.eqns for x in equation.invars), *jaxpr.outvars]
    yield from (x.val for x in read if isinstance(x, core.Literal))
    for parameter in (x for equation in jaxpr.eqns for x in equation.params.values()):
        for inner in parameter if isinstance(parameter, tuple) else [parameter]:
            if hasattr(inner, "eqns"):
                yield from _constants(inner)


def _plain(x: Any) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)
