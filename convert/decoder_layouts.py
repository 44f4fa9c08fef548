"""For each family, the tensors of a Hugging Face checkpoint, and how they hold our weights."""

import dataclasses
import re
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from llm_jax import Config
from llm_jax.families import Family


class Module(NamedTuple):
    """One of transformers' modules, which has a `weight` and may have a `bias`.

    Attributes:
        path: Its name. `{}` stands for the number of the layer.
        holds: Our names for its weight. Several are fused along the outputs, in this order.
        transposed: Whether its matrix is [in, out]. Ours are [out, in].
        by_head: Whether the fused parts take turns head by head, and not one after the other.
    """

    path: str
    holds: tuple[str, ...]
    transposed: bool = False
    by_head: bool = False


class Layout(NamedTuple):
    """A family's checkpoints.

    Attributes:
        modules: Under the names that transformers saves. Those that a config lacks are passed over.
        ignored: A pattern for stored tensors that are no weights of the decoder.
        aliases: Patterns for the start of a name in other checkpoints, and what each stands for.
    """

    modules: Sequence[Module]
    ignored: str
    aliases: Mapping[str, str]


def _llama(*norms: Module) -> Layout:
    return Layout(
        modules=[
            Module("model.embed_tokens", ("embedding",)),
            *norms,
            *(Module(f"model.layers.{{}}.self_attn.{n}_proj", (n,)) for n in "qkvo"),
            *(Module(f"model.layers.{{}}.self_attn.{n}", (n,)) for n in ("q_norm", "k_norm")),
            *(Module(f"model.layers.{{}}.mlp.{n}_proj", (n,)) for n in ("gate", "up", "down")),
            Module("model.norm", ("final_norm",)),
            Module("lm_head", ("head",)),
        ],
        ignored=r"(model\.)?(vision_tower|multi_modal_projector)\..*|.*rotary_emb\.inv_freq",
        # The text tower of a multimodal checkpoint.
        aliases={r"language_model\.": "", r"model\.language_model\.": "model."},
    )


_TWO_NORMS = _llama(
    Module("model.layers.{}.input_layernorm", ("attn_norm",)),
    Module("model.layers.{}.post_attention_layernorm", ("mlp_norm",)),
)
_FOUR_NORMS = _llama(
    Module("model.layers.{}.input_layernorm", ("attn_norm",)),
    Module("model.layers.{}.post_attention_layernorm", ("attn_out_norm",)),
    Module("model.layers.{}.pre_feedforward_layernorm", ("mlp_norm",)),
    Module("model.layers.{}.post_feedforward_layernorm", ("mlp_out_norm",)),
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
LAYOUTS: dict[Family, Layout] = {
    "llama": _TWO_NORMS,
    "qwen2": _TWO_NORMS,
    "qwen3": _TWO_NORMS,
    "gemma": _TWO_NORMS,
    "gemma2": _FOUR_NORMS,
    "gemma3": _FOUR_NORMS,
    "gpt2": _GPT2,
    "gpt_neox": _GPT_NEOX,
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor of a checkpoint, and the ways between it and our weights.

    Attributes:
        holds: The names of our weights, each of shape `part_shape`.
        layer: Which layer of their stacks it holds; None outside the blocks.
        turns: How many times the fused parts come round along the outputs.
    """

    name: str
    holds: tuple[str, ...]
    part_shape: tuple[int, ...]
    layer: int | None
    turns: int
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape in the checkpoint."""
        fused = (len(self.holds) * self.part_shape[0], *self.part_shape[1:])
        return fused[::-1] if self.transposed else fused

    def part(self, stored: np.ndarray, weight: str) -> np.ndarray:
        """Returns one of our weights, from the stored tensor."""
        fused = stored.T if self.transposed else stored
        parts = fused.reshape(self.turns, len(self.holds), -1, *self.part_shape[1:])
        return parts[:, self.holds.index(weight)].reshape(self.part_shape)

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the tensor to store, from our weights. One that is stored as it is is no copy."""
        fused = parts[0]
        if len(parts) > 1:
            by_turn = [part.reshape(self.turns, -1, *self.part_shape[1:]) for part in parts]
            fused = np.concatenate(by_turn, axis=1).reshape(-1, *self.part_shape[1:])
        return np.ascontiguousarray(fused.T if self.transposed else fused)


def table(config: Config) -> list[Tensor]:
    """Returns every tensor that a checkpoint of this architecture has."""
    shapes, found = config.shapes() | config.layer_shapes(), []
    for module in LAYOUTS[config.family].modules:
        layers = range(config.layers) if "{}" in module.path else [None]
        turns = config.heads if module.by_head else 1
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            holds = tuple(name + suffix for name in module.holds)
            if shape := shapes.get(holds[0]):
                path = f"{module.path}.{kind}"
                found += [
                    Tensor(path.format(layer), holds, shape, layer, turns, module.transposed)
                    for layer in layers
                ]
    return found


def standard_names(config: Config, stored: Collection[str]) -> dict[str, str]:
    """Maps the table's name for each stored weight to its name in the checkpoint."""
    layout, names = LAYOUTS[config.family], dict[str, str]()
    for name in stored:
        if re.fullmatch(layout.ignored, name):
            continue
        standard = name
        for pattern, start in layout.aliases.items():
            if match := re.match(pattern, name):
                standard = start + name[match.end() :]
        # A second tensor for the same place keeps its name, and is reported as unused.
        names[name if standard in names or standard in stored else standard] = name
    return names
