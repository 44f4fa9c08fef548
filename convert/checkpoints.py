"""`load` and `save`, for every format."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args

from convert import native, upstream, weights
from convert.sources import locate
from hrm_jax import Reasoner
from hrm_jax.config import DType
from interventions import InputError, suggest

Format = Literal["orbax", "torch"]
PathLike = str | os.PathLike[str]


def load(source: PathLike, *, dtype: DType = "float32", config: PathLike | None = None) -> Reasoner:
    """Loads an HRM or TRM. It needs neither torch nor a dataset, and runs no code from the file.

    Args:
        source: "bundled"; one of our checkpoints; an upstream file or folder; a training
            run, meaning its last checkpoint; or a hub id, with `:FILE` to choose a file.
        dtype: The type to compute in, whatever the checkpoint was trained in.
        config: Upstream's YAML, if it is not beside the weights.
    """
    if dtype not in get_args(DType):
        raise InputError(f"There is no dtype {dtype!r}. {suggest(dtype, get_args(DType))}")
    path, change = locate(source), {"dtype": dtype}
    try:
        if not path.is_dir():
            found, tensors = upstream.read(path, Path(config) if config else None)
            return upstream.from_state_dict(found.model_copy(update=change), tensors)
        if config:
            raise InputError(f"{source} holds its own config, so {config} would not be used.")
        found, arrays = native.read(path)
        return weights.fill(weights.blueprint(found.model_copy(update=change)), arrays)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from None


def save(model: Reasoner, destination: PathLike, *, to: Format = "orbax") -> None:
    """Writes a new folder: our own checkpoint, or upstream's with `to="torch"`."""
    if to not in get_args(Format):
        raise InputError(f"There is no format {to!r}. {suggest(to, get_args(Format))}")
    with new_folder(Path(destination).expanduser()) as folder:
        (native.write if to == "orbax" else upstream.write)(folder, model)


def require_free(destination: Path) -> None:
    """Refuses a destination that is anything but absent or an empty folder."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"{destination} already holds other work. Choose a new folder.")


@contextlib.contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """Yields a folder to fill, which becomes `destination` whole or not at all."""
    require_free(destination)
    destination = destination.resolve()
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=destination.parent) as scratch:
        (folder := Path(scratch) / "new").mkdir()
        yield folder
        folder.replace(destination)
