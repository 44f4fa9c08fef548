"""A sweep's record as [example, step, position, width], read only where it is indexed."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Int

from interventions import InputError
from interventions.extend import BASELINE, TOKEN_INDEX

_STEP_AXES = ("_step", "_layer")


@dataclasses.dataclass(frozen=True, eq=False)
class Recorded:
    """Axes between the step and the last count as positions. `steps` is empty if it has none."""

    variable: xr.Variable
    steps: tuple[int, ...]

    @classmethod
    def of(cls, record: xr.DataArray) -> "Recorded":
        """Wraps one condition's record."""
        _, *own = axes = list(map(str, record.dims))
        strange = [
            a for a in own if not a.startswith(("at_", f"{record.name}_".removeprefix("baseline_")))
        ]
        if axes[0] != "example" or not own or strange:
            raise InputError(
                f"Activations come from a record of one condition, over example and its own axes; "
                f"this has {', '.join(axes)}. Select a condition with .sel()."
            )
        stepped = len(own) > 1 and own[0].endswith(_STEP_AXES)
        return cls(record.variable, tuple(record[own[0]].values.tolist()) if stepped else ())

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The four lengths."""
        count, *between, width = self.variable.shape
        return count, len(self.steps) or 1, math.prod(between[bool(self.steps) :]), width

    def __len__(self) -> int:
        return len(self.variable)

    def __getitem__(self, examples: Any) -> Any:
        """A slice stays unread. Other indices of examples give an array."""
        if isinstance(examples, slice):
            return Recorded(self.variable[examples], self.steps)
        distinct, places = np.unique(np.arange(len(self))[examples], return_inverse=True)
        try:
            return self.variable[distinct].values.reshape(-1, *self.shape[1:])[places]
        except ValueError as error:
            raise InputError(
                f"The stored activations are damaged. Run their sweep again: {error}"
            ) from None

    def at(self, chosen: Sequence[int]) -> "Recorded":
        """Returns the steps at these indices."""
        if not self.steps:
            return self
        return Recorded(self.variable[:, list(chosen)], tuple(self.steps[i] for i in chosen))


def token_indices(record: xr.DataArray) -> Int[np.ndarray, "example position"] | None:
    """Returns the token of its prompt that each position holds, or -1; None if it does not say."""
    name = f"{record.name}{TOKEN_INDEX}".removeprefix(BASELINE)
    axes = record.dims[1 + bool(Recorded.of(record).steps) : -1]
    sizes = {axis: record.sizes[axis] for axis in ("example", *axes)}
    if name not in record.coords or not set(record[name].dims) <= sizes.keys():
        return None
    return record[name].variable.set_dims(sizes).values.reshape(len(record), -1)
