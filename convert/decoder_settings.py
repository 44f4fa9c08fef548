"""For each family, which keys of transformers' config give which fields of our `Config`.

Each reader takes transformers' config object, which has filled in its class's defaults. A variant
is either translated here or refused by its key.
"""

from collections.abc import Callable
from typing import Any

from convert import decoder_keys as keys
from convert.decoder_keys import Fields, UnsupportedError
from llm_jax.families import Family


def _llama(theirs: Any) -> Fields:
    mlp_biases = ["gate", "up", "down"] if theirs.mlp_bias else []
    return (
        keys.llama_block(theirs)
        | keys.rotary(theirs, theirs.rope_parameters)
        | {"biases": keys.attention_biases(theirs) + mlp_biases}
    )


def _qwen2(theirs: Any) -> Fields:
    return _qwen3(theirs) | {"biases": ["q", "k", "v"]}


def _qwen3(theirs: Any) -> Fields:
    return (
        keys.llama_block(theirs)
        | keys.rotary(theirs, theirs.rope_parameters)
        | keys.windows(theirs)
    )


def _mistral(theirs: Any) -> Fields:
    # Its class puts the window on every layer, whatever layer_types says.
    if (
        set(getattr(theirs, "layer_types", None) or ()) - {"sliding_attention"}
        and theirs.sliding_window
    ):
        raise UnsupportedError("sets layer_types, which Mistral's own code would ignore.")
    return (
        keys.llama_block(theirs)
        | keys.rotary(theirs, theirs.rope_parameters)
        | keys.one_window(theirs)
        | {"biases": []}
    )


def _qwen3_moe(theirs: Any) -> Fields:
    every = range(theirs.num_hidden_layers * bool(theirs.num_experts))
    step, dense = theirs.decoder_sparse_step, theirs.mlp_only_layers
    layers = [n for n in every if n not in dense and (n + 1) % step == 0]
    experts = keys.experts_in(theirs, layers, theirs.num_experts_per_tok, theirs.norm_topk_prob)
    return (
        keys.llama_block(theirs)
        | keys.rotary(theirs, theirs.rope_parameters)
        | keys.one_window(theirs)
        | experts
    )


def _qwen3_5(theirs: Any, neurons_key: str = "intermediate_size") -> Fields:
    kinds = theirs.layer_types
    if strange := set(kinds) - {"linear_attention", "full_attention"}:
        raise UnsupportedError(f"has {strange.pop()} among its layer_types, which Qwen3.5 lacks.")
    if theirs.attention_bias or not getattr(theirs, "attn_output_gate", True):
        raise UnsupportedError("changes attention_bias or attn_output_gate from Qwen3.5's.")
    linear = {
        "layers": [n for n, kind in enumerate(kinds) if kind == "linear_attention"],
        "key_heads": theirs.linear_num_key_heads,
        "heads": theirs.linear_num_value_heads,
        "key_width": theirs.linear_key_head_dim,
        "head_width": theirs.linear_value_head_dim,
        "kernel": theirs.linear_conv_kernel_dim,
    }
    fields = keys.llama_block(theirs, neurons_key=neurons_key) | keys.partly_rotary(
        theirs, theirs.head_dim
    )
    return fields | ({"linear": linear} if linear["layers"] else {})


def _qwen3_5_moe(theirs: Any) -> Fields:
    if getattr(theirs, "mlp_only_layers", None):
        raise UnsupportedError("sets mlp_only_layers, which Qwen3.5's own code would ignore.")
    experts = keys.experts_in(theirs, range(theirs.num_hidden_layers), theirs.num_experts_per_tok)
    return _qwen3_5(theirs, "shared_expert_intermediate_size") | experts


def _gemma(theirs: Any) -> Fields:
    fields = keys.llama_block(theirs) | keys.rotary(theirs, theirs.rope_parameters)
    # A Gemma config that says "gelu" means the tanh form.
    return fields | ({"activation": "gelu_tanh"} if theirs.hidden_act == "gelu" else {})


def _gemma2(theirs: Any) -> Fields:
    return (
        keys.later_gemma_block(theirs)
        | keys.rotary(theirs, theirs.rope_parameters)
        | {"score_cap": theirs.attn_logit_softcapping}
    )


def _gemma3(theirs: Any) -> Fields:
    # Its attention ignores attn_logit_softcapping.
    return (
        keys.later_gemma_block(theirs)
        | keys.rotary(theirs, theirs.rope_parameters["full_attention"])
        | {"local_rope": keys.rotary(theirs, theirs.rope_parameters["sliding_attention"])["rope"]}
    )


def _gemma4(theirs: Any) -> Fields:
    overridden = theirs.to_dict().get("per_layer_config") or {}
    changed = {key for layer in overridden.values() for key in layer}
    if strange := changed - {"head_dim", "num_key_value_heads"}:
        raise UnsupportedError(f"sets {strange.pop()} by layer, in per_layer_config.")
    by_kind: dict[str, Any] = {}
    for layer, kind in enumerate(theirs.layer_types):
        own = theirs.per_layer_config[layer]
        first = by_kind.setdefault(kind, own)
        if (own.head_dim, own.num_key_value_heads) != (first.head_dim, first.num_key_value_heads):
            raise UnsupportedError("gives layers of one kind unlike heads, in per_layer_config.")
    if (extra := theirs.hidden_size_per_layer_input or 0) and (
        theirs.vocab_size_per_layer_input != theirs.vocab_size
    ):
        raise UnsupportedError("has a vocab_size_per_layer_input that is not its vocab_size.")
    large = by_kind["full_attention"]
    mixtures = range(theirs.num_hidden_layers * bool(theirs.enable_moe_block))
    return (
        keys.llama_block(by_kind.get("sliding_attention", large), "hidden_activation")
        | keys.windows(theirs)
        | keys.rotary(theirs, theirs.rope_parameters["full_attention"])
        | keys.experts_in(theirs, mixtures, theirs.top_k_experts)
        | {
            "local_rope": keys.rotary(theirs, theirs.rope_parameters["sliding_attention"])["rope"],
            "score_scale": 1.0,
            "logit_cap": theirs.final_logit_softcapping,
            "global_heads": {
                "kv_heads": large.num_key_value_heads,
                "head_width": large.head_dim,
                "values_from_keys": theirs.attention_k_eq_v,
            },
            "layers_sharing_kv": theirs.num_kv_shared_layers,
            "wide_mlps": bool(theirs.use_double_wide_mlp and theirs.num_kv_shared_layers),
            "layer_input_width": extra,
        }
    )


def _ouro(theirs: Any) -> Fields:
    if getattr(theirs, "early_exit_step", None) is not None:
        raise UnsupportedError("sets early_exit_step. Remove it, and run that many steps.")
    if not hasattr(theirs, "total_ut_steps"):
        raise UnsupportedError("lacks total_ut_steps, its number of loops.")
    threshold = getattr(theirs, "early_exit_threshold", 1.0)
    # No sum of probabilities reaches 2, so the last loop is always read.
    looping = {
        "loops": theirs.total_ut_steps,
        "exit_threshold": 2 if threshold is None else threshold,
    }
    return _qwen3(theirs) | {"biases": [], "looping": looping}


def _hrm_text(theirs: Any) -> Fields:
    heads = theirs.num_attention_heads
    if getattr(theirs, "num_key_value_heads", None) not in (None, heads):
        raise UnsupportedError("sets num_key_value_heads, which HRM-Text's own code would ignore.")
    if theirs.attention_bias or theirs.mlp_bias:
        raise UnsupportedError("sets attention_bias or mlp_bias, which the released model lacks.")
    return (
        keys.sizes(theirs, theirs.head_dim)
        | keys.rotary(theirs, theirs.rope_parameters)
        | {
            "neurons": theirs.intermediate_size,
            "windows": [0] * 2 * theirs.num_layers_per_stack,
            "activation": keys.activation_of(theirs, "hidden_act"),
            "norm_eps": theirs.rms_norm_eps,
            "embedding_scale": theirs.embedding_scale,
            "both_ways": theirs.prefix_lm,
            "looping": {"loops": theirs.H_cycles, "low_cycles": theirs.L_cycles},
        }
    )


def _gpt2(theirs: Any) -> Fields:
    # reorder_and_upcast_attn asks for float32 scores, which ours always are.
    if theirs.add_cross_attention:
        raise UnsupportedError("sets add_cross_attention, so it needs an encoder's output.")
    fields = keys.sizes(theirs, keys.even_share(theirs))
    return fields | {
        "neurons": 4 * theirs.n_embd if theirs.n_inner is None else theirs.n_inner,
        "score_scale": fields["score_scale"] if theirs.scale_attn_weights else 1.0,
        "scores_divided_by_depth": theirs.scale_attn_by_inverse_layer_idx,
        "activation": keys.activation_of(theirs, "activation_function"),
        "biases": ["q", "k", "v", "o", "up", "down"],
        "norm_eps": theirs.layer_norm_epsilon,
    }


def _gpt_neox(theirs: Any) -> Fields:
    head_width = keys.even_share(theirs)
    if getattr(theirs, "head_dim", None) not in (None, head_width):
        raise UnsupportedError(
            f"has head_dim = {theirs.head_dim}; its heads are {head_width} wide."
        )
    return (
        keys.sizes(theirs, head_width)
        | keys.partly_rotary(theirs, head_width)
        | {
            "neurons": theirs.intermediate_size,
            "parallel": theirs.use_parallel_residual,
            "activation": keys.activation_of(theirs, "hidden_act"),
            "biases": [*keys.attention_biases(theirs), "up", "down"],
            "norm_eps": theirs.layer_norm_eps,
        }
    )


# By the model_type of config.json.
READERS: dict[str, tuple[Family, Callable[[Any], Fields]]] = {
    "llama": ("llama", _llama),
    "mistral": ("mistral", _mistral),
    "qwen2": ("qwen2", _qwen2),
    "qwen3": ("qwen3", _qwen3),
    "qwen3_moe": ("qwen3", _qwen3_moe),
    **dict.fromkeys(["qwen3_5", "qwen3_5_text"], ("qwen3_5", _qwen3_5)),
    **dict.fromkeys(["qwen3_5_moe", "qwen3_5_moe_text"], ("qwen3_5", _qwen3_5_moe)),
    "gemma": ("gemma", _gemma),
    "gemma2": ("gemma2", _gemma2),
    **dict.fromkeys(["gemma3", "gemma3_text"], ("gemma3", _gemma3)),
    **dict.fromkeys(["gemma4", "gemma4_text"], ("gemma4", _gemma4)),
    "gpt2": ("gpt2", _gpt2),
    "gpt_neox": ("gpt_neox", _gpt_neox),
    "ouro": ("ouro", _ouro),
    "hrm_text": ("hrm_text", _hrm_text),
}
