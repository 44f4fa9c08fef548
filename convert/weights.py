"""A model as a flat table of named arrays, and the strict way back."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import PyTree

from hrm_jax import Config, PuzzleModel, build
from interventions import InputError
from interventions.extend import Split, digest, flatten, hosts

__all__ = ["blueprint", "check", "check_shapes", "digest", "fill", "flatten", "holding", "spread"]

ROW_NUMBERS = "row_numbers"
_SPLIT_AXES = {"qkv": -1, "out": -2, "gate_up": -1, "down": -2}


def blueprint(config: Config) -> PuzzleModel:
    """Returns a model that has shapes in place of weights."""
    return jax.eval_shape(lambda: build(config, nnx.Rngs(0)))


def fill(like: PyTree, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Returns a tree like `like` that holds the named arrays."""
    wanted = flatten(like)
    check({name: leaf.shape for name, leaf in wanted.items()}, arrays)
    leaves = [jnp.asarray(arrays[name], leaf.dtype) for name, leaf in wanted.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def holding(config: Config, rows: Any) -> tuple[Config, np.ndarray]:
    """Returns the config of a model that has only some rows of its table, and those rows."""
    held, count = np.unique(rows), config.identifiers * bool(config.puzzle_width)
    if config.held_rows:
        raise InputError("This checkpoint holds only some rows already. Load it without rows=.")
    if held.dtype.kind not in "iu" or not held.size or held[0] < 0 or held[-1] >= count:
        raise InputError(f"rows= takes row numbers of this model's table, which has {count:,}.")
    return config.model_copy(update={"held_rows": len(held)}), held.astype(np.int32)


def spread(model: PuzzleModel, split: Split) -> PuzzleModel:
    """Splits a puzzle model's matrices over devices, if the mesh asks for it."""
    leaves = flatten(model)
    axes = {
        name: leaf.ndim + _SPLIT_AXES[part]
        for name, leaf in leaves.items()
        if (part := name.rpartition(".")[2]) in _SPLIT_AXES
    }
    if not (shardings := split(leaves, axes)):
        return model
    placed = [hosts.place(leaf, shardings[name]) for name, leaf in leaves.items()]
    return jax.tree.unflatten(jax.tree.structure(model), placed)


def check(shapes: Mapping[str, tuple[int, ...]], arrays: Mapping[str, np.ndarray]) -> None:
    """Raises one error that lists every missing, unused, misshapen or non-finite array."""
    broken = [f"not finite: {name}" for name, x in arrays.items() if not np.isfinite(x).all()]
    check_shapes(shapes, arrays, broken)


def check_shapes(
    shapes: Mapping[str, tuple[int, ...]], arrays: Mapping[str, Any], others: Sequence[str] = ()
) -> None:
    """Raises one error that lists every missing, unused or misshapen array, and other faults."""
    faults = [f"missing: {name} {list(shapes[name])}" for name in shapes if name not in arrays]
    for name, array in arrays.items():
        if name not in shapes:
            faults.append(f"unused: {name} {list(array.shape)}")
        elif array.shape != shapes[name]:
            faults.append(f"misshapen: {name} is {list(array.shape)}, not {list(shapes[name])}")
    if faults := sorted([*faults, *others]):
        raise InputError("The tensors do not fit the config:\n  " + "\n  ".join(faults))
