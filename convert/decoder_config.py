"""Reads a Hugging Face config.json, in either dialect, as a decoder's `Config`."""

import contextlib
import copy
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from convert import decoder_settings
from convert.decoder_keys import Fields, UnsupportedError
from convert.decoder_settings import READERS
from interventions import InputError
from llm_jax import transformers_cache
from llm_jax.config import Config
from llm_jax.transformers_import import transformers

CONFIG = "config.json"
_MOST_LAYERS = 1024
# Multimodal model types, and transformers' class for their text tower alone.
TEXT_TOWERS = {
    "gemma3": "Gemma3ForCausalLM",
    "gemma4": "Gemma4ForCausalLM",
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
}
# A checkpoint with code of its own may keep its base model's type and add one of these.
_LOOP_KEYS = ("num_loops", "total_ut_steps", "n_recurrent_loops", "mean_recurrence")
# Model types that transformers lacks, and the type whose config has the same keys.
READ_AS = {"ouro": "qwen2"}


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
        raise InputError(
            f"{source} is a {kind} model (model_type), which scanlens cannot run. "
            f"It runs: {', '.join(READERS)}."
        )
    parts = (values, values.get("text_config"))
    for part, key in itertools.product(
        parts, ("num_hidden_layers", "n_layer", "num_layers_per_stack")
    ):
        layers = part.get(key) if isinstance(part, dict) else None
        # transformers would make a list that long.
        if isinstance(layers, int) and layers > _MOST_LAYERS:
            raise InputError(f"{source} has {layers:,} layers; the limit is {_MOST_LAYERS:,}.")
    if values.get("quantization_config"):
        raise InputError(f"{source} is quantised. Use the checkpoint that it was made from.")
    for key in _LOOP_KEYS if kind not in ("ouro", "hrm_text") else ():
        if values.get(key) not in (None, 1):
            raise InputError(
                f"{source} sets {key}, so it loops in a way that a {kind} model does not. To "
                "repeat a plain model's layers, use llm_jax.looped."
            )
    reader = transformers().AutoConfig
    try:
        config = reader.for_model(**copy.deepcopy(values) | {"model_type": READ_AS.get(kind, kind)})
    # Its validators raise many kinds.
    except Exception as error:
        raise InputError(f"{source} has settings that cannot be used: {error}") from error
    if kind not in TEXT_TOWERS:
        return config
    # A multimodal class ties by its own setting, and Gemma 3's never caps logits.
    if kind == "gemma3":
        config.text_config.final_logit_softcapping = None
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return config.text_config


def parse(values: dict[str, Any], source: object, dtype: str = "float32") -> Config:
    """Returns the architecture that the values of a config.json describe."""
    fields = transformers_cache.cached(
        lambda: _fields(values, source),
        [json.dumps(values).encode()],
        (__name__, decoder_settings.__name__, UnsupportedError.__module__, Config.__module__),
    )
    with _explaining(source):
        return Config.checked({**fields, "dtype": dtype}, source)


def _fields(values: dict[str, Any], source: object) -> Fields:
    theirs = text_config(values, source)
    both_ways = getattr(theirs, "use_bidirectional_attention", None)
    # Gemma 4 may let the tokens of an image see each other, which leaves text as it is.
    if (both_ways and both_ways != "vision") or not getattr(theirs, "is_causal", True):
        raise InputError(
            f"{source} attends in both directions (use_bidirectional_attention or is_causal), "
            "so it is not a causal decoder."
        )
    with _explaining(source):
        family, read = READERS[values["model_type"]]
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
