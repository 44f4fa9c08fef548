"""`load`, `outline`, `task_of` and `save`, for every format."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import jax
from numpy.typing import ArrayLike

from convert import decoder_config, huggingface, native, upstream, weights
from convert.new_folders import new_folder
from convert.new_folders import require_free as require_free
from convert.sources import holds_decoder, identifiers_beside, locate
from hrm_jax import PuzzleModel, Reasoner, tasks
from interventions import InputError, suggest
from interventions.extend import meshes
from llm_jax import Decoder
from llm_jax.config import DType

Format = Literal["orbax", "torch"]
PathLike = str | os.PathLike[str]


def load(
    source: PathLike,
    *,
    dtype: DType = "float32",
    config: PathLike | None = None,
    mesh: meshes.Shape | None = None,
    devices: Sequence[jax.Device] | None = None,
    rows: ArrayLike | None = None,
) -> Any:
    """Loads a puzzle model or a `Decoder`. It needs no torch, and runs no code from the files.

    Args:
        source: "bundled"; a hub id; one of our checkpoints; a Hugging Face folder; an upstream
            HRM or TRM file or folder; or a training run, meaning its last checkpoint. A hub id is
            `ID[@REVISION][:FILE]`: a branch, tag or commit, and a reasoner's file.
        dtype: The type to compute in, whatever the checkpoint was trained in.
        config: An upstream reasoner's YAML, if it is not beside the weights.
        mesh: Such as "2x4": two copies of the weights, each split over four devices. By default
            they are split only as far as a device's memory demands.
        devices: Those of the mesh. By default, all local devices.
        rows: Keep only these rows of a reasoner's puzzle table, such as `pairs.identifier`.
    """
    split = functools.partial(meshes.split, shape=mesh, devices=devices)
    return _read(source, dtype, config, split, rows, values=True)


def outline(
    source: PathLike,
    *,
    dtype: DType = "float32",
    config: PathLike | None = None,
    mesh: meshes.Shape | None = None,
    devices: Sequence[jax.Device] | None = None,
    memory: int | None = None,
    rows: ArrayLike | None = None,
) -> Any:
    """Returns a model for `estimate`. A decoder's weights are neither downloaded nor read.

    `memory` stands in for the bytes that a device has. The other arguments are those of `load`.
    """
    split = functools.partial(meshes.split, shape=mesh, devices=devices, memory=memory)
    return _read(source, dtype, config, split, rows, values=False)


def _read(
    source: PathLike,
    dtype: str,
    config: PathLike | None,
    split: meshes.Split,
    rows: Any,
    *,
    values: bool,
) -> Any:
    if dtype not in get_args(DType):
        raise InputError(f"There is no dtype {dtype!r}. {suggest(dtype, get_args(DType))}")
    path, change = locate(source, weights=values), {"dtype": dtype}
    with _reading(source, path, config):
        ours = (path / native.DESCRIPTION).is_file()
        if holds_decoder(path):
            if rows is not None:
                raise InputError(f"{source} is a decoder, so it has no rows to choose.")
            if ours:
                return (native.read_decoder if values else native.outline_decoder)(
                    path, dtype, split
                )
            return (huggingface.read if values else huggingface.outline)(path, dtype, split)
        if dtype == "float16":
            raise InputError("There is no dtype 'float16' for HRM or TRM. Use bfloat16 or float32.")
        if ours:
            found, arrays = native.read(path, rows)
            model = weights.fill(weights.blueprint(found.model_copy(update=change)), arrays)
        else:
            found, tensors = upstream.read(path, Path(config) if config else None, rows)
            model = upstream.from_state_dict(found.model_copy(update=change), tensors)
        return weights.spread(model, split)


def task_of(
    source: PathLike,
    *,
    config: PathLike | None = None,
    identifiers: PathLike | None = None,
    variants: int = 1,
) -> tasks.Task:
    """Returns a reasoner's task, which reads puzzles for it. None of its weights are read.

    Args:
        source: As for `load`, like `config`.
        identifiers: For ARC: the file that names the rows of its table. By default the
            `identifiers.json` beside the checkpoint, or else that of a built folder of data.
        variants: For ARC: how many variants of each task to read.
    """
    if holds_decoder(path := locate(source, weights=False)):
        raise InputError(f"{source} is a decoder. Puzzles need an HRM or a TRM.")
    with _reading(source, path, config):
        own = Path(config) if config else None
        found = native.read_config(path) if path.is_dir() else upstream.read_config(path, own)
    if (identifiers or variants != 1) and found.identifiers == 1:
        raise InputError(f"Identifiers and variants are for ARC, and {source} has only one row.")
    names = Path(identifiers).expanduser() if identifiers else identifiers_beside(path)
    return tasks.of(found, names, variants)


@contextlib.contextmanager
def _reading(source: PathLike, path: Path, config: PathLike | None) -> Iterator[None]:
    if config and path.is_dir():
        raise InputError(f"{source} holds its own config, so {config} would not be used.")
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None
    except RecursionError:
        raise InputError(f"The settings of {source} are damaged: they nest too deeply.") from None


def save(model: PuzzleModel | Decoder, destination: PathLike, *, to: Format = "orbax") -> None:
    """Writes a new folder: our own checkpoint, or with `to="torch"` one that PyTorch loads."""
    if to not in get_args(Format):
        raise InputError(f"There is no format {to!r}. {suggest(to, get_args(Format))}")
    for_torch = decoder_config.CONFIG if isinstance(model, Decoder) else upstream.WEIGHT_NAMES[0]
    last = native.DESCRIPTION if to == "orbax" else for_torch
    with new_folder(Path(destination).expanduser(), last) as folder:
        if to == "orbax":
            native.write(folder, model)
        elif isinstance(model, Decoder):
            huggingface.write(folder, model)
        elif isinstance(model, Reasoner):
            upstream.write(folder, model)
        else:
            raise InputError("A baseline has no PyTorch format. It can be saved only as Orbax.")
