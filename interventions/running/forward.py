"""The edited forward pass of one example. Every kind of run is a schedule over this.

A schedule decides which examples, steps and tokens to compute, and where a donor's activations are
found. What happens at a site is the same in all: each slot there edits the activation in turn, and
then anything that records or reads the site keeps it.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree

from interventions.language.records import Capture
from interventions.running.editing import Editor, settled
from interventions.running.program import Kept, Lane, Shared, Slot
from interventions.sites import step_axis
from interventions.tap import Coordinates, Fusing, Stepwise, Tap, Window

# Returns the value that a slot reads from another run. It is given the slot's editor, this run's
# activation at the site before any edit there, and the loop indices.
Reader = Callable[[Editor, Array, Coordinates], Array | None]


def from_banks(banks: Sequence[Array | None]) -> Reader:
    """Returns a reader of what other runs have kept: for each slot, an array over their steps."""
    return lambda editor, x, at: editor.source(at, banks[editor.number])


@dataclasses.dataclass(frozen=True)
class Forward:
    """One example's way through a model, under the edits that its lane switches on.

    Attributes:
        positions: The tokens that the activations hold, if the example is a sequence.
        read: Finds the values of donors.
        keeps: What to keep, by number. It must include what any `freeze` holds.
        skipped: Slots that do not act, by number.
        gates: For some slots, an array over the site's loops and axes that replaces the slot's
            masks. The activation becomes x + gate * (edited - x), which can be differentiated.
        window: How the model sees other tokens, if `positions` are only some of the sequence's.
        read_from: The first step whose carry the readout may get.
    """

    slots: Sequence[Slot]
    shared: Shared
    lane: Lane
    positions: Int[Array, "position"] | None
    read: Reader
    captures: Mapping[int, Capture] = dataclasses.field(default_factory=dict)
    skipped: Collection[int] = ()
    gates: Mapping[int, Float[Array, "*site"]] = dataclasses.field(default_factory=dict)
    fusing: Fusing | None = None
    window: Window | None = None
    read_from: Int[Array, ""] | int = 0

    def tap(self, step: Int[Array, ""], held: Kept | None = None) -> Tap:
        """Returns the tap for one step, or for the readout. `held` has each freeze's value."""

        captured = {capture.site for capture in self.captures.values()}

        def keep(site: str, x: Array) -> Kept:
            selections, model = self.lane.selections, self.shared.model
            return {n: c(x, selections, model) for n, c in self.captures.items() if c.site == site}

        def visit(site: str, x: Array, at: Coordinates) -> tuple[Array, Kept]:
            x = self._edited(site, x, at, held or {})
            x = settled(x) if site in captured else x
            return x, keep(site, x)

        def edit_token(site: str, x: Array, at: Coordinates, index: Array) -> Array:
            return self._edited(site, x[None], at, held or {}, index[None])[0]

        return Tap(
            visit,
            {step_axis(self.shared.model.sites): step},
            window=self.window,
            fusing=self.fusing,
            watched=frozenset(captured | {slot.site for slot in self.slots}),
            stepwise=Stepwise(edit_token, keep),
            is_read=step >= self.read_from,
        )

    def step(self, carry: PyTree, index: Int[Array, ""], held: Kept) -> tuple[PyTree, Kept]:
        """Returns the carry that leaves one step, and what was kept in it."""
        tap = self.tap(index, held)
        return self.shared.model.step(carry, self.lane.example, index, tap), tap.kept

    def readout(self, carry: PyTree, index: Int[Array, ""]) -> tuple[PyTree, Kept]:
        """Returns the output, and what was kept on the way. `index` counts the readouts."""
        tap = self.tap(index)
        return self.shared.model.readout(carry, self.lane.example, tap), tap.kept

    def steps(self, carry: PyTree, indices: Int[Array, "step"]) -> tuple[PyTree, Kept]:
        """Runs some steps, and stacks what each kept. Gradients flow through all of them."""
        return self.steps_recalling(carry, indices)[:2]

    def steps_recalling(
        self, carry: PyTree, indices: Int[Array, "step"]
    ) -> tuple[PyTree, Kept, dict[str, Array]]:
        """Does the same, and also stacks the keys and values that the window's tokens add."""

        forward = dataclasses.replace(self, read_from=indices.max(initial=0))

        # Each step is run again on the way back, so that only the carries are held.
        @jax.checkpoint
        def one(state: tuple[PyTree, Kept], index: Array) -> tuple[Any, Any]:
            carry, held = state
            tap = forward.tap(index, held)
            carry = self.shared.model.step(carry, self.lane.example, index, tap)
            return (carry, self.hold(index, held, tap.kept)), (tap.kept, tap.recalled)

        held: Kept = {}
        if self.frozen:
            unedited = dataclasses.replace(self, skipped=range(len(self.slots)))
            _, like = jax.eval_shape(lambda: unedited.step(carry, jnp.int32(0), {}))
            held = {slot: jnp.zeros_like(like[number]) for slot, number in self.frozen.items()}
        (carry, _), (kept, recalled) = jax.lax.scan(one, (carry, held), indices)
        return carry, kept, recalled

    def whole(self, steps: int) -> tuple[PyTree, Kept]:
        """Runs from the start to the output. What the readout kept counts as one step's."""
        carry, kept = self.steps(self.shared.model.init(self.lane.example), jnp.arange(steps))
        output, last = self.readout(carry, jnp.int32(0))
        return output, kept | {number: x[None] for number, x in last.items()}

    @property
    def frozen(self) -> dict[int, int]:
        """For each slot that freezes, the number of the capture whose value it holds."""
        numbers = {capture: number for number, capture in self.captures.items()}
        return {
            number: numbers[slot.source.capture]
            for number, slot in enumerate(self.slots)
            if slot.source and slot.run == "own" and number not in self.skipped
        }

    def hold(self, index: Int[Array, ""], held: Kept, kept: Kept) -> Kept:
        """Returns `held`, having taken the values that are frozen after this step."""
        return {
            slot: jnp.where(
                index == self.lane.slot_inputs[slot].source_step, kept[number], held[slot]
            )
            for slot, number in self.frozen.items()
        }

    def _edited(
        self, site: str, x: Array, at: Coordinates, held: Kept, token: Int[Array, "1"] | None = None
    ) -> Array:
        """Applies a site's slots. With `token`, x holds only that one of the pass's positions."""

        def own(whole: Any) -> Any:
            return whole if token is None or len(whole) == 1 else whole[token]

        slots = {n: slot for n, slot in enumerate(self.slots) if slot.site == site}
        # A donor's value and this run's must be rounded alike, or a null patch has an effect.
        x = unedited = settled(x) if any(slot.run == "donor" for slot in slots.values()) else x
        for number, slot in slots.items():
            if number in self.skipped:
                continue
            inputs = self.lane.slot_inputs[number]
            editor = Editor(self.shared, number, slot, inputs, self.lane.index, own(self.positions))
            if slot.source and slot.run == "own":
                loops = self.shared.model.sites[slot.source.capture.site].loops
                source: Any = own(held[number][tuple(at[loop] for loop in loops[1:])])
            elif slot.run in ("donor", "edited"):
                source = self.read(editor, unedited, at)
            else:
                source = editor.source(at, None)
            if number in self.gates:
                gate = own(self.gates[number][tuple(at[loop] for loop in editor.site.loops)])
                edited = editor.edited(x, at, source).astype(x.dtype).astype(jnp.float32)
                x = (x + gate * (edited - x)).astype(x.dtype)
            else:
                x = editor.put(x, at, source)
        return x
