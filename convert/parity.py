"""`verify`: compare the port of a checkpoint with PyTorch."""

import importlib.util

import pandas as pd

from convert.checkpoints import PathLike, load
from convert.sources import locate
from hrm_jax.base import Example
from interventions import InputError
from interventions.extend import check_number
from llm_jax import Decoder
from llm_jax.config import DType


def verify(
    source: PathLike,
    data: Example | None = None,
    *,
    steps: int | None = None,
    length: int | None = None,
    seed: int = 0,
    dtype: DType = "float32",
    config: PathLike | None = None,
) -> pd.DataFrame:
    """Returns how far the port is from PyTorch in float64 at each step or layer, and if `ok`.

    PyTorch also runs in `dtype`, and its own distance from float64 sets the limit: ten times that
    in float32, and four times in 16 bits. Every run starts each step from that run's state, so
    the first row that is not `ok` is where the fault is. A limit is NaN where PyTorch overflows.

    Args:
        source: Anything that `load` takes. PyTorch reads its own formats for itself.
        data: For a reasoner. By default a few generated Sudoku, or random tokens for another task.
        steps: For a reasoner. By default its own number.
        length: For a decoder, how many random tokens to compare on. By default 96.
        seed: For the default data.
        dtype: The type to compute in, as for `load`. Small faults show only in float32.
        config: An upstream reasoner's YAML, if it is not beside the weights.
    """
    if importlib.util.find_spec("torch") is None:
        raise InputError("verify needs PyTorch. Install it with `pip install torch`.")
    from convert import decoder_parity, reasoner_parity

    check_number("seed", seed, 0, 2**32 - 1)
    path = locate(source)
    if isinstance(model := load(path, dtype=dtype, config=config), Decoder):
        if data is not None or steps is not None:
            raise InputError("data and steps are for reasoners. A decoder takes length.")
        return decoder_parity.compare(model, path, length, seed)
    if model.config.is_baseline:
        raise InputError(f"{source} is a baseline, not a port, so it has no PyTorch version.")
    if length is not None:
        raise InputError("length is for decoders. A reasoner takes data and steps.")
    return reasoner_parity.compare(model, path, data, steps, seed)
