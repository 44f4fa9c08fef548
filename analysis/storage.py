"""Probes and autoencoders on disk: one safetensors file, with its description inside."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from analysis.origin import Origin
from interventions import InputError
from interventions.trees import digest

FORMAT_VERSION = 1
PathLike = str | os.PathLike[str]


class Stored(NamedTuple):
    """What a file holds."""

    origin: Origin
    about: dict[str, Any]
    arrays: Mapping[str, np.ndarray]


def write(path: PathLike, kind: str, stored: Stored) -> None:
    """Writes a new file."""
    arrays = {name: np.ascontiguousarray(array) for name, array in stored.arrays.items()}
    description = {"kind": kind, "origin": dataclasses.asdict(stored.origin), "about": stored.about}
    text = json.dumps({"format_version": FORMAT_VERSION, **description})
    content = safetensors.numpy.save(arrays, {"scanlens": text, "sha256": _digest(text, arrays)})
    try:
        with Path(path).expanduser().open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{path} already exists. Choose a new file.") from None


def read(path: PathLike, kind: str) -> Stored:
    """Reads a file of this kind, checked against its digest."""
    if not (source := Path(path).expanduser()).is_file():
        raise InputError(f"There is no file {path}.")
    try:
        with safetensors.safe_open(source, "np") as file:
            header = file.metadata() or {}
            description = json.loads(header["scanlens"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version, checksum = description["format_version"], header["sha256"]
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError):
        raise InputError(f"{path} is damaged, or is not a file of scanlens {kind}.") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this scanlens reads {FORMAT_VERSION}. "
            "Upgrade scanlens."
        )
    if checksum != _digest(header["scanlens"], arrays):
        raise InputError(f"{path} is damaged: it does not match its checksum.")
    if description["kind"] != kind:
        raise InputError(f"{path} holds {description['kind']}, not {kind}.")
    origin = description["origin"]
    where = tuple(map(tuple, origin["where"]))
    return Stored(Origin(origin["model"], origin["site"], where), description["about"], arrays)


def _digest(text: str, arrays: Mapping[str, np.ndarray]) -> str:
    return digest([np.frombuffer(text.encode(), np.uint8), dict(arrays)])
