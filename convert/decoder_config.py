"""Reads a Hugging Face config.json, in either dialect, as a decoder's `Config`."""

import contextlib
import copy
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convert.decoder_settings import READERS, Fields, UnsupportedError
from interventions import InputError
from llm_jax import transformers_cache
from llm_jax.config import Config
from llm_jax.transformers_import import transformers

CONFIG = "config.json"
_MOST_LAYERS = 1024
# Multimodal model types, and transformers' class for their text tower alone.
TEXT_TOWERS = {"gemma3": "Gemma3ForCausalLM"}


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file."""
    try:
        values = json.loads(path.read_bytes())
    except ValueError:
        values = None
    if not isinstance(values, dict):
        raise InputError(f"{path} is cut short or damaged.")
    return values


def text_config(values: dict[str, Any], source: object) -> Any:
    """Returns transformers' config of the decoder, which fills in its class's defaults."""
    if (kind := str(values.get("model_type"))) not in READERS:
        experts = "moe" in kind or any("experts" in key for key in values)
        raise InputError(
            f"{source} is a {kind} model{', a mixture of experts' * experts}, which scanlens "
            f"cannot run. It runs: {', '.join(READERS)}."
        )
    parts = (values, values.get("text_config"))
    for part, key in itertools.product(parts, ("num_hidden_layers", "n_layer")):
        layers = part.get(key) if isinstance(part, dict) else None
        # transformers would make a list that long.
        if isinstance(layers, int) and layers > _MOST_LAYERS:
            raise InputError(f"{source} has {layers:,} layers; the limit is {_MOST_LAYERS:,}.")
    if values.get("quantization_config"):
        raise InputError(f"{source} is quantised. Use the checkpoint that it was made from.")
    reader = transformers().AutoConfig
    try:
        config = reader.for_model(**copy.deepcopy(values))
    # Its validators raise many kinds.
    except Exception as error:
        raise InputError(f"{source} has settings that cannot be used: {error}") from error
    if kind not in TEXT_TOWERS:
        return config
    # The multimodal class never caps logits, and ties by its own setting.
    config.text_config.final_logit_softcapping = None
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return config.text_config


def parse(values: dict[str, Any], source: object, dtype: str = "float32") -> Config:
    """Returns the architecture that the values of a config.json describe."""
    fields = transformers_cache.cached(
        lambda: _fields(values, source),
        [json.dumps(values).encode()],
        (__name__, UnsupportedError.__module__, Config.__module__),
    )
    with _explaining(source):
        return Config.checked({**fields, "dtype": dtype}, source)


def _fields(values: dict[str, Any], source: object) -> Fields:
    theirs = text_config(values, source)
    if getattr(theirs, "use_bidirectional_attention", None) or not getattr(
        theirs, "is_causal", True
    ):
        raise InputError(
            f"{source} attends in both directions (use_bidirectional_attention or is_causal), "
            "so it is not a causal decoder."
        )
    with _explaining(source):
        family, read = READERS[theirs.model_type]
        return {"family": family, **read(theirs)}


@contextlib.contextmanager
def _explaining(source: object) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise InputError(f"{source} {error}") from None
    # transformers lets through values of the wrong kind, and zeros.
    except (TypeError, KeyError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{source} has a setting that cannot be used: {error!r}") from error
