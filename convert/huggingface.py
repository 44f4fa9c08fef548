"""A decoder in Hugging Face's format: config.json, safetensors and the tokenizer's files."""

import functools
import json
import shutil
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from convert import decoder_config, decoder_layouts, decoder_tensors
from convert.decoder_config import CONFIG, read_json
from convert.decoder_tensors import Stored
from interventions import InputError
from interventions.meshes import Split
from llm_jax import Config, Decoder
from llm_jax.vocabulary import VOCABULARY_FILES, Vocabulary

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_DTYPES = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
_SHARD_BYTES = 4_000_000_000


def read(folder: Path, dtype: str, split: Split) -> Decoder:
    """Loads a decoder, a tensor at a time."""
    config = decoder_config.parse(read_json(folder / CONFIG), folder / CONFIG, dtype)
    stored: dict[str, Stored] = {}
    for shard in _shards(folder):
        if twice := stored.keys() & (found := _contents(shard, config)).keys():
            raise InputError(f"{shard} holds {min(twice)}, and so does another shard.")
        stored |= found
    return Decoder(*decoder_tensors.assemble(config, stored, split), Vocabulary(folder.absolute()))


def outline(folder: Path, dtype: str, split: Split) -> Decoder:
    """Describes a decoder from config.json alone, which one of our checkpoints has too."""
    values = read_json(folder / CONFIG)
    config = decoder_config.parse(values, folder / CONFIG, dtype)
    said = [values.get("dtype"), values.get("torch_dtype")]
    stored = dict.fromkeys(config.shapes(), next((k for k in said if k in _DTYPES.values()), dtype))
    return Decoder(
        config, decoder_tensors.outline(config, stored, split), Vocabulary(folder.absolute())
    )


def write(folder: Path, model: Decoder) -> None:
    """Writes a text-only checkpoint that transformers loads."""
    write_description(folder, model)
    shards: list[dict[str, np.ndarray]] = []
    shard_of, size, total = {}, _SHARD_BYTES, 0
    for name, tensor in decoder_tensors.tensors(model):
        if (size := size + tensor.nbytes) > _SHARD_BYTES:
            shards.append({})
            size = tensor.nbytes
        shards[-1][name], shard_of[name], total = tensor, len(shards) - 1, total + tensor.nbytes
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for file, shard in zip(files if len(shards) > 1 else [SINGLE], shards, strict=True):
        safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
    if len(shards) > 1:
        weight_map = {name: files[number] for name, number in shard_of.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def write_description(folder: Path, model: Decoder) -> None:
    """Writes the config of the text model, and copies the tokenizer's files."""
    if (source := model.vocabulary.folder) is None:
        raise InputError("Only a decoder that was loaded from a checkpoint can be saved.")
    values = read_json(source / CONFIG)
    theirs = decoder_config.text_config(values, source / CONFIG)
    theirs.tie_word_embeddings = model.config.tied
    theirs.dtype = str(model.weights["embedding"].dtype)
    if tower := decoder_config.TEXT_TOWERS.get(values["model_type"]):
        theirs.architectures = [tower]
        theirs.eos_token_id = values.get("eos_token_id", theirs.eos_token_id)
    (folder / CONFIG).write_text(theirs.to_json_string(), encoding="utf-8")
    for name in VOCABULARY_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)


def _shards(folder: Path) -> list[Path]:
    if (folder / SINGLE).is_file():
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        raise InputError(
            f"{folder} has neither {SINGLE} nor {INDEX}. Finish the download; or, if its weights "
            "are in another format, save them as safetensors with transformers."
        )
    listed = read_json(folder / INDEX).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise InputError(f"{folder / INDEX} is damaged: it must list files that are beside it.")
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(
            f"{folder} lacks {len(missing)} of its {len(names)} shards: {', '.join(missing)}. "
            "Download them again."
        )
    return [folder / name for name in names]


def _contents(shard: Path, config: Config) -> dict[str, Stored]:
    try:
        with safetensors.safe_open(shard, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            kinds = {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except safetensors.SafetensorError:
        raise InputError(f"{shard} is cut short or damaged. Download it again.") from None
    # A stored mask may be of any type.
    kinds = {name: kinds[name] for name in decoder_layouts.standard_names(config, kinds).values()}
    if odd := [f"{name} is {kind}" for name, (_, kind) in kinds.items() if kind not in _DTYPES]:
        raise InputError(f"In {shard}, {odd[0]}. Weights must be floats of 16 bits or more.")
    return {
        name: Stored(shape, jnp.dtype(_DTYPES[kind]), functools.partial(_read, shard, name))
        for name, (shape, kind) in kinds.items()
    }


def _read(shard: Path, name: str) -> np.ndarray:
    # Opened for each tensor, so that the pages that were read do not stay mapped.
    with safetensors.safe_open(shard, "numpy") as file:
        return file.get_tensor(name)
