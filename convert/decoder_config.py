"""Reads a Hugging Face config.json, in either dialect, as a decoder's `Config`."""

import copy
import json
from pathlib import Path
from typing import Any

from interventions import InputError
from llm_jax.config import Config, Rope

CONFIG = "config.json"
_MOST_LAYERS = 1024
_FAMILIES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3")}
_FAMILIES["gemma3_text"] = "gemma3"
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu_tanh")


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
    # Imported here because it is slow to import.
    from transformers import AutoConfig

    if (kind := str(values.get("model_type"))) not in _FAMILIES:
        experts = "moe" in kind or any("experts" in key for key in values)
        raise InputError(
            f"{source} is a {kind} model{', a mixture of experts' * experts}, which scanlens "
            f"cannot run. It runs: {', '.join(_FAMILIES)}."
        )
    for part in (values, values.get("text_config")):
        layers = part.get("num_hidden_layers") if isinstance(part, dict) else None
        # transformers would make a list that long.
        if isinstance(layers, int) and layers > _MOST_LAYERS:
            raise InputError(f"{source} has {layers:,} layers; the limit is {_MOST_LAYERS:,}.")
    if values.get("quantization_config"):
        raise InputError(f"{source} is quantised. Use the checkpoint that it was made from.")
    try:
        config = AutoConfig.for_model(**copy.deepcopy(values))
    # Its validators raise many kinds.
    except Exception as error:
        raise InputError(f"{source} has settings that cannot be used: {error}") from error
    if kind != "gemma3":
        return config
    # The multimodal class never caps logits, and ties by its own setting.
    config.text_config.final_logit_softcapping = None
    config.text_config.tie_word_embeddings = config.tie_word_embeddings
    return config.text_config


def parse(values: dict[str, Any], source: object, dtype: str = "float32") -> Config:
    """Returns the architecture that the values of a config.json describe."""
    theirs = text_config(values, source)
    try:
        return Config.checked(_translated(theirs, source, dtype), source)
    # transformers lets through values of the wrong kind, and zeros.
    except (TypeError, KeyError, AttributeError, ArithmeticError) as error:
        raise InputError(f"{source} has a setting that cannot be used: {error!r}") from error


def _translated(theirs: Any, source: object, dtype: str) -> dict[str, Any]:
    family = _FAMILIES[theirs.model_type]
    later_gemma = family in ("gemma2", "gemma3")
    activation = theirs.hidden_activation if later_gemma else theirs.hidden_act
    if activation not in _ACTIVATIONS:
        raise InputError(f"{source} uses the activation {activation!r}, which scanlens lacks.")
    if getattr(theirs, "use_bidirectional_attention", None) or not getattr(
        theirs, "is_causal", True
    ):
        raise InputError(f"{source} attends in both directions, so it is not a causal decoder.")

    kinds = ["full_attention"] * theirs.num_hidden_layers
    kinds = kinds if family in ("llama", "gemma") else theirs.layer_types
    windows = {"full_attention": 0, "sliding_attention": getattr(theirs, "sliding_window", None)}
    ropes = {"rope": theirs.rope_parameters}
    if family == "gemma3":
        by_kind = theirs.rope_parameters
        ropes = {"rope": by_kind["full_attention"], "local_rope": by_kind["sliding_attention"]}
    biases = ["q", "k", "v", "o"] * bool(getattr(theirs, "attention_bias", False))
    biases += ["gate", "up", "down"] * (family == "llama" and bool(theirs.mlp_bias))
    heads = theirs.num_attention_heads
    head_width = getattr(theirs, "head_dim", None) or theirs.hidden_size // heads
    scalar = theirs.query_pre_attn_scalar if later_gemma else head_width
    ours = {
        "family": family,
        "vocab": theirs.vocab_size,
        "width": theirs.hidden_size,
        "neurons": theirs.intermediate_size,
        "heads": heads,
        "kv_heads": theirs.num_key_value_heads,
        "head_width": head_width,
        "windows": [windows.get(kind, kind) for kind in kinds],
        "context": theirs.max_position_embeddings,
        "score_scale": scalar**-0.5 if scalar > 0 else scalar,
        # Gemma 3's attention ignores this setting.
        "score_cap": theirs.attn_logit_softcapping if family == "gemma2" else None,
        "logit_cap": theirs.final_logit_softcapping if later_gemma else None,
        **{name: _rope(given, theirs, source) for name, given in ropes.items()},
        "activation": _ACTIVATIONS[activation],
        "biases": ["q", "k", "v"] if family == "qwen2" else biases,
        "norm_eps": theirs.rms_norm_eps,
        "tied": bool(theirs.tie_word_embeddings),
        "dtype": dtype,
    }
    # A Gemma config that says "gelu" means the tanh form.
    if (family, activation) == ("gemma", "gelu"):
        ours["activation"] = "gelu_tanh"
    if (rope := ours["rope"])["rope_type"] == "yarn":
        stretched = rope["factor"] * rope["original_max_position_embeddings"]
        ours["context"] = max(ours["context"], int(stretched))
    return ours


def _rope(given: dict[str, Any], theirs: Any, source: object) -> dict[str, Any]:
    if (kind := given["rope_type"]) not in _ROPE_TYPES:
        raise InputError(f"{source} uses {kind} RoPE. scanlens has: {', '.join(_ROPE_TYPES)}.")
    if given.get("partial_rotary_factor", 1) != 1:
        raise InputError(f"{source} uses RoPE on a part of each head, which scanlens lacks.")
    rope = {name: given[name] for name in Rope.model_fields if given.get(name) is not None}
    context = theirs.max_position_embeddings
    original = rope.setdefault("original_max_position_embeddings", context)
    return {"factor": context / original, **rope}
