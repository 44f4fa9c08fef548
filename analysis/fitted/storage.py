"""Probes and autoencoders on disk: one safetensors file, with its description inside."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from analysis.activations.origin import Origin, Published
from interventions import InputError
from interventions.extend import sealed

# Version 2 adds what published autoencoders need. All else is still written as version 1.
FORMAT_VERSION = 2
PathLike = str | os.PathLike[str]


class Stored(NamedTuple):
    """What a file holds."""

    origin: Origin
    about: dict[str, Any]
    arrays: Mapping[str, np.ndarray]


def write(path: PathLike, kind: str, stored: Stored, version: int = 1) -> None:
    """Writes a new file, in the earliest format `version` that can hold it."""
    origin = {name: getattr(stored.origin, name) for name in ("model", "site", "where")}
    if stored.origin.published:
        origin["published"], version = stored.origin.published._asdict(), 2
    description = {"kind": kind, "origin": origin, "about": stored.about}
    content = sealed.seal(version, description, stored.arrays)
    try:
        with Path(path).expanduser().open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{path} already exists. Choose a new file.") from None


def read(path: PathLike, kind: str) -> Stored:
    """Reads a file of this kind, checked against its digest."""
    if not (source := Path(path).expanduser()).is_file():
        raise InputError(f"There is no file {path}.")
    description, arrays = sealed.unseal(source, FORMAT_VERSION, kind)
    if (found := description.get("kind", "results")) != kind:
        raise InputError(f"{path} holds {found}, not {kind}.")
    origin = description["origin"]
    where = tuple(map(tuple, origin["where"]))
    if published := origin.get("published"):
        published = Published(**published | {"assumed": tuple(map(tuple, published["assumed"]))})
    origin = Origin(origin["model"], origin["site"], where, published=published)
    return Stored(origin, description["about"], arrays)
