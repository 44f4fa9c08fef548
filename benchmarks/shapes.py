"""The sizes of some released decoders, as in their config.json."""

from typing import Any


def _sizes(*numbers: int) -> dict[str, Any]:
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    names += " num_key_value_heads head_dim vocab_size"
    return dict(zip(names.split(), numbers, strict=True)) | {"dtype": "bfloat16"}


def _experts(count: int, neurons: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": neurons}


_LARGE_GEMMA_4 = {"model_type": "gemma4_text", "sliding_window": 1024}
_LARGE_GEMMA_4 |= {"attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
SHAPES = {
    "SmolLM2-135M": {"model_type": "llama", "tie_word_embeddings": True}
    | _sizes(30, 576, 1536, 9, 3, 64, 49152),
    "Llama-3.1-8B": {"model_type": "llama", **_sizes(32, 4096, 14336, 32, 8, 128, 128256)},
    "Gemma-3-27B": {"model_type": "gemma3_text", "query_pre_attn_scalar": 168}
    | {"sliding_window": 1024, **_sizes(62, 5376, 21504, 32, 16, 128, 262208)},
    "Qwen3-32B": {"model_type": "qwen3", **_sizes(64, 5120, 25600, 64, 8, 128, 151936)},
    "Llama-3.1-70B": {"model_type": "llama", **_sizes(80, 8192, 28672, 64, 8, 128, 128256)},
    "HRM-Text-1B": {"model_type": "hrm_text", "H_cycles": 2, "L_cycles": 3}
    | _sizes(16, 1536, 4096, 12, 12, 128, 65536),
    "Ouro-1.4B": {"model_type": "ouro", "total_ut_steps": 4}
    | _sizes(24, 2048, 5632, 16, 16, 128, 49152),
    "Ouro-2.6B": {"model_type": "ouro", "total_ut_steps": 4}
    | _sizes(48, 2048, 5632, 16, 16, 128, 49152),
    "Mistral-7B": {"model_type": "mistral", **_sizes(32, 4096, 14336, 32, 8, 128, 32000)},
    "Qwen3-30B-A3B": {"model_type": "qwen3_moe", "norm_topk_prob": True}
    | _experts(128, 768)
    | _sizes(48, 2048, 6144, 32, 4, 128, 151936),
    "Qwen3-235B-A22B": {"model_type": "qwen3_moe", "norm_topk_prob": True}
    | _experts(128, 1536)
    | _sizes(94, 4096, 12288, 64, 4, 128, 151936),
    "Qwen3.5-9B": {"model_type": "qwen3_5_text", **_sizes(32, 4096, 12288, 16, 4, 256, 248320)},
    "Qwen3.5-27B": {"model_type": "qwen3_5_text", "linear_num_value_heads": 48}
    | _sizes(64, 5120, 17408, 24, 4, 256, 248320),
    "Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe_text"}
    | _experts(256, 512)
    | _sizes(40, 2048, 512, 16, 2, 256, 248320),
    "Gemma-4-E2B": {"model_type": "gemma4_text", "num_kv_shared_layers": 20}
    | {"use_double_wide_mlp": True}
    | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
    | _sizes(35, 1536, 6144, 8, 1, 256, 262144),
    "Gemma-4-E4B": {"model_type": "gemma4_text", "num_kv_shared_layers": 18}
    | _sizes(42, 2560, 10240, 8, 2, 256, 262144),
    "Gemma-4-26B-A4B": _LARGE_GEMMA_4
    | {"num_global_key_value_heads": 2, "enable_moe_block": True, "top_k_experts": 8}
    | _experts(128, 704)
    | _sizes(30, 2816, 2112, 16, 8, 256, 262144),
    "Gemma-4-31B": _LARGE_GEMMA_4
    | {"num_global_key_value_heads": 4}
    | _sizes(60, 5376, 21504, 32, 16, 256, 262144),
}
