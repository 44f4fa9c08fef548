"""A circuit: some of the edges of one model."""

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

from interventions.circuits.graph import Edge, Graph
from interventions.circuits.wiring import wiring_of
from interventions.errors import InputError
from interventions.planning.job import check_number
from interventions.store.identity import Identity

FORMAT_VERSION = 1
_MOST_SHOWN = 3


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Circuit:
    """The edges that a run keeps. `|`, `&`, `-` and `~` combine circuits as sets.

    Attributes:
        graph: All the model's edges.
        kept: Marks the circuit's.
        model: The hash of the model that it is for.
        steps: How many steps that model runs.
    """

    graph: Graph
    kept: Bool[np.ndarray, "edge"]
    model: str
    steps: int

    @classmethod
    def of(
        cls, model: Any, edges: Iterable[Edge] | None = None, *, steps: int | None = None
    ) -> Self:
        """Returns the circuit of these edges, or of all.

        An edge is a sender and a receiver, as `("a9.h9", "logits")` or `"a9.h9->logits"`. A `*`
        in either matches any text. `steps` is for HRM and TRM.
        """
        wiring, identity = wiring_of(model, steps), Identity.of(model).hashed()
        graph = wiring.graph
        if edges is None:
            return cls(graph, np.ones(len(graph), bool), identity, wiring.steps)
        kept = graph.matching([edges] if isinstance(edges, str) else edges)
        return cls(graph, kept, identity, wiring.steps)

    @classmethod
    def of_nodes(cls, model: Any, nodes: Iterable[str], *, steps: int | None = None) -> Self:
        """Returns all edges among some nodes, such as "a9.*", the embedding and the logits."""
        whole = cls.of(model, steps=steps)
        return whole._with(whole.graph.between([nodes] if isinstance(nodes, str) else nodes))

    @classmethod
    def top(cls, model: Any, scores: xr.Dataset, count: int, *, signed: bool = False) -> Self:
        """Returns the edges with the largest absolute scores, out of a result of `score_edges`.

        With `signed`, it takes those whose loss moves the objective furthest towards the corrupt
        run's, and so leaves out edges that work against the behaviour.
        """
        whole = cls.scored_in(model, scores)
        check_number("The number of edges", count, 0, scores.sizes["edge"])
        return whole.first(ranked(whole.graph, scores, signed=signed), count)

    @classmethod
    def scored_in(cls, model: Any, scores: xr.Dataset) -> Self:
        """Returns all the edges of a model, after checking that the scores are of that model."""
        if not isinstance(scores, xr.Dataset) or not {"model", "steps"} <= scores.attrs.keys():
            raise InputError(f"Expected the Dataset of score_edges, not {type(scores).__name__}.")
        if scores.attrs["model"] != Identity.of(model).hashed():
            raise InputError(
                "These scores are of another model: its weights or settings differ. Score this "
                "one's edges, or move a circuit over with Circuit.top(other, ...).moved_to(model)."
            )
        return cls.of(model, steps=int(scores.attrs["steps"]))

    @property
    def edges(self) -> list[tuple[str, str]]:
        """The sender and the receiver of each."""
        senders, receivers = self.graph.names(self.kept)
        return list(zip(senders.tolist(), receivers.tolist(), strict=True))

    def first(self, order: Int[np.ndarray, "edge"], count: int) -> Self:
        """Returns the circuit of the first edges of the graph in some order."""
        kept = np.zeros(len(self.graph), bool)
        kept[order[:count]] = True
        return self._with(kept)

    def moved_to(self, model: Any) -> Self:
        """Returns the edges of the same names in another model, such as a later checkpoint."""
        return self.of(model, self.edges, steps=getattr(model, "most_steps", self.steps))

    def require_for(self, model: Any) -> None:
        """Refuses any model but the one that it was made for."""
        if self.model != Identity.of(model).hashed():
            raise InputError(
                "This circuit was made for another model: its weights or settings differ, so the "
                "same names are other parts. To try it here all the same, use moved_to(model)."
            )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a new JSON file."""
        about = {"format_version": FORMAT_VERSION, "model": self.model, "steps": self.steps}
        try:
            with Path(path).expanduser().open("x", encoding="utf-8") as file:
                json.dump(about | {"edges": self.edges}, file)
        except FileExistsError:
            raise InputError(f"{path} already exists. Choose a new file.") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str], model: Any) -> Self:
        """Reads a circuit that was saved for this model."""
        try:
            stored = json.loads(Path(path).expanduser().read_bytes())
            version = stored["format_version"]
            if version == FORMAT_VERSION:
                theirs, steps, edges = stored["model"], stored["steps"], list(stored["edges"])
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError, RecursionError):
            raise InputError(f"{path} is damaged, or is not a file of Circuit.save.") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version!r:.20}. Upgrade scanlens.")
        if theirs != Identity.of(model).hashed():
            raise InputError(
                f"{path} was made for another model: its weights or settings differ. Load it with "
                "that model. To try it on this one all the same, then use moved_to(model)."
            )
        return cls.of(model, edges, steps=steps)

    def __len__(self) -> int:
        return int(self.kept.sum())

    def __invert__(self) -> Self:
        return self._with(~self.kept)

    def __or__(self, other: "Circuit") -> Self:
        return self._with(self.kept | self._edges_of(other))

    def __and__(self, other: "Circuit") -> Self:
        return self._with(self.kept & self._edges_of(other))

    def __sub__(self, other: "Circuit") -> Self:
        return self._with(self.kept & ~self._edges_of(other))

    def __repr__(self) -> str:
        first = self.graph.names(np.flatnonzero(self.kept)[:_MOST_SHOWN])
        shown = "".join(f", {sender}->{receiver}" for sender, receiver in zip(*first, strict=True))
        more = ", ..." if len(self) > _MOST_SHOWN else ""
        return f"Circuit({len(self):,} of {len(self.graph):,} edges{shown}{more})"

    def _with(self, kept: Bool[np.ndarray, "edge"]) -> Self:
        return dataclasses.replace(self, kept=kept)

    def _edges_of(self, other: Any) -> Bool[np.ndarray, "edge"]:
        if not isinstance(other, Circuit) or (other.model, other.steps) != (self.model, self.steps):
            raise InputError("A circuit combines only with another of the same model and steps.")
        return other.kept


def ranked(graph: Graph, scores: xr.Dataset, *, signed: bool) -> Int[np.ndarray, "edge"]:
    """Returns the graph's edges, the most important first. Those without a score come last."""
    given = scores.score.values.astype(float)
    if not np.isfinite(given).all():
        raise InputError("Some of these scores are NaN or infinite, so they cannot be ranked.")
    importance: Float[np.ndarray, "edge"] = np.full(len(graph), -np.inf)
    towards_corrupt = np.sign(float((scores.empty - scores.full).mean()))
    importance[graph.numbers(scores.sender.values, scores.receiver.values)] = (
        towards_corrupt * given if signed else abs(given)
    )
    return np.argsort(-importance, kind="stable")
