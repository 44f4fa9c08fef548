"""Decides which example and condition each lane of each chunk runs."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from interventions.planning.plan import Plan
from interventions.running.program import UNEDITED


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


def blocks(examples: range, lanes: int, plan: Plan, steps: int) -> list[Block]:
    """Cuts the examples into blocks. The remainder is cut further where that saves work."""

    def cut(first: int) -> list[Block]:
        whole = Block(first, examples.stop - first, lanes)
        size = lanes // (lanes // whole.size + 1)
        if lanes % whole.size == 0 or not size:
            return [whole]
        parts = [Block(first, size, lanes), *cut(first + size)]
        return min([whole], parts, key=lambda option: sum(b.cost(plan, steps) for b in option))

    full = [
        Block(first, lanes, lanes) for first in examples[: len(examples) // lanes * lanes : lanes]
    ]
    return full + (cut(examples.start + len(full) * lanes) if len(examples) % lanes else [])
