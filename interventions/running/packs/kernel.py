"""The compiled programs of a packed sweep.

A pack lays rows of tokens end to end: first the unedited sequences, then the edited rows in
order of their first step, each from its first changed position. An address is a place in that
line. The program goes step by step, so it fetches each step's weights once, and a row joins
when its step comes.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

from interventions.running.editing import Editor
from interventions.running.forward import Forward
from interventions.running.program import BY_LANE, WHOLE, Lane, Program, Scores, Shared
from interventions.running.scoring import is_sound, measure
from interventions.tap import Coordinates, Window

Banks = dict[str, Array]
# The positions whose outputs a reading holds, unless its rows have long answers.
SCORED_AT_ONCE = 64


class Geometry(NamedTuple):
    """A pack holds `chunks` chunks of `lanes` tiles of `tile` tokens, in at most `rows` rows."""

    tile: int
    lanes: int
    chunks: int
    rows: int

    @property
    def chunk(self) -> int:
        """Tokens that run at once."""
        return self.lanes * self.tile

    @property
    def tokens(self) -> int:
        """Tokens in a full pack."""
        return self.chunks * self.chunk


class Row(NamedTuple):
    """One row. `origin`, `home` and `donors` are the addresses that position 0 would have.

    Attributes:
        start: Its first step.
        first: Its first position. Earlier ones are read from the unedited run, at `home`.
        donors: For each slot, the donor's run.
    """

    lane: Lane
    start: Any
    first: Any
    origin: Any
    home: Any
    donors: Sequence[Any]


class Pack(NamedTuple):
    """The rows, the row that each tile belongs to, and how many chunks each step runs."""

    rows: Row
    tiles: Int[Array, "tile"]
    active: Any


class Reading(NamedTuple):
    """Rows to score. `others` are the places, among these rows, of those to compare with."""

    example: PyTree
    addresses: Int[ArrayLike, "row scored"]
    others: Sequence[Int[ArrayLike, "row"]]


@functools.partial(jax.jit, static_argnums=(0, 1))
def run_pack(program: Program, geometry: Geometry, shared: Shared, pack: Pack) -> PyTree:
    """Returns the carry that leaves the last step, at every address of each device's pack."""

    def run(shared: Shared, pack: Pack) -> PyTree:
        return _Run(program, geometry, shared, pack).run()

    return program.on_devices(run, (WHOLE, BY_LANE), BY_LANE, shared, pack)


@functools.partial(jax.jit, static_argnums=0)
def read_pack(program: Program, model: Any, carry: PyTree, reading: Reading) -> Scores:
    """Scores some rows of each device's pack."""

    def read(model: Any, carry: PyTree, reading: Reading) -> Scores:
        scored = _take(carry, reading.addresses)
        outputs = jax.vmap(functools.partial(program.read, model))(scored, reading.example)

        def score(row: tuple[PyTree, Sequence[Any]]) -> Scores:
            example, places = row
            own, *others = (_take(outputs, place) for place in places)
            return Scores(measure(program.metrics, own, example, *others), {}, is_sound(own))

        rows = reading.example, [jnp.arange(len(reading.addresses)), *reading.others]  # type: ignore[arg-type]
        if program.condense or jnp.size(reading.addresses) <= SCORED_AT_ONCE:
            return jax.vmap(score)(rows)
        # A row at a time, so that long answers' logits are held once, and not once for each use.
        return jax.lax.map(score, rows)

    return program.on_devices(read, (WHOLE, BY_LANE, BY_LANE), BY_LANE, model, carry, reading)


@dataclasses.dataclass(frozen=True)
class _Run:
    """The run of one device's pack."""

    program: Program
    geometry: Geometry
    shared: Shared
    pack: Pack

    def run(self) -> PyTree:
        model: Any = self.shared.model
        active, zero = self.pack.active, jnp.int32(0)
        example = _take(self.pack.rows.lane.example, zero)
        carry = jax.tree.map(self._blank, jax.eval_shape(model.init, example))

        def begin(chunk: Array, carry: PyTree) -> PyTree:
            rows, positions = self._tiles(chunk)
            start = jax.vmap(lambda example, here: _take(model.init(example), here))
            return self._write(carry, chunk, start(rows.lane.example, positions))

        def step(index: Array, state: tuple[PyTree, Banks]) -> tuple[PyTree, Banks]:
            carry, banks = state
            # The last chunk of the step before may hold rows that were not yet due.
            waiting = jnp.where(index > 0, active[index - 1] - 1, 0).clip(0)
            join = functools.partial(self._join, index)
            carry = jax.lax.fori_loop(waiting, active[index], join, carry)
            advance = functools.partial(self._advance, model.focus(index), index)
            return jax.lax.fori_loop(zero, active[index], advance, (carry, banks))

        carry = jax.lax.fori_loop(zero, active[0], begin, carry)
        _, banks = jax.eval_shape(
            lambda carry: self._advance(model, zero, zero, (carry, {})), carry
        )
        state = carry, jax.tree.map(self._blank, banks)
        return jax.lax.fori_loop(zero, jnp.int32(self.program.steps), step, state)[0]

    def _join(self, step: Array, chunk: Array, carry: PyTree) -> PyTree:
        """Gives the rows that have not begun the carry of their unedited run."""
        rows, positions = self._tiles(chunk)
        origins = jnp.where(rows.start >= step, rows.home, rows.origin)
        return self._write(carry, chunk, _take(carry, origins[:, None] + positions))

    def _advance(
        self, model: Any, step: Array, chunk: Array, state: tuple[PyTree, Banks]
    ) -> tuple[PyTree, Banks]:
        """Runs one step on one chunk. A bank holds one value of this step at every address."""
        carry, before = state

        def tile(row: Row, positions: Array, carry: PyTree) -> tuple[PyTree, Banks]:
            banks = dict(before)

            def share(name: str, x: Array) -> Array:
                bank = banks[name] if name in banks else self._blank(x)
                banks[name] = self._write(bank, chunk, jax.lax.all_gather(x, "tile"))
                return banks[name]

            def recall(name: str, x: Array) -> Array:
                seen = jnp.minimum(jnp.arange(self.program.positions), positions[-1])
                origins = jnp.where(seen < row.first, row.home, row.origin)
                return _take(share(f"recalled {name}", x), origins + seen)

            shared_here: Banks = {}

            def read(editor: Editor, x: Array, at: Coordinates) -> Array:
                # A donor is unedited, so its value is the same before the edits as after.
                if (site := editor.slot.site) not in shared_here:
                    shared_here[site] = share(site, x)
                places = editor.inputs.reads[positions]
                return _take(shared_here[site], row.donors[editor.number] + places)

            slots, fusing = self.program.slots, self.program.fusing
            forward = Forward(slots, self.shared, row.lane, positions, read, fusing=fusing)
            tap = forward.tap(step, window=Window(positions, recall))
            return model.step(carry, row.lane.example, step, tap), banks

        rows, positions = self._tiles(chunk)
        size = self.geometry.chunk
        addresses = chunk * size + jnp.arange(size).reshape(positions.shape)
        run = jax.vmap(tile, out_axes=(0, None), axis_name="tile")
        leaving, banks = run(rows, positions, _take(carry, addresses))
        return self._write(carry, chunk, leaving), banks

    def _tiles(self, chunk: Array) -> tuple[Row, Int[Array, "lane tile"]]:
        """Returns the row and the positions of each tile of a chunk."""
        tile, lanes = self.geometry.tile, self.geometry.lanes
        tiles = chunk * lanes + jnp.arange(lanes)
        rows = _take(self.pack.rows, self.pack.tiles[tiles])
        positions = (tiles * tile - rows.origin)[:, None] + jnp.arange(tile)
        return rows, jnp.minimum(positions, (self.program.positions or 1) - 1)

    def _blank(self, like: Any) -> Array:
        return jnp.zeros((self.geometry.tokens, *like.shape[1:]), like.dtype)

    def _write(self, banks: PyTree, chunk: Array, tiles: PyTree) -> PyTree:
        def write(bank: Array, x: Array) -> Array:
            x = x.reshape(-1, *bank.shape[1:])
            return jax.lax.dynamic_update_slice_in_dim(bank, x, chunk * len(x), 0)

        return jax.tree.map(write, banks, tiles)


def _take(tree: PyTree, indices: ArrayLike) -> PyTree:
    return jax.tree.map(lambda x: jnp.take(x, indices, 0, mode="clip"), tree)
