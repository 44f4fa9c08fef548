"""Rotary position embeddings, and the ways of stretching them over longer contexts."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from llm_jax.config import Rope


def frequencies(rope: Rope, width: int) -> Float[np.ndarray, "pair"]:
    """Returns the angle that each pair of channels turns by from one position to the next."""
    # In float32, as in transformers: a more exact frequency would drift from it along a prompt.
    plain = 1 / np.float32(rope.rope_theta) ** (np.arange(0, width, 2, dtype=np.float32) / width)
    context = rope.original_max_position_embeddings
    match rope.rope_type:
        case "default":
            return plain
        case "proportional":
            is_turning = np.arange(len(plain)) < int(rope.turning_share * width // 2)
            return (is_turning * plain / rope.factor).astype(np.float32)
        case "linear":
            slowed = np.ones_like(plain)
        case "llama3":
            turns, span = (
                context * plain / (2 * math.pi),
                rope.high_freq_factor - rope.low_freq_factor,
            )
            slowed = 1 - np.clip((turns - rope.low_freq_factor) / span, 0, 1)
        case "yarn":
            low, high = (
                width * math.log(context / (2 * math.pi * turns)) / (2 * math.log(rope.rope_theta))
                for turns in (rope.beta_fast, rope.beta_slow)
            )
            if rope.truncate:
                low, high = math.floor(low), math.ceil(high)
            low, high = max(low, 0), min(high, width - 1)
            slowed = np.clip((np.arange(len(plain)) - low) / (high - low or 0.001), 0, 1)
    return (slowed * plain / rope.factor + (1 - slowed) * plain).astype(np.float32)


def amplitude(rope: Rope) -> float:
    """Returns what the cosines and sines are multiplied by. It is 1 except under YaRN."""

    def gain(scale: float) -> float:
        return 1 + 0.1 * scale * math.log(max(rope.factor, 1))

    if rope.rope_type != "yarn":
        return 1.0
    if rope.attention_factor:
        return rope.attention_factor
    if rope.mscale and rope.mscale_all_dim:
        return gain(rope.mscale) / gain(rope.mscale_all_dim)
    return gain(1)


def rotate(
    x: Float[Array, "position head channel"],
    places: Int[Array, "position"],
    frequency: Float[Array, "pair"],
    gain: Float[Array, ""],
) -> Float[Array, "position head channel"]:
    """Turns channel j with channel j + pairs, by angles found in float32. Any others stay."""
    if (turned := 2 * len(frequency)) < x.shape[-1]:
        first = rotate(x[..., :turned], places, frequency, gain)
        return jnp.concatenate([first, x[..., turned:]], axis=-1)
    angles = places[:, None, None].astype(jnp.float32) * frequency
    cos, sin = ((gain * wave(angles)).astype(x.dtype) for wave in (jnp.cos, jnp.sin))
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)
