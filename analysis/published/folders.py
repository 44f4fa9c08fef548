"""Finds a published autoencoder on disk or on the hub, and tells whose format it has."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import safetensors

from analysis.published import gemma_scope, saelens, sparsify
from analysis.published.description import Description
from analysis.published.files import read_json
from interventions import InputError
from interventions.extend import hub_ids

_WEIGHTS = (
    saelens.WEIGHTS,
    sparsify.WEIGHTS,
    gemma_scope.FIRST_WEIGHTS,
    gemma_scope.SECOND_WEIGHTS,
)
_SETTINGS = ("cfg.json", "config.json")
_PICKLES = (".pt", ".pth", ".bin", ".pkl")
# A folder of a repository, written after a slash in place of a colon.
_WITH_SLASH = re.compile(r"^([^/:@]+/[^/:@]+)/")
_MOST_LISTED = 6
FORMATS = "SAELens, Gemma Scope and sparsify"


class Found(NamedTuple):
    """A folder and what its settings say. `fetch` sees to it that the weights are there."""

    folder: Path
    description: Description
    fetch: Callable[[], None] = lambda: None


def is_published(source: str | os.PathLike[str]) -> bool:
    """Says whether a source is a folder, a file of another library, or a hub id."""
    path = Path(source).expanduser()
    if not path.exists():
        has_our_suffix = path.suffix == ".safetensors" and path.name not in _WEIGHTS
        return not has_our_suffix and _on_hub(source) is not None
    if path.is_dir() or path.suffix in (".json", ".npz", *_PICKLES):
        return not _is_ours(path)
    return path.name in _WEIGHTS and _is_ours(path) is False


def find(source: str | os.PathLike[str]) -> Found:
    """Returns the autoencoder that a source names. Of the hub it fetches only the settings."""
    # Links are not followed, since in the hub's cache they lead to files without names.
    path = Path(os.path.normpath(Path(source).expanduser().absolute()))
    if path.suffix in _PICKLES and not path.is_dir():
        raise InputError(
            f"It is a PyTorch pickle, and only the formats of {FORMATS} load. Open it in SAELens, "
            "and save it with save_model."
        )
    if not path.exists() and (hub := _on_hub(source)):
        return _on_the_hub(hub["repo"], hub["revision"], hub["file"] or "")
    if path.is_file() and path.name not in (*_WEIGHTS, *_SETTINGS):
        raise InputError(f"Give a folder whose weights are named {' or '.join(_WEIGHTS)}.")
    folder = path if path.is_dir() else path.parent
    repo = next(filter(None, map(hub_ids.of_cached, (folder, *folder.parents))), None)
    if description := _described(folder, repo and repo.partition("@")[0]):
        return Found(folder, description)
    inside = (found for depth in (1, 2, 3) for found in folder.glob("*/" * depth + "*"))
    raise _none_here(found.relative_to(folder).as_posix() for found in inside)


def _on_hub(source: str | os.PathLike[str]) -> re.Match[str] | None:
    return hub_ids.parse(_WITH_SLASH.sub(r"\1:", source)) if isinstance(source, str) else None


def _is_ours(path: Path) -> bool | None:
    """Says whether `save` wrote a file. None stands for one that is not safetensors at all."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return "scanlens" in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError):
        return None


def _described(folder: Path, repo: str | None) -> Description | None:
    """Returns what a folder says of itself, with or without its weights; None if it is nothing."""
    if (config := folder / "cfg.json").is_file():
        keys = read_json(config).keys()
        is_sparsify = "k" in keys and not keys & {
            "architecture",
            "d_sae",
            "hook_name",
            "hook_point",
        }
        return sparsify.describe(config) if is_sparsify else saelens.describe(config, repo)
    if (folder / gemma_scope.FIRST_WEIGHTS).is_file():
        return gemma_scope.describe_first(folder)
    config = folder / "config.json"
    is_second = config.is_file() and "hf_hook_point_in" in read_json(config)
    if is_second or (folder / gemma_scope.SECOND_WEIGHTS).is_file():
        return gemma_scope.describe_second(folder)
    if any((folder / name).is_file() for name in _WEIGHTS):
        raise InputError("It has weights, but not the cfg.json that goes with them. Download that.")
    return None


def _on_the_hub(repo: str, revision: str | None, name: str) -> Found:
    from interventions.extend import hub

    inside = PurePosixPath(name.strip("/"))
    inside = inside.parent if inside.name in (*_WEIGHTS, *_SETTINGS) else inside
    if ".." in inside.parts:
        raise InputError("A folder of a repository cannot hold '..'.")
    wanted = [str(inside / file) for file in _SETTINGS]
    wanted += [path.as_posix() for path in sparsify.run_configs(Path(inside))]
    root = hub.fetch(repo, revision, wanted)
    folder = root / inside

    def fetch(*files: str) -> None:
        patterns = [str(inside / file) for file in files]
        hub.add(repo, root, patterns, lambda _: any((folder / file).is_file() for file in files))

    if not (description := _described(folder, repo)):
        # Gemma Scope may have no settings. Its path alone shows a transcoder, which is refused.
        gemma_scope.describe_first(folder), gemma_scope.describe_second(folder)
        fetch(gemma_scope.FIRST_WEIGHTS, gemma_scope.SECOND_WEIGHTS)
        description = _described(folder, repo)
    if not description:
        raise _none_here(hub.listing(repo, root.name), near=str(inside))
    return Found(folder, description, lambda: fetch(description.weights))


def _none_here(files: Iterable[str], near: str = "") -> InputError:
    """Returns the refusal of a folder that has no autoencoder, with the folders that have one."""
    paths = [path for path in map(PurePosixPath, files) if path.name in _WEIGHTS]
    if not (folders := sorted({str(path.parent) for path in paths})):
        return InputError(
            f"It has none of {', '.join(_WEIGHTS)}. The formats of {FORMATS} load; open any other "
            "in SAELens, and save it with save_model."
        )
    folders.sort(key=lambda folder: -len(os.path.commonprefix([folder, near])))  # noqa: RUF071
    more = f", and {len(folders) - _MOST_LISTED:,} more" * (len(folders) > _MOST_LISTED)
    joined = "after a colon" if near else "in its path"
    return InputError(
        f"No autoencoder is right there. Name one {joined}: "
        f"{', '.join(folders[:_MOST_LISTED])}{more}."
    )
