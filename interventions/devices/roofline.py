"""A model of the least time that a GPU could take over a compiled program. It runs nothing.

Kernels run one after another. Each takes as long as the slower of its matrix products, at the
card's peak rate, and its reads and writes, at the peak rate of the card's memory. The card's cache
is left out, and so is the time to launch a kernel or to wait for the host.
"""

import collections
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import jax

from interventions.devices import hlo
from interventions.devices.cards import Card, compiled

# These move no data, or only finish what another instruction began.
_FREE = re.compile(
    r"parameter|constant|tuple|get-tuple-element|bitcast|after-all|add-dependency|opt-barrier"
    r"|partition-id|replica-id|.*-done"
)
_COLLECTIVE = re.compile(r"(all-\w+|all-to-all|reduce-scatter|collective-\w+)(-start)?")
_SLICES = ("slice", "dynamic-slice", "gather")
# Operations that change part of their first operand in place, and the operand that has the part.
_UPDATES = {"dynamic-update-slice": 1, "scatter": 2}


class Call(NamedTuple):
    """A program, and how much of it one device runs in a whole sweep.

    Attributes:
        times: How often it is called.
        turns: How often, in all those calls, the body of a loop of dynamic length runs, or the
            true branch of a conditional. Each goes by the `jax.named_scope` just around it. Any
            other such loop counts as never running, and any other conditional as false.
    """

    lowered: jax.stages.Lowered
    times: int
    turns: Mapping[str, int] = {}


class TimeBound(NamedTuple):
    """Modelled seconds, not measured ones. Their sum, `seconds`, bounds a sweep's time from below.

    Attributes:
        products: Matrix products, at the card's peak rate.
        traffic: Reads and writes of its memory, as far as they outlast their kernel's products.
        exchange: Sending between the cards that share a copy of the weights.
        waits: A count, not a time: how often the card stops within a program until the host has
            read a condition from it.
    """

    products: float = 0
    traffic: float = 0
    exchange: float = 0
    waits: int = 0

    @property
    def seconds(self) -> float:
        """The whole bound."""
        return self.products + self.traffic + self.exchange


class Kernel(NamedTuple):
    """One instruction that the card runs, how often it does, and the bound for all those runs."""

    instruction: hlo.Instruction
    runs: float
    bound: TimeBound


def total(bounds: Iterable[TimeBound]) -> TimeBound:
    """Returns the bound of work that is done in turn."""
    return TimeBound(*map(sum, zip(*bounds, strict=True)))


def time_bound(calls: Iterable[Call], card: Card) -> TimeBound:
    """Compiles programs, and returns the bound for all their calls."""
    return total(kernel.bound for call in calls for kernel in kernels(call, card))


def kernels(call: Call, card: Card) -> list[Kernel]:
    """Compiles a program, and returns all that it runs."""
    module = hlo.parse(compiled(call.lowered).as_text() or "")
    walk = _Walk(module, card, call.turns)
    found = list(walk.through(module.entry, call.times))
    if missing := call.turns.keys() - walk.scopes:
        raise ValueError(f"The compiled program has no loop or branch named {sorted(missing)}.")
    return found


class _Walk:
    """Follows a program's loops and branches, counting how often each instruction runs."""

    def __init__(self, module: hlo.Module, card: Card, turns: Mapping[str, int]) -> None:
        self._module, self._card, self._turns = module, card, turns
        self.scopes: set[str] = set()

    def through(self, computation: str, runs: float) -> Iterator[Kernel]:
        for instruction in self._module.computations[computation].instructions:
            if instruction.opcode == "while":
                yield from self._loop(instruction, runs)
            elif instruction.opcode == "conditional":
                yield from self._conditional(instruction, runs)
            elif instruction.opcode in ("call", "async-start"):
                (callee,) = instruction.called("(?:to_apply|calls)")
                yield from self.through(callee, runs)
            elif not _FREE.fullmatch(instruction.opcode):
                yield Kernel(instruction, runs, self._bound(instruction, runs))

    def _loop(self, loop: hlo.Instruction, runs: float) -> Iterator[Kernel]:
        turns: float = self._named_turns(loop)
        if length := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            turns = runs * int(length)
        else:
            yield Kernel(loop, runs, TimeBound(waits=round(turns + runs)))
            yield from self.through(loop.called("condition")[0], turns + runs)
        yield from self.through(loop.called("body")[0], turns)

    def _conditional(self, choice: hlo.Instruction, runs: float) -> Iterator[Kernel]:
        branches = choice.called("false_computation") + choice.called("true_computation")
        false, *_, true = branches or choice.called("branch_computations")
        taken = self._named_turns(choice)
        yield Kernel(choice, runs, TimeBound(waits=round(runs)))
        yield from self.through(true, taken)
        yield from self.through(false, runs - taken)

    def _named_turns(self, instruction: hlo.Instruction) -> int:
        scope = instruction.attribute(r'op_name="[^"]*?(\w+)\)*/(?:while|cond)"')
        self.scopes.add(scope)
        return self._turns.get(scope, 0)

    def _bound(self, kernel: hlo.Instruction, runs: float) -> TimeBound:
        if _COLLECTIVE.fullmatch(kernel.opcode):
            sent = sum(operand.bytes for operand in kernel.operands)
            return TimeBound(exchange=runs * sent / self._card.link)
        products = self._product_seconds(kernel)
        moving = _bytes_moved(kernel, self._module) / self._card.bandwidth
        return TimeBound(runs * products, runs * max(moving - products, 0))

    def _product_seconds(self, instruction: hlo.Instruction) -> float:
        if instruction.opcode == "fusion":
            inner = self._module.computations[instruction.called("calls")[0]]
            return sum(map(self._product_seconds, inner.instructions))
        if not (flops := _flops(instruction)):
            return 0
        arithmetic = "16 bits"
        if instruction.operands[0].results[0].dtype not in ("bf16", "f16"):
            arithmetic = "float32" if instruction.attribute("(?i)(highest)") else "tensorfloat32"
        return flops / self._card.rates[arithmetic]


def _flops(instruction: hlo.Instruction) -> int:
    """Returns the FLOPs of a matrix product, XLA's own or cuBLAS's, or of fused attention."""
    target = instruction.attribute(r'custom_call_target="([^"]*)"')
    if "attention" in target:
        queries, keys = (operand.results[0] for operand in instruction.operands[:2])
        return 4 * queries.elements * keys.sizes[1]
    if instruction.opcode != "dot" and not target.startswith("__cublas$"):
        return 0
    summed = instruction.attribute(r'lhs_contracting_dim(?:s=\{|ensions":\[)([\d,"]*)')
    left = instruction.operands[0].results[0].sizes
    terms = math.prod(left[int(axis)] for axis in re.findall(r"\d+", summed))
    return 2 * terms * instruction.results[0].elements


def _bytes_moved(kernel: hlo.Instruction, module: hlo.Module) -> float:
    """Returns what a kernel must read and write: each element that it needs, once."""
    if kernel.opcode == "custom-call":
        # Any result after the first is scratch space.
        return sum(x.bytes for x in kernel.operands) + sum(x.bytes for x in kernel.results[:1])
    steps, root, inputs = [kernel], kernel, kernel.operands
    if kernel.opcode == "fusion":
        steps, root = module.computations[kernel.called("calls")[0]]
        inputs = [step for step in steps if step.opcode == "parameter"]
    # Going back from the result, the share of each value's elements that is needed.
    shares = collections.defaultdict(float, {root.name: 1.0})
    for step in reversed(steps):
        for number, operand in enumerate(step.operands):
            needed = shares[step.name]
            if number == 0 and step.opcode in _SLICES:
                needed *= step.elements / max(operand.elements, 1)
            elif number == 0 and step.opcode in _UPDATES:
                needed = 0
            shares[operand.name] = min(shares[operand.name] + needed, 1)
    read = {x.name: shares[x.name] * x.bytes for x in inputs}
    return sum(read.values()) + _bytes_written(root)


def _bytes_written(root: hlo.Instruction) -> float:
    if root.opcode in ("tuple", "bitcast"):
        return sum(map(_bytes_written, root.operands))
    return root.operands[_UPDATES[root.opcode]].bytes if root.opcode in _UPDATES else root.bytes
