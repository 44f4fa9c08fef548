"""The names and flags of the HRM studies. This imports nothing heavy, so that --help is quick."""

import dataclasses
from pathlib import Path

from experiments.cli.shared_flags import ReasonerFlags, StudyFlags, typed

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
# These are not the paper's, and `all` leaves them out.
FURTHER_STUDIES = ("mechanism", "dynamics")


@dataclasses.dataclass(frozen=True, kw_only=True)
class HrmFlags(StudyFlags, ReasonerFlags):
    """The flags of the HRM studies."""

    baselines: tuple[str, ...] = ()
    """Checkpoints or training runs to compare with; by default the bundled small ones."""
    probes: Path | None = None
    """Saved probes of z_H, whose directions are erased in place of new ones."""
    sae: tuple[Path, ...] = ()
    """Saved autoencoders of z_H or z_L, to use in place of fitting them."""
    repeat: str | None = None
    """For a plain decoder: the layers to loop, such as 4-7. --steps is the number of loops."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConjectureFlags(StudyFlags):
    """The flags of the study of how training shapes features."""

    runs: tuple[Path, ...] = ()
    """For conjecture: training runs that differ in their objective, with 3 seeds of each."""

    def conflict(self) -> str | None:
        if not self.runs:
            return "study conjecture compares training runs. Name their folders with --runs."
        if unused := [name for name in ("model", "paper", "dtype", "mesh") if name in self.given]:
            return f"{typed(unused[0])} does not apply to study conjecture."
        return None
