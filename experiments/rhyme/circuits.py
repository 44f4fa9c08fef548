"""Which heads and MLPs carry the rhyme: ranked on some pairs, and patched on the others."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import interventions as iv
import llm_jax
from experiments.rhyme import couplets
from experiments.rhyme.bench import Bench
from experiments.rhyme.patching import LAST, NEWLINE, WORD
from experiments.rhyme.view import MARGIN
from experiments.study.points import change
from experiments.study.suite import Results

PLACES: dict[str, Any] = {NEWLINE: couplets.newline, LAST: -1}
HEADS, RANDOM, MLPS = "heads by effect", "random heads", "MLPs by effect"
_PUBLISHED_SIZE = 5
Head = tuple[int, int]


class _Set(NamedTuple):
    """Heads, or MLPs' layers, to patch together. At the rhyme word, heads' keys and values."""

    name: str
    place: str
    k: int
    members: list[Any]


def run(bench: Bench) -> Results:
    """Ranks heads and MLPs at the newline and before the rhyme, then patches the top k of them."""
    about, protocol = xr.Dataset(coords=bench.about_pairs()), bench.protocol
    choosing, testing = np.flatnonzero(about.choosing), np.flatnonzero(~about.choosing)
    clean, corrupt = bench.forced("clean"), bench.forced("corrupt")
    rankers = {NEWLINE: choosing[: protocol.ranked], LAST: choosing}
    found = [_rank(bench, clean[rows], corrupt[rows], place) for place, rows in rankers.items()]
    ranks = xr.concat(found, "position")
    sets = [x for place in PLACES for x in _sets(bench, ranks.sel(position=place), place)]
    exact = bench.exact(clean[testing], _patches(bench, corrupt[testing], sets))

    # Sampling goes on from the start of line two, so it has no place before the rhyme to patch.
    sets = [x for x in sets if x.place != LAST]
    if protocol.confirming:
        sets = _to_confirm(sets, ranks, claimed_size(x.k for x in sets if x.name == MLPS))
    rows = bench.confirming()
    prompts, donors = (bench.encode(bench.pairs, x, "start")[rows] for x in ("clean", "corrupt"))
    sampled = bench.sampled(prompts, _patches(bench, donors, sets))
    return Results(
        {
            "circuits": sampled.assign_coords(about.isel(example=rows).coords),
            "circuits_exact": exact.assign_coords(about.isel(example=testing).coords),
            "ranks": ranks,
        }
    )


def claimed_size(sizes: Iterable[int]) -> int:
    """Returns the k that claims are about: the published 5, or the largest below it."""
    return max(k for k in sizes if k <= _PUBLISHED_SIZE)


def _to_confirm(sets: Sequence[_Set], ranks: xr.Dataset, k: int) -> list[_Set]:
    """Returns the sets of k; but those at the newline only if its top heads or MLPs do anything."""
    newline = ranks.sel(position=NEWLINE)
    gains = [np.sort(x.values, None)[-k:].sum() for x in (newline.effect, newline.mlp_effect)]
    return [x for x in sets if x.k == k and (x.place != NEWLINE or max(gains) > MARGIN)]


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
        "pairs": len(clean),
    }
    return xr.Dataset(found).expand_dims(position=[place])


def ranked(values: xr.DataArray) -> list[Head]:
    """Returns the layer and number of every head, from the highest value down."""
    order = np.argsort(-values.values, axis=None, kind="stable")
    return [divmod(int(index), values.sizes["head"]) for index in order]


def _patches(bench: Bench, corrupt: llm_jax.Prompts, sets: Sequence[_Set]) -> list[iv.Edit]:
    """Returns a patch of each set, and a ceiling."""
    config = bench.model.config
    word: dict[str, Any] = {"donor": corrupt, "position": couplets.rhyme_word}
    # On a direct path, a head keeps its clean query, and only what it reads at the word changes.
    # One run gives that for every head, since no layer passes its change on to the next.
    direct = iv.compose(
        iv.patch("k", **word), iv.patch("v", **word), iv.restore("attn_out", position="prompt")
    )

    def patch(name: str, place: str, k: int, members: list[Any]) -> iv.Edit:
        if "MLPs" in name:
            edit = iv.patch("mlp_out", donor=corrupt, layer=members, position=PLACES[place])
            listed = " ".join(map(str, members))
            return iv.compose(edit, name=name).labelled(position=place, layer=listed, k=k)
        if place == WORD:
            read = {(layer, head * config.kv_heads // config.heads) for layer, head in members}
            among = iv.places(["layer", "kv_head"], sorted(read))
            edits = [iv.patch(site, among=among, **word) for site in "kv"]
        else:
            source: dict[str, Any] = {"under": direct} if name == "path" else {"donor": corrupt}
            among = iv.places(["layer", "head"], members)
            edits = [iv.patch("z", among=among, position=PLACES[place], **source)]
        listed = " ".join(f"L{layer}H{head}" for layer, head in members)
        labels = {"position": place, "layer": "", "heads": listed, "among": None}
        return iv.compose(*edits, name=name).labelled(k=k, **labels)

    # The prompts differ in one word, so with its embedding this is the corrupt run.
    ceiling = iv.compose(iv.patch("resid_pre", layer=0, **word), name="corrupt")
    return [*(patch(*x) for x in sets), ceiling.labelled(site="", layer="", position="")]


def _sets(bench: Bench, ranks: xr.Dataset, place: str) -> list[_Set]:
    """Returns the top heads and MLPs of one place, and their controls."""
    config = bench.model.config
    rng, draws = np.random.default_rng(bench.seed), range(bench.protocol.controls)
    by_effect, by_attention = ranked(ranks.effect), ranked(ranks.attention)
    layers = np.argsort(-ranks.mlp_effect.values, kind="stable").tolist()
    sets = []
    for k in (k for k in bench.protocol.top if k <= len(by_effect)):
        top = by_effect[:k]
        heads = [(HEADS, top), *((RANDOM, _same_layers(top, config.heads, rng)) for _ in draws)]
        named: list[tuple[str, Any]] = [heads[0], ("heads by attention", by_attention[:k])]
        named += [("path", top), *heads[1:]]
        if k <= config.layers:
            others = layers[k:] or layers
            named.append((MLPS, layers[:k]))
            named += [("random MLPs", rng.permutation(others)[:k].tolist()) for _ in draws]
        sets += [_Set(name, place, k, members) for name, members in named]
        if place == LAST:
            # What these heads read at the rhyme word lasts through any line two that is sampled.
            sets += [_Set(name, WORD, k, members) for name, members in heads]
    return sets


def _same_layers(top: Sequence[Head], heads: int, rng: np.random.Generator) -> list[Head]:
    """Draws as many other heads from each layer. A layer with too few gives all that it has."""
    drawn = []
    for layer in sorted({layer for layer, _ in top}):
        others = [head for head in rng.permutation(heads).tolist() if (layer, head) not in top]
        drawn += [(layer, head) for head in others[: heads - len(others)]]
    return drawn
