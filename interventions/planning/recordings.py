"""Checks a record against a model, and finds what each example's run must keep for it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Int

from interventions.errors import InputError
from interventions.language.by_example import PerExample
from interventions.language.each import Each
from interventions.language.records import Capture, Record, Recording, record
from interventions.planning import existence
from interventions.planning.job import Job
from interventions.planning.layout import Layout
from interventions.planning.positions import (
    RAGGED,
    SCORED,
    Selection,
    is_found_by_example,
    selection_of,
)
from interventions.store.corrections import PROMPT_ONLY
from interventions.store.functions import keyed, traced


def resolve_all(record: str | Record | Sequence[str | Record], job: Job) -> tuple[Recording, ...]:
    """Checks the `record` argument of a run."""
    if isinstance(record, dict) or not (isinstance(record, Record) or np.iterable(record)):
        raise InputError(f"record takes a site, a record(...), or a list of those; not {record!r}.")
    requests = [record] if isinstance(record, str | Record) else record
    recordings = [resolve(request, job.layout, job.references) for request in requests]
    return tuple(_keyed_record(recording, job) for recording in recordings)


def resolve(
    request: Record | str, layout: Layout, references: Int[np.ndarray, "example"] | None = None
) -> Recording:
    """Checks a record, or the name of a site to keep whole. `references` are recorded too."""
    request = request if isinstance(request, Record) else record(request)
    site, positions = layout.site(request.site), layout.positions
    picks: dict[str, int | tuple[int, ...]] = {}
    coords, ragged, counts = {}, {}, {}
    # From here on, an axis that is selected by one of its spans goes by that name.
    spans = site.spans_in([*request.where, *request.mean])
    starts = {span.name: span.start for span in spans.values()}
    site = dataclasses.replace(
        site, axes=tuple(spans[x].name if x in spans else x for x in site.axes)
    )
    for axis in dict.fromkeys([*site.loops, *site.axes, *request.where]):
        size = layout.size(request.site, axis)
        selector = request.where.get(axis)
        if axis in site.loops and not isinstance(selector, Each):
            existence.require_at(layout, request.site, axis, selector)
        selector = selector.values if isinstance(selector, Each) else selector
        single = isinstance(selector, int | np.integer)
        if positions and selector is None and axis in (*RAGGED, SCORED):
            selector = [0] if axis == SCORED else "prompt"
            if (positions.extents > positions.lengths).any():
                positions.corrections.add(PROMPT_ONLY)
        if selection := _by_example(request, axis, selector, layout, starts.get(axis, 0)):
            ragged[axis] = layout.register(selection)
            counts[axis] = _counts(selection, layout.examples.count, references)
            indices = tuple(range(counts[axis].max()))
            if is_found_by_example(selector) and len(indices) == 1:
                single = axis not in request.mean
            labels = _labels(selector, len(indices))
        else:
            labels = tuple(layout.indices(request.site, axis, selector).tolist())
            indices = tuple(starts.get(axis, 0) + label for label in labels)
        if axis in (*request.where, *ragged, *starts) or len(indices) < size:
            picks[axis] = indices[0] if single else indices
        if not single:
            coords[axis] = labels
    left = [axis for axis in site.axes if axis in coords]
    if wrong := [axis for axis in request.mean if axis not in left]:
        raise InputError(
            f"Cannot average {request.site!r} over {wrong[0]!r}. Choose from: {', '.join(left)}."
        )
    capture = Capture(
        request.site,
        tuple(map(picks.get, site.axes)),
        tuple(sorted({left.index(axis) for axis in request.mean})),
        request.fn,
        tuple(
            (site.axes.index(axis), number) for axis, number in ragged.items() if axis in site.axes
        ),
        request.decoded,
    )
    # The lens reads one token at a time, so padding cannot reach its other results.
    seen = [axis for axis in left if axis not in request.mean]
    uneven = [axis for axis in seen if axis in counts and np.ptp(counts[axis])]
    if uneven and request.fn and not request.decoded:
        if positions:
            positions.corrections.add(PROMPT_ONLY)
        lengths = np.unique(np.column_stack([counts[axis] for axis in uneven]), axis=0)
        trimmed = tuple((seen.index(axis), ragged[axis]) for axis in uneven)
        capture = dataclasses.replace(
            capture, trimmed=trimmed, lengths=tuple(map(tuple, lengths.tolist()))
        )
    # What `fn` returns has axes that we cannot name.
    gone = site.axes[-1:] if request.decoded else site.axes if request.fn else request.mean
    by_token = not request.fn and "position" not in request.mean
    return Recording(
        request.name,
        capture,
        tuple(map(picks.get, site.loops)),
        tuple((axis, indices) for axis, indices in coords.items() if axis not in gone),
        ragged.get("position") if by_token else None,
        tuple((site.loops.index(axis), n) for axis, n in ragged.items() if axis in site.loops),
    )


def _by_example(
    request: Record, axis: str, selector: Any, layout: Layout, start: int
) -> Selection | None:
    """Returns a record's selection in each sequence, or None on an axis that they all share."""
    if isinstance(selector, PerExample) and not (layout.ragged(axis) or layout.pads(axis)):
        own = layout.indices_by_example(request.site, axis, selector)
        pool: list[Any] = [
            start + own[owner] if owner >= 0 else [] for owner in layout.examples.owners().tolist()
        ]
        return selection_of(pool, start + layout.size(request.site, axis), selector.name, False)
    if not (positions := layout.positions):
        return None
    if axis == "position" and axis in request.mean:
        return positions.for_mean(selector)
    if axis in RAGGED:
        return positions.select(selector, argument=axis)
    rows = layout.scored_rows(request.site, selector) if layout.pads(axis) else []
    if len(set(map(len, rows))) < 2:
        return None
    positions.corrections.add(PROMPT_ONLY)
    return selection_of(rows, layout.size(request.site, axis), axis, False)


def _counts(
    selection: Selection, count: int, references: Int[np.ndarray, "example"] | None
) -> Int[np.ndarray, "sequence"]:
    """Returns how many places are selected in each example, and then in each reference."""
    counts = (selection.indices >= 0).sum(1)
    own = counts[:count]
    if references is None:
        return own
    if not counts[references].all():
        raise InputError(f"A record selects {selection.label!r}, which a reference does not have.")
    return np.concatenate([own, counts[references]])


def _labels(selector: Any, count: int) -> tuple[int, ...]:
    """Numbers the places that are kept as the selector does or, if it has no numbers, from 0."""
    if isinstance(selector, list | tuple | range | np.ndarray) and np.ndim(selector):
        return tuple(map(int, selector) if np.asarray(selector).dtype.kind == "i" else range(count))
    if isinstance(selector, slice) and (step := selector.step or 1) > 0:
        return tuple((selector.start or 0) + step * place for place in range(count))
    first = int(selector == "after_first")
    return tuple(range(first, first + count))


def _keyed_record(recording: Recording, job: Job) -> Recording:
    """Makes a record's function go by what it computes, and not by which object it is."""
    if (capture := recording.capture).fn is None:
        return recording
    x = job.layout.activations[capture.site]
    selections = [selection.indices[0] for selection in job.layout.recorded]

    def for_every_length(*given: Any) -> list[Any]:
        argument = capture.argument(*given)
        return [branch(argument) for branch in capture.branches(argument)]

    call = for_every_length if capture.trimmed else capture
    fn = keyed(capture.fn, lambda: traced(call, x, selections, job.shared.model))
    return dataclasses.replace(recording, capture=dataclasses.replace(capture, fn=fn))
