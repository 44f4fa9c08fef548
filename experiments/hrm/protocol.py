"""What counts as a change, and how much each study does by default, with --quick and --paper."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from analysis import AutoencoderRecipe, ProbeRecipe
from experiments.hrm.flags import FURTHER_STUDIES, HRM_STUDIES
from interventions.extend import ceil_div

# The paper's own line between a change that matters and one that does not, in points.
MARGIN = 1.0
HURTS: dict[str, Any] = {"below": -MARGIN}
HELPS: dict[str, Any] = {"above": MARGIN}
HARMLESS: dict[str, Any] = {"above": -MARGIN, "below": MARGIN}
# Activations are kept for at most this many puzzles, which is what the paper's SAE saw.
MOST_RECORDED = 1000
# The paper's probes: 60 full-batch steps of AdamW on raw activations.
PAPER_PROBE = ProbeRecipe(
    updates=60, rows=4096, full_batch=True, lr=5e-3, penalty=0, decay=0.01, precondition=False
)


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Sample sizes and recipes.

    Attributes:
        puzzles: How many each study takes from the start of the data. "dictionary" is how many
            an autoencoder is fitted to.
        top: Features that count as the most active.
        controls: Random draws in each control.
        sae_updates: None for the paper's 50 epochs.
        sae_sweep: Multiples of the main autoencoder's size, and of its sparsity, to try too.
        edit_updates: For each learned edit.
        long_run: The steps that `dynamics` runs, and shares out among restarts.
    """

    name: str
    puzzles: Mapping[str, int]
    top: int
    controls: int
    linear: ProbeRecipe
    mlp: ProbeRecipe
    sae_updates: int | None
    sae_sweep: tuple[float, ...] = (0.5, 2)
    edit_updates: int = 200
    long_run: int = 128

    def autoencoder(self, width: int, vectors: int) -> AutoencoderRecipe:
        """Returns the main recipe. At width 512 it has the paper's 2,048 features and k = 64."""
        size: dict[str, Any] = {"features": 4 * width, "k": max(width // 8, 1)}
        if self.sae_updates:
            return AutoencoderRecipe(**size, updates=self.sae_updates)
        updates = 50 * ceil_div(vectors, 4096)
        return AutoencoderRecipe(
            **size, updates=updates, batch=4096, lr=3e-4, anneal=False, redraws=9
        )


def _puzzles(*counts: int) -> dict[str, int]:
    """Returns the puzzles of the paper's studies, of the dictionary, and of the further ones."""
    return dict(zip([*HRM_STUDIES, "dictionary", *FURTHER_STUDIES], counts, strict=True))


DEFAULT = Protocol(
    "default",
    _puzzles(512, 256, 256, 96, 512, 192, 512, 320, 192, 512, 1024, 384),
    top=10,
    controls=5,
    linear=ProbeRecipe(),
    mlp=ProbeRecipe(hidden=64, lr=0.01),
    sae_updates=1000,
)
QUICK = Protocol(
    "quick",
    _puzzles(32, 16, 16, 8, 64, 16, 64, 16, 16, 64, 32, 16),
    top=3,
    controls=2,
    linear=ProbeRecipe(updates=60, rows=512),
    mlp=ProbeRecipe(hidden=32, updates=60, rows=512, lr=0.02),
    sae_updates=100,
    sae_sweep=(),
    edit_updates=10,
    long_run=16,
)
PAPER = Protocol(
    "paper",
    _puzzles(500, 5000, 1000, 500, 200, 250, 500, 500, 300, 1000, 4096, 2048),
    top=50,
    controls=10,
    linear=ProbeRecipe(),
    mlp=PAPER_PROBE.model_copy(update={"hidden": 256, "lr": 1e-3, "decay": 1e-4}),
    sae_updates=None,
)
PROTOCOLS = {protocol.name: protocol for protocol in (DEFAULT, QUICK, PAPER)}
