"""Small autoencoders in other libraries' layouts, written without those libraries."""

import json

import numpy as np
import safetensors.numpy

FEATURES = 32


def tensors(width, *extra, features=FEATURES):
    """Returns random weights under SAELens's names. No decoder row has length 1."""
    rng = np.random.default_rng(0)
    shapes = {"W_enc": (width, features), "W_dec": (features, width), "b_dec": (width,)}
    shapes |= dict.fromkeys(extra or ["b_enc"], (features,))
    found = {name: rng.normal(size=shape) * width**-0.5 for name, shape in shapes.items()}
    if "threshold" in found:
        found["threshold"] = np.abs(found["threshold"])
    return {name: x.astype(np.float32) for name, x in found.items()}


def write(folder, weights_file, weights, settings_file=None, settings=None):
    folder.mkdir(parents=True, exist_ok=True)
    if weights_file.endswith(".npz"):
        np.savez(folder / weights_file, **weights)
    else:
        contiguous = {name: np.ascontiguousarray(x) for name, x in weights.items()}
        safetensors.numpy.save_file(contiguous, folder / weights_file)
    if settings_file:
        (folder / settings_file).write_text(json.dumps(settings))
    return folder


def saelens(folder, hook="blocks.1.hook_resid_post", width=24, weights=None, **settings):
    """Writes the flat cfg.json of SAELens 3 to 5."""
    jumps = settings.get("architecture") == "jumprelu"
    weights = weights or tensors(width, *(["b_enc", "threshold"] if jumps else []))
    config = {"d_in": width, "d_sae": FEATURES, "dtype": "float32", "hook_name": hook} | settings
    return write(folder, "sae_weights.safetensors", weights, "cfg.json", config)


def sparsify(folder, width=24, model=None, **settings):
    own = tensors(width)
    own |= {"encoder.weight": own.pop("W_enc").T, "encoder.bias": own.pop("b_enc")}
    config = {"d_in": width, "num_latents": FEATURES, "k": 4} | settings
    write(folder, "sae.safetensors", own, "cfg.json", config)
    if model:
        (folder.parent / "config.json").write_text(json.dumps({"model": model}))
    return folder


def gemma_scope(folder, width=24):
    return write(folder, "params.npz", tensors(width, "b_enc", "threshold"))


def gemma_scope_2(folder, hook=None, width=24, **settings):
    own = {name.lower(): x for name, x in tensors(width, "b_enc", "threshold").items()}
    config = {"hf_hook_point_in": hook, "hf_hook_point_out": hook, "width": FEATURES, "type": "sae"}
    config |= {"architecture": "jump_relu", "model_name": "google/gemma-3-270m-pt"} | settings
    return write(folder, "params.safetensors", own, hook and "config.json", config)
