"""Our own checkpoints: `scanlens.json` beside Orbax folders of named arrays."""

import contextlib
import functools
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

import llm_jax
from convert import decoder_tensors, huggingface, weights
from convert.weight_files import Stored
from hrm_jax import Config, PuzzleModel
from interventions import InputError
from interventions.extend import Split, has_file_locks, write_whole
from llm_jax import Decoder
from llm_jax.vocabulary import Vocabulary

DESCRIPTION = "scanlens.json"
FORMAT_VERSION = 1
_CHUNK_BYTES = 4 << 20


def write(folder: Path, model: PuzzleModel | Decoder, training: PyTree = None) -> None:
    """Writes a model into a folder, and the state that resumes its training if given."""
    # Imported where it is used, since it is slow to import and other formats never need it.
    import orbax.checkpoint as ocp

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
        with _lockable(folder / part) as path:
            _checkpointer(writes=True).save(path.absolute(), arrays, save_args=in_chunks)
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
    write_whole(folder / DESCRIPTION, json.dumps(description, indent=2).encode() + b"\n")


def holds_decoder(folder: Path) -> bool:
    """Says whether one of our checkpoints is a decoder's, not a reasoner's."""
    return _description(folder).get("kind") == "decoder"


def read(folder: Path, rows: np.ndarray | None = None) -> tuple[Config, dict[str, np.ndarray]]:
    """Returns a reasoner's architecture and its weights, with all or some rows of its table."""
    config, arrays = read_config(folder), read_part(folder, "weights")
    if rows is not None:
        config, held = weights.holding(config, rows)
        arrays |= {"puzzle_table": arrays["puzzle_table"][held], weights.ROW_NUMBERS: held}
    return config, arrays


def read_config(folder: Path) -> Config:
    """Returns a reasoner's architecture."""
    return Config.checked(_description(folder).get("config"), folder / DESCRIPTION)


def outline_decoder(folder: Path, dtype: str, split: Split) -> Decoder:
    """Describes a decoder, without reading its weights."""
    return huggingface.outline(folder, dtype, split, _decoder_config(folder, dtype))


def _decoder_config(folder: Path, dtype: str) -> llm_jax.Config:
    values = {**_description(folder).get("config", {}), "dtype": dtype}
    return llm_jax.Config.checked(values, folder / DESCRIPTION)


def read_decoder(folder: Path, dtype: str, split: Split) -> Decoder:
    """Returns a decoder, read a tensor at a time."""
    import orbax.checkpoint as ocp

    description, path = _description(folder), (folder / "weights").absolute()
    config, reader = _decoder_config(folder, dtype), _checkpointer()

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


@contextlib.contextmanager
def _lockable(path: Path) -> Iterator[Path]:
    """Yields where Orbax is to write `path`. It needs file locks, which Lustre may not have."""
    if has_file_locks(path.parent):
        yield path
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield (local := Path(scratch) / path.name)
        shutil.copytree(local, path, copy_function=shutil.copyfile)


def _checkpointer(*, writes: bool = False) -> Any:
    """Returns an Orbax checkpointer that does not wait for the other processes of a cluster."""
    import orbax.checkpoint as ocp

    own = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    # By default it would write under another name and rename the folder, which a bucket cannot.
    in_place = ocp.path.atomicity.CommitFileTemporaryPath if writes else None
    return ocp.Checkpointer(handler, multiprocessing_options=alone, temporary_path_class=in_place)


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
