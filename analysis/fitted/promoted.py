"""The tokens that an autoencoder's features promote and suppress."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

import interventions as iv
from analysis.fitted.autoencoder import Autoencoder
from analysis.fitted.encoding import feature_numbers
from interventions.extend import check_number, require_model

_FEATURES_AT_ONCE, _MOST_TOKENS = 128, 1000


def promoted(
    autoencoder: Autoencoder,
    model: Any,
    features: int | Iterable[int],
    *,
    top: int = 10,
    **where: Any,
) -> xr.Dataset:
    """Returns the tokens whose logits each feature raises most, and lowers most, directly.

    A feature's direction goes from its site to the residual stream, and then through the final
    norm's centring and gain and the output head. Later layers, which can do more with it, are left
    out, and so is each norm's division by a token's size, which scales all logits alike.

    Args:
        autoencoder: One whose site writes to the residual stream; not `q`, `k` or `v`.
        model: The decoder that it was made for.
        features: One, or several.
        top: How many tokens to keep on each side.
        **where: The layer, if the autoencoder was fitted to several and the answer depends on it.

    Returns:
        `text`, `token` and `logit` over `feature`, `side` ("promoted", "suppressed") and `rank`.
        A logit is for one unit of the feature, less the mean over all tokens.
    """
    require_model(model)
    if not hasattr(model, "promotes"):
        raise iv.InputError(f"Only a decoder has tokens to promote, not {type(model).__name__}.")
    check_number("top", top, 1, _MOST_TOKENS)
    chosen = feature_numbers(autoencoder, features)
    site, where = autoencoder.place(model, **where)
    tokens, logits = [], []
    for first in range(0, len(chosen), _FEATURES_AT_ONCE):
        directions = autoencoder.direction(chosen[first : first + _FEATURES_AT_ONCE].tolist())
        for row in np.asarray(model.promotes(directions, site, **where)):
            order = np.argsort(-row, kind="stable")
            tokens.append(np.stack([order[:top], order[::-1][:top]]))
            logits.append(row[tokens[-1]])
    axes, texts = ("feature", "side", "rank"), np.vectorize(model.spell, [object])(tokens)
    return xr.Dataset(
        {"text": (axes, texts), "token": (axes, tokens), "logit": (axes, logits)},
        {"feature": chosen, "side": ["promoted", "suppressed"], "rank": np.arange(texts.shape[-1])},
    )
