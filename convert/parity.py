"""Compares the Flax port of a checkpoint with PyTorch, one step at a time."""

import importlib.util
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Int

from convert import upstream
from convert.checkpoints import PathLike, load
from convert.sources import locate
from hrm_jax import Carry, Output, Reasoner, sudoku
from hrm_jax.model import Example
from interventions import InputError, Tap

TOLERANCE = 1e-4
_EXAMPLES = 4


class Tokens(NamedTuple):
    """Examples for a model of any task."""

    tokens: Int[np.ndarray, "example cell"]
    identifier: Int[np.ndarray, "example"]


def verify(
    source: PathLike,
    data: Example | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    config: PathLike | None = None,
) -> pd.DataFrame:
    """Returns, for each step, the largest difference in z_H, z_L, logits and q_logits.

    Both sides start every step from PyTorch's carry, in float32: on an unsolved puzzle the
    recurrence amplifies rounding, so whole runs part ways even between two correct ports.
    `ok` says that they are within `state_limit` and `logit_limit`. A limit is 1e-4, or ten
    times the difference between PyTorch in float32 and in float64 if that is more: trained
    logits can be so large that float32 does not resolve 1e-4.

    Args:
        source: Anything that `load` takes. PyTorch reads an upstream file for itself.
        data: By default a few generated Sudoku, or random tokens for another task's model.
        steps: By default the model's own number.
        seed: For the default data.
        config: Upstream's YAML, if it is not beside the weights.
    """
    if importlib.util.find_spec("torch") is None:
        raise InputError("verify needs PyTorch. Install it with `pip install torch`.")
    import torch

    from convert.torch_reasoner import TorchReasoner

    if steps is not None and steps < 1:
        raise InputError(f"steps must be at least 1, not {steps}.")
    path = locate(source)
    model = load(path, config=config)
    data = _default_data(model, seed) if data is None else data
    model.check(data)
    examples = Tokens(np.asarray(data.tokens), np.asarray(data.identifier))
    if path.is_dir():
        tensors = upstream.state_dict(model)
    else:
        stored = torch.load(path, weights_only=True, map_location="cpu")
        tensors = {upstream.unprefixed(k): v.detach().float().numpy() for k, v in stored.items()}
    single = TorchReasoner(model.config, tensors)
    double = TorchReasoner(model.config, tensors, torch.float64)

    rows = []
    with torch.inference_mode(), jax.default_matmul_precision("highest"):
        x = single.embed(*(torch.tensor(array).long() for array in examples))
        states = single.init(x)
        carry = jax.vmap(model.init)(examples)
        for _ in range(steps or model.num_steps):
            carry, output = _step(model, carry, examples)
            wide = double.step(states[0].double(), states[1].double(), x.double())
            states = single.step(*states, x)
            theirs = (*states, *single.readout(states[0]))
            ours = carry._asdict() | output._asdict()
            gaps = dict(zip(ours, map(_gap, ours.values(), theirs), strict=True))
            rounding = list(map(_gap, theirs, (*wide, *double.readout(wide[0]))))
            state, logit = (max(TOLERANCE, 10 * max(r)) for r in (rounding[:2], rounding[2:]))
            ok = all(gap <= (state if n in Carry._fields else logit) for n, gap in gaps.items())
            rows.append({**gaps, "state_limit": state, "logit_limit": logit, "ok": ok})
            carry = Carry(*(jnp.asarray(state.numpy()) for state in states))
    return pd.DataFrame(rows).rename_axis("step")


@jax.jit
def _step(model: Reasoner, carry: Carry, examples: Tokens) -> tuple[Carry, Output]:
    def one(carry: Carry, example: Tokens) -> tuple[Carry, Output]:
        carry = model.step(carry, example, jnp.int32(0), Tap())
        return carry, model.readout(carry, example, Tap())

    return jax.vmap(one)(carry, examples)


def _gap(first: Any, second: Any) -> float:
    return float(np.abs(np.asarray(first) - np.asarray(second)).max())


def _default_data(model: Reasoner, seed: int) -> Example:
    config = model.config
    if config.vocab == sudoku.Puzzles.vocab and config.cells in (None, 81):
        return sudoku.generate(_EXAMPLES, seed=seed)
    rng = np.random.default_rng(seed)
    tokens = rng.integers(config.vocab, size=(_EXAMPLES, config.cells or 81))
    return Tokens(tokens, rng.integers(config.identifiers, size=_EXAMPLES))
