"""A sweep's examples and donors: sequences, or any pytree of arrays with an example axis."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int, PyTree, Shaped

from interventions.errors import InputError
from interventions.language.by_example import FromField, PerExample, is_traced, owners_of
from interventions.language.each import Each, brief
from interventions.language.edits import Edit
from interventions.language.fields import Fields, fields_of, replace_fields
from interventions.planning.positions import Positions, Sequences
from interventions.sites import Causal, Model
from interventions.store.identity import is_built_in

# What results, tables and summaries call their own columns, apart from a sweep's labels and scores.
_RESERVED = {"example", "condition", "model", "draw", "rank", "present", "done", "row", "position"}
_RESERVED |= {"token", "donor_token", "token_index", "token_id", "text", "length", "stopped"}
# The arguments whose `field` is not replaced by the values that the sweep's own examples have.
_READ_LATER = ("source_position", "donor")


class Examples:
    """The pool: the sweep's examples, followed by its references and donors from other data.

    Attributes:
        count: How many examples the sweep itself has.
        fields: The user's own values for those.
        positions: What resolves positions, if the examples are sequences.
    """

    def __init__(self, model: Model, data: Any, donors: Iterable[Any] = ()) -> None:
        self._model, self.fields = model, fields_of(data)
        # Examples that are a dict of arrays need no fields: `field` reads those arrays.
        self._readable = data if type(data) is dict else self.fields
        self._read: dict[FromField, PerExample] = {}
        self._donors: dict[Any, tuple[Any, Int[np.ndarray, "example"]]] = {}
        self.positions: Positions | None = None
        # The sets that follow the sweep's own examples in the pool, and their places there.
        self._sets: dict[int, tuple[Any, range]] = {}
        if isinstance(model, Causal) != isinstance(data, Sequences):
            wanted = "prompts" if isinstance(model, Causal) else "arrays, such as puzzles"
            advice = " Make them with llm_jax.encode." * isinstance(model, Causal)
            raise InputError(f"This model runs on {wanted}, not on {type(data).__name__}.{advice}")
        if not isinstance(data, Sequences):
            self._pool = self._checked(replace_fields(data, self.fields.for_devices()))
            self.count = _length(self._pool)
            return
        # Sequences are padded together, so all donors must be known from the start.
        others = list({id(d): d for d in donors if isinstance(d, Sequences)}.values())
        for sequences in (data, *others):
            if require_tokens_of := getattr(sequences, "require_tokens_of", None):
                require_tokens_of(model)
        self.positions = Positions([data, *others])
        self.count = first = self.positions.count
        fields = _joined(*(self._fields_in_pool(part, len(part.ids)) for part in (data, *others)))
        self._pool = self._checked(
            replace_fields(data.arrays(self.positions.size, *others), fields)
        )
        for other in others:
            rows = range(first, first + len(other.ids))
            self._sets[id(other)], first = (other, rows), rows.stop

    def values_of(self, given: PerExample) -> PerExample:
        """Reads a `field` from the data, once. Returns a `per_example` as it is."""
        if not isinstance(given, FromField):
            return given
        if given not in self._read:
            self._read[given] = given.read(self._readable)
        return self._read[given]

    def with_values(self, edits: Any) -> Any:
        """Returns edits whose arguments hold the values of the fields that they name.

        Selectors stay as they are, since a donor may have a field of its own to select by.
        """

        def filled(value: Any) -> Any:
            if isinstance(value, Edit):
                return self.with_values(value)
            if isinstance(value, Each) and value.values:
                return dataclasses.replace(value, values=tuple(map(filled, value.values)))
            if type(value) is dict and _names_a_field(value):
                return {name: filled(inner) for name, inner in value.items()}
            if isinstance(value, FromField):
                return self.values_of(value)
            return jax.tree.map(filled, value) if _names_a_field(value) else value

        if not _names_a_field(edits):
            return edits
        if isinstance(edits, list | tuple):
            return [self.with_values(edit) for edit in edits]
        if not isinstance(edits, Edit):
            return edits
        terms = []
        for term in edits.terms:
            given = term.arguments.items()
            arguments = {name: x if name in _READ_LATER else filled(x) for name, x in given}
            terms.append(dataclasses.replace(term, arguments=arguments))
        return dataclasses.replace(edits, terms=tuple(terms))

    def labels(self, taken: Collection[str]) -> dict[str, Shaped[np.ndarray, "example"]]:
        """Returns the fields that are one number or string, to be coordinates of a result.

        One whose name the result already uses, as `taken` says, is named `field_<name>`.
        """
        return {
            f"field_{name}" if name in taken or name in _RESERVED else name: column
            for name, column in self.fields.items()
            if column.ndim == 1 and column.dtype != object
        }

    def take(self, indices: int | slice | Int[np.ndarray, "lane"]) -> PyTree:
        """Returns the examples at these places in the pool."""
        return jax.tree.map(lambda leaf: leaf[indices], self._pool)

    def owners(self) -> Int[np.ndarray, "pool"]:
        """Returns the example whose `per_example` values each one in the pool takes, or -1."""
        return owners_of(self.count, [len(rows) for _, rows in self._sets.values()])

    def donors_apart(self) -> PyTree:
        """Returns the references and donors from other data: the pool without its first `count`."""
        return self.take(np.arange(self.count, _length(self._pool)))

    def rows_of(self, others: Any) -> range:
        """Returns the places in the pool of another set of examples, which joins it if need be."""
        if not self._is_a_set(others):
            raise InputError(f"Expected examples like the sweep's; got {brief(others)}.")
        if id(others) not in self._sets:
            added, first = self._checked(replace_fields(others, Fields())), _length(self._pool)
            added = replace_fields(added, self._fields_in_pool(others, _length(added)))
            ours, theirs = ([x.shape[1:] for x in jax.tree.leaves(t)] for t in (self._pool, added))
            if ours != theirs:
                raise InputError(f"The donors have shapes {theirs}, but the examples have {ours}.")
            self._pool = _joined(self._pool, added)
            # Holding on to the set keeps its id from being reused.
            self._sets[id(others)] = others, range(first, _length(self._pool))
        return self._sets[id(others)][1]

    def donors(self, donor: Any) -> Int[np.ndarray, "example"]:
        """Returns each example's donor as a place in the pool.

        The same argument always gives the same array, so conditions can share their donors' runs.
        """
        key = int(donor) if isinstance(donor, int | np.integer) else ("object", id(donor))
        if key not in self._donors:
            # Holding on to the argument keeps its id from being reused.
            self._donors[key] = donor, self._locate(donor)
        return self._donors[key][1]

    def references(self, reference: Any) -> Int[np.ndarray, "example"]:
        """Returns each example's reference. Unlike a donor it is scored, so it needs the fields."""
        places = self.donors(reference)
        if id(reference) in self._sets and (lacking := self._lacking(reference)):
            raise InputError(
                f"The reference is scored like the data, so it needs the field {lacking[0]!r} "
                "too, with values of the same kind and shape. Add it with with_fields."
            )
        return places

    def others(self, seed: int, sample: int | PerExample) -> Int[np.ndarray, "example"]:
        """Draws the donors of `resample`: for each example, one of the other examples."""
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
        if isinstance(donor, FromField):
            raise InputError(
                f"{donor!r} cannot give a donor, since an index points to another example once "
                "the data is sliced or shuffled. Give the donors' data, or per_example(indices)."
            )
        if isinstance(donor, PerExample):
            if not _is_index(donor := donor.array):
                raise InputError("A donor for each example is an index. Or give the donors' data.")
        elif all(_is_index(x) and getattr(x, "ndim", 0) == 1 for x in (donor, self._pool)):
            raise InputError(
                "The examples are an array of whole numbers, so such a donor may be indices or "
                "other examples. For indices, write per_example(...). For other examples, put "
                "both sets in a dict."
            )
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
        shapes = {jax.tree.structure(replace_fields(x, Fields())) for x in (given, self._pool)}
        return len(shapes) == 1 and not _is_index(given) and not np.isscalar(given)

    def _lacking(self, others: Any) -> list[str]:
        """Returns the fields that the devices get for the sweep's examples, and not for others."""
        theirs = fields_of(others).for_devices()
        return [
            name
            for name, ours in self.fields.for_devices().items()
            if name not in theirs
            or theirs[name].shape[1:] != ours.shape[1:]
            or not np.can_cast(theirs[name].dtype, ours.dtype, "same_kind")
        ]

    def _fields_in_pool(self, examples: Any, count: int) -> Fields:
        """Returns a set's values for each of the sweep's fields, or zeros that nothing reads."""
        theirs, lacking = fields_of(examples), self._lacking(examples)
        # A donor is never scored, but a model of the user's own may read its fields.
        if lacking and not is_built_in(self._model):
            raise InputError(f"The donors lack the field {lacking[0]!r}. Add it with with_fields.")
        return Fields(
            (name, np.zeros((count, *x.shape[1:]), x.dtype) if name in lacking else theirs[name])
            for name, x in self.fields.for_devices().items()
        )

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


def _names_a_field(value: Any) -> bool:
    """Says whether there is a `field` anywhere in an argument, or among an edit's arguments."""
    if isinstance(value, Edit):
        return any(_names_a_field(list(term.arguments.values())) for term in value.terms)
    if isinstance(value, Each):
        return _names_a_field(value.values)
    marks = (x for x in jax.tree.leaves(value) if isinstance(x, Edit | Each | FromField))
    return any(isinstance(mark, FromField) or _names_a_field(mark) for mark in marks)


def _joined(*sets: PyTree) -> PyTree:
    join: Any = jnp.concatenate if is_traced(sets) else np.concatenate
    return jax.tree.map(lambda *parts: join(parts), *sets)


def _length(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def _is_index(value: Any) -> bool:
    """Says whether a donor is given as one example's number, or as a number for each."""
    if not isinstance(value, int | list | range | np.generic | np.ndarray | jax.Array):
        return False
    return (
        not is_traced(value) and (array := np.asarray(value)).dtype.kind in "iu" and array.ndim <= 1
    )
