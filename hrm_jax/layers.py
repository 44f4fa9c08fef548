"""The post-norm block that HRM and TRM stack, for one example."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, PRNGKeyArray

from hrm_jax.config import Config
from interventions import Tap

Hidden = Float[Array, "position width"]
Heads = Float[Array, "position head channel"]


def truncated_normal(key: PRNGKeyArray, shape: tuple[int, ...], std: float) -> Float[Array, "..."]:
    """Draws a normal cut at two sigma, rescaled so that the result has deviation `std`."""
    return jax.random.truncated_normal(key, -2, 2, shape) * (std / 0.87962566103423978)


def matrix(rngs: nnx.Rngs, inputs: int, outputs: int) -> nnx.Param:
    """Makes the [inputs, outputs] weight of a linear map."""
    return nnx.Param(truncated_normal(rngs.params(), (inputs, outputs), inputs**-0.5))


def linear(x: Float[Array, "*batch inputs"], weight: nnx.Param) -> Float[Array, "*batch outputs"]:
    """Returns x W, with W cast to the type of x."""
    return x @ weight[...].astype(x.dtype)


def rms_norm(x: Float[Array, "*batch channel"], eps: float) -> Float[Array, "*batch channel"]:
    """Returns x / sqrt(mean(x²) + eps), computed in float32."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps)).astype(x.dtype)


def rope(x: Heads, theta: float) -> Heads:
    """Rotates channel i with channel i + half, by an angle that grows with position."""
    length, _, channels = x.shape
    angle = np.outer(np.arange(length), theta ** (-np.arange(0, channels, 2) / channels))[:, None]
    cos, sin = np.cos(angle).astype(np.float32), np.sin(angle).astype(np.float32)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


class Attention(nnx.Module):
    """Unmasked attention among all positions."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        self.qkv = matrix(rngs, config.width, 3 * config.width)
        self.out = matrix(rngs, config.width, config.width)

    def __call__(self, x: Hidden, tap: Tap) -> Hidden:
        config = self.config
        q, k, v = self._project(x, values_apart=tap.fuses("pattern"))
        if config.positions == "rope":
            q, k = rope(q, config.rope_theta), rope(k, config.rope_theta)
        q, k, v = tap("q", q), tap("k", k), tap("v", v)
        scale = config.head_width**-0.5
        if (z := tap.attention("pattern", q, k, v, scale)) is None:
            # Heads go first, or XLA picks slower layouts on a CPU. Channels stay last, so that a
            # GPU moves the heads in the kernel that rotates them.
            q, k, v = q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1)
            scores = jnp.einsum("hqc,hkc->hqk", q, k, preferred_element_type=jnp.float32)
            pattern = tap("pattern", jax.nn.softmax(scores * scale).astype(x.dtype))
            z = (pattern @ v).swapaxes(0, 1)
        return linear(tap("z", z).reshape(x.shape), self.out)

    def _project(self, x: Hidden, *, values_apart: bool) -> list[Heads]:
        """Returns the queries, keys and values.

        A fused kernel needs the values in an array of their own, and a product of their own
        saves copying them there.
        """
        if values_apart:
            for_qk, for_v = jnp.split(self.qkv[...].astype(x.dtype), [2 * x.shape[1]], axis=1)
            # Without the barrier, XLA would join the two products again.
            parts = [*jnp.split(x @ for_qk, 2, axis=1), jax.lax.optimization_barrier(x) @ for_v]
            return [part.reshape(len(x), self.config.heads, -1) for part in parts]
        joined = linear(x, self.qkv).reshape(len(x), 3, self.config.heads, -1)
        return list(jnp.unstack(joined, axis=1))


class GatedMLP(nnx.Module):
    """(silu(x W_gate) * x W_up) W_down, along the last axis."""

    def __init__(self, config: Config, width: int, rngs: nnx.Rngs) -> None:
        self.gate_up = matrix(rngs, width, 2 * config.neurons(width))
        self.down = matrix(rngs, config.neurons(width), width)

    def __call__(
        self, x: Float[Array, "row channel"], tap: Tap, site: str
    ) -> Float[Array, "row channel"]:
        gate, up = jnp.split(linear(x, self.gate_up), 2, axis=-1)
        return linear(tap(site, jax.nn.silu(gate) * up), self.down)


class Block(nnx.Module):
    """Mixes positions, then channels, normalising after each residual sum."""

    def __init__(self, config: Config, rngs: nnx.Rngs) -> None:
        self.config = config
        if config.mixer == "attention":
            self.attention = Attention(config, rngs)
        else:
            self.mix = GatedMLP(config, config.length, rngs)
        self.mlp = GatedMLP(config, config.width, rngs)

    def __call__(self, x: Hidden, tap: Tap) -> Hidden:
        eps = self.config.norm_eps
        x = tap("resid_pre", x)
        if self.config.mixer == "attention":
            x = rms_norm(x + tap("attn_out", self.attention(x, tap)), eps)
        else:
            # This norm runs along positions too, not along channels.
            x = rms_norm((x + tap("mix_out", self.mix(x.T, tap, "mix_post").T)).T, eps).T
        x = tap("resid_mid", x)
        x = rms_norm(x + tap("mlp_out", self.mlp(x, tap, "mlp_post")), eps)
        return tap("resid_post", x)


class Stack(nnx.Module):
    """Blocks whose weights are stacked on a leading layer axis."""

    def __init__(
        self,
        config: Config,
        layers: int,
        rngs: nnx.Rngs,
        block: Callable[[Config, nnx.Rngs], Any] = Block,
    ) -> None:
        keys = jax.random.split(rngs.params(), layers)
        self.blocks = jax.vmap(lambda key: block(config, nnx.Rngs(key)))(keys)

    def __call__(self, x: Hidden, tap: Tap) -> Hidden:
        return tap.scan("layer", lambda x, block, tap: block(x, tap), x, self.blocks)
