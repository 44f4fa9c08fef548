"""Positions in sequences of mixed lengths: a selector is resolved for each sequence."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Int, PyTree

from interventions.errors import InputError
from interventions.language.by_example import FromField, PerExample
from interventions.language.each import Label, brief
from interventions.language.fields import fields_of
from interventions.rounding import round_up
from interventions.store.corrections import FIRST_TOKEN

# The axes that run along a sequence.
RAGGED = ("position", "key")
# The axis of a readout: the prompt's last position, and then those of any continuation.
SCORED = "scored"
# The selectors that are text and mean the same in all data. Any other text names a position.
STRETCHES = ("all", "prompt", "continuation", "after_first")
# Lengths are rounded up, so that similar data shares a compiled program.
_ROUND_TO = 8
_MOST_LISTED = 10
_COLLECTIONS = (list, tuple, range, set)


@runtime_checkable
class Sequences(Protocol):
    """Examples for a causal model: each is a prompt, perhaps followed by a continuation.

    More members are optional. `fields` holds the user's own values, `named(text)` returns the
    selector that a position's name stands for, and `require_tokens_of(model)` refuses a model
    that would read their tokens as other text.
    """

    @property
    def ids(self) -> Sequence[Sequence[int]]:
        """Each prompt's tokens. Numbered positions count in these."""

    @property
    def extents(self) -> Int[np.ndarray, "example"]:
        """Each length, with the continuation."""

    def arrays(self, size: int, *others: Any) -> PyTree:
        """Returns these examples and then the others, padded on the right to `size` positions."""

    def __getitem__(self, example: int) -> "Sequences":
        """Returns a set of one."""

    def show(self, example: int) -> str:
        """Returns a prompt's tokens, for a message."""


class Absent(list[int]):
    """No positions, with the reason. A selector returns it for a sequence that lacks its target.

    That is an error only if the sweep needs the position there.
    """

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


class Selection(NamedTuple):
    """A selector's positions in each sequence of the pool.

    Attributes:
        indices: The positions in the selector's order, padded with -1.
        found: Whether each sequence has them.
        mask: The same positions as booleans.
        label: How results show the selector.
        anchored: Whether it means the same token in sequences of different lengths.
        reasons: Why it is not found, for those sequences where the selector says.
        by_example: Whether each example has a selector of its own.
    """

    indices: Int[np.ndarray, "sequence selected"]
    found: Bool[np.ndarray, "sequence"]
    mask: Bool[np.ndarray, "sequence position"]
    label: Label
    anchored: bool
    reasons: Mapping[int, str]
    by_example: bool = False


class _Resolved(NamedTuple):
    """A selector's positions in each sequence, none if it lacks any. See `Selection`."""

    rows: list[list[int]]
    label: Label
    anchored: bool


def selection_of(rows: Sequence[Any], size: int, label: Label, anchored: bool) -> Selection:
    """Returns the selection of these indices in each sequence, along an axis of `size` places."""
    indices = np.full((len(rows), max(1, *map(len, rows))), -1, np.int32)
    mask = np.zeros((len(rows), size), bool)
    for number, row in enumerate(rows):
        indices[number, : len(row)], mask[number, row] = row, True
    reasons = {number: row.reason for number, row in enumerate(rows) if isinstance(row, Absent)}
    return Selection(indices, indices[:, 0] >= 0, mask, label, anchored, reasons)


def is_found_by_example(selector: Any) -> bool:
    """Says whether a selector is looked up in each example, and so has no numbers of its own."""
    is_a_name = isinstance(selector, str) and selector not in STRETCHES
    return is_a_name or callable(selector) or isinstance(selector, PerExample)


def names_first_token(selector: Any) -> bool:
    """Says whether a selector asks for position 0 by its number."""
    if isinstance(selector, np.ndarray | np.generic):
        selector = selector.tolist()
    if isinstance(selector, _COLLECTIONS):
        return any(map(names_first_token, selector))
    return (selector.start if isinstance(selector, slice) else selector) == 0


class Positions:
    """Resolves selectors in a pool: the sweep's examples, then each set of donors.

    Attributes:
        count: How many examples the sweep itself has.
        lengths: Of each prompt in the pool. `extents` counts the continuation too.
        size: The length that all are padded to.
        corrections: The fixes in `store/corrections` that changed what these selections mean.
    """

    def __init__(self, sets: Sequence[Sequences]) -> None:
        self._sets = sets
        self._ids = [ids for sequences in sets for ids in sequences.ids]
        self.count = len(sets[0].ids)
        self.lengths = np.array([len(ids) for ids in self._ids])
        self.extents = np.concatenate([sequences.extents for sequences in sets])
        self.size = round_up(int(self.extents.max()), _ROUND_TO)
        self.corrections: set[str] = set()
        self._cache: dict[Any, tuple[Any, Any]] = {}

    def select(
        self, selector: Any, *, swept: bool = False, argument: str = "position"
    ) -> Selection:
        """Resolves a selector. Only a swept index may be missing from some of the examples."""
        selection = self._selection(selector, argument)
        found = selection.found[: self.count]
        if not (found.any() if swept and isinstance(selection.label, int) else found.all()):
            self._refuse(selection, int(found.argmin()), argument)
        return selection

    def for_mean(self, selector: Any) -> Selection:
        """Resolves a selector whose tokens are averaged. The first token counts only if named.

        Its activations are often a hundred times as large as any other's. A selection that holds
        nothing else keeps it.
        """
        whole = self.select(selector)
        if names_first_token(selector) or not (whole.mask[:, 0] & (whole.mask.sum(1) > 1)).any():
            return whole
        self.corrections.add(FIRST_TOKEN)
        if (key := ("mean", id(whole))) not in self._cache:
            rows = [row[row > 0] if (row > 0).any() else row[row == 0] for row in whole.indices]
            self._cache[key] = None, selection_of(rows, self.size, whole.label, whole.anchored)
        return self._cache[key][1]

    def label(self, selector: Any, argument: str) -> Label:
        """Returns a selection as results show it."""
        return self._selection(selector, argument).label

    def align(
        self, selection: Selection, source: Any, donors: Int[np.ndarray, "example"]
    ) -> Int[np.ndarray, "example position"] | None:
        """Returns the donor's position to read for each position; None if they are the same.

        Args:
            selection: The positions that a patch writes.
            source: The selector of those that it reads. None means `selection`, in the donor.
            donors: Each example's donor, as a place in the pool.
        """
        ours = slice(self.count)
        if source is None:
            unequal = self.lengths[donors] != self.lengths[ours]
            # Another of the sweep's examples says for itself where the selection is.
            unequal &= (donors >= self.count) | (not selection.by_example)
            if unequal.any() and not selection.anchored:
                self._refuse_unequal(int(unequal.argmax()), donors)
        theirs = selection if source is None else self._selection(source, "source_position")
        if (key := ("align", id(selection), id(theirs), id(donors))) not in self._cache:
            self._cache[key] = donors, self._align(selection, theirs, donors, source is not None)
        return self._cache[key][1]

    def same_tokens(
        self, ours: Int[np.ndarray, "pair"], theirs: Int[np.ndarray, "pair"]
    ) -> Bool[np.ndarray, "pair position"]:
        """Marks where the prompts of two sequences of the pool have the same token."""
        return (self._padded_ids[ours] == self._padded_ids[theirs]) & (self._padded_ids[ours] >= 0)

    @functools.cached_property
    def _padded_ids(self) -> Int[np.ndarray, "sequence position"]:
        return np.array([[*ids, *[-1] * (self.size - len(ids))] for ids in self._ids], np.int32)

    def _align(
        self, ours: Selection, theirs: Selection, donors: np.ndarray, explicit: bool
    ) -> Int[np.ndarray, "example position"] | None:
        identity = np.arange(self.size, dtype=np.int32)
        sources = np.tile(identity, (self.count, 1))
        for example in np.flatnonzero(ours.found[: self.count]).tolist():
            if not theirs.found[donor := donors[example]]:
                self._refuse(theirs, donor, "source_position" if explicit else "position")
            write, read = (i[i >= 0] for i in (ours.indices[example], theirs.indices[donor]))
            if len(read) != len(write) and not (explicit and len(read) == 1):
                raise InputError(
                    f"position={ours.label!r} selects {len(write)} tokens of example {example} but "
                    f"{len(read)} of its donor, counting any that follow the prompt. Select as "
                    f"many in each, such as position='prompt', or the last token of a name, as in "
                    f"'subject.last'.\n{self._both(example, donor)}"
                )
            sources[example, write] = read
        return None if (sources == identity).all() else sources

    def _selection(self, selector: Any, argument: str) -> Selection:
        plain = selector is None or type(selector) in (int, str, range, slice)
        if (key := repr(selector) if plain else id(selector)) not in self._cache:
            rows, label, anchored = self._resolve(selector, argument)
            # Holding on to the selector keeps its id from being reused.
            selection = selection_of(rows, self.size, label, anchored)
            by_example = isinstance(selector, PerExample)
            self._cache[key] = selector, selection._replace(by_example=by_example)
        return self._cache[key][1]

    def _resolve(self, selector: Any, argument: str) -> _Resolved:
        lengths, extents = self.lengths.tolist(), self.extents.tolist()
        if isinstance(selector, np.ndarray | np.generic):
            selector = selector.tolist()
        match selector:
            case None | "all":
                return _Resolved([list(range(extent)) for extent in extents], "all", False)
            case "prompt":
                return _Resolved([list(range(length)) for length in lengths], selector, False)
            case "continuation":
                rows = [list(range(*ends)) for ends in zip(lengths, extents, strict=True)]
                return _Resolved(rows, selector, True)
            case "after_first":
                return _Resolved([list(range(1, extent)) for extent in extents], selector, False)
            case str() if named := getattr(self._sets[0], "named", None):
                return self._resolve_function(named(selector), argument)
            case PerExample():
                return self._resolve_per_example(selector, argument)
            case int() if not isinstance(selector, bool):
                return _Resolved([_within([selector], n) for n in lengths], selector, selector < 0)
            case slice(start=start, stop=stop, step=step):
                reach = max(abs(start or 0), abs(stop or 0))
                rows = [list(range(n)[selector]) if reach <= n else [] for n in lengths]
                ends = (start, stop) if step is None else (start, stop, step)
                label = ":".join("" if end is None else str(end) for end in ends)
                return _Resolved(rows, label, (start or 0) < 0 and (stop or -1) < 0)
            case list() | tuple() | range() | set() if 0 < len(selector) <= 2 * self.size:
                return self._resolve_list(selector, argument)
            case _ if callable(selector):
                return self._resolve_function(selector, argument)
        raise InputError(
            f"{argument}={selector!r} is not a selection in these prompts. Give an index from "
            "either end, a slice, holding(text), a position's name, a list of those, 'prompt', "
            "'continuation', 'after_first' or each."
        )

    def _resolve_list(self, selector: Any, argument: str) -> _Resolved:
        """Resolves several selectors together. A sequence that lacks one of them has none."""
        if any(isinstance(x, _COLLECTIONS) or np.ndim(x) for x in selector):
            raise InputError(
                f"{argument}={brief(selector)} is a list of lists. A flat list selects its members "
                "in every prompt. For other positions in each prompt, write per_example([...]); "
                "for a condition of each list, each([...])."
            )
        members = sorted(selector) if isinstance(selector, set) else selector
        parts, labels, anchors = zip(*(self._resolve(x, argument) for x in members), strict=True)
        rows = [
            [*itertools.chain(*found)] if all(found) else min(found, key=len)
            for found in zip(*parts, strict=True)
        ]
        label = labels[0] if len(labels) == 1 else " ".join(map(str, labels))
        return _Resolved(rows, label, all(anchors))

    def _resolve_function(self, selector: Callable[[Any], Any], argument: str) -> _Resolved:
        """Resolves a function that takes a set of sequences, and returns each one's indices."""
        found = [
            [row if isinstance(row, Absent) else np.ravel(row).tolist() for row in selector(part)]
            for part in self._sets
        ]
        rows = list(itertools.chain(*found))
        whole = all(type(index) is int for row in rows for index in row)
        if not whole or list(map(len, found)) != [len(part.ids) for part in self._sets]:
            raise InputError(f"{argument}={selector!r} must give each prompt's indices.")
        rows = list(map(_within, rows, self.lengths.tolist()))
        return _Resolved(rows, getattr(selector, "__name__", str(selector)), True)

    def _resolve_per_example(self, selector: PerExample, argument: str) -> _Resolved:
        """Resolves each example's own selector in it.

        A donor from other data uses its own value of a field, or else its example's selector.
        """
        rows, anchors, ours = list[list[int]](), list[bool](), selector
        if isinstance(selector, FromField):
            ours = selector.read(fields_of(self._sets[0]))
        ours.require(self.count, argument)
        for sequences in self._sets:
            values, fields = ours.values, fields_of(sequences)
            if isinstance(selector, FromField) and selector.name in fields:
                values = selector.read(fields).values
            if len(values) != len(sequences.ids):
                rows += [[]] * len(sequences.ids)
                continue
            for number, own in enumerate(values):
                alone = Positions([sequences[number]])._resolve(own, argument)
                rows += alone.rows
                anchors.append(alone.anchored)
        return _Resolved(rows, selector.name, all(anchors))

    def _refuse(self, selection: Selection, sequence: int, argument: str) -> None:
        whose, others = f"example {sequence}", ""
        if sequence >= self.count:
            whose = f"a donor (number {self._locate(sequence)[1]})"
        elif len(lacking := np.flatnonzero(~selection.found[: self.count])[1:]):
            listed = ", ".join(map(str, lacking[:_MOST_LISTED]))
            more = f" and {len(lacking) - _MOST_LISTED:,} more" * (len(lacking) > _MOST_LISTED)
            others = f"\nNor is it in example{'s' * (len(lacking) > 1)} {listed}{more}."
        reason = f"\n{selection.reasons[sequence]}" if sequence in selection.reasons else ""
        raise InputError(
            f"{argument}={selection.label!r} is not in {whose}, whose "
            f"{self.lengths[sequence]} tokens are:\n  {self._show(sequence)}{reason}{others}"
        )

    def _refuse_unequal(self, example: int, donors: Int[np.ndarray, "example"]) -> None:
        ours, theirs = (self._ids[i][::-1] for i in (example, donors[example]))
        tail = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 1)
        raise InputError(
            f"Example {example} has {len(ours)} tokens and its donor has {len(theirs)}, so the "
            f"same position is not the same place in both.\n{self._both(example, donors[example])}"
            "\nTo align them, reword one until the lengths match; or count positions from the "
            f"end, such as the last {max(tail, 1)} (--last); or choose them by text."
        )

    def _both(self, example: int, donor: int) -> str:
        return f"  example: {self._show(example)}\n  donor:   {self._show(donor)}"

    def _show(self, sequence: int) -> str:
        sequences, number = self._locate(sequence)
        return sequences.show(number)

    def _locate(self, sequence: int) -> tuple[Sequences, int]:
        """Returns the set that holds a sequence of the pool, and its number there."""
        for sequences in self._sets:
            if sequence < len(sequences.ids):
                break
            sequence -= len(sequences.ids)
        return sequences, sequence


def _within(indices: list[int], length: int) -> list[int]:
    """Counts indices from the start. Returns none unless all lie in a sequence of this length."""
    if not indices:
        return indices
    inside = all(-length <= index < length for index in indices)
    return [index % length for index in indices] if inside else []
