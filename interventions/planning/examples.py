"""A sweep's examples and donors: sequences, or any pytree of arrays with an example axis."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PyTree

from interventions.errors import InputError
from interventions.language.by_example import PerExample, is_traced, owners_of
from interventions.language.each import brief
from interventions.planning.positions import Positions, Sequences
from interventions.sites import Causal, Model


class Examples:
    """The sweep's examples, followed by any others that edits name as donors."""

    def __init__(self, model: Model, data: Any, donors: Iterable[Any] = ()) -> None:
        self._model = model
        self._donors: dict[Any, tuple[Any, Int[np.ndarray, "example"]]] = {}
        self.positions: Positions | None = None
        # The sets that follow the sweep's own examples in the pool, and their places there.
        self._sets: dict[int, tuple[Any, range]] = {}
        if isinstance(model, Causal) != isinstance(data, Sequences):
            wanted = "prompts" if isinstance(model, Causal) else "arrays, such as puzzles"
            advice = " Make them with llm_jax.encode." * isinstance(model, Causal)
            raise InputError(f"This model runs on {wanted}, not on {type(data).__name__}.{advice}")
        if not isinstance(data, Sequences):
            self._pool = self._checked(data)
            self.count = _length(self._pool)
            return
        # Sequences are padded together, so all donors must be known from the start.
        others = list({id(d): d for d in donors if isinstance(d, Sequences)}.values())
        self.positions = Positions([data, *others])
        self.count = first = self.positions.count
        self._pool = self._checked(data.arrays(self.positions.size, *others))
        for other in others:
            self._sets[id(other)] = other, range(first, first := first + len(other.ids))

    def take(self, indices: int | slice | Int[np.ndarray, "lane"]) -> PyTree:
        """Returns the examples at these places in the pool."""
        return jax.tree.map(lambda leaf: leaf[indices], self._pool)

    def owners(self) -> Int[np.ndarray, "pool"]:
        """Returns the example whose `per_example` values each one in the pool takes, or -1."""
        return owners_of(self.count, [len(rows) for _, rows in self._sets.values()])

    def donors_apart(self) -> PyTree:
        """Returns the pool without the sweep's own examples."""
        return self.take(np.arange(self.count, _length(self._pool)))

    def rows_of(self, others: Any) -> range:
        """Returns the places in the pool of another set of examples, which joins it if need be."""
        if not self._is_a_set(others):
            raise InputError(f"Expected examples like the sweep's; got {brief(others)}.")
        if id(others) not in self._sets:
            added, first = self._checked(others), _length(self._pool)
            ours, theirs = ([x.shape[1:] for x in jax.tree.leaves(t)] for t in (self._pool, added))
            if ours != theirs:
                raise InputError(f"The donors have shapes {theirs}, but the examples have {ours}.")
            join: Any = jnp.concatenate if is_traced([self._pool, added]) else np.concatenate
            self._pool = jax.tree.map(lambda *parts: join(parts), self._pool, added)
            # Holding on to the set keeps its id from being reused.
            self._sets[id(others)] = others, range(first, _length(self._pool))
        return self._sets[id(others)][1]

    def donors(self, donor: Any) -> Int[np.ndarray, "example"]:
        """Returns each example's donor as a place in the pool; one array for one argument."""
        key = int(donor) if isinstance(donor, int | np.integer) else ("object", id(donor))
        if key not in self._donors:
            # Holding on to the argument keeps its id from being reused.
            self._donors[key] = donor, self._locate(donor)
        return self._donors[key][1]

    def others(self, seed: int, sample: int | PerExample) -> Int[np.ndarray, "example"]:
        """Draws, for each example, one of the other examples."""
        if self.count < 2:
            raise InputError("resample needs at least two examples.")
        if (key := ("sample", seed, sample)) not in self._donors:
            if isinstance(sample, PerExample):
                drawn = np.array([self.others(seed, own)[i] for i, own in enumerate(sample.values)])
            else:
                offsets = np.random.default_rng([seed, sample]).integers(1, self.count, self.count)
                drawn = (np.arange(self.count) + offsets) % self.count
            self._donors[key] = None, drawn
        return self._donors[key][1]

    def _locate(self, donor: Any) -> Int[np.ndarray, "example"]:
        if donor is None:
            return np.arange(self.count)
        if isinstance(donor, PerExample) and not _is_index(donor := donor.array):
            raise InputError("A donor for each example is an index. Or give the donors' data.")
        if self._is_a_set(donor):
            rows = self.rows_of(donor)
            if len(rows) not in (1, self.count):
                raise InputError(f"There are {len(rows)} donors for {self.count} examples.")
            return np.broadcast_to(np.array(rows), self.count)
        if not _is_index(donor):
            raise InputError(f"A donor is an index, or examples like the sweep's; got {donor!r}.")
        indices = np.asarray(donor).astype(int)
        if indices.shape not in ((), (self.count,)):
            raise InputError(f"There are {len(indices)} donors for {self.count} examples.")
        if len(bad := indices[(indices < -self.count) | (indices >= self.count)]):
            raise InputError(f"donor={bad[0]} is outside the examples, 0 to {self.count - 1}.")
        return np.broadcast_to(indices % self.count, self.count)

    def _is_a_set(self, given: Any) -> bool:
        if self.positions:
            return id(given) in self._sets
        like_ours = len({jax.tree.structure(tree) for tree in (given, self._pool)}) == 1
        return like_ours and not _is_index(given) and not np.isscalar(given)

    def _checked(self, data: PyTree) -> PyTree:
        data = jax.tree.map(lambda x: x if is_traced(x) else np.asarray(x), data)
        leaves = jax.tree.leaves(data)
        if strange := [leaf for leaf in leaves if leaf.dtype.kind in "OSU"]:
            raise InputError(
                f"Examples are arrays of numbers, not {brief(strange[0].ravel().tolist())}. "
                "Read a file of puzzles with hrm_jax.sudoku.read or hrm_jax.maze.read."
            )
        if len({leaf.shape[:1] for leaf in leaves}) != 1 or not leaves[0].ndim:
            raise InputError(
                "Examples must be arrays that share a leading example axis; "
                f"got shapes {[leaf.shape for leaf in leaves[:8]]}."
            )
        if not _length(data):
            raise InputError("There are no examples.")
        if not is_traced(data) and (check := getattr(self._model, "check", None)):
            check(data)
        return data


def _length(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def _is_index(value: Any) -> bool:
    """Says whether a donor is given as one example's number, or as a number for each."""
    if not isinstance(value, int | list | range | np.generic | np.ndarray | jax.Array):
        return False
    return (
        not is_traced(value) and (array := np.asarray(value)).dtype.kind in "iu" and array.ndim <= 1
    )
