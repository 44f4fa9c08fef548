"""Reads a published autoencoder, so that it takes our sites' raw activations."""

import math
import numbers
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from analysis.activations.origin import UNNAMED, Origin, Published
from analysis.fitted.preparation import Preparation
from analysis.published import files, folders, hooks, models, weights
from analysis.published.description import Description
from analysis.published.hooks import Place
from interventions import InputError, suggest
from interventions.extend import require_model

# Centring the writing weights takes each token's mean out of these sites, and changes no other.
_WRITTEN = ("resid_pre", "resid_mid", "resid_post", "attn_out", "mlp_out")
_SITES = (*_WRITTEN, "z", "mlp_post", "attn_raw", "mlp_raw")


def read(
    source: str | os.PathLike[str],
    model: Any,
    given: Place,
    centred: bool | None,
    factor: float | None,
) -> dict[str, Any]:
    """Returns the fields of an `Autoencoder`. The arguments are those of its `load`."""
    if model is not None:
        require_model(model)
    if given.site not in (None, *_SITES):
        raise InputError(f"site cannot be {given.site!r}. {suggest(given.site, _SITES)}")
    if given.layer is not None and not (
        isinstance(given.layer, numbers.Integral) and given.layer >= 0
    ):
        raise InputError(f"layer is a whole number from 0, not {given.layer!r}.")
    if factor is not None and not (isinstance(factor, numbers.Real) and 0 < factor < math.inf):
        raise InputError(f"factor is a positive number, not {factor!r}.")
    if centred not in (None, True, False):
        raise InputError(f"centred is True or False, not {centred!r}.")
    try:
        return _read(folders.find(source), model, given, centred, factor)
    except InputError as error:
        raise InputError(f"Cannot load {source}. {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or source}: {error.strerror}.") from None


def _read(
    found: folders.Found, model: Any, given: Place, centred: bool | None, factor: float | None
) -> dict[str, Any]:
    description = found.description
    traits = models.Traits(description.model, models.facts_of(model))
    site, layer = _place(description, given, traits)
    indices = {"head": description.head, "layer": layer}
    where = {axis: int(x) for axis, x in indices.items() if x is not None}
    if centred is None:
        # TransformerLens leaves a model with RMSNorm as it is, whatever it is asked.
        asked = description.centred is not False and site in (*_WRITTEN, None)
        centred = asked and traits.has("layer_norm", if_unknown=bool(description.centred))
    folded_values = site == "z" and description.folded_values and traits.has("value_bias")
    if folded_values and model is None:
        raise InputError(
            "It was trained on z without the values' bias, which TransformerLens folds away. "
            "Pass model=, so that this bias can be taken out here too."
        )
    factor = _factor(description, factor)

    # All that the settings can refuse has been refused, so the weights are worth fetching.
    found.fetch()
    if not (path := found.folder / description.weights).is_file():
        raise InputError(f"It has no {description.weights}. Download that beside its settings.")
    arrays = weights.folded(files.read_tensors(path), description, factor)
    published = Published(
        description.library,
        description.model,
        len(arrays["centre"]),
        tuple(traits.assumed.items()),
        description.bos,
    )
    selected = tuple((axis, str(x)) for axis, x in where.items())
    origin = Origin(site=site or UNNAMED, where=selected, published=published)
    if model is not None:
        origin = origin.checked_for(model, where)
    offset = _value_bias(model, where, description.folded_norm) if folded_values else None
    preparation = None
    if centred or description.scaling or offset is not None:
        preparation = Preparation(offset, bool(centred), description.scaling)
    return {name: jnp.asarray(arrays.pop(name)) for name in list(arrays)} | {
        "k": description.k,
        "grouped": description.grouped,
        "origin": origin,
        "preparation": preparation,
    }


def _place(description: Description, given: Place, traits: models.Traits) -> Place:
    """Returns what the files say, with the user's word for what they leave out."""
    said = hooks.place_of(description.hook, traits) if description.hook else description.place
    for name, ours, theirs in zip(Place._fields, given, said, strict=True):
        if None not in (ours, theirs) and ours != theirs:
            raise InputError(f"It was made for {name} {theirs}, not {ours}. Leave out {name}=.")
    place = Place(said.site or given.site, given.layer if said.layer is None else said.layer)
    if description.head is not None and place.site != "z":
        raise InputError(f"It names head {description.head}, and {place.site} has no heads.")
    return place


def _factor(description: Description, given: float | None) -> float:
    """Returns the constant that the autoencoder's input is multiplied by."""
    if description.factor is None and given is None:
        raise InputError(
            "Its input was scaled by a constant that is not in its files (expected_average_only_"
            "in). Pass factor=: the norm_scaling_factor in SAELens's registry, which is the root "
            "of the width over the mean norm of the activations."
        )
    if description.factor is not None and given is not None:
        raise InputError("Its scale is known already. Leave out factor=.")
    return float(given or description.factor or 1)


def _value_bias(model: Any, where: dict[str, int], with_norm: bool) -> Float[Array, "width"]:
    """Returns the constant that is in our z and not in z under folded value biases."""
    config, layer = model.config, where["layer"]

    def weight(name: str) -> np.ndarray:
        return np.asarray(model.weights[name][...][layer], np.float64)

    bias = weight("v_bias")
    if with_norm and config.features.norm == "layer":
        bias = bias + weight("v") @ weight("attn_norm_bias")
    # Attention weights add up to 1, so each head's z holds its KV head's whole bias.
    by_head = bias.reshape(config.kv_heads, -1).repeat(config.heads // config.kv_heads, 0)
    return jnp.asarray(by_head[where.get("head", ...)].ravel(), jnp.float32)
