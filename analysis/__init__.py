"""Statistics and plots: arrays in, labelled results out. It knows no model."""

from analysis.heatmaps import heatmap
from analysis.statistics import Estimate, corrected_interval, mean_interval, summarise

__all__ = ["Estimate", "corrected_interval", "heatmap", "mean_interval", "summarise"]
