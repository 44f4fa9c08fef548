"""The output folder of several models: a sweep's usual folder for each, and a list of them."""

import functools
import hashlib
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import xarray as xr

from interventions.errors import InputError
from interventions.language.each import Label
from interventions.results.by_model import joined
from interventions.store.folders import CHUNKS, write_whole
from interventions.store.locks import locked

MODELS = "models"
_LIST = "labels.json"


def folder_for(out: Path, label: Label) -> Path:
    """Returns one model's folder. Any label makes a name that is safe, and unlike all others."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", str(label)).strip("-")[-40:]
    return out / MODELS / f"{readable}_{hashlib.sha256(json.dumps(label).encode()).hexdigest()[:8]}"


def stored_labels(out: Path) -> list[Label] | None:
    """Returns the models that a folder lists, or None if it is not a folder of several."""
    if not (path := out / MODELS / _LIST).is_file():
        return None
    try:
        return list(json.loads(path.read_bytes())["labels"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Delete it, and run the sweep again.") from None


def begun(out: Path, labels: Sequence[Label]) -> list[Label]:
    """Returns those of some models that have work in a folder, which must hold no other."""
    if out.is_file():
        raise InputError(f"{out} is a file. A sweep is stored in a folder.")
    if (out / CHUNKS).exists():
        raise InputError(f"{out} holds the sweep of a single model. Choose another folder.")
    if others := [x for x in stored_labels(out) or () if x not in labels and _has_begun(out, x)]:
        raise InputError(
            f"{out} also holds the model {others[0]!r}. Give that too, or choose another folder."
        )
    return [label for label in labels if _has_begun(out, label)]


def write_labels(out: Path, labels: Sequence[Label]) -> None:
    """Lists a folder's models, in the order of the result."""
    with locked(out / MODELS):
        write_whole(out / MODELS / _LIST, json.dumps({"labels": list(labels)}).encode())


def opens_models(open_one: Callable[[Any], xr.Dataset]) -> Callable[[Any], xr.Dataset]:
    """Lets `open_results` open a folder of several models too."""

    @functools.wraps(open_one)
    def open_results(folder: Any) -> xr.Dataset:
        out = Path(folder).expanduser()
        labels = stored_labels(out) or []
        if (out / CHUNKS).exists() or not any(_has_begun(out, label) for label in labels):
            return open_one(folder)
        return joined(
            {x: open_one(folder_for(out, x)) if _has_begun(out, x) else None for x in labels}
        )

    return open_results


def merges_models(merge_one: Callable[..., xr.Dataset]) -> Callable[..., xr.Dataset]:
    """Lets `merge` join the shards of a sweep over several models too."""

    @functools.wraps(merge_one)
    def merge(shards: Any, out: Any) -> xr.Dataset:
        folders = [] if isinstance(shards, str) else [Path(x).expanduser() for x in shards]
        lists = list(map(stored_labels, folders))
        if not any(lists):
            return merge_one(shards, out)
        if odd := [x for x, own in zip(folders, lists, strict=True) if own != lists[0]]:
            raise InputError(f"{odd[0]} and {folders[0]} differ in their models.")
        labels, out = lists[0] or [], Path(out).expanduser()
        begun(out, labels)
        parts: dict[Label, Any] = {
            label: merge_one([folder_for(x, label) for x in folders], folder_for(out, label))
            for label in labels
        }
        write_labels(out, labels)
        return joined(parts)

    return merge


def _has_begun(out: Path, label: Label) -> bool:
    return any((folder_for(out, label) / CHUNKS).glob("*.safetensors"))
