"""The tap: what model code calls at each site, so that the engine can edit and record it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

from interventions import attention
from interventions.errors import InputError

Carry = TypeVar("Carry")
Coordinates = Mapping[str, Int[Array, ""]]
# Takes a site, its activation and the loop indices. Returns the activation and what to keep.
Visitor = Callable[[str, Array, Coordinates], tuple[Array, Mapping[Any, PyTree]]]


def _pass_through(site: str, x: Array, at: Coordinates) -> tuple[Array, Mapping[Any, PyTree]]:
    return x, {}


class Window(NamedTuple):
    """The positions of a sequence that a step is given, and a way to see all of them."""

    positions: Int[Array, "position"]
    recall: Callable[[str, Array], Array]


class CannotRecallError(InputError):
    """A model recalls in a way that a window of its positions cannot serve."""


class Fusing(NamedTuple):
    """A kernel for attention, and the sites that are edited or recorded."""

    kernel: str
    watched: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Tap:
    """Passes activations to a visitor. `Tap()` changes nothing and keeps nothing.

    A tap belongs to one traced scope. `scan` makes a fresh one for its body and returns
    what that kept as scan outputs, so no tracer escapes.
    """

    visit: Visitor = _pass_through
    at: Coordinates = dataclasses.field(default_factory=dict)
    prefix: str = ""
    kept: dict[Any, PyTree] = dataclasses.field(default_factory=dict)
    window: Window | None = None
    fusing: Fusing | None = None
    recalled: set[str] = dataclasses.field(default_factory=set)

    def __call__(self, site: str, x: Array) -> Array:
        """Returns `x` after any edits at `site`."""
        x, kept = self.visit(self.prefix + site, x, self.at)
        self._keep(kept)
        return x

    def here(self, x: ArrayLike) -> Array:
        """Returns the rows of a whole sequence's array that belong to this step's positions."""
        return jnp.asarray(x)[... if self.window is None else self.window.positions]

    def recall(self, name: str, x: Array) -> Array:
        """Given a value at this step's positions, returns it for the whole sequence.

        This is the one way for a causal model to look at other positions. Rows after the
        last of this step's positions are arbitrary. Names are scoped by `within`, as sites are.
        A model that recalls a name twice in a step, or inside a `tap.scan`, runs on whole rows.
        """
        if self.window is None:
            return x
        if (name := self.prefix + name) in self.recalled or len(self.at) > 1:
            raise CannotRecallError(
                f"The model recalls {name!r} more than once in a step, so its earlier tokens "
                "cannot be cached. Give each use its own name, outside any tap.scan."
            )
        self.recalled.add(name)
        return self.window.recall(name, x)

    def attention(
        self, site: str, q: Array, k: Array, v: Array, scale: float, visible: Array | None = None
    ) -> Array | None:
        """Returns `attention.fused`, or None if the model must build the pattern and tap `site`."""
        if not self.fusing or self.prefix + site in self.fusing.watched or not attention.suits(q):
            return None
        return attention.fused(self.fusing.kernel, q, k, v, scale, visible)

    def within(self, scope: str) -> "Tap":
        """Returns a tap whose sites are named `scope.site`."""
        return dataclasses.replace(self, prefix=f"{self.prefix}{scope}.")

    def scan(
        self,
        axis: str,
        body: Callable[[Carry, Any, "Tap"], Carry],
        carry: Carry,
        xs: PyTree = None,
        *,
        length: int | None = None,
    ) -> Carry:
        """Runs `carry = body(carry, x, tap)` over `xs`; sites inside gain the loop axis `axis`."""
        if length is None:
            length = len(jax.tree.leaves(xs)[0])

        def iteration(carry: Carry, item: tuple[Array, Any]) -> tuple[Carry, dict[Any, PyTree]]:
            index, x = item
            inner = dataclasses.replace(self, at={**self.at, axis: index}, kept={})
            return body(carry, x, inner), inner.kept

        carry, kept = jax.lax.scan(iteration, carry, (jnp.arange(length), xs))
        self._keep(kept)
        return carry

    def _keep(self, kept: Mapping[Any, PyTree]) -> None:
        if twice := sorted(map(str, self.kept.keys() & kept.keys())):
            raise InputError(
                f"The model taps {', '.join(twice)} twice at the same coordinates. "
                "Give each place its own site, or loop with tap.scan."
            )
        self.kept.update(kept)
