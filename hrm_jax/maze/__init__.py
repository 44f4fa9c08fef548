"""Mazes: reading, solving, generating and scoring them."""

from hrm_jax.maze.files import read, to_csv
from hrm_jax.maze.generator import augment, generate
from hrm_jax.maze.mazes import Mazes, metrics
from hrm_jax.maze.paths import END, OPEN, PATH, START, WALL, solve

__all__ = [
    "END",
    "OPEN",
    "PATH",
    "START",
    "WALL",
    "Mazes",
    "augment",
    "generate",
    "metrics",
    "read",
    "solve",
    "to_csv",
]
