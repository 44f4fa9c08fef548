"""ARC: tasks, the rows that a model has for their variants, scores and voting."""

from hrm_jax.arc import toy
from hrm_jax.arc.files import read_tasks, to_json
from hrm_jax.arc.identifiers import Identifiers
from hrm_jax.arc.pairs import Pairs, encode, metrics, read
from hrm_jax.arc.variants import Pair, RawTask, Variant
from hrm_jax.arc.voting import vote

__all__ = [
    "Identifiers",
    "Pair",
    "Pairs",
    "RawTask",
    "Variant",
    "encode",
    "metrics",
    "read",
    "read_tasks",
    "to_json",
    "toy",
    "vote",
]
