"""Finds our site for a hook of TransformerLens, or for a module of transformers."""

import re
from typing import NamedTuple

from analysis.published.models import Traits
from interventions import InputError

_BLOCK = re.compile(
    r"(blocks|((model|language_model|gpt_neox|transformer)\.)*(layers|h))\.(?P<layer>\d+)"
    r"(\.(?P<part>.+))?"
)
_SITES = {
    "hook_resid_pre": "resid_pre",
    "hook_in": "resid_pre",
    "hook_resid_mid": "resid_mid",
    "hook_resid_post": "resid_post",
    "hook_out": "resid_post",
    "": "resid_post",
    "attn.hook_z": "z",
    "self_attn.o_proj.input": "z",
    "hook_attn_out": "attn_out",
    "mlp.hook_post": "mlp_post",
    "mlp.down_proj.input": "mlp_post",
    "hook_mlp_out": "mlp_out",
    "post_feedforward_layernorm": "mlp_out",
}
# A module's own output comes before the norm that Gemma 2 and 3 put after it.
_MODULES = {
    "attn": r"(self_attn|attn|attention)(\.(o_proj|c_proj|dense|hook_out))?",
    "mlp": r"mlp(\.(down_proj|c_proj|dense_4h_to_h|hook_out))?",
}
_EMBEDDING = re.compile(r"hook_embed|(\w+\.)*(embed_tokens|embed_in|wte)")


class Place(NamedTuple):
    """One of our sites, and a layer. A file may leave out either."""

    site: str | None = None
    layer: int | None = None


def is_a_hook(name: str) -> bool:
    """Says whether a name is that of a part of a decoder, whether or not we have its site."""
    return bool(_BLOCK.fullmatch(name) or _EMBEDDING.fullmatch(name))


def place_of(hook: str, traits: Traits) -> Place:
    """Returns where a hook's values are here, or refuses one that no site equals."""
    if _EMBEDDING.fullmatch(hook):
        if traits.has("learned_positions"):
            raise InputError(
                f"It reads {hook}, the embedding before positions are added, and no site holds "
                "that. Use an autoencoder of blocks.0.hook_resid_pre."
            )
        if traits.has("scales_embedding"):
            raise InputError(
                f"It reads {hook}, which Gemma scales in some versions of its libraries and not "
                "in others. Use an autoencoder of blocks.0.hook_resid_pre."
            )
        return Place("resid_pre", 0)
    if block := _BLOCK.fullmatch(hook):
        part, layer = re.sub(r"(^|\.)output$", "", block["part"] or ""), int(block["layer"])
        if part in _SITES:
            return Place(_SITES[part], layer)
        for module, spelt in _MODULES.items():
            if re.fullmatch(spelt, part):
                return Place(f"{module}_{'raw' if traits.has('norms_outputs') else 'out'}", layer)
    raise InputError(
        f"It reads {hook!r}, which is none of our sites. Use an autoencoder of the residual, of "
        "z, of the MLP's neurons, or of what attention or the MLP adds."
    )
