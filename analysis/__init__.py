"""Statistics, probes, autoencoders and plots. Arrays go in, and labelled results come out."""

import importlib
from typing import TYPE_CHECKING, Any

from analysis import dynamics, features, geometry, pooled
from analysis.activations.collecting import collect
from analysis.activations.origin import Origin
from analysis.activations.reading import Activations, held_out
from analysis.activations.streaming import Stream, stream
from analysis.effects.circuits import summarise_circuits
from analysis.effects.claims import Claim, Groups, Ratio, Runs, compare, judge
from analysis.effects.summary import summarise
from analysis.fitted.autoencoder import Autoencoder
from analysis.fitted.probes import Probes, shuffled
from analysis.learned.kinds import Learnable, das, mask, steering
from analysis.learned.result import LearnedEdit
from analysis.statistics import Estimate, corrected_interval, mean_interval

if TYPE_CHECKING:
    from analysis.figures.automatic import plot
    from analysis.figures.circuit import draw_circuit
    from analysis.figures.heatmaps import heatmap
    from analysis.figures.of_boards import plot_boards
    from analysis.fitted.autoencoder_fitting import AutoencoderRecipe, fit_autoencoder
    from analysis.fitted.probe_fitting import ProbeRecipe, fit_probes
    from analysis.learned.fitting import EditRecipe, fit_edit

# These need matplotlib or Optax, which are slow to import, so each waits for its first use.
_LATE = {
    "draw_circuit": "figures.circuit",
    "EditRecipe": "learned.fitting",
    "fit_edit": "learned.fitting",
    "plot": "figures.automatic",
    "plot_boards": "figures.of_boards",
    "heatmap": "figures.heatmaps",
    "AutoencoderRecipe": "fitted.autoencoder_fitting",
    "fit_autoencoder": "fitted.autoencoder_fitting",
    "ProbeRecipe": "fitted.probe_fitting",
    "fit_probes": "fitted.probe_fitting",
}

__all__ = [
    "Activations",
    "Autoencoder",
    "AutoencoderRecipe",
    "Claim",
    "EditRecipe",
    "Estimate",
    "Groups",
    "Learnable",
    "LearnedEdit",
    "Origin",
    "ProbeRecipe",
    "Probes",
    "Ratio",
    "Runs",
    "Stream",
    "collect",
    "compare",
    "corrected_interval",
    "das",
    "draw_circuit",
    "dynamics",
    "features",
    "fit_autoencoder",
    "fit_edit",
    "fit_probes",
    "geometry",
    "heatmap",
    "held_out",
    "judge",
    "mask",
    "mean_interval",
    "plot",
    "plot_boards",
    "pooled",
    "shuffled",
    "steering",
    "stream",
    "summarise",
    "summarise_circuits",
]


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LATE[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LATE})
