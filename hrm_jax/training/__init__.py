"""Trains a reasoner by deep supervision."""

from hrm_jax.training.config import Run
from hrm_jax.training.trainer import Trainer, TrainState

__all__ = ["Run", "TrainState", "Trainer"]
