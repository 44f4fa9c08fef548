"""The compiled programs of generation: one reads a prompt, one writes after it, and one records.

All run the model's own `step`, with the same edits as a sweep. The first two give it a window of
positions, and answer `tap.recall` from a cache.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray, PyTree

from interventions.language.records import Recording
from interventions.planning.positions import RAGGED
from interventions.rounding import ceil_div, round_up
from interventions.running.forward import Forward, from_banks
from interventions.running.program import BY_LANE, WHOLE, Kept, Lane, Program, Shared
from interventions.running.scoring import recorded
from interventions.tap import Coordinates, Window

# By the name that the model recalls it under: a value of each token, flattened, at each turn of
# the step and of the loops inside it.
Cache = dict[str, Float[Array, "step *loops position feature"]]
# For each slot, what the run that it reads has kept of its prompt.
Sources = Sequence[Array | None]
# Returns an example with these tokens at these positions.
PutTokens = Callable[[PyTree, Int[Array, "new"], Int[Array, "new"]], PyTree]


class Prefill(NamedTuple):
    """A prompt's keys and values, the carry at its end, and by slot what it gives other runs."""

    cache: Cache
    last: PyTree
    kept: Kept


class Request(NamedTuple):
    """What to write.

    Attributes:
        choose: A pytree that, given the model's output and a key, returns the next token and its
            log-probability.
        stops: The tokens that end a text.
        samples: The numbers of the samples to draw.
    """

    choose: Callable[[PyTree, PRNGKeyArray], tuple[Array, Array]]
    stops: Bool[ArrayLike, "token"]
    samples: Int[ArrayLike, "sample"]


class Written(NamedTuple):
    """Tokens, with -1 after a stop, and their log-probabilities before any temperature."""

    tokens: Int[Array, "*sample written"]
    log_probs: Float[Array, "*sample written"]


@functools.partial(jax.jit, static_argnums=(0, 1))
def prefill(program: Program, size: int, shared: Shared, lanes: Lane, sources: Sources) -> Prefill:
    """Runs the first `size` positions. A slot that reads a run is skipped if its source is None."""

    def run(shared: Shared, own: tuple[Lane, Sources]) -> Prefill:
        lane, sources = own
        forward = _forward(program, shared, lane, jnp.arange(size), sources)
        carry, cache, kept = _run_window(program, forward, lambda name, at, x: _padded(program, x))
        scored = shared.model.scored(lane.example)  # type: ignore[attr-defined]
        return Prefill(cache, jax.tree.map(lambda x: x[scored], carry), kept)

    return program.on_devices(
        jax.vmap(run, (None, 0)), (WHOLE, BY_LANE), BY_LANE, shared, (lanes, sources)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def decode(
    program: Program,
    put_tokens: PutTokens,
    most: int,
    block: int,
    shared: Shared,
    request: Request,
    lanes: Lane,
    prompts: Prefill,
    used: Bool[ArrayLike, "lane"],
) -> Written:
    """Writes up to `most` tokens for each sample of the lanes in use, from their prompt's cache.

    Each round feeds only the sequences that have not stopped, `block` at a time. Every block has
    that one size, so a sequence's rounding does not depend on when the others stop.
    """

    def run(whole: tuple[Shared, Request], own: tuple[Lane, Prefill, Array]) -> Written:
        return _Writer(program, put_tokens, most, block, *whole, *own[:2]).write(own[2])

    return program.on_devices(
        run, (WHOLE, BY_LANE), BY_LANE, (shared, request), (lanes, prompts, used)
    )


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def replay(
    program: Program,
    put_tokens: PutTokens,
    recordings: tuple[Recording, ...],
    shared: Shared,
    lanes: Lane,
    sources: Sources,
    tokens: Int[ArrayLike, "lane sample written"],
) -> dict[str, Array]:
    """Runs each prompt with the tokens that were written after it, and returns its records.

    Only now are the texts' lengths known, which a mean needs, and only here is a last token read.
    """

    def record(shared: Shared, lane: Lane, sources: Sources, tokens: Array) -> dict[str, Array]:
        length = _prompt_length(shared, lane)
        example = put_tokens(lane.example, length + jnp.arange(len(tokens)), tokens.clip(0))
        selections = list(lane.selections)
        for capture in (recording.capture for recording in recordings):
            for axis, number in capture.ragged:
                if shared.model.sites[capture.site].axes[axis] in RAGGED:
                    written = selections[number] < length + (tokens >= 0).sum()
                    selections[number] = jnp.where(written, selections[number], -1)
        lane = lane._replace(example=example, selections=selections)
        captures = dict(enumerate(program.captures))
        forward = _forward(program, shared, lane, jnp.arange(program.positions), sources)
        _, kept = dataclasses.replace(forward, captures=captures).whole(program.steps)
        records = {}
        for recording in recordings:
            values = kept[program.captures.index(recording.capture)]
            values = values if recording.loops else values[0]
            records[recording.name] = recorded(recording, values, selections)
        return records

    def run(shared: Shared, own: tuple[Lane, Sources, Array]) -> dict[str, Array]:
        lanes, sources, tokens = own
        one_sample = functools.partial(jax.vmap(record, (None, 0, 0, 0)), shared, lanes, sources)
        records = jax.lax.map(one_sample, tokens.swapaxes(0, 1))
        return {name: x.swapaxes(0, 1) for name, x in records.items()}

    return program.on_devices(run, (WHOLE, BY_LANE), BY_LANE, shared, (lanes, sources, tokens))


def _forward(
    program: Program,
    shared: Shared,
    lane: Lane,
    positions: Int[Array, "position"],
    sources: Sources,
) -> Forward:
    """Returns a pass that keeps, by slot, what that slot would read of it."""
    slots = dict(enumerate(program.slots))
    captures = {n: s.source.capture for n, s in slots.items() if s.source and s.run != "mean"}
    skipped = [n for n, s in slots.items() if s.run in ("donor", "edited") and sources[n] is None]
    return Forward(program.slots, shared, lane, positions, from_banks(sources), captures, skipped)


def _run_window(
    program: Program, forward: Forward, recall: Callable[[str, Sequence[Array], Array], Array]
) -> tuple[PyTree, Cache, Kept]:
    """Runs every step on a pass's positions. Returns the carry, their cache, and what was kept.

    `recall(name, loop indices, x)` turns a [position, feature] array for those positions into one
    for the whole sequence.
    """
    feature_axes: dict[str, int] = {}

    def recall_flat(name: str, x: Array, at: Coordinates) -> Array:
        feature_axes[name] = x.ndim - 1
        return recall(name, list(at.values()), x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])

    positions: Any = forward.positions
    forward = dataclasses.replace(forward, window=Window(positions, recall_flat, {}))
    carry = jax.tree.map(lambda x: x[positions], forward.shared.model.init(forward.lane.example))
    carry, kept, recalled = forward.steps_recalling(carry, jnp.arange(program.steps))
    cache = {n: x.reshape(*x.shape[: x.ndim - feature_axes[n]], -1) for n, x in recalled.items()}
    return carry, cache, kept


class _State(NamedTuple):
    """One device's sequences, with a lane's samples side by side."""

    written: Written
    cache: dict[str, Float[Array, "sequence step *loops written feature"]]
    done: Bool[Array, "sequence"]


@dataclasses.dataclass(frozen=True)
class _Writer:
    """The decoding of one device's lanes."""

    program: Program
    put_tokens: PutTokens
    most: int
    block: int
    shared: Shared
    request: Request
    lanes: Lane
    prompts: Prefill

    def write(self, used: Bool[Array, "lane"]) -> Written:
        done = jnp.repeat(~used, jnp.size(self.request.samples))
        written = Written(jnp.full((len(done), self.most), -1), jnp.zeros((len(done), self.most)))
        cache = {
            name: jnp.zeros((len(done), *x.shape[1:-2], self.most, x.shape[-1]), x.dtype)
            for name, x in self.prompts.cache.items()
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
            written = jax.tree.map(
                lambda x, y: x.at[rows, at].set(y, mode="drop"),
                state.written,
                Written(token, log_prob),
            )
            cache = {
                name: state.cache[name].at[rows, ..., at - 1, :].set(x[..., 0, :], mode="drop")
                for name, x in new.items()
            }
            done = state.done.at[rows].set(jnp.asarray(self.request.stops)[token], mode="drop")
            return _State(written, state.cache | cache, done)

        return jax.lax.fori_loop(0, ceil_div((~state.done).sum(), size), advance, state)

    def _next(self, index: Array | None, state: _State, row: Array) -> tuple[Array, Array, Cache]:
        """Returns a sequence's next token, its log-probability, and its last token's cache."""
        number, sample = jnp.divmod(row, jnp.size(self.request.samples))
        lane, carry = jax.tree.map(lambda x: x[number], (self.lanes, self.prompts.last))
        length, at = _prompt_length(self.shared, lane), 0 if index is None else index
        position, put = (length + at - 1)[None], jax.lax.dynamic_update_slice_in_dim

        def recall(name: str, loops: Sequence[Array], x: Array) -> Array:
            prompt = _padded(self.program, self.prompts.cache[name][number, *loops])
            return put(prompt, put(state.cache[name][row, *loops], x, at - 1, 0), length, 0)

        if index is not None:
            last = state.written.tokens[row, at - 1].clip(0)
            lane = lane._replace(example=self.put_tokens(lane.example, position, last[None]))
        no_sources = [None] * len(self.program.slots)
        forward, new = _forward(self.program, self.shared, lane, position, no_sources), Cache()
        if index is not None:
            carry, new, _ = _run_window(self.program, forward, recall)
        output = self.shared.model.read(carry, forward.tap(jnp.int32(0)))  # type: ignore[attr-defined]
        key = jax.random.key(self.shared.seed)
        for data in (lane.index, jnp.asarray(self.request.samples)[sample], at):
            key = jax.random.fold_in(key, data)
        return *self.request.choose(output, key), new


def _prompt_length(shared: Shared, lane: Lane) -> Int[Array, ""]:
    return shared.model.scored(lane.example)[0] + 1  # type: ignore[attr-defined]


def _padded(program: Program, x: Float[Array, "some feature"]) -> Float[Array, "position feature"]:
    return jnp.pad(x, ((0, (program.positions or 0) - len(x)), (0, 0)))
