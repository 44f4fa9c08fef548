"""The logit lens: what a model's output head makes of its states on the way."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from interventions.calls.by_model import over_models
from interventions.calls.sweep import RUN_OPTIONS, sweep
from interventions.errors import InputError
from interventions.language.edits import Edit
from interventions.language.records import Record
from interventions.planning.job import check_number
from interventions.sites import Model, require_model


@over_models
def lens(
    model: Model,
    data: Any,
    edits: Edit | Sequence[Edit] | None = None,
    *,
    site: str | None = None,
    top: int = 5,
    tokens: Sequence[int] = (),
    **where: Any,
) -> xr.Dataset:
    """Decodes a site after every step with the model's own final norm and output head.

    Args:
        model: One with a `lens` method, as decoders and reasoners have.
        data: As for `sweep`.
        edits: As for `sweep`.
        site: A site whose last axis is `width`. By default, where the first state leaves a step.
            A model's `check_lens(site)` may refuse it, as a decoder's does for a part's output.
        top: How many of the likeliest tokens to keep.
        tokens: Ids whose log-probabilities to keep, wherever they rank.
        **where: Selectors, as for `record`, which apply before any logits are built; and the
            options of `sweep`.

    Returns:
        `top_token`, `top_log_prob` and `top_text` over `rank`, and `token_log_prob`
        over `token_id`; each also as `baseline_<name>`.
        A position that a prompt lacks has token -1 and NaN.
    """
    require_model(model)
    hidden = {name: each for name, each in model.sites.items() if each.axes[-1:] == ("width",)}
    if not hasattr(model, "lens"):
        raise InputError("This model has no `lens` method to decode its states with.")
    site = site or next(each.state.exit for each in hidden.values() if each.state)
    if "width" in where or (site in model.sites and site not in hidden):
        raise InputError(f"The lens reads whole vectors, at one of: {', '.join(hidden)}.")
    if check_lens := getattr(model, "check_lens", None):
        check_lens(site)
    check_number("top", top, 1, 10_000)
    options = {
        name: where.pop(name) for name in (*RUN_OPTIONS, "baseline", "pack") if name in where
    }
    record = Record(site, "lens", (), _Summary(top, tuple(map(int, tokens))), where, decoded=True)
    result = sweep(model, data, edits, record=record, metrics=False, **options)
    for prefix in ("", "baseline_"):
        packed = result[f"{prefix}lens"].variable
        ids, likeliest, chosen = np.split(packed.values, [top, 2 * top], axis=-1)
        axes = packed.dims[:-1]
        result[f"{prefix}top_token"] = (*axes, "rank"), ids.astype(np.int32)
        if spell := getattr(model, "spell", None):
            distinct, places = np.unique(ids.astype(int), return_inverse=True)
            words = np.array([spell(token) if token >= 0 else "" for token in distinct.tolist()])
            result[f"{prefix}top_text"] = (*axes, "rank"), words[places].reshape(ids.shape)
        result[f"{prefix}top_log_prob"] = (*axes, "rank"), likeliest
        result[f"{prefix}token_log_prob"] = (*axes, "token_id"), chosen
    coords = {"rank": np.arange(top), "token_id": np.array(tokens, int)}
    return result.drop_vars(["lens", "baseline_lens"]).assign_coords(coords)


@dataclasses.dataclass(frozen=True)
class _Summary:
    """Keeps the top ids, their log-probabilities and those of chosen tokens, side by side."""

    top: int
    tokens: tuple[int, ...]

    def __call__(self, log_probs: Float[Array, "*place token"]) -> Float[Array, "*place kept"]:
        vocab = log_probs.shape[-1]
        if self.top > vocab or not all(0 <= token < vocab for token in self.tokens):
            raise InputError(f"top and tokens must fit in this model's {vocab:,} tokens.")
        values, ids = jax.lax.top_k(log_probs, self.top)
        ids = jnp.where(jnp.isnan(values), -1, ids).astype(jnp.float32)
        return jnp.concatenate([ids, values, log_probs[..., np.array(self.tokens, int)]], -1)
