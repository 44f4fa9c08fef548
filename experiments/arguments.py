"""The commands and their flags. This imports nothing heavy, so that --help is quick."""

import dataclasses
from pathlib import Path
from typing import Annotated, Literal

from tyro.conf import Positional, arg

DType = Literal["float32", "bfloat16"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Running:
    """The flags of every command that runs a reasoner on puzzles."""

    model: str = "bundled"
    """A checkpoint file or folder, a training run, a hub id, or bundled."""
    config: Path | None = None
    """Upstream's all_config.yaml, if it is not beside the weights."""
    limit: int | None = None
    """Use only the first puzzles."""
    steps: int | None = None
    """Steps to run; by default the model's own number."""
    seed: int = 0
    """For random edits and for intervals."""
    dtype: DType = "float32"
    """The type to compute in."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Demo(Running):
    """Zero each state of the bundled HRM at each step, offline, and write a report."""

    data: str = "bundled"
    """A puzzle file, a built dataset folder, or bundled."""
    out: Path | None = None
    """The folder for results; by default one under runs/."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Study(Demo):
    """Run a study and write its results and report."""

    name: Positional[Literal["ablation"]]
    """ablation: zero z_H and z_L, at each step and at all steps."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Solve(Running):
    """Run a reasoner on puzzles and show the boards."""

    data: Positional[Annotated[str, arg(name="file", metavar="FILE")]]
    """A puzzle file, a built dataset folder, or bundled."""
    halt: bool = False
    """Answer at the step where the halting head stops."""
    show: int = 3
    """How many puzzles to draw in the terminal."""
    out: Path | None = None
    """A folder for results and a report; by default nothing is written."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Convert:
    """Write a checkpoint as Orbax, or in upstream's format."""

    source: Positional[Annotated[str, arg(metavar="SRC")]]
    """A checkpoint file or folder, a training run, a hub id, or bundled."""
    destination: Positional[Annotated[Path, arg(metavar="DST")]]
    """A new folder."""
    to: Literal["orbax", "torch"] = "orbax"
    """The format to write."""
    config: Path | None = None
    """Upstream's all_config.yaml, if it is not beside the weights."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Verify:
    """Compare the port of a checkpoint with PyTorch, step by step. Exits with 1 if they differ."""

    source: Positional[Annotated[str, arg(metavar="SRC")]]
    """A checkpoint file or folder, a training run, a hub id, or bundled."""
    config: Path | None = None
    """Upstream's all_config.yaml, if it is not beside the weights."""
    data: str | None = None
    """Puzzles to compare on; by default a few are generated."""
    limit: int = 4
    """How many of those puzzles to use."""
    steps: int | None = None
    """Steps to compare; by default the model's own number."""
    seed: int = 0
    """For the generated puzzles."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Train:
    """Train a reasoner. Run the same command again to resume."""

    config: Positional[Annotated[str, arg(metavar="CONFIG")]]
    """A TOML file, or a shipped config: bundled, hrm-sudoku or trm-sudoku."""
    data: Path | None = None
    """Puzzles to train on, in place of the config's."""
    seed: int | None = None
    """In place of the config's."""
    dtype: DType | None = None
    """In place of the config's."""
    until: int | None = None
    """Save and stop after this update; the run can be resumed."""
    out: Path | None = None
    """The folder for checkpoints; by default one under runs/."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Puzzles:
    """Generate uniquely solvable Sudoku, as CSV."""

    count: Annotated[int, arg(aliases=["--limit"])] = 100
    """How many to make."""
    givens: str = "30-35"
    """A number of givens, or a range."""
    seed: int = 0
    """The same seed gives the same puzzles."""
    out: Path | None = None
    """A new file; by default, standard output."""


Command = Demo | Solve | Study | Convert | Verify | Train | Puzzles
