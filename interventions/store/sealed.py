"""Arrays and their description in one safetensors file, with a format version and a checksum."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from interventions.errors import InputError
from interventions.store.trees import digest


class DamagedError(InputError):
    """A file is not as it was written."""


def seal(version: int, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> bytes:
    """Returns the file's content."""
    arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    text = json.dumps({"format_version": version, **description})
    return safetensors.numpy.save(arrays, {"scanlens": text, "sha256": _digest(text, arrays)})


def unseal(path: Path, version: int, what: str) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Returns the description and the arrays of a file of this format version, or an earlier one.

    `what` says what the file should hold.
    """
    try:
        with safetensors.safe_open(path, "np") as file:
            header = file.metadata() or {}
            description = json.loads(header["scanlens"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        found, checksum = description.pop("format_version"), header["sha256"]
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError):
        raise DamagedError(f"{path} is damaged, or is not a file of scanlens {what}.") from None
    intact = checksum == _digest(header["scanlens"], arrays)
    if found not in range(1, version + 1):
        # A changed digit of the version is damage too.
        raise (InputError if intact else DamagedError)(
            f"{path} has format version {found}, and this scanlens reads {version}. "
            "Upgrade scanlens."
        )
    if not intact:
        raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    return description, arrays


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    return digest([np.frombuffer(text.encode(), np.uint8), dict(arrays)])
