"""HRM and TRM in Flax NNX, their training, and their puzzles."""

from hrm_jax.config import Config
from hrm_jax.model import Carry, Output, Reasoner

__all__ = ["Carry", "Config", "Output", "Reasoner"]
