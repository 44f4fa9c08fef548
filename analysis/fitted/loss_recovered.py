"""How much of a model's loss survives when an autoencoder's reconstruction replaces a site."""

from typing import Literal

import numpy as np
import xarray as xr
from jaxtyping import Array, Float

import interventions as iv
from analysis import statistics
from analysis.activations import streaming, text
from analysis.activations.streaming import Stream
from analysis.fitted.autoencoder import Autoencoder
from analysis.fitted.encoding import require_fit

_RUNS = ("clean", "spliced", "ablated")


def loss_recovered(
    autoencoder: Autoencoder,
    stream: Stream,
    test: text.Documents | None = None,
    *,
    ablation: Literal["zero", "mean"] = "zero",
) -> xr.Dataset:
    """Returns the next-token loss with a site as it is, reconstructed, and ablated.

    Each window's first token keeps its own activation in all three runs.

    Args:
        autoencoder: Fitted here, or published.
        stream: Gives the model, the text, and the site at one layer.
        test: The documents to score; by default all.
        ablation: What stands for knowing nothing: zeros, or the mean over those documents' tokens.

    Returns:
        `mean`, the ends `low` and `high` of its 95% interval over documents, and any `reason` for
        having none, over `measure`. The measures are the `clean`, `spliced` and `ablated` loss in
        nats a token; `increase`, which is spliced - clean; and `recovered`, which is
        (ablated - spliced) / (ablated - clean). `loss` has each document's own mean by `run`, and
        `tokens` how many it has.
    """
    require_fit(autoencoder, stream, one_layer_for="loss_recovered")
    corpus, windows = stream.corpus, text.windows_in(stream.corpus, test)
    where = {**stream.where, "position": "after_first"}
    edits = [
        autoencoder.splice(stream.model, stream.site, **where),
        _ablation(stream, test, ablation),
    ]
    documents, owners = np.unique(corpus.window_documents[windows], return_inverse=True)
    by_window = corpus.losses(stream.model, windows, edits)
    if not np.isfinite(by_window).all():
        window, run = np.argwhere(~np.isfinite(by_window))[0]
        raise iv.InputError(
            f"The {_RUNS[run]} loss of document {documents[owners[window]]} is NaN or infinite. "
            "Check the weights, or load the model in float32."
        )
    clean, spliced, ablated = sums = np.array([np.bincount(owners, x) for x in by_window.T])
    tokens = np.bincount(owners, corpus.window_counts[windows])
    ratios = {run: (total, tokens) for run, total in zip(_RUNS, sums, strict=True)}
    ratios |= {"increase": (spliced - clean, tokens)}
    ratios |= {"recovered": (ablated - spliced, ablated - clean)}
    ranges = dict.fromkeys(_RUNS, statistics.NOT_NEGATIVE)
    found = [
        statistics.estimate_ratio(
            *parts, ranges.get(name, statistics.UNBOUNDED), statistics.ERROR_RATE
        )
        for name, parts in ratios.items()
    ]
    ends = np.array([one.estimate for one in found]).T
    return xr.Dataset(
        {name: ("measure", x) for name, x in zip(("mean", "low", "high"), ends, strict=True)}
        | {
            "reason": ("measure", [str(one.reason) for one in found]),
            "loss": (("example", "run"), (sums / tokens).T),
            "tokens": ("example", tokens.astype(int)),
        },
        {"measure": list(ratios), "run": list(_RUNS), "example": documents},
        {"ablation": ablation},
    )


def _ablation(stream: Stream, test: text.Documents | None, kind: str) -> iv.Edit:
    where = {**stream.where, "position": "after_first"}
    if kind == "zero":
        return iv.zero(stream.site, **where)
    if kind != "mean":
        raise iv.InputError(f"The ablation is 'zero' or 'mean', not {kind!r}.")
    # An edit is given the whole site, even if it changes only some heads.
    whole = streaming.stream(stream.model, stream.corpus, stream.site, layer=stream.steps[0])
    total = sum(block.values.sum((0, 1), dtype=float) for block in whole.blocks(test))
    return iv.apply(stream.site, _replaced, np.float32(total / whole.count(test)), **where)


def _replaced(x: Float[Array, "*axes"], mean: Float[Array, "width"]) -> Float[Array, "*axes"]:
    return mean.reshape(x.shape)
