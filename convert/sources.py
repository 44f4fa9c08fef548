"""Finds the checkpoint that a name stands for: bundled, on disk or on the hub."""

import os
import re
from pathlib import Path

import hrm_jax
from convert import decoder_config, huggingface, native
from convert.native import DESCRIPTION
from convert.upstream import CONFIG_NAMES, WEIGHT_NAMES
from interventions import InputError, suggest
from llm_jax.vocabulary import VOCABULARY_FILES

BUNDLED = Path(hrm_jax.__file__).parent / "bundled" / "model"
# Training runs of equal budget.
BASELINES = {
    f"bundled:small-{arch}": BUNDLED.with_name(f"small-{arch}")
    for arch in ("hrm", "recurrent", "universal", "transformer", "gru")
}
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<file>[\w./-]+))?")


def locate(source: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """Returns one of our checkpoint folders, a Hugging Face folder, or an upstream weights file.

    Without `weights`, those of a decoder are not downloaded.
    """
    if source == "bundled":
        return BUNDLED
    if isinstance(source, str) and source.startswith("bundled:"):
        if source not in BASELINES:
            raise InputError(f"There is no model {source}. {suggest(source, BASELINES)}")
        return _in_folder(BASELINES[source])
    path = Path(source).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.exists():
        return path
    # A mistyped path under a folder that exists is not sent to the hub.
    if isinstance(source, str) and (hub := _HUB_ID.fullmatch(source)) and not path.parent.exists():
        return _download(hub["repo"], hub["file"], weights)
    raise InputError(
        f"There is no model at {source}. Give a checkpoint file or folder, a hub id such as "
        "sapientinc/HRM-checkpoint-sudoku-extreme, or bundled."
    )


def holds_decoder(path: Path) -> bool:
    """Says whether what `locate` found is a decoder."""
    return path.is_dir() and (not (path / DESCRIPTION).is_file() or native.holds_decoder(path))


def steps_in(folder: Path) -> list[Path]:
    """Returns the `step_<n>` checkpoints of a training run, oldest first."""
    steps = [path for path in folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
    return sorted(steps, key=lambda path: int(path.name.removeprefix("step_")))


def _in_folder(folder: Path) -> Path:
    if (folder / DESCRIPTION).is_file():
        return folder
    found = [path for name in WEIGHT_NAMES if (path := folder / name).is_file()]
    found += steps_in(folder)[-1:]
    found = found or [p for glob in ("*.pt", "*.pth", "*step_*") for p in folder.glob(glob)]
    has_safetensors = any(folder.glob("*.safetensors*"))
    if (folder / decoder_config.CONFIG).is_file() and (has_safetensors or not found):
        return folder
    if len(set(found)) == 1:
        return found[0]
    if found:
        names = ", ".join(sorted({path.name for path in found}))
        raise InputError(f"{folder} holds several checkpoints ({names}). Name one of them.")
    raise InputError(
        f"{folder} holds no checkpoint: no {DESCRIPTION}, config.json, checkpoint or step_<n>."
    )


def _download(repo: str, file: str | None, weights: bool) -> Path:
    wanted = [Path(file)] if file else [Path(name) for name in WEIGHT_NAMES]
    configs = [wanted[0].with_name(name) for name in (*CONFIG_NAMES, decoder_config.CONFIG)]
    folder = _fetch(repo, [path.as_posix() for path in wanted + configs])
    for path in wanted:
        if (folder / path).is_file():
            return folder / path
    if not file and (config := folder / decoder_config.CONFIG).is_file():
        # An architecture that cannot run is refused before its weights are fetched.
        decoder_config.parse(decoder_config.read_json(config), repo)
        # The weights come last, so a cache that has them has all the rest.
        folder = _fetch(repo, list(VOCABULARY_FILES))
        return _fetch(repo, [huggingface.INDEX, "model*.safetensors"]) if weights else folder
    raise InputError(
        f"{repo} has no file named {' or '.join(map(str, wanted))}, and no decoder's config.json. "
        f"If it is an HRM or TRM, name its weights as {repo}:FILE."
    )


def _fetch(repo: str, patterns: list[str]) -> Path:
    # Imported here because it is slow to import and most runs never need it.
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.snapshot_download(repo, allow_patterns=patterns))
    except errors.GatedRepoError:
        raise InputError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then log in "
            "with `hf auth login`, or set HF_TOKEN."
        ) from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"{repo} is neither a path here nor a repository that the hub will show you. "
            "Check the name; for a private one, run `hf auth login`."
        ) from None
    # The client's transport errors share no base class with its own.
    except Exception as error:
        raise InputError(
            f"Could not get {repo} from the Hugging Face hub, and it is not in the cache "
            f"({type(error).__name__}). Check the connection and, for a gated model, log in with "
            "`hf auth login`. Or download it elsewhere and give the folder."
        ) from error
