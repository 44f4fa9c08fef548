"""What a model provides so that the engine can work on its edges.

To cut an edge is to give its receiver the sender's *source* in place of its output in this run. The
source is the output in the corrupt run, or a mean. A row holds one or more pairs, each in a slot.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol, TypeAlias

import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from interventions.circuits.graph import Graph
from interventions.errors import InputError
from interventions.sites import require_model
from interventions.store.identity import is_built_in

Objective = Callable[[Any, Any], Float[Array, ""]]
# What the readout gets, with the leading axes [row, slot].
Final: TypeAlias = PyTree


class Layout(Protocol):
    """Pairs laid out in rows of one shape.

    Attributes:
        groups: The pairs in each row.
        keys: For each pair, what the model reads of its clean and of its corrupt example.
        tokens: How many positions of a row are computed in every run.
    """

    groups: Sequence[Int[np.ndarray, "slot"]]
    keys: Sequence[Sequence[bytes]]
    tokens: int

    def row(self, number: int) -> PyTree:
        """Returns the arrays of one row."""

    def row_bytes(self, points: int) -> int:
        """Returns about how much memory a row needs, with gradients at so many points."""


class Wiring(Hashable, Protocol):
    """A model's forward pass with its edges apart. It holds no weights, and compares by value.

    `rows` has a leading row axis. The sources are a pytree with the attribute `final`, which is
    what the readout gets when every edge is cut.
    """

    @property
    def steps(self) -> int:
        """How many steps it runs."""

    @property
    def graph(self) -> Graph:
        """The edges."""

    def layout(self, clean: PyTree, corrupt: PyTree | None) -> Layout:
        """Lays out pairs, or examples whose sources will be means."""

    def totals(self, model: Any, rows: PyTree, weights: Float[Array, "row"]) -> tuple[Any, Any]:
        """Returns the sums of the senders' outputs, and how many values each is of."""

    def sources(self, model: Any, rows: PyTree, means: PyTree | None) -> Any:
        """Returns what cut edges carry, and all else that the runs of these rows share."""

    def unedited(self, model: Any, rows: PyTree, sources: Any) -> Final:
        """Runs the clean examples."""

    def run(self, model: Any, rows: PyTree, sources: Any, cut: Float[Array, "place"]) -> Final:
        """Runs them with each edge cut by its share, from 0 to 1. It can be differentiated."""

    def gradient_scores(
        self, model: Any, rows: PyTree, sources: Any, total: Callable[[Final], Array], points: int
    ) -> tuple[Float[Array, "place"], Final]:
        """Estimates what cutting each edge alone does to `total`. Also returns the clean run."""

    def trace(self, model: Any, rows: PyTree, sources: Any) -> Any:
        """Returns what `cut_each` needs of the clean run of one row."""

    def cut_each(
        self,
        model: Any,
        rows: PyTree,
        trace: Any,
        stage: Int[Array, ""],
        places: Int[Array, "edge"],
    ) -> Final:
        """Runs one row once for each of some edges of one stage, with that edge alone cut.

        The place -1 cuts nothing. The result has the edges in place of its rows.
        """

    def read(self, model: Any, final: PyTree) -> PyTree:
        """Returns the model's output for one slot."""

    def score(self, model: Any, final: PyTree, example: PyTree, objective: Objective) -> Array:
        """Returns the objective of one slot, with no more of the output than that needs."""

    def kl(self, output: PyTree, unedited: PyTree) -> Float[Array, ""]:
        """Returns the divergence of one slot's output from the unedited one, in nats."""


@functools.singledispatch
def make_wiring(model: Any, steps: int | None) -> Wiring:
    """Returns a model's wiring. A package of models registers its own."""
    raise InputError(
        f"A {type(model).__name__} has no graph of edges. Decoders, HRM and TRM have one. For "
        "other models, patch their parts with sweep or attribute."
    )


def wiring_of(model: Any, steps: int | None = None) -> Wiring:
    """Returns the wiring of a model that runs only our own code."""
    require_model(model)
    wiring = make_wiring(model, steps)
    if not is_built_in(model):
        raise InputError(
            "This model is a subclass, or has had a part replaced. Edges are computed by a forward "
            "pass of their own, which would ignore that change. Use sweep or attribute."
        )
    return wiring
