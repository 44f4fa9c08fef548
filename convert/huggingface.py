"""A decoder in Hugging Face's format: config.json, the weights and the tokenizer's files."""

import json
import shutil
from pathlib import Path

import numpy as np
import safetensors.numpy

from convert import decoder_config, decoder_tensors, weight_files
from convert.decoder_config import CONFIG, read_json
from convert.weight_files import FLOATS, SAFETENSORS
from interventions import InputError
from interventions.extend import Split
from llm_jax import Config, Decoder
from llm_jax.vocabulary import VOCABULARY_FILES, Vocabulary

_SHARD_BYTES = 4_000_000_000


def read(folder: Path, dtype: str, split: Split) -> Decoder:
    """Loads a decoder, a tensor at a time."""
    config = decoder_config.parse(read_json(folder / CONFIG), folder / CONFIG, dtype)
    stored = weight_files.contents(folder)
    return Decoder(*decoder_tensors.assemble(config, stored, split), Vocabulary(folder.absolute()))


def outline(folder: Path, dtype: str, split: Split, config: Config | None = None) -> Decoder:
    """Describes a decoder from config.json alone, or with our own checkpoint's `config`."""
    values = read_json(folder / CONFIG)
    config = config or decoder_config.parse(values, folder / CONFIG, dtype)
    said = [values.get("dtype"), values.get("torch_dtype")]
    stored = dict.fromkeys(config.shapes(), next((k for k in said if k in FLOATS), dtype))
    return Decoder(
        config, decoder_tensors.outline(config, stored, split), Vocabulary(folder.absolute())
    )


def write(folder: Path, model: Decoder) -> None:
    """Writes a text-only checkpoint that transformers loads."""
    write_description(folder, model)
    if model.config.looping != decoder_config.parse(read_json(folder / CONFIG), folder).looping:
        raise InputError(
            "transformers would not run the loops that this model was given. Save it in our own "
            "format, or use the model that it was made from."
        )
    shards: list[dict[str, np.ndarray]] = []
    shard_of, size, total = {}, _SHARD_BYTES, 0
    for name, tensor in decoder_tensors.tensors(model):
        if (size := size + tensor.nbytes) > _SHARD_BYTES:
            shards.append({})
            size = tensor.nbytes
        shards[-1][name], shard_of[name], total = tensor, len(shards) - 1, total + tensor.nbytes
    files = [f"model-{n + 1:05}-of-{len(shards):05}.safetensors" for n in range(len(shards))]
    for file, shard in zip(files if len(shards) > 1 else [SAFETENSORS.single], shards, strict=True):
        safetensors.numpy.save_file(shard, folder / file, {"format": "pt"})
    if len(shards) > 1:
        weight_map = {name: files[number] for name, number in shard_of.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / SAFETENSORS.index).write_text(
            json.dumps(index, indent=2) + "\n", encoding="utf-8"
        )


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
    text = theirs.to_json_string()
    if values["model_type"] in decoder_config.READ_AS:
        changed = {"tie_word_embeddings": model.config.tied, "dtype": str(theirs.dtype)}
        text = json.dumps(values | changed, indent=2) + "\n"
    (folder / CONFIG).write_text(text, encoding="utf-8")
    for name in VOCABULARY_FILES:
        if (source / name).is_file():
            shutil.copyfile(source / name, folder / name)
