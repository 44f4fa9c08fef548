"""What a model expects next: its likeliest tokens, its logits, and its loss on a text."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float, Int

from interventions import InputError
from interventions.extend import check_number, over_models
from llm_jax.looks.inputs import Chosen, Edits, Texts, chosen_in, prompts_of, sweep_options
from llm_jax.looks.labels import RUNS, ids_at, spelled, whole_texts, with_names_free
from llm_jax.looks.reading import Kept, Read, read
from llm_jax.model import Decoder
from llm_jax.prompts import Prompts


@over_models
def predict(
    model: Decoder,
    texts: Texts,
    edits: Edits = None,
    *,
    top: int = 5,
    position: Any = -1,
    **options: Any,
) -> xr.Dataset:
    """Returns the likeliest tokens to follow each text.

    Args:
        model: A decoder, or several as for `sweep`.
        texts: One text, a list of texts or of lists of token ids, or prompts from `encode`.
        edits: As for `sweep`. Swept arguments add their dimensions.
        top: How many tokens to keep.
        position: The tokens to predict after. Several, such as "all", add the dimension `position`.
        **options: `bos` and `chat`, as for `encode`; and a sweep's `baseline`, `seed`, `out` and
            the like.

    Returns:
        `top_text`, `top_token` and `top_log_prob` over `rank`, and each unedited as
        `baseline_<name>`. A position that a text lacks has no text, token -1 and NaN.
    """
    prompts = prompts_of(model, texts, options)
    check_number("top", top, 1, model.config.vocab)
    options, chosen = (
        sweep_options("predict", prompts, edits, options),
        chosen_in(prompts, position),
    )
    found = read(model, prompts, edits, position, chosen, _Likeliest(int(top)), options)
    values = {}
    for run in RUNS:
        axes, ids = found.values[f"{run}top_token"]
        ids = np.nan_to_num(ids, nan=-1).astype(np.int32)
        values[f"{run}top_text"] = axes, spelled(model.vocabulary, ids)
        values[f"{run}top_token"] = axes, ids
        values[f"{run}top_log_prob"] = found.values[f"{run}top_log_prob"]
    return _labelled(Read(found.frame, values), prompts, chosen, {"rank": ("rank", np.arange(top))})


@over_models
def logits(
    model: Decoder, texts: Texts, edits: Edits = None, *, position: Any = -1, **options: Any
) -> xr.Dataset:
    """Returns `logits` over `token_id`, in float32 and after any cap. See `predict`.

    The coordinate `text` spells each id. `position="all"` gives the logits after every token.
    """
    prompts = prompts_of(model, texts, options)
    options, chosen = sweep_options("logits", prompts, edits, options), chosen_in(prompts, position)
    found = read(model, prompts, edits, position, chosen, _Logits(), options)
    ids = np.arange(model.config.vocab)
    coords = {"token_id": ("token_id", ids), "text": ("token_id", spelled(model.vocabulary, ids))}
    return _labelled(found, prompts, chosen, coords)


@over_models
def loss(model: Decoder, texts: Texts, edits: Edits = None, **options: Any) -> xr.Dataset:
    """Returns the cross-entropy of each next token, in nats. The arguments are those of `predict`.

    `loss` at position p is -log P(token p + 1 | tokens 0 to p). It is NaN at a text's last token
    and after it, so `result.loss.mean()` is the mean over all predicted tokens. The coordinates
    `token` and `target` hold tokens p and p + 1. Only the prompt counts, and no answer.

    Logits are built for a few positions at a time, unless an edit acts on the readout.
    """
    prompts = prompts_of(model, texts, options)
    if model.config.both_ways:
        raise InputError(
            "This model's prompt attends both ways, so each token would see the one that it is to "
            "predict. Give the text as the answer to a prompt, and sweep for its log_prob."
        )
    options, chosen = sweep_options("loss", prompts, edits, options), chosen_in(prompts, "prompt")
    targets = ids_at(prompts, np.where(chosen.indices < 0, -1, chosen.indices + 1))
    predicting = chosen._replace(indices=np.where(targets < 0, -1, chosen.indices))
    found = read(model, prompts, edits, "prompt", predicting, _Loss(), options)
    coords = {"target": (("example", "position"), spelled(model.vocabulary, targets))}
    result = _labelled(found, prompts, chosen, coords)
    result["loss"].attrs["valid_range"] = 0, np.inf
    return result


def _labelled(found: Read, prompts: Prompts, chosen: Chosen, coords: dict[str, Any]) -> xr.Dataset:
    """Returns values with their positions and tokens. `coords` labels any further axis."""
    further = [name for name, (axes, _) in coords.items() if axes == name]
    tokens = spelled(prompts.vocabulary, ids_at(prompts, chosen.indices))
    if single := chosen.labels is None:
        coords |= {"token": ("example", tokens[:, 0]), "prompt": ("example", whole_texts(prompts))}
    else:
        coords |= {"position": chosen.labels, "token": (("example", "position"), tokens)}
    result = with_names_free(found.frame, prompts, [*coords, *found.values])
    for name, (axes, x) in found.values.items():
        leading = [f"edit_{axis}" if axis in coords else axis for axis in axes]
        x = x.squeeze(len(axes)) if single else x
        result[name] = (*leading, *([] if single else ["position"]), *further), x
    return result.assign_coords(coords)


@dataclasses.dataclass(frozen=True)
class _Likeliest:
    top: int

    def __call__(self, logits: Float[Array, "place token"], following: Int[Array, "place"]) -> Kept:
        largest, ids = jax.lax.top_k(logits, self.top)
        normalisers = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
        return {"top_token": ids, "top_log_prob": largest - normalisers}


@dataclasses.dataclass(frozen=True)
class _Logits:
    def __call__(self, logits: Float[Array, "place token"], following: Int[Array, "place"]) -> Kept:
        return {"logits": logits}


@dataclasses.dataclass(frozen=True)
class _Loss:
    def __call__(self, logits: Float[Array, "place token"], following: Int[Array, "place"]) -> Kept:
        own = jnp.take_along_axis(logits, following[:, None], axis=-1)[:, 0]
        return {"loss": jax.nn.logsumexp(logits, axis=-1) - own}
