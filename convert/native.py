"""Our own checkpoints: `scanlens.json` beside Orbax folders of named arrays."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

import llm_jax
from convert import decoder_tensors, huggingface, weights
from hrm_jax import Config, Reasoner
from interventions import InputError
from llm_jax import Decoder
from llm_jax.vocabulary import Vocabulary

DESCRIPTION = "scanlens.json"
FORMAT_VERSION = 1


def write(folder: Path, model: Reasoner | Decoder, training: PyTree = None) -> None:
    """Writes a model into a folder, and the state that resumes its training if given."""
    parts: dict[str, PyTree] = {"weights": model} | (
        {} if training is None else {"training": training}
    )
    if isinstance(model, Decoder):
        huggingface.write_description(folder, model)
        parts["weights"] = dict(decoder_tensors.tensors(model))
    for part, tree in parts.items():
        arrays = {name: np.asarray(leaf) for name, leaf in weights.flatten(tree).items()}
        ocp.PyTreeCheckpointer().save((folder / part).absolute(), arrays)
        # Orbax leaves the writer's absolute path in its marker, and checkpoints get shared.
        for marker in (folder / part).glob("commit_success.txt"):
            marker.write_text("Complete.\n", encoding="utf-8")
    description = {
        "format_version": FORMAT_VERSION,
        "kind": "decoder" if isinstance(model, Decoder) else "reasoner",
        "config": model.config.model_dump(),
        "sha256": {part: weights.digest(tree) for part, tree in parts.items()},
    }
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


def holds_decoder(folder: Path) -> bool:
    """Says whether one of our checkpoints is a decoder's, not a reasoner's."""
    return _description(folder).get("kind") == "decoder"


def read(folder: Path) -> tuple[Config, dict[str, np.ndarray]]:
    """Returns a reasoner's architecture and its weights."""
    config = Config.checked(_description(folder).get("config"), folder / DESCRIPTION)
    return config, read_part(folder, "weights")


def read_decoder(folder: Path, dtype: str) -> Decoder:
    """Returns a decoder. Each tensor leaves the host as it reaches the device."""
    values = {**_description(folder).get("config", {}), "dtype": dtype}
    config = llm_jax.Config.checked(values, folder / DESCRIPTION)
    arrays = read_part(folder, "weights")
    stored = {
        name: decoder_tensors.Stored(x.shape, x.dtype, functools.partial(arrays.pop, name))
        for name, x in arrays.items()
    }
    return Decoder(*decoder_tensors.assemble(config, stored), Vocabulary(folder.absolute()))


def read_part(folder: Path, part: str) -> dict[str, np.ndarray]:
    """Returns the arrays of "weights" or "training", checked against their digest."""
    description = _description(folder)
    try:
        expected = description["sha256"][part]
        arrays = ocp.PyTreeCheckpointer().restore((folder / part).absolute())
    # Orbax and TensorStore raise many kinds, plain Exception among them.
    except Exception as error:
        raise InputError(f"{folder / part} is missing, cut short or damaged.") from error
    if weights.digest(arrays) != expected:
        raise InputError(f"{folder / part} is damaged: it does not match its checksum.")
    return arrays


def _description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    try:
        description = json.loads(path.read_bytes())
        version = description["format_version"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is cut short or damaged.") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this scanlens reads {FORMAT_VERSION}. "
            "Upgrade scanlens."
        )
    return description
