"""Section 6.2: fit sparse autoencoders to the states, and remove their features."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import xarray as xr

import analysis
import interventions as iv
from analysis import features, geometry, pooled
from experiments.hrm import paper
from experiments.hrm.bench import STATES, Bench
from experiments.study.suite import Results

# The paper's stated L1, which barely bites, and one that makes features sparse.
WEAK_L1, L1 = 0.01, 2.0
FeatureSets = dict[str, list[list[int]]]


def run(bench: Bench) -> Results:
    """For each state: fits a range of autoencoders, then surveys and ablates the main one."""
    test, labels = bench.held_out("dictionary"), bench.labels("dictionary")
    labels, classes = {name: labels[name] for name in bench.binary}, _classes(bench, labels)
    sweeps, others, fitted = {}, {}, {}
    for state in STATES:
        activations = bench.activations(state, "dictionary")
        quality = []
        for name, autoencoder in _autoencoders(bench, state):
            fitted[f"{state}-{name}"] = autoencoder
            scores = features.reconstruction(autoencoder, activations, test)
            dead = (features.survey(autoencoder, activations, ~test).rate == 0).sum()
            cosines = np.abs(geometry.cosines(np.asarray(autoencoder.decoder)))
            overlap = cosines[np.triu_indices(len(cosines), 1)].mean()
            scores = scores.assign(features=autoencoder.features, dead=dead, mean_cosine=overlap)
            quality.append(scores.expand_dims(autoencoder=[name]))
        main = fitted[f"{state}-{quality[0].autoencoder.item()}"]
        survey = features.survey(main, activations, ~test, labels | classes)
        by_class = _best_of_each(main, activations, test, classes, survey)
        sets = _feature_sets(bench, survey, sorted(set(by_class.feature.values.tolist())))
        sweeps[state] = bench.sweep(bench.puzzles("sae"), _edits(bench, state, main, sets))
        others[f"{state}_activity"] = _activity(sets, survey)
        others[f"{state}_quality"] = xr.concat(quality, "autoencoder")
        others[f"{state}_survey"] = survey
        others[f"{state}_specialised"] = _specialised(
            main, activations, test, labels | classes, survey
        )
        others[f"{state}_classes"] = by_class
    results = Results.of(sweeps, **others, split=bench.split("dictionary"))
    return dataclasses.replace(results, fitted=fitted)


def _classes(bench: Bench, labels: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns a yes-or-no target for each digit or token of the model's own answer."""
    name, answers = next(iter(labels.items()))
    wanted = bench.puzzles("dictionary")
    return {
        f"{name} {bench.model.spell(token)!r}": np.where(
            answers < 0, -1, answers == token - wanted.token_offset
        ).astype(np.int8)
        for token in np.unique(wanted.labels[wanted.labels > 0]).tolist()
    }


def _best_of_each(
    autoencoder: analysis.Autoencoder,
    activations: analysis.Activations,
    test: np.ndarray,
    classes: dict[str, np.ndarray],
    survey: xr.Dataset,
) -> xr.Dataset:
    """Chooses the feature most correlated with each class, and measures it on other puzzles."""
    chosen = survey.correlation.sel(target=list(classes)).argmax("feature").values
    h = features.activity(autoencoder, activations, test, chosen.tolist())
    h = h.reshape(test.sum(), -1, len(chosen))
    truth = [values[test].reshape(test.sum(), -1) for values in classes.values()]
    r = [pooled.correlation(h[..., n], own, own >= 0) for n, own in enumerate(truth)]
    return xr.Dataset(
        {"r": (("target", "example"), np.array(r)), "feature": ("target", chosen)},
        {"target": list(classes), "example": np.flatnonzero(test)},
    )


def _autoencoders(bench: Bench, state: str) -> Iterator[tuple[str, analysis.Autoencoder]]:
    """Yields the main one first: the one that was given, or else TopK, as the paper's was."""
    if given := bench.given(analysis.Autoencoder, state):
        yield "given", given
        return
    activations, train = bench.activations(state, "dictionary"), ~bench.held_out("dictionary")
    _, steps, cells, width = activations.values.shape
    main = bench.protocol.autoencoder(width, int(train.sum()) * steps * cells)
    size, k = main.features, main.k or 1
    variants: list[tuple[int, int | None, float]] = [(size, k, 0), (size, None, L1)]
    if bench.is_twin:
        del variants[1:]
    elif state == "z_H":
        variants.append((size, None, WEAK_L1))
        for factor in bench.protocol.sae_sweep:
            other = round(factor * size)
            variants += [(other, k, 0), (size, max(round(factor * k), 1), 0)]
            variants += [(other, None, factor * L1), (size, None, factor * L1)]
    for count, most, l1 in dict.fromkeys(variants):
        name = f"{count}-top{most}" if most else f"{count}-l1-{l1:g}"
        recipe = main.model_copy(update={"features": count, "k": most, "l1": l1})
        yield (
            name,
            bench.cache.autoencoder(f"{state}-{name}", activations, recipe, train, seed=bench.seed),
        )


def _feature_sets(bench: Bench, survey: xr.Dataset, of_classes: list[int]) -> FeatureSets:
    """Returns the sets of features that each condition removes, one set at a time."""
    rng, draws, mean = (
        np.random.default_rng(bench.seed),
        bench.protocol.controls,
        survey["mean"].values,
    )
    order = np.argsort(-survey.rate.values, kind="stable")
    top, rest = np.split(order, [min(bench.protocol.top, len(order) // 2)])
    singly, random = top[:, None].tolist(), rng.permutation(rest)[:draws, None].tolist()
    return {
        "top": singly,
        "random": random,
        "reconstruction": [[]],
        "top, error kept": singly[:draws],
        "random, error kept": random,
        "matched, error kept": [
            features.matched_features(mean, one, rest, rng) for one in singly[:draws]
        ],
        "top together": [top.tolist()],
        "random together": [rng.permutation(rest)[: len(top)].tolist() for _ in range(draws)],
        "matched together": [
            features.matched_features(mean, top.tolist(), rest, rng) for _ in range(draws)
        ],
        "classes together": [of_classes],
        "matched to classes": [
            features.matched_features(mean, of_classes, np.setdiff1d(order, of_classes), rng)
            for _ in range(draws)
        ],
    }


def _activity(sets: FeatureSets, survey: xr.Dataset) -> xr.Dataset:
    """Returns the percentage of all activation that each condition removes, and its features."""
    mean = survey["mean"].values
    total = mean.sum() or 1
    shares = [np.mean([100 * mean[drawn].sum() / total for drawn in x]) for x in sets.values()]
    return xr.Dataset(
        {"share": ("edit", shares), "features": ("edit", [json.dumps(x) for x in sets.values()])},
        {"edit": list(sets)},
    )


def _edits(
    bench: Bench, state: str, autoencoder: analysis.Autoencoder, sets: FeatureSets
) -> list[iv.Edit]:
    edits = [iv.zero(state)]
    for name, chosen in sets.items():
        if state == "z_L" and name in ("top", "random", "classes together", "matched to classes"):
            continue
        # The paper edits everywhere. Ours edit what the autoencoder saw: cells that a step wrote.
        how: dict[str, Any] = {"position": bench.cells, "step": slice(min(1, bench.last), None)}
        how = {"keep_error": False} if name in ("top", "random", "reconstruction") else how
        edit = autoencoder.remove(bench.model, state, iv.each(chosen, name="draw"), **how)
        edits.append(iv.compose(edit, name=name))
    if state == "z_L":
        return edits
    rng, draws = np.random.default_rng(bench.seed), bench.protocol.controls
    probes, best = bench.directions
    directions = {
        "probe directions": [probes.direction(*pair) for pair in best.items()],
        "random directions": [
            geometry.random_directions(1, len(autoencoder.centre), rng) for _ in range(draws)
        ],
    }
    return [
        *edits,
        *(
            iv.compose(iv.project_out(state, iv.each(x, name="draw")), name=name)
            for name, x in directions.items()
            if x
        ),
    ]


def _specialised(
    autoencoder: analysis.Autoencoder,
    activations: analysis.Activations,
    test: np.ndarray,
    labels: dict[str, np.ndarray],
    survey: xr.Dataset,
) -> xr.Dataset:
    """Chooses the features most tied to a target, and measures them on other puzzles."""
    strength = abs(survey.correlation)
    chosen = np.argsort(-strength.max("target").values, kind="stable")[: len(paper.SPECIALISED)]
    ranked = np.argsort(-strength.values[:, chosen], axis=0, kind="stable")[:2].T
    h = features.activity(autoencoder, activations, test, chosen.tolist()).reshape(
        test.sum(), -1, len(chosen)
    )
    truth = [values[test].reshape(test.sum(), -1) for values in labels.values()]
    r = [
        [pooled.correlation(h[..., n], truth[t], truth[t] >= 0) for t in pair]
        for n, pair in enumerate(ranked)
    ]
    peaks = [
        abs(survey.correlation_by_step[:, t, f]).idxmax().astype(int).item()
        for f, (t, _) in zip(chosen, ranked, strict=True)
    ]
    return xr.Dataset(
        {
            "r": (("feature", "rank", "example"), np.array(r)),
            "target": (("feature", "rank"), survey.target.values[ranked]),
            "peak_step": ("feature", peaks),
        },
        {"feature": chosen, "example": np.flatnonzero(test)},
    )
