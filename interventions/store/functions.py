"""Tells users' functions apart by what they compute.

JAX goes by a function's identity. In a notebook that would compile again whenever a cell redefines
one, and would miss that a global which one reads has changed.
"""

import dataclasses
import functools
import hashlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from interventions.store.trees import digest

# Starts the fingerprint of a function that has a part which no trace can look into.
OPAQUE = "opaque "
_CALLBACKS = frozenset({"pure_callback", "io_callback", "buffer_callback", "custom_vmap_call"})
_GRADIENT_RULES = ("custom_jvp", "custom_vjp")


@dataclasses.dataclass(frozen=True)
class Keyed:
    """A function that compares and hashes by its fingerprint, so that `jax.jit` does too."""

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


def traced(call: Callable[..., Any], *arguments: Any, gradients: bool = False) -> str:
    """Returns a digest of what a call computes from such arguments, and of the values it holds.

    With `gradients`, it also covers any `custom_jvp` and `custom_vjp` rules, which a program names
    but does not show. A call with a callback to the host, or a `custom_vmap` rule, cannot be seen
    whole. Its digest starts with `OPAQUE`, and equals no other.
    """
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(np.shape(x), jax.typeof(x).dtype), arguments
    )
    # A new function each time, since JAX would not trace a known one again.
    program, outputs = jax.make_jaxpr(lambda *given: call(*given), return_shape=True)(*shapes)
    text = (
        f"{program} {jax.tree.structure(outputs)} {digest(list(map(_plain, _constants(program))))}"
    )
    primitives = {eqn.primitive.name for inner in _programs(program) for eqn in inner.eqns}
    opaque = bool(primitives & _CALLBACKS)
    if gradients and any(name.startswith(_GRADIENT_RULES) for name in primitives):
        text += (backward := traced(functools.partial(_backward, call), *shapes))
        opaque |= backward.startswith(OPAQUE)
    return OPAQUE + uuid.uuid4().hex if opaque else hashlib.sha256(text.encode()).hexdigest()


def _backward(call: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the gradient of a call with respect to all its floating-point arguments."""

    def total(given: Any) -> Any:
        outputs = map(jnp.asarray, jax.tree.leaves(call(*given)))
        floats = (x for x in outputs if jnp.issubdtype(x.dtype, jnp.floating))
        return sum((x.sum(dtype=jnp.float32) for x in floats), jnp.float32(0))

    return jax.tree.leaves(jax.grad(total, allow_int=True)(arguments))


def _programs(program: Any) -> Iterator[Any]:
    """Yields a program, and then all those inside it."""
    yield program
    for parameter in (x for equation in program.eqns for x in equation.params.values()):
        for inner in parameter if isinstance(parameter, tuple) else [parameter]:
            if hasattr(inner, "eqns"):
                yield from _programs(inner)


def _constants(outermost: Any) -> Iterator[Any]:
    """Yields the arrays and numbers that a program holds, which its printed text abridges."""
    for program in _programs(outermost):
        yield from getattr(program, "consts", ())
        jaxpr = getattr(program, "jaxpr", program)
        read = [*(x for equation in jaxpr.eqns for x in equation.invars), *jaxpr.outvars]
        yield from (x.val for x in read if isinstance(x, core.Literal))


def _plain(x: Any) -> np.ndarray:
    """Returns a constant as a NumPy array, and a random key as its bits."""
    is_key = jax.dtypes.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)
