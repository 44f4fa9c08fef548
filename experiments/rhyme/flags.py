"""The flags of the rhyme study. This imports nothing heavy, so that --help is quick."""

import dataclasses
from pathlib import Path
from typing import Literal

from experiments.cli.shared_flags import StudyFlags, typed

Part = Literal["baseline", "probes", "look-ahead", "patching", "circuits", "steering"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RhymeFlags(StudyFlags):
    """The flags of the rhyme study."""

    part: tuple[Part, ...] = ()
    """For rhyme: run only these parts, after the baseline."""
    pairs: Path | None = None
    """For rhyme: pairs of first lines, in place of the bundled ones."""
    text: Path | None = None
    """For rhyme: openings of general text, in place of the bundled ones."""
    samples: int | None = None
    """For rhyme: second lines to draw for each prompt and condition."""
    full: bool = False
    """For rhyme: sample every layer and position, which is work for an accelerator."""
    dry_run: bool = False
    """For rhyme: check the inputs and give the cost. No weights are loaded."""
    rescore: Path | None = None
    """For rhyme: score this folder's stored completions again. No model is loaded."""
    compare: tuple[Path, ...] = ()
    """For rhyme: put these folders' results in one figure. No model is loaded."""

    def conflict(self) -> str | None:
        if self.rescore or self.compare:
            # Stored results can be given another rhyme rule and another folder, and nothing else.
            mode = "rescore" if self.rescore else "compare"
            if ignored := [name for name in self.given if name not in (mode, "paper", "out")]:
                return f"{typed(ignored[0])} does not apply to {typed(mode)}."
        if self.full and (self.quick or self.paper):
            other = "--quick" if self.quick else "--paper"
            return f"--full and {other} set different sizes. Choose one."
        return super().conflict()
