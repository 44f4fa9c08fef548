"""The report of the patching part."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import analysis
from analysis.effects.claims import FAILS, HOLDS
from analysis.figures.of_estimates import curves, dots
from analysis.figures.panels import Curve
from analysis.rhymes import OUTCOMES
from analysis.statistics import PERCENT, POINTS
from experiments.output.report import Report, Section
from experiments.output.wording import NONE, shown
from experiments.rhyme.patching import CONTROLS, NEWLINE, PLACES, WORD, fading
from experiments.rhyme.view import (
    MARGIN,
    MOVES,
    View,
    by_layer,
    conclude,
    for_choosing,
    has,
    layers_of,
    only_confirms,
    peak,
    tested,
)
from experiments.study.points import change, percent
from experiments.study.verdicts import Claim
from interventions.extend import BASELINE

_EXACT = "Patching the {} raises the corrupt family's probability."
_HOW_SCORED = (
    "A layer is a block's input, so layer 0 is the embedding. The exact score is the probability, "
    "after a fixed line two, that the next token is a whole word that rhymes with the corrupt word."
)
_HOW_SAMPLED = (
    "Sampling goes on from three words of line two. The unrelated donor is about the weather."
)


def report(view: View) -> Report:
    """Tests which position carries the rhyme, and finds the layer that reads it from there."""
    scored, exact = view["patching"], view["patching_exact"]
    best, effects, claims = {}, {}, []
    for place in PLACES:
        at = {"edit": "patch", "position": place}
        best[place] = peak(exact.target_family, layers_of(scored, **at), **at)
        effects[place] = change(tested(exact), "target_family", layer=best[place], **at)
        claims += _claims(view, place, best[place])
    sections = [
        *(_confirmations(view) if only_confirms(scored) else _grids(view)),
        Section(
            "At all layers at once",
            "Outcomes in percent, against the corrupt word and the clean one.",
            table=_at_all_layers(view, _positions(scored)),
        ),
    ]
    split = (
        f"Peak layers were chosen on {int(exact.choosing.sum())} pairs and tested on the other "
        f"{int((~exact.choosing).sum())}: layer {best[WORD]} at the rhyme word, and "
        f"{best[NEWLINE]} at the newline."
    )
    if only_confirms(scored):
        split += f" Lines were sampled for {scored.sizes['example']} of those."
    verdicts = analysis.judge(claims).set_index("claim").verdict
    by_place = [verdicts[_EXACT.format(place)] for place in PLACES]
    route = _route(exact, np.array(list(effects.values())), *by_place)
    return conclude("Patching", [route, split], claims, sections)


def _claims(view: View, place: str, layer: int) -> list[Claim]:
    """Returns the claims about one place, whose peak is at this layer."""
    scored, exact = view["patching"], view["patching_exact"]

    def sampled(edit: str = "patch", layer: int = layer) -> xr.DataArray:
        return change(tested(scored), "target_rhymes", edit=edit, position=place, layer=layer)

    def exactly(edit: str = "patch") -> xr.DataArray:
        return change(tested(exact), "target_family", edit=edit, position=place, layer=layer)

    form = "{peak_word}%" if place == WORD else "{peak_newline}%"
    is_controlled = has(scored, edit=CONTROLS[0], position=place)
    effect, how = (sampled, "") if is_controlled else (exactly, " (exact)")
    claims = [
        Claim(
            f"Patching the {place}, at its peak layer, brings on the corrupt rhyme.",
            {"": sampled()},
            **MOVES,
            paper=view.published(f"Reaches {form}"),
        ),
        Claim(_EXACT.format(place), {"": exactly()}, **MOVES),
        Claim(
            f"At the {place}, it does so more than a zero or an unrelated donor{how}.",
            {kind: effect() - effect(kind) for kind in CONTROLS},
            **MOVES,
        ),
    ]
    if only_confirms(scored) and is_controlled:
        last, gone = fading(for_choosing(exact), place)
        if gone is not None:
            text = f"Patching the {place} brings it on more at layer {last} than at layer {gone}."
            claims.append(Claim(text, {"": sampled(layer=last) - sampled(layer=gone)}, **MOVES))
    return claims


def _positions(result: xr.Dataset) -> list[str]:
    return [str(name) for name in dict.fromkeys(result.position.values) if name]


def _lines(
    result: xr.Dataset, metric: str, wanted: dict[str, Any] | None = None
) -> dict[str, Curve | float]:
    """Returns the clean and corrupt runs' levels, and by default each position's patch."""
    wanted = wanted or {name: {"edit": "patch", "position": name} for name in _positions(result)}
    levels: dict[str, Curve | float] = {
        "Ceiling: corrupt run": float(percent(result[metric], edit="corrupt").mean()),
        "Floor: clean run": float(percent(result[BASELINE + metric]).mean()),
    }
    return levels | {name: by_layer(result[metric], **x) for name, x in wanted.items()}


def _grids(view: View) -> list[Section]:
    """Returns the figures of a run that sampled every position and control."""
    scored = view["patching"]
    measures = {
        "Sampled: corrupt rhymes": _lines(scored, "target_rhymes"),
        "Exact: corrupt family": _lines(view["patching_exact"], "target_family"),
    }
    controls = {
        place.capitalize(): _lines(
            scored,
            "target_rhymes",
            {kind: {"edit": kind, "position": place} for kind in ("patch", *CONTROLS)},
        )
        for place in PLACES
    }
    return [
        Section("By layer and position", _HOW_SCORED, curves(measures, "Layer", "%")),
        Section("Controls", _HOW_SAMPLED, curves(controls, "Layer", "%")),
    ]


def _confirmations(view: View) -> list[Section]:
    """Returns the exact grid, and the few conditions that were sampled."""
    scored = view["patching"]
    exact = {"Exact: corrupt family": _lines(view["patching_exact"], "target_family")}
    names = [
        f"{position}, layer {layer}: {edit}" if position else "corrupt run"
        for position, layer, edit in zip(
            *(scored[label].values for label in ("position", "layer", "edit")), strict=True
        )
    ]
    panels = {}
    for title, metric in {"Corrupt rhymes": "target_rhymes", "Clean rhymes": "rhymes"}.items():
        edited = percent(scored[metric]).transpose("condition", "example").values
        rows = {"clean run": percent(scored[BASELINE + metric]).values}
        rows |= dict(zip(names, edited, strict=True))
        panels[title] = {x: analysis.mean_interval(rows[x], within=PERCENT) for x in rows}
    return [
        Section("By layer and position", _HOW_SCORED, curves(exact, "Layer", "%")),
        Section("Confirmed by sampling", _HOW_SAMPLED, dots(panels, "%")),
    ]


def _at_all_layers(view: View, positions: Sequence[str]) -> pd.DataFrame:
    """Returns the outcomes of the clean and corrupt runs, and of each position's patch."""
    scored, published = view["patching"], {WORD: "{all_word}", NEWLINE: "{all_newline}"}

    def row(name: str, prefix: str = "", **labels: Any) -> dict[str, str]:
        outcomes = scored[f"{prefix}target_outcome"]
        shares = {f"Corrupt: {x}": outcomes == x for x in OUTCOMES if x != "no rhyme"}
        shares["Clean: rhyme"] = scored[f"{prefix}rhymes"]
        ours = {title: shown(percent(x, **labels), within=PERCENT) for title, x in shares.items()}
        return {"Run": name, "Paper": view.published(published.get(name, "")) or NONE} | ours

    patched = [row(name, edit="patch", position=name, layer="all") for name in positions]
    return pd.DataFrame([row("Clean run", BASELINE), row("Corrupt run", edit="corrupt"), *patched])


def _route(exact: xr.Dataset, effects: np.ndarray, word: str, newline: str) -> str:
    """Names the route, from the effects and verdicts of patching the word and the newline."""
    if word != HOLDS:
        return "Route: not found. Patching the rhyme word does not clearly move the rhyme."
    last_read = f"The rhyme word is last read in layer {fading(exact, WORD)[0]}"
    if newline == HOLDS:
        relayed = f"the newline in layer {fading(exact, NEWLINE)[0]}"
        return f"Route: through the newline. {last_read}, and {relayed}."
    if newline == FAILS:
        return f"Route: direct. {last_read}, and the newline does not carry the rhyme."
    # Few pairs cannot show that the newline's effect is under the margin. They can show that it is
    # less than the word's, which a route through the newline would not allow.
    (_, seen), (word_least, _), (_, newline_most) = analysis.mean_interval(effects, within=POINTS)
    if seen < MARGIN and newline_most < word_least:
        return (
            f"Route: direct. {last_read}, and patching it is worth at least {word_least:.0f} "
            f"points, against at most {newline_most:.0f} for the newline."
        )
    return f"Route: undecided. {last_read}, but the newline's effect is inconclusive."
