"""The windows of a corpus in which some features are most active, found in one pass."""

import dataclasses
import functools
import heapq
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import xarray as xr
from jaxtyping import Float, Int

import interventions as iv
from analysis.activations import text
from analysis.activations.streaming import Stream
from analysis.fitted.autoencoder import Autoencoder
from analysis.fitted.encoding import encoded_blocks, feature_numbers, features_alone, require_fit
from analysis.fitted.promoted import promoted
from interventions.extend import check_number

_MOST_EXAMPLES = 100_000
# A window's peak, its number negated so that the earlier of two equal ones wins, and its values.
_Example = tuple[float, int, Float[np.ndarray, "token"]]


@dataclasses.dataclass(frozen=True, eq=False)
class TopExamples:
    """What `top_examples` returns. In a notebook it shows itself, with the tokens shaded.

    Attributes:
        examples: `rate`, the share of tokens at which each `feature` is active. By `rank`, each
            example's `peak`, `document` and `window`, or NaN and -1 if the feature has no more.
            By `position` in that window, its `token` and `activation`, which is NaN at the first
            token and after the last.
        promoted: What `features.promoted` returns, or why the site has no such tokens.
        about: The site and the text, in words.
    """

    examples: xr.Dataset
    promoted: xr.Dataset | str
    about: str

    def html(self, *, before: int = 24, after: int = 8) -> str:
        """Returns a fragment of a page, with so many tokens around each peak. It has no script."""
        from analysis.figures import of_features

        return of_features.fragment(self.examples, self.promoted, self.about, before, after)

    def save(self, path: str | os.PathLike[str], **around: int) -> None:
        """Writes a new page, which needs no other file. The options are those of `html`."""
        from analysis.figures import of_features

        page = of_features.page(self.html(**around))
        try:
            with Path(path).expanduser().open("x", encoding="utf-8") as file:
                file.write(page)
        except FileExistsError:
            raise iv.InputError(f"{path} already exists. Choose a new file.") from None
        except OSError as error:
            raise iv.InputError(f"Cannot write {path}: {error.strerror}.") from None

    def _repr_html_(self) -> str:
        return self.html()

    def __repr__(self) -> str:
        return f"Top examples of {self.examples.sizes['feature']:,} features: {self.about}"


def top_examples(
    autoencoder: Autoencoder,
    stream: Stream,
    features: int | Iterable[int],
    chosen: text.Documents | None = None,
    *,
    top: int = 10,
) -> TopExamples:
    """Finds the `top` windows in which each feature peaks highest. Memory holds only those.

    Args:
        autoencoder: Fitted here, or published.
        stream: The text, at one layer.
        features: One, or several, which share the pass.
        chosen: The documents to search; by default all.
        top: Windows to keep for each feature. One in which it is never active is not kept.
    """
    require_fit(autoencoder, stream, one_layer_for="top_examples")
    numbers = feature_numbers(autoencoder, features)
    check_number(f"top, for {len(numbers):,} features,", top, 1, _MOST_EXAMPLES // len(numbers))
    best: list[list[_Example]] = [[] for _ in numbers]
    fires, to_beat = np.zeros((2, len(numbers)))
    for window, h in _by_window(autoencoder, stream, numbers, chosen):
        fires, peaks = fires + (h > 0).sum(0), h.max(0)
        for f in np.flatnonzero((peaks > 0) & (peaks >= to_beat)):
            keep = heapq.heappushpop if len(best[f]) == top else heapq.heappush
            keep(best[f], (float(peaks[f]), -window, h[:, f].copy()))
            to_beat[f] = best[f][0][0] if len(best[f]) == top else 0
    count = stream.count(chosen)
    examples = _laid_out(stream.corpus, best, top).assign(rate=("feature", fires / count))
    try:
        tokens: xr.Dataset | str = promoted(autoencoder, stream.model, numbers, **stream.where)
    except iv.InputError as error:
        tokens = str(error)
    about = f"{stream.site} of layer {stream.steps[0]}, in {count:,} tokens"
    return TopExamples(examples.assign_coords(feature=numbers), tokens, about)


def _by_window(
    autoencoder: Autoencoder,
    stream: Stream,
    features: Int[np.ndarray, "feature"],
    chosen: text.Documents | None,
) -> Iterator[tuple[int, Float[np.ndarray, "token feature"]]]:
    """Yields each window with some features' activations. Its tokens arrive in order."""
    corpus, parts = stream.corpus, []
    encode = functools.partial(features_alone, features=features)
    for block, h in encoded_blocks(encode, autoencoder, stream, chosen):
        windows = text.windows_of(corpus, block.tokens)
        cuts = np.flatnonzero(np.diff(windows)) + 1
        for window, part in zip(windows[[0, *cuts]], np.split(h[:, 0], cuts), strict=True):
            parts.append(part)
            if sum(map(len, parts)) == corpus.window_counts[window]:
                yield int(window), np.concatenate(parts)
                parts = []


def _laid_out(corpus: text.Corpus, best: list[list[_Example]], top: int) -> xr.Dataset:
    longest = 1 + max((len(values) for own in best for *_, values in own), default=0)
    peaks, windows = np.full((len(best), top), np.nan), np.full((len(best), top), -1)
    activations = np.full((len(best), top, longest), np.nan, np.float32)
    tokens = np.full(activations.shape, "", object)
    for f, own in enumerate(best):
        for rank, (peak, negated, values) in enumerate(sorted(own, reverse=True)):
            peaks[f, rank], windows[f, rank] = peak, -negated
            activations[f, rank, 1 : len(values) + 1] = values
            tokens[f, rank, : len(values) + 1] = corpus.spell(-negated)
    axes = ("feature", "rank", "position")
    return xr.Dataset(
        {
            "peak": (axes[:2], peaks),
            "document": (axes[:2], np.where(windows < 0, -1, corpus.window_documents[windows])),
            "window": (axes[:2], windows),
            "token": (axes, tokens),
            "activation": (axes, activations),
        },
        {"rank": np.arange(top), "position": np.arange(longest)},
    )
