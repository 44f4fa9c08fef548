"""The names and flags of the HRM studies. This imports nothing heavy, so that --help is quick."""

import dataclasses
from pathlib import Path

from experiments.cli.shared_flags import ReasonerFlags, StudyFlags

HRM_STUDIES = (
    "baselines",
    "ablation",
    "freeze",
    "time-shift",
    "trajectories",
    "patching",
    "probes",
    "directions",
    "sae",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HrmFlags(StudyFlags, ReasonerFlags):
    """The flags of the HRM studies."""

    baselines: tuple[str, ...] = ()
    """Checkpoints or training runs to compare with; by default the bundled small ones."""
    probes: Path | None = None
    """Saved probes of z_H, whose directions are erased in place of new ones."""
    sae: tuple[Path, ...] = ()
    """Saved autoencoders of z_H or z_L, to use in place of fitting them."""
