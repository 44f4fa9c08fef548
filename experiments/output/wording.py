"""How reports write numbers and their intervals."""

import math

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from analysis import statistics
from analysis.statistics import PERCENT, POINTS, Range

NONE = "\N{EN DASH}"


def number(value: float | None, digits: int = 1, signed: bool = True) -> str:
    """Writes one figure, or a dash for none."""
    if value is None or math.isnan(value):
        return NONE
    return format(value, fixed(digits, signed))


def fixed(digits: int, signed: bool) -> str:
    """Returns the format of a figure with so many decimals, which never shows -0."""
    return f"{'+' if signed else ''}z.{digits}f"


def interval(low: float, high: float, form: str) -> str:
    """Writes an interval like `[-4.5, -2.8]`, or returns "" if there is none."""
    return "" if math.isnan(low) else f"[{low:{form}}, {high:{form}}]"


def estimate(
    mean: float, low: float, high: float, form: str, *, reason: str = "", unit: str = ""
) -> str:
    """Writes a mean like `-3.6 [-4.5, -2.8]`. Without an interval, any reason stands in its place.

    `form` is a format of floats, such as that of `fixed`.
    """
    if math.isnan(mean):
        return reason or NONE
    bounds = interval(low, high, form) or (f"({reason})" if reason else "")
    return f"{mean:{form}}{unit} {bounds}".strip()


def with_interval(
    rows: pd.DataFrame, of: str, *, scale: float = 100, digits: int = 1, unit: str = ""
) -> list[str]:
    """Writes the "mean" or the "change" in each row of a summary."""
    columns = ["mean", "low", "high"] if of == "mean" else ["change", "change_low", "change_high"]
    form = fixed(digits, signed=of == "change")
    figures = scale * rows[columns].to_numpy(float)
    return [
        estimate(mean, low, high, form, reason=reason, unit=unit)
        for (mean, low, high), reason in zip(figures, rows.reason, strict=True)
    ]


def shown(values: ArrayLike, digits: int = 1, within: Range = POINTS, unit: str = "") -> str:
    """Writes the mean of a value for each example. Booleans give a percentage.

    `within` is the range of the values. One that is symmetric about 0 shows their sign.
    """
    array = np.asarray(values)
    if not array.size:
        return "no examples"
    if array.dtype == bool:
        array, within = 100.0 * array, PERCENT
    if not np.isfinite(array).all():
        return "not defined"
    found, reason = statistics.estimate_mean(array, within, statistics.ERROR_RATE)
    mean, low, high = map(float, found)
    form = fixed(digits, signed=within[0] == -within[1])
    return estimate(mean, low, high, form, reason=str(reason), unit=unit)
