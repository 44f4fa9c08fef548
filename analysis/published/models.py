"""What is known of a language model: from the model itself, or from the name that a file gives it.

A published autoencoder carries no fingerprint of weights, so these facts are all that can show it
to be for another model.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from interventions.extend import hub_ids

# The parts of an architecture that decide what a file's hook holds, as a message names them.
TRAITS = {
    "layer_norm": "LayerNorm",
    "norms_outputs": "a norm after attention and after the MLP",
    "scales_embedding": "a scaled embedding",
    "learned_positions": "a position embedding",
    "value_bias": "a bias in its values",
}
# How names spell each family, and its traits. The first match counts.
_FAMILIES = {
    r"gpt-?2\b": ("gpt2", {"layer_norm", "learned_positions", "value_bias"}),
    r"pythia|neox": ("gpt_neox", {"layer_norm", "value_bias"}),
    r"gemma-?3\b": ("gemma3", {"norms_outputs", "scales_embedding"}),
    r"gemma-?2\b": ("gemma2", {"norms_outputs", "scales_embedding"}),
    r"gemma-(1\.1-)?[27]b": ("gemma", {"scales_embedding"}),
    r"qwen-?3\b": ("qwen3", set()),
    r"qwen-?(1\.5|2)\b": ("qwen2", {"value_bias"}),
    r"llama|smollm": ("llama", set()),
}
_RELEASED = re.compile(
    r"(distil)?gpt2(-(medium|large|xl))?|(pythia|llama|smollm|qwen|gemma)\S*-[\d.]+[mb](-\S+)?"
)


class Facts(NamedTuple):
    """A decoder, as far as a published autoencoder can be checked against it.

    Attributes:
        name: None if its folder does not tell.
        widths: The values that one site has for a token: in all, and along its last axis.
    """

    name: str | None
    family: str
    traits: frozenset[str]
    layers: int
    widths: tuple[int, int]


def facts_of(model: Any, axes: tuple[str, ...] = ()) -> Facts | None:
    """Returns the facts of a decoder and its site with these axes; None for any other model."""
    config: Any = getattr(model, "config", None)
    if not (features := getattr(config, "features", None)) or not hasattr(config, "family"):
        return None
    traits = {
        "layer_norm": features.norm == "layer",
        "norms_outputs": features.norms_outputs,
        "scales_embedding": features.scales_embedding,
        "learned_positions": features.positions == "learned",
        "value_bias": "v" in config.biases,
    }
    sizes = {"width": config.width, "neuron": config.neurons, "channel": config.head_width}
    last = sizes.get(axes[-1], 0) if axes else 0
    heads = config.heads if "head" in axes else config.kv_heads if "kv_head" in axes else 1
    folder = model.vocabulary.folder
    return Facts(
        _name_of(folder) if folder else None,
        config.family,
        frozenset(name for name, has in traits.items() if has),
        config.layers,
        (heads * last, last),
    )


def canonical(name: str) -> str:
    """Returns one spelling for the names that the hub and TransformerLens give a model."""
    path, at, revision = name.lower().partition("@")
    short = path.rstrip("/").rpartition("/")[2].replace("gemma-v3", "gemma-3")
    short = re.sub(r"^meta-|-(pt|hf)$|(?<=gpt2)-small$", "", short)
    return short + (at + revision if revision != "main" else "")


def family_named(name: str | None) -> tuple[str, set[str]] | None:
    """Returns the family that a model's name points to, and that family's traits."""
    short = canonical(name or "")
    return next((found for spelt, found in _FAMILIES.items() if re.search(spelt, short)), None)


class Traits:
    """Answers a reader's questions about the model, and notes the answers, to check them later."""

    def __init__(self, name: str | None, facts: Facts | None) -> None:
        named = family_named(name)
        self._known = facts.traits if facts else named[1] if named else None
        self._answers: dict[str, bool] = {}

    def has(self, trait: str, *, if_unknown: bool = False) -> bool:
        """Says whether the model has one of `TRAITS`."""
        answer = if_unknown if self._known is None else trait in self._known
        return self._answers.setdefault(trait, answer)

    @property
    def assumed(self) -> Mapping[str, bool]:
        """The answers so far."""
        return self._answers


def _name_of(folder: Path) -> str | None:
    """Returns a model's hub id, or the name of a release that its folder or its config has."""
    if cached := hub_ids.of_cached(folder):
        return cached
    try:
        saved_from = json.loads((folder / "config.json").read_bytes()).get("_name_or_path")
    except (OSError, ValueError):
        saved_from = None
    names = (folder.name, str(saved_from))
    return next((name for name in names if _RELEASED.fullmatch(canonical(name))), None)
