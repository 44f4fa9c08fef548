"""What sets each family's architecture apart from Llama's.

A feature here holds for every checkpoint of a family. What a checkpoint can choose for itself
is a field of `Config`.
"""

from typing import Literal, NamedTuple

Family = Literal[
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_5",
    "gemma",
    "gemma2",
    "gemma3",
    "gemma4",
    "gpt2",
    "gpt_neox",
    "ouro",
    "hrm_text",
]


class Features(NamedTuple):
    """The parts of a family's architecture. The defaults are Llama's.

    Attributes:
        title: The family's name in messages.
        norm: RMSNorm with the gain w, 1 + w or none; or LayerNorm, which centres and has a bias.
        positions: RoPE in every layer, or a learned vector that is added to the embedding.
        gated_mlp: Whether the neurons are act(gate x) * up x, and not act(up x).
        scales_embedding: Whether the embedding is multiplied by the root of the width.
        norms_outputs: Whether attention and the MLP are each followed by a norm.
        norms_heads: Whether queries and keys are normalised.
        norms_values: Whether values are normalised, with no gain.
        gates_heads: Whether each head's output is multiplied by a sigmoid of the block's input.
        scales_stream: Whether each block ends by multiplying the stream by a stored number.
        beside_experts: What a layer with experts does with its plain MLP. It has none; or gates it
            by a sigmoid; or normalises it and the experts apart, before and after.
        between_loops: What passes from loop to loop. The stream as it is; or the stream after the
            final norm, with a gate that chooses the loop to read; or HRM's two states.
        overflows_float16: Whether the released models' activations are too large for float16.
    """

    title: str
    norm: Literal["rms", "rms_plus_one", "gainless", "layer"] = "rms"
    positions: Literal["rotary", "learned"] = "rotary"
    gated_mlp: bool = True
    scales_embedding: bool = False
    norms_outputs: bool = False
    norms_heads: bool = False
    norms_values: bool = False
    gates_heads: bool = False
    scales_stream: bool = False
    beside_experts: Literal["nothing", "gated", "normed"] = "nothing"
    between_loops: Literal["stream", "norm_and_gate", "two_states"] = "stream"
    overflows_float16: bool = False


FEATURES: dict[Family, Features] = {
    "llama": Features("Llama"),
    "mistral": Features("Mistral"),
    "qwen2": Features("Qwen2"),
    "qwen3": Features("Qwen3", norms_heads=True),
    "qwen3_5": Features(
        "Qwen3.5", norm="rms_plus_one", norms_heads=True, gates_heads=True, beside_experts="gated"
    ),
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
    "gemma4": Features(
        "Gemma 4",
        scales_embedding=True,
        norms_outputs=True,
        norms_heads=True,
        norms_values=True,
        scales_stream=True,
        beside_experts="normed",
    ),
    "gpt2": Features("GPT-2", norm="layer", positions="learned", gated_mlp=False),
    "gpt_neox": Features("GPT-NeoX", norm="layer", gated_mlp=False),
    "ouro": Features("Ouro", norms_outputs=True, between_loops="norm_and_gate"),
    "hrm_text": Features("HRM-Text", norm="gainless", gates_heads=True, between_loops="two_states"),
}
