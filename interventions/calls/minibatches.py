"""`run` on a few examples at a time, for an edit whose arrays are being learned.

What those arrays cannot change is computed once: the steps before the first edit, and the donors.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Int, PyTree

from interventions.calls.pure import Call
from interventions.devices import hosts, meshes
from interventions.devices.host_memory import host_memory
from interventions.devices.sizing import size_in_bytes
from interventions.errors import InputError
from interventions.language.edits import Edit, restore
from interventions.planning.binding import SAME_STEP, Bound, steps_in
from interventions.planning.job import check_precision
from interventions.rounding import round_up
from interventions.running.forward import Forward
from interventions.running.program import BY_LANE, WHOLE
from interventions.sites import Model

_EXAMPLES_FOR_A_SIZE = 8


class Held(NamedTuple):
    """For each example, the carry that enters the first edited step, and what each term reads."""

    carry: PyTree
    banks: Sequence[Any]


class SiteShape(NamedTuple):
    """What a learned edit must know of its site.

    Attributes:
        sizes: Of its loops and axes.
        axes: Those of what an edit's function is given. On prompts, that is one token.
        typical: The median size of its values where the edit acts.
    """

    sizes: dict[str, int]
    axes: tuple[str, ...]
    typical: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _SomeSteps:
    """Stands for what a run kept at every step, and holds only the steps that are read."""

    values: Array
    steps: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def __getitem__(self, at: tuple[Any, ...]) -> Array:
        return self.values[jnp.argmax(jnp.array(self.steps) == at[0]), *at[1:]]


class Minibatches:
    """One model and its data, under `edit_of(params)`. The options are those of `sweep`.

    Attributes:
        count: How many examples there are.
        examples: Their arrays, as an objective gets them.
        size: Examples in a batch, made a multiple of the devices.
        model: On the devices.
        params: Those that it was given.
    """

    def __init__(
        self,
        model: Model,
        data: Any,
        edit_of: Callable[[PyTree], Edit],
        params: PyTree,
        *,
        size: int,
        steps: int | None,
        seed: int,
        precision: str,
        devices: Sequence[jax.Device] | None,
    ) -> None:
        check_precision(precision)
        self._call = lambda model, params: Call(model, data, edit_of(params), steps, seed)
        call = self._call(model, params)
        if not call.terms:
            raise InputError("The edit does nothing, so there is nothing to learn.")
        self.params, self._precision, self._bound = params, precision, call.bound(call.terms)
        self.count, self.examples = call.examples.count, call.examples.take(call.own)
        self._mesh = meshes.mesh_for(model, devices)
        self.size = round_up(size, self._mesh.shape[meshes.LANE])
        self.model = self.place(model, WHOLE)
        axis, self._steps = call.layout.step_axis, call.layout.steps
        self._read = [_steps_read(one, axis) for one in self._bound]
        firsts = (
            _first_step(one, axis, term.kind, self._steps)
            for term, one in zip(call.terms, self._bound, strict=True)
        )
        self._start = min(firsts)
        # A run that is read under an edit may depend on the arrays too.
        self._holds_banks = not any(term.arguments.get("under") for term in call.terms)

    def place(self, tree: PyTree, spec: Any = BY_LANE) -> PyTree:
        """Puts arrays on the devices; by default, those of a batch."""
        sharding = NamedSharding(self._mesh, spec)
        return jax.tree.map(lambda x: x if meshes.mesh_of(x) else hosts.place(x, sharding), tree)

    def held(self, rows: Int[np.ndarray, "example"]) -> Held:
        """Runs what no update changes, for some examples, and keeps it on the host."""
        compute, found = jax.jit(self._held), None
        for first in range(0, len(rows), self.size):
            own = rows[first : first + self.size]
            part = hosts.fetch(compute(self.model, self.place(np.resize(own, self.size))))
            if found is None:
                if (needed := size_in_bytes(part) * len(rows) / self.size) > host_memory() / 2:
                    raise InputError(
                        f"The activations that the edit starts from would take {needed / 1e9:,.1f} "
                        "GB, over half the memory. Use fewer examples, or edit fewer steps."
                    )
                found = jax.tree.map(lambda x: np.empty((len(rows), *x.shape[1:]), x.dtype), part)
            for whole, x in zip(*map(jax.tree.leaves, (found, part)), strict=True):
                whole[first : first + len(own)] = x[: len(own)]
        assert found is not None
        return found

    @functools.cached_property
    def means(self) -> list[Any]:
        """For each term, the mean that it writes, if it writes one."""

        def find(model: Model) -> list[Any]:
            call = self._call(model, self.params)
            with jax.default_matmul_precision(self._precision):
                return call.sources(call.terms, call.bound(call.terms), call.own[:1])[1]

        return jax.jit(find)(self.model)

    def outputs(
        self, model: Model, params: PyTree, rows: Int[Array, "batch"], held: Held, means: Any
    ) -> PyTree:
        """Returns what `run` would for these examples. It is pure, and all may be traced."""
        call = self._call(model, params)

        def finish(forward: Forward, carry: PyTree) -> PyTree:
            last = forward.steps(carry, jnp.arange(self._start, self._steps))[0]
            return forward.readout(last, jnp.int32(0))[0]

        sources = (held.banks, means) if self._holds_banks else None
        with jax.default_matmul_precision(self._precision):
            return call.mapped(call.terms, call.own, (), finish, held.carry, rows, sources)

    def _held(self, model: Model, rows: Int[Array, "batch"]) -> Held:
        call = self._call(model, self.params)

        def advance(forward: Forward, _: None) -> PyTree:
            return forward.steps(model.init(forward.lane.example), jnp.arange(self._start))[0]

        with jax.default_matmul_precision(self._precision):
            carry = call.mapped((), call.own, (), advance, None, rows)
            # Binding also adds the donors to this call's pool.
            bound = call.bound(call.terms)
            banks = call.sources(call.terms, bound, rows)[0] if self._holds_banks else []
        return Held(
            carry,
            [
                None if bank is None else _SomeSteps(bank[:, np.array(read)], read)
                for bank, read in zip(banks, self._read, strict=False)
            ],
        )


def site_shape(
    model: Model, data: Any, site: str, where: dict[str, Any], steps: int | None
) -> SiteShape:
    """Checks a site and its selectors against a model and data, and describes it."""
    call = Call(model, data, restore(site, **where), steps, 0)
    layout, (bound,) = call.layout, call.bound(call.terms)
    axes = layout.site(site).axes
    read, rows = np.array(_steps_read(bound, layout.step_axis)), call.own[:_EXAMPLES_FOR_A_SIZE]

    def typical(model: Model) -> Array:
        own = Call(model, data, restore(site, **where), steps, 0)
        bank: Any = own.sources(own.terms, [bound], rows)[0][0]
        return abs(bank[:, read].astype(jnp.float32))

    sizes = np.asarray(jax.jit(typical)(model))
    return SiteShape(
        dict(layout.sizes[site]),
        tuple(axis for axis in axes if axis != "position" or not layout.positions),
        float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0,
    )


def _steps_read(bound: Bound, axis: str) -> tuple[int, ...]:
    """Returns the steps at which a term reads another run. The readout counts as step 0."""
    if axis not in bound.masks:
        return (0,)
    given = np.unique(bound.source_step)
    return tuple((steps_in(bound.masks[axis]) if SAME_STEP in given else given).tolist()) or (0,)


def _first_step(bound: Bound, axis: str, kind: str, steps: int) -> int:
    """Returns the first step that a term needs to see."""
    if kind == "freeze":
        return int(np.min(bound.source_step))
    return int(steps_in(bound.masks[axis]).min(initial=steps)) if axis in bound.masks else steps
