"""Statistics and plots: arrays in, labelled results out. It knows no model."""

from analysis.statistics import Estimate, mean_interval, summarise

__all__ = ["Estimate", "mean_interval", "summarise"]
