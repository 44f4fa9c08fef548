"""The names and the order of the edges of an HRM or a TRM.

A name starts with the step and the cycle, and in an update of z_L the inner cycle: `s3.c1.l0`. Then
comes the state that the update makes, `z_L` or `z_H`; or the stack and a part of one of its blocks:
`L.a0.h2` for a head, `L.m0` for the MLP, and `L.r0` for the output of a block that is not the last.

The wiring takes a matrix of receivers by senders for every block, and then the logits' one edge.
"""

import functools
import itertools
import math
from typing import Any

import numpy as np

from hrm_jax.config import Config
from interventions.extend import EMBED, LOGITS, Graph, require_few_edges

# The first senders of a block: z_H, z_L and the embedding; or just the block before.
INPUTS = 3


def shapes(config: Config, steps: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the shapes of the matrices of the blocks that update z_L, and of those for z_H."""
    heads, inputs = (config.heads, 3 * config.heads) if config.mixer == "attention" else (1, 1)
    matrix, loops = (inputs + 2, INPUTS + heads + 1), (steps, config.H_cycles)
    high_layers = config.H_layers or config.L_layers
    return (*loops, config.L_cycles, config.L_layers, *matrix), (*loops, high_layers, *matrix)


def by_level(flat: Any, config: Config, steps: int) -> tuple[Any, Any]:
    """Returns a value for each place, in the two `shapes`."""
    low, high = shapes(config, steps)
    return flat[: math.prod(low)].reshape(low), flat[math.prod(low) : -1].reshape(high)


@functools.lru_cache(maxsize=4)
def graph_of(config: Config, steps: int) -> Graph:
    """Returns the edges. The starting states are the same in every run, so they have none."""
    size = sum(map(math.prod, shapes(config, steps))) + 1
    require_few_edges(size)
    low, high = by_level(np.arange(size), config, steps)
    built, z_H, z_L = _Builder(config), None, None
    for step, cycle in itertools.product(range(steps), range(config.H_cycles)):
        at = f"s{step}.c{cycle}"
        for inner, places in enumerate(low[step, cycle]):
            z_L = built.stack(f"{at}.l{inner}", "L", [z_H, z_L, EMBED], places, step)
        z_H = built.stack(at, "H", [z_H, z_L], high[step, cycle], step)
    senders = list(built.depth)
    built.add([LOGITS])
    built.receive(LOGITS, LOGITS, [z_H], [size - 1], steps - 1)
    number = {name: n for n, name in enumerate(senders)}
    edges = np.array(sorted((to, number[name], place) for to, name, place in built.edges))
    receiver, sender, place = edges.T
    stage = np.array(built.stages)
    return Graph(senders, built.receivers, built.depth, sender, receiver, place, size, stage)


class _Builder:
    """Gathers nodes and edges in the order in which they are computed."""

    def __init__(self, config: Config) -> None:
        self.config, self.depth, self._deepest = config, {EMBED: 0}, 0
        self.receivers: dict[str, str] = {}
        self.stages: list[int] = []
        self.edges: list[tuple[int, str, int]] = []

    def add(self, nodes: list[str]) -> None:
        """Adds nodes that run side by side."""
        self._deepest += 1
        self.depth |= dict.fromkeys(nodes, self._deepest)

    def receive(self, name: str, node: str, senders: list[Any], places: Any, step: int) -> None:
        """Adds a receiver, and an edge from each sender that is not None."""
        given = zip(senders, places, strict=False)
        self.edges += [(len(self.receivers), sender, place) for sender, place in given if sender]
        self.receivers[name] = node
        self.stages.append(step)

    def stack(self, at: str, level: str, inputs: list[Any], places: np.ndarray, step: int) -> str:
        """Adds one update of a state, and returns the name of its result."""
        for layer, matrix in enumerate(places):
            stack = f"{at}.{level}"
            mixers = [f"{stack}.mix{layer}"]
            receivers = {mixers[0]: mixers[0]}
            if self.config.mixer == "attention":
                mixers = [f"{stack}.a{layer}.h{head}" for head in range(self.config.heads)]
                receivers = {f"{head}.{kind}": head for kind in "qkv" for head in mixers}
            mlp = f"{stack}.m{layer}"
            output = f"{at}.z_{level}" if layer == len(places) - 1 else f"{stack}.r{layer}"
            inputs = inputs + [None] * (INPUTS - len(inputs))
            for (name, node), row in zip(receivers.items(), matrix, strict=False):
                self.receive(name, node, inputs, row, step)
            self.receive(mlp, mlp, inputs + mixers, matrix[-2], step)
            self.receive(output, output, [*inputs, *mixers, mlp], matrix[-1], step)
            for nodes in (mixers, [mlp], [output]):
                self.add(nodes)
            inputs = [output]
        return output
