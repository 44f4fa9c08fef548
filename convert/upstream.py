"""Checkpoints as upstream's trainer leaves them: a state dict beside `all_config.yaml`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from convert import torch_file, upstream_config, weights
from hrm_jax import Config, Reasoner
from interventions import InputError

CONFIG_NAMES = ("all_config.yaml", "config.yaml")
WEIGHT_NAMES = ("checkpoint", "checkpoint.pt")
_PREFIX, _TABLE = "_orig_mod.model.inner.", "puzzle_emb.weights"

# Our name, theirs, and whether theirs is the transpose: torch stores a linear map as [out, in].
_WHOLE = {
    "H_init": ("H_init", False),
    "L_init": ("L_init", False),
    "embedding": ("embed_tokens.embedding_weight", False),
    "position_table": ("embed_pos.embedding_weight", False),
    "puzzle_table": (_TABLE, False),
    weights.ROW_NUMBERS: (weights.ROW_NUMBERS, False),
    "unembedding": ("lm_head.weight", True),
    "q_weight": ("q_head.weight", True),
    "q_bias": ("q_head.bias", False),
}
_IN_A_BLOCK = {
    "attention.qkv": "self_attn.qkv_proj.weight",
    "attention.out": "self_attn.o_proj.weight",
    "mix.gate_up": "mlp_t.gate_up_proj.weight",
    "mix.down": "mlp_t.down_proj.weight",
    "mlp.gate_up": "mlp.gate_up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
}


def _their_names(name: str, leaf: Any) -> tuple[list[str], bool]:
    """Returns the tensors that make one of our arrays, one for each layer if it is stacked."""
    if name in _WHOLE:
        return [_WHOLE[name][0]], _WHOLE[name][1]
    level, _, inner = name.split(".", 2)
    return [f"{level}_level.layers.{i}.{_IN_A_BLOCK[inner]}" for i in range(leaf.shape[0])], True


def unprefixed(name: str) -> str:
    """Returns a tensor's name without the wrappers that training put around the model."""
    return re.sub(r"^(_orig_mod\.)?(model\.)?(inner\.)?", "", name)


def state_dict(model: Reasoner) -> dict[str, np.ndarray]:
    """Returns the weights under upstream's names, without its prefix."""
    tensors: dict[str, np.ndarray] = {}
    for name, leaf in weights.flatten(model).items():
        names, transposed = _their_names(name, leaf)
        parts = [np.asarray(leaf)] if name in _WHOLE else np.asarray(leaf)
        tensors |= {n: part.T if transposed else part for n, part in zip(names, parts, strict=True)}
    return tensors


def from_state_dict(config: Config, tensors: Mapping[str, np.ndarray]) -> Reasoner:
    """Builds a model, using every tensor exactly once."""
    blueprint = weights.blueprint(config)
    table = {}
    shapes: dict[str, tuple[int, ...]] = {}
    for name, leaf in weights.flatten(blueprint).items():
        table[name] = names, transposed = _their_names(name, leaf)
        shape = leaf.shape if name in _WHOLE else leaf.shape[1:]
        shapes |= dict.fromkeys(names, shape[::-1] if transposed else shape)
    weights.check(shapes, tensors)
    arrays = {}
    for name, (names, transposed) in table.items():
        parts = [tensors[n].T if transposed else tensors[n] for n in names]
        arrays[name] = parts[0] if name in _WHOLE else np.stack(parts)
    return weights.fill(blueprint, arrays)


def read(
    file: Path, config_file: Path | None = None, rows: np.ndarray | None = None
) -> tuple[Config, dict[str, np.ndarray]]:
    """Returns a checkpoint's architecture and its tensors, without their prefix.

    With `rows`, only those of the puzzle table are read.
    """
    if rows is None:
        tensors = _unprefixed(file, torch_file.read(file))
        return _config(file, config_file, tensors), tensors
    views = _unprefixed(file, torch_file.views(file))
    config, held = weights.holding(_config(file, config_file, views), rows)
    tensors = {
        name: torch_file.rows(file, view, held) if name == _TABLE else torch_file.values(file, view)
        for name, view in views.items()
    }
    return config, tensors | {weights.ROW_NUMBERS: held}


def read_config(file: Path, config_file: Path | None = None) -> Config:
    """Returns a checkpoint's architecture, and reads none of its weights."""
    return _config(file, config_file, _unprefixed(file, torch_file.views(file)))


def _unprefixed(file: Path, stored: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {unprefixed(name): tensor for name, tensor in stored.items()}
    if len(tensors) < len(stored):
        raise InputError(f"{file} holds the same tensors under two prefixes.")
    if whole := [name for name, tensor in tensors.items() if tensor.dtype.kind in "iub"]:
        raise InputError(f"{file} holds tensors that are not floating point: {', '.join(whole)}.")
    return tensors


def _config(file: Path, config_file: Path | None, tensors: Mapping[str, Any]) -> Config:
    beside = [path for name in CONFIG_NAMES if (path := file.with_name(name)).is_file()]
    if not (config_file or beside):
        raise InputError(
            f"There is no all_config.yaml beside {file}. The numbers of heads and cycles are "
            "only there, so put it in that folder or name it as the config (--config). If you "
            "write one, take the cycles from the command that trained these weights."
        )
    return upstream_config.read(config_file or beside[0], tensors)


def write(folder: Path, model: Reasoner) -> None:
    """Writes `checkpoint` and `all_config.yaml` into a folder."""
    if model.config.held_rows:
        raise InputError("Upstream's format needs the whole puzzle table. Load it without rows=.")
    tensors = state_dict(model)
    for name in ("H_init", "L_init"):
        if np.array_equal(narrow := tensors[name].astype(ml_dtypes.bfloat16), tensors[name]):
            tensors[name] = narrow
    torch_file.write(folder / WEIGHT_NAMES[0], {_PREFIX + n: t for n, t in tensors.items()})
    upstream_config.write(folder / CONFIG_NAMES[0], model.config)
