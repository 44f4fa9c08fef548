"""What an autoencoder's features do: how well they reconstruct, when they fire, and with what."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float, Int

from analysis import pooled
from analysis.activations import text
from analysis.activations.reading import Activations, on_disk
from analysis.activations.streaming import Stream
from analysis.fitted.autoencoder import Autoencoder
from analysis.fitted.encoding import encoded_blocks, features_alone, with_errors
from analysis.fitted.loss_recovered import loss_recovered
from analysis.fitted.probes import Labels, by_step, chosen_labels
from analysis.fitted.promoted import promoted
from analysis.fitted.top_examples import top_examples
from interventions import InputError

__all__ = [
    "activity",
    "loss_recovered",
    "matched_features",
    "promoted",
    "reconstruction",
    "survey",
    "top_examples",
]

Chosen = Bool[np.ndarray, "example"]


def _encoded(
    autoencoder: Autoencoder, activations: Activations, chosen: Chosen
) -> Iterator[tuple[np.ndarray, Float[np.ndarray, "example step position feature"], np.ndarray]]:
    """Yields blocks of examples, their features, and each position's squared error.

    Both are 0 at positions that do not count.
    """
    autoencoder.origin.require(activations.origin, "This autoencoder")
    for examples in activations.blocks(chosen):
        h, errors = with_errors(autoencoder, activations.read(examples))
        counted = activations.counted[examples][:, None]
        yield examples, np.asarray(h) * counted[..., None], np.asarray(errors) * counted


def reconstruction(
    autoencoder: Autoencoder, activations: Activations | Stream, test: Chosen | None = None
) -> xr.Dataset:
    """Returns `l0`, the features active at a position, and `variance_explained`, by example.

    The mean of each over `example` is its value over all steps and counted positions. The variance
    is about the mean of those activations. A stream's examples are its documents.
    """
    if isinstance(activations, Stream):
        examples, (counts, active, errors, spreads) = _document_sums(autoencoder, activations, test)
    else:
        test = _all_or(test, activations)
        examples = np.flatnonzero(test)
        counts, active, errors, spreads = _example_sums(autoencoder, activations, test)
    explained = 1 - pooled.ratio(errors, spreads) if spreads.any() else np.nan * errors
    scores = {"l0": pooled.ratio(active, counts), "variance_explained": explained}
    return xr.Dataset({name: ("example", x) for name, x in scores.items()}, {"example": examples})


def _all_or(chosen: Chosen | None, activations: Activations) -> Chosen:
    return np.ones(len(activations), bool) if chosen is None else chosen


def _example_sums(
    autoencoder: Autoencoder, activations: Activations, test: Chosen
) -> list[Float[np.ndarray, "example"]]:
    """Returns each example's positions, active features, squared error and squared deviation."""
    mean, active, errors, spreads = activations.spread(test)[0].mean(0), [], [], []
    for examples, h, error in _encoded(autoencoder, activations, test):
        distances = ((activations.read(examples) - mean) ** 2).sum(-1)
        active.extend((h > 0).sum((2, 3)).mean(1))
        errors.extend(error.mean((1, 2), dtype=float))
        spreads.extend((distances * activations.counted[examples][:, None]).mean((1, 2)))
    return [activations.counted[test].sum(1), *map(np.array, (active, errors, spreads))]


def _document_sums(
    autoencoder: Autoencoder, stream: Stream, test: Chosen | None
) -> tuple[Int[np.ndarray, "document"], Float[np.ndarray, "4 document"]]:
    """Returns the documents that have a counted token, and the same sums, from one pass."""
    corpus = stream.corpus
    documents = np.unique(corpus.window_documents[text.windows_in(corpus, test)])
    sums, totals = np.zeros((4, len(documents))), on_disk((len(documents), stream.width))
    # The mean is known only at the end. Sums about a point near it lose no digits.
    near, total = None, np.zeros(stream.width)
    for block, (h, errors) in encoded_blocks(with_errors, autoencoder, stream, test):
        near = block.values.mean((0, 1)) if near is None else near
        x, own = (
            block.values - near,
            documents.searchsorted(text.documents_of(corpus, block.tokens)),
        )
        by_vector = np.ones_like(errors), (h > 0).sum(-1), errors, (x**2).sum(-1, dtype=float)
        np.add.at(sums.T, own, np.sum(by_vector, -1).T)
        for document in np.unique(own):
            totals[document] += x[own == document].sum((0, 1))
        total += x.sum((0, 1), dtype=float)
    shift = total / sums[0].sum()
    sums[3] += sums[0] * (shift @ shift) - 2 * (totals @ shift.astype(np.float32))
    return documents, sums


def survey(
    autoencoder: Autoencoder,
    activations: Activations | Stream,
    chosen: Chosen | None = None,
    targets: Mapping[str, Labels] | None = None,
) -> xr.Dataset:
    """Returns each feature's firing `rate` and `mean` activation over the chosen examples.

    For targets of 0 and 1, `correlation` is Pearson's r over all steps, and `correlation_by_step`
    is within each. It is 0 where the feature or the target does not vary.
    """
    targets, steps = targets or {}, len(activations.steps)
    fires, total = np.zeros((2, autoencoder.features))
    # Over each target's labelled positions: the sums of 1, y, h, h² and h y.
    sums = np.zeros((5, steps, len(targets), autoencoder.features))
    for h, labels in _with_labels(autoencoder, activations, chosen, targets):
        fires, total = fires + (h > 0).sum((0, 1)), total + h.sum((0, 1), dtype=float)
        if labels:
            truth = np.stack(labels, 1)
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
            "target": np.array(list(targets), str),
            "step": list(activations.steps),
        },
    )


def _with_labels(
    autoencoder: Autoencoder,
    activations: Activations | Stream,
    chosen: Chosen | None,
    targets: Mapping[str, Labels],
) -> Iterator[tuple[Float[np.ndarray, "step row feature"], list[Int[np.ndarray, "#step row"]]]]:
    """Yields blocks of features, with each target's labels for them."""
    if isinstance(activations, Stream):
        classes = [text.by_token(activations.corpus, *target) for target in targets.items()]
        for block, h in encoded_blocks(features_alone, autoencoder, activations, chosen):
            yield h.swapaxes(0, 1), [own[None, block.tokens] for own in classes]
        return
    chosen = _all_or(chosen, activations)
    labels = chosen_labels(activations, targets, chosen)
    for examples, h, _ in _encoded(autoencoder, activations, chosen):
        yield by_step(h), [by_step(target[examples]) for target in labels.values()]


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
    if isinstance(activations, Stream):
        raise InputError("activity takes what collect keeps. For a stream, use top_examples.")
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
