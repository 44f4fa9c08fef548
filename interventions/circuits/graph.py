"""The edges of a model: which part's output can reach which part's input directly."""

import dataclasses
import difflib
import fnmatch
import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, Shaped

from interventions.errors import InputError

EMBED, LOGITS = "embed", "logits"
MOST_EDGES = 50_000_000
# A sender and a receiver, as a pair or as "a9.h9->logits". Either may hold the wildcard *.
Edge = tuple[str, str] | str
_ARROW = re.compile(r"->|\N{RIGHTWARDS ARROW}")


@dataclasses.dataclass(frozen=True, eq=False)
class Graph:
    """Every edge of a model, ordered by receiver and then by sender.

    A node is a part, such as a head. It is one sender, and has one or more receivers: the inputs
    that it reads apart, such as a head's query, key and value.

    Attributes:
        senders: Their names.
        receivers: Their names, each with the name of its node.
        depth: For each node, how many parts in a row can come before it.
        sender: Each edge's, by number.
        receiver: The same.
        place: Where each edge lies in the flat array that the model's wiring takes.
        size: The length of that array.
        stage: For each receiver, the step that it belongs to.
    """

    senders: Sequence[str]
    receivers: Mapping[str, str]
    depth: Mapping[str, int]
    sender: Int[np.ndarray, "edge"]
    receiver: Int[np.ndarray, "edge"]
    place: Int[np.ndarray, "edge"]
    size: int
    stage: Int[np.ndarray, "receiver"]

    def __len__(self) -> int:
        return len(self.sender)

    def names(self, edges: Any = ...) -> tuple[Shaped[np.ndarray, "edge"], ...]:
        """Returns the senders and the receivers of all or some edges."""
        senders, receivers = np.array(self.senders), np.array(list(self.receivers))
        return senders[self.sender[edges]], receivers[self.receiver[edges]]

    def spread(self, values: Shaped[np.ndarray, "edge"]) -> Shaped[np.ndarray, "place"]:
        """Lays a value for each edge out as the wiring takes it, with 0 where there is no edge."""
        flat = np.zeros(self.size, values.dtype)
        flat[self.place] = values
        return flat

    def numbers(self, senders: Iterable[str], receivers: Iterable[str]) -> Int[np.ndarray, "edge"]:
        """Returns the number of the edge from each sender to its receiver."""
        pairs = list(zip(map(str, senders), map(str, receivers), strict=True))
        from_, to = self._numbers
        keys = np.array(
            [to[r] * len(from_) + from_[s] if s in from_ and r in to else -1 for s, r in pairs], int
        )
        known = self.receiver.astype(int) * len(from_) + self.sender
        found = np.minimum(np.searchsorted(known, keys), len(self) - 1)
        if len(missing := np.flatnonzero(known[found] != keys)):
            raise InputError(self._why_not(*pairs[missing[0]]))
        return found

    def matching(self, edges: Iterable[Edge]) -> Bool[np.ndarray, "edge"]:
        """Marks the edges that are named, or that match a name with wildcards."""
        marked, plain = np.zeros(len(self), bool), []
        for sender, receiver in map(_parsed, edges):
            if "*" not in sender + receiver:
                plain.append((sender, receiver))
                continue
            from_ = self._matches(sender, self.senders, "sender")
            to = self._matches(receiver, self.receivers, "receiver")
            if not (matched := from_[self.sender] & to[self.receiver]).any():
                raise InputError(
                    f"No edge matches {sender} -> {receiver}: none of those senders feeds any of "
                    "those receivers. An edge runs from an earlier part to a later one."
                )
            marked |= matched
        marked[self.numbers((s for s, _ in plain), (r for _, r in plain))] = True
        return marked

    def between(self, nodes: Iterable[str]) -> Bool[np.ndarray, "edge"]:
        """Marks the edges whose two ends are among some nodes, the embedding and the logits."""
        names = np.array(list(self.depth))
        chosen = np.isin(names, [EMBED, LOGITS])
        for node in nodes:
            chosen |= self._matches(str(node).strip(), self.depth, "node")
        from_ = np.isin(self.senders, names[chosen])
        to = np.isin(list(self.receivers.values()), names[chosen])
        return from_[self.sender] & to[self.receiver]

    @functools.cached_property
    def _numbers(self) -> tuple[dict[str, int], ...]:
        kinds = (self.senders, self.receivers)
        return tuple({name: number for number, name in enumerate(kind)} for kind in kinds)

    def _matches(self, pattern: str, names: Iterable[str], noun: str) -> Bool[np.ndarray, "name"]:
        if not any(found := [fnmatch.fnmatchcase(name, pattern) for name in names]):
            raise InputError(_unknown(pattern, list(names), noun))
        return np.array(found)

    def _why_not(self, sender: str, receiver: str) -> str:
        """Explains why there is no edge between two names."""
        start = f"There is no edge {sender} -> {receiver}."
        if sender not in self.senders:
            if sender in self.receivers:
                return f"{start} {sender} is an input, so it runs backwards. The sender goes first."
            return f"{start} {_unknown(sender, self.senders, 'sender')}"
        if receiver not in self.receivers:
            if inputs := [name for name, node in self.receivers.items() if node == receiver]:
                return f"{start} Say which input of {receiver}: {', '.join(inputs)}."
            if receiver == EMBED:
                return f"{start} It runs backwards: nothing comes before the embedding."
            return f"{start} {_unknown(receiver, list(self.receivers), 'receiver')}"
        node = self.receivers[receiver]
        if self.depth[sender] > self.depth[node]:
            return f"{start} It runs backwards: {node} is computed before {sender}."
        if self.depth[sender] == self.depth[node]:
            return f"{start} The two run side by side, so neither reads the other."
        own = self.names(self.receiver == self._numbers[1][receiver])[0]
        return f"{start} A norm lies between them. {receiver} reads only {', '.join(own)}."


def require_few_edges(count: int) -> None:
    """Refuses a graph that would not fit in memory, before it is built."""
    if count > MOST_EDGES:
        raise InputError(f"This model has about {count:,} edges; the limit is {MOST_EDGES:,}.")


def _parsed(edge: Any) -> tuple[str, str]:
    parts = _ARROW.split(edge) if isinstance(edge, str) else edge
    is_pair = isinstance(parts, list | tuple) and len(parts) == 2
    if not is_pair or not all(isinstance(part, str) for part in parts):
        raise InputError(
            f"An edge is a sender and a receiver, like ('a9.h9', 'logits') or 'a9.h9->logits'; "
            f"not {edge!r:.60}."
        )
    return parts[0].strip(), parts[1].strip()


def _unknown(name: str, names: Sequence[str], noun: str) -> str:
    nearest = difflib.get_close_matches(name.lower(), names, n=1)
    advice = f" Did you mean {nearest[0]!r}?" if nearest else ""
    ends = ", ".join([*names[:2], "...", *names[-3:]])
    return f"This model has no {noun} {name!r}: it has {ends}.{advice}"
