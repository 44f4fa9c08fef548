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

from interventions.rounding import ceil_div, round_up
from interventions.running.forward import Forward, from_banks
from interventions.running.program import BY_LANE, WHOLE, Lane, Program, Shared
from interventions.tap import Window

Cache = dict[str, Float[Array, "layer position kv_head channel"]]


class Prefill(NamedTuple):
    """A prompt's keys and values, the residual at its end, and what it keeps as a donor."""

    cache: Cache
    last: Float[Array, "1 width"]
    kept: dict[int, Array]


class Request(NamedTuple):
    """How to choose tokens, which ones end a text, and the numbers of the samples to draw."""

    sampler: Any
    stops: Bool[ArrayLike, "token"]
    samples: Int[ArrayLike, "sample"]


class Written(NamedTuple):
    """Tokens, with -1 after a stop, and their log-probabilities before any temperature."""

    tokens: Int[Array, "*sample written"]
    log_probs: Float[Array, "*sample written"]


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

    return program.on_devices(
        jax.vmap(run, (None, 0)), (WHOLE, BY_LANE), BY_LANE, shared, (lanes, donors)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def decode(
    program: Program,
    most: int,
    block: int,
    shared: Shared,
    request: Request,
    lanes: Lane,
    read: Prefill,
    used: Bool[ArrayLike, "lane"],
) -> Written:
    """Writes up to `most` tokens for each sample of the lanes in use, from their prompt's cache.

    Each round feeds only the sequences that have not stopped, `block` at a time. Every block has
    that one size, so a sequence's rounding does not depend on when the others stop.
    """

    def run(whole: tuple[Shared, Request], own: tuple[Lane, Prefill, Array]) -> Written:
        return _Writer(program, most, block, *whole, *own[:2]).write(own[2])

    return program.on_devices(
        run, (WHOLE, BY_LANE), BY_LANE, (shared, request), (lanes, read, used)
    )


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One lane's pass over some positions. A slot that needs a donor is skipped without one."""

    program: Program
    shared: Shared
    lane: Lane
    positions: Int[Array, "position"]
    donors: Sequence[Array | None]

    def layers(self, example: Any, recall: Any) -> tuple[Array, Cache, dict[int, Array]]:
        """Returns the last residual, and each layer's new keys, values and kept activations."""
        model = self.shared.model

        def layer(x: Array, index: Array) -> tuple[Array, Any]:
            window = Window(self.positions, lambda n, x, at: recall(n, index, x), {})
            tap = dataclasses.replace(self.forward, window=window).tap(index)
            return model.step(x, example, index, tap), (tap.recalled, tap.kept)

        x = model.init(example)[self.positions]
        x, (cache, kept) = jax.lax.scan(layer, x, jnp.arange(self.program.steps))
        return x, cache, kept

    @property
    def forward(self) -> Forward:
        """It keeps, by slot, what it would give as a donor."""
        slots = self.program.slots
        captures = {
            n: s.source.capture for n, s in enumerate(slots) if s.source and s.run == "donor"
        }
        skipped = [number for number in captures if self.donors[number] is None]
        read = from_banks(self.donors)
        return Forward(slots, self.shared, self.lane, self.positions, read, captures, skipped)


class _State(NamedTuple):
    """One device's sequences, with a lane's samples side by side."""

    written: Written
    cache: dict[str, Float[Array, "sequence layer written kv_head channel"]]
    done: Bool[Array, "sequence"]


@dataclasses.dataclass(frozen=True)
class _Writer:
    program: Program
    most: int
    block: int
    shared: Shared
    request: Request
    lanes: Lane
    read: Prefill

    def write(self, used: Bool[Array, "lane"]) -> Written:
        done = jnp.repeat(~used, jnp.size(self.request.samples))
        written = Written(jnp.full((len(done), self.most), -1), jnp.zeros((len(done), self.most)))
        cache = {
            name: jnp.zeros((len(done), x.shape[1], self.most, *x.shape[3:]), x.dtype)
            for name, x in self.read.cache.items()
        }
        _, state = jax.lax.while_loop(
            lambda at: (at[0] < self.most) & ~at[1].done.all(),
            lambda at: (at[0] + 1, self._round(*at)),
            (jnp.int32(1), self._round(None, _State(written, cache, done))),
        )
        return jax.tree.map(lambda x: x.reshape(len(used), -1, self.most), state.written)

    def _round(self, index: Array | None, state: _State) -> _State:
        """Adds the token of this index to each live sequence. None is the first token."""
        count, at = len(state.done), jnp.int32(0) if index is None else index
        size = min(self.block, count)
        # Places past the live sequences hold `count`, and what is computed for them is dropped.
        (live,) = jnp.nonzero(~state.done, size=round_up(count, size), fill_value=count)

        def advance(number: Array, state: _State) -> _State:
            rows = jax.lax.dynamic_slice_in_dim(live, number * size, size)
            one = functools.partial(self._next, index, state)
            token, log_prob, new = jax.vmap(one)(rows.clip(max=count - 1))
            chosen = Written(token, log_prob)
            return _State(
                jax.tree.map(
                    lambda x, y: x.at[rows, at].set(y, mode="drop"), state.written, chosen
                ),
                state.cache
                | {
                    n: state.cache[n].at[rows, :, at - 1].set(x[:, :, 0], mode="drop")
                    for n, x in new.items()
                },
                state.done.at[rows].set(jnp.asarray(self.request.stops)[token], mode="drop"),
            )

        return jax.lax.fori_loop(0, ceil_div((~state.done).sum(), size), advance, state)

    def _next(self, index: Array | None, state: _State, row: Array) -> tuple[Array, Array, Cache]:
        """Returns a sequence's next token, its log-probability, and its last token's cache."""
        number, sample = jnp.divmod(row, jnp.size(self.request.samples))
        lane = jax.tree.map(lambda x: x[number], self.lanes)
        example, put = lane.example, jax.lax.dynamic_update_slice_in_dim
        length, at = example.scored[0] + 1, 0 if index is None else index
        none = [None] * len(self.program.slots)
        pass_ = _Pass(self.program, self.shared, lane, (length + at - 1)[None], none)

        def recall(name: str, layer: Array, x: Array) -> Array:
            prompt = _padded(self.read.cache[name][number, layer], example)
            return put(prompt, put(state.cache[name][row, layer], x, at - 1, 0), length, 0)

        x, new = self.read.last[number], Cache()
        if index is not None:
            last = state.written.tokens[row, at - 1].clip(0)
            fed = example._replace(tokens=example.tokens.at[length + at - 1].set(last))
            x, new, _ = pass_.layers(fed, recall)
        output = self.shared.model.read(x, pass_.forward.tap(jnp.int32(0)))  # type: ignore[attr-defined]
        key = jax.random.key(self.shared.seed)
        for data in (lane.index, jnp.asarray(self.request.samples)[sample], at):
            key = jax.random.fold_in(key, data)
        token = self.request.sampler(output.logits[0], key)
        return token, output.log_probs[0, token], new


def _padded(x: Array, example: Any) -> Array:
    return jnp.pad(x, ((0, len(example.tokens) - len(x)), (0, 0), (0, 0)))
