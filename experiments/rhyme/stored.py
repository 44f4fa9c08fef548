"""Opens a folder of the rhyme study, also one that scanlens 0.1.0 wrote."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import xarray as xr

from experiments.output import files, folders
from experiments.study.suite import Datasets
from interventions import InputError
from interventions.extend import BASELINE

# 0.1.0 sampled these a pair or a family at a time, each with a seed of its own.
_SAMPLED_APART = ("circuits", "steering")
_FORMER_SEEDS = "one for each pair or family"
# It gave every dataset these labels, even if they were empty.
_OPTIONAL_LABELS = ("position", "heads", "k", "probe")


class Stored(NamedTuple):
    """One model's folder."""

    manifest: dict[str, Any]
    datasets: Datasets

    @property
    def model(self) -> str:
        """What `--model` was."""
        return self.manifest["sources"]["model"]


def load(folder: Path) -> Stored:
    """Reads the manifest and all the datasets."""
    try:
        manifest = json.loads((folder / folders.MANIFEST).read_bytes())
        job, version = manifest["job"], manifest["format_version"]
        datasets = files.read_results(folder)
        if "" in datasets:
            named = {name or "baseline": dataset for name, dataset in datasets.items()}
            datasets = {name: _upgraded(name, dataset) for name, dataset in named.items()}
        stored = Stored(manifest, datasets)
        whole = job["command"] == "rhyme" and "pairs" in datasets and bool(stored.model)
    except (OSError, ValueError, KeyError, TypeError):
        whole = False
    if not whole:
        raise InputError(
            f"{folder} does not hold one model's results of the rhyme study, or they are damaged."
        )
    if version != folders.FORMAT_VERSION:
        raise InputError(f"{folder} has format version {version}. Upgrade scanlens.")
    return stored


def to_resume(folder: Path) -> Datasets:
    """Returns the datasets of the parts that a folder has finished, if any."""
    return load(folder).datasets if (folder / "results.nc").exists() else {}


def _upgraded(name: str, dataset: xr.Dataset) -> xr.Dataset:
    """Puts a dataset of 0.1.0 in the engine's layout. Its condition 0 was the unedited run."""
    if "condition" not in dataset.dims:
        return dataset
    unused = [label for label in _OPTIONAL_LABELS if (dataset[label] == "").all()]
    dataset = files.with_numbers(dataset, ["layer", "k"]).drop_vars(unused)
    if name in _SAMPLED_APART:
        dataset = dataset.assign_attrs(seeds=_FORMER_SEEDS)
    if "probe" in dataset.coords:
        return dataset
    unedited = dataset.isel(condition=0)
    edited = dataset.isel(condition=slice(1, None)) if dataset.sizes["condition"] > 1 else unedited
    return edited.assign({BASELINE + str(metric): x.variable for metric, x in unedited.items()})
