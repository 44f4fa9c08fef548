"""The two compiled programs of generation: one reads a prompt, and one writes after it.

Both run the model's own `step` on a window of positions, with the same edits as a sweep.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from interventions.editing import Editor, settled
from interventions.program import BY_LANE, WHOLE, Lane, Program, Shared
from interventions.tap import Coordinates, Tap, Window
from llm_jax.batch import Batch
from llm_jax.sampling import Sampler

Cache = dict[str, Float[Array, "layer position kv_head channel"]]


class Prefill(NamedTuple):
    """A prompt's keys and values, the residual at its end, and what it keeps as a donor."""

    cache: Cache
    last: Float[Array, "1 width"]
    kept: dict[int, Array]


class Request(NamedTuple):
    """How to choose tokens, which ones end a text, and the numbers of the samples to draw."""

    sampler: Sampler
    stops: Bool[Array, "token"]
    samples: Int[ArrayLike, "sample"]


class Written(NamedTuple):
    """Tokens, with -1 after a stop, and their log-probabilities before any temperature."""

    tokens: Int[Array, "*sample written"]
    log_probs: Float[Array, "*sample written"]


def _over_lanes(program: Program, run: Any, whole: Any, by_lane: Any) -> Any:
    with jax.default_matmul_precision(program.precision):
        return jax.shard_map(
            jax.vmap(run, (None, 0), axis_name="row"),
            mesh=program.mesh,
            in_specs=(WHOLE, BY_LANE),
            out_specs=BY_LANE,
            check_vma=False,
        )(whole, by_lane)


@functools.partial(jax.jit, static_argnums=(0, 1))
def prefill(
    program: Program, size: int, shared: Shared, lanes: Lane, donors: Sequence[Array | None]
) -> Prefill:
    """Runs the first `size` positions. `donors` has, for each slot, what the donor's run kept."""

    def run(shared: Shared, own: tuple[Lane, Sequence[Array | None]]) -> Prefill:
        lane, donors = own
        pass_ = _Pass(program, shared, lane, jnp.arange(size), donors)
        x, cache, kept = pass_.layers(lane.example, lambda name, layer, x: _padded(x, lane.example))
        return Prefill(cache, x[lane.example.scored], kept)

    return _over_lanes(program, run, shared, (lanes, donors))


@functools.partial(jax.jit, static_argnums=(0, 1))
def decode(
    program: Program, most: int, shared: Shared, request: Request, lanes: Lane, read: Prefill
) -> Written:
    """Writes up to `most` tokens for each sample. The samples share their prompt's cache."""

    def run(whole: tuple[Shared, Request], own: tuple[Lane, Prefill]) -> Written:
        writer = _Writer(program, most, *whole, *own)
        return jax.vmap(writer.write, axis_name="sample")(whole[1].samples)

    return _over_lanes(program, run, (shared, request), (lanes, read))


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One lane's pass over some positions. A slot that needs a donor is skipped without one."""

    program: Program
    shared: Shared
    lane: Lane
    positions: Int[Array, "position"]
    donors: Sequence[Array | None]

    def layers(self, example: Batch, recall: Any) -> tuple[Array, Cache, dict[int, Array]]:
        """Returns the last residual, and each layer's new keys, values and kept activations."""
        model = self.shared.model

        def layer(x: Array, index: Array) -> tuple[Array, Any]:
            new: Cache = {}
            window = Window(self.positions, lambda n, x: recall(n, index, new.setdefault(n, x)))
            tap = Tap(self.visit, {"layer": index}, window=window)
            return model.step(x, example, index, tap), (new, tap.kept)

        x = model.init(example)[self.positions]
        x, (cache, kept) = jax.lax.scan(layer, x, jnp.arange(self.program.steps))
        return x, cache, kept

    def visit(self, site: str, x: Array, at: Coordinates) -> tuple[Array, dict[int, Array]]:
        lane, slots = self.lane, dict(enumerate(self.program.slots))
        for number, slot in slots.items():
            if slot.site == site and (slot.run != "donor" or self.donors[number] is not None):
                editor = Editor(
                    self.shared, number, slot, lane.settings[number], lane.index, self.positions
                )
                x = editor(x, at, self.donors[number])
        donating = [
            n
            for n, s in slots.items()
            if s.source and s.run == "donor" and s.source.keep.site == site
        ]
        x = settled(x) if donating else x
        return x, dict.fromkeys(donating, x)


@dataclasses.dataclass(frozen=True)
class _Writer:
    program: Program
    most: int
    shared: Shared
    request: Request
    lane: Lane
    read: Prefill

    def write(self, sample: Any) -> Written:
        def going(state: Any) -> Bool[Array, ""]:
            count, _, _, done = state
            # One scalar for the whole device, so that the loop needs no select on the cache.
            return (count < self.most) & (jax.lax.psum((~done).astype(int), ("row", "sample")) > 0)

        def advance(state: Any) -> Any:
            count, written, own, done = state
            x, own = self._feed(count - 1, written.tokens[count - 1].clip(0), own)
            written, done = self._choose(sample, count, x, written, done)
            return count + 1, written, own, done

        written = Written(jnp.full(self.most, -1), jnp.zeros(self.most))
        written, done = self._choose(sample, jnp.int32(0), self.read.last, written, jnp.bool(False))
        own = {
            name: jnp.zeros((len(x), self.most, *x.shape[2:]), x.dtype)
            for name, x in self.read.cache.items()
        }
        return jax.lax.while_loop(going, advance, (jnp.int32(1), written, own, done))[1]

    def _feed(self, index: Array, token: Array, own: Cache) -> tuple[Array, Cache]:
        """Runs the written token of this index. `own` is the cache of the written tokens."""
        example, put = self.lane.example, jax.lax.dynamic_update_slice_in_dim
        length = example.scored[0] + 1

        def recall(name: str, layer: Array, x: Array) -> Array:
            prompt = _padded(self.read.cache[name][layer], example)
            return put(prompt, put(own[name][layer], x, index, 0), length, 0)

        fed = example._replace(tokens=example.tokens.at[length + index].set(token))
        x, new, _ = self._pass(length + index).layers(fed, recall)
        return x, {name: put(own[name], new[name], index, 1) for name in own}

    def _choose(
        self, sample: Array, index: Array, x: Array, written: Written, done: Array
    ) -> tuple[Written, Array]:
        tap = Tap(self._pass(index).visit, {"layer": jnp.int32(0)})
        output = self.shared.model.read(x, tap)  # type: ignore[attr-defined]
        key = jax.random.key(self.shared.seed)
        for data in (self.lane.index, sample, index):
            key = jax.random.fold_in(key, data)
        token = self.request.sampler(output.logits[0], key)
        tokens = written.tokens.at[index].set(jnp.where(done, -1, token))
        log_probs = written.log_probs.at[index].set(jnp.where(done, 0, output.log_probs[0, token]))
        return Written(tokens, log_probs), done | self.request.stops[token]

    def _pass(self, position: Array) -> _Pass:
        none = [None] * len(self.program.slots)
        return _Pass(self.program, self.shared, self.lane, position[None], none)


def _padded(x: Array, example: Batch) -> Array:
    return jnp.pad(x, ((0, len(example.tokens) - len(x)), (0, 0), (0, 0)))
