"""What sets each family's architecture apart from Llama's.

A feature here holds for every checkpoint of a family. What a checkpoint can choose for itself
is a field of `Config`.
"""

from typing import Literal, NamedTuple

Family = Literal["llama", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gpt2", "gpt_neox"]


class Features(NamedTuple):
    """The parts of a family's architecture. The defaults are Llama's.

    Attributes:
        title: The family's name in messages.
        norm: RMSNorm with the gain w or 1 + w; or LayerNorm, which centres and has a bias.
        positions: RoPE in every layer, or a learned vector that is added to the embedding.
        gated_mlp: Whether the neurons are act(gate x) * up x, and not act(up x).
        scales_embedding: Whether the embedding is multiplied by the root of the width.
        norms_outputs: Whether attention and the MLP are each followed by a norm.
        norms_heads: Whether queries and keys are normalised.
        overflows_float16: Whether the released models' activations are too large for float16.
    """

    title: str
    norm: Literal["rms", "rms_plus_one", "layer"] = "rms"
    positions: Literal["rotary", "learned"] = "rotary"
    gated_mlp: bool = True
    scales_embedding: bool = False
    norms_outputs: bool = False
    norms_heads: bool = False
    overflows_float16: bool = False


FEATURES: dict[Family, Features] = {
    "llama": Features("Llama"),
    "qwen2": Features("Qwen2"),
    "qwen3": Features("Qwen3", norms_heads=True),
    "gemma": Features("Gemma", norm="rms_plus_one", scales_embedding=True),
    "gemma2": Features("Gemma 2", norm="rms_plus_one", scales_embedding=True, norms_outputs=True),
    "gemma3": Features(
        "Gemma 3",
        norm="rms_plus_one",
        scales_embedding=True,
        norms_outputs=True,
        norms_heads=True,
        overflows_float16=True,
    ),
    "gpt2": Features("GPT-2", norm="layer", positions="learned", gated_mlp=False),
    "gpt_neox": Features("GPT-NeoX", norm="layer", gated_mlp=False),
}
