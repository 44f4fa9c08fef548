"""Statistics, probes, autoencoders and plots. Arrays go in, and labelled results come out."""

from analysis import features, geometry, pooled
from analysis.activations import Activations, held_out
from analysis.autoencoder import Autoencoder
from analysis.autoencoder_fitting import AutoencoderRecipe, fit_autoencoder
from analysis.claims import Claim, Groups, Ratio, compare, judge
from analysis.collecting import collect
from analysis.heatmaps import heatmap
from analysis.origin import Origin
from analysis.plotting import plot
from analysis.probe_fitting import ProbeRecipe, fit_probes
from analysis.probes import Probes, shuffled
from analysis.statistics import Estimate, corrected_interval, mean_interval
from analysis.summary import summarise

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
