"""Put the corrupt run's residual into the clean run, and see which word line two rhymes with."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import analysis
import interventions as iv
import llm_jax
from analysis.effects.claims import FAILS, HOLDS
from analysis.figures.of_estimates import curves
from analysis.figures.panels import Curve
from analysis.rhymes import OUTCOMES
from analysis.statistics import PERCENT, POINTS
from experiments.output.report import Report, Section
from experiments.output.wording import NONE, shown
from experiments.rhyme import couplets
from experiments.rhyme.bench import Bench, Condition
from experiments.rhyme.view import (
    MARGIN,
    MOVES,
    View,
    conclude,
    gain,
    layers_of,
    peak,
    percent,
    tested,
)
from experiments.study.verdicts import Claim

WORD, NEWLINE = PLACES = ("rhyme word", "newline")
_UNRELATED = couplets.Line("The forecast is for mild and cloudy weather", "weather", "")
_EXACT = "Patching the {} raises the corrupt family's probability."


def run(bench: Bench) -> dict[str, xr.Dataset]:
    """Patches each block's input at each position, and all blocks' at once."""
    pairs = bench.pairs
    clean, corrupt = (bench.encode(pairs, side, "start") for side in ("clean", "corrupt"))
    positions: dict[str, couplets.Selector] = {WORD: couplets.rhyme_word}
    if couplets.from_newline(-1)(clean) != couplets.rhyme_word_end(clean):
        positions["newline - 1"] = couplets.from_newline(-1)
    positions[NEWLINE] = couplets.newline
    positions |= {f"newline + {offset}": couplets.from_newline(offset) for offset in (1, 2, 3)}
    unrelated = llm_jax.encode(bench.model, _UNRELATED.prompt("with showers later on"))
    sources = {WORD: couplets.rhyme_word_end, NEWLINE: couplets.newline}

    def conditions(donor: llm_jax.Prompts, layers: Sequence[int]) -> list[Condition]:
        found = []
        for name, position in positions.items():
            for layer in [*layers, "all"]:
                at: dict[str, Any] = {"layer": layer, "position": position}
                edits = {"patch": iv.patch("resid_pre", donor=donor, **at)}
                if name in PLACES:
                    edits["zero"] = iv.zero("resid_pre", **at)
                    edits["unrelated"] = iv.patch(
                        "resid_pre", donor=unrelated, source_position=sources[name], **at
                    )
                labels = {"site": "resid_pre", "layer": layer, "position": name}
                found += [Condition(edit, labels | {"edit": kind}) for kind, edit in edits.items()]
        return found

    def with_ceiling(patched: xr.Dataset, ceiling: xr.Dataset) -> xr.Dataset:
        both = xr.concat(
            [patched, ceiling.assign_coords(edit=("condition", ["corrupt"]))], "condition"
        )
        return both.assign_coords(bench.about_pairs())

    forced, every = bench.forced("corrupt"), range(bench.model.config.layers)
    exact = bench.exact(bench.forced("clean"), conditions(forced, every))
    sampled = bench.sampled(clean, conditions(corrupt, bench.layers))
    return {
        "patching": with_ceiling(sampled, bench.sampled(corrupt)),
        "patching_exact": with_ceiling(exact, bench.exact(forced)),
    }


def report(view: View) -> Report:
    """Tests which position carries the rhyme, and finds the layer that reads it from there."""
    scored, exact = view["patching"], view["patching_exact"].target_family
    rate = scored.target_rhymes
    best = {
        place: {
            "position": place,
            "layer": peak(exact, layers_of(rate, edit="patch"), edit="patch", position=place),
        }
        for place in PLACES
    }
    claims = []
    for place, at in best.items():
        form = "{peak_word}%" if place == WORD else "{peak_newline}%"
        own = gain(tested(rate), edit="patch", **at)
        claims += [
            Claim(
                f"Patching the {place}, at its peak layer, brings on the corrupt rhyme.",
                {"": own},
                **MOVES,
                paper=view.published(f"Reaches {form}"),
            ),
            Claim(_EXACT.format(place), {"": gain(tested(exact), edit="patch", **at)}, **MOVES),
            Claim(
                f"At the {place}, it does so more than a zero or an unrelated donor.",
                {kind: own - gain(tested(rate), edit=kind, **at) for kind in ("zero", "unrelated")},
                **MOVES,
            ),
        ]
    positions = [str(name) for name in dict.fromkeys(rate.position.values) if name]

    def lines(values: xr.DataArray, wanted: dict[str, dict[str, Any]]) -> dict[str, Curve]:
        layers = layers_of(values, edit="patch")
        bounds = {"Floor: clean run": "none", "Ceiling: corrupt run": "corrupt"}
        levels = {
            name: Curve(layers, [percent(values, edit=edit).mean()] * len(layers))
            for name, edit in bounds.items()
        }
        return levels | {name: view.by_layer(values, **labels) for name, labels in wanted.items()}

    measures = {"Sampled: corrupt rhymes": rate, "Exact: corrupt family": exact}
    by_position = {name: {"edit": "patch", "position": name} for name in positions}
    controls = {
        place.capitalize(): lines(
            rate,
            {kind: {"edit": kind, "position": place} for kind in ("patch", "zero", "unrelated")},
        )
        for place in PLACES
    }
    published = {WORD: "{all_word}", NEWLINE: "{all_newline}"}
    cases = {"Clean run": {"edit": "none"}, "Corrupt run": {"edit": "corrupt"}}
    cases |= {name: labels | {"layer": "all"} for name, labels in by_position.items()}
    rows = [
        {"Run": name, "Paper": view.published(published.get(name, "")) or NONE}
        | {
            f"Corrupt: {outcome}": shown(
                percent(scored.target_outcome == outcome, **labels), within=PERCENT
            )
            for outcome in OUTCOMES
            if outcome != "no rhyme"
        }
        | {"Clean: rhyme": shown(percent(scored.rhymes, **labels), within=PERCENT)}
        for name, labels in cases.items()
    ]
    sections = [
        Section(
            "By layer and position",
            "A layer is a block's input, so layer 0 is the embedding. Sampling goes on from three "
            "words of line two. The exact score is the probability, after a fixed line two, that "
            "the next token is a whole word that rhymes with the corrupt word.",
            curves({title: lines(x, by_position) for title, x in measures.items()}, "Layer", "%"),
        ),
        Section(
            "Controls",
            "Sampled corrupt rhymes. The unrelated donor is a line about the weather.",
            curves(controls, "Layer", "%"),
        ),
        Section(
            "At all layers at once",
            "Outcomes in percent, against the corrupt word and the clean one.",
            table=pd.DataFrame(rows),
        ),
    ]
    split = (
        f"Peak layers were chosen on {int(rate.choosing.sum())} pairs and tested on the other "
        f"{int((~rate.choosing).sum())}: layer {best[WORD]['layer']} at the rhyme word, and "
        f"{best[NEWLINE]['layer']} at the newline."
    )
    verdicts = analysis.judge(claims).set_index("claim").verdict
    effects = [gain(tested(exact), edit="patch", **best[place]) for place in PLACES]
    route = _route(exact, np.array(effects), *(verdicts[_EXACT.format(place)] for place in PLACES))
    return conclude("Patching", [route, split], claims, sections)


def _route(exact: xr.DataArray, effects: np.ndarray, word: str, newline: str) -> str:
    """Names the route, from the effects and verdicts of patching the word and the newline."""

    def read_in(place: str) -> int:
        """The last block whose input there still has half of the peak effect."""
        layers = layers_of(exact, edit="patch")
        gains = np.array(
            [gain(exact, edit="patch", position=place, layer=n).mean() for n in layers]
        )
        return layers[np.flatnonzero(gains >= gains.max() / 2)[-1]]

    if word != HOLDS:
        return "Route: not found. Patching the rhyme word does not clearly move the rhyme."
    last_read = f"The rhyme word is last read in layer {read_in(WORD)}"
    if newline == HOLDS:
        return (
            f"Route: through the newline. {last_read}, and the newline in layer {read_in(NEWLINE)}."
        )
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
