"""Fits all of a sweep's conditions into the slots of one program.

A slot is one kind of op at one site. Every row passes through every slot, and a row's
condition switches on those that it uses.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from interventions.binding import Bound, bind, check_fit
from interventions.examples import Examples
from interventions.grid import Condition
from interventions.layout import Layout
from interventions.program import Setting, Slot

UNEDITED = -1


@dataclasses.dataclass(frozen=True)
class Usage:
    """The conditions that use a slot, by number, and the op's leaves that they all share."""

    slot: Slot
    bound: dict[int, Bound]
    shared: list[Any]

    def settings(self, conditions: Int[np.ndarray, "lane"]) -> Setting:
        """Returns the slot's setting in each lane. Lanes that do not use it are switched off."""
        spare = next(iter(self.bound.values()))
        distinct, lanes = np.unique(conditions, return_inverse=True)

        def setting(condition: int) -> Setting:
            bound = self.bound.get(condition, spare)
            leaves = zip(jax.tree.leaves(bound.op), self.shared, strict=True)
            varying = [leaf if shared is None else None for leaf, shared in leaves]
            return Setting(condition in self.bound, bound.masks, varying, bound.source_step)

        return jax.tree.map(lambda *values: np.stack(values)[lanes], *map(setting, distinct))

    def donors(
        self, conditions: Int[np.ndarray, "lane"], examples: Int[np.ndarray, "lane"]
    ) -> Int[np.ndarray, "lane"]:
        """Returns each lane's donor. A lane that needs none gets its own example."""
        donors = examples.copy()
        for condition in np.unique(conditions):
            if (bound := self.bound.get(condition)) and bound.donors is not None:
                lanes = conditions == condition
                donors[lanes] = bound.donors[examples[lanes]]
        return donors


@dataclasses.dataclass(frozen=True)
class Plan:
    """The slots, each condition's first edited step, and the order in which to run them."""

    usages: Sequence[Usage]
    starts: Int[np.ndarray, "condition"]
    order: Int[np.ndarray, "condition"]


def plan(
    conditions: Sequence[Condition], layout: Layout, examples: Examples, *, seed: int, halt: bool
) -> Plan:
    """Checks every condition, and assigns its terms to slots."""
    slots: dict[Slot, dict[int, Bound]] = {}
    starts = np.full(len(conditions), layout.steps)
    donor_sets: dict[tuple[int, ...], int] = {}
    groups = []
    for number, condition in enumerate(conditions):
        ranks: collections.Counter[str] = collections.Counter()
        donors = []
        for term in condition.terms:
            bound = bind(term, layout, examples, seed)
            leaves, structure = jax.tree.flatten(bound.op)
            kinds = tuple((np.shape(leaf), str(_dtype(leaf))) for leaf in leaves)
            slot = Slot(bound.site, ranks[bound.site], structure, kinds, bound.source)
            ranks[bound.site] += 1
            if slot not in slots:
                check_fit(term, bound.op, layout)
            slots.setdefault(slot, {})[number] = bound
            starts[number] = min(starts[number], _first_step(bound, layout.steps, halt))
            if bound.donors is not None:
                donors.append(id(bound.donors))
        groups.append(donor_sets.setdefault(tuple(donors), len(donor_sets)))
    usages = [Usage(slot, bound, _shared(list(bound.values()))) for slot, bound in slots.items()]
    # Conditions with the same donors run together, so each donor is run once for a block.
    order = np.lexsort((starts, np.array(groups)))
    return Plan(sorted(usages, key=lambda usage: usage.slot.rank), starts, order)


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype


def _first_step(bound: Bound, steps: int, halt: bool) -> int:
    if "step" not in bound.masks:
        # An edit of the readout can move the halt past the steps that the baseline ran.
        return 0 if halt else steps
    return int(np.append(bound.masks["step"], True).argmax())


def _shared(bound: Sequence[Bound]) -> list[Any]:
    """Returns the op's leaves that are one array in every condition, with None for the others.

    Scalars always travel with the lane, so that sweeping one needs no other program.
    """
    columns = zip(*(jax.tree.leaves(each.op) for each in bound), strict=True)
    return [
        first if np.ndim(first) and all(other is first for other in rest) else None
        for first, *rest in columns
    ]
