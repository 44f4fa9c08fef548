"""Matrix products through oneDNN, which on some CPUs is much faster than PyTorch's default."""

from collections.abc import Callable

import torch
from torch import Tensor


def linear(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """Returns x Wᵀ + b with W packed once, as `torch.compile` does for frozen weights."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach())
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


def use_in(model: torch.nn.Module) -> None:
    """Makes every linear layer of a model use it. Hooks on them still run."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.forward = linear(module.weight, module.bias)
