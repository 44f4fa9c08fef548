"""Which heads and MLPs carry the rhyme: ranked on some pairs, and patched on the others."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

import interventions as iv
import llm_jax
from experiments.cli import terminal
from experiments.rhyme import couplets
from experiments.rhyme.bench import Bench
from experiments.study.points import change
from experiments.study.suite import Results

NEWLINE, LAST = "newline", "before the rhyme"
PLACES: dict[str, Any] = {NEWLINE: couplets.newline, LAST: -1}
Head = tuple[int, int]


def run(bench: Bench) -> Results:
    """Ranks heads and MLPs at the newline and before the rhyme, then patches the top k of them."""
    about = xr.Dataset(coords=bench.about_pairs())
    choosing, testing = about.choosing.values, ~about.choosing.values
    clean, corrupt = bench.forced("clean"), bench.forced("corrupt")
    with terminal.spinner("Ranking heads"):
        found = [_rank(bench, clean[choosing], corrupt[choosing], place) for place in PLACES]
        ranks = xr.concat(found, "position")
        exact = bench.exact(clean[testing], _patches(bench, corrupt[testing], ranks, list(PLACES)))
    # Sampling goes on from the start of line two, so it has no place before the rhyme to patch.
    prompts, donors = (bench.encode(bench.pairs, x, "start")[testing] for x in ("clean", "corrupt"))
    sampled = bench.sampled(prompts, _patches(bench, donors, ranks, [NEWLINE]))
    coords = about.isel(example=testing).coords
    return Results(
        {
            "circuits": sampled.assign_coords(coords),
            "circuits_exact": exact.assign_coords(coords),
            "ranks": ranks,
        }
    )


def _rank(bench: Bench, clean: llm_jax.Prompts, corrupt: llm_jax.Prompts, place: str) -> xr.Dataset:
    """Returns each head's attention to the rhyme word, and each head's and MLP's exact effect."""
    config, at = bench.model.config, {"donor": corrupt, "layer": iv.each, "position": PLACES[place]}
    edits = [
        iv.compose(iv.patch("z", head=iv.each, **at), name="heads"),
        iv.compose(iv.patch("mlp_out", **at), name="MLPs"),
    ]
    result = bench.exact(clean, edits)

    def effect(edit: str, *axes: str) -> xr.Variable:
        return change(iv.grid_of(result, edit, *axes), "target_family").mean("example").variable

    looks = iv.record("pattern", position=PLACES[place], key=couplets.rhyme_word)
    pattern = bench.sweep(clean, None, record=looks, metrics=False).pattern.values
    weights = pattern.reshape(len(clean), config.layers, config.heads, -1)
    found = {
        "effect": effect("heads", "layer", "head"),
        "attention": (("layer", "head"), np.nansum(weights, -1).mean(0)),
        "mlp_effect": effect("MLPs", "layer"),
    }
    return xr.Dataset(found).expand_dims(position=[place])


def ranked(values: xr.DataArray) -> list[Head]:
    """Returns the layer and number of every head, from the highest value down."""
    order = np.argsort(-values.values, axis=None, kind="stable")
    return [divmod(int(index), values.sizes["head"]) for index in order]


def _patches(
    bench: Bench, corrupt: llm_jax.Prompts, ranks: xr.Dataset, places: Sequence[str]
) -> list[iv.Edit]:
    """Returns patches of the top heads and MLPs at each place, their controls, and a ceiling."""
    word: dict[str, Any] = {"donor": corrupt, "position": couplets.rhyme_word}
    # On a direct path, a head keeps its clean query, and only what it reads at the word changes.
    # One run gives that for every head, since no layer passes its change on to the next.
    direct = iv.compose(
        iv.patch("k", **word), iv.patch("v", **word), iv.restore("attn_out", position="prompt")
    )
    edits = []
    for place in places:
        head_sets, mlp_sets = _sets(bench, ranks.sel(position=place))
        for name, k, heads in head_sets:
            source: dict[str, Any] = {"under": direct} if name == "path" else {"donor": corrupt}
            among = iv.places(["layer", "head"], heads)
            edit = iv.patch("z", among=among, position=PLACES[place], **source)
            listed = " ".join(f"L{layer}H{head}" for layer, head in heads)
            labels = {"position": place, "layer": "", "heads": listed, "among": None}
            edits.append(iv.compose(edit, name=name).labelled(k=k, **labels))
        for name, k, layers in mlp_sets:
            edit = iv.patch("mlp_out", donor=corrupt, layer=layers, position=PLACES[place])
            listed = " ".join(map(str, layers))
            edits.append(iv.compose(edit, name=name).labelled(position=place, layer=listed, k=k))
    # The prompts differ in one word, so with its embedding this is the corrupt run.
    ceiling = iv.compose(iv.patch("resid_pre", layer=0, **word), name="corrupt")
    return [*edits, ceiling.labelled(site="", layer="", position="")]


def _sets(
    bench: Bench, ranks: xr.Dataset
) -> tuple[list[tuple[str, int, list[Head]]], list[tuple[str, int, list[int]]]]:
    """Returns the sets of heads, and of MLPs' layers, to patch at one place: each by name and k."""
    config = bench.model.config
    rng, draws = np.random.default_rng(bench.seed), range(bench.protocol.controls)
    by_effect, by_attention = ranked(ranks.effect), ranked(ranks.attention)
    layers = np.argsort(-ranks.mlp_effect.values, kind="stable").tolist()
    head_sets, mlp_sets = [], []
    for k in (k for k in bench.protocol.top if k <= len(by_effect)):
        top = by_effect[:k]
        head_sets += [
            ("heads by effect", k, top),
            ("heads by attention", k, by_attention[:k]),
            ("path", k, top),
        ]
        head_sets += [("random heads", k, _same_layers(top, config.heads, rng)) for _ in draws]
        if k <= config.layers:
            mlp_sets.append(("MLPs by effect", k, layers[:k]))
            others = layers[k:] or layers
            mlp_sets += [("random MLPs", k, rng.permutation(others)[:k].tolist()) for _ in draws]
    return head_sets, mlp_sets


def _same_layers(top: Sequence[Head], heads: int, rng: np.random.Generator) -> list[Head]:
    """Draws as many other heads from each layer. A layer with too few gives all that it has."""
    drawn = []
    for layer in sorted({layer for layer, _ in top}):
        others = [head for head in rng.permutation(heads).tolist() if (layer, head) not in top]
        drawn += [(layer, head) for head in others[: heads - len(others)]]
    return drawn
