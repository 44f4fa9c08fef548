"""A sequence that makes its items on demand, so that a huge grid takes no more memory."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")
# The items of a grid up to this size are made only once.
_HELD = 16_384


class Lazy(Sequence[Item]):
    """`make(index)` for each index below `count()`. The latest items are kept."""

    def __init__(self, count: Callable[[], int], make: Callable[[int], Item]) -> None:
        self._count, self._make = count, functools.lru_cache(_HELD)(make)

    def __len__(self) -> int:
        return self._count()

    def __getitem__(self, index: Any) -> Any:
        return self._make(range(len(self))[index])

    def __iter__(self) -> Iterator[Item]:
        # The inherited one would take an IndexError inside `make` for the end.
        return map(self._make, itertools.takewhile(lambda n: n < len(self), itertools.count()))
