"""The one compiled program of a sweep: a scan over steps, for a chunk of lanes.

A lane holds one example for as long as a block lasts. Its baseline and all its conditions
run in that lane of the same executable, so an edit that does nothing has exactly no effect,
and no lane ever reads from another.
"""

import collections
import dataclasses
import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PyTree

from interventions.binding import SAME_STEP
from interventions.errors import InputError
from interventions.ops import Context
from interventions.program import (
    BY_LANE,
    BY_STEP_AND_LANE,
    WHOLE,
    Kept,
    Lane,
    Program,
    Scores,
    Shared,
    Trace,
)
from interventions.records import Labelled, take
from interventions.tap import Coordinates, Tap


@functools.partial(jax.jit, static_argnums=0)
def run_chunk(
    program: Program,
    shared: Shared,
    start: Int[Array, ""],
    lanes: Lane,
    baseline: Trace | None,
    donors: Sequence[Array | None],
) -> tuple[Trace, Scores]:
    """Runs lanes from step `start`, taking the earlier steps from their baseline.

    `donors` has, for each slot, what the donor's run kept. With no baseline and no donors,
    this serves only to find the shapes of a trace.
    """
    run = jax.vmap(
        lambda *arguments: _Run(program, *arguments).run(),
        in_axes=(None, None, 0, 1, 1),
        out_axes=(1, 0),
        axis_name="row",
    )
    with jax.default_matmul_precision(program.precision):
        return jax.shard_map(
            run,
            mesh=program.mesh,
            in_specs=(WHOLE, WHOLE, BY_LANE, BY_STEP_AND_LANE, BY_STEP_AND_LANE),
            out_specs=(BY_STEP_AND_LANE, BY_LANE),
            check_vma=False,
        )(shared, start, lanes, baseline, donors)


@dataclasses.dataclass(frozen=True)
class _Run:
    """The run of one lane."""

    program: Program
    shared: Shared
    start: Int[Array, ""]
    lane: Lane
    baseline: Trace | None
    donors: Sequence[Array | None]

    def run(self) -> tuple[Trace, Scores]:
        program, model, example = self.program, self.shared.model, self.lane.example
        reads_every_step = program.by_step or program.halt
        # Steps after the halt can be skipped only if nothing looks at them.
        stops_early = program.halt and not (program.by_step or program.keeps)

        def step(state: Any, index: Int[Array, ""]) -> tuple[Any, Any]:
            carry, held, halted = state

            def compute() -> tuple[PyTree, Kept]:
                tap = self._tap(index, held)
                return model.step(carry, example, index, tap), tap.kept

            if (baseline := self.baseline) is None:
                carry, kept = compute()
            else:
                # This must stay one scalar for the chunk, or vmap would run both branches.
                needed = index >= self.start
                if stops_early:
                    needed &= jax.lax.psum((~halted).astype(jnp.int32), "row") > 0
                carry, kept = jax.lax.cond(
                    needed, compute, lambda: _at(index, (baseline.carry, baseline.kept))
                )
            read = self._read(index, carry) if reads_every_step else None
            if read and program.halt:
                halted |= model.halts(read[0])  # type: ignore[attr-defined]
            return (carry, self._hold(index, held, kept), halted), (carry, kept, read, halted)

        state = (model.init(example), self._nothing_held(), jnp.bool(False))
        (carry, _, _), (carries, kept, read, halted) = jax.lax.scan(
            step, state, jnp.arange(program.steps)
        )
        if not reads_every_step:
            read = jax.tree.map(lambda x: x[None], self._read(jnp.int32(0), carry))
        trace = Trace(carries, kept, *read)
        return trace, self._score(trace, halted)

    def _read(self, index: Int[Array, ""], carry: PyTree) -> tuple[PyTree, Kept]:
        tap = self._tap(index, {})
        return self.shared.model.readout(carry, self.lane.example, tap), tap.kept

    def _nothing_held(self) -> Kept:
        """Returns a place for the value of each freeze, by slot."""
        return {
            number: jnp.zeros_like(self.baseline.of(self.program.keeps.index(source.keep))[0])
            for number, slot in enumerate(self.program.slots)
            if self.baseline and (source := slot.source) and source.run == "own"
        }

    def _hold(self, index: Int[Array, ""], held: Kept, kept: Kept) -> Kept:
        """Takes hold of the values that are frozen after this step."""
        return {
            number: jnp.where(
                index == self.lane.settings[number].source_step,
                kept[self.program.keeps.index(slot.source.keep)],
                held[number],
            )
            for number, slot in enumerate(self.program.slots)
            if slot.source and number in held
        }

    def _tap(self, index: Int[Array, ""], held: Kept) -> Tap:
        def visit(site: str, x: Array, at: Coordinates) -> tuple[Array, Kept]:
            for number, slot in enumerate(self.program.slots):
                if slot.site == site and self.baseline:
                    x = self._edit(number, x, at, held)
            keeps = {n: keep for n, keep in enumerate(self.program.keeps) if keep.site == site}
            if keeps and x.dtype == jnp.bfloat16:
                # XLA may pass on more bits than it stores; then a self-patch would have an effect.
                x = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
            return x, {number: keep(x) for number, keep in keeps.items()}

        return Tap(visit, {"step": index})

    def _edit(self, number: int, x: Array, at: Coordinates, held: Kept) -> Array:
        slot, setting = self.program.slots[number], self.lane.settings[number]
        site = self.shared.model.sites[slot.site]
        mask = setting.on
        key = jax.random.key(self.shared.seed)
        for data in (self.lane.index, zlib.crc32(slot.site.encode()) >> 1):
            key = jax.random.fold_in(key, data)
        for loop in site.loops:
            mask &= setting.masks[loop][at[loop]]
            key = jax.random.fold_in(key, at[loop])
        for axis in site.axes:
            mask = mask[..., None] & setting.masks[axis]
        leaves = zip(setting.varying, self.shared.leaves[number], strict=True)
        op = slot.structure.unflatten([own if same is None else same for own, same in leaves])
        edited = op(x, Context(self._source(number, at, held), key))
        return jnp.where(mask, edited.astype(x.dtype), x)

    def _source(self, number: int, at: Coordinates, held: Kept) -> Array | None:
        if (source := self.program.slots[number].source) is None:
            return None
        inner = tuple(at[loop] for loop in self.shared.model.sites[source.keep.site].loops[1:])
        if source.run == "own":
            return held[number][inner]
        if source.run == "mean":
            return jnp.expand_dims(self.shared.means[number][at["step"], *inner], source.keep.mean)
        step = self.lane.settings[number].source_step
        return _at((jnp.where(step == SAME_STEP, at["step"], step), *inner), self.donors[number])

    def _score(self, trace: Trace, halted: Bool[Array, "step"]) -> Scores:
        program = self.program
        unedited = jax.tree.map(
            functools.partial(jnp.where, self.lane.is_baseline),
            trace.output,
            (self.baseline or trace).output,
        )
        last = unedited_last = jnp.int32(-1)
        if program.halt:
            halts = jax.vmap(self.shared.model.halts)  # type: ignore[attr-defined]
            last, unedited_last = (h.at[-1].set(True).argmax() for h in (halted, halts(unedited)))
        output = _at(last, trace.output)
        metrics = self._metrics(output, _at(unedited_last, unedited))
        if program.by_step:
            for name, value in jax.vmap(self._metrics)(trace.output, unedited).items():
                metrics[f"{name}_by_step"] = Labelled(value.values, ("step", *value.axes))
        if program.halt:
            metrics["steps_run"] = Labelled(last + 1, ())
        records = {}
        for recording in program.recordings:
            kept = trace.of(program.keeps.index(recording.keep))
            records[recording.name] = take(kept, recording.loops) if recording.loops else kept[last]
        seen = jax.tree.leaves(trace.output if program.by_step else output)
        sound = ~jnp.array([jnp.isnan(leaf).any() for leaf in seen]).any()
        return jax.tree.map(_widen, Scores(metrics, records, sound))

    def _metrics(self, output: PyTree, unedited: PyTree) -> dict[str, Labelled]:
        score = self.program.metrics
        values = score(output, self.lane.example, unedited) if score else {}
        if not isinstance(values, Mapping):
            raise InputError("A metrics function must return a dict of names to arrays.")
        # JAX would sort the keys of a plain dict.
        return collections.OrderedDict(
            (name, value if isinstance(value, Labelled) else Labelled(jnp.asarray(value), ()))
            for name, value in values.items()
        )


def _at(index: Any, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def _widen(x: Array) -> Array:
    return x.astype(jnp.float32) if x.dtype in (jnp.bfloat16, jnp.float16) else x
