"""sparsify's cfg.json. The folder is named after the module, and the run's config is above it."""

from pathlib import Path
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt

from analysis.published import hooks
from analysis.published.description import Description, not_an_autoencoder
from analysis.published.files import Foreign
from interventions import InputError

WEIGHTS = "sae.safetensors"


class _Config(Foreign):
    d_in: PositiveInt
    k: PositiveInt
    num_latents: NonNegativeInt = 0
    expansion_factor: PositiveInt = 32
    activation: Literal["topk", "groupmax"] = "topk"
    signed: bool = False
    transcode: bool = False
    skip_connection: bool = False


class _Run(Foreign):
    model: str | None = None
    revision: str | None = None
    transcode: bool = False


def run_configs(folder: Path) -> list[Path]:
    """Returns where the config of a run may be. Its best checkpoints lie one folder deeper."""
    homes = folder.parents[: 2 if folder.parent.name == "best" else 1]
    return [home / "config.json" for home in homes]


def describe(path: Path) -> Description:
    """Reads a cfg.json, and the config of its run if that is there."""
    config, folder = _Config.of(path), path.parent
    run = next((_Run.of(above) for above in run_configs(folder) if above.is_file()), _Run())
    if config.transcode or config.skip_connection or run.transcode:
        raise not_an_autoencoder("transcoder")
    if config.signed:
        raise InputError("It is signed, so its features can be negative. Use one that is not.")
    return Description(
        "sparsify",
        WEIGHTS,
        "topk",
        model=f"{run.model}@{run.revision}" if run.model and run.revision else run.model,
        hook=folder.name if hooks.is_a_hook(folder.name) else None,
        names={"encoder.weight": "W_enc", "encoder.bias": "b_enc"},
        transposed=("encoder.weight",),
        sizes=(config.d_in, config.num_latents or config.d_in * config.expansion_factor),
        k=config.k,
        grouped=config.activation == "groupmax",
        subtracts_bias=True,
    )
