"""Turns any library's tensors into those of `Autoencoder`, by identities that change no feature."""

import numpy as np

from analysis.published.description import Description
from interventions import InputError

_PER_FEATURE = {
    "standard": ("b_enc",),
    "topk": ("b_enc",),
    "jumprelu": ("b_enc", "threshold"),
    "gated": ("b_gate", "b_mag", "r_mag"),
}


def folded(
    tensors: dict[str, np.ndarray], description: Description, factor: float
) -> dict[str, np.ndarray]:
    """Returns the arrays of an `Autoencoder` that reads x as the file's reads `factor` times x."""
    tensors = _checked(tensors, description)
    encoder, decoder, bias = tensors["W_enc"], tensors["W_dec"], tensors["b_dec"]
    arrays = {}
    if description.kind == "gated":
        # With g > 0, x W + b_gate > 0 is the same as g x W + b_mag > b_mag - g b_gate.
        gain = np.exp(tensors["r_mag"])
        encoder, encoder_bias = encoder * gain, tensors["b_mag"]
        arrays["threshold"] = encoder_bias - gain * tensors["b_gate"]
    else:
        encoder_bias = tensors["b_enc"]
    if description.kind == "jumprelu":
        arrays["threshold"] = tensors["threshold"]
    if description.by_decoder_norm:
        lengths = np.linalg.norm(decoder, axis=1)
        encoder, encoder_bias = encoder * lengths, encoder_bias * lengths
        decoder = decoder / np.where(lengths > 0, lengths, 1)[:, None]
    if factor != 1:
        encoder, decoder, bias = encoder * factor, decoder / factor, bias / factor
    if description.subtracts_bias:
        arrays["centre"] = bias
    else:
        arrays |= {"centre": np.zeros_like(bias), "decoder_bias": bias}
    return arrays | {"encoder": encoder, "encoder_bias": encoder_bias, "decoder": decoder}


def _checked(stored: dict[str, np.ndarray], description: Description) -> dict[str, np.ndarray]:
    """Returns the tensors as SAELens names and shapes them, or says all that is wrong with them."""
    tensors = {
        description.names.get(name, name): x.T if name in description.transposed else x
        for name, x in stored.items()
    }
    # Some versions of SAELens stored this although it did nothing.
    if "scaling_factor" in tensors and np.allclose(tensors["scaling_factor"], 1):
        del tensors["scaling_factor"]
    found = tensors["W_enc"].shape if np.ndim(tensors.get("W_enc", 0)) == 2 else (0, 0)
    width, features = (said or size for said, size in zip(description.sizes, found, strict=True))
    shapes = {"W_enc": (width, features), "W_dec": (features, width), "b_dec": (width,)}
    shapes |= dict.fromkeys(_PER_FEATURE[description.kind], (features,))
    faults = [f"it lacks {name}" for name in shapes if name not in tensors]
    faults += [f"{name} would go unused" for name in tensors if name not in shapes]
    faults += [
        f"{name} has shape {x.shape}, not {shapes[name]}"
        for name, x in tensors.items()
        if name in shapes and x.shape != shapes[name]
    ]
    if (k := description.k) and (k > features or (description.grouped and features % k)):
        faults.append(f"k = {k} does not suit {features} features")
    if faults:
        raise InputError(
            f"{description.weights} is not the {description.kind} autoencoder that its folder "
            f"describes: {'; '.join(faults)}. Use the settings and weights of one download."
        )
    return tensors
