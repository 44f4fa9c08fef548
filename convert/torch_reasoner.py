"""HRM and TRM in plain PyTorch, straight from upstream's tensors: the port's reference.

It shares nothing with the Flax model but the `Config`. It needs torch.
"""

from collections.abc import Mapping

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from hrm_jax import Config

States = Float[Tensor, "batch position width"]


class TorchReasoner:
    """Runs a batch, one step at a time."""

    def __init__(
        self,
        config: Config,
        tensors: Mapping[str, np.ndarray],
        dtype: torch.dtype = torch.float32,
        device: str = "cpu",
    ) -> None:
        self.config = config
        self.weights = {
            name: torch.from_numpy(np.array(tensor, np.float32, order="C")).to(device, dtype)
            for name, tensor in tensors.items()
        }
        self._rotations: dict[int, tuple[Tensor, Tensor]] = {}

    def embed(self, tokens: Int[Tensor, "batch cell"], identifiers: Int[Tensor, "batch"]) -> States:
        """Returns the input that every step injects."""
        config, weights = self.config, self.weights
        x = weights["embed_tokens.embedding_weight"][tokens]
        if config.puzzle_width:
            prefix = x.new_zeros(len(x), config.first_cell * config.width)
            prefix[:, : config.puzzle_width] = weights["puzzle_emb.weights"][identifiers]
            x = torch.cat([prefix.view(len(x), -1, config.width), x], dim=1)
        if config.positions == "learned":
            x = (x + weights["embed_pos.embedding_weight"]) * 0.707106781
        return x * config.width**0.5

    def init(self, x: States) -> tuple[States, States]:
        """Returns z_H and z_L before the first step."""
        return self.weights["H_init"].expand_as(x), self.weights["L_init"].expand_as(x)

    def step(self, z_H: States, z_L: States, x: States) -> tuple[States, States]:
        """Returns z_H and z_L after one more step."""
        for _ in range(self.config.H_cycles):
            injection = z_H + x
            for _ in range(self.config.L_cycles):
                z_L = self.stack("L", z_L + injection)
            z_H = self.stack("H" if self.config.arch == "hrm" else "L", z_H + z_L)
        return z_H, z_L

    def readout(
        self, z_H: States
    ) -> tuple[Float[Tensor, "batch cell token"], Float[Tensor, "batch 2"]]:
        """Returns the logits, and the halting head's."""
        weights = self.weights
        logits = functional.linear(z_H[:, self.config.first_cell :], weights["lm_head.weight"])
        return logits, functional.linear(
            z_H[:, 0], weights["q_head.weight"], weights["q_head.bias"]
        )

    def stack(self, level: str, h: States) -> States:
        """Runs the layers of the "H" or the "L" stack."""
        for layer in range(self.config.H_layers if level == "H" else self.config.L_layers):
            name = f"{level}_level.layers.{layer}"
            if self.config.mixer == "mlp":
                h = self._norm(h.mT + self._mlp(f"{name}.mlp_t", h.mT)).mT
            else:
                h = self._norm(h + self._attention(f"{name}.self_attn", h))
            h = self._norm(h + self._mlp(f"{name}.mlp", h))
        return h

    def project(self, name: str, h: Tensor) -> Tensor:
        """Applies one of a block's linear layers."""
        return functional.linear(h, self.weights[f"{name}.weight"])

    def _norm(self, h: Tensor) -> Tensor:
        return functional.rms_norm(h, h.shape[-1:], eps=self.config.norm_eps)

    def _mlp(self, name: str, h: Tensor) -> Tensor:
        gate, up = self.project(f"{name}.gate_up_proj", h).chunk(2, -1)
        return self.project(f"{name}.down_proj", functional.silu(gate) * up)

    def _attention(self, name: str, h: States) -> States:
        qkv = self.project(f"{name}.qkv_proj", h)
        q, k, v = qkv.unflatten(-1, (3, self.config.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.config.positions == "rope":
            q, k = self._rotate(q), self._rotate(k)
        z = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return self.project(f"{name}.o_proj", z)

    def _rotate(self, x: Float[Tensor, "batch head position channel"]) -> Tensor:
        length, channels = x.shape[-2:]
        if length not in self._rotations:
            exponents = (
                torch.arange(0, channels, 2, dtype=torch.promote_types(x.dtype, torch.float32))
                / channels
            )
            speeds = self.config.rope_theta**-exponents
            angles = torch.arange(length)[:, None] * speeds.repeat(2)
            self._rotations[length] = angles.cos().to(x), angles.sin().to(x)
        cos, sin = self._rotations[length]
        first, second = x.chunk(2, -1)
        return x * cos + torch.cat([-second, first], -1) * sin
