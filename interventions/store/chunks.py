"""The files of a stored sweep: its manifest, its frame, and chunks of finished rows.

A chunk also holds the unedited rows of its examples, so it can be checked on its own.
"""

import importlib.metadata
import json
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from interventions.errors import InputError
from interventions.results.dataset import Piece
from interventions.results.frame import Frame
from interventions.store import sealed
from interventions.store.fingerprint import explained, hashed
from interventions.store.folders import CHUNKS, write_whole

FORMAT_VERSION = 1
_MANIFEST, _FRAME = "manifest.json", "frame.safetensors"


class ChunkFile(NamedTuple):
    """The content of one file of finished rows.

    Attributes:
        piece: The rows and their values.
        attrs: How they were computed, for the result's attributes.
        halvings: How often the work of one device call had been halved to fit in memory.
    """

    piece: Piece
    attrs: dict[str, Any]
    halvings: int


class ChunkFolder:
    """One output folder's chunk files, which are written in order and never changed.

    `identity` is the fingerprint of their sweep. Every file holds its hash.
    """

    def __init__(self, folder: Path, identity: Mapping[str, Any]) -> None:
        self.identity, self._path = identity, folder / CHUNKS
        self._hash = hashed(sorted(identity.items()))
        self._next = 1 + max((int(path.stem) for path in self._files()), default=0)
        self._versions = {name: importlib.metadata.version(name) for name in ("scanlens", "jax")}

    @classmethod
    def found_in(cls, folder: Path) -> "ChunkFolder":
        """Returns the chunks in a folder, with the fingerprint that its manifest states."""
        if not (path := folder / CHUNKS / _MANIFEST).is_file():
            raise InputError(f"{folder} holds no sweep: there is no {path}.")
        try:
            manifest = json.loads(path.read_bytes())
            version, identity = manifest["format_version"], dict(manifest["fingerprint"])
        except (ValueError, KeyError, TypeError):
            raise InputError(f"{path} is damaged. Restore it, or choose another folder.") from None
        if version != FORMAT_VERSION:
            raise InputError(f"{path} has format version {version}. Upgrade scanlens.")
        return cls(folder, identity)

    def differences(self, other: "ChunkFolder") -> list[str]:
        """Returns the fields in which two fingerprints differ."""
        ours, theirs = (json.loads(json.dumps(folder.identity)) for folder in (self, other))
        return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]

    def claim(self, frame: Frame) -> None:
        """Starts the sweep in a locked folder, or checks that it holds this one."""
        folder = self._path.parent
        if any(not path.match(".partial-*") for path in self._path.glob("*")):
            if differing := self.differences(theirs := ChunkFolder.found_in(folder)):
                raise InputError(
                    f"{folder} holds another sweep: it differs in {', '.join(differing)}."
                    f"{explained(differing, self.identity, theirs.identity)} Choose another folder."
                )
        else:
            self._path.mkdir(exist_ok=True)
            manifest = {"format_version": FORMAT_VERSION, "fingerprint": self.identity}
            write_whole(self._path / _MANIFEST, json.dumps(manifest, indent=2).encode() + b"\n")
        write_whole(self._path / _FRAME, sealed.seal(FORMAT_VERSION, *frame.stored()))

    def frame(self) -> Frame:
        """Reads the axes and labels of the results."""
        if not (path := self._path / _FRAME).is_file():
            raise InputError(f"{path} is missing. Run the sweep again to restore it.")
        return Frame.restored(*sealed.unseal(path, FORMAT_VERSION, "labels"))

    def write(self, chunk: ChunkFile) -> None:
        """Adds a chunk."""
        examples, columns, values = chunk.piece
        arrays = {"examples": examples.astype(np.int32), "columns": columns.astype(np.int32)}
        arrays |= {f"values.{name}": x for name, x in values.items()}
        about = {"sweep": self._hash, "attrs": chunk.attrs, "halvings": chunk.halvings}
        content = sealed.seal(FORMAT_VERSION, about | {"versions": self._versions}, arrays)
        write_whole(self._path / f"{self._next:06}.safetensors", content)
        self._next += 1

    def read(self, *, mend: bool = False) -> Iterator[ChunkFile]:
        """Yields the chunks that are intact, oldest first. `mend` deletes the others."""
        for path in self._files():
            try:
                about, arrays = sealed.unseal(path, FORMAT_VERSION, "results")
            except sealed.DamagedError:
                fate = "are computed again" if mend else "count as not done"
                warnings.warn(f"{path} is damaged. Its rows {fate}.", stacklevel=1)
                if mend:
                    path.unlink()
                continue
            except FileNotFoundError:
                # A run has just deleted it as damaged.
                continue
            if about.get("sweep") != self._hash:
                raise InputError(f"{path} belongs to another sweep. Move it away.")
            rows = arrays.pop("examples"), arrays.pop("columns")
            values = {name.removeprefix("values."): x for name, x in arrays.items()}
            yield ChunkFile(Piece(*rows, values), about["attrs"], about["halvings"])

    def _files(self) -> list[Path]:
        numbered = (path for path in self._path.glob("*.safetensors") if path.stem.isdecimal())
        return sorted(numbered, key=lambda path: int(path.stem))
