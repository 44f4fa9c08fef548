"""The tap: what model code calls at each site, so that the engine can edit and record it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PyTree

from interventions.errors import InputError

Carry = TypeVar("Carry")
Coordinates = Mapping[str, Int[Array, ""]]
# Takes a site, its activation and the loop indices. Returns the activation and what to keep.
Visitor = Callable[[str, Array, Coordinates], tuple[Array, Mapping[Any, PyTree]]]


def _pass_through(site: str, x: Array, at: Coordinates) -> tuple[Array, Mapping[Any, PyTree]]:
    return x, {}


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

    def __call__(self, site: str, x: Array) -> Array:
        """Returns `x` after any edits at `site`."""
        x, kept = self.visit(self.prefix + site, x, self.at)
        self._keep(kept)
        return x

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
            inner = Tap(self.visit, {**self.at, axis: index}, self.prefix)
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
