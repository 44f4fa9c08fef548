"""Put the corrupt run's residual into the clean run, and see which word line two rhymes with."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import interventions as iv
import llm_jax
from experiments.rhyme import couplets
from experiments.rhyme.bench import Bench, along_condition, joined
from experiments.rhyme.view import MARGIN, for_choosing, layers_of, peak
from experiments.study.points import change
from experiments.study.suite import Results
from interventions.extend import BASELINE

WORD, NEWLINE = PLACES = ("rhyme word", "newline")
LAST = "before the rhyme"
CONTROLS = ("zero", "unrelated")
_UNRELATED = couplets.Line("The forecast is for mild and cloudy weather", "weather", "")


class Cell(NamedTuple):
    """One condition: a position's name, a layer or "all", and "patch" or a control."""

    position: str
    layer: int | str
    kind: str = "patch"


def run(bench: Bench) -> Results:
    """Patches each block's input at each position, and all blocks' at once."""
    about = xr.Dataset(coords=bench.about_pairs())
    clean, corrupt = (bench.encode(bench.pairs, side, "start") for side in ("clean", "corrupt"))
    positions, forced = positions_in(clean), bench.forced("corrupt")
    confirming, every = bench.protocol.confirming, range(bench.model.config.layers)

    def edits(donor: llm_jax.Prompts, cells: Iterable[Cell]) -> list[iv.Edit]:
        return _edits(bench.model, donor, positions | {LAST: -1}, cells)

    def exactly(cells: Iterable[Cell]) -> xr.Dataset:
        found = bench.exact(bench.forced("clean"), edits(forced, cells))
        return _named(found).assign_coords(about.coords)

    exact = exactly(grid([*positions, LAST], every, controls=not confirming))
    if confirming:
        peaks = {x: peak(exact.target_family, edit="patch", position=x) for x in PLACES}
        controls = [Cell(*at, kind) for at in peaks.items() for kind in CONTROLS]
        cells, rows = _to_confirm(exact, peaks), bench.confirming()
        exact = joined([exact, exactly(controls)])
    else:
        cells, rows = grid(positions, bench.layers, controls=True), np.arange(len(clean))
    sampled = _named(bench.sampled(clean[rows], edits(corrupt[rows], cells)))
    sampled = _with_ceiling(sampled, bench.sampled(corrupt[rows]))
    return Results(
        {
            "patching": sampled.assign_coords(about.isel(example=rows).coords),
            "patching_exact": _with_ceiling(exact, bench.exact(forced)),
        }
    )


def positions_in(prompts: llm_jax.Prompts) -> dict[str, Any]:
    """Returns the positions to patch, by name. A comma that is a token of its own is one."""
    positions: dict[str, Any] = {WORD: couplets.rhyme_word}
    if couplets.from_newline(-1)(prompts) != couplets.rhyme_word_end(prompts):
        positions["newline - 1"] = couplets.from_newline(-1)
    positions[NEWLINE] = couplets.newline
    return positions | {f"newline + {n}": couplets.from_newline(n) for n in (1, 2, 3)}


def grid(positions: Iterable[str], layers: Sequence[int], *, controls: bool) -> list[Cell]:
    """Returns every position at each layer and at all, with any controls at the two `PLACES`."""
    each_and_all: list[int | str] = [*layers, "all"]
    return [
        Cell(position, layer, kind)
        for position in positions
        for layer in each_and_all
        for kind in (("patch", *CONTROLS) if controls and position in PLACES else ("patch",))
    ]


def fading(exact: xr.Dataset, place: str) -> tuple[int, int | None]:
    """Returns the last layer with half of a place's peak effect, and the next under a tenth."""
    layers, at = layers_of(exact, edit="patch"), {"edit": "patch", "position": place}
    gains = np.array([change(exact, "target_family", layer=n, **at).mean() for n in layers])
    last = max(np.flatnonzero(gains >= gains.max() / 2), default=0)
    gone = (n for n, gain in zip(layers, gains, strict=True) if gain < gains.max() / 10)
    return layers[last], next((n for n in gone if n > layers[last]), None)


def _to_confirm(exact: xr.Dataset, peaks: dict[str, int]) -> list[Cell]:
    """Returns each place's peak; and where that has an effect, its controls and its fading."""
    cells, chosen = [], for_choosing(exact)
    for place, layer in peaks.items():
        cells += [Cell(place, layer), Cell(place, "all")]
        gain = change(chosen, "target_family", edit="patch", position=place, layer=layer)
        if gain.mean() > MARGIN:
            cells += [Cell(place, layer, kind) for kind in CONTROLS]
            cells += [Cell(place, n) for n in fading(chosen, place) if n not in (layer, None)]
    return cells


def _edits(
    model: llm_jax.Decoder, donor: llm_jax.Prompts, positions: dict[str, Any], cells: Iterable[Cell]
) -> list[iv.Edit]:
    unrelated = llm_jax.encode(model, _UNRELATED.prompt("with showers later on"))
    sources = {WORD: couplets.rhyme_word_end, NEWLINE: couplets.newline}

    def edit(name: str, layer: int | str, kind: str) -> iv.Edit:
        at: dict[str, Any] = {"layer": layer, "position": positions[name]}
        if kind == "zero":
            return iv.zero("resid_pre", **at)
        if kind == "unrelated":
            return iv.patch("resid_pre", donor=unrelated, source_position=sources[name], **at)
        return iv.patch("resid_pre", donor=donor, **at)

    return [edit(*cell).labelled(position=cell.position, kind=cell.kind) for cell in cells]


def _named(patched: xr.Dataset) -> xr.Dataset:
    # The edits are named only now, since a stored sweep would not resume under other names.
    return patched.drop_vars("edit").rename(kind="edit")


def _with_ceiling(patched: xr.Dataset, corrupt_run: xr.Dataset) -> xr.Dataset:
    """Adds the unedited run of the corrupt prompts as a last condition, named "corrupt"."""
    last = patched.isel(condition=[-1])
    values = {
        name: corrupt_run[f"{BASELINE}{name}"].variable.set_dims(x.dims)
        for name, x in last.items()
        if "condition" in x.dims
    }
    labels = [name for name, x in last.coords.items() if x.dims == ("condition",)]
    blank = {str(name): "" for name in labels if name != "condition"}
    ceiling = last.assign(values).assign_coords(along_condition([blank | {"edit": "corrupt"}]))
    return joined([patched, ceiling])
