"""A looped decoder as a row of stages, and the graph of its edges.

A stage is one pass through a stack of layers. Within it the edges are those of any decoder, from
the state that enters it to the state that it makes. A norm may act on that sum, so parts of
different stages meet only through the states.

The wiring's flat array has each stage's matrix of receivers by senders, and then the `links`.
"""

import functools
from typing import NamedTuple

import numpy as np

from interventions.extend import EMBED, LOGITS, Graph, require_few_edges
from llm_jax.config import Config
from llm_jax.edges import graph

# In place of a stage's number: the embedding, as a sender; and the logits, as a receiver.
START, END = -1, -2


class Stage(NamedTuple):
    """One pass through some layers.

    Attributes:
        prefix: What the names of its heads and MLPs start with.
        state: The name of what it makes.
        reads: The stages whose states are added to make its input.
        is_looped: Whether it is part of a loop, and not before or after them.
        starts_low: Whether z_L's starting value is added to its input too.
    """

    layers: range
    prefix: str
    state: str
    reads: tuple[int, ...]
    is_looped: bool = True
    starts_low: bool = False


@functools.lru_cache(4)
def stages_of(config: Config) -> tuple[Stage, ...]:
    """Returns the stages in the order in which they run."""
    looping = config.looping
    assert looping
    found: list[Stage] = []

    def add(*given: object, **named: bool) -> int:
        found.append(Stage(*given, **named))  # type: ignore[arg-type]
        return len(found) - 1

    if config.features.between_loops == "two_states":
        depth, high, low = config.layers // 2, START, tuple[int, ...]()
        for loop in (f"l{n}" for n in range(looping.loops)):
            for cycle in (f"{loop}.c{n}" for n in range(looping.low_cycles)):
                names = f"{cycle}.L.", f"{cycle}.z_L"
                low = (add(range(depth), *names, tuple(sorted((high, *low))), starts_low=not low),)
            high = add(range(depth, 2 * depth), f"{loop}.H.", f"{loop}.z_H", (high, *low))
        return tuple(found)
    first, end, last = looping.before, config.layers - looping.after, START
    if first:
        last = add(range(first), "", "before", (last,), is_looped=False)
    for number in range(looping.loops):
        last = add(range(first, end), f"l{number}.", f"l{number}.state", (last,))
    if looping.after:
        add(range(end, config.layers), "", "after", (last,), is_looped=False)
    return tuple(found)


def read_by_logits(config: Config) -> range:
    """Returns the stages that the readout may read. An exit gate chooses among all."""
    count = len(stages_of(config))
    return range(0 if config.features.between_loops == "norm_and_gate" else count - 1, count)


def links(config: Config) -> list[tuple[int, int]]:
    """Returns the edges between states, as receiver and sender: into a sum, and into the logits."""
    sums = [(n, stage.reads) for n, stage in enumerate(stages_of(config)) if len(stage.reads) > 1]
    return [(n, sender) for n, own in [*sums, (END, read_by_logits(config))] for sender in own]


def shape_of(config: Config, stage: Stage) -> tuple[int, int]:
    """Returns how many receivers and senders a stage has."""
    layers = len(stage.layers)
    return 1 + layers * (3 * config.heads + 1), 1 + layers * (config.heads + 1)


@functools.lru_cache(4)
def graph_of(config: Config) -> Graph:
    """Returns the edges of all the stages."""
    stages, linked = stages_of(config), links(config)
    size = sum(np.prod(shape_of(config, stage)).item() for stage in stages)
    require_few_edges(size // 2)
    states = {START: EMBED} | {number: stage.state for number, stage in enumerate(stages)}
    senders, receivers, depth = {EMBED: 0}, dict[str, str](), {EMBED: 0}
    columns, first_place = list[np.ndarray](), 0

    def add_sum(name: str, number: int) -> None:
        own = [(senders[states[x]], size + n) for n, (to, x) in enumerate(linked) if to == number]
        columns.append(np.array([(len(receivers), *edge) for edge in own]).T)
        receivers[name], depth[name] = name, max(depth.values()) + 1

    for number, stage in enumerate(stages):
        entering = states[stage.reads[0]]
        if len(stage.reads) > 1:
            add_sum(entering := f"{stage.prefix}input", number)
            senders[entering] = len(senders)
        # A second stack's layers count from 0, and repeated ones keep their numbers.
        start = stage.layers.start * (config.features.between_loops != "two_states")
        own = graph.graph_of(len(stage.layers), config.heads, config.parallel, start)
        names = {name: stage.prefix + name for name in (*own.depth, *own.receivers)}
        names |= {EMBED: entering, LOGITS: stage.state}
        senders |= {names[name]: len(senders) + n for n, name in enumerate(own.senders[1:])}
        numbers = np.array([senders[names[name]] for name in own.senders])
        edges = len(receivers) + own.receiver, numbers[own.sender], first_place + own.place
        columns.append(np.stack(edges))
        receivers |= {names[name]: names[node] for name, node in own.receivers.items()}
        deepest = max(depth.values())
        depth |= {names[name]: deepest + n for name, n in own.depth.items() if name != EMBED}
        senders[stage.state], first_place = len(senders), first_place + own.size
    add_sum(LOGITS, END)
    receiver, sender, place = np.concatenate(columns, 1)
    edges = sender.astype(np.int32), receiver.astype(np.int32), place
    at_once = np.zeros(len(receivers), int)
    return Graph(list(senders), receivers, depth, *edges, size + len(linked), at_once)
