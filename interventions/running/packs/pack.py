"""What a pack is: rows of tokens laid end to end. An address is a place in that line.

Unedited sequences and baselines lie whole. An edited row holds only the tokens from its first
changed one, and runs only the steps from its first edited one. For all else it stands for the row
that it starts from, its home. Every row lies after the rows that it reads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Int, PyTree

from interventions.language.records import Recording
from interventions.running.program import Lane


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


class Place(NamedTuple):
    """Where a row's tokens lie.

    Attributes:
        origin: The address that its position 0 would have, if it held that.
        home: The address of position 0 of the whole row that it starts from.
        first: The first position that it holds.
        start: The first step that it runs.
    """

    origin: Any
    home: Any
    first: Any
    start: Any

    def addresses(self, positions: Int[Array, "position"], step: Any) -> Int[Array, "position"]:
        """Returns where its values at these positions are found during a step."""
        is_own = (positions >= self.first) & (step >= self.start)
        return jnp.where(is_own, self.origin, self.home) + positions


class Row(NamedTuple):
    """One row: its edits, its place, and for each slot the place of the run that it reads."""

    lane: Lane
    place: Place
    sources: Sequence[Place | None]


class Turns(NamedTuple):
    """For each step, a list of chunks: the first `length` of `chunks`, in order."""

    chunks: Int[ArrayLike, "step chunk"]
    length: Int[ArrayLike, "step"]


class Pack(NamedTuple):
    """All that one device needs to run some rows.

    Attributes:
        rows: Padded to the geometry's number. `used` says how many are real.
        tiles: The row that each tile belongs to.
        running: The chunks that hold a row which is due at each step.
    """

    rows: Row
    used: Int[ArrayLike, "1"]
    tiles: Int[ArrayLike, "tile"]
    running: Turns


class Finished(NamedTuple):
    """What the run of a pack leaves to be scored.

    Attributes:
        carry: What leaves the last step, at every address.
        carry_by_step: With `by_step`, what leaves each step at each row's scored positions.
        captured: For each record within the steps, each row's values at `steps_kept`.
    """

    carry: PyTree
    carry_by_step: PyTree | None
    captured: dict[str, Array]


def steps_kept(recording: Recording, steps: int) -> list[int]:
    """Returns the steps at which a record's site is captured."""
    picked = recording.loops[0]
    if picked is None or any(axis == 0 for axis, _ in recording.ragged_loops):
        return list(range(steps))
    return sorted({picked} if isinstance(picked, int) else set(picked))


def take_rows(tree: PyTree, indices: ArrayLike) -> PyTree:
    """Indexes the leading axis of every array. An index outside it reads the nearest row."""
    return jax.tree.map(lambda x: jnp.take(x, indices, 0, mode="clip"), tree)
