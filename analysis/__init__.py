"""Statistics, probes, autoencoders and plots. Arrays go in, and labelled results come out."""

from analysis import features, geometry, pooled
from analysis.activations.collecting import collect
from analysis.activations.origin import Origin
from analysis.activations.reading import Activations, held_out
from analysis.effects.claims import Claim, Groups, Ratio, compare, judge
from analysis.effects.summary import summarise
from analysis.figures.automatic import plot
from analysis.figures.heatmaps import heatmap
from analysis.fitted.autoencoder import Autoencoder
from analysis.fitted.autoencoder_fitting import AutoencoderRecipe, fit_autoencoder
from analysis.fitted.probe_fitting import ProbeRecipe, fit_probes
from analysis.fitted.probes import Probes, shuffled
from analysis.statistics import Estimate, corrected_interval, mean_interval

__all__ = [
    "Activations",
    "Autoencoder",
    "AutoencoderRecipe",
    "Claim",
    "Estimate",
    "Groups",
    "Origin",
    "ProbeRecipe",
    "Probes",
    "Ratio",
    "collect",
    "compare",
    "corrected_interval",
    "features",
    "fit_autoencoder",
    "fit_probes",
    "geometry",
    "heatmap",
    "held_out",
    "judge",
    "mean_interval",
    "plot",
    "pooled",
    "shuffled",
    "summarise",
]
