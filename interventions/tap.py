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
    """The positions of a sequence that a step is given, and a way to see all of them.

    Attributes:
        recall: Given a name, its value at these positions and the loop indices, returns its value
            at every position.
        banks: Arrays that `recall` or a visitor replaces as the step goes on. `Tap.scan` carries
            them through its loop, so their names and shapes may not change.
    """

    positions: Int[Array, "position"]
    recall: Callable[[str, Array, Coordinates], Array]
    banks: dict[str, Array]


class CannotRecallError(InputError):
    """A model recalls in a way that a window of its positions cannot serve."""


class Fusing(NamedTuple):
    """A kernel for attention, and the sites that are edited or recorded."""

    kernel: attention.Kernel
    watched: frozenset[str]


@dataclasses.dataclass(frozen=True)
class Tap:
    """Passes activations to a visitor. `Tap()` changes nothing and keeps nothing.

    A tap belongs to one traced scope. `scan` makes a fresh one for its body and returns
    what that kept as scan outputs, so no tracer escapes.

    Attributes:
        at: The index of each loop around this scope, outermost first.
        kept: What the visitor has kept, with a leading axis for each `scan` that has ended.
        recalled: The same for the values that were passed to `recall` in a window.
    """

    visit: Visitor = _pass_through
    at: Coordinates = dataclasses.field(default_factory=dict)
    prefix: str = ""
    kept: dict[Any, PyTree] = dataclasses.field(default_factory=dict)
    window: Window | None = None
    fusing: Fusing | None = None
    recalled: dict[str, Array] = dataclasses.field(default_factory=dict)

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
        last of this step's positions are arbitrary. A value goes by its name, scoped by `within`,
        and by the indices of the loops around it, so each turn of a `scan` recalls its own.
        A model that recalls a name twice at the same indices runs on whole rows.
        """
        if self.window is None:
            return x
        self._note_recalled({self.prefix + name: x})
        return self.window.recall(self.prefix + name, x, self.at)

    def attention(
        self, site: str, q: Array, k: Array, v: Array, scale: float, visible: Array | None = None
    ) -> Array | None:
        """Returns `attention.fused`, or None if the model must build the pattern and tap `site`."""
        if not (self.fusing and self.fuses(site) and self.fusing.kernel.suits(q, visible)):
            return None
        return attention.fused(self.fusing.kernel.name, q, k, v, scale, visible)

    def fuses(self, site: str) -> bool:
        """Says whether there is a fused kernel, and nothing looks at the pattern at `site`."""
        return self.fusing is not None and self.prefix + site not in self.fusing.watched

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
        banks = self.window.banks if self.window else {}

        def iteration(state: tuple[Carry, Any], item: tuple[Array, Any]) -> tuple[Any, Any]:
            index, x = item
            banks.update(state[1])
            inner = dataclasses.replace(self, at={**self.at, axis: index}, kept={}, recalled={})
            carry = body(state[0], x, inner)
            return (carry, dict(banks)), (inner.kept, inner.recalled)

        (carry, last_banks), (kept, recalled) = jax.lax.scan(
            iteration, (carry, dict(banks)), (jnp.arange(length), xs)
        )
        banks.update(last_banks)
        self._keep(kept)
        self._note_recalled(recalled)
        return carry

    def _note_recalled(self, values: Mapping[str, Array]) -> None:
        if twice := sorted(self.recalled.keys() & values.keys()):
            raise CannotRecallError(
                f"The model recalls {twice[0]!r} twice at the same loop indices, so its earlier "
                "tokens cannot be cached. Give each use its own name, or loop with tap.scan."
            )
        self.recalled.update(values)

    def _keep(self, kept: Mapping[Any, PyTree]) -> None:
        if twice := sorted(map(str, self.kept.keys() & kept.keys())):
            raise InputError(
                f"The model taps {', '.join(twice)} twice at the same coordinates. "
                "Give each place its own site, or loop with tap.scan."
            )
        self.kept.update(kept)
