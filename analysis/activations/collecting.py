"""`collect`: run a model, and keep some of its sites on disk as `Activations`."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr
from jaxtyping import Int

import interventions as iv
from analysis.activations.origin import Origin
from analysis.activations.reading import Activations, on_disk
from interventions.extend import (
    BASELINE,
    TOKEN_INDEX,
    Examples,
    Record,
    Sequences,
    names_first_token,
    require_model,
    step_axis,
    subset,
)

_EXAMPLES_IN_A_SWEEP = 64
# An accelerator needs more to keep it busy, as far as the host can hold a block's results.
_EXAMPLES_FOR_AN_ACCELERATOR, _MOST_BYTES_IN_A_SWEEP = 256, 1 << 30
# These read or number other examples, so a block at a time would not be the same edit.
_ACROSS_EXAMPLES = {"mean", "resample", "patch", "noise"}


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

    Prompts may differ in length. Padding counts in no fit or score, and neither does the first
    token, unless `where` names position 0.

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
    require_model(model)
    sites, where = [sites] if isinstance(sites, str) else sites, where or {}
    if not isinstance(edit, iv.Edit | None):
        raise iv.InputError(f"collect runs one edit, not {edit!r}. Join several with compose.")
    if kinds := {term.kind for term in edit.terms} & _ACROSS_EXAMPLES if edit and not out else None:
        raise iv.InputError(f"collect cannot run {kinds.pop()} without out=, a folder.")
    if options.get("shard", (0, 1)) != (0, 1):
        raise iv.InputError("collect keeps every example. To run a shard, use sweep with record=.")
    origins = {site: Origin.of(model, site, where) for site in sites}
    names = {site: site if out else f"kept_{number}" for number, site in enumerate(sites)}
    # The step axis must stay an axis, even if one step is chosen.
    axis = step_axis(model.sites)
    if isinstance(where.get(axis), int | np.integer):
        where = {**where, axis: [where[axis]]}
    kept = [iv.record(site, name=name, **where) for site, name in names.items()]
    first_token = names_first_token(where.get("position"))

    kept += [request if isinstance(request, Record) else iv.record(request) for request in record]

    def run(**given: Any) -> tuple[dict[str, Activations], xr.Dataset]:
        result = iv.sweep(model, **options | given)
        if result.attrs["grid"] != "[]":
            raise iv.InputError("collect runs one condition, so its edit cannot hold each.")
        found = {
            site: Activations.of(result[name], origins[site], first_token=first_token)
            for site, name in names.items()
        }
        prefixes, suffixes = ("", BASELINE, "reference_"), ("", TOKEN_INDEX)
        own = [a + name + b for a in prefixes for name in names.values() for b in suffixes]
        return found, result.drop_vars(own, errors="ignore")

    if out:
        return Collected(*run(data=data, edits=edit, record=kept, out=out, progress=progress))
    # A fit reads random examples many times, which a memory map serves far faster than Zarr.
    blocks = _Blocks(model, data, options.get("reference"), where)
    if accelerators := _accelerators(options):
        few = np.arange(min(blocks.size, blocks.count))
        cost = iv.estimate(model, compile=False, **options | blocks.arguments(few, edit, kept))
        fitting = _MOST_BYTES_IN_A_SWEEP * cost.examples // cost.host_memory
        blocks.enlarge(min(_EXAMPLES_FOR_AN_ACCELERATOR * accelerators, fitting))
    found, parts = dict[str, Activations](), []
    for first in range(0, blocks.count, blocks.size):
        own = np.arange(first, min(first + blocks.size, blocks.count))
        activations, scores = run(**blocks.arguments(own, edit, kept))
        # A shorter last block could take fewer lanes, and so compile again and round differently.
        options["lanes"] = scores.attrs["lanes"]
        for site, part in activations.items():
            if site not in found:
                values = on_disk((blocks.count, *part.values.shape[1:]))
                counted = np.zeros(values.shape[::2], bool)
                found[site] = dataclasses.replace(part, values=values, counted=counted)
            if part.values.shape[1:] != found[site].values.shape[1:]:
                raise iv.InputError("Select as many places in every example, or give out=.")
            found[site].values[own] = part.values[np.arange(len(own))]
            found[site].counted[own] = part.counted[: len(own)]
        parts.append(scores.isel(example=slice(len(own))).assign_coords(example=own))
        if progress:
            progress(int(own[-1]) + 1, blocks.count)
    result = xr.concat(parts, "example", data_vars="minimal", coords="minimal", join="outer")
    return Collected(found, result)


def _accelerators(options: Mapping[str, Any]) -> int:
    """Counts the devices, other than CPUs, that a sweep with these options may use."""
    return sum(device.platform != "cpu" for device in options.get("devices") or jax.local_devices())


class _Blocks:
    """Cuts the examples, and their references, into blocks whose records have one shape."""

    def __init__(self, model: Any, data: Any, reference: Any, where: Mapping[str, Any]) -> None:
        examples = Examples(model, data, [reference])
        self.count, self._data = examples.count, data
        self._references, self._reference_of = None, np.arange(self.count)
        if reference is not None:
            places = examples.donors(reference)
            is_own = places[0] < self.count
            self._references = data if is_own else reference
            self._reference_of = places if is_own else places - self.count
        # A record is as long as its longest prompt needs. So that all blocks agree, each also runs
        # the prompts that are longest or select most tokens, and then drops their results.
        extras = set[int]()
        if positions := examples.positions:
            rows = [np.arange(self.count), *([] if reference is None else [places])]
            chosen = (where.get(axis) for axis in ("position", "key"))
            masks = [positions.select("prompt" if x is None else x).mask for x in chosen]
            # Each also needs a prompt that selects more than its first token, if there is one,
            # since a record of nothing but first tokens counts them.
            reaches: list[Any] = [x for mask in masks for x in (mask.sum(1), mask[:, 1:].any(1))]
            for reach in (x[row] for x in (positions.extents, *reaches) for row in rows):
                if reach.min() < reach.max() and not any(reach[i] == reach.max() for i in extras):
                    extras.add(int(reach.argmax()))
        self._extras = np.array(sorted(extras) if self.count > _EXAMPLES_IN_A_SWEEP else [], int)
        self.size = _EXAMPLES_IN_A_SWEEP - len(self._extras)

    def enlarge(self, examples: int) -> None:
        """Lets a block's sweep run this many examples, if that is more than it would."""
        self.size = max(self.size, examples - len(self._extras))

    def arguments(
        self, own: Int[np.ndarray, "example"], edit: iv.Edit | None, records: Sequence[Record]
    ) -> dict[str, Any]:
        """Returns the arguments of a sweep that starts with these examples."""
        chosen, reference = np.concatenate([own, self._extras]), self._references
        if reference is not None:
            reference = _take(reference, self._reference_of[chosen])

        def narrowed(request: Any, *fields: str) -> Any:
            parts = {name: subset(getattr(request, name), chosen, self.count) for name in fields}
            return dataclasses.replace(request, **parts)

        if edit:
            terms = tuple(narrowed(term, "where", "arguments") for term in edit.terms)
            edit = dataclasses.replace(edit, terms=terms)
        kept = [narrowed(request, "where") for request in records]
        data = _take(self._data, chosen)
        return {"data": data, "edits": edit, "record": kept, "reference": reference}


def _take(data: Any, chosen: Int[np.ndarray, "example"]) -> Any:
    if isinstance(data, Sequences):
        return data[chosen]  # type: ignore[index]
    return jax.tree.map(lambda x: x[chosen], data)
