"""For each family, which keys of transformers' config give which fields of our `Config`.

Each reader takes transformers' config object, which has filled in its class's defaults. A variant
is either translated here or refused by its key.
"""

from collections.abc import Callable
from typing import Any

from llm_jax.config import Rope
from llm_jax.families import Family

Fields = dict[str, Any]

_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ACTIVATIONS = {"silu": "silu", "swish": "silu", "gelu": "gelu"}
_ACTIVATIONS |= dict.fromkeys(["gelu_pytorch_tanh", "gelu_new", "gelu_fast"], "gelu_tanh")


class UnsupportedError(Exception):
    """A variant that the decoder lacks. The message goes on from the name of the config."""


def _llama(theirs: Any) -> Fields:
    mlp_biases = ["gate", "up", "down"] if theirs.mlp_bias else []
    return (
        _llama_block(theirs)
        | _rotary(theirs, theirs.rope_parameters)
        | {"biases": _attention_biases(theirs) + mlp_biases}
    )


def _qwen2(theirs: Any) -> Fields:
    return _qwen3(theirs) | {"biases": ["q", "k", "v"]}


def _qwen3(theirs: Any) -> Fields:
    return _llama_block(theirs) | _rotary(theirs, theirs.rope_parameters) | _windows(theirs)


def _gemma(theirs: Any) -> Fields:
    fields = _llama_block(theirs) | _rotary(theirs, theirs.rope_parameters)
    # A Gemma config that says "gelu" means the tanh form.
    return fields | ({"activation": "gelu_tanh"} if theirs.hidden_act == "gelu" else {})


def _gemma2(theirs: Any) -> Fields:
    return (
        _later_gemma_block(theirs)
        | _rotary(theirs, theirs.rope_parameters)
        | {"score_cap": theirs.attn_logit_softcapping}
    )


def _gemma3(theirs: Any) -> Fields:
    # Its attention ignores attn_logit_softcapping.
    return (
        _later_gemma_block(theirs)
        | _rotary(theirs, theirs.rope_parameters["full_attention"])
        | {"local_rope": _rotary(theirs, theirs.rope_parameters["sliding_attention"])["rope"]}
    )


def _gpt2(theirs: Any) -> Fields:
    # reorder_and_upcast_attn asks for float32 scores, which ours always are.
    if theirs.add_cross_attention:
        raise UnsupportedError("sets add_cross_attention, so it needs an encoder's output.")
    fields = _sizes(theirs, _even_share(theirs))
    return fields | {
        "neurons": 4 * theirs.n_embd if theirs.n_inner is None else theirs.n_inner,
        "score_scale": fields["score_scale"] if theirs.scale_attn_weights else 1.0,
        "scores_divided_by_depth": theirs.scale_attn_by_inverse_layer_idx,
        "activation": _activation(theirs, "activation_function"),
        "biases": ["q", "k", "v", "o", "up", "down"],
        "norm_eps": theirs.layer_norm_epsilon,
    }


def _gpt_neox(theirs: Any) -> Fields:
    head_width, rope = _even_share(theirs), dict(theirs.rope_parameters)
    share = rope.pop("partial_rotary_factor")
    if (rotary_width := int(head_width * share)) not in range(2, head_width + 1, 2):
        raise UnsupportedError(
            f"has rotary_pct (or partial_rotary_factor) = {share}, which is {rotary_width} of a "
            f"head's {head_width} channels. RoPE needs an even number, from 2 to {head_width}."
        )
    if getattr(theirs, "head_dim", None) not in (None, head_width):
        raise UnsupportedError(
            f"has head_dim = {theirs.head_dim}; its heads are {head_width} wide."
        )
    return (
        _sizes(theirs, head_width)
        | _rotary(theirs, rope)
        | {
            "neurons": theirs.intermediate_size,
            "rotary_width": rotary_width,
            "parallel": theirs.use_parallel_residual,
            "activation": _activation(theirs, "hidden_act"),
            "biases": [*_attention_biases(theirs), "up", "down"],
            "norm_eps": theirs.layer_norm_eps,
        }
    )


# By the model_type of config.json.
READERS: dict[str, tuple[Family, Callable[[Any], Fields]]] = {
    "llama": ("llama", _llama),
    "qwen2": ("qwen2", _qwen2),
    "qwen3": ("qwen3", _qwen3),
    "gemma": ("gemma", _gemma),
    "gemma2": ("gemma2", _gemma2),
    "gemma3": ("gemma3", _gemma3),
    "gemma3_text": ("gemma3", _gemma3),
    "gpt2": ("gpt2", _gpt2),
    "gpt_neox": ("gpt_neox", _gpt_neox),
}


def _sizes(theirs: Any, head_width: int) -> Fields:
    """Returns what every family has, with plain attention: no shared keys, and no windows."""
    return {
        "vocab": theirs.vocab_size,
        "width": theirs.hidden_size,
        "heads": theirs.num_attention_heads,
        "kv_heads": theirs.num_attention_heads,
        "head_width": head_width,
        "windows": [0] * theirs.num_hidden_layers,
        "context": theirs.max_position_embeddings,
        "score_scale": _inverse_root(head_width),
        "tied": bool(theirs.tie_word_embeddings),
    }


def _llama_block(theirs: Any, activation_key: str = "hidden_act") -> Fields:
    given = getattr(theirs, "head_dim", None)
    return _sizes(theirs, given or theirs.hidden_size // theirs.num_attention_heads) | {
        "neurons": theirs.intermediate_size,
        "kv_heads": theirs.num_key_value_heads,
        "activation": _activation(theirs, activation_key),
        "biases": _attention_biases(theirs),
        "norm_eps": theirs.rms_norm_eps,
    }


def _later_gemma_block(theirs: Any) -> Fields:
    return (
        _llama_block(theirs, "hidden_activation")
        | _windows(theirs)
        | {
            "score_scale": _inverse_root(theirs.query_pre_attn_scalar),
            "logit_cap": theirs.final_logit_softcapping,
        }
    )


def _even_share(theirs: Any) -> int:
    """Returns the width of a head, in a family whose heads divide the model's width among them."""
    head_width, left = divmod(theirs.hidden_size, theirs.num_attention_heads)
    if left:
        raise UnsupportedError(
            f"has a width of {theirs.hidden_size}, which does not divide among its "
            f"{theirs.num_attention_heads} heads."
        )
    return head_width


def _inverse_root(x: float) -> float:
    """Returns 1 / sqrt(x). An x that has none is passed on, for `Config` to refuse."""
    return x**-0.5 if x > 0 else x


def _attention_biases(theirs: Any) -> list[str]:
    return ["q", "k", "v", "o"] if getattr(theirs, "attention_bias", False) else []


def _activation(theirs: Any, key: str) -> str:
    if (name := getattr(theirs, key)) not in _ACTIVATIONS:
        raise UnsupportedError(
            f"uses the activation {name!r} ({key}). scanlens has: {', '.join(_ACTIVATIONS)}."
        )
    return _ACTIVATIONS[name]


def _windows(theirs: Any) -> Fields:
    sizes = {"full_attention": 0, "sliding_attention": theirs.sliding_window}
    return {"windows": [sizes.get(kind, kind) for kind in theirs.layer_types]}


def _rotary(theirs: Any, given: dict[str, Any]) -> Fields:
    """Returns the RoPE that one of transformers' `rope_parameters` describes, and its context."""
    if (kind := given["rope_type"]) not in _ROPE_TYPES:
        raise UnsupportedError(
            f"uses {kind} RoPE (rope_type). scanlens has: {', '.join(_ROPE_TYPES)}."
        )
    if given.get("partial_rotary_factor", 1) != 1:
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
