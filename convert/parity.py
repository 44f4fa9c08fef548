"""`verify`: compare the port of a checkpoint with PyTorch."""

import importlib.util

import pandas as pd

from convert.checkpoints import PathLike, load
from convert.sources import locate
from hrm_jax.base import Example
from interventions import InputError
from llm_jax import Decoder


def verify(
    source: PathLike,
    data: Example | None = None,
    *,
    steps: int | None = None,
    length: int | None = None,
    seed: int = 0,
    config: PathLike | None = None,
) -> pd.DataFrame:
    """Returns the largest differences at each step or layer, and whether they are `ok`.

    Both sides start every step from PyTorch's state, in float32, so the first row that is not
    `ok` is where the fault is. A decoder may differ by 1e-4 of a token's root mean square. A
    reasoner may differ by 1e-4, or by ten times the difference between PyTorch in float32 and in
    float64 if that is more: its logits can be so large that float32 does not resolve 1e-4.

    Args:
        source: Anything that `load` takes. PyTorch reads its own formats for itself.
        data: For a reasoner. By default a few generated Sudoku, or random tokens for another task.
        steps: For a reasoner. By default its own number.
        length: For a decoder, how many random tokens to compare on. By default 96.
        seed: For the default data.
        config: An upstream reasoner's YAML, if it is not beside the weights.
    """
    if importlib.util.find_spec("torch") is None:
        raise InputError("verify needs PyTorch. Install it with `pip install torch`.")
    from convert import decoder_parity, reasoner_parity

    path = locate(source)
    if isinstance(model := load(path, config=config), Decoder):
        if data is not None or steps is not None:
            raise InputError("data and steps are for reasoners. A decoder takes length.")
        return decoder_parity.compare(model, path, length, seed)
    if model.config.is_baseline:
        raise InputError(f"{source} is a baseline, not a port, so it has no PyTorch version.")
    if length is not None:
        raise InputError("length is for decoders. A reasoner takes data and steps.")
    return reasoner_parity.compare(model, path, data, steps, seed)
