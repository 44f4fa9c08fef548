"""The tap: what model code calls at each site, so that the engine can edit and record it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Int, PyTree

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


class Stepwise(NamedTuple):
    """A visitor's two halves, for a site whose value passes from token to token.

    Attributes:
        edit: Takes a site, one token's value, the loop indices and that token's index.
        keep: Takes a site and all tokens' edited values, and returns what to keep.
    """

    edit: Callable[[str, Array, Coordinates, Int[Array, ""]], Array]
    keep: Callable[[str, Array], Mapping[Any, PyTree]]


@dataclasses.dataclass(frozen=True)
class Tap:
    """Passes activations to a visitor. `Tap()` changes nothing and keeps nothing.

    A tap belongs to one traced scope. `scan` makes a fresh one for its body and returns
    what that kept as scan outputs, so no tracer escapes.

    Attributes:
        at: The index of each loop around this scope, outermost first.
        kept: What the visitor has kept, with a leading axis for each `scan` that has ended.
        recalled: The same for the values that were passed to `recall` in a window.
        watched: The sites that the visitor cares about, or None for all.
        is_read: Whether the readout may get the carry that leaves this step. If not, a model can
            skip what only the readout needs.
    """

    visit: Visitor = _pass_through
    at: Coordinates = dataclasses.field(default_factory=dict)
    prefix: str = ""
    kept: dict[Any, PyTree] = dataclasses.field(default_factory=dict)
    window: Window | None = None
    fusing: Fusing | None = None
    recalled: dict[str, Array] = dataclasses.field(default_factory=dict)
    watched: frozenset[str] | None = None
    stepwise: Stepwise | None = None
    is_read: Bool[Array, ""] | bool = True

    def __call__(self, site: str, x: Array) -> Array:
        """Returns `x` after any edits at `site`."""
        x, kept = self.visit(self.prefix + site, x, self.at)
        self.keep(kept)
        return x

    def watches(self, site: str) -> bool:
        """Says whether anything edits or records a site. If not, a model need not build it."""
        is_listed = self.watched is None or self.prefix + site in self.watched
        return is_listed and self.visit is not _pass_through

    def token(self, site: str, x: Array, index: Int[Array, ""]) -> Array:
        """Returns one token's value after any edits, inside a loop over this step's positions.

        It is for a value that the next token's is computed from. Give them all to `tokens` after.
        """
        return self.stepwise.edit(self.prefix + site, x, self.at, index) if self.stepwise else x

    def tokens(self, site: str, x: Array) -> None:
        """Keeps the values that `token` returned, stacked on a leading axis."""
        if self.stepwise:
            self.keep(self.stepwise.keep(self.prefix + site, x))
        else:
            self(site, x)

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

    def before(self, name: str, x: Array) -> Array:
        """Returns the value that was recalled at the token before this step's first, or zeros.

        `x` is one token's zeros. Only generation has such a token, and only whole rows or
        generation can run a model that asks.
        """
        if self.window is None:
            return x
        first, own = self.window.positions[0], (len(self.window.positions), *x.shape)
        every = self.window.recall(self.prefix + name, jnp.broadcast_to(x, own), self.at)
        return jnp.where(first > 0, every[first - 1], x)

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
        start: int = 0,
        when: Bool[Array, ""] | None = None,
        rerun: bool = False,
    ) -> Carry:
        """Runs `carry = body(carry, x, tap)` over `xs`; sites inside gain the loop axis `axis`.

        Args:
            axis: The loop's name.
            body: One turn.
            carry: What enters the first.
            xs: Arrays with a row for each turn.
            length: The number of turns, if there are no `xs`.
            start: The first turn's index. Above 0, it goes on from an earlier scan of that length.
            when: Runs the whole scan only if this holds. See `when`.
            rerun: Computes each turn again for gradients, in place of holding its activations.
        """
        if length is None:
            length = len(jax.tree.leaves(xs)[0])
        banks = self._banks

        def iteration(state: tuple[Carry, Any], item: tuple[Array, Any]) -> tuple[Any, Any]:
            index, x = item
            banks.update(state[1])
            inner = dataclasses.replace(self, at={**self.at, axis: index}, kept={}, recalled={})
            carry = body(state[0], x, inner)
            return (carry, dict(banks)), (inner.kept, inner.recalled)

        def run(carry: Carry, tap: Tap) -> Carry:
            turn = jax.checkpoint(iteration, prevent_cse=False) if rerun else iteration
            items = start + jnp.arange(length) if start else jnp.arange(length), xs
            (carry, last_banks), found = jax.lax.scan(turn, (carry, dict(banks)), items)
            banks.update(last_banks)
            tap.kept.update(found[0])
            tap.recalled.update(found[1])
            return carry

        own = dataclasses.replace(self, kept={}, recalled={})
        carry = run(carry, own) if when is None else own.when(when, run, carry)
        for ours, earlier in ((own.kept, self.kept), (own.recalled, self.recalled)):
            for key in ours if start else ():
                ours[key] = jax.tree.map(lambda *x: jnp.concatenate(x), earlier.pop(key), ours[key])
        self.keep(own.kept)
        self._note_recalled(own.recalled)
        return carry

    def when(
        self, condition: Bool[Array, ""], body: Callable[[Carry, "Tap"], Carry], carry: Carry
    ) -> Carry:
        """Runs `carry = body(carry, tap)` only if a condition on the loop indices holds.

        Otherwise its sites keep NaN, or what an earlier `when` kept there. `Site.only` must say
        where they are tapped.
        """
        banks = self._banks

        def run(carry: Carry, entering: dict[str, Array], *_: Any) -> tuple[Any, ...]:
            banks.update(entering)
            inner = dataclasses.replace(self, kept={}, recalled={})
            return body(carry, inner), dict(banks), inner.kept, inner.recalled

        entering = dict(banks)
        *_, kept, recalled = jax.eval_shape(run, carry, entering)
        kept = {n: self.kept[n] if n in self.kept else _blank(x, jnp.nan) for n, x in kept.items()}
        recalled = {n: self.recalled.get(n, _blank(x, 0)) for n, x in recalled.items()}
        found = jax.lax.cond(condition, run, lambda *given: given, carry, entering, kept, recalled)
        for ours, new in zip((banks, self.kept, self.recalled), found[1:], strict=True):
            ours.update(new)
        return found[0]

    @property
    def _banks(self) -> dict[str, Array]:
        return self.window.banks if self.window else {}

    def _note_recalled(self, values: Mapping[str, Array]) -> None:
        if twice := sorted(self.recalled.keys() & values.keys()):
            raise CannotRecallError(
                f"The model recalls {twice[0]!r} twice at the same loop indices, so its earlier "
                "tokens cannot be cached. Give each use its own name, or loop with tap.scan."
            )
        self.recalled.update(values)

    def keep(self, kept: Mapping[Any, PyTree]) -> None:
        """Adds to `kept`. It is for a tap that wraps another, and not for model code."""
        if twice := sorted(map(str, self.kept.keys() & kept.keys())):
            raise InputError(
                f"The model taps {', '.join(twice)} twice at the same coordinates. "
                "Give each place its own site, or loop with tap.scan."
            )
        self.kept.update(kept)


def _blank(like: PyTree, filler: float) -> PyTree:
    """Returns arrays of some shapes. Those that are not floats hold 0."""

    def full(x: jax.ShapeDtypeStruct) -> Array:
        return jnp.full(x.shape, filler if jnp.issubdtype(x.dtype, jnp.floating) else 0, x.dtype)

    return jax.tree.map(full, like)
