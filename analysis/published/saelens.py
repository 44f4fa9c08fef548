"""SAELens's cfg.json, of any version."""

import re
from pathlib import Path
from typing import Any, cast, get_args

from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt

from analysis.fitted.preparation import Scaling
from analysis.published.description import Description, Kind, not_an_autoencoder
from analysis.published.files import Foreign, read_json
from interventions import InputError

WEIGHTS = "sae_weights.safetensors"
# Until this version, SAELens trained on weights that TransformerLens had processed by default.
_FIRST_UNPROCESSED = (3, 19, 2)
_SCALINGS: dict[Any, Scaling] = {"constant_norm_rescale": "norm", "layer_norm": "layer_norm"}
_CONSTANT = ("expected_average_only_in", True)

# What SAELens's registry, pretrained_saes.yaml, adds to files in its own format, by their folders.
_MLP = "sae_group_gpt2_blocks.{}.hook_mlp_out_24576:v{}".format
REGISTERED_FACTORS = {
    _MLP(0, 1): 1.049317316132615,
    _MLP(1, 0): 2.3693984005104283,
    _MLP(2, 0): 1.6411934982190302,
    _MLP(3, 0): 1.8958522157897557,
    _MLP(4, 0): 1.81673478700627,
    _MLP(5, 0): 1.550234472245924,
    _MLP(6, 0): 1.3237742807210804,
    _MLP(7, 0): 1.1042905114723296,
    _MLP(8, 1): 0.9123762783479742,
    _MLP(9, 0): 0.6955335635232373,
    _MLP(10, 0): 0.3619728926727644,
    _MLP(11, 2): 0.2851548652550073,
    "gemma_2b_blocks.12.hook_resid_post_16384": 0.21381938399317255,
}
REGISTERED_BY_NORM = {f"mistral_7b_layer_{layer}" for layer in (8, 16, 24)}
REGISTERED_CENTRED = {
    "jbloom/GPT2-Small-SAEs-Reformatted",
    "jbloom/GPT2-Small-Feature-Splitting-Experiment-Layer-8",
    "tommmcgrath/gpt2-small-mlp-out-saes",
}


class _Loading(Foreign):
    """The arguments that the model was loaded with."""

    center_writing_weights: bool | None = None
    fold_value_biases: bool | None = None
    fold_ln: bool | None = None
    refactor_factored_attn_matrices: bool = False
    revision: str | None = None
    checkpoint_value: int | None = None
    checkpoint_index: int | None = None


class _Activation(Foreign):
    k: PositiveInt | None = None
    signed: bool = False


class _Config(Foreign):
    architecture: str = "standard"
    d_in: PositiveInt
    d_sae: PositiveInt | None = None
    k: PositiveInt | None = None
    activation_fn: str = Field(
        "relu", validation_alias=AliasChoices("activation_fn_str", "activation_fn")
    )
    activation_fn_kwargs: _Activation = _Activation()
    apply_b_dec_to_input: bool = True
    rescale_acts_by_decoder_norm: bool = False
    normalize_activations: bool | str = "none"
    model_name: str | None = None
    hook_name: str | None = None
    # Files from before version 3 have this in place of `hook_name`.
    hook_point: str | None = None
    hook_name_out: str | None = None
    hook_head_index: NonNegativeInt | None = Field(
        None, validation_alias=AliasChoices("hook_head_index", "hook_point_head_index")
    )
    prepend_bos: bool | None = None
    sae_lens_training_version: str | None = None
    model_from_pretrained_kwargs: _Loading = _Loading()


def describe(path: Path, repo: str | None) -> Description:
    """Reads a cfg.json. `repo` is the hub repository that it came from, if that is known."""
    values = read_json(path)
    metadata = values["metadata"] if isinstance(values.get("metadata"), dict) else {}
    config, folder = _Config.of(path, values | metadata), path.parent.name
    kind, k = _kind(config)
    normalised = (
        "constant_norm_rescale" if folder in REGISTERED_BY_NORM else config.normalize_activations
    )
    if normalised not in ("none", False, *_CONSTANT, *_SCALINGS):
        raise InputError(
            f"It normalises its input by {normalised}, whose statistics are not in the file. Save "
            "it with SAELens's save_inference_model, at the end of training."
        )
    loading, hook = config.model_from_pretrained_kwargs, config.hook_name or config.hook_point
    if loading.refactor_factored_attn_matrices and (hook or "").endswith("_z"):
        raise InputError(
            "It was trained with refactor_factored_attn_matrices, which rotates each head's z. "
            "Use an autoencoder that was trained without it."
        )
    processed = _predates_raw_weights(config)
    centred = loading.center_writing_weights
    if repo in REGISTERED_CENTRED:
        centred = True
    return Description(
        "SAELens",
        WEIGHTS,
        kind,
        model=_model(config),
        hook=hook,
        head=config.hook_head_index,
        sizes=(config.d_in, config.d_sae),
        k=k,
        subtracts_bias=config.apply_b_dec_to_input,
        by_decoder_norm=kind == "topk" and config.rescale_acts_by_decoder_norm,
        scaling=_SCALINGS.get(normalised),
        factor=REGISTERED_FACTORS.get(folder) if normalised in _CONSTANT else 1.0,
        centred=centred if processed else bool(centred),
        folded_values=processed if loading.fold_value_biases is None else loading.fold_value_biases,
        folded_norm=processed if loading.fold_ln is None else loading.fold_ln,
        # Files from before version 6 may leave out that they had one.
        bos=config.prepend_bos if metadata else config.prepend_bos is not False,
    )


def _kind(config: _Config) -> tuple[Kind, int | None]:
    """Returns the architecture and its k. Older files make a standard one TopK by its function."""
    architecture, function = config.architecture, config.activation_fn
    if "transcoder" in architecture or config.hook_name_out not in (None, config.hook_name):
        raise not_an_autoencoder("transcoder")
    if "batchtopk" in architecture:
        raise InputError(
            f"It is a {architecture} checkpoint, whose features depend on the batch. Save it with "
            "SAELens's save_inference_model, which makes it a JumpReLU."
        )
    if function == "topk" and architecture in ("standard", "topk"):
        architecture = "abstopk" if config.activation_fn_kwargs.signed else "topk"
    elif function != "relu":
        architecture += f" with {function}"
    if architecture not in get_args(Kind):
        raise InputError(
            f"Its architecture is {architecture}. Use one of these: {', '.join(get_args(Kind))}."
        )
    k = config.activation_fn_kwargs.k or config.k
    if architecture == "topk" and not k:
        raise InputError("It is TopK, and cfg.json gives no k. Add the k that it was trained with.")
    return cast(Kind, architecture), k if architecture == "topk" else None


def _predates_raw_weights(config: _Config) -> bool:
    """Says whether SAELens trained it at a time when that meant processed weights."""
    version = tuple(map(int, re.findall(r"\d+", config.sae_lens_training_version or "")[:3]))
    return version < _FIRST_UNPROCESSED if version else bool(config.hook_point)


def _model(config: _Config) -> str | None:
    """Returns the model's name, with any checkpoint of its training."""
    loading, revision = config.model_from_pretrained_kwargs, None
    if loading.checkpoint_index is not None:
        revision = f"checkpoint{loading.checkpoint_index}"
    if loading.checkpoint_value is not None:
        revision = f"step{loading.checkpoint_value}"
    revision = loading.revision or revision
    return (
        f"{config.model_name}@{revision}" if config.model_name and revision else config.model_name
    )
