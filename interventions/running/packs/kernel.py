"""The compiled program that runs a pack.

It goes step by step, so that each step's weights are fetched once, and a row joins when its step
comes. Rows see each other through banks. A bank holds one value of the current step at every
address, with the axes [address, *loops inside the step, *rest].
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from interventions.language.records import Capture, Recording
from interventions.rounding import ceil_div
from interventions.running.editing import Editor
from interventions.running.forward import Forward
from interventions.running.packs.pack import (
    Finished,
    Geometry,
    Pack,
    Place,
    Row,
    Turns,
    steps_kept,
    take_rows,
)
from interventions.running.program import BY_LANE, WHOLE, Program, Shared
from interventions.sites import step_axis
from interventions.tap import Coordinates, Tap, Window

Banks = dict[str, Array]


class _State(NamedTuple):
    """What passes from chunk to chunk.

    Attributes:
        carries: The model's carry at every address, twice. Even steps read the first half and
            write the second, and odd steps the reverse, so a row can join from its home.
        live: Banks that a chunk writes and reads within its own turn: keys and values, and each
            site that a donor gives, before any edit.
        edited: By site, values after all edits. Records and later chunks read them.
    """

    carries: PyTree
    live: Banks
    edited: Banks


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_pack(program: Program, geometry: Geometry, shared: Shared, pack: Pack) -> Finished:
    """Runs every step of each device's pack."""

    def run(shared: Shared, pack: Pack) -> Finished:
        return _Run(program, geometry, shared, pack).run()

    return program.on_devices(run, (WHOLE, BY_LANE), BY_LANE, shared, pack)


@dataclasses.dataclass(frozen=True)
class _Run:
    """The run of one device's pack."""

    program: Program
    geometry: Geometry
    shared: Shared
    pack: Pack

    def run(self) -> Finished:
        model: Any = self.shared.model
        program, pack, tokens = self.program, self.pack, self.geometry.tokens

        def begin(chunk: Array, carry: PyTree) -> PyTree:
            rows, positions = self._tiles(chunk)
            start = jax.vmap(lambda example, here: take_rows(model.init(example), here))
            return self._write(carry, chunk, start(rows.lane.example, positions))

        def step(index: Array, both: tuple[_State, Finished]) -> tuple[_State, Finished]:
            state, found = both
            advance = functools.partial(self._advance, model.focus(index), index)
            # The model of an accelerator's time finds this loop by its name.
            with jax.named_scope("running"):
                state = _for_chunks(pack.running, index, advance, state)
            return state, self._collect(index, state, found)

        state = self._blank_state()
        state = state._replace(carries=_for_chunks(pack.running, 0, begin, state.carries))
        both = state, self._blank_collection(state)
        state, found = jax.lax.fori_loop(jnp.int32(0), jnp.int32(program.steps), step, both)
        return found._replace(carry=self._entering(program.steps, state, jnp.arange(tokens)))

    def _advance(self, model: Any, step: Array, chunk: Array, state: _State) -> _State:
        """Runs one step on one chunk. A row that has not begun takes the carry of its home."""
        rows, positions = self._tiles(chunk)
        addresses = jax.vmap(Place.addresses, (0, 0, None))(rows.place, positions, step - 1)
        one_tile = functools.partial(self._advance_tile, model, step, chunk, state)
        run = jax.vmap(one_tile, out_axes=(0, None, 0), axis_name="tile")
        leaving, live, edited = run(rows, positions, self._entering(step, state, addresses))
        carries = self._write(state.carries, chunk + (step + 1) % 2 * self.geometry.chunks, leaving)
        return _State(carries, live, self._write(state.edited, chunk, edited))

    def _entering(self, step: Any, state: _State, addresses: Int[Array, "..."]) -> PyTree:
        """Returns the carry that enters a step, at some addresses."""
        return take_rows(state.carries, step % 2 * self.geometry.tokens + addresses)

    def _advance_tile(
        self,
        model: Any,
        step: Array,
        chunk: Array,
        state: _State,
        row: Row,
        positions: Int[Array, "position"],
        carry: PyTree,
    ) -> tuple[PyTree, Banks, Banks]:
        """Returns a tile's carry, the live banks, and the tile's part of the edited banks."""
        program, live = self.program, dict(state.live)

        def share(name: str, x: Array, at: Coordinates) -> None:
            """Writes the value of all the chunk's tiles, since a row may read one beside it."""
            inner = _inner(at)
            tokens = jax.lax.all_gather(x, "tile").reshape(-1, *[1] * len(inner), *x.shape[1:])
            corner = (chunk * len(tokens), *inner, *[jnp.int32(0)] * (x.ndim - 1))
            live[name] = jax.lax.dynamic_update_slice(live[name], tokens, corner)

        def recall(name: str, x: Array, at: Coordinates) -> Array:
            share(_recalled(name), x, at)
            seen = jnp.minimum(jnp.arange(program.positions), positions[-1])
            return _look_up(live[_recalled(name)], row.place.addresses(seen, step), at)

        def read(editor: Editor, x: Array, at: Coordinates) -> Array:
            site, axis = editor.slot.site, editor.site.axes.index("position")
            # A donor is unedited, so its value is the same before the edits as after.
            if editor.number == self._first_donor_slots.get(site):
                share(site, jnp.moveaxis(x, axis, 0), at)
            bank = (live if editor.slot.run == "donor" else state.edited)[site]
            source: Any = row.sources[editor.number]
            addresses = source.addresses(editor.inputs.reads[positions], step)
            return jnp.moveaxis(_look_up(bank, addresses, at), 0, axis)

        sites = list(state.edited)
        forward = Forward(
            program.slots,
            self.shared,
            row.lane,
            positions,
            read,
            captures=dict(enumerate(map(Capture, sites))),
            fusing=program.fusing,
            window=Window(positions, recall, live),
            read_from=program.read_from,
        )
        tap = forward.tap(step)
        carry = model.step(carry, row.lane.example, step, tap)
        edited = {
            site: jnp.moveaxis(tap.kept[number], self._position_axis(site), 0)
            for number, site in enumerate(sites)
        }
        return carry, live, edited

    def _collect(self, step: Array, state: _State, found: Finished) -> Finished:
        """Adds what records and `by_step` keep of a step, before the next overwrites the banks."""
        steps, captured = self.program.steps, {}
        for recording in self._recordings:
            kept, places = steps_kept(recording, steps), np.full(steps, -1, np.int32)
            places[kept] = np.arange(len(kept))
            capture = functools.partial(self._captured, recording, step, state)
            earlier = found.captured[recording.name]
            captured[recording.name] = self._by_row(capture, earlier, jnp.asarray(places)[step])
        by_step = found.carry_by_step
        if by_step is not None:
            by_step = self._by_row(functools.partial(self._scored, step, state), by_step, step)
        return Finished(None, by_step, captured)

    def _captured(self, recording: Recording, step: Array, state: _State, row: Row) -> Array:
        """Puts together a row's whole activation, and returns what a record keeps of it."""
        site = recording.capture.site
        addresses = row.place.addresses(jnp.arange(self.program.positions), step)
        x = jnp.moveaxis(take_rows(state.edited[site], addresses), 0, self._position_axis(site))
        capture: Any = functools.partial(
            recording.capture, selections=row.lane.selections, model=self.shared.model
        )
        for _ in recording.loops[1:]:
            capture = jax.vmap(capture)
        return capture(x)

    def _scored(self, step: Array, state: _State, row: Row) -> PyTree:
        positions = self.shared.model.scored(row.lane.example)  # type: ignore[attr-defined]
        return self._entering(step + 1, state, row.place.addresses(positions, step))

    def _by_row(self, value_of: Callable[[Row], PyTree], table: PyTree, column: Array) -> PyTree:
        """Fills a column of a table of [row, step, ...], unless the column is -1."""
        geometry = self.geometry
        # A block's whole activations take about as much memory as a chunk's.
        size = min(ceil_div(geometry.chunk, self.program.positions), geometry.rows)

        def block(number: Array, table: PyTree) -> PyTree:
            first = jnp.minimum(number * size, geometry.rows - size)
            values = jax.vmap(value_of)(take_rows(self.pack.rows, first + jnp.arange(size)))

            def write(whole: Array, x: Array) -> Array:
                corner = (first, column, *[jnp.int32(0)] * (x.ndim - 1))
                return jax.lax.dynamic_update_slice(whole, x[:, None], corner)

            return jax.tree.map(write, table, values)

        blocks = jnp.where(column < 0, 0, ceil_div(jnp.asarray(self.pack.used)[0], size))
        return jax.lax.fori_loop(jnp.int32(0), blocks, block, table)

    def _blank_state(self) -> _State:
        """Traces an unedited step, to find the shapes of the carry and of each bank."""
        model, program = self.shared.model, self.program
        read_later = [slot.site for slot in program.slots if slot.run == "edited"]
        read_later += [recording.capture.site for recording in self._recordings]
        depths: dict[str, int] = {}

        def recall(name: str, x: Array, at: Coordinates) -> Array:
            depths[name] = len(_inner(at))
            return x

        def by_token(example: PyTree) -> _State:
            window, step = Window(jnp.arange(program.positions), recall, {}), jnp.int32(0)
            tap = Tap(lambda site, x, at: (x, {site: x}), {step_axis(model.sites): step})
            tap = dataclasses.replace(tap, window=window, watched=program.watched)
            carry = model.step(model.init(example), example, step, tap)
            live, edited = (
                {site: jnp.moveaxis(tap.kept[site], self._position_axis(site), 0) for site in sites}
                for sites in (self._first_donor_slots, read_later)
            )
            live |= {_recalled(n): jnp.moveaxis(x, depths[n], 0) for n, x in tap.recalled.items()}
            return _State(carry, live, edited)

        def blank(like: PyTree, size: int) -> PyTree:
            return jax.tree.map(lambda x: jnp.zeros((size, *x.shape[1:]), x.dtype), like)

        carry, *banks = jax.eval_shape(by_token, take_rows(self.pack.rows.lane.example, 0))
        return _State(blank(carry, 2 * self.geometry.tokens), *blank(banks, self.geometry.tokens))

    def _blank_collection(self, state: _State) -> Finished:
        steps, row = self.program.steps, take_rows(self.pack.rows, 0)

        def table(value_of: Callable[..., PyTree], columns: int) -> PyTree:
            shapes = jax.eval_shape(value_of, jnp.int32(0), state, row)
            size = self.geometry.rows, columns
            return jax.tree.map(lambda x: jnp.zeros((*size, *x.shape), x.dtype), shapes)

        captured = {
            recording.name: table(
                functools.partial(self._captured, recording), len(steps_kept(recording, steps))
            )
            for recording in self._recordings
        }
        return Finished(
            None, table(self._scored, steps) if self.program.by_step else None, captured
        )

    @property
    def _recordings(self) -> list[Recording]:
        """The records of sites within the steps. The others are taken when rows are scored."""
        return [recording for recording in self.program.recordings if recording.loops]

    @property
    def _first_donor_slots(self) -> dict[str, int]:
        """For each site that a donor gives, the first slot that reads one there."""
        slots = reversed(list(enumerate(self.program.slots)))
        return {slot.site: number for number, slot in slots if slot.run == "donor"}

    def _position_axis(self, name: str) -> int:
        """Returns where positions lie in what one step keeps of a site, after any inner loops."""
        site = self.shared.model.sites[name]
        return len(site.loops) - 1 + site.axes.index("position")

    def _tiles(self, chunk: Array) -> tuple[Row, Int[Array, "lane tile"]]:
        """Returns the row and the positions of each tile of a chunk."""
        tile, lanes = self.geometry.tile, self.geometry.lanes
        tiles = chunk * lanes + jnp.arange(lanes)
        rows = take_rows(self.pack.rows, take_rows(self.pack.tiles, tiles))
        positions = (tiles * tile - rows.place.origin)[:, None] + jnp.arange(tile)
        return rows, jnp.minimum(positions, (self.program.positions or 1) - 1)

    def _write(self, banks: PyTree, chunk: Array, tiles: PyTree) -> PyTree:
        def write(bank: Array, x: Array) -> Array:
            x = x.reshape(-1, *bank.shape[1:])
            return jax.lax.dynamic_update_slice_in_dim(bank, x, chunk * len(x), 0)

        return jax.tree.map(write, banks, tiles)


def _for_chunks(turns: Turns, step: Any, body: Callable[[Array, Any], Any], state: Any) -> Any:
    """Runs `state = body(chunk, state)` for each chunk whose turn comes at a step."""
    chunks, count = take_rows(turns, step)
    return jax.lax.fori_loop(0, count, lambda turn, state: body(chunks[turn], state), state)


def _look_up(bank: Array, addresses: Int[Array, "position"], at: Coordinates) -> Array:
    return bank.at[addresses, *_inner(at)].get(mode="clip", wrap_negative_indices=False)


def _inner(at: Coordinates) -> list[Array]:
    """Returns the indices of the loops inside a step."""
    return list(at.values())[1:]


def _recalled(name: str) -> str:
    """Returns the name of the bank of a recalled value, which may share its name with a site."""
    return f"recalled {name}"
