"""Runs an autoencoder over activations, a block at a time."""

from collections.abc import Iterator, Set
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from analysis.activations.streaming import Block, Stream
from analysis.activations.text import Documents
from analysis.fitted.autoencoder import Autoencoder
from interventions import InputError

# Blocks differ in length, so they are encoded in parts of one size, which share a program.
_VECTORS_AT_ONCE, _MOST_BYTES_OF_FEATURES = 256, 64 << 20


@jax.jit
def encode(
    autoencoder: Autoencoder, x: Float[Array, "*batch width"]
) -> tuple[Float[Array, "*batch feature"], Float[Array, "*batch"]]:
    """Returns the features, and the squared error of the reconstruction."""
    with jax.default_matmul_precision("highest"):
        h = autoencoder.encode(x)
        return h, ((autoencoder.decode(h) - x) ** 2).sum(-1)


def feature_numbers(autoencoder: Autoencoder, features: Any) -> Int[np.ndarray, "feature"]:
    """Returns one feature or several as an array without repeats, and refuses any other value."""
    chosen = np.ravel(list(features) if isinstance(features, Set) else features)
    whole = chosen.size and chosen.dtype.kind in "iu"
    if not (whole and chosen.min() >= 0 and chosen.max() < autoencoder.features):
        raise InputError(
            f"Features are numbered 0 to {autoencoder.features - 1}; got {features!r:.80}."
        )
    return np.array(list(dict.fromkeys(chosen.tolist())))


def require_fit(autoencoder: Autoencoder, stream: Stream) -> None:
    """Refuses a stream that an autoencoder was not made for."""
    if not isinstance(stream, Stream):
        raise InputError(
            f"This takes a stream of text, not {type(stream).__name__}. Make one with "
            "analysis.stream(model, corpus, site, layer=...)."
        )
    autoencoder.origin.require(stream.origin, "This autoencoder")
    if (width := autoencoder.decoder.shape[1]) != stream.width:
        raise InputError(f"This autoencoder has width {width}, and the stream has {stream.width}.")


def encoded_blocks(
    autoencoder: Autoencoder, stream: Stream, chosen: Documents | None
) -> Iterator[
    tuple[Block, Float[np.ndarray, "token step feature"], Float[np.ndarray, "token step"]]
]:
    """Yields a few of a stream's tokens at a time, with their features and squared errors."""
    require_fit(autoencoder, stream)
    vectors = min(_VECTORS_AT_ONCE, _MOST_BYTES_OF_FEATURES // (4 * autoencoder.features))
    size = max(vectors // len(stream.steps), 1)
    for block in stream.blocks(chosen):
        for first in range(0, len(block.tokens), size):
            part = Block(*(x[first : first + size] for x in block))
            count = len(part.tokens)
            h, errors = encode(
                autoencoder, np.pad(part.values, ((0, size - count), (0, 0), (0, 0)))
            )
            yield part, np.asarray(h)[:count], np.asarray(errors)[:count]
