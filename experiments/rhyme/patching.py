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
from experiments.rhyme.bench import Bench, along_condition
from experiments.rhyme.view import (
    MARGIN,
    MOVES,
    View,
    by_layer,
    conclude,
    layers_of,
    peak,
    tested,
)
from experiments.study.points import change, percent
from experiments.study.suite import Results
from experiments.study.verdicts import Claim
from interventions.extend import BASELINE

WORD, NEWLINE = PLACES = ("rhyme word", "newline")
_UNRELATED = couplets.Line("The forecast is for mild and cloudy weather", "weather", "")
_CONTROLS = ("zero", "unrelated")
_EXACT = "Patching the {} raises the corrupt family's probability."


def run(bench: Bench) -> Results:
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

    def patches(donor: llm_jax.Prompts, layers: Sequence[int]) -> list[iv.Edit]:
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
                found += [edit.labelled(position=name, kind=kind) for kind, edit in edits.items()]
        return found

    def finished(patched: xr.Dataset, corrupt_run: xr.Dataset) -> xr.Dataset:
        # The edits are named only now, since a stored sweep would not resume under other names.
        patched = patched.drop_vars("edit").rename(kind="edit")
        return _with_ceiling(patched, corrupt_run).assign_coords(bench.about_pairs())

    forced, every = bench.forced("corrupt"), range(bench.model.config.layers)
    exact = bench.exact(bench.forced("clean"), patches(forced, every))
    sampled = bench.sampled(clean, patches(corrupt, bench.layers))
    return Results(
        {
            "patching": finished(sampled, bench.sampled(corrupt)),
            "patching_exact": finished(exact, bench.exact(forced)),
        }
    )


def _with_ceiling(patched: xr.Dataset, corrupt_run: xr.Dataset) -> xr.Dataset:
    """Adds the unedited run of the corrupt prompts as a last condition, named "corrupt"."""
    last = patched.isel(condition=[-1])
    values = {
        name: corrupt_run[f"{BASELINE}{name}"].variable.set_dims(x.dims)
        for name, x in last.items()
        if "condition" in x.dims
    }
    blank = {str(name): "" for name, x in last.coords.items() if x.dims == ("condition",)}
    labels = along_condition([blank | {"edit": "corrupt"}]) | {
        "condition": last.condition.values + 1
    }
    both = [patched, last.assign(values).assign_coords(labels)]
    return xr.concat(both, "condition", data_vars="minimal", coords="minimal", compat="override")


def report(view: View) -> Report:
    """Tests which position carries the rhyme, and finds the layer that reads it from there."""
    scored, exact = view["patching"], view["patching_exact"]
    sampled_layers = layers_of(scored, edit="patch")
    best = {
        place: {
            "position": place,
            "layer": peak(exact.target_family, sampled_layers, edit="patch", position=place),
        }
        for place in PLACES
    }
    effects = {
        place: change(tested(exact), "target_family", edit="patch", **at)
        for place, at in best.items()
    }
    claims = []
    for place, at in best.items():
        form = "{peak_word}%" if place == WORD else "{peak_newline}%"
        own, *others = (
            change(tested(scored), "target_rhymes", edit=kind, **at)
            for kind in ("patch", *_CONTROLS)
        )
        claims += [
            Claim(
                f"Patching the {place}, at its peak layer, brings on the corrupt rhyme.",
                {"": own},
                **MOVES,
                paper=view.published(f"Reaches {form}"),
            ),
            Claim(_EXACT.format(place), {"": effects[place]}, **MOVES),
            Claim(
                f"At the {place}, it does so more than a zero or an unrelated donor.",
                {kind: own - other for kind, other in zip(_CONTROLS, others, strict=True)},
                **MOVES,
            ),
        ]
    positions = [str(name) for name in dict.fromkeys(scored.position.values) if name]

    def lines(result: xr.Dataset, metric: str, wanted: dict[str, Any]) -> dict[str, Curve]:
        layers = layers_of(result, edit="patch")
        bounds = {
            "Floor: clean run": percent(result[BASELINE + metric]),
            "Ceiling: corrupt run": percent(result[metric], edit="corrupt"),
        }
        levels = {name: Curve(layers, np.full(len(layers), x.mean())) for name, x in bounds.items()}
        return levels | {name: by_layer(result[metric], **x) for name, x in wanted.items()}

    by_position = {name: {"edit": "patch", "position": name} for name in positions}
    measures = {
        "Sampled: corrupt rhymes": lines(scored, "target_rhymes", by_position),
        "Exact: corrupt family": lines(exact, "target_family", by_position),
    }
    controls = {
        place.capitalize(): lines(
            scored,
            "target_rhymes",
            {kind: {"edit": kind, "position": place} for kind in ("patch", *_CONTROLS)},
        )
        for place in PLACES
    }
    sections = [
        Section(
            "By layer and position",
            "A layer is a block's input, so layer 0 is the embedding. Sampling goes on from three "
            "words of line two. The exact score is the probability, after a fixed line two, that "
            "the next token is a whole word that rhymes with the corrupt word.",
            curves(measures, "Layer", "%"),
        ),
        Section(
            "Controls",
            "Sampled corrupt rhymes. The unrelated donor is a line about the weather.",
            curves(controls, "Layer", "%"),
        ),
        Section(
            "At all layers at once",
            "Outcomes in percent, against the corrupt word and the clean one.",
            table=_at_all_layers(view, positions),
        ),
    ]
    split = (
        f"Peak layers were chosen on {int(scored.choosing.sum())} pairs and tested on the other "
        f"{int((~scored.choosing).sum())}: layer {best[WORD]['layer']} at the rhyme word, and "
        f"{best[NEWLINE]['layer']} at the newline."
    )
    verdicts = analysis.judge(claims).set_index("claim").verdict
    by_place = [verdicts[_EXACT.format(place)] for place in PLACES]
    route = _route(exact, np.array(list(effects.values())), *by_place)
    return conclude("Patching", [route, split], claims, sections)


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

    def read_in(place: str) -> int:
        """The last block whose input there still has half of the peak effect."""
        layers = layers_of(exact, edit="patch")
        at = {"edit": "patch", "position": place}
        gains = np.array([change(exact, "target_family", layer=n, **at).mean() for n in layers])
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
