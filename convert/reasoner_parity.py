"""Compares the Flax port of a reasoner with PyTorch, one step at a time."""

from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import torch
from jaxtyping import Int

from convert import upstream
from convert.limits import limit
from convert.torch_reasoner import TorchReasoner
from hrm_jax import Carry, Output, Reasoner, sudoku
from hrm_jax.base import Example
from interventions import InputError, Tap

_LEAST_LIMIT = 1e-4
_EXAMPLES = 4


class Tokens(NamedTuple):
    """Examples for a model of any task."""

    tokens: Int[np.ndarray, "example cell"]
    identifier: Int[np.ndarray, "example"]


def compare(
    model: Reasoner, path: Path, data: Example | None, steps: int | None, seed: int
) -> pd.DataFrame:
    """Returns, for each step, how far z_H, z_L, logits and q_logits are from float64."""
    if steps is not None and steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}.")
    data = _default_data(model, seed) if data is None else data
    model.check(data)
    examples = Tokens(np.asarray(data.tokens), np.asarray(data.identifier))
    if path.is_dir():
        tensors = upstream.state_dict(model)
    else:
        stored = torch.load(path, weights_only=True, map_location="cpu")
        tensors = {upstream.unprefixed(k): v.detach().float().numpy() for k, v in stored.items()}
    dtype = model.config.dtype
    # Both use the same rounded weights, so they differ only by the arithmetic.
    tensors = {name: tensor.astype(dtype) for name, tensor in tensors.items()}
    rounded = TorchReasoner(model.config, tensors, getattr(torch, dtype))
    exact = TorchReasoner(model.config, tensors, torch.float64)

    rows = []
    with torch.inference_mode(), jax.default_matmul_precision("highest"):
        inputs = [torch.tensor(array).long() for array in examples]
        x, exact_x = rounded.embed(*inputs), exact.embed(*inputs)
        states = rounded.init(x)
        carry = jax.vmap(model.init)(examples)
        for _ in range(steps or model.num_steps):
            carry, output = _step(model, carry, examples)
            wide = exact.step(states[0].double(), states[1].double(), exact_x)
            states = rounded.step(*states, x)
            truth = [each.numpy() for each in (*wide, *exact.readout(wide[0]))]
            theirs = [each.double().numpy() for each in (*states, *rounded.readout(states[0]))]
            ours = carry._asdict() | output._asdict()
            gaps = dict(zip(ours, map(_gap, ours.values(), truth), strict=True))
            rounding = np.array(list(map(_gap, theirs, truth)))
            state, logit = (limit(r.max(), dtype, _LEAST_LIMIT) for r in np.split(rounding, 2))
            ok = all(gap <= (state if n in Carry._fields else logit) for n, gap in gaps.items())
            rows.append({**gaps, "state_limit": state, "logit_limit": logit, "ok": ok})
            carry = Carry(*(jnp.asarray(state, dtype) for state in theirs[:2]))
    return pd.DataFrame(rows).rename_axis("step")


@jax.jit
def _step(model: Reasoner, carry: Carry, examples: Tokens) -> tuple[Carry, Output]:
    def one(carry: Carry, example: Tokens) -> tuple[Carry, Output]:
        carry = model.step(carry, example, jnp.int32(0), Tap())
        return carry, model.readout(carry, example, Tap())

    return jax.vmap(one)(carry, examples)


def _gap(first: Any, second: np.ndarray) -> float:
    return float(np.abs(np.asarray(first, float) - second).max())


def _default_data(model: Reasoner, seed: int) -> Example:
    config = model.config
    if config.task == "sudoku" and config.cells in (None, 81):
        return sudoku.generate(_EXAMPLES, seed=seed)
    rng = np.random.default_rng(seed)
    tokens = rng.integers(config.vocab, size=(_EXAMPLES, config.cells or 81))
    return Tokens(tokens, rng.integers(config.identifiers, size=_EXAMPLES))
