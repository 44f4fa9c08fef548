"""A decoder that says what each of its parts adds to the residual stream along one direction.

The final norm divides the stream by its size s. With s held at its value in the run, a logit
difference is linear in the stream x: it is x·d / s plus a constant, for a direction d. The stream
is a sum of parts, so x·d is a sum of terms. This file finds the terms; `direct` divides them by s.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from interventions import Tap
from llm_jax.batch import Batch
from llm_jax.config import Config
from llm_jax.looks.watching import Seen, Watching, watched

# The field of each prompt that holds d.
DIRECTION = "direction of the logit difference"
# What the site "block_terms" holds, in order. Only the first layer's `entering` is a term.
BLOCK_TERMS = ("entering", "resid_edit", "attn_bias", "attn_edit", "mlp", "mlp_bias", "mlp_edit")

ByToken = Float[Array, "position"]


class Readout(NamedTuple):
    """The stream and the logits after the prompt, before and after any edits of them."""

    stream: Seen
    logits: Seen


class _Written(NamedTuple):
    """What attention or the MLP adds along the direction. Its three parts sum to `total`."""

    units: Float[Array, "position unit"]
    bias: ByToken
    edit: ByToken
    total: ByToken


class Itemising(Watching):
    """Has sites for the terms of each head, of each neuron, and of the rest of each block."""

    @property
    def derived(self) -> Mapping[str, tuple[str, ...]]:
        """See `Watching`."""
        return ({"linear_terms": ("position", "linear_head")} if self.config.linear else {}) | {
            "head_terms": ("position", "head"),
            "neuron_terms": ("position", "neuron"),
            "block_terms": ("position", "term"),
        }

    def derive(
        self, seen: Mapping[str, Seen], example: Batch, layer: Int[Array, ""], tap: Tap
    ) -> Mapping[str, Array]:
        """Returns the terms of one block."""
        config, weights = self.config, self.block(layer).weights
        direction = example.fields[DIRECTION]
        attention = _written(config, weights, seen, direction, "attn", "z", "o")
        mlp = _written(config, weights, seen, direction, "mlp", "mlp_post", "down")
        stream = [seen[site] for site in ("resid_pre", "resid_mid", "resid_post") if site in seen]
        terms = {
            "entering": _wide(stream[0].before) @ direction,
            "resid_edit": sum(map(_change, stream)) @ direction,
            "attn_bias": attention.bias,
            "attn_edit": attention.edit,
            "mlp": mlp.total,
            "mlp_bias": mlp.bias,
            "mlp_edit": mlp.edit,
        }
        linear = {}
        if own := config.linear:
            units = _written(config, weights, seen, direction, "attn", "linear.z", "linear_o").units
            linear["linear_terms"] = units.reshape(-1, own.heads, own.head_width).sum(-1)
        return linear | {
            "head_terms": attention.units.reshape(-1, config.heads, config.head_width).sum(-1),
            "neuron_terms": mlp.units,
            "block_terms": jnp.stack([terms[name] for name in BLOCK_TERMS], -1),
        }

    def read(self, x: Float[Array, "scored width"], tap: Tap) -> Any:
        """Returns a `Readout`, for `readout_terms`."""
        _, seen = watched(tap, functools.partial(super().read, x))
        return jax.tree.map(lambda y: _wide(y[0]), Readout(seen["readout"], seen["logits"]))


def readout_terms(config: Config, output: Readout, example: Batch) -> dict[str, Float[Array, ""]]:
    """Returns the difference, the final norm's s, and what comes between the last block and them.

    Without a foil, the difference is from the mean logit.
    """
    direction, answer, foil = example.fields[DIRECTION], example.answer, example.foil

    def difference(logits: Float[Array, "token"]) -> Float[Array, ""]:
        other = jnp.where(foil.real[0], logits[foil.tokens[0]], logits.mean())
        return logits[answer.tokens[0]] - other

    return {
        "difference": difference(output.logits.after),
        "unedited_difference": difference(output.logits.before),
        "logits_edit": difference(_change(output.logits)),
        "size": _size(config, output.stream.after),
        "stream": output.stream.after @ direction,
        "readout_edit": _change(output.stream) @ direction,
    }


def pulled_back(
    config: Config, gain: Float[Array, "width"], direction: Float[Array, "*example width"]
) -> Float[Array, "*example width"]:
    """Given a direction after a norm, returns the one before it, leaving out size and bias."""
    kind = config.features.norm
    direction = direction * (1 + _wide(gain) if kind == "rms_plus_one" else _wide(gain))
    return direction - direction.mean(-1, keepdims=True) if kind == "layer" else direction


def _written(
    config: Config,
    weights: Mapping[str, Array],
    seen: Mapping[str, Seen],
    direction: Float[Array, "width"],
    part: str,
    site: str,
    projection: str,
) -> _Written:
    """Splits a part's output among the channels at `site`, which `projection` sends to the stream.

    A norm of the part's own output is held at its size in the run, as the final one is.
    """
    output = seen[f"{part}_out"]
    total, edit = _wide(output.after) @ direction, _change(output) @ direction
    if site not in seen:
        return _Written(jnp.zeros((len(total), 1)), jnp.zeros_like(total), edit, total)
    units, size = _wide(seen[site].after).reshape(len(total), -1), jnp.ones(len(total))
    if raw := seen.get(f"{part}_raw"):
        direction = pulled_back(config, weights[f"{part}_out_norm"], direction)
        size = _size(config, _wide(raw.after))
        edit += _change(raw) @ direction / size
    bias = _wide(weights[f"{projection}_bias"]) @ direction if projection in config.biases else 0
    by_unit = units * (direction @ _wide(weights[projection])) / size[:, None]
    return _Written(by_unit, bias / size, edit, total)


def _size(config: Config, x: Float[Array, "*place width"]) -> Float[Array, "*place"]:
    """Returns what a norm divides by."""
    x = x - x.mean(-1, keepdims=True) if config.features.norm == "layer" else x
    return jnp.sqrt(jnp.mean(x**2, -1) + config.norm_eps)


def _change(seen: Seen) -> Array:
    """Returns what edits added. A fused multiply and subtract would not give 0 for no edit."""
    return jnp.where(seen.after == seen.before, 0, _wide(seen.after) - _wide(seen.before))


def _wide(x: Array) -> Array:
    return x.astype(jnp.float32)
