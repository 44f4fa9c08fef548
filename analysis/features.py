"""What an autoencoder's features do: how well they reconstruct, when they fire, and with what."""

from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

from analysis import pooled
from analysis.activations.reading import Activations
from analysis.fitted.autoencoder import Autoencoder
from analysis.fitted.probes import Labels, by_step, chosen_labels

Chosen = Bool[np.ndarray, "example"]


@jax.jit
def _encode(autoencoder: Autoencoder, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    with jax.default_matmul_precision("highest"):
        h = autoencoder.encode(x)
        return h, ((autoencoder.decode(h) - x) ** 2).sum(-1)


def _encoded(
    autoencoder: Autoencoder, activations: Activations, chosen: Chosen
) -> Iterator[tuple[np.ndarray, Float[np.ndarray, "example step position feature"], np.ndarray]]:
    """Yields blocks of examples, their features, and each position's squared error.

    Both are 0 at positions that do not count.
    """
    autoencoder.origin.require(activations.origin, "This autoencoder")
    for examples in activations.blocks(chosen):
        h, errors = _encode(autoencoder, activations.read(examples))
        counted = activations.counted[examples][:, None]
        yield examples, np.asarray(h) * counted[..., None], np.asarray(errors) * counted


def reconstruction(autoencoder: Autoencoder, activations: Activations, test: Chosen) -> xr.Dataset:
    """Returns `l0`, the features active at a position, and `variance_explained`, by example.

    The mean of each over `example` is its value over all steps and counted positions. The variance
    is about the mean of those activations.
    """
    mean, active, errors, spreads = activations.spread(test)[0].mean(0), [], [], []
    for examples, h, error in _encoded(autoencoder, activations, test):
        distances = ((activations.read(examples) - mean) ** 2).sum(-1)
        active.extend((h > 0).sum((2, 3)).mean(1))
        errors.extend(error.mean((1, 2), dtype=float))
        spreads.extend((distances * activations.counted[examples][:, None]).mean((1, 2)))
    l0 = pooled.ratio(np.array(active), activations.counted[test].sum(1))
    explained = np.full(len(errors), np.nan)
    if any(spreads):
        explained = 1 - pooled.ratio(np.array(errors), np.array(spreads))
    scores = {"l0": ("example", l0), "variance_explained": ("example", explained)}
    return xr.Dataset(scores, {"example": np.flatnonzero(test)})


def survey(
    autoencoder: Autoencoder,
    activations: Activations,
    chosen: Chosen,
    targets: Mapping[str, Labels] | None = None,
) -> xr.Dataset:
    """Returns each feature's firing `rate` and `mean` activation over the chosen examples.

    For targets of 0 and 1, `correlation` is Pearson's r over all steps, and `correlation_by_step`
    is within each. It is 0 where the feature or the target does not vary.
    """
    labels = chosen_labels(activations, targets or {}, chosen)
    steps = len(activations.steps)
    fires, total = np.zeros((2, autoencoder.features))
    # Over each target's labelled positions: the sums of 1, y, h, h² and h y.
    sums = np.zeros((5, steps, len(labels), autoencoder.features))
    for examples, block, _ in _encoded(autoencoder, activations, chosen):
        h = by_step(block)
        fires, total = fires + (h > 0).sum((0, 1)), total + h.sum((0, 1), dtype=float)
        if labels:
            truth = np.stack([by_step(target[examples]) for target in labels.values()], 1)
            known, y, h = (truth >= 0).astype(float), (truth > 0).astype(float), h.astype(float)
            sums[:2] += np.stack([known, y]).sum(-1, keepdims=True)
            sums[2:] += np.stack([known @ h, known @ h**2, y @ h])
    count = steps * activations.count(chosen)
    return xr.Dataset(
        {
            "rate": ("feature", fires / count),
            "mean": ("feature", total / count),
            "correlation": (("target", "feature"), _pearson(sums.sum(1))),
            "correlation_by_step": (("step", "target", "feature"), _pearson(sums)),
        },
        {
            "feature": np.arange(autoencoder.features),
            "target": np.array(list(labels), str),
            "step": list(activations.steps),
        },
    )


def _pearson(sums: Float[np.ndarray, "5 *rest"]) -> Float[np.ndarray, "*rest"]:
    """Returns Pearson's r of activations h and 0-or-1 labels y, from the sums of `survey`."""
    n, y, h, hh, hy = sums
    of_h = np.where(n * hh - h**2 > 1e-12 * n * hh, n * hh - h**2, 0)
    spread = np.sqrt(of_h * (n * y - y**2))
    return np.divide(n * hy - h * y, spread, out=np.zeros_like(spread), where=spread > 0)


def activity(
    autoencoder: Autoencoder, activations: Activations, chosen: Chosen, features: Sequence[int]
) -> Float[np.ndarray, "example step position feature"]:
    """Returns a few features' activations in the chosen examples; NaN where they do not count."""
    blocks = _encoded(autoencoder, activations, chosen)
    found = np.concatenate([h[..., list(features)] for _, h, _ in blocks])
    return np.where(activations.counted[chosen][:, None, :, None], found, np.nan)


def matched_features(
    mean: Float[np.ndarray, "feature"],
    like: Sequence[int],
    among: Int[np.ndarray, "other"],
    rng: np.random.Generator,
) -> list[int]:
    """Draws features from `among` whose mean activations add up to those of `like`.

    No one feature matches the most active ones, so the match is a set. Each is taken, in random
    order, if it brings the sum nearer; the sum falls short if `among` has too little in all.
    """
    missing, drawn = mean[list(like)].sum(), []
    for feature in rng.permutation(among).tolist():
        if 0 < mean[feature] < 2 * missing:
            drawn.append(feature)
            missing -= mean[feature]
    return drawn
