"""Reads the text of a program that XLA has compiled (HLO) into its computations and their steps."""

import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%([\w.-]+) \(.*\{\n((?:  .*\n)+)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


class Shape(NamedTuple):
    """An array's type, as XLA names it ("bf16"), and its sizes."""

    dtype: str
    sizes: tuple[int, ...]

    @property
    def elements(self) -> int:
        """Its number of elements."""
        return math.prod(self.sizes)

    @property
    def bytes(self) -> float:
        """Its size in memory."""
        bits = re.search(r"\d+", self.dtype)
        return self.elements * (int(bits[0]) / 8 if bits else 1)


class Instruction(NamedTuple):
    """One operation. It has several `results` if it returns a tuple."""

    name: str
    opcode: str
    results: list[Shape]
    operands: list["Instruction"]
    attributes: str

    @property
    def bytes(self) -> float:
        """The size of its results."""
        return sum(shape.bytes for shape in self.results)

    @property
    def elements(self) -> int:
        """The number of elements in its results."""
        return sum(shape.elements for shape in self.results)

    def attribute(self, pattern: str) -> str:
        """Returns the group of a regular expression in its attributes, or else nothing."""
        return found[1] if (found := re.search(pattern, self.attributes)) else ""

    def called(self, role: str) -> list[str]:
        """Returns the names of the computations that it calls as its "body", say."""
        return _NAME.findall(self.attribute(rf"\b{role}=(%[\w.-]+|\{{[^}}]*\}})"))


class Computation(NamedTuple):
    """Instructions in the order that they run. `root` gives its result."""

    instructions: list[Instruction]
    root: Instruction


class Module(NamedTuple):
    """A whole program, which starts at `entry`."""

    computations: dict[str, Computation]
    entry: str


def parse(text: str) -> Module:
    """Reads what `jax.stages.Compiled.as_text` returns."""
    blocks = _COMPUTATION.findall(text)
    (entry,) = (name for is_entry, name, _ in blocks if is_entry)
    return Module({name: _computation(body) for _, name, body in blocks}, entry)


def _computation(body: str) -> Computation:
    known: dict[str, Instruction] = {}
    for line in body.splitlines():
        if not (found := _INSTRUCTION.match(line)):
            raise ValueError(f"This line of a compiled program cannot be read: {line[:200]}")
        is_root, name, results, opcode, operands, attributes = found.groups("")
        shapes = [
            Shape(dtype, tuple(int(size) for size in sizes.split(",") if size))
            for dtype, sizes in _ARRAY.findall(results)
        ]
        inputs = [known[operand] for operand in _NAME.findall(operands)]
        known[name] = Instruction(name, opcode, shapes, inputs, attributes)
        if is_root:
            root = known[name]
    return Computation(list(known.values()), root)
