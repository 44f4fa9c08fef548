"""Reads and writes a `torch.save` state dict without torch, and without running its code.

The file is a zip of one pickle and a raw buffer for each storage.
"""

import collections
import contextlib
import dataclasses
import functools
import io
import pickle
import pickletools
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from interventions import InputError

_STORAGES = {
    "FloatStorage": np.dtype("<f4"),
    "DoubleStorage": np.dtype("<f8"),
    "HalfStorage": np.dtype("<f2"),
    "BFloat16Storage": np.dtype(ml_dtypes.bfloat16),
    "LongStorage": np.dtype("<i8"),
    "IntStorage": np.dtype("<i4"),
    "ByteStorage": np.dtype("u1"),
    "BoolStorage": np.dtype("?"),
}
# The pickle holds only names and shapes: about 100 bytes for each tensor.
_LARGEST_PICKLE = 4 << 20
_ROWS_AT_ONCE = 4096
_SAVE_AGAIN = "Save it again with torch.save(model.state_dict(), path)."


@dataclasses.dataclass(frozen=True)
class View:
    """Where a tensor lies in a member of the zip. `count`, `offset` and `strides` are in items."""

    member: str
    dtype: np.dtype
    count: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def __setstate__(self, state: object) -> None:
        raise ValueError("a pickle may not change a tensor")

    def of(self, buffer: bytes) -> np.ndarray:
        """Returns the tensor, given the bytes of its member."""
        storage, size = np.frombuffer(buffer, self.dtype, self.count), self.dtype.itemsize
        steps = [stride * size for stride in self.strides]
        # This constructor checks that the view stays inside the buffer.
        data = storage.view(np.uint8).data
        view = np.ndarray(self.shape, self.dtype, data, self.offset * size, steps)
        if view.size > storage.size and 0 in self.strides:
            raise InputError(
                "holds an expanded tensor, which has more values than it stores. Call "
                "contiguous() on each tensor, and save the state dict again."
            )
        if view.size > storage.size:
            raise ValueError("a tensor is larger than its storage")
        return view


def read(path: Path) -> dict[str, np.ndarray]:
    """Returns the tensors by name. Refuses a file that holds anything else."""
    found = views(path)
    with _opened(path) as archive:
        buffer = functools.cache(archive.read)
        return {name: view.of(buffer(view.member)) for name, view in found.items()}


def views(path: Path) -> dict[str, View]:
    """Describes the tensors without reading them. Refuses a file that holds anything else."""
    with _opened(path) as archive:
        state = _Unpickler(archive).load()
    if not isinstance(state, dict):
        kind = "tensor" if isinstance(state, View) else type(state).__name__
        raise InputError(f"{path} holds a {kind}, not a state dict. {_SAVE_AGAIN}")
    tensors = {k: v for k, v in dict.items(state) if type(k) is str and type(v) is View}
    if others := [repr(key)[:40] for key in dict.keys(state) if key not in tensors]:
        raise InputError(f"{path} holds more than tensors: {', '.join(others)}. {_SAVE_AGAIN}")
    return tensors


def values(path: Path, view: View) -> np.ndarray:
    """Reads one of the tensors that `views` found."""
    with _opened(path) as archive:
        return view.of(archive.read(view.member))


def rows(path: Path, view: View, wanted: np.ndarray) -> np.ndarray:
    """Reads some rows of a matrix, in rising order, holding only a block of the rest at a time."""
    count, width = view.shape
    if view.strides != (width, 1) or view.offset:
        return values(path, view)[wanted]
    found = []
    with _opened(path) as archive, archive.open(view.member) as member:
        # Reading to the end checks the member against its checksum.
        for first in range(0, count, _ROWS_AT_ONCE):
            size = min(_ROWS_AT_ONCE, count - first)
            block = np.frombuffer(member.read(size * width * view.dtype.itemsize), view.dtype)
            own = wanted[(wanted >= first) & (wanted < first + size)]
            found.append(block.reshape(size, width)[own - first])
    return np.concatenate(found)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            # torch.serialization.set_crc32_options(False) leaves every checksum at 0.
            for member in () if any(member.CRC for member in members) else members:
                del member.CRC
            yield archive
    except InputError as error:
        raise InputError(f"{path} {error}") from None
    # A damaged zip or pickle can fail in nearly any way.
    except Exception as error:
        raise InputError(f"{path} {_diagnose(path, error)}") from error


def _diagnose(path: Path, error: Exception) -> str:
    with path.open("rb") as file:
        start = file.read(32)
    if start.startswith(b"PK") or not start:
        return f"is cut short or damaged ({error}). Download or copy it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the weights. Run `git lfs pull`."
    return f"is not a checkpoint in the zip format of torch.save. {_SAVE_AGAIN}"


class _Unpickler(pickle.Unpickler):
    """Resolves the few names that a state dict needs to stand-ins, and refuses all others."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(pickles) != 1:
            raise InputError("is a zip file, but not one that torch.save wrote.")
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise InputError(f"has been compressed since torch.save wrote it. {_SAVE_AGAIN}")
        self._root = pickles[0].removesuffix("data.pkl")
        order = f"{self._root}byteorder"
        if order in archive.namelist() and archive.read(order) != b"little":
            raise InputError("was saved on a big-endian machine, which is not supported.")
        if archive.getinfo(pickles[0]).file_size > _LARGEST_PICKLE:
            raise InputError(f"holds more than tensors: its pickle is too large. {_SAVE_AGAIN}")
        data = archive.read(pickles[0])
        for opcode, argument, _ in pickletools.genops(data):
            # The unpickler would allocate a memo as long as this index.
            if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
                raise ValueError("a memo index is out of range")
        super().__init__(io.BytesIO(data))

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and name in _STORAGES:
            return name
        # New objects each time, so that a pickle that sets attributes on them changes nothing.
        match module, name:
            case "collections", "OrderedDict":
                return lambda: collections.OrderedDict()
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _view(
                    storage, offset, shape, strides
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
        raise InputError(
            f"holds more than tensors: it names {module}.{name}, which loading would run. "
            f"Nothing was run. {_SAVE_AGAIN}"
        )

    def persistent_load(self, pid: Any) -> View:
        _, storage, key, _, count = pid
        size = int(count)
        return View(f"{self._root}data/{key}", _STORAGES[storage], size, 0, (size,), (1,))


def _view(storage: View, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
    shape, strides = tuple(map(int, shape)), tuple(map(int, strides))
    return dataclasses.replace(storage, offset=int(offset), shape=shape, strides=strides)


def write(path: Path, tensors: Mapping[str, np.ndarray]) -> None:
    """Writes a state dict that `torch.load(path, weights_only=True)` reads."""
    storages = {dtype: name for name, dtype in _STORAGES.items()}
    items = b""
    with zipfile.ZipFile(path, "x") as archive:
        for key, (name, tensor) in enumerate(tensors.items()):
            archive.writestr(f"checkpoint/data/{key}", tensor.tobytes())
            strides = tuple(int(np.prod(tensor.shape[i + 1 :])) for i in range(tensor.ndim))
            kind = _global("torch", storages[tensor.dtype])
            storage = _tuple(_plain("storage"), kind, *map(_plain, (str(key), "cpu", tensor.size)))
            hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
            view = map(_plain, (0, tensor.shape, strides, False))
            items += _plain(name) + _global("torch._utils", "_rebuild_tensor_v2")
            items += _tuple(storage + pickle.BINPERSID, *view, hooks) + pickle.REDUCE
        state = pickle.EMPTY_DICT + pickle.MARK + items + pickle.SETITEMS
        archive.writestr("checkpoint/data.pkl", pickle.PROTO + b"\x02" + state + pickle.STOP)
        archive.writestr("checkpoint/byteorder", "little")
        archive.writestr("checkpoint/version", "3\n")


# `pickle` will not name a class that it cannot import, so the stream is put together by hand.
def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*parts: bytes) -> bytes:
    return pickle.MARK + b"".join(parts) + pickle.TUPLE


def _plain(value: Any) -> bytes:
    """Returns the opcodes that build a value, without the header, the memo and the stop."""
    return pickletools.optimize(pickle.dumps(value, protocol=2))[2:-1]
