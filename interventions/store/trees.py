"""Names for the arrays of a pytree, and a digest of them."""

import hashlib
import math
import weakref
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree

from interventions.devices.hosts import fetch

_BYTES_AT_ONCE = 256 << 20
# The latest digest of arrays on the devices, which cannot change. A study asks for it often.
_latest: list[tuple[dict[str, weakref.ref], str]] = []


def flatten(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves of a model or a training state, under names like `L.blocks.mlp.down`."""
    leaves = jax.tree.leaves_with_path(tree)
    short = {
        jax.tree_util.keystr(path, simple=True, separator=".").replace(".value", ""): leaf
        for path, leaf in leaves
    }
    if len(short) == len(leaves):
        return short
    # Two leaves would share a short name, and one of them would be lost.
    return {f"{n} {jax.tree_util.keystr(path)}": leaf for n, (path, leaf) in enumerate(leaves)}


def digest(tree: PyTree) -> str:
    """Returns the SHA-256 of the names, shapes and values in a tree, however they are split."""
    leaves = flatten(tree)
    for known, found in _latest:
        if known.keys() == leaves.keys() and all(known[n]() is x for n, x in leaves.items()):
            return found
    hasher = hashlib.sha256()
    for name, leaf in sorted(leaves.items()):
        array = leaf if isinstance(leaf, jax.Array) else np.asarray(leaf)
        hasher.update(f"{name} {array.dtype} {array.shape}".encode())
        for part in _parts(array):
            hasher.update(np.ravel(fetch(part)).view(np.uint8).data)
    if leaves and all(isinstance(leaf, jax.Array) for leaf in leaves.values()):
        _latest[:] = [({name: weakref.ref(x) for name, x in leaves.items()}, hasher.hexdigest())]
    return hasher.hexdigest()


def _parts(array: Any) -> Any:
    """Cuts a large array along its first axis, so that the host never holds a copy of it."""
    if array.nbytes <= _BYTES_AT_ONCE or isinstance(array, np.ndarray):
        return [array]
    if array.is_fully_replicated and next(iter(array.devices())).platform == "cpu":
        return [array]
    size = math.ceil(len(array) * _BYTES_AT_ONCE / array.nbytes)
    return (array[first : first + size] for first in range(0, len(array), size))
