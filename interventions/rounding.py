"""Division of whole numbers that rounds up. It works on arrays too."""

from typing import Any, TypeVar

Whole = TypeVar("Whole", bound=Any)


def ceil_div(count: Whole, size: Any) -> Whole:
    """Returns how many parts of this size hold `count` items."""
    return (count + size - 1) // size


def round_up(count: Whole, size: Any) -> Whole:
    """Returns the least multiple of `size` that holds `count` items."""
    return ceil_div(count, size) * size
