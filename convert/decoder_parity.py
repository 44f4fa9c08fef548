"""Compares the Flax port of a decoder with transformers, one layer at a time."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from convert import huggingface, transformers_reference
from convert.limits import limit
from convert.native import DESCRIPTION
from convert.transformers_reference import Trace
from interventions import Tap
from interventions.extend import check_number
from llm_jax import Decoder
from llm_jax.batch import Batch, Text, batch

_LEAST_LIMIT = 1e-5
_LENGTH, _SCORED = 96, 16

Vectors = Float[np.ndarray, "position width"]


def compare(model: Decoder, folder: Path, length: int | None, seed: int) -> pd.DataFrame:
    """Returns the differences in the embedding, in each layer's output and in the logits."""
    config = model.config
    length = min(_LENGTH, config.context) if length is None else length
    check_number("length", length, 1, config.context)
    ids = np.random.default_rng(seed).integers(config.vocab, size=length)
    theirs, exact = _reference(model, folder, ids)

    example = jax.tree.map(lambda x: x[0], batch([Text(tuple(ids.tolist()))], length))
    inputs, sizes = theirs.stream.astype(config.dtype), _lengths(exact.stream)
    with jax.default_matmul_precision("highest"):
        parts = {"embedding": (model.init(example), theirs.stream[0], exact.stream[0], sizes[0])}
        for layer in range(config.layers):
            ours = _layer(model, inputs[layer], example, jnp.int32(layer))
            # A layer that cancels most of its input still rounds at the size of that input.
            size = np.maximum(sizes[layer], sizes[layer + 1])
            parts[str(layer)] = (ours, theirs.stream[layer + 1], exact.stream[layer + 1], size)
        logits = model.read(jnp.asarray(inputs[-1][-_SCORED:]), Tap()).logits
    # What all logits share changes no probability, and can be a thousand times their spread.
    spread = _lengths(exact.logits - exact.logits.mean(-1, keepdims=True))
    parts["logits"] = (logits, theirs.logits, exact.logits, spread)
    rows = {name: _judged(*part, config.dtype) for name, part in parts.items()}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("layer")


def _reference(model: Decoder, folder: Path, ids: np.ndarray) -> tuple[Trace, Trace]:
    if not (folder / DESCRIPTION).is_file():
        return transformers_reference.run(folder, model.config.dtype, ids, _SCORED)
    with tempfile.TemporaryDirectory() as scratch:
        huggingface.write(Path(scratch), model)
        return transformers_reference.run(Path(scratch), model.config.dtype, ids, _SCORED)


@jax.jit
def _layer(model: Decoder, x: Array, example: Batch, layer: Array) -> Array:
    return model.step(x, example, layer, Tap())


def _judged(
    ours: Array, theirs: Vectors, exact: Vectors, sizes: Float[np.ndarray, "position"], dtype: str
) -> dict[str, Any]:
    """Measures both sides against float64, at the token that is furthest off for its size."""
    with np.errstate(invalid="ignore"):
        errors = np.stack([np.asarray(ours, float), theirs]) - exact
        relative, rounding = (_lengths(errors) / sizes.clip(np.finfo(np.float32).tiny)).max(-1)
    allowed = limit(rounding, dtype, _LEAST_LIMIT)
    found = {"difference": np.abs(errors[0]).max(), "relative": relative, "rounding": rounding}
    return found | {"limit": allowed, "ok": relative <= allowed}


def _lengths(x: Float[np.ndarray, "*place width"]) -> Float[np.ndarray, "*place"]:
    return np.linalg.norm(x, axis=-1)
