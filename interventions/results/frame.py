"""The axes and labels of a sweep's results, apart from their values."""

import dataclasses
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Bool

from interventions.errors import InputError
from interventions.planning.job import Job
from interventions.planning.labels import coordinates_of, label_array
from interventions.running.program import REFERENCE, UNEDITED, Scores

BASELINE, TOKEN_INDEX = "baseline_", "_token_index"
# A streamed row is a file, and a smaller one than this would waste its block of the disk.
_FEWEST_BYTES_STREAMED = 2048
# A longer coordinate is stored among a file's arrays, since its header has a limit.
_MOST_IN_HEADER = 10_000


class Field(NamedTuple):
    """The axes, shape and type that a metric or a record has in one row.

    A streamed one is written to disk as it comes, and is not held in memory.
    """

    axes: Sequence[str]
    shape: Sequence[int]
    dtype: str
    streamed: bool

    @property
    def bytes(self) -> int:
        """The size of one row's value."""
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


@dataclasses.dataclass(frozen=True)
class Frame:
    """The layout of a sweep's results, which are arrays of [example, column, ...].

    The columns are the conditions, and then the baseline and any reference.

    Attributes:
        examples: How many there are.
        grid: The length of each dimension that the conditions span.
        unedited: The negative index of each of those last columns, by the prefix that it gives
            to a result's name, such as `baseline_`.
        fields: The metrics and records, by name.
        coords: The labels of the conditions, of the examples and of the fields' own axes.
        present: False where a prompt lacks a condition's position. None if none does.
        edited: False for a run with no edits, whose one condition is the baseline.
    """

    examples: int
    grid: Mapping[str, int]
    unedited: Mapping[str, int]
    fields: Mapping[str, Field]
    coords: Mapping[str, xr.Variable]
    present: Bool[np.ndarray, "example condition"] | None
    edited: bool

    @classmethod
    def of(cls, job: Job, shapes: Scores, *, streams: bool) -> "Frame":
        """Returns the frame of a job whose chunks have these scores."""
        count = job.examples.count
        coords = coordinates_of(job.grid, job.layout, custom=True)
        fields = fields_of(job.program.recordings, shapes, coords, streams=streams)
        tokens = _token_indices(job, fields)
        taken = {*tokens, *(axis for field in fields.values() for axis in field.axes)}
        if clash := taken.intersection(name for x in job.grid.parts for name in x.edit.labels):
            raise InputError(f"Results already use the name {clash.pop()!r}. Choose another label.")
        coords |= tokens
        unedited_names = (prefix + name for prefix in (BASELINE, "reference_") for name in fields)
        own = job.examples.labels(taken={*coords, *fields, *job.grid.shape, *unedited_names})
        coords |= {name: xr.Variable("example", column) for name, column in own.items()}
        present = None
        if job.plan.has_gaps:
            present = job.plan.present(np.arange(len(job.grid.conditions)), count).T
            present = None if present.all() else present
        unedited = {BASELINE: UNEDITED}
        unedited |= {} if job.references is None else {"reference_": REFERENCE}
        edited = bool(job.grid.shape or job.grid.conditions[0].terms)
        return cls(count, job.grid.shape, unedited, fields, coords, present, edited)

    @property
    def conditions(self) -> int:
        """How many conditions there are."""
        return math.prod(self.grid.values())

    @property
    def rows(self) -> tuple[int, int]:
        """How many examples and columns there are."""
        return self.examples, self.conditions + len(self.unedited)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """Returns the frame as JSON values and arrays, for a file."""
        arrays = {} if self.present is None else {"present": self.present}
        coords: dict[str, Any] = {}
        for name, x in self.coords.items():
            is_long = "example" in x.dims or x.size > _MOST_IN_HEADER
            coords[name] = x.dims, x.shape, [] if is_long else x.values.ravel().tolist()
            if is_long and x.dtype.kind in "OU":
                # The file's format has no type for text.
                text = json.dumps(x.values.ravel().tolist())
                arrays[f"text.{name}"] = np.frombuffer(text.encode(), np.uint8)
            elif is_long:
                arrays[f"coords.{name}"] = x.values
        return vars(self) | {"coords": coords, "present": None}, arrays

    @classmethod
    def restored(cls, values: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> "Frame":
        """Undoes `stored`."""
        coords = {}
        for name, (dims, shape, in_header) in values["coords"].items():
            text = arrays.get(f"text.{name}")
            labels = label_array(in_header if text is None else json.loads(text.tobytes()))
            coords[name] = xr.Variable(dims, arrays.get(f"coords.{name}", labels).reshape(shape))
        fields = {name: Field(*field) for name, field in values["fields"].items()}
        return cls(
            **{**values, "coords": coords, "fields": fields, "present": arrays.get("present")}
        )


def fields_of(
    recordings: Sequence[Any], shapes: Scores, coords: dict[str, xr.Variable], *, streams: bool
) -> dict[str, Field]:
    """Describes each result, and adds its axes to `coords`.

    They are named `at_step` and so on, to tell them from the `step` that is edited.
    """
    fields: dict[str, Field] = {}

    def add(
        name: str, x: Any, labelled: Iterable[tuple[str, Sequence[int]]], may_stream: bool
    ) -> None:
        if name in fields:
            raise InputError(f"Two results are named {name!r}. Give a record a name.")
        axes: list[str] = []
        for axis, indices in labelled:
            shared = f"at_{axis}"
            agrees = np.array_equal(coords.get(shared, indices), indices)
            axes.append(shared if agrees and shared not in axes else f"{name}_{axis}")
            coords[axes[-1]] = xr.Variable(axes[-1:], np.array(indices))
        axes += [f"{name}_{i}" for i in range(x.ndim - 1 - len(axes))]
        field = Field(axes, x.shape[1:], str(x.dtype), False)
        is_large = x.dtype.kind == "f" and field.bytes >= _FEWEST_BYTES_STREAMED
        fields[name] = field._replace(streamed=may_stream and is_large)

    for name, metric in shapes.metrics.items():
        sizes = map(range, metric.values.shape[1:])
        add(name, metric.values, zip(metric.axes, sizes, strict=False), False)
    for recording in recordings:
        add(recording.name, shapes.records[recording.name], recording.coords, streams)
    axes = itertools.chain(*(field.axes for field in fields.values()))
    if clash := fields.keys() & {"example", *coords, *axes}:
        raise InputError(f"{clash.pop()!r} names both a result and a coordinate. Rename one.")
    return fields


def _token_indices(job: Job, fields: Mapping[str, Field]) -> dict[str, xr.Variable]:
    """Returns `<record>_token_index`: the token of its prompt that each place holds, or -1.

    A record of one token of each prompt has it only if that is the first token in just some.
    """
    coords, rows = {}, {"": np.arange(job.examples.count), "reference_": job.references}
    for recording, prefix in itertools.product(job.program.recordings, rows):
        if recording.tokens is None or rows[prefix] is None or not job.examples.positions:
            continue
        name, axes = prefix + recording.name + TOKEN_INDEX, dict(recording.coords)
        indices = job.layout.recorded[recording.tokens].indices[rows[prefix]]
        if "position" in axes:
            axis = fields[recording.name].axes[list(axes).index("position")]
            coords[name] = xr.Variable(("example", axis), indices[:, : len(axes["position"])])
        elif indices[:, 0].any() and not indices[:, 0].all():
            coords[name] = xr.Variable("example", indices[:, 0])
    return coords


def storable(result: xr.Dataset) -> xr.Dataset:
    """Turns coordinates that mix numbers and "all" into text, as files have no type for them."""
    mixed = {name: label for name, label in result.coords.items() if label.dtype == object}
    return result.assign_coords({name: label.astype(str) for name, label in mixed.items()})
