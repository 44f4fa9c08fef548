"""A model and pairs of examples, checked against each other and dealt out to the devices."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, PyTree

from interventions.circuits import kernels
from interventions.circuits.wiring import Layout, Objective, wiring_of
from interventions.devices import hosts, meshes
from interventions.devices.sizing import DeviceBudget, memory_of
from interventions.errors import InputError, suggest
from interventions.planning.examples import Examples
from interventions.planning.job import check_number, check_precision
from interventions.rounding import ceil_div
from interventions.running.program import BY_LANE, WHOLE, Program
from interventions.store import Out
from interventions.store.functions import keyed, traced
from interventions.store.identity import Identity
from interventions.store.resumable import Resumable, resumable
from interventions.store.trees import digest
from interventions.tap import Tap

Ablation = Literal["patch", "mean"]
# A smaller mean gap between the clean and the corrupt runs is rounding, and cannot be divided by.
SMALLEST_GAP = 1e-3


class Dealt(NamedTuple):
    """A batch on the devices, the pair in each of its slots or -1, and how many rows are real."""

    batch: kernels.Batch
    pairs: Int[np.ndarray, "row slot"]
    rows: int

    def put(self, values: Any, into: Float[np.ndarray, "example"]) -> None:
        """Writes the value of each slot at its pair's place."""
        real = self.pairs >= 0
        into[self.pairs[real]] = hosts.fetch(values)[real]


class Task:
    """What every call on edges starts from. The arguments are those of `score_edges`."""

    def __init__(
        self,
        model: Any,
        clean: Any,
        corrupt: Any,
        *,
        objective: Objective | Literal["kl"] | None,
        ablation: Ablation,
        steps: int | None,
        precision: str,
        lanes: int | None,
        devices: Sequence[jax.Device] | None,
        points: int = 1,
    ) -> None:
        self.model, self.wiring, self.ablation = model, wiring_of(model, steps), ablation
        check_precision(precision)
        check_number("lanes", 1 if lanes is None else lanes, 1, 2**20)
        if ablation not in (ablations := get_args(Ablation)):
            raise InputError(f"There is no ablation {ablation!r}. {suggest(ablation, ablations)}")
        if corrupt is None and ablation == "patch":
            raise InputError("Give a corrupt example for each clean one, or ablation='mean'.")
        examples = Examples(model, clean)
        others = examples if corrupt is None else Examples(model, corrupt)
        self.count = examples.count
        self._clean, self._corrupt = examples.take(slice(None)), others.take(slice(None))
        if ablation == "patch" and others.count != self.count:
            raise InputError(f"There are {others.count} corrupt examples for {self.count} clean.")
        self.layout = self.wiring.layout(
            self._clean, self._corrupt if ablation == "patch" else None
        )

        mesh = meshes.mesh_for(model, devices)
        self.program = Program(self.wiring.steps, None, (), precision, mesh, "edges", ())
        self.copies = mesh.shape[meshes.LANE]
        self.objective_name, goal = self._goal(objective, clean)
        self.setup = kernels.Setup(self.program, self.wiring, goal, points)
        on_cpu, memory = mesh.devices.flat[0].platform == "cpu", memory_of(list(mesh.devices.flat))
        self._budget = DeviceBudget(on_cpu, memory, meshes.bytes_on_a_device(model, mesh))
        self._lanes = lanes
        self.most_lanes = self._most_lanes(self.layout)

    @functools.cached_property
    def weights(self) -> Any:
        """The model, on the devices."""
        return self.program.place(self.model, WHOLE)

    @property
    def keys(self) -> list[tuple[str, ...]]:
        """Names for each pair's clean and corrupt example. With means, both are the clean one's."""
        return [
            tuple(hashlib.sha256(key).hexdigest()[:16] for key in pair) for pair in self.layout.keys
        ]

    def describe(self) -> dict[str, Any]:
        """Returns what a result records of how it was computed."""
        return {
            "model": Identity.of(self.model).hashed(),
            "steps": int(self.wiring.steps),
            "objective": self.objective_name,
            "ablation": self.ablation,
            "dtype": self.model.config.dtype,
            "precision": self.program.precision,
        }

    def stored(
        self, out: Out, work: dict[str, Any], **state: np.ndarray
    ) -> contextlib.AbstractContextManager[Resumable]:
        """Opens the state of some work on this task: what `out` has of it, or else that given."""
        if out is not None:
            if hosts.Hosts(self.program.mesh.devices.flat).several:
                raise InputError("Work on edges takes out= only on one host.")
            data = digest([self._clean, self._corrupt])
            goal = getattr(self.setup.objective, "fingerprint", None)
            rows = digest(list(self.layout.groups))
            work = self.describe() | work | {"data": data, "objective": goal, "rows": rows}
        return resumable(out, "edges", work, state)

    def batches(self, rows: Sequence[int], *, of: int | None = None) -> Iterator[Dealt]:
        """Yields some rows, in batches as large as suits `of` rows: by default, all the task's."""
        return self._batches(self.layout, self._clean, rows, of or len(self.layout.groups))

    def copies_of(self, row: int) -> Dealt:
        """Returns a batch in which every device has this one row."""
        return self._dealt(self.layout, self._clean, [row] * self.copies, self.copies)

    def sources(self, dealt: Dealt) -> Any:
        """Returns what the runs of a batch share."""
        # Neither the objective nor the points matter here, so all of those share one program.
        setup = kernels.Setup(self.program, self.wiring, None)
        return kernels.sources(setup, (self.weights, self._means), (dealt.batch,))

    def ends(self) -> tuple[Float[np.ndarray, "example"], ...]:
        """Returns each pair's objective with every edge kept, and with none."""
        full, empty = np.zeros((2, self.count), np.float32)
        for dealt in self.batches(range(len(self.layout.groups))):
            own = (dealt.batch, self.sources(dealt))
            with_all, with_none = kernels.ends(self.setup, (self.weights,), own)
            dealt.put(with_all, full)
            dealt.put(with_none, empty)
        return full, empty

    @functools.cached_property
    def _means(self) -> PyTree | None:
        if self.ablation == "patch":
            return None
        layout, total = self.wiring.layout(self._corrupt, None), None
        rows, setup = len(layout.groups), kernels.Setup(self.program, self.wiring, None)
        for dealt in self._batches(layout, self._corrupt, range(rows), rows):
            found = hosts.fetch(kernels.totals(setup, (self.weights,), (dealt.batch,)))
            found = jax.tree.map(lambda x: x.sum(0, dtype=float), found)
            total = found if total is None else jax.tree.map(np.add, total, found)
        assert total is not None
        if not all(counts.all() for counts in jax.tree.leaves(total[1])):
            raise InputError("Every prompt is one token, so later tokens have no mean.")
        means = jax.tree.map(lambda sums, counts: (sums / counts).astype(np.float32), *total)
        return self.program.place(means, WHOLE)

    def _goal(self, objective: Any, clean: Any) -> tuple[str, Objective | None]:
        """Returns the objective's name, and the objective under its fingerprint."""
        if isinstance(objective, str) and objective == "kl":
            return objective, None
        if (objective := objective or getattr(clean, "objective", None)) is None:
            raise InputError(
                "There is nothing to explain. Pass objective=, or prompts with answers."
            )
        if not callable(objective):
            raise InputError(
                f"objective is 'kl' or a function of (output, example): {objective!r}."
            )
        example = jax.tree.map(lambda x: x[0], self._clean)

        def output_of(model: Any, example: PyTree) -> PyTree:
            return model.readout(model.init(example), example, Tap())

        output = jax.eval_shape(output_of, self.model, example)
        value = jax.eval_shape(lambda *given: objective(*given), output, example)
        if getattr(value, "shape", None) != () or not jnp.issubdtype(value.dtype, jnp.floating):
            raise InputError(f"The objective must return one floating-point number, not {value}.")
        goal = keyed(objective, lambda: traced(objective, output, example, gradients=True))
        is_ours = goal.fingerprint == getattr(objective, "fingerprint", None)
        return goal.fingerprint if is_ours else "objective", goal

    def _most_lanes(self, layout: Layout) -> int:
        needed = layout.row_bytes(self.setup.points)
        return self._lanes or self._budget.rows(tokens=layout.tokens, per_row=needed)

    def _batches(
        self, layout: Layout, data: PyTree, rows: Sequence[int], of: int
    ) -> Iterator[Dealt]:
        # The batches are made equal, so that the last is not mostly padding.
        calls = ceil_div(of, self.copies * self._most_lanes(layout))
        size = self.copies * ceil_div(of, self.copies * calls)
        for first in range(0, len(rows), size):
            yield self._dealt(layout, data, rows[first : first + size], size)

    def _dealt(self, layout: Layout, data: PyTree, rows: Sequence[int], size: int) -> Dealt:
        pairs = np.full((size, max(map(len, layout.groups))), -1)
        for own, row in zip(pairs, rows, strict=False):
            own[: len(layout.groups[row])] = layout.groups[row]
        # Padding repeats real work, so that it holds nothing that is not finite.
        padded = [*rows, *[rows[0]] * (size - len(rows))]
        firsts = np.array([layout.groups[row][:1] for row in padded])
        batch = kernels.Batch(
            jax.tree.map(lambda *parts: np.stack(parts), *map(layout.row, padded)),
            jax.tree.map(lambda x: x[np.where(pairs < 0, firsts, pairs)], data),
            (pairs >= 0).astype(np.float32),  # type: ignore[arg-type]
        )
        return Dealt(self.program.place(batch, BY_LANE), pairs, len(rows))


def require_gap(full: Float[np.ndarray, "example"], empty: Float[np.ndarray, "example"]) -> None:
    """Refuses pairs whose clean and corrupt runs score alike, or have no finite score."""
    if len(bad := np.flatnonzero(~np.isfinite(full + empty))):
        raise InputError(
            f"The objective of example {bad[0]} is NaN or infinite. In float16, try a wider type."
        )
    if abs(np.mean(full - empty, dtype=float)) > SMALLEST_GAP:
        return
    cause = "Make the corrupt examples remove what the answer depends on."
    if (typical := np.abs(full - empty).mean()) > 10 * SMALLEST_GAP:
        cause = (
            f"Single pairs differ by about {typical:.2g}, in both directions, which cancels. Make "
            "each pair's answer the one that its clean example calls for."
        )
    raise InputError(
        f"The objective averages {full.mean():.4f} with every edge and {empty.mean():.4f} with "
        f"none. They barely differ, so there is nothing for a circuit to explain. {cause}"
    )
