"""Gemma Scope. The first release has no settings, so its path must say what it is for."""

import re
from pathlib import Path

from pydantic import PositiveInt

from analysis.published.description import Description, not_an_autoencoder
from analysis.published.files import Foreign
from analysis.published.hooks import Place
from interventions import InputError

FIRST_WEIGHTS, SECOND_WEIGHTS = "params.npz", "params.safetensors"
_NAMES = {"w_enc": "W_enc", "w_dec": "W_dec"}
_FIRST_RELEASE = re.compile(r"gemma-scope-(2b|9b|27b)-(pt|it)-(res|mlp|att|transcoders)\b")
_SECOND_RELEASE = re.compile(r"gemma-scope-2-(\d+[mb]-(?:pt|it))\b")
_SECOND_FOLDER = re.compile(
    r"/(resid_post|mlp_out|attn_out|transcoder)(?:_all)?/layer_(\d+)_[^/]*$"
)
# Both releases call the concatenated heads the output of attention.
_SITES = {"res": "resid_post", "mlp": "mlp_out", "att": "z", "attn_out": "z"}
_WIDTHS = {"2b": 2304, "9b": 3584, "27b": 4608}


class _Config(Foreign):
    hf_hook_point_in: str
    hf_hook_point_out: str | None = None
    architecture: str = "jump_relu"
    model_name: str | None = None
    width: PositiveInt | None = None
    type: str = "sae"


def describe_first(folder: Path) -> Description:
    """Reads a path such as gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71."""
    path, model, site, factor = folder.as_posix(), None, None, 1.0
    layers = re.findall(r"/layer_(\d+)(?=/|$)", path)
    layer = int(layers[-1]) if layers else None
    if releases := _FIRST_RELEASE.findall(path):
        size, tuning, kind = releases[-1]
        if kind == "transcoders":
            raise not_an_autoencoder("transcoder")
        model, site = f"google/gemma-2-{size}{'-it' * (tuning == 'it')}", _SITES[kind]
    if folder.parent.parent.name == "embedding":
        if not releases:
            raise InputError(
                "It reads an embedding, whose scale depends on the model. Keep it under a folder "
                "with the name of its release, such as gemma-scope-2b-pt-res."
            )
        # It was trained on the embedding before Gemma multiplies that by the root of the width.
        site, layer, factor = "resid_pre", 0, _WIDTHS[size] ** -0.5
    return Description(
        "Gemma Scope",
        FIRST_WEIGHTS,
        "jumprelu",
        model=model,
        place=Place(site, layer),
        names=_NAMES,
        factor=factor,
        bos=True,
    )


def describe_second(folder: Path) -> Description:
    """Reads a folder's config.json or, as some have none, its path."""
    path, hook, place, features = folder.as_posix(), None, Place(), None
    releases = _SECOND_RELEASE.findall(path)
    model = f"google/gemma-3-{releases[-1]}" if releases else None
    if (folder / "config.json").is_file():
        config = _Config.of(folder / "config.json")
        hook, model, features = config.hf_hook_point_in, config.model_name or model, config.width
        if config.type != "sae" or config.hf_hook_point_out not in (None, hook):
            kinds = {"clt": "cross-layer transcoder", "sae": "transcoder"}
            raise not_an_autoencoder(kinds.get(config.type, config.type))
        if config.architecture != "jump_relu":
            raise InputError(f"Its architecture is {config.architecture}. Use a jump_relu one.")
    elif found := _SECOND_FOLDER.search(path):
        if found[1] == "transcoder":
            raise not_an_autoencoder("transcoder")
        place = Place(_SITES.get(found[1], found[1]), int(found[2]))
    return Description(
        "Gemma Scope 2",
        SECOND_WEIGHTS,
        "jumprelu",
        model=model,
        hook=hook,
        place=place,
        names=_NAMES,
        sizes=(None, features),
        bos=True,
    )
