"""What the engine asks of a model, and the table of places where it can be edited."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

from jaxtyping import Array, Int, PyTree

from interventions.tap import Tap


@dataclasses.dataclass(frozen=True)
class State:
    """One part of the carry, named by the sites where it enters and leaves a step."""

    entry: str
    exit: str


@dataclasses.dataclass(frozen=True)
class Site:
    """A place in a model.

    Attributes:
        loops: The loops around it, outermost first: "step", then each `tap.scan`.
            Empty for a site in the readout.
        axes: The axes of one example's activation.
        about: What it holds, in a few words.
        state: The part of the carry that it is a value of, if any. `reset` and `freeze` use it.
    """

    loops: tuple[str, ...]
    axes: tuple[str, ...]
    about: str = ""
    state: State | None = None


class Model(Protocol):
    """A pytree of weights with these members, written for one example.

    Two more are optional. `check(examples)` refuses data that the model cannot take, and
    `halts(output)` says whether to stop, for `sweep(..., halt=True)`.
    """

    @property
    def num_steps(self) -> int:
        """How many steps a run takes by default."""

    @property
    def sites(self) -> Mapping[str, Site]:
        """Every site that `step` and `readout` tap."""

    def init(self, example: Any) -> PyTree:
        """Returns the carry that enters step 0."""

    def step(self, carry: Any, example: Any, step: Int[Array, ""], tap: Tap) -> PyTree:
        """Returns the carry that leaves this step."""

    def readout(self, carry: Any, example: Any, tap: Tap) -> PyTree:
        """Returns the output that metrics score."""
