"""HRM, TRM and their baselines in Flax NNX, their training, and their puzzles."""

from hrm_jax.base import Output, PuzzleModel
from hrm_jax.baselines import Baseline, build
from hrm_jax.config import Config
from hrm_jax.edges import wiring as _wiring  # noqa: F401 (It registers itself.)
from hrm_jax.model import Carry, Reasoner
from hrm_jax.viewer import watch
from interventions.extend import declare_built_in

__all__ = ["Baseline", "Carry", "Config", "Output", "PuzzleModel", "Reasoner", "build", "watch"]

declare_built_in(__name__)
