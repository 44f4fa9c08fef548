"""Lists the tensors in a Hugging Face folder, whichever files hold them, without keeping any."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors

from convert import torch_file
from convert.decoder_config import read_json
from interventions import InputError

_SAFETENSORS_FLOATS = {"F32": "float32", "BF16": "bfloat16", "F16": "float16", "F64": "float64"}
FLOATS = tuple(_SAFETENSORS_FLOATS.values())


class Stored(NamedTuple):
    """A tensor that has not been read yet. Only one whose `dtype` is in `FLOATS` is a weight."""

    shape: tuple[int, ...]
    dtype: str
    read: Callable[[], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Form:
    """A way to store weights: in the file `single`, or in shards that an index lists."""

    single: str
    shards: str

    @property
    def index(self) -> str:
        """The name of the file that lists the shards."""
        return f"{self.single}.index.json"

    def is_in(self, folder: Path) -> bool:
        """Says whether a folder has weights in this form."""
        return (folder / self.single).is_file() or (folder / self.index).is_file()


SAFETENSORS = Form("model.safetensors", "model*.safetensors")
# Some of Pythia's training checkpoints are published only like this.
PICKLED = Form("pytorch_model.bin", "pytorch_model*.bin")
# In the order that transformers prefers them.
FORMS = (SAFETENSORS, PICKLED)


def contents(folder: Path) -> dict[str, Stored]:
    """Returns every tensor of a checkpoint, by its stored name."""
    if not (form := next((form for form in FORMS if form.is_in(folder)), None)):
        raise InputError(
            f"{folder} has no {SAFETENSORS.single}, no {PICKLED.single}, and no index of their "
            "shards. Finish the download; or, if its weights are in another format, save them "
            "with transformers."
        )
    stored: dict[str, Stored] = {}
    for shard in _shards(folder, form):
        found = _in_safetensors(shard) if form == SAFETENSORS else _in_pickle(shard)
        if twice := stored.keys() & found.keys():
            raise InputError(f"{shard} holds {min(twice)}, and so does another shard.")
        stored |= found
    return stored


def _shards(folder: Path, form: Form) -> list[Path]:
    if (folder / form.single).is_file():
        return [folder / form.single]
    listed = read_json(index := folder / form.index).get("weight_map")
    names = sorted(set(map(str, listed.values()))) if isinstance(listed, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise InputError(f"{index} is damaged: it must list files that are beside it.")
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise InputError(
            f"{folder} lacks {len(missing)} of its {len(names)} shards: {', '.join(missing)}. "
            "Download them again."
        )
    return [folder / name for name in names]


def _in_safetensors(shard: Path) -> dict[str, Stored]:
    def read(name: str) -> np.ndarray:
        # Opened for each tensor, so that the pages that were read do not stay mapped.
        with safetensors.safe_open(shard, "numpy") as file:
            return file.get_tensor(name)

    try:
        with safetensors.safe_open(shard, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            kinds = {name: (tuple(s.get_shape()), s.get_dtype()) for name, s in slices.items()}
    except safetensors.SafetensorError:
        raise InputError(f"{shard} is cut short or damaged. Download it again.") from None
    return {
        name: Stored(shape, _SAFETENSORS_FLOATS.get(kind, kind), functools.partial(read, name))
        for name, (shape, kind) in kinds.items()
    }


def _in_pickle(shard: Path) -> dict[str, Stored]:
    return {
        name: Stored(view.shape, str(view.dtype), functools.partial(torch_file.values, shard, view))
        for name, view in torch_file.views(shard).items()
    }
