"""The sizes of some released decoders, as in their config.json."""

from typing import Any


def _sizes(*numbers: int) -> dict[str, Any]:
    names = "num_hidden_layers hidden_size intermediate_size num_attention_heads"
    names += " num_key_value_heads head_dim vocab_size"
    return dict(zip(names.split(), numbers, strict=True)) | {"dtype": "bfloat16"}


SHAPES = {
    "SmolLM2-135M": {"model_type": "llama", "tie_word_embeddings": True}
    | _sizes(30, 576, 1536, 9, 3, 64, 49152),
    "Llama-3.1-8B": {"model_type": "llama", **_sizes(32, 4096, 14336, 32, 8, 128, 128256)},
    "Gemma-3-27B": {"model_type": "gemma3_text", "query_pre_attn_scalar": 168}
    | {"sliding_window": 1024, **_sizes(62, 5376, 21504, 32, 16, 128, 262208)},
    "Qwen3-32B": {"model_type": "qwen3", **_sizes(64, 5120, 25600, 64, 8, 128, 151936)},
    "Llama-3.1-70B": {"model_type": "llama", **_sizes(80, 8192, 28672, 64, 8, 128, 128256)},
}
