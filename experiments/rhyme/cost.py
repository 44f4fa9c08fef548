"""`--dry-run`: what the study would cost, from the prompts' tokens and the model's shapes.

Work is counted in passes of one token through the whole model. Every sampled line is taken to run
to its limit, since lines are written in blocks, and a block goes on until its longest has ended.
"""

import math
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from rich.filesize import decimal

import llm_jax
from experiments.cli import terminal
from experiments.rhyme import circuits, couplets, look_ahead, patching, steering
from experiments.rhyme.bench import MOST_TOKENS, PROBE, Bench
from experiments.study.suite import CannotRunError
from interventions.extend import host_memory, size_in_bytes

_TIMED_SHAPE, _TIMED_SECONDS = (256, 2048, 2048), 0.5


def show(bench: Bench, parts: Sequence[str], model: str) -> None:
    """Prints each part's cost, and the memory that the weights take."""
    rate, rows = _flops_a_second(bench.model.config.dtype), {}
    for part in parts:
        try:
            rows[part] = _PASSES[part](bench)
        except CannotRunError as reason:
            terminal.say(f"{part} could not run. {reason}")
    rows["all"] = sum(rows.values())
    flops = {part: passes * _flops_in_a_pass(bench) for part, passes in rows.items()}
    table = {
        "Part": list(rows),
        "Tokens": [f"{passes:,.0f}" for passes in rows.values()],
        "FLOPs": [f"{x:.1e}" for x in flops.values()],
        "Minutes": [f"{math.ceil(x / rate / 60):,}" for x in flops.values()],
    }
    terminal.say(f"{model}, at the {bench.protocol.name} size")
    terminal.show_table(pd.DataFrame(table))
    terminal.say(
        f"Minutes are for the matrix products alone, at the {rate / 1e9:,.0f} GFLOP/s that the "
        "devices gave just now.\n"
        f"The weights take {decimal(size_in_bytes(bench.model))}. Work is cut to fit the "
        f"{decimal(host_memory())} that this process may use, or the accelerators' memory.\n"
        "The study is valid. Nothing was run or written."
    )


def _flops_in_a_pass(bench: Bench) -> int:
    config = bench.model.config
    matrices = (shape for shape in config.layer_shapes().values() if len(shape) == 2)
    return 2 * (config.layers * sum(map(math.prod, matrices)) + config.vocab * config.width)


def _flops_a_second(dtype: str) -> float:
    """Times a matrix product on all the devices at once, and returns the best rate."""
    rows, inner, columns = _TIMED_SHAPE
    multiply = jax.jit(lambda x, y: jnp.matmul(x, y, precision="highest"))
    pair = jnp.ones((rows, inner), dtype), jnp.ones((inner, columns), dtype)
    pairs = [jax.device_put(pair, device) for device in jax.local_devices()]
    jax.block_until_ready([multiply(*pair) for pair in pairs])
    seconds: list[float] = []
    while sum(seconds) < _TIMED_SECONDS:
        start = time.perf_counter()
        jax.block_until_ready([multiply(*pair) for pair in pairs * 4])
        seconds.append(time.perf_counter() - start)
    return 2 * math.prod(_TIMED_SHAPE) * 4 * len(pairs) / min(seconds)


def _longest(bench: Bench, texts: Sequence[str]) -> int:
    """Prompts that run whole are padded to the longest."""
    return max(map(len, llm_jax.encode(bench.model, texts).ids))


def _first_lines(bench: Bench) -> int:
    return _longest(bench, [line.prompt() for line in bench.lines])


def _sampling(bench: Bench, prompt: int, *, runs: int = 1) -> int:
    """Counts one prompt in one condition, which needs this many runs of a prompt."""
    return runs * prompt + bench.protocol.samples * MOST_TOKENS


def _tail(prompts: llm_jax.Prompts, position: couplets.Selector | int) -> float:
    """Returns the mean number of tokens from a position to the prompt's end."""
    if isinstance(position, int):
        return -position
    ends = zip(prompts.ids, position(prompts), strict=True)
    return float(np.mean([len(ids) - min(chosen) for ids, chosen in ends]))


def _by_layer(bench: Bench) -> float:
    """Counts one token under an edit at each layer in turn. The layers before it do not run."""
    return (bench.model.config.layers + 1) / 2


def _fitting(bench: Bench, rows: int, classes: int) -> float:
    """Counts the fit of one probe at each probed layer, as the passes that it is worth."""
    flops = 4 * PROBE.updates * min(rows, PROBE.rows) * bench.model.config.width * classes
    return len(bench.layers) * flops / _flops_in_a_pass(bench)


def _baseline(bench: Bench) -> float:
    return len(bench.lines[: bench.protocol.sampled_lines]) * _sampling(bench, _first_lines(bench))


def _probes(bench: Bench) -> float:
    count = len(bench.lines)
    return count * (2 * _first_lines(bench) + MOST_TOKENS) + 10 * _fitting(bench, count, count // 4)


def _look_ahead(bench: Bench) -> float:
    tokens = len(bench.passages) * (_longest(bench, bench.passages) + bench.protocol.continued)
    classes = min(tokens // 8, look_ahead.MOST_CLASSES)
    return 2 * tokens + len(look_ahead.AHEAD) * _fitting(bench, tokens, classes)


def _patching(bench: Bench) -> float:
    forced, confirming = bench.encode(bench.pairs, "clean", "second"), bench.protocol.confirming
    start = bench.encode(bench.pairs, "clean", "start")
    positions, layers = patching.positions_in(start), bench.model.config.layers
    tails = {name: _tail(forced, at) for name, at in (positions | {patching.LAST: -1}).items()}
    cells = patching.grid(tails, range(layers), controls=not confirming)
    exact = 3 * max(map(len, forced.ids)) + sum(
        tails[name] * (1 if isinstance(layer, str) else 1 - layer / layers)
        for name, layer, _ in cells
    )
    # At most: each place's peak, all its layers, two controls, and two layers where it fades.
    sampled = 12 if confirming else len(patching.grid(positions, bench.layers, controls=True))
    pairs = len(bench.confirming()) if confirming else len(forced)
    each_cell = _sampling(bench, max(map(len, start.ids)), runs=2)
    return len(forced) * exact + pairs * (sampled + 2) * each_cell


def _circuits(bench: Bench) -> float:
    protocol, forced = bench.protocol, bench.encode(bench.pairs, "clean", "second")
    choosing = int(bench.choosing(len(forced)).sum())
    tails = {name: _tail(forced, at) for name, at in circuits.PLACES.items()}
    rankers = {
        patching.NEWLINE: min(protocol.ranked or choosing, choosing),
        patching.LAST: choosing,
    }
    parts = (bench.model.config.heads + 1) * _by_layer(bench)
    ranking = parts * sum(tails[name] * rankers[name] for name in tails)
    at_a_place, read = 4 + 2 * protocol.controls, 1 + protocol.controls
    sets = at_a_place * sum(tails.values()) + read * _tail(forced, couplets.rhyme_word)
    exact = len(protocol.top) * sets / 2 + 3 * max(map(len, forced.ids))
    sampled = (at_a_place + read) * (1 if protocol.confirming else len(protocol.top)) + 2
    start = max(map(len, bench.encode(bench.pairs, "clean", "start").ids))
    sampling = len(bench.confirming()) * sampled * _sampling(bench, start, runs=3)
    return ranking + (len(forced) - choosing) * exact + sampling


def _steering(bench: Bench) -> float:
    families, prompt = steering.rhyme_families(bench), _first_lines(bench)
    means = prompt * sum(len(family.train) for family in families)
    lines, places = sum(len(family.test) for family in families), steering.POSITIONS.values()
    forced = bench.encode(bench.given, "clean", "second")
    exact = _by_layer(bench) * sum(_tail(forced, at) for at in places) + max(map(len, forced.ids))
    tested = int((~bench.choosing(lines)).sum())
    layers, sampled = (1, tested) if bench.protocol.confirming else (len(bench.layers), lines)
    sampling = sampled * (layers * len(places) + 1) * (_sampling(bench, prompt) + MOST_TOKENS)
    again = tested * (len(places) + 1) * bench.protocol.samples * (prompt + 4)
    return means + lines * exact + sampling + again


_PASSES: dict[str, Callable[[Bench], float]] = {
    "baseline": _baseline,
    "probes": _probes,
    "look-ahead": _look_ahead,
    "patching": _patching,
    "circuits": _circuits,
    "steering": _steering,
}
