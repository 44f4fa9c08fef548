"""Follows a direction at a site along the direct path, up to the output head.

A norm divides each token by its own size. That is one positive factor for all the logits, so it is
left out: what remains of a norm is its centring, if it has any, and its gain.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from interventions import InputError
from llm_jax.config import Config

_IN_THE_STREAM = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out", "readout")
# For each site inside attention or the MLP: that part, and any projection that is still to come.
_INSIDE = {
    "z": ("attn", "o"),
    "attn_raw": ("attn", None),
    "mlp_post": ("mlp", "down"),
    "mlp_raw": ("mlp", None),
}


def as_read_by_head(
    config: Config,
    weights: Any,
    directions: Float[ArrayLike, "direction channel"],
    site: str,
    where: Mapping[str, Any],
) -> Float[Array, "direction width"]:
    """Returns what each direction adds to the output head's input, up to a positive factor.

    At `z`, a direction covers the heads that `where` selects, by default all, laid end to end.
    """
    if config.looping or (config.features.scales_stream and site in _INSIDE):
        raise InputError(
            f"In this model, {site} has no one direct path to the logits. Add the direction with "
            "an edit, and compare the predictions."
        )
    if site not in (*_IN_THE_STREAM, *_INSIDE):
        raise InputError(
            f"{site!r} is not added to the residual stream, so a direction there promotes no "
            f"tokens of its own. These are: {', '.join([*_IN_THE_STREAM, *_INSIDE])}."
        )
    x = jnp.asarray(directions, jnp.float32)
    part, projection = _INSIDE.get(site, (None, None))
    matrix = None
    if projection:
        matrix = weights[projection][...][_place(config, projection, site, where)].astype(
            jnp.float32
        )
        if site == "z" and not isinstance(where.get("head"), str | None):
            heads = np.ravel(np.arange(config.heads)[where["head"]])
            matrix = matrix.reshape(config.width, config.heads, -1)[:, heads]
            matrix = matrix.reshape(config.width, -1)
    if x.shape[-1] != (width := config.width if matrix is None else matrix.shape[1]):
        raise InputError(f"The directions have width {x.shape[-1]}, and {site} has {width}.")
    x = x if matrix is None else x @ matrix.T
    if part and config.features.norms_outputs:
        gain = weights[f"{part}_out_norm"][...][_one_layer(config, site, where)]
        x = _through_norm(config, x, gain)
    return _through_norm(config, x, weights["final_norm"][...])


def _place(config: Config, projection: str, site: str, where: Mapping[str, Any]) -> int:
    """Returns where the selected layer lies in a projection's stack."""
    layer = _one_layer(config, site, where) % config.layers
    if layer not in (layers := config.layers_with("attention" if projection == "o" else "mlp")):
        raise InputError(f"There is no {site!r} in layer {layer}.")
    if projection == "down" and layer in config.layers_with("experts"):
        raise InputError(f"In layer {layer}, {site} is behind a gate, so it has no direct path.")
    return layers.index(layer)


def _one_layer(config: Config, site: str, where: Mapping[str, Any]) -> int:
    layers = np.ravel(where.get("layer", []))
    if len(layers) != 1 or layers.dtype.kind not in "iu":
        raise InputError(
            f"Each layer's {site} reaches the residual stream through its own weights. "
            "Name one, as in layer=0."
        )
    if not -config.layers <= layers[0] < config.layers:
        raise InputError(f"layer={layers[0]} is outside this model's, 0 to {config.layers - 1}.")
    return int(layers[0])


def _through_norm(
    config: Config, x: Float[Array, "direction width"], gain: Float[Array, "width"]
) -> Float[Array, "direction width"]:
    kind, gain = config.features.norm, gain.astype(jnp.float32)
    x = x - x.mean(-1, keepdims=True) if kind == "layer" else x
    return x * (1 + gain if kind == "rms_plus_one" else gain)
