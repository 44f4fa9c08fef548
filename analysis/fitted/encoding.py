"""Runs an autoencoder over activations, a block at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PyTree

from analysis.activations.streaming import Block, Stream
from analysis.activations.text import Documents
from analysis.fitted import feature_sets
from analysis.fitted.autoencoder import Autoencoder
from interventions import InputError

# Blocks differ in length, so they are encoded in parts of one size, which share a program.
_VECTORS_AT_ONCE, _MOST_BYTES_OF_FEATURES = 256, 64 << 20


@jax.jit
def with_errors(
    autoencoder: Autoencoder, x: Float[Array, "*batch width"]
) -> tuple[Float[Array, "*batch feature"], Float[Array, "*batch"]]:
    """Returns the features, and the squared error of the reconstruction."""
    with jax.default_matmul_precision("highest"):
        h = autoencoder.encode(x)
        return h, ((autoencoder.decode(h, x) - x) ** 2).sum(-1)


@jax.jit
def features_alone(
    autoencoder: Autoencoder,
    x: Float[Array, "*batch width"],
    features: Int[Array, "listed"] | None = None,
) -> Float[Array, "*batch listed"]:
    """Returns all the features, or some."""
    with jax.default_matmul_precision("highest"):
        return autoencoder.encode_some(x, features)


def feature_numbers(autoencoder: Autoencoder, features: Any) -> Int[np.ndarray, "feature"]:
    """Returns one feature or several, without repeats."""
    if not len(chosen := feature_sets.numbers(features, autoencoder.features)):
        raise InputError("Name at least one feature.")
    return np.array(list(dict.fromkeys(chosen.tolist())))


def require_fit(autoencoder: Autoencoder, stream: Stream, *, one_layer_for: str = "") -> None:
    """Refuses a stream that an autoencoder was not made for, or that has too many layers."""
    if not isinstance(stream, Stream):
        raise InputError(
            f"This takes a stream of text, not {type(stream).__name__}. Make one with "
            "analysis.stream(model, corpus, site, layer=...)."
        )
    autoencoder.origin.require(stream.origin, "This autoencoder")
    if autoencoder.width != stream.width:
        raise InputError(
            f"This autoencoder has width {autoencoder.width}, and the stream has {stream.width}."
        )
    if one_layer_for and len(stream.steps) > 1:
        raise InputError(
            f"{one_layer_for} takes one layer, and this stream has {list(stream.steps)}. "
            f"Make one with layer={stream.steps[0]}."
        )


def encoded_blocks(
    encode: Callable[[Autoencoder, Any], PyTree],
    autoencoder: Autoencoder,
    stream: Stream,
    chosen: Documents | None,
) -> Iterator[tuple[Block, Any]]:
    """Yields a few of a stream's tokens at a time, with what `encode` gives for them."""
    require_fit(autoencoder, stream)
    vectors = min(_VECTORS_AT_ONCE, _MOST_BYTES_OF_FEATURES // (4 * autoencoder.features))
    size = max(vectors // len(stream.steps), 1)
    for block in stream.blocks(chosen):
        for first in range(0, len(block.tokens), size):
            part = Block(*(x[first : first + size] for x in block))
            count = len(part.tokens)
            found = encode(autoencoder, np.pad(part.values, ((0, size - count), (0, 0), (0, 0))))
            yield part, jax.tree.map(lambda x, count=count: np.asarray(x)[:count], found)
