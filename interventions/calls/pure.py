"""`run` and `advance`: the edited forward pass as a pure function, for JAX to transform.

Selections are resolved on the host as the function is traced. The weights, an edit's arrays, a
carry, and examples that are arrays may all be traced.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from interventions.errors import InputError
from interventions.language.by_example import PerExample
from interventions.language.edits import Edit, Term, compose
from interventions.language.records import Capture
from interventions.planning import means
from interventions.planning.binding import Binder, Bound, check_fit, steps_in
from interventions.planning.examples import Examples
from interventions.planning.grid import donors_of, expand
from interventions.planning.job import MOST_STEPS, check_number, check_precision
from interventions.planning.layout import survey
from interventions.planning.slots import slot_for
from interventions.running.forward import Forward, from_banks
from interventions.running.program import UNEDITED, Kept, Lane, Shared, SlotInputs
from interventions.sites import Model, require_model

# Some of a call's examples, by number. It may be traced.
Picked = Int[Any, "picked"] | None


def run(
    model: Model,
    data: Any,
    edit: Edit | None = None,
    *,
    objective: Callable[[Any, Any], PyTree] | None = None,
    steps: int | None = None,
    carry: PyTree = None,
    start: int = 0,
    seed: int = 0,
    precision: str = "highest",
) -> PyTree:
    """Returns the model's outputs under one edit, with a leading example axis.

    It is a pure function, so `jax.grad`, `jvp`, `vmap` and `jit` apply to it. It runs all the
    examples at once on one device, and compiles at every call unless it is inside `jax.jit`.

    Args:
        model: As for `sweep`.
        data: As for `sweep`.
        edit: One condition, with no `each`. What a sweep runs with a `baseline` is
            `compose(baseline, edit)` here.
        objective: `fn(output, example)`, such as `data.objective`, to apply to each output.
        steps: The step to stop before. By default the model's own number.
        carry: The carry that enters step `start`, as `advance` returns it. Edits that read another
            run, such as a donor's or a mean, still read one that begins at step 0.
        start: The first step to run. It needs a carry unless it is 0.
        seed: For `noise` and `resample`, which draw as they do in a sweep.
        precision: As for `sweep`.
    """

    def finish(forward: Forward, last: PyTree) -> PyTree:
        output, _ = forward.readout(last, jnp.int32(0))
        return objective(output, forward.lane.example) if objective else output

    return Call(model, data, edit, steps, seed).for_examples(finish, carry, start, precision)


def advance(
    model: Model,
    data: Any,
    edit: Edit | None = None,
    *,
    steps: int | None = None,
    carry: PyTree = None,
    start: int = 0,
    seed: int = 0,
    precision: str = "highest",
) -> PyTree:
    """Is `run` without the readout: it returns each example's carry as it enters step `steps`."""
    call = Call(model, data, edit, steps, seed)
    return call.for_examples(lambda forward, last: last, carry, start, precision)


class Call:
    """A model, its data and an edit, checked against each other."""

    def __init__(self, model: Model, data: Any, edit: Any, steps: int | None, seed: int) -> None:
        require_model(model)
        self._model, self._seed = model, seed
        self._steps = model.num_steps if steps is None else steps
        most = getattr(model, "most_steps", MOST_STEPS)
        check_number("steps", self._steps, 0, most)
        check_number("seed", seed, 0, 2**32 - 1)
        self.examples = Examples(model, data, donors_of(edit))
        edit = compose() if edit is None else self.examples.with_values(edit)
        self.terms = edit.terms
        self.layout = survey(model, None, self.examples, max(self._steps, 1))
        if expand(edit, self.layout).shape:
            raise InputError("run takes one condition. For several, use sweep, or jax.vmap.")
        self.own = np.arange(self.examples.count)

    def for_examples(
        self, finish: Callable[[Forward, PyTree], PyTree], carry: PyTree, start: int, precision: str
    ) -> PyTree:
        """Runs the steps from `start`, and returns `finish` of each example's last carry."""
        check_precision(precision)
        check_number("start", start, 0, self._steps)
        self._check_carry(carry, start)
        bound = self.bound(self.terms)
        for term, one in zip(self.terms, bound, strict=True):
            edited = steps_in(one.masks.get(self.layout.step_axis, np.ones(0, bool)))
            too_early = np.min(one.source_step) < start if term.kind == "freeze" else False
            if too_early or (len(edited) and edited[-1] < start):
                raise InputError(f"{term!r} needs a step before start={start}.")

        def from_start(forward: Forward, given: PyTree) -> PyTree:
            first = self._model.init(forward.lane.example) if carry is None else given
            return finish(forward, forward.steps(first, jnp.arange(start, self._steps))[0])

        with jax.default_matmul_precision(precision):
            return self.mapped(self.terms, self.own, (), from_start, carry)

    def _check_carry(self, carry: PyTree, start: int) -> None:
        """Refuses a carry that is missing, or unlike the one that the model makes."""
        if carry is None:
            if start:
                raise InputError(f"start={start} needs the carry that enters it. See advance.")
            return
        like = jax.eval_shape(jax.vmap(self._model.init), self.examples.take(self.own))
        given, wanted = (
            str(jax.tree.map(lambda x: f"{jax.typeof(x).dtype}{list(x.shape)}", tree))
            for tree in (carry, like)
        )
        if given != wanted:
            raise InputError(f"The carry is {given}, and these examples need {wanted}.")

    def bound(self, terms: Sequence[Term]) -> list[Bound]:
        """Binds terms, and checks that their arrays fit their sites."""
        bound = list(map(Binder(self.layout, self._seed).bind, terms))
        for term, one in zip(terms, bound, strict=True):
            check_fit(term, one.one_op, self.layout)
        return bound

    def mapped(
        self,
        terms: Sequence[Term],
        rows: Int[np.ndarray, "example"],
        captures: Sequence[Capture],
        body: Callable[[Forward, PyTree], PyTree],
        given: PyTree = None,
        picked: Picked = None,
        sources: tuple[Sequence[Any], Sequence[Any]] | None = None,
    ) -> PyTree:
        """Calls `body` with the forward pass of each of these examples of the pool.

        `picked` narrows them to some. `sources` is what that method returns, if it is known.
        """
        bound, layout = self.bound(terms), self.layout
        slots = [slot_for(one, rank) for rank, one in enumerate(bound)]
        held = [slot.source.capture for slot in slots if slot.source and slot.run == "own"]
        banks, averages = sources or self.sources(terms, bound, picked)
        leaves = [jax.tree.leaves(one.op) for one in bound]
        common = [[None if isinstance(x, PerExample) else x for x in own] for own in leaves]
        shared = Shared(self._model, np.uint32(self._seed), common, averages)
        selections = [selection.indices[rows] for selection in layout.recorded]
        lanes = Lane(
            self.examples.take(rows),
            rows,
            list(map(self._slot_inputs, bound)),
            selections,
            np.full(len(rows), UNEDITED),
        )
        if picked is not None:
            lanes = jax.tree.map(lambda x: jnp.asarray(x)[picked], lanes)

        def one_example(lane: Lane, banks: Sequence[Array | None], given: PyTree) -> PyTree:
            # Closed-over NumPy arrays cannot be indexed by a traced step.
            on_device = jax.tree.map(jnp.asarray, shared)
            positions = jnp.arange(layout.positions.size) if layout.positions else None
            kept = dict(enumerate(dict.fromkeys([*captures, *held])))
            return body(Forward(slots, on_device, lane, positions, from_banks(banks), kept), given)

        return jax.vmap(one_example)(lanes, banks, given)

    def sources(
        self, terms: Sequence[Term], bound: Sequence[Bound], picked: Picked
    ) -> tuple[list[Array | None], list[Any]]:
        """Returns, for each term, what the run that it reads has kept, and its mean."""
        banks: list[Array | None] = [None] * len(bound)
        averages: list[Any] = [None] * len(bound)
        # Terms that read the same unedited examples share one run of them.
        runs: dict[Any, tuple[Sequence[Term], np.ndarray, dict[int, Capture]]] = {}
        for number, (term, one) in enumerate(zip(terms, bound, strict=True)):
            if one.source and one.source.run != "own":
                under = term.arguments.get("under") or compose()
                averaged = one.source.over or self.own
                rows = np.asarray(averaged if one.donors is None else one.donors)
                # A mean is over all its examples, whichever are picked.
                key = under.terms, rows.tobytes(), picked is None or term.kind == "mean"
                runs.setdefault(key, (under.terms, rows, {}))[2][number] = one.source.capture
        for (*_, whole), (under_terms, rows, captures) in runs.items():
            found = self._kept(under_terms, rows, captures, None if whole else picked)
            for number, kept in found.items():
                if terms[number].kind != "mean":
                    banks[number] = kept
                    continue
                over = range(rows[0], rows[-1] + 1)
                shares = means.weights_of(captures[number], self.layout, over)
                average: Any = jnp.tensordot(shares, kept.astype(jnp.float32), 1)
                averages[number] = means.finished(captures[number], self.layout, over, average)
        return banks, averages

    def _kept(
        self,
        terms: Sequence[Term],
        rows: Int[np.ndarray, "example"],
        captures: Mapping[int, Capture],
        picked: Picked,
    ) -> Kept:
        """Runs some examples of the pool under these terms, and returns what they capture."""
        distinct = list(dict.fromkeys(captures.values()))

        def whole_run(forward: Forward, _: None) -> Kept:
            return forward.whole(self.layout.steps)[1]

        kept = self.mapped(terms, rows, distinct, whole_run, None, picked)
        return {number: kept[distinct.index(capture)] for number, capture in captures.items()}

    def _slot_inputs(self, bound: Bound) -> SlotInputs:
        """Returns how each example uses a term's slot."""
        count, positions = self.examples.count, self.layout.positions
        masks = {
            axis: mask[:count] if mask.ndim == 2 else np.tile(np.asarray(mask), (count, 1))
            for axis, mask in bound.masks.items()
        }
        varying = [
            x.array if isinstance(x, PerExample) else None for x in jax.tree.leaves(bound.op)
        ]
        reads = bound.reads
        if positions and reads is None:
            reads = np.tile(np.arange(positions.size), (count, 1))
        steps = np.broadcast_to(bound.source_step, count)
        return SlotInputs(np.ones(count, bool), masks, varying, steps, reads)
