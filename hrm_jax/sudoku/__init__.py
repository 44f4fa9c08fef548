"""Sudoku: reading, solving, generating and scoring puzzles."""

from hrm_jax.sudoku.files import read, to_csv
from hrm_jax.sudoku.generator import generate
from hrm_jax.sudoku.puzzles import Puzzles
from hrm_jax.sudoku.rules import candidates, minimal_pairs, peers, relabel
from hrm_jax.sudoku.scoring import metrics
from hrm_jax.sudoku.solver import solve
from hrm_jax.sudoku.symmetry import augment

__all__ = [
    "Puzzles",
    "augment",
    "candidates",
    "generate",
    "metrics",
    "minimal_pairs",
    "peers",
    "read",
    "relabel",
    "solve",
    "to_csv",
]
