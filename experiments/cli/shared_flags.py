"""The flags that several commands or studies take."""

import dataclasses
from pathlib import Path
from typing import Literal

DType = Literal["float32", "bfloat16"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """The flags that say which model runs, and how."""

    model: str = "bundled"
    """A checkpoint file or folder, a training run, a hub id or ID@REVISION, or bundled."""
    limit: int | None = None
    """Use only the first examples."""
    seed: int = 0
    """For anything random."""
    dtype: DType = "float32"
    """The type to compute in."""
    mesh: str | None = None
    """Such as 2x4: two copies of the weights, each over four devices. By default, as they fit."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReasonerFlags(ModelFlags):
    """The flags of every command that runs a reasoner on puzzles."""

    config: Path | None = None
    """Upstream's all_config.yaml, if it is not beside the weights."""
    steps: int | None = None
    """Steps to run; by default the model's own number."""
    identifiers: Path | None = None
    """For ARC: the identifiers.json that names the model's rows, if it is not beside the model."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class StudyFlags(ModelFlags):
    """The flags of every study. A subclass adds a suite's own, and leaves these defaults alone."""

    name: str
    data: str | None = None
    """A puzzle file or built folder; by default generated. For rhyme: a file of first lines."""
    quick: bool = False
    """Use few examples and short fits, to see that everything runs."""
    paper: bool = False
    """Use the paper's sample sizes and protocol."""
    out: Path | None = None
    """The folder for results; by default one under runs/."""

    @property
    def given(self) -> list[str]:
        """The flags that are not at their defaults."""
        fields = (field for field in dataclasses.fields(self) if field.name != "name")
        return [field.name for field in fields if getattr(self, field.name) != field.default]

    def conflict(self) -> str | None:
        """Says why these flags cannot be given together, if they cannot."""
        if self.quick and self.paper:
            return "--quick and --paper set different sizes. Choose one."
        return None


def typed(name: str) -> str:
    """Returns a field's name as the flag is typed."""
    return f"--{name.replace('_', '-')}"
