"""Readers of the keys that several families' configs share. `decoder_settings` combines them."""

from collections.abc import Sequence
from typing import Any

from llm_jax.config import Rope

Fields = dict[str, Any]

_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu_tanh")


class UnsupportedError(Exception):
    """A variant that the decoder lacks. The message goes on from the name of the config."""


def sizes(theirs: Any, head_width: int) -> Fields:
    """Returns what every family has, with plain attention: no shared keys, and no windows."""
    return {
        "vocab": theirs.vocab_size,
        "width": theirs.hidden_size,
        "heads": theirs.num_attention_heads,
        "kv_heads": theirs.num_attention_heads,
        "head_width": head_width,
        "windows": [0] * theirs.num_hidden_layers,
        "context": theirs.max_position_embeddings,
        "score_scale": inverse_root(head_width),
        "tied": bool(theirs.tie_word_embeddings),
    }


def llama_block(
    theirs: Any, activation_key: str = "hidden_act", neurons_key: str = "intermediate_size"
) -> Fields:
    """Returns the sizes and settings of a block like Llama's."""
    given = getattr(theirs, "head_dim", None)
    return sizes(theirs, given or theirs.hidden_size // theirs.num_attention_heads) | {
        "neurons": getattr(theirs, neurons_key),
        "kv_heads": theirs.num_key_value_heads,
        "activation": activation_of(theirs, activation_key),
        "biases": attention_biases(theirs),
        "norm_eps": theirs.rms_norm_eps,
    }


def later_gemma_block(theirs: Any) -> Fields:
    """Returns those of Gemma 2 and 3."""
    return (
        llama_block(theirs, "hidden_activation")
        | windows(theirs)
        | {
            "score_scale": inverse_root(theirs.query_pre_attn_scalar),
            "logit_cap": theirs.final_logit_softcapping,
        }
    )


def even_share(theirs: Any) -> int:
    """Returns the width of a head, in a family whose heads divide the model's width among them."""
    head_width, left = divmod(theirs.hidden_size, theirs.num_attention_heads)
    if left:
        raise UnsupportedError(
            f"has a width of {theirs.hidden_size}, which does not divide among its "
            f"{theirs.num_attention_heads} heads."
        )
    return head_width


def inverse_root(x: float) -> float:
    """Returns 1 / sqrt(x). An x that has none is passed on, for `Config` to refuse."""
    return x**-0.5 if x > 0 else x


def attention_biases(theirs: Any) -> list[str]:
    """Returns the projections of attention that have a bias."""
    return ["q", "k", "v", "o"] if getattr(theirs, "attention_bias", False) else []


def activation_of(theirs: Any, key: str) -> str:
    """Returns our name for the activation under a key."""
    if (name := getattr(theirs, key)) not in _ACTIVATIONS:
        raise UnsupportedError(
            f"uses the activation {name!r} ({key}). scanlens has: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def windows(theirs: Any) -> Fields:
    """Returns each layer's window, by `layer_types`."""
    sizes = {"full_attention": 0, "sliding_attention": theirs.sliding_window}
    return {"windows": [sizes.get(kind, kind) for kind in theirs.layer_types]}


def one_window(theirs: Any) -> Fields:
    """Returns the same window for every layer."""
    return {"windows": [theirs.sliding_window or 0] * theirs.num_hidden_layers}


def experts_in(
    theirs: Any, layers: Sequence[int], chosen: int, renormalises: bool = True
) -> Fields:
    """Returns the experts, if any layers have them."""
    if not layers:
        return {}
    sizes = {"count": theirs.num_experts, "neurons": theirs.moe_intermediate_size}
    return {
        "experts": sizes | {"layers": list(layers), "chosen": chosen, "renormalises": renormalises}
    }


def partly_rotary(theirs: Any, head_width: int) -> Fields:
    """Returns the RoPE of a family that may turn only the first channels of a head."""
    rope = dict(theirs.rope_parameters)
    share = rope.pop("partial_rotary_factor", 1)
    if (rotary_width := int(head_width * share)) not in range(2, head_width + 1, 2):
        raise UnsupportedError(
            f"has rotary_pct (or partial_rotary_factor) = {share}, which is {rotary_width} of a "
            f"head's {head_width} channels. RoPE needs an even number, from 2 to {head_width}."
        )
    return rotary(theirs, rope) | {"rotary_width": rotary_width}


def rotary(theirs: Any, given: dict[str, Any]) -> Fields:
    """Returns the RoPE that one of transformers' `rope_parameters` describes, and its context."""
    if (kind := given["rope_type"]) not in _ROPE_TYPES:
        raise UnsupportedError(
            f"uses {kind} RoPE (rope_type). scanlens has: {', '.join(_ROPE_TYPES)}."
        )
    if kind == "proportional":
        given = {"factor": 1.0, **given, "turning_share": given.get("partial_rotary_factor", 1)}
    elif given.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedError(
            "uses RoPE on a part of each head (partial_rotary_factor), which this family lacks."
        )
    rope = {name: given[name] for name in Rope.model_fields if given.get(name) is not None}
    context = theirs.max_position_embeddings
    original = rope.setdefault("original_max_position_embeddings", context)
    rope.setdefault("factor", context / original)
    if kind == "yarn":
        context = max(context, int(rope["factor"] * original))
    return {"rope": rope, "context": context}
