"""The architecture of a decoder. Every family is the same block with other settings."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from interventions.extend import Settings
from llm_jax.families import FEATURES, Family, Features

DType = Literal["float32", "bfloat16", "float16"]


class Rope(Settings):
    """A rotary embedding. The fields are named as in transformers' `rope_parameters`."""

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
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
    dtype: DType = "float32"

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads do not divide among {self.kv_heads} KV heads")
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
        """How many blocks there are."""
        return len(self.windows)

    @property
    def features(self) -> Features:
        """The parts of the architecture that follow from its family."""
        return FEATURES[self.family]

    def layer_shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each of a block's weights. A matrix is [out, in]."""
        width, queries, keys = (
            self.width,
            *(self.head_width * heads for heads in (self.heads, self.kv_heads)),
        )
        shapes: dict[str, tuple[int, ...]] = {
            "q": (queries, width),
            "k": (keys, width),
            "v": (keys, width),
            "o": (width, queries),
            "gate": (self.neurons, width),
            "up": (self.neurons, width),
            "down": (width, self.neurons),
        }
        if not self.features.gated_mlp:
            del shapes["gate"]
        shapes |= {f"{name}_bias": shapes[name][:1] for name in self.biases}
        shapes |= self._norm_shapes(["attn_norm", "mlp_norm"], width)
        if self.features.norms_outputs:
            shapes |= self._norm_shapes(["attn_out_norm", "mlp_out_norm"], width)
        if self.features.norms_heads:
            shapes |= self._norm_shapes(["q_norm", "k_norm"], self.head_width)
        return shapes

    def split_axes(self) -> dict[str, int]:
        """Returns the axis along which each large weight is split over devices.

        Each device then has whole heads and neurons, and a block needs two sums among them.
        """
        axes = dict.fromkeys(["q", "k", "v", "gate", "up"], 1) | {"o": 2, "down": 2}
        axes |= {"embedding": 1, "head": 1}
        return {name: axis for name, axis in axes.items() if name in self.shapes()}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns the shape of every weight. Those of the blocks are stacked."""
        outside: dict[str, tuple[int, ...]] = {"embedding": (self.vocab, self.width)}
        if self.features.positions == "learned":
            outside["position_embedding"] = (self.context, self.width)
        if not self.tied:
            outside["head"] = (self.vocab, self.width)
        stacked = {name: (self.layers, *shape) for name, shape in self.layer_shapes().items()}
        return outside | self._norm_shapes(["final_norm"], self.width) | stacked

    def _norm_shapes(self, names: list[str], size: int) -> dict[str, tuple[int, ...]]:
        biases = [f"{name}_bias" for name in names] if self.features.norm == "layer" else []
        return dict.fromkeys(names + biases, (size,))
