"""Which heads and MLPs carry the rhyme: ranked on some pairs, and patched on the others."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Array, Float

import interventions as iv
import llm_jax
from experiments.cli import terminal
from experiments.rhyme import couplets
from experiments.rhyme.bench import Bench, Condition

NEWLINE, LAST = "newline", "before the rhyme"
PLACES: dict[str, Any] = {NEWLINE: couplets.newline, LAST: -1}
Head = tuple[int, int]


def run(bench: Bench) -> dict[str, xr.Dataset]:
    """Ranks heads and MLPs at the newline and before the rhyme, then patches the top k of them."""
    about = xr.Dataset(coords=bench.about_pairs())
    clean, corrupt = bench.forced("clean"), bench.forced("corrupt")
    choosing, testing = about.choosing.values, ~about.choosing.values
    with terminal.spinner("Ranking heads"):
        ranks = xr.concat(
            [_rank(bench, clean[choosing], corrupt[choosing], place) for place in PLACES],
            "position",
        )
        clean, corrupt = clean[testing], corrupt[testing]
        tests = [_Test.of(bench, clean, corrupt, ranks.sel(position=place)) for place in PLACES]
    pairs = [pair for pair, kept in zip(bench.pairs, testing, strict=True) if kept]
    exact, sampled = [], []
    for number, pair in enumerate(pairs):
        # Each pair has its own values to put in, and so its own call and its own random numbers.
        at_newline, at_last = (test.conditions(number) for test in tests)
        exact.append(bench.exact(clean[number], [*at_newline, *at_last, _ceiling(corrupt[number])]))
        prompt, donor = (bench.encode([pair], side, "start") for side in ("clean", "corrupt"))
        seed = (bench.seed + number) % 2**32
        sampled.append(bench.sampled(prompt, [*at_newline, _ceiling(donor)], seed=seed))
    coords = about.isel(example=testing).coords
    return {
        "circuits": xr.concat(sampled, "example").assign_coords(coords),
        "circuits_exact": xr.concat(exact, "example").assign_coords(coords),
        "ranks": ranks,
    }


def _ceiling(donor: llm_jax.Prompts) -> Condition:
    """The prompts differ in one word, so with its embedding this is the corrupt run."""
    return Condition(
        iv.patch("resid_pre", donor=donor, layer=0, position=couplets.rhyme_word),
        {"edit": "corrupt"},
    )


def _rank(bench: Bench, clean: llm_jax.Prompts, corrupt: llm_jax.Prompts, place: str) -> xr.Dataset:
    """Returns each head's attention to the rhyme word, and each head's and MLP's exact effect."""
    config, at = bench.model.config, {"donor": corrupt, "position": PLACES[place]}
    heads = [
        iv.patch("z", layer=n, head=h, **at) for n, h in np.ndindex(config.layers, config.heads)
    ]
    mlps = [iv.patch("mlp_out", layer=layer, **at) for layer in range(config.layers)]
    scores = bench.exact(clean, [Condition(edit, {}) for edit in heads + mlps]).target_family.values
    effects = 100 * (scores[:, 1:] - scores[:, :1]).mean(0)
    looks = iv.record("pattern", position=PLACES[place], key=couplets.rhyme_word)
    weights = _recorded(bench, clean, looks)[:, 0].reshape(
        len(clean), config.layers, config.heads, -1
    )
    found = {
        "effect": (("layer", "head"), effects[: len(heads)].reshape(config.layers, -1)),
        "attention": (("layer", "head"), np.nansum(weights, -1).mean(0)),
        "mlp_effect": ("layer", effects[len(heads) :]),
    }
    return xr.Dataset(found).expand_dims(position=[place])


def _recorded(
    bench: Bench, prompts: llm_jax.Prompts, record: Any, edits: Sequence[iv.Edit] = ()
) -> np.ndarray:
    """Returns a record as [example, condition, ...], where no edits make one condition."""
    result = bench.sweep(prompts, list(edits) or [iv.compose()], record=record, metrics=_nothing)
    return result[record.name].values


def _nothing(*outputs: Any) -> dict[str, Array]:
    return {}


def _put(x: Float[Array, "*axes"], value: Float[Array, "*axes"]) -> Float[Array, "*axes"]:
    return value


def ranked(values: xr.DataArray) -> list[Head]:
    """Returns the layer and number of every head, from the highest value down."""
    order = np.argsort(-values.values, axis=None, kind="stable")
    return [divmod(int(index), values.sizes["head"]) for index in order]


@dataclasses.dataclass(frozen=True)
class _Test:
    """The sets to patch at one place, and each test pair's values for them by layer."""

    place: str
    sets: list[tuple[str, int, Sequence[Head]]]
    mlp_sets: list[tuple[str, int, Sequence[int]]]
    heads: Float[np.ndarray, "example layer head channel"]
    paths: dict[int, Float[np.ndarray, "example head channel"]]
    mlps: Float[np.ndarray, "example layer width"]

    @classmethod
    def of(
        cls, bench: Bench, clean: llm_jax.Prompts, corrupt: llm_jax.Prompts, ranks: xr.Dataset
    ) -> "_Test":
        place, config = ranks.position.item(), bench.model.config
        rng, draws = np.random.default_rng(bench.seed), range(bench.protocol.controls)
        by_effect, by_attention = ranked(ranks.effect), ranked(ranks.attention)
        layers = np.argsort(-ranks.mlp_effect.values, kind="stable").tolist()
        sets: list[Any] = []
        mlp_sets: list[Any] = []
        for k in (k for k in bench.protocol.top if k <= len(by_effect)):
            top = by_effect[:k]
            sets += [
                ("heads by effect", k, top),
                ("heads by attention", k, by_attention[:k]),
                ("path", k, top),
            ]
            sets += [("random heads", k, _same_layers(top, config.heads, rng)) for _ in draws]
            if k <= config.layers:
                mlp_sets.append(("MLPs by effect", k, layers[:k]))
                others = layers[k:] or layers
                mlp_sets += [
                    ("random MLPs", k, rng.permutation(others)[:k].tolist()) for _ in draws
                ]
        at = {"position": PLACES[place]}
        heads, mlps = (
            _recorded(bench, corrupt, iv.record(site, **at))[:, 0] for site in ("z", "mlp_out")
        )
        # On a true path, a head keeps its clean query, and only what it reads at the word changes.
        used = sorted({layer for layer, _ in by_effect[: max(bench.protocol.top)]})
        word: dict[str, Any] = {"donor": corrupt, "position": couplets.rhyme_word}
        edits = [iv.compose(*(iv.patch(site, layer=n, **word) for site in "kv")) for n in used]
        read = _recorded(bench, clean, iv.record("z", layer=used, **at), edits)
        return cls(
            place, sets, mlp_sets, heads, {n: read[:, i, i] for i, n in enumerate(used)}, mlps
        )

    def conditions(self, example: int) -> list[Condition]:
        found, at = [], {"position": PLACES[self.place]}

        def add(name: str, k: int, site: str, members: Iterable[str], parts: list[iv.Edit]) -> None:
            labels = {"edit": name, "site": site, "position": self.place, "k": k}
            labels["heads" if site == "z" else "layer"] = " ".join(members)
            found.append(Condition(iv.compose(*parts), labels))

        for name, k, heads in self.sets:
            parts = [
                iv.apply(
                    "z",
                    _put,
                    self.paths[layer][example] if name == "path" else self.heads[example, layer],
                    layer=layer,
                    head=[head for own, head in heads if own == layer],
                    **at,
                )
                for layer in sorted({layer for layer, _ in heads})
            ]
            add(name, k, "z", (f"L{layer}H{head}" for layer, head in heads), parts)
        for name, k, layers in self.mlp_sets:
            parts = [
                iv.apply("mlp_out", _put, self.mlps[example, n], layer=n, **at) for n in layers
            ]
            add(name, k, "mlp_out", map(str, layers), parts)
        return found


def _same_layers(top: Sequence[Head], heads: int, rng: np.random.Generator) -> list[Head]:
    """Draws as many other heads from each layer. A layer with too few gives all that it has."""
    drawn = []
    for layer in sorted({layer for layer, _ in top}):
        others = [head for head in rng.permutation(heads).tolist() if (layer, head) not in top]
        drawn += [(layer, head) for head in others[: heads - len(others)]]
    return drawn
