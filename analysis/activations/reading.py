"""Activations kept on disk, and read a block at a time by whatever is fitted to them."""

import dataclasses
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

import interventions as iv
from analysis.activations.origin import Origin
from analysis.activations.recorded import Recorded, token_indices

_BYTES_IN_A_BLOCK, _BYTES_HELD = 8 << 20, 512 << 20


class Moments(NamedTuple):
    """The mean, and the mean outer product about zero."""

    mean: Float[np.ndarray, "*step width"]
    second: Float[np.ndarray, "*step width width"]

    @property
    def covariance(self) -> Float[np.ndarray, "*step width width"]:
        """The mean outer product about the mean."""
        return self.second - self.mean[..., :, None] * self.mean[..., None, :]

    def pooled(self) -> "Moments":
        """Returns the moments over all steps together."""
        return Moments(self.mean.mean(0), self.second.mean(0))


@dataclasses.dataclass(frozen=True, eq=False)
class Activations:
    """One site's activations: any array that NumPy can index, such as a memory map.

    Attributes:
        steps: Numbers the second axis, which holds a decoder's layers; by default from 0.
        counted: The positions that fits, scores and means use; by default all. In a decoder's
            activations it leaves out padding and the first token.
    """

    values: Float[Any, "example step position width"]
    origin: Origin = dataclasses.field(default_factory=Origin)
    steps: tuple[int, ...] = ()
    counted: Bool[np.ndarray, "example position"] = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        shape = self.values.shape
        if len(shape) != 4 or not all(shape) or len(self.steps) not in (0, shape[1]):
            raise iv.InputError(
                f"Activations are [example, step, position, width], with a number for each step; "
                f"got shape {shape} and steps {self.steps}."
            )
        object.__setattr__(self, "steps", tuple(map(int, self.steps or range(shape[1]))))
        counted = np.broadcast_to(True, shape[::2]) if self.counted is None else self.counted
        if (counted := np.asarray(counted)).dtype != bool or counted.shape != shape[::2]:
            raise iv.InputError(
                f"counted is a boolean for each example and position, {shape[::2]}."
            )
        object.__setattr__(self, "counted", counted)

    @classmethod
    def of(
        cls, record: xr.DataArray, origin: Origin | None = None, *, first_token: bool = False
    ) -> "Activations":
        """Wraps one condition's record from a sweep. One that was streamed stays on disk.

        A prompt's first token counts only with `first_token`, or if nothing else was recorded.
        """
        values: Any = Recorded.of(record)
        counted: Any = None
        if (indices := token_indices(record)) is not None:
            counted = indices >= (0 if first_token or indices.max() == 0 else 1)
        return cls(values, origin or Origin(), values.steps, counted)

    @property
    def width(self) -> int:
        """The length of one vector."""
        return self.values.shape[-1]

    def __repr__(self) -> str:
        sizes = "{} examples, {} steps, {} positions, width {}".format(*self.values.shape)
        return f"Activations of {self.origin.site}: {sizes}"

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, examples: slice) -> "Activations":
        return dataclasses.replace(
            self, values=self.values[examples], counted=self.counted[examples]
        )

    def at(self, steps: Sequence[int]) -> "Activations":
        """Returns some of the steps."""
        if missing := set(steps) - set(self.steps):
            raise iv.InputError(f"Step {min(missing)} is not among those kept, {self.steps}.")
        chosen = [self.steps.index(step) for step in steps]
        if isinstance(self.values, Recorded):
            return dataclasses.replace(self, values=self.values.at(chosen), steps=tuple(steps))
        values = on_disk((len(self), len(chosen), *self.values.shape[2:]))
        for examples in self.blocks():
            values[examples] = self.values[examples[:, None], chosen]
        return dataclasses.replace(self, values=values, steps=tuple(steps))

    def read(
        self, examples: Int[np.ndarray, "chosen"]
    ) -> Float[np.ndarray, "chosen step position width"]:
        """Returns some examples in memory, in float32, with 0 at positions that do not count."""
        values, counted = np.asarray(self.values[examples], np.float32), self.counted[examples]
        return _finite(values if counted.all() else np.where(counted[:, None, :, None], values, 0))

    def count(self, chosen: Bool[np.ndarray, "example"] | None = None) -> int:
        """Returns how many positions count in all or the chosen examples, and refuses none."""
        if not (count := int(self.counted[... if chosen is None else chosen].sum())):
            raise iv.InputError(
                "These examples have no position but a first token, which counts only if it is "
                "selected by its number, 0."
            )
        return count

    def blocks(self, chosen: Bool[np.ndarray, "example"] | None = None) -> Iterator[np.ndarray]:
        """Yields the indices of all or the chosen examples, a few megabytes at a time."""
        examples = np.arange(len(self)) if chosen is None else np.flatnonzero(chosen)
        size = max(_BYTES_IN_A_BLOCK // (4 * math.prod(self.values.shape[1:])), 1)
        return (examples[first : first + size] for first in range(0, len(examples), size))

    def draws(
        self, examples: Int[np.ndarray, "example"], size: int, count: int, rng: np.random.Generator
    ) -> Iterator[Float[np.ndarray, "vector width"]]:
        """Yields batches of vectors, drawn with replacement from all steps and counted positions.

        A record on disk is read by whole examples, so one that is large is drawn from a random
        part at a time. `count`, the batches that will be taken, is spread over the parts.
        """
        _, steps, positions, width = self.values.shape
        size, parts = min(size, steps * self.count(np.isin(np.arange(len(self)), examples))), 1
        examples = examples[self.counted[examples].any(1)]
        if isinstance(self.values, Recorded):
            needed = math.ceil(4 * len(examples) * steps * positions * width / _BYTES_HELD)
            parts = min(needed, len(examples))
        while True:
            for part in np.array_split(rng.permutation(examples) if parts > 1 else examples, parts):
                source, counted = self.values, self.counted[part]
                if isinstance(source, Recorded):
                    source, part = source[part], np.arange(len(part))
                # Vectors are numbered by example, then step, then counted position.
                lengths, places = counted.sum(1), np.nonzero(counted)[1]
                before = np.cumsum(lengths) - lengths
                turns = max(min(steps * len(places) // size, count // parts), 1)
                for _ in range(turns) if parts > 1 else itertools.count():
                    drawn = np.sort(rng.integers(steps * len(places), size=size))
                    example = np.searchsorted(steps * before, drawn, "right") - 1
                    step, place = np.divmod(drawn - steps * before[example], lengths[example])
                    index = part[example], step, places[before[example] + place]
                    yield _finite(np.asarray(source[index], np.float32))

    def spread(self, chosen: Bool[np.ndarray, "example"]) -> Float[np.ndarray, "2 step width"]:
        """Returns each channel's mean and variance at each step, over the chosen examples."""
        blocks = (self.read(examples).astype(float) for examples in self.blocks(chosen))
        sums = sum(np.stack([x.sum((0, 2)), (x**2).sum((0, 2))]) for x in blocks)
        mean, square = np.divide(sums, self.count(chosen))
        return np.stack([mean, np.maximum(square - mean**2, 0)])

    def moments(self, chosen: Bool[np.ndarray, "example"] | None = None) -> Moments:
        """Returns each step's moments over the counted positions of all or the chosen examples."""
        _, steps, _, width = self.values.shape
        total, second = np.zeros((steps, width)), np.zeros((steps, width, width))
        for examples in self.blocks(chosen):
            x = self.read(examples).swapaxes(0, 1).astype(float).reshape(steps, -1, width)
            total, second = total + x.sum(1), second + x.mT @ x
        return Moments(total / self.count(chosen), second / self.count(chosen))


def _finite(values: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    if not np.isfinite(values).all():
        raise iv.InputError(
            "The activations hold NaN or infinity. If that is padding, mark the other positions "
            "with Activations(values, counted=mask)."
        )
    return values


def on_disk(shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
    """Returns an array in a temporary file, which goes when the array does."""
    folder, needed = tempfile.gettempdir(), 4 * math.prod(shape)
    if needed > (free := shutil.disk_usage(folder).free):
        raise iv.InputError(
            f"The activations need {needed / 1e9:,.1f} GB, and {folder} has {free / 1e9:,.1f} GB "
            "free. Use fewer examples, or set TMPDIR to a larger disk."
        )
    with tempfile.TemporaryFile() as file:
        # Space that is only promised could run out later, which a memory map cannot report.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, needed)
        return np.memmap(file, np.float32, "w+", shape=shape)


def held_out(count: int, *, share: float = 0.2, seed: int = 0) -> Bool[np.ndarray, "count"]:
    """Chooses a share of `count` things to test on: at least one, and never all."""
    if count < 2:
        raise iv.InputError(f"Testing on unseen examples takes at least 2, and there is {count}.")
    order: Int[np.ndarray, "count"] = np.random.default_rng(seed).permutation(count)
    return order < np.clip(round(share * count), 1, count - 1)
