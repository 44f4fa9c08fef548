"""Zeroing HRM's states in PyTorch, by hand."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onednn
import torch

from convert.torch_reasoner import TorchReasoner
from hrm_jax import sudoku

# The state, 0 for z_H and 1 for z_L, and the steps that it enters as zeros.
Condition = tuple[int, Sequence[int]]


class WithOneDNN(TorchReasoner):
    """The same model, with oneDNN's products."""

    @cached_property
    def _layers(self) -> dict[str, Any]:
        return {name: onednn.linear(x) for name, x in self.weights.items() if "_proj" in name}

    def project(self, name: str, h: torch.Tensor) -> torch.Tensor:
        return self._layers[f"{name}.weight"](h)


@torch.inference_mode()
def sweep(
    model: TorchReasoner,
    conditions: Sequence[Condition],
    batch: int,
    reuse: bool,
    puzzles: sudoku.Puzzles,
) -> np.ndarray:
    """Returns cells wrong, as [puzzle, unedited and then each condition]."""
    wrong, place = [], model.weights["H_init"].device
    for first in range(0, len(puzzles), batch):
        part = puzzles[first : first + batch]
        tokens, identifiers, labels = (
            torch.tensor(x, device=place).long()
            for x in (part.tokens, part.identifier, part.labels)
        )
        x, entering, row = model.embed(tokens, identifiers), [], []
        for state, zeroed in [(0, ()), *conditions]:
            start = zeroed[0] if reuse and zeroed else 0
            states = list(entering[start] if start else (z.contiguous() for z in model.init(x)))
            for step in range(start, model.config.steps):
                if reuse and not zeroed:
                    entering.append(tuple(states))
                if step in zeroed:
                    states[state] = torch.zeros_like(x)
                states = list(model.step(*states, x))
            row.append((model.readout(states[0])[0].argmax(-1) != labels).sum(1))
        wrong.append(torch.stack(row, 1))
    return torch.cat(wrong).cpu().numpy()
