"""Activations kept on disk, and read a block at a time by whatever is fitted to them."""

import dataclasses
import itertools
import math
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

import interventions as iv
from analysis.origin import Origin
from analysis.recorded import Recorded
from interventions.records import Record
from interventions.sites import step_axis

_EXAMPLES_IN_A_SWEEP = 64
_BYTES_IN_A_BLOCK, _BYTES_HELD = 8 << 20, 512 << 20
# These read or number other examples, so a block at a time would not be the same edit.
_ACROSS_EXAMPLES = {"mean", "resample", "patch", "noise"}
_UNEVEN = "Among prompts of mixed lengths, select only positions that all of them have."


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

    `steps` numbers the second axis, which holds a decoder's layers; by default from 0.
    """

    values: Float[Any, "example step position width"]
    origin: Origin = dataclasses.field(default_factory=Origin)
    steps: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        shape = self.values.shape
        if len(shape) != 4 or not all(shape) or len(self.steps) not in (0, shape[1]):
            raise iv.InputError(
                f"Activations are [example, step, position, width], with a number for each step; "
                f"got shape {shape} and steps {self.steps}."
            )
        object.__setattr__(self, "steps", tuple(map(int, self.steps or range(shape[1]))))

    @classmethod
    def of(cls, record: xr.DataArray, origin: Origin | None = None) -> "Activations":
        """Wraps one condition's record from a sweep. One that was streamed stays on disk."""
        values: Any = Recorded.of(record)
        return cls(values, origin or Origin(), values.steps)

    def __repr__(self) -> str:
        sizes = "{} examples, {} steps, {} positions, width {}".format(*self.values.shape)
        return f"Activations of {self.origin.site}: {sizes}"

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, examples: slice) -> "Activations":
        return dataclasses.replace(self, values=self.values[examples])

    def at(self, steps: Sequence[int]) -> "Activations":
        """Returns some of the steps."""
        if missing := set(steps) - set(self.steps):
            raise iv.InputError(f"Step {min(missing)} is not among those kept, {self.steps}.")
        chosen = [self.steps.index(step) for step in steps]
        if isinstance(self.values, Recorded):
            return dataclasses.replace(self, values=self.values.at(chosen), steps=tuple(steps))
        values = _on_disk((len(self), len(chosen), *self.values.shape[2:]))
        for examples in self.blocks():
            values[examples] = self.values[examples[:, None], chosen]
        return Activations(values, self.origin, tuple(steps))

    def read(self, index: Any) -> Float[np.ndarray, "..."]:
        """Returns `values[index]` in memory, in float32, and refuses NaN."""
        values = np.asarray(self.values[index], np.float32)
        if not np.isfinite(values).all():
            raise iv.InputError(f"The activations hold NaN or infinity. {_UNEVEN}")
        return values

    def blocks(self, chosen: Bool[np.ndarray, "example"] | None = None) -> Iterator[np.ndarray]:
        """Yields the indices of all or the chosen examples, as many at a time as are light."""
        examples = np.arange(len(self)) if chosen is None else np.flatnonzero(chosen)
        size = max(_BYTES_IN_A_BLOCK // (4 * math.prod(self.values.shape[1:])), 1)
        return (examples[first : first + size] for first in range(0, len(examples), size))

    def draws(
        self, examples: Int[np.ndarray, "example"], size: int, count: int, rng: np.random.Generator
    ) -> Iterator[Float[np.ndarray, "vector width"]]:
        """Yields batches of vectors, drawn with replacement from all steps and positions.

        A record on disk is read by whole examples, so one that is large is drawn from a random
        part at a time. `count`, the batches that will be taken, is spread over the parts.
        """
        _, steps, positions, width = self.values.shape
        size, parts = min(size, len(examples) * steps * positions), 1
        if isinstance(self.values, Recorded):
            parts = min(
                -(-4 * len(examples) * steps * positions * width // _BYTES_HELD), len(examples)
            )
        while True:
            for part in np.array_split(rng.permutation(examples) if parts > 1 else examples, parts):
                source, vectors = self, len(part) * steps * positions
                if isinstance(self.values, Recorded):
                    source, part = Activations(self.values[part]), np.arange(len(part))
                turns = max(min(vectors // size, count // parts), 1)
                for _ in range(turns) if parts > 1 else itertools.count():
                    drawn = np.sort(rng.integers(vectors, size=size))
                    example, *rest = np.unravel_index(drawn, (len(part), steps, positions))
                    yield source.read((part[example], *rest))

    def spread(self, chosen: Bool[np.ndarray, "example"]) -> Float[np.ndarray, "2 step width"]:
        """Returns each channel's mean and variance at each step, over the chosen examples."""
        blocks = (self.read(examples).astype(float) for examples in self.blocks(chosen))
        sums = sum(np.stack([x.mean(2).sum(0), (x**2).mean(2).sum(0)]) for x in blocks)
        mean, square = sums / chosen.sum()
        return np.stack([mean, np.maximum(square - mean**2, 0)])

    def moments(self, chosen: Bool[np.ndarray, "example"] | None = None) -> Moments:
        """Returns each step's moments over the positions of all or the chosen examples."""
        _, steps, _, width = self.values.shape
        total, second, count = np.zeros((steps, width)), np.zeros((steps, width, width)), 0
        for examples in self.blocks(chosen):
            x = self.read(examples).swapaxes(0, 1).astype(float).reshape(steps, -1, width)
            total, second, count = total + x.sum(1), second + x.mT @ x, count + x.shape[1]
        return Moments(total / count, second / count)


class Collected(NamedTuple):
    """Each site's activations, and the scores of the very run that they came from."""

    activations: Mapping[str, Activations]
    result: xr.Dataset


def collect(
    model: iv.Model,
    data: Any,
    sites: str | Sequence[str],
    edit: iv.Edit | None = None,
    *,
    where: Mapping[str, Any] | None = None,
    record: Sequence[Record] = (),
    progress: Callable[[int, int], None] | None = None,
    out: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Collected:
    """Runs a model and keeps some sites on disk: in temporary files, or as Zarr in `out`.

    Args:
        model: Anything that `sweep` takes.
        data: Its examples.
        sites: What to keep. Axes between the step and the last all count as positions.
        edit: One condition to run under.
        where: Selectors, as for `record`.
        record: Other records, which go in the result.
        progress: Called with the work done and the total.
        out: A sweep's output folder. The same call resumes from it, or just opens it.
        **options: For `sweep`.
    """
    sites, where = [sites] if isinstance(sites, str) else sites, where or {}
    if kinds := {term.kind for term in edit.terms} & _ACROSS_EXAMPLES if edit and not out else None:
        raise iv.InputError(f"collect cannot run {kinds.pop()} without out=, a folder.")
    origins = {site: Origin.of(model, site, where) for site in sites}
    names = {site: site if out else f"kept_{number}" for number, site in enumerate(sites)}
    # The step axis must stay an axis, even if one step is chosen.
    axis = step_axis(model.sites)
    if isinstance(where.get(axis), int | np.integer):
        where = {**where, axis: [where[axis]]}
    kept = [iv.record(site, name=name, **where) for site, name in names.items()]

    def run(examples: Any, **more: Any) -> tuple[dict[str, Activations], xr.Dataset]:
        result = iv.sweep(model, examples, edit, record=[*kept, *record], **more, **options)
        if result.attrs["grid"] != "[]":
            raise iv.InputError("collect runs one condition, so its edit cannot hold each.")
        own = [prefix + name for name in names.values() for prefix in ("", "baseline_")]
        return {
            s: Activations.of(result[n], origins[s]) for s, n in names.items()
        }, result.drop_vars(own)

    if out:
        return Collected(*run(data, out=out, progress=progress))
    count, found, parts = _count(data), dict[str, Activations](), []
    for first in range(0, max(count, 1), _EXAMPLES_IN_A_SWEEP):
        block = slice(first, first + _EXAMPLES_IN_A_SWEEP)
        activations, scores = run(_take(data, block))
        for site, part in activations.items():
            shape = part.values.shape[1:]
            if site not in found:
                found[site] = dataclasses.replace(part, values=_on_disk((count, *shape)))
            if shape != found[site].values.shape[1:]:
                raise iv.InputError(_UNEVEN)
            found[site].values[block] = part.values[np.arange(len(part))]
        parts.append(scores.assign_coords(example=first + scores.example))
        if progress:
            progress(min(block.stop, count), count)
    return Collected(found, xr.concat(parts, "example", data_vars="minimal", coords="minimal"))


def _count(data: Any) -> int:
    return len(data.ids if hasattr(data, "ids") else jax.tree.leaves(data)[0])


def _take(data: Any, block: slice) -> Any:
    return data[block] if hasattr(data, "ids") else jax.tree.map(lambda x: x[block], data)


def _on_disk(shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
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
