"""What an autoencoder's edits compute for one activation x. `params` has the autoencoder."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

Activation = Float[Array, "*batch width"]
Params = Mapping[str, Any]
# Fills a set of features up to the length of the others in its sweep.
NO_FEATURE = -1


def without(x: Activation, params: Params) -> Activation:
    """Returns x, or its reconstruction, without the features that a mask marks.

    Stored sweeps know this function by the program that it traces to, which must stay as it is.
    """
    autoencoder = params["autoencoder"]
    h, keep_error = autoencoder.encode(x), params["keep_error"]
    # One product serves both: x - (dropped h) W, or centre + (kept h) W.
    change = (h * (~keep_error * 1.0 - params["features"])) @ autoencoder.decoder
    rows = autoencoder.as_rows(x)
    return (jnp.where(keep_error, rows.astype(jnp.float32), autoencoder.centre) + change).reshape(
        x.shape
    )


def reconstructed(x: Activation, params: Params) -> Activation:
    """Returns the reconstruction of x, without the listed features."""
    autoencoder, features = params["autoencoder"], params["features"]
    removed = jnp.isin(jnp.arange(autoencoder.features), features, method="compare_all")
    return autoencoder.decode(jnp.where(removed, 0, autoencoder.encode(x)), x)


def removed(x: Activation, params: Params) -> Activation:
    """Returns x without the listed features' part."""
    return x - part(x, params)


def scaled(x: Activation, params: Params) -> Activation:
    """Returns x with the listed features multiplied by `by`."""
    return x + (params["by"] - 1) * part(x, params)


def clamped(x: Activation, params: Params) -> Activation:
    """Returns x with the listed features at the value `to`."""
    h = params["autoencoder"].encode_some(x, params["features"])
    return x + _written(params["to"] - h, x, params)


def part(x: Activation, params: Params) -> Activation:
    """Returns what the listed features add to the reconstruction of x."""
    return _written(params["autoencoder"].encode_some(x, params["features"]), x, params)


def gated_part(x: Activation, params: Params) -> Activation:
    """Returns the sum of each feature's part times its gate, and the error times the last gate."""
    autoencoder, gates = params["autoencoder"], params["gates"]
    h = autoencoder.encode(x)
    error = x - autoencoder.decode(h, x)
    return autoencoder.as_change((h * gates[:-1]) @ autoencoder.decoder, x) + gates[-1] * error


def gated_removal(x: Activation, params: Params) -> Activation:
    """Returns x without `gated_part`."""
    return x - gated_part(x, params)


def _written(h: Float[Array, "*batch listed"], x: Activation, params: Params) -> Activation:
    """Returns what these activations of the listed features add to x."""
    autoencoder, features = params["autoencoder"], params["features"]
    h = jnp.where(features == NO_FEATURE, 0, h)
    return autoencoder.as_change(h @ autoencoder.decoder[features], x)
