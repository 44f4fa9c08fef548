"""The architecture of a decoder. Every family is the same block with other settings."""

from collections.abc import Iterable
from typing import Annotated, Literal, Self

import numpy as np
from jaxtyping import Int
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from interventions.extend import Settings
from llm_jax import weights
from llm_jax.families import FEATURES, Family, Features

DType = Literal["float32", "bfloat16", "float16"]
# What only some layers may have. "global" is attention with `global_heads`, "own_kv" keys and
# values that are not an earlier layer's, and "wide" an MLP with twice the neurons.
Part = Literal["attention", "global", "linear", "own_kv", "mlp", "wide", "experts"]
Layers = tuple[NonNegativeInt, ...]
MOST_LOOPS = 1024


class Rope(Settings):
    """A rotary embedding. The fields are named as in transformers' `rope_parameters`."""

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = "default"
    rope_theta: PositiveFloat = 10000.0
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: PositiveInt = 8192
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    # For the proportional type: the share of the frequencies, from the fastest, that are not 0.
    turning_share: Annotated[float, Field(ge=0, le=1)] = 1.0


class GlobalHeads(Settings):
    """The heads of the layers without a window, where they differ from the others'."""

    kv_heads: PositiveInt
    head_width: Annotated[int, Field(gt=0, multiple_of=2)]
    values_from_keys: bool = False


class LinearAttention(Settings):
    """The layers that have a gated delta rule in place of attention, and its sizes."""

    layers: Layers
    key_heads: PositiveInt
    heads: PositiveInt
    key_width: PositiveInt
    head_width: PositiveInt
    kernel: PositiveInt


class Experts(Settings):
    """The layers that have `count` experts, of which each token uses `chosen`.

    `renormalises` says whether the chosen ones' probabilities are scaled to sum to 1.
    """

    layers: Layers
    count: Annotated[int, Field(gt=0, le=4096)]
    chosen: PositiveInt
    neurons: PositiveInt
    renormalises: bool = True


class Looping(Settings):
    """How layers are run again.

    Attributes:
        loops: How many times, by default.
        before: How many layers run once, ahead of the loops.
        after: How many run once behind them.
        step_size: The share of a loop's change to the state that is kept.
        exit_threshold: With an exit gate, the summed probability at which a token is read.
        low_cycles: With two states, how often the low one is updated in a loop.
    """

    loops: Annotated[int, Field(gt=0, le=MOST_LOOPS)]
    before: NonNegativeInt = 0
    after: NonNegativeInt = 0
    step_size: Annotated[float, Field(gt=0, le=1)] = 1.0
    exit_threshold: Annotated[float, Field(ge=0)] = 1.0
    low_cycles: Annotated[int, Field(gt=0, le=MOST_LOOPS)] = 1


class Config(Settings):
    """Sizes and variants of a decoder.

    Attributes:
        family: Decides the `features`.
        windows: For each layer, how many tokens a query sees, itself included; 0 for all.
        context: The most positions that the model was made for.
        score_scale: What attention scores are multiplied by.
        scores_divided_by_depth: Whether the scores of layer l are also divided by l + 1.
        rotary_width: How many of a head's channels RoPE turns, from the first; None for all.
        parallel: Whether the MLP reads the block's input, beside attention and not after it.
        local_rope: For the layers with a window, if it is not `rope`.
        biases: The projections that have a bias.
        tied: Whether the embedding is also the output head.
        embedding_scale: What the embedding is multiplied by, besides any root of the width.
        layers_sharing_kv: How many of the last layers take the keys and values of the latest
            layer of their kind that has its own.
        wide_mlps: Whether those layers have twice the neurons.
        layer_input_width: Of a further embedding that each layer has of a token, if any.
        both_ways: Whether each token of a prompt sees all the others.
        dtype: The type of activations. Weights are cast to it at use.
    """

    family: Family
    vocab: PositiveInt
    width: PositiveInt
    neurons: PositiveInt
    heads: PositiveInt
    kv_heads: PositiveInt
    head_width: Annotated[int, Field(gt=0, multiple_of=2)]
    windows: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1, max_length=1024)]
    context: PositiveInt
    score_scale: PositiveFloat
    score_cap: PositiveFloat | None = None
    logit_cap: PositiveFloat | None = None
    rope: Rope = Rope()
    local_rope: Rope | None = None
    activation: Literal["silu", "gelu_tanh", "gelu"] = "silu"
    biases: tuple[Literal["q", "k", "v", "o", "gate", "up", "down"], ...] = ()
    norm_eps: PositiveFloat = 1e-6
    tied: bool = False
    scores_divided_by_depth: bool = False
    rotary_width: Annotated[int, Field(gt=0, multiple_of=2)] | None = None
    parallel: bool = False
    embedding_scale: PositiveFloat = 1.0
    global_heads: GlobalHeads | None = None
    layers_sharing_kv: NonNegativeInt = 0
    wide_mlps: bool = False
    layer_input_width: NonNegativeInt = 0
    linear: LinearAttention | None = None
    experts: Experts | None = None
    looping: Looping | None = None
    both_ways: bool = False
    dtype: DType = "float32"

    @model_validator(mode="after")
    def _check(self) -> Self:
        groups = [(self.heads, own.kv_heads) for own in (self, self.global_heads) if own]
        groups += [(self.linear.heads, self.linear.key_heads)] if self.linear else []
        for heads, kv_heads in groups:
            if heads % kv_heads:
                raise ValueError(f"{heads} heads do not divide among {kv_heads} KV heads")
        if self.experts and self.experts.chosen > self.experts.count:
            raise ValueError(f"{self.experts.chosen} of {self.experts.count} experts are chosen")
        if not self.looping and self.features.between_loops != "stream":
            raise ValueError(f"{self.features.title} needs its number of loops")
        for own in (self.layers_with("attention"), self.layers_with("global")):
            if own and own[0] >= self.layers - self.layers_sharing_kv:
                raise ValueError(f"layer {own[0]} has no earlier one to share keys and values with")
        if (self.rotary_width or 0) > self.head_width:
            raise ValueError(f"RoPE cannot turn {self.rotary_width} of {self.head_width} channels")
        if "gate" in self.biases and not self.features.gated_mlp:
            raise ValueError(f"{self.features.title} has no gate to give a bias to")
        if self.features.overflows_float16 and self.dtype == "float16":
            raise ValueError(
                f"{self.features.title}'s activations overflow float16. Use bfloat16 or float32"
            )
        return self

    @property
    def layers(self) -> int:
        """How many blocks there are. Those of two stacks count together."""
        return len(self.windows)

    @property
    def features(self) -> Features:
        """The parts of the architecture that follow from its family."""
        return FEATURES[self.family]

    def layers_with(self, part: Part) -> tuple[int, ...]:
        """Returns the layers that have a part."""
        every, first_sharing = range(self.layers), self.layers - self.layers_sharing_kv
        linear = self.linear.layers if self.linear else ()
        large = [n for n in every if self.global_heads and not self.windows[n]]
        mixtures = self.experts.layers if self.experts else ()
        replaced = mixtures if self.features.beside_experts == "nothing" else ()
        wide = range(first_sharing, self.layers) if self.wide_mlps else ()
        layers: dict[Part, Iterable[int]] = {
            "attention": (n for n in every if n not in linear and n not in large),
            "global": large,
            "linear": linear,
            "own_kv": range(first_sharing),
            "mlp": (n for n in every if n not in replaced and n not in wide),
            "wide": wide,
            "experts": mixtures,
        }
        return tuple(layers[part])

    def runs_of_layers(self, steps: int | None = None) -> Int[np.ndarray, "layer"]:
        """Returns how often each layer runs in so many steps, by default in the model's own."""
        layers = np.arange(self.layers)
        if not (own := self.looping):
            return (layers < (steps or self.layers)).astype(int)
        loops = steps or own.loops
        if self.features.between_loops == "two_states":
            return np.where(layers < self.layers // 2, own.low_cycles * loops, loops)
        return np.where((layers >= own.before) & (layers < self.layers - own.after), loops, 1)

    @property
    def is_plain(self) -> bool:
        """Whether the stream is a sum of each layer's heads and MLP, all of one kind, run once."""
        return not (self.looping or self.linear or self.features.scales_stream)

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of a block's weights. A matrix is [out, in]."""
        return {name: x.shape for name, x in weights.table(self).items() if x.layers}

    def split_axes(self) -> dict[str, int]:
        """Returns the axis along which each large weight is split over devices.

        Each device then has whole heads and neurons, and a block needs two sums among them.
        """
        table = weights.table(self).items()
        return {name: x.split + bool(x.layers) for name, x in table if x.split is not None}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of every weight. That of a block is stacked over the layers with it."""
        table = weights.table(self).items()
        return {name: (len(x.layers), *x.shape) if x.layers else x.shape for name, x in table}
