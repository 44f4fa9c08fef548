"""Reads a published folder's settings and tensors. None of these formats can hold code."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors
from numpy.lib.npyio import NpzFile
from pydantic import ConfigDict

from interventions import InputError
from interventions.extend import Settings

_MOST_BYTES_OF_SETTINGS = 10_000_000


class Foreign(Settings):
    """The keys that we need of another library's settings. It has many more, for training."""

    model_config = ConfigDict(extra="ignore", protected_namespaces=())

    @classmethod
    def of(cls, path: Path, values: Mapping[str, Any] | None = None) -> Self:
        """Checks a JSON file, or values that came from it. A null counts as a key left out."""
        values = read_json(path) if values is None else values
        return cls.checked({key: x for key, x in values.items() if x is not None}, path.name)


def read_json(path: Path) -> dict[str, Any]:
    """Returns the object in a JSON file."""
    if path.stat().st_size > _MOST_BYTES_OF_SETTINGS:
        raise InputError(f"{path.name} is over 10 MB, too large for settings.")
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path.name} is not valid JSON ({error}). Download it again.") from None
    if not isinstance(values, dict):
        raise InputError(f"{path.name} holds no settings, which would stand in braces.")
    return values


def read_tensors(path: Path) -> dict[str, np.ndarray]:
    """Returns every tensor of a safetensors or npz file, in float32."""
    try:
        if path.suffix == ".npz":
            with path.open("rb") as zipped, NpzFile(zipped, allow_pickle=False) as archive:
                return {name: _widened(name, archive[name]) for name in archive}
        with safetensors.safe_open(path, "numpy") as file:
            return {name: _widened(name, file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118
    except InputError:
        raise
    except (safetensors.SafetensorError, zipfile.BadZipFile, zlib.error, ValueError, EOFError):
        raise InputError(
            f"{path.name} is cut short or damaged, or holds other things than numbers. Download "
            "it again; in a git clone, run `git lfs pull`."
        ) from None


def _widened(name: str, tensor: Any) -> np.ndarray:
    if not isinstance(tensor, np.ndarray) or "float" not in tensor.dtype.name:
        raise InputError(f"{name} is not a tensor of floats. Use weights that are not quantised.")
    tensor = tensor.astype(np.float32, copy=False)
    # An infinite threshold is a feature that never fires.
    if not (~np.isnan(tensor) if name == "threshold" else np.isfinite(tensor)).all():
        raise InputError(f"{name} holds NaN or infinity. Use a checkpoint from before it diverged.")
    return tensor
