"""For each family, the tensors of a Hugging Face checkpoint, and how they hold our weights."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from llm_jax import Config
from llm_jax.families import Family

_MLP = ("gate", "up", "down")
# What a multimodal checkpoint has beside its text tower, and Qwen's head for drafting tokens.
_OTHER_TOWERS = ["vision_tower", "multi_modal_projector", "visual", "mtp"]
_OTHER_TOWERS += ["audio_tower", "embed_vision", "embed_audio"]


class Module(NamedTuple):
    """One of transformers' modules, which has a `weight` and may have a `bias`.

    Attributes:
        path: Its name. `{}` stands for the number of the layer, and a second for the expert's.
        holds: Our names for its weight. Several are fused along the outputs, in this order.
        transposed: Whether its matrix is [in, out]. Ours are [out, in].
        by_head: Whether the fused parts take turns head by head, and not one after the other.
        bare: Whether it is a tensor itself, with no `.weight` after its name.
        half: In a model with two stacks of layers, which one it belongs to.
    """

    path: str
    holds: tuple[str, ...]
    transposed: bool = False
    by_head: bool = False
    bare: bool = False
    half: int | None = None


class Layout(NamedTuple):
    """A family's checkpoints.

    Attributes:
        modules: Under the names that transformers saves. Those that a config lacks are passed over.
        ignored: A pattern for stored tensors that are no weights of the decoder.
        aliases: Patterns for the start of a name in other checkpoints, and what each stands for.
        other_modules: What stands in place of those that hold the same weights, in a checkpoint
            that has any of these.
        spare: A pattern for tensors that a checkpoint may have in layers that do not use them.
    """

    modules: Sequence[Module]
    ignored: str
    aliases: Mapping[str, str]
    other_modules: Sequence[Module] = ()
    spare: str = ""


def _in_layers(bare: bool = False, /, **paths: str) -> list[Module]:
    """Returns modules of every layer, given each one's path within it by our name for it."""
    return [Module(f"model.layers.{{}}.{path}", (name,), bare=bare) for name, path in paths.items()]


def _llama(*own: Module, **rest: Any) -> Layout:
    held = {name for module in own for name in module.holds}
    usual = _in_layers(**{n: f"self_attn.{n}_proj" for n in "qkvo"})
    usual += _in_layers(q_norm="self_attn.q_norm", k_norm="self_attn.k_norm")
    usual += _in_layers(**{n: f"mlp.{n}_proj" for n in _MLP})
    return Layout(
        modules=[
            Module("model.embed_tokens", ("embedding",)),
            *own,
            *(module for module in usual if module.holds[0] not in held),
            Module("model.norm", ("final_norm",)),
            Module("lm_head", ("head",)),
        ],
        ignored=rf"(model\.)?({'|'.join(_OTHER_TOWERS)})\..*|.*rotary_emb\.inv_freq",
        # The text tower of a multimodal checkpoint.
        aliases={r"language_model\.": "", r"model\.language_model\.": "model."},
        **rest,
    )


def _experts(path: str) -> list[Module]:
    """Returns the experts of a layer, which are stacked in two tensors."""
    start = f"model.layers.{{}}.{path}"
    return [
        Module(f"{start}.gate_up_proj", ("expert_gate", "expert_up"), bare=True),
        Module(f"{start}.down_proj", ("expert_down",), bare=True),
    ]


_TWO_NORMS = _in_layers(attn_norm="input_layernorm", mlp_norm="post_attention_layernorm")
_FOUR_NORMS = _in_layers(
    attn_norm="input_layernorm",
    attn_out_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_out_norm="post_feedforward_layernorm",
)
_QWEN_EXPERTS = [*_in_layers(router="mlp.gate"), *_experts("mlp.experts")]
_EACH_EXPERT = _in_layers(**{f"expert_{n}": f"mlp.experts.{{}}.{n}_proj" for n in _MLP})
_QWEN3 = _llama(*_TWO_NORMS, *_QWEN_EXPERTS, other_modules=_EACH_EXPERT)
_QWEN3_5_LAYERS = [
    *_TWO_NORMS,
    Module("model.layers.{}.self_attn.q_proj", ("q", "head_gate"), by_head=True),
    *_in_layers(
        linear_in="linear_attn.in_proj_qkv",
        linear_kernel="linear_attn.conv1d",
        linear_gate="linear_attn.in_proj_z",
        linear_write="linear_attn.in_proj_b",
        linear_decay="linear_attn.in_proj_a",
        linear_gain="linear_attn.norm",
        linear_o="linear_attn.out_proj",
    ),
    *_in_layers(
        True, linear_decay_offset="linear_attn.dt_bias", linear_log_rate="linear_attn.A_log"
    ),
]
# With experts, the plain MLP is the shared one.
_QWEN3_5_MOE = _llama(
    *_QWEN3_5_LAYERS,
    *_QWEN_EXPERTS,
    *_in_layers(shared_gate="mlp.shared_expert_gate"),
    *_in_layers(**{n: f"mlp.shared_expert.{n}_proj" for n in _MLP}),
    other_modules=_EACH_EXPERT,
)
_GEMMA4 = _llama(
    *_FOUR_NORMS,
    *_in_layers(**{f"global_{n}": f"self_attn.{n}_proj" for n in "qkvo"}),
    *_in_layers(**{f"wide_{n}": f"mlp.{n}_proj" for n in _MLP}),
    *_in_layers(
        global_q_norm="self_attn.q_norm",
        global_k_norm="self_attn.k_norm",
        layer_input_gate="per_layer_input_gate",
        layer_input_down="per_layer_projection",
        layer_input_out_norm="post_per_layer_input_norm",
        router="router.proj",
        experts_norm="pre_feedforward_layernorm_2",
        experts_out_norm="post_feedforward_layernorm_2",
        shared_out_norm="post_feedforward_layernorm_1",
    ),
    *_in_layers(
        True,
        stream_gain="layer_scalar",
        router_norm="router.scale",
        expert_gain="router.per_expert_scale",
    ),
    *_experts("experts"),
    Module("model.embed_tokens_per_layer", ("layer_embedding",)),
    Module("model.per_layer_model_projection", ("layer_projection",)),
    Module("model.per_layer_projection_norm", ("layer_projection_norm",)),
    spare=r".*\.self_attn\.[kv]_(proj|norm)\.(weight|bias)",
)
_OURO = _llama(
    *_in_layers(
        attn_norm="input_layernorm",
        attn_out_norm="input_layernorm_2",
        mlp_norm="post_attention_layernorm",
        mlp_out_norm="post_attention_layernorm_2",
    ),
    Module("model.early_exit_gate", ("exit_gate",)),
)


def _in_both_stacks(modules: Mapping[str, tuple[str, ...]]) -> list[Module]:
    return [
        Module(f"model.{stack}_module.layers.{{}}.{path}", holds, half=half)
        for half, stack in enumerate("LH")
        for path, holds in modules.items()
    ]


_HRM_TEXT = Layout(
    modules=[
        Module("model.embed_tokens", ("embedding",)),
        Module("model.z_L_init", ("z_L_start",), bare=True),
        *_in_both_stacks({"attn.gqkv_proj": ("head_gate", "q", "k", "v"), "attn.o_proj": ("o",)}),
        *_in_both_stacks({"mlp.gate_up_proj": ("gate", "up"), "mlp.down_proj": ("down",)}),
        Module("lm_head", ("head",)),
    ],
    ignored=r".*rotary_emb\.inv_freq",
    aliases={},
    other_modules=_in_both_stacks(
        {f"self_attn.{n}_proj": (n,) for n in "qkvo"}
        | {
            "self_attn.gate_proj": ("head_gate",),
            "mlp.gate_proj": ("gate",),
            "mlp.up_proj": ("up",),
        }
    ),
)
_GPT2 = Layout(
    modules=[
        Module("transformer.wte", ("embedding",)),
        Module("transformer.wpe", ("position_embedding",)),
        Module("transformer.h.{}.ln_1", ("attn_norm",)),
        Module("transformer.h.{}.attn.c_attn", ("q", "k", "v"), transposed=True),
        Module("transformer.h.{}.attn.c_proj", ("o",), transposed=True),
        Module("transformer.h.{}.ln_2", ("mlp_norm",)),
        Module("transformer.h.{}.mlp.c_fc", ("up",), transposed=True),
        Module("transformer.h.{}.mlp.c_proj", ("down",), transposed=True),
        Module("transformer.ln_f", ("final_norm",)),
        Module("lm_head", ("head",)),
    ],
    # The causal mask, which is called a bias.
    ignored=r"(transformer\.)?h\.\d+\.attn\.(bias|masked_bias)",
    # The released files have no prefix.
    aliases={r"(?=(wte|wpe|h|ln_f)\.)": "transformer."},
)
_GPT_NEOX = Layout(
    modules=[
        Module("gpt_neox.embed_in", ("embedding",)),
        Module("gpt_neox.layers.{}.input_layernorm", ("attn_norm",)),
        Module("gpt_neox.layers.{}.attention.query_key_value", ("q", "k", "v"), by_head=True),
        Module("gpt_neox.layers.{}.attention.dense", ("o",)),
        Module("gpt_neox.layers.{}.post_attention_layernorm", ("mlp_norm",)),
        Module("gpt_neox.layers.{}.mlp.dense_h_to_4h", ("up",)),
        Module("gpt_neox.layers.{}.mlp.dense_4h_to_h", ("down",)),
        Module("gpt_neox.final_layer_norm", ("final_norm",)),
        Module("embed_out", ("head",)),
    ],
    ignored=r"(gpt_neox\.)?layers\.\d+\.attention\.(bias|masked_bias)|.*rotary_emb\.inv_freq",
    aliases={r"lm_head\.": "embed_out.", r"(?=(embed_in|layers|final_layer_norm)\.)": "gpt_neox."},
)
_LAYOUTS: dict[Family, Layout] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "gemma"), _llama(*_TWO_NORMS)),
    **dict.fromkeys(("gemma2", "gemma3"), _llama(*_FOUR_NORMS)),
    "qwen3": _QWEN3,
    "qwen3_5": _llama(*_QWEN3_5_LAYERS),
    "gemma4": _GEMMA4,
    "gpt2": _GPT2,
    "gpt_neox": _GPT_NEOX,
    "ouro": _OURO,
    "hrm_text": _HRM_TEXT,
}
_WITH_EXPERTS: dict[Family, Layout] = {"qwen3_5": _QWEN3_5_MOE}


def of(config: Config) -> Layout:
    """Returns the layout of an architecture's checkpoints."""
    return (_LAYOUTS | _WITH_EXPERTS if config.experts else _LAYOUTS)[config.family]
