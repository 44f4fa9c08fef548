"""Names for the arrays of a pytree, and a digest of them."""

import hashlib
from typing import Any

import jax
import numpy as np
from jaxtyping import PyTree


def flatten(tree: PyTree) -> dict[str, Any]:
    """Returns the leaves of a model or a training state, under names like `L.blocks.mlp.down`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").replace(".value", ""): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def digest(tree: PyTree) -> str:
    """Returns the SHA-256 of the names, shapes and values in a tree of arrays."""
    hasher = hashlib.sha256()
    for name, leaf in sorted(flatten(tree).items()):
        array = np.asarray(leaf)
        hasher.update(f"{name} {array.dtype} {array.shape}".encode())
        hasher.update(np.ravel(array).view(np.uint8).data)
    return hasher.hexdigest()
