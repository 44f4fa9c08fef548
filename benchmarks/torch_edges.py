"""EAP and EAP-IG for GPT-2 in plain PyTorch, as one would write them by hand for speed.

Each head's query, key and value has an input of its own. A batch has no padding, only the last
position is unembedded, and the gradients are averaged before their one product with the changes.
"""

from collections.abc import Callable
from typing import Any

import onednn
import torch
import transformers
from torch import Tensor
from torch.nn import functional


class _Frozen(torch.autograd.Function):
    """A linear layer that is not trained, with a function for each direction."""

    @staticmethod
    def forward(context: Any, x: Tensor, there: Any, back: Any) -> Tensor:
        context.back = back
        return there(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.back(gradient.contiguous()), None, None


def _through_onednn(layer: Any) -> Callable[[Tensor], Tensor]:
    there, back = (
        onednn.linear(layer.weight.T.contiguous(), layer.bias),
        onednn.linear(layer.weight),
    )
    return lambda x: _Frozen.apply(x, there, back)


class SplitGpt2:
    """GPT-2 with its receivers apart."""

    def __init__(self, source: str, with_onednn: bool) -> None:
        self.model = transformers.AutoModel.from_pretrained(source).eval().requires_grad_(False)
        self.heads = self.model.config.n_head
        for block in self.model.h if with_onednn else ():
            for layer in (block.attn.c_proj, block.mlp.c_fc, block.mlp.c_proj):
                layer.forward = _through_onednn(layer)

    def scores(self, pairs: list[dict[str, Any]], points: int) -> list[Tensor]:
        """Returns the summed scores into each group of receivers, as [receiver, sender]."""
        clean, corrupt, answers, foils = (
            torch.tensor([pair[name] for pair in pairs])
            for name in ("clean", "corrupt", "answer", "foil")
        )
        places = self.model.wpe.weight[: clean.shape[1]]
        own, other = (self.model.wte(tokens) + places for tokens in (clean, corrupt))
        direction = self.model.wte(answers) - self.model.wte(foils)
        with torch.no_grad():
            changes = self._run(other, keep=True)[2]
        sums: list[Any] = []
        for point in range(1, points + 1):
            x = torch.lerp(other, own, point / points).requires_grad_()
            last, inputs, sent = self._run(x, keep=point == points)
            gradients = torch.autograd.grad((last * direction).sum(), inputs)
            sums = [a.add_(b) for a, b in zip(sums, gradients, strict=True)] if sums else gradients
        changes = (changes - sent).flatten(1)
        found = []
        for number, gradient in enumerate(sums):
            layer, is_mlp = divmod(number, 2)
            earlier = 1 + layer * (self.heads + 1) + is_mlp * self.heads
            found.append(gradient.reshape(-1, changes.shape[1]) @ changes[:earlier].T / points)
        return [*found[:-1], found[-1][0]]

    def _run(self, x: Tensor, keep: bool) -> tuple[Tensor, list[Tensor], Any]:
        """Returns the last position after the final norm, each input, and each sender's output."""
        inputs, sent, (batch, length, width) = [], [x.detach()[None]], x.shape
        for block in self.model.h:
            attention, count = block.attn, 3 * self.heads if x.requires_grad else 1
            inputs.append(apart := x.expand(count, -1, -1, -1))
            normed = block.ln_1(apart)
            if x.requires_grad:
                weights = attention.c_attn.weight.view(width, count, -1).transpose(0, 1)
                biases = attention.c_attn.bias.view(count, 1, -1)
                qkv = torch.baddbmm(biases, normed.flatten(1, 2), weights)
            else:
                qkv = (
                    attention.c_attn(normed[0])
                    .view(batch * length, 3 * self.heads, -1)
                    .transpose(0, 1)
                )
            q, k, v = qkv.reshape(3, self.heads, batch, length, -1)
            z = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + attention.c_proj(z.permute(1, 2, 0, 3).flatten(2))
            inputs.append(own := x.view_as(x))
            x = x + (added := block.mlp(block.ln_2(own)))
            if keep:
                by_head = z.detach().flatten(1, 2) @ attention.c_proj.weight.view(
                    self.heads, -1, width
                )
                sent += [by_head.view(self.heads, *x.shape), added.detach()[None]]
        return self.model.ln_f(x[:, -1]), [*inputs, x], torch.cat(sent) if keep else None
