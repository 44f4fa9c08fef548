"""Upstream's `all_config.yaml`, to and from a `Config`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from hrm_jax import Config
from interventions import InputError

_CLASSES = {
    "hrm": "hrm.hrm_act_v1@HierarchicalReasoningModel_ACTV1",
    "trm": "recursive_reasoning.trm@TinyRecursiveReasoningModel_ACTV1",
}
_REQUIRED = {
    "hidden_size": "width",
    "num_heads": "heads",
    "expansion": "expansion",
    "L_layers": "L_layers",
    "H_cycles": "H_cycles",
    "L_cycles": "L_cycles",
    "halt_max_steps": "steps",
    "pos_encodings": "positions",
}
_OPTIONAL = {
    "H_layers": "H_layers",
    "puzzle_emb_ndim": "puzzle_width",
    "rms_norm_eps": "norm_eps",
    "rope_theta": "rope_theta",
}
_OTHERS = {"name", "mlp_t", "puzzle_emb_len", "no_ACT_continue"}
_NOT_IN_THE_FORWARD_PASS = {
    "loss",
    "halt_exploration_prob",
    "forward_dtype",
    "batch_size",
    "seq_len",
    "vocab_size",
    "num_puzzle_identifiers",
}
# Upstream will not evaluate a checkpoint without these. They are its defaults for Sudoku.
_TRAINING = {
    "global_batch_size": 768,
    "epochs": 20000,
    "lr": 1e-4,
    "lr_min_ratio": 1.0,
    "lr_warmup_steps": 2000,
    "weight_decay": 1.0,
    "beta1": 0.9,
    "beta2": 0.95,
    "puzzle_emb_lr": 1e-4,
    "puzzle_emb_weight_decay": 1.0,
}
_DEFAULT_L_CYCLES, _WITH_OTHER_CYCLES = 6, {"maze": "mazes", "arc": "ARC"}
_DATA = {"maze": "data/maze-30x30-hard-1k", "arc": "data/arc-aug-1000"}
_SUDOKU_DATA = "data/sudoku-extreme-1k-aug-1000"


def read(path: Path, tensors: Mapping[str, Any]) -> Config:
    """Returns the architecture. Sizes that upstream gets from a dataset come from the tensors."""
    try:
        document = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not plain YAML: {error}") from None
    given = document.get("arch", document) if isinstance(document, dict) else None
    if not isinstance(given, dict) or not isinstance(given.get("name"), str):
        raise InputError(f"{path} names no architecture. Expected `arch.name`, as upstream writes.")
    arch = _architecture(path, given["name"])
    if missing := [key for key in _REQUIRED if key not in given]:
        raise InputError(f"{path} lacks {', '.join(missing)}.")
    if unknown := given.keys() - {*_REQUIRED, *_OPTIONAL, *_OTHERS, *_NOT_IN_THE_FORWARD_PASS}:
        raise InputError(
            f"{path} has settings that upstream's {arch.upper()} lacks: "
            f"{', '.join(sorted(map(str, unknown)))}. If they do not change the forward pass, "
            "remove them from a copy of the file."
        )
    fields: dict[str, Any] = {"arch": arch, "puzzle_width": 0}
    for theirs, ours in (_REQUIRED | _OPTIONAL).items():
        if theirs in given:
            fields[ours] = given["hidden_size" if given[theirs] == "${.hidden_size}" else theirs]
    if arch == "trm":
        fields |= {"H_layers": 0, "prefix": given.get("puzzle_emb_len", 16)}
    fields["mixer"] = "mlp" if given.get("mlp_t") else "attention"
    fields["halting"] = "threshold" if given.get("no_ACT_continue", arch == "trm") else "compare"

    def rows(name: str) -> int | None:
        return tensors[name].shape[0] if name in tensors and tensors[name].shape else None

    fields["vocab"] = rows("embed_tokens.embedding_weight") or rows("lm_head.weight") or 1
    fields["identifiers"] = rows("puzzle_emb.weights") or 1
    # Upstream's runs name no task. One that we wrote does, and so can one of your own.
    fields |= {"task": document["task"]} if "task" in document else {}
    config = Config.checked(fields | {"cells": 81}, path)
    if given is document and arch == "trm":
        _refuse_sudoku_cycles(path, config)
    if config.positions != "learned" and config.mixer != "mlp":
        return Config.checked(fields | {"cells": None}, path)
    length = rows("embed_pos.embedding_weight") or rows("L_level.layers.0.mlp_t.down_proj.weight")
    return Config.checked(fields | {"cells": (length or config.length) - config.first_cell}, path)


def _refuse_sudoku_cycles(path: Path, config: Config) -> None:
    """Refuses upstream's default arch file for weights whose recipe overrides its cycles."""
    if config.L_cycles == _DEFAULT_L_CYCLES and (task := _WITH_OTHER_CYCLES.get(config.task)):
        raise InputError(
            f"{path} is not a run's all_config.yaml, and has upstream's default of L_cycles: "
            f"{_DEFAULT_L_CYCLES}. These weights are for {task}, which upstream trains with "
            "L_cycles: 4, and weights do not show their cycles. Set the number that they were "
            f"trained with in a copy. If that is {_DEFAULT_L_CYCLES}, indent the settings under "
            "a line `arch:`, as in a run's file."
        )


def _architecture(path: Path, name: str) -> str:
    # Both repositories hold an HRM, under different modules; TRM's variants share its class name.
    module, _, given_class = name.partition("@")
    for arch, known in _CLASSES.items():
        modules = ("hrm", "hrm_act_v1") if arch == "hrm" else ("trm",)
        if given_class == known.partition("@")[2] and module.rpartition(".")[2] in modules:
            return arch
    raise InputError(
        f"{path} describes another architecture, {name}. Supported: {', '.join(_CLASSES.values())}."
    )


def write(path: Path, config: Config) -> None:
    """Writes a config that upstream's evaluation can load."""
    arch = {theirs: getattr(config, ours) for theirs, ours in (_REQUIRED | _OPTIONAL).items()}
    arch |= {
        "name": _CLASSES[config.arch],
        "halt_exploration_prob": 0.1,
        "no_ACT_continue": config.halting == "threshold",
        "loss": {"name": "losses@ACTLossHead", "loss_type": "stablemax_cross_entropy"},
    }
    if config.arch == "trm":
        arch |= {"mlp_t": config.mixer == "mlp", "puzzle_emb_len": config.prefix}
    folder = _DATA.get(config.task, _SUDOKU_DATA)
    data = {"data_paths": [folder]} if config.arch == "trm" else {"data_path": folder}
    note = "# Training settings here are upstream's defaults, not a record of this model's run.\n"
    settings = {"arch": arch, "task": config.task, **data, **_TRAINING}
    path.write_text(note + yaml.safe_dump(settings), encoding="utf-8")
