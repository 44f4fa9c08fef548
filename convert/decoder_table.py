"""Lists the tensors of one decoder's checkpoint, from its family's layout."""

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from convert import decoder_layouts
from convert.decoder_layouts import Module
from llm_jax import Config, weights


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor of a checkpoint, and the ways between it and our weights.

    Attributes:
        holds: The names of our weights, each of shape `part_shape`.
        index: Which layer of their stacks it holds, and perhaps which expert.
        turns: How many times the fused parts come round along the outputs.
    """

    name: str
    holds: tuple[str, ...]
    part_shape: tuple[int, ...]
    index: tuple[int, ...]
    turns: int
    transposed: bool

    @property
    def shape(self) -> tuple[int, ...]:
        """Its shape in the checkpoint."""
        return self._fused[::-1] if self.transposed else self._fused

    @property
    def _fused(self) -> tuple[int, ...]:
        fused = list(self.part_shape)
        fused[max(len(fused) - 2, 0)] *= len(self.holds)
        return tuple(fused)

    def part(self, stored: np.ndarray, weight: str) -> np.ndarray:
        """Returns one of our weights, from the stored tensor."""
        fused = stored.T if self.transposed else stored
        parts = fused.reshape(self.turns, len(self.holds), -1, *self.part_shape[1:][-1:])
        return parts[:, self.holds.index(weight)].reshape(self.part_shape)

    def join(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the tensor to store, from our weights. One that is stored as it is is no copy."""
        fused = parts[0]
        if len(parts) > 1:
            by_turn = [part.reshape(self.turns, -1) for part in parts]
            fused = np.concatenate(by_turn, axis=1).reshape(self._fused)
        return np.ascontiguousarray(fused.T if self.transposed else fused)


def table(config: Config, stored: Collection[str] = ()) -> list[Tensor]:
    """Returns every tensor that a checkpoint has, in the layout that its `stored` names show."""
    layout = decoder_layouts.of(config)
    found = [tensor for module in layout.modules for tensor in _tensors(config, module)]
    others = [
        tensor for module in layout.other_modules if stored for tensor in _tensors(config, module)
    ]
    if not any(tensor.name in stored for tensor in others):
        return found
    replaced = {name for tensor in others for name in tensor.holds}
    return [tensor for tensor in found if tensor.holds[0] not in replaced] + others


def _tensors(config: Config, module: Module) -> Iterator[Tensor]:
    """Yields a module's weight and any bias, in each layer that has it."""
    kinds = {"": ""} if module.bare else {".weight": "", ".bias": "_bias"}
    for ending, suffix in kinds.items():
        holds = tuple(name + suffix for name in module.holds)
        if not (weight := weights.table(config).get(holds[0])):
            continue
        # For each number in the path, its values and their places in our stack.
        numbered, shape = [list(enumerate(weight.layers))] if weight.layers else [], weight.shape
        if module.half is not None:
            depth = config.layers // 2
            numbered = [[(module.half * depth + layer, layer) for layer in range(depth)]]
        if module.path.count("{}") == 2:
            numbered, shape = [*numbered, list(enumerate(range(shape[0])))], shape[1:]
        # Experts that are stacked each have their parts together.
        turns = config.heads if module.by_head else shape[0] if len(shape) == 3 else 1
        for places in itertools.product(*numbered):
            name = module.path.format(*(number for _, number in places)) + ending
            index = tuple(place for place, _ in places)
            yield Tensor(name, holds, shape, index, turns, module.transposed)


def standard_names(config: Config, stored: Collection[str]) -> dict[str, str]:
    """Maps the table's name for each stored weight to its name in the checkpoint."""
    layout, names = decoder_layouts.of(config), dict[str, str]()
    for name in stored:
        if re.fullmatch(layout.ignored, name):
            continue
        standard = name
        for pattern, start in layout.aliases.items():
            if match := re.match(pattern, name):
                standard = start + name[match.end() :]
        # A second tensor for the same place keeps its name, and is reported as unused.
        names[name if standard in names or standard in stored else standard] = name
    return names


def without_spares(config: Config, used: Sequence[Tensor], stored: Collection[str]) -> list[str]:
    """Returns the stored names, but for those of parts that a layer may hold and never use."""
    spare, names = decoder_layouts.of(config).spare, {tensor.name for tensor in used}
    return [name for name in stored if name in names or not re.fullmatch(spare, name)]
