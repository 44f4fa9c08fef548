"""Tiny decoder checkpoints and tokenizers, and plain PyTorch hooks to compare with."""

import contextlib
import json

import numpy as np
import safetensors.numpy
import tokenizers

import llm_jax
from convert import decoder_config, decoder_tensors, sources
from interventions import InputError

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2, PYTHIA = "openai-community/gpt2", "EleutherAI/pythia-70m"
# Heads times their width is not the model's width, and 1 < KV heads < heads.
SIZES = {
    "vocab_size": 300,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-3,
    "eos_token_id": 1,
}
GEMMA = {"query_pre_attn_scalar": 5, "sliding_window": 4}
# Small enough that every band of frequencies is in use.
STRETCH = {"factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
GEMMA3 = {**GEMMA, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
FAMILIES = {
    "llama2": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 2.0}}
    | {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    "llama3": {"model_type": "llama", "rope_theta": 50.0, "rope_scaling": LLAMA3}
    | {"tie_word_embeddings": True},
    "qwen2": {"model_type": "qwen2", "rope_theta": 70.0}
    | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2},
    "qwen3": {"model_type": "qwen3", "sliding_window": 3, "max_window_layers": 1}
    | {"rope_parameters": {"rope_type": "yarn", "rope_theta": 30.0, "beta_fast": 2.0, **STRETCH}},
    "gemma": {"model_type": "gemma", "hidden_act": "gelu"},
    "gemma2": {"model_type": "gemma2", **GEMMA}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
    "gemma3": {"model_type": "gemma3_text", **GEMMA3, "sliding_window_pattern": 3}
    | {"rope_theta": 90.0, "rope_local_base_freq": 20.0}
    | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 3.0},
}
FAMILIES = {name: SIZES | values for name, values in FAMILIES.items()}
# These two have heads that divide the width among them, and other names for their sizes.
SMALL_GPT2 = {"model_type": "gpt2", "vocab_size": 300, "bos_token_id": 0, "eos_token_id": 1}
SMALL_GPT2 |= {"n_embd": 24, "n_layer": 4, "n_head": 6, "n_positions": 128}
SMALL_GPT2 |= {"layer_norm_epsilon": 1e-3}
SMALL_NEOX = {"model_type": "gpt_neox", "vocab_size": 300, "eos_token_id": 1}
SMALL_NEOX |= {"hidden_size": 24, "num_hidden_layers": 4, "num_attention_heads": 2}
SMALL_NEOX |= {"intermediate_size": 40, "max_position_embeddings": 128, "layer_norm_eps": 1e-3}
FAMILIES |= {
    "gpt2": SMALL_GPT2,
    "gpt2-variants": SMALL_GPT2
    | {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True, "n_inner": 40}
    | {"reorder_and_upcast_attn": True, "activation_function": "gelu"}
    | {"tie_word_embeddings": False},
    "neox": SMALL_NEOX | {"rotary_pct": 0.34, "rotary_emb_base": 50},
    "neox-variants": SMALL_NEOX
    | {"use_parallel_residual": False, "attention_bias": False, "hidden_act": "gelu_fast"}
    | {"rotary_pct": 0.67, "rotary_emb_base": 30, "tie_word_embeddings": True}
    | {"rope_scaling": {"rope_type": "yarn", "beta_fast": 2.0, **STRETCH}},
}
FAMILIES["mistral"] = SIZES | {"model_type": "mistral", "sliding_window": 3, "rope_theta": 40.0}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
QWEN3_5 = SIZES | {"layer_types": ["linear_attention", "full_attention"] * 2}
QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_conv_kernel_dim": 3}
QWEN3_5 |= {"linear_key_head_dim": 6, "linear_value_head_dim": 10}
QWEN3_5 |= {"rope_parameters": {"rope_theta": 30.0, "partial_rotary_factor": 0.5}}
GEMMA4 = SIZES | {"model_type": "gemma4_text", "sliding_window": 4, "global_head_dim": 16}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"final_logit_softcapping": 3.0, "vocab_size_per_layer_input": 300}
# Families whose layers differ from each other, or run more than once.
MIXED = {
    "qwen3-moe": SIZES | EXPERTS | {"model_type": "qwen3_moe", "mlp_only_layers": [1]},
    "qwen3.5": QWEN3_5 | {"model_type": "qwen3_5_text"},
    "qwen3.5-moe": QWEN3_5
    | EXPERTS
    | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 14},
    "gemma4-small": GEMMA4
    | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "hidden_size_per_layer_input": 6},
    "gemma4-moe": GEMMA4
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 10}
    | {"attention_bias": True, "use_bidirectional_attention": "vision"},
    "hrm-text": SIZES
    | {"model_type": "hrm_text", "num_hidden_layers": 2, "H_cycles": 2, "L_cycles": 2}
    | {"num_attention_heads": 2, "num_key_value_heads": 2, "embedding_scale": 3.0}
    | {"L_bp_cycles": [2, 2]},
    "ouro": SIZES
    | {"model_type": "ouro", "num_hidden_layers": 2, "total_ut_steps": 3}
    | {"early_exit_threshold": 0.7},
}
CORPUS = ["When John and Mary went to the store, John gave a drink to Mary.\n\n= one two"] * 4
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}U:{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}"
)


def write_tokenizer(folder, *, bos=True):
    """Writes a byte-level tokenizer in which each word of the corpus is about one token."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    bytes_ = tokenizers.pre_tokenizers.ByteLevel
    tokenizer.pre_tokenizer = bytes_(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<s>", "</s>"], initial_alphabet=bytes_.alphabet()
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 0)]
        )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    settings |= {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder, family="llama3", dtype="float32", **changes):
    """Writes random weights and a tokenizer without torch. No weight is 0 or 1."""
    folder.mkdir(exist_ok=True)
    values = (FAMILIES | MIXED)[family] | changes
    (folder / "config.json").write_text(json.dumps(values))
    config, rng = decoder_config.parse(values, family), np.random.default_rng(0)
    weights = {
        name: 0.2 * rng.normal(size=shape) + name.endswith(("norm", "gain"))
        for name, shape in config.shapes().items()
    }
    _write_weights(folder, config, weights, dtype)
    write_tokenizer(folder)
    return folder


def large_biases(folder):
    """Writes one Qwen2 layer whose q and k biases are as large as those of Qwen2.5."""
    values = {"model_type": "qwen2", "vocab_size": 64, "hidden_size": 256, "intermediate_size": 64}
    values |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    values |= {"rope_theta": 1e6}
    (folder / "config.json").write_text(json.dumps(values))
    config, rng = decoder_config.parse(values, folder), np.random.default_rng(0)
    weights = {
        name: 0.06 * rng.normal(size=shape) + name.endswith("norm")
        for name, shape in config.shapes().items()
    }
    # They sit in the channels that RoPE turns most slowly, so they add nearly a constant.
    slow = [60, 61, 62, 63, 124, 125, 126, 127]
    for name, bias in (("q", 66), ("k", 170)):
        weights[name].reshape(-1, 128, 256)[:, slow] = 0
        weights[f"{name}_bias"].reshape(-1, 128)[:, slow] = bias
    _write_weights(folder, config, weights, "bfloat16")
    return folder


def _write_weights(folder, config, weights, dtype):
    model = llm_jax.Decoder(config, {name: x.astype(dtype) for name, x in weights.items()})
    tensors = dict(decoder_tensors.tensors(model))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def released(name):
    """Returns the folder of a model from the hub, or skips the test if that cannot be reached."""
    import pytest

    try:
        return sources.locate(name)
    except InputError as error:
        if "Could not get" not in str(error):
            raise
        pytest.skip("The hub cannot be reached.")


def random_ids(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, 300, length).tolist() for length in lengths]


class Hooked:
    """A transformers model with forward hooks at our sites, run on one sequence at a time."""

    def __init__(self, folder):
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="eager", dtype="float32"
        ).requires_grad_(False)

    def __call__(self, ids, hook=None):
        """Returns log-probabilities at every position, and every activation by (site, layer).

        `hook(site, layer, x)` may change x in place, or return a new one.
        """
        import torch

        config, seen = self.model.config, {}
        heads = config.num_attention_heads
        channels = getattr(config, "head_dim", None) or config.hidden_size // heads

        def visit(site, layer, x):
            if site == "qkv":
                # GPT-2 has all queries, then all keys, then all values. NeoX goes head by head.
                axis = 3 if config.model_type == "gpt_neox" else 2
                shape = (heads, 3, channels) if axis == 3 else (3, heads, channels)
                parts = zip("qkv", x.unflatten(-1, shape).unbind(axis), strict=True)
                return torch.stack([visit(s, layer, part) for s, part in parts], axis).flatten(2)
            y = x[0].clone()
            y = y.reshape(len(y), -1, channels) if site in "qkvz" else y
            changed = hook(site, layer, y) if hook else None
            seen[site, layer] = y if changed is None else changed
            return seen[site, layer].reshape(x.shape)

        with contextlib.ExitStack() as hooks:
            for n, (before, after) in enumerate(self._modules()):
                for site, module in before.items():
                    hooks.enter_context(
                        module.register_forward_pre_hook(
                            lambda _, given, site=site, n=n: (visit(site, n, given[0]), *given[1:])
                        )
                    )
                for site, module in after.items():
                    hooks.enter_context(
                        module.register_forward_hook(
                            lambda _, __, y, site=site, n=n: visit(site, n, y)
                        )
                    )
            logits = self.model(torch.tensor([ids]), use_cache=False).logits[0]
        return logits.log_softmax(-1), seen

    def _modules(self):
        """Yields, for each block, the modules whose inputs, then outputs, are sites."""
        kind, body = self.model.config.model_type, self.model.base_model
        for block in body.h if kind == "gpt2" else body.layers:
            if kind == "gpt2":
                after, o, down = {"qkv": block.attn.c_attn}, block.attn.c_proj, block.mlp.c_proj
            elif kind == "gpt_neox":
                after = {"qkv": block.attention.query_key_value}
                o, down = block.attention.dense, block.mlp.dense_4h_to_h
            else:
                after = {name: getattr(block.self_attn, f"{name}_proj") for name in "qkv"}
                o, down = block.self_attn.o_proj, block.mlp.down_proj
            normed = hasattr(block, "post_feedforward_layernorm")
            after["attn_out"] = block.post_attention_layernorm if normed else o
            after["mlp_out"] = block.post_feedforward_layernorm if normed else block.mlp
            yield {"resid_pre": block, "z": o, "mlp_post": down}, after | {"resid_post": block}
