"""How far a sound port may lie from float64, given how far PyTorch does in the same type."""

import numpy as np

# In float32 the order of each sum decides the error, and two libraries differ severalfold. In 16
# bits it comes from rounding the results, which they do at nearly the same places.
_MARGINS = {"float32": 10, "bfloat16": 4, "float16": 4}


def limit(rounding: float, dtype: str, least: float) -> float:
    """Returns a multiple of PyTorch's error, and at least `least`. NaN if PyTorch overflowed."""
    return max(least, _MARGINS[dtype] * rounding) if np.isfinite(rounding) else np.nan
