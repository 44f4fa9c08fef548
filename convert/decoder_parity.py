"""Compares the Flax port of a decoder with transformers, one layer at a time."""

import tempfile
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import torch
import transformers
from jaxtyping import Array, Float

from convert import huggingface
from convert.decoder_config import CONFIG, read_json
from convert.native import DESCRIPTION
from interventions import Tap
from interventions.job import check_number
from llm_jax import Decoder
from llm_jax.batch import Batch, Text, batch

TOLERANCE = 1e-4
_LENGTH, _SCORED = 96, 16


def compare(model: Decoder, folder: Path, length: int | None, seed: int) -> pd.DataFrame:
    """Returns the differences in the embedding, in each layer's output and in the logits."""
    length = min(_LENGTH, model.config.context) if length is None else length
    check_number("length", length, 1, model.config.context)
    ids = np.random.default_rng(seed).integers(model.config.vocab, size=length)
    if (folder / DESCRIPTION).is_file():
        with tempfile.TemporaryDirectory() as scratch:
            huggingface.write(Path(scratch), model)
            stream, logits = _run_theirs(Path(scratch), ids)
    else:
        stream, logits = _run_theirs(folder, ids)

    example = jax.tree.map(lambda x: x[0], batch([Text(tuple(ids.tolist()))], length))
    with jax.default_matmul_precision("highest"):
        rows = {"embedding": _difference(model.init(example), stream[0])}
        for layer in range(model.config.layers):
            ours = _layer(model, stream[layer], example, jnp.int32(layer))
            rows[str(layer)] = _difference(ours, stream[layer + 1])
        rows["logits"] = _difference(model.read(stream[-1][-_SCORED:], Tap()).logits, logits)
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("layer")


@torch.inference_mode()
def _run_theirs(folder: Path, ids: np.ndarray) -> tuple[list[Any], Any]:
    """Returns the first block's input and every block's output, and the last logits."""
    multimodal = read_json(folder / CONFIG)["model_type"] == "gemma3"
    kind: Any = (
        transformers.AutoModelForImageTextToText
        if multimodal
        else transformers.AutoModelForCausalLM
    )
    theirs = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        trust_remote_code=False,
    )
    stream = []
    layers = (theirs.model.language_model if multimodal else theirs.model).layers
    layers[0].register_forward_pre_hook(lambda _, inputs: stream.append(inputs[0][0].numpy()))
    for layer in layers:
        layer.register_forward_hook(lambda _, inputs, output: stream.append(output[0].numpy()))
    output = theirs(input_ids=torch.tensor(ids)[None], use_cache=False, logits_to_keep=_SCORED)
    return stream, output.logits[0].numpy()


@jax.jit
def _layer(model: Decoder, x: Array, example: Batch, layer: Array) -> Array:
    return model.step(x, example, layer, Tap())


def _difference(ours: Array, theirs: Float[np.ndarray, "position width"]) -> dict[str, Any]:
    gaps = np.abs(np.asarray(ours) - theirs).max(-1)
    sizes = np.sqrt(np.mean(np.square(theirs, dtype=float), -1)).clip(np.finfo(np.float32).tiny)
    relative = (gaps / sizes).max()
    return {"difference": gaps.max(), "relative": relative, "ok": relative <= TOLERANCE}
