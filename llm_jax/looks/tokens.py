"""How a model's tokenizer cuts texts."""

from typing import Any

import numpy as np
import xarray as xr

from interventions import InputError
from llm_jax.looks.inputs import Texts, chosen_in, prompts_of
from llm_jax.looks.labels import ids_at, spelled
from llm_jax.model import Decoder


def tokens(model: Decoder, texts: Texts, **options: Any) -> xr.Dataset:
    """Returns `token` and `token_id` by example and position, as the other calls number them.

    After a text's end there is no text, and the id is -1. The options are `bos` and `chat`, as
    for `encode`. The model is not run.
    """
    prompts = prompts_of(model, texts, options)
    if options:
        raise InputError(f"tokens takes bos= and chat=, not {next(iter(options))}=.")
    chosen, axes = chosen_in(prompts, "prompt"), ("example", "position")
    ids = ids_at(prompts, chosen.indices)
    return xr.Dataset(
        {"token": (axes, spelled(model.vocabulary, ids)), "token_id": (axes, ids)},
        {"example": np.arange(len(prompts)), "position": chosen.labels},
    )
