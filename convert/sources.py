"""Finds the checkpoint that a name stands for: bundled, on disk or on the hub."""

import os
import re
from pathlib import Path

import hrm_jax
from convert import decoder_config, native, weight_files
from convert.native import DESCRIPTION
from convert.new_folders import is_unfinished
from convert.upstream import CONFIG_NAMES, WEIGHT_NAMES
from hrm_jax.arc import identifiers
from interventions import InputError
from interventions.extend import hub_ids
from llm_jax.vocabulary import VOCABULARY_FILES

BUNDLED = Path(hrm_jax.__file__).parent / "bundled" / "model"
# Training runs of equal budget.
BASELINES = {
    f"bundled:small-{arch}": BUNDLED.with_name(f"small-{arch}")
    for arch in ("hrm", "recurrent", "universal", "transformer", "gru")
}
_NAMED = BASELINES | {f"bundled:{x}": BUNDLED.with_name(x) for x in ("plain", "maze", "arc")}
# Older forms of what tokenizer.json holds. Beside that file, transformers may not cache them.
_COPIES_OF_TOKENIZER = ("tokenizer.model", "vocab.json", "merges.txt")
# The commit that each hub id stood for when it was last located.
_COMMITS: dict[str, str] = {}


def locate(source: str | os.PathLike[str], *, weights: bool = True) -> Path:
    """Returns one of our checkpoint folders, a Hugging Face folder, or an upstream weights file.

    Without `weights`, those of a decoder are not downloaded.
    """
    if source == "bundled":
        return BUNDLED
    if isinstance(source, str) and source.startswith("bundled:"):
        if source not in _NAMED:
            raise InputError(f"There is no model {source}. Choose from: {', '.join(_NAMED)}.")
        return _in_folder(_NAMED[source])
    path = Path(source).expanduser()
    if path.is_dir():
        return _in_folder(path)
    if path.exists():
        return path
    if hub := hub_ids.parse(source):
        found, _COMMITS[hub.string] = _download(hub["repo"], hub["revision"], hub["file"], weights)
        return found
    raise InputError(
        f"There is no model at {source}. Give a checkpoint file or folder; a hub id such as "
        "openai-community/gpt2, or EleutherAI/pythia-70m@step1000 for a revision; or bundled."
    )


def commit(source: str | os.PathLike[str]) -> str | None:
    """Returns the commit that this process last loaded a hub id from; None for anything else."""
    return _COMMITS.get(hub.string) if (hub := hub_ids.parse(source)) else None


def holds_decoder(path: Path) -> bool:
    """Says whether what `locate` found is a decoder."""
    return path.is_dir() and (not (path / DESCRIPTION).is_file() or native.holds_decoder(path))


def identifiers_beside(checkpoint: Path) -> Path | None:
    """Returns the file that names the rows of a reasoner's table, from its folder or its run's."""
    folders = [checkpoint] if checkpoint.is_dir() else [checkpoint.parent]
    folders += [checkpoint.parent] if checkpoint in steps_in(checkpoint.parent) else []
    return next((path for x in folders if (path := x / identifiers.FILE).is_file()), None)


def steps_in(folder: Path) -> list[Path]:
    """Returns the finished `step_<n>` checkpoints of a training run, oldest first."""
    steps = [path for path in folder.glob("step_*") if re.fullmatch(r"step_[0-9]+", path.name)]
    steps = [path for path in steps if not is_unfinished(path)]
    return sorted(steps, key=lambda path: int(path.name.removeprefix("step_")))


def _in_folder(folder: Path) -> Path:
    if (folder / DESCRIPTION).is_file():
        return folder
    if is_unfinished(folder) and any(folder.iterdir()):
        raise InputError(f"{folder} holds a checkpoint that was never finished. Write it again.")
    found = [path for name in WEIGHT_NAMES if (path := folder / name).is_file()]
    found += steps_in(folder)[-1:]
    found = found or [p for glob in ("*.pt", "*.pth", "*step_*") for p in folder.glob(glob)]
    found = [path for path in found if not is_unfinished(path)]
    has_weights = any(folder.glob("*.safetensors*")) or weight_files.PICKLED.is_in(folder)
    if (folder / decoder_config.CONFIG).is_file() and (has_weights or not found):
        return folder
    if len(set(found)) == 1:
        return found[0]
    if found:
        names = ", ".join(sorted({path.name for path in found}))
        raise InputError(f"{folder} holds several checkpoints ({names}). Name one of them.")
    raise InputError(
        f"{folder} holds no checkpoint: no {DESCRIPTION}, config.json, checkpoint or step_<n>."
    )


def _download(repo: str, revision: str | None, file: str | None, weights: bool) -> tuple[Path, str]:
    """Returns a checkpoint in the hub's cache, and the commit that all its files come from."""
    from interventions.extend import hub

    wanted = [Path(file)] if file else [Path(name) for name in WEIGHT_NAMES]
    configs = [wanted[0].with_name(name) for name in (*CONFIG_NAMES, decoder_config.CONFIG)]
    patterns = [path.as_posix() for path in wanted + configs]
    folder = hub.fetch(repo, revision, patterns)
    # A branch may move between requests, so the others name the commit, as the cache does.
    pinned, name = folder.name, hub.named(repo, revision)
    for path in wanted:
        if (folder / path).is_file():
            return folder / path, pinned
    if file or not (config := folder / decoder_config.CONFIG).is_file():
        raise InputError(
            f"{name} has no file named {' or '.join(map(str, wanted))}, and no decoder's "
            f"config.json. If it is an HRM or TRM, name its weights as {name}:FILE."
        )
    # An architecture that cannot run is refused before its weights are fetched.
    decoder_config.parse(decoder_config.read_json(config), name)

    def has_vocabulary(cached: Path) -> bool:
        needed = [name for name in VOCABULARY_FILES if name not in _COPIES_OF_TOKENIZER]
        return (cached / "tokenizer.json").is_file() and hub.is_cached(repo, pinned, needed)

    # The weights come last, so a cache that has them has all the rest.
    hub.add(repo, folder, VOCABULARY_FILES, has_vocabulary)
    for form in weight_files.FORMS if weights else ():
        # Any shard that the index lists and the cache lacks is named when the weights are read.
        hub.add(repo, folder, [form.index, form.shards], form.is_in)
        if form.is_in(folder):
            break
    return folder, pinned
