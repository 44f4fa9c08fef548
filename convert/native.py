"""Our own checkpoints: `scanlens.json` beside Orbax folders of named arrays."""

import contextlib
import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from jaxtyping import PyTree

import llm_jax
from convert import decoder_tensors, huggingface, weights
from convert.weight_files import Stored
from hrm_jax import Config, PuzzleModel
from interventions import InputError
from interventions.extend import Split
from llm_jax import Decoder
from llm_jax.vocabulary import Vocabulary

DESCRIPTION = "scanlens.json"
FORMAT_VERSION = 1
_CHUNK_BYTES = 4 << 20


def write(folder: Path, model: PuzzleModel | Decoder, training: PyTree = None) -> None:
    """Writes a model into a folder, and the state that resumes its training if given."""
    parts: dict[str, PyTree] = {"weights": model} | (
        {} if training is None else {"training": training}
    )
    if isinstance(model, Decoder):
        huggingface.write_description(folder, model)
        parts["weights"] = dict(decoder_tensors.tensors(model))
    # A decoder is read a tensor at a time, so each has its own digest.
    checked = parts["weights"] if isinstance(model, Decoder) else parts
    digests = {name: weights.digest(tree) for name, tree in checked.items()}
    for part, tree in parts.items():
        arrays = {name: np.asarray(leaf) for name, leaf in weights.flatten(tree).items()}
        in_chunks = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
        _checkpointer().save((folder / part).absolute(), arrays, save_args=in_chunks)
        # Orbax leaves the writer's absolute path in its marker, and checkpoints get shared.
        for marker in (folder / part).glob("commit_success.txt"):
            marker.write_text("Complete.\n", encoding="utf-8")
    description = {
        "format_version": FORMAT_VERSION,
        "kind": "decoder" if isinstance(model, Decoder) else "reasoner",
        # A decoder's file names no variant that the model does not use.
        "config": model.config.model_dump(exclude_defaults=isinstance(model, Decoder)),
        "sha256": digests,
    }
    (folder / DESCRIPTION).write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


def holds_decoder(folder: Path) -> bool:
    """Says whether one of our checkpoints is a decoder's, not a reasoner's."""
    return _description(folder).get("kind") == "decoder"


def read(folder: Path) -> tuple[Config, dict[str, np.ndarray]]:
    """Returns a reasoner's architecture and its weights."""
    config = Config.checked(_description(folder).get("config"), folder / DESCRIPTION)
    return config, read_part(folder, "weights")


def read_decoder(folder: Path, dtype: str, split: Split) -> Decoder:
    """Returns a decoder, read a tensor at a time."""
    description, path = _description(folder), (folder / "weights").absolute()
    values = {**description.get("config", {}), "dtype": dtype}
    config, reader = llm_jax.Config.checked(values, folder / DESCRIPTION), _checkpointer()

    def read_tensor(name: str) -> np.ndarray:
        with _reading(path):
            one = ocp.args.PyTreeRestore({name: 0}, partial_restore=True)
            return _checked(reader.restore(path, args=one)[name], description["sha256"][name], path)

    with _reading(path):
        stored = {
            name: Stored(x.shape, str(x.dtype), functools.partial(read_tensor, name))
            for name, x in reader.metadata(path).item_metadata.tree.items()
        }
    return Decoder(*decoder_tensors.assemble(config, stored, split), Vocabulary(folder.absolute()))


def read_part(folder: Path, part: str) -> dict[str, np.ndarray]:
    """Returns a reasoner's "weights" or "training" arrays, checked against their digest."""
    description, path = _description(folder), (folder / part).absolute()
    with _reading(path):
        return _checked(_checkpointer().restore(path), description["sha256"][part], path)


def _checkpointer() -> ocp.Checkpointer:
    """Returns one that works alone. By default Orbax waits for every process of a cluster."""
    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    # Orbax and TensorStore raise many kinds, plain Exception among them.
    except Exception as error:
        raise InputError(f"{path} is missing, cut short or damaged.") from error


def _checked(tree: PyTree, digest: str, path: Path) -> Any:
    if weights.digest(tree) != digest:
        raise InputError(f"{path} is damaged: it does not match its checksum.")
    return tree


def _description(folder: Path) -> dict[str, Any]:
    path = folder / DESCRIPTION
    try:
        description = json.loads(path.read_bytes())
        version = description["format_version"]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise InputError(f"{path} is cut short or damaged.") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this scanlens reads {FORMAT_VERSION}. "
            "Upgrade scanlens."
        )
    return description
