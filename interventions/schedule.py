"""Decides how many lanes a chunk has, and which example and condition each one runs."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
import psutil
from jaxtyping import Int, PyTree

from interventions.errors import InputError
from interventions.plan import UNEDITED, Plan

# More lanes than this spill a CPU's caches. An accelerator needs many more to stay busy.
_LANES_ON_CPU, _LANES_ON_ACCELERATOR = 8, 256


class Chunk(NamedTuple):
    """One call of the program: each lane's condition, and the first step that any edits."""

    conditions: Int[np.ndarray, "lane"]
    start: int


class Block(NamedTuple):
    """Some examples, repeated to fill the lanes. Each copy takes its share of the conditions."""

    first: int
    size: int
    lanes: int

    @property
    def examples(self) -> Int[np.ndarray, "lane"]:
        """The example in each lane."""
        return self.first + np.arange(self.lanes) % self.size

    def chunks(self, plan: Plan) -> Iterator[Chunk]:
        """Deals out the conditions. Lanes that are left over run unedited."""
        copies = self.lanes // self.size
        for first in range(0, len(plan.order), copies):
            dealt = plan.order[first : first + copies]
            conditions = np.full(self.lanes, UNEDITED)
            conditions[: len(dealt) * self.size] = np.repeat(dealt, self.size)
            yield Chunk(conditions, int(plan.starts[dealt].min()))

    def cost(self, plan: Plan, steps: int) -> int:
        """Returns the steps computed for the baseline and all chunks."""
        firsts = np.arange(0, len(plan.order), self.lanes // self.size)
        return steps + int((steps - np.minimum.reduceat(plan.starts[plan.order], firsts)).sum())


def blocks(examples: int, lanes: int, plan: Plan, steps: int) -> list[Block]:
    """Cuts the examples into blocks. The remainder is cut further where that saves work."""

    def cut(first: int) -> list[Block]:
        whole = Block(first, examples - first, lanes)
        size = lanes // (lanes // whole.size + 1)
        if lanes % whole.size == 0 or not size:
            return [whole]
        parts = [Block(first, size, lanes), *cut(first + size)]
        return min([whole], parts, key=lambda option: sum(b.cost(plan, steps) for b in option))

    full = [Block(first, lanes, lanes) for first in range(0, examples - lanes + 1, lanes)]
    return full + (cut(len(full) * lanes) if examples % lanes else [])


def lanes_per_device(lane_bytes: int, shared_bytes: int, devices: Sequence[jax.Device]) -> int:
    """Returns the most lanes, as a power of two, that suit the device and fit in its memory.

    It does not depend on the number of examples, nor on what else is running: another size
    rounds differently, and the recurrence can amplify that.
    """
    most = _LANES_ON_CPU if devices[0].platform == "cpu" else _LANES_ON_ACCELERATOR
    memory = _memory(devices)
    if shared_bytes + lane_bytes > memory:
        raise InputError(
            f"One row needs about {(shared_bytes + lane_bytes) / 1e9:.1f} GB and a device has "
            f"{memory / 1e9:.1f} GB. Record less, or run fewer steps."
        )
    fits = max((memory - shared_bytes) // 2 // lane_bytes, 1)
    return min(most, 1 << (fits.bit_length() - 1))


def _memory(devices: Sequence[jax.Device]) -> int:
    if devices[0].platform == "cpu":
        return psutil.virtual_memory().total // len(devices)
    return devices[0].memory_stats()["bytes_limit"]


def size_in_bytes(tree: PyTree) -> int:
    """Returns the size of arrays, or of their descriptions."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
