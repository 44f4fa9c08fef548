"""The compiled program that scores the rows of a finished pack, a batch at a time."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

from interventions.language.records import Recording
from interventions.running.forward import Forward, from_banks
from interventions.running.packs.pack import Finished, steps_kept, take_rows
from interventions.running.program import BY_LANE, UNEDITED, WHOLE, Lane, Program, Scores, Shared
from interventions.running.scoring import by_step, is_sound, measure, recorded
from interventions.sites import step_axis

# The positions whose outputs a batch holds, unless its rows have long answers. An accelerator
# needs more to repay reading the output head.
_SCORED_ON_CPU, _SCORED_ON_ACCELERATOR = 64, 512


class Batch(NamedTuple):
    """Rows to score together.

    Attributes:
        rows: Their numbers in the pack.
        selections: What the records select in each row's example.
        addresses: Where the carry of each one's scored positions is.
        compared: The places in this batch of each row's baseline, and then of any reference.
    """

    rows: Int[ArrayLike, "row"]
    example: PyTree
    selections: Sequence[Int[Array, "row selected"]]
    addresses: Int[ArrayLike, "row scored"]
    compared: Sequence[Int[ArrayLike, "row"]]


def scored_at_once(program: Program) -> int:
    """Returns how many positions' outputs a batch should hold."""
    return _SCORED_ON_CPU if _on_cpu(program) else _SCORED_ON_ACCELERATOR


@functools.partial(jax.jit, static_argnums=0)
def read_pack(program: Program, model: Any, finished: Finished, batch: Batch) -> Scores:
    """Returns the metrics and records of some rows of each device's pack."""

    def read(model: Any, finished: Finished, batch: Batch) -> Scores:
        score = functools.partial(_score, program, model, batch)
        if program.by_step:
            carries = take_rows(finished.carry_by_step, batch.rows)
            every = jax.lax.map(score, jax.tree.map(lambda x: x.swapaxes(0, 1), carries))
            scores = jax.tree.map(lambda x: x[-1], every)._replace(sound=every.sound.all(0))
            by_row = jax.tree.map(lambda x: x.swapaxes(0, 1), every.metrics)
            scores.metrics.update(by_step(by_row, step_axis(model.sites)))
        else:
            scores = score(take_rows(finished.carry, batch.addresses))
        captured = take_rows(finished.captured, batch.rows) | scores.records
        records = {
            recording.name: jax.vmap(functools.partial(recorded, _among_kept(recording, program)))(
                captured[recording.name], batch.selections
            )
            for recording in program.recordings
        }
        return scores._replace(records=records)

    return program.on_devices(read, (WHOLE, BY_LANE, BY_LANE), BY_LANE, model, finished, batch)


def _score(program: Program, model: Any, batch: Batch, carry: PyTree) -> Scores:
    """Scores the carry at the rows' scored positions. The records are the readout's captures."""
    in_readout = [recording for recording in program.recordings if not recording.loops]

    def read_out(
        carry: PyTree, example: PyTree, selections: Any
    ) -> tuple[PyTree, dict[str, Array]]:
        if not in_readout:
            return program.read(model, carry, example), {}
        shared, lane = Shared(model, 0, (), ()), Lane(example, 0, (), selections, UNEDITED)
        captures = {number: recording.capture for number, recording in enumerate(in_readout)}
        tap = Forward((), shared, lane, None, from_banks(()), captures).tap(jnp.int32(0))
        output = model.read(carry, tap)
        return output, {recording.name: tap.kept[n] for n, recording in enumerate(in_readout)}

    outputs, captured = jax.vmap(read_out)(carry, batch.example, batch.selections)

    def score(row: tuple[PyTree, Sequence[Any]]) -> Scores:
        example, places = row
        own, *others = (take_rows(outputs, place) for place in places)
        return Scores(measure(program.metrics, own, example, *others), {}, is_sound(own))

    rows = batch.example, [jnp.arange(jnp.size(batch.rows)), *batch.compared]
    is_small = program.condense or jnp.size(batch.addresses) <= scored_at_once(program)
    if is_small and not _on_cpu(program):
        return jax.vmap(score)(rows)._replace(records=captured)
    # A row at a time, so that logits are held once and not once for each use. On a CPU, one row's
    # also fit in the cache.
    return jax.lax.map(score, rows)._replace(records=captured)


def _among_kept(recording: Recording, program: Program) -> Recording:
    """Returns a record whose picks of steps count among those that the pack has kept."""
    if not recording.loops or len(kept := steps_kept(recording, program.steps)) == program.steps:
        return recording
    picked: Any = recording.loops[0]
    places = kept.index(picked) if isinstance(picked, int) else tuple(map(kept.index, picked))
    return dataclasses.replace(recording, loops=(places, *recording.loops[1:]))


def _on_cpu(program: Program) -> bool:
    return program.mesh.devices.flat[0].platform == "cpu"
