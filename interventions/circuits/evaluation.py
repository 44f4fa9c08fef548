"""Runs circuits, and measures how much of the model's behaviour they keep at each size."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, Literal

import jax
import numpy as np
import xarray as xr
from jaxtyping import Bool

from interventions.circuits import kernels
from interventions.circuits.circuit import Circuit, ranked
from interventions.circuits.task import SMALLEST_GAP, Ablation, Task, require_gap
from interventions.circuits.wiring import Objective
from interventions.errors import InputError
from interventions.planning.job import check_number
from interventions.running.driver import Progress
from interventions.running.program import WHOLE
from interventions.store import Out

# The shares of the edges at which the benchmark MIB (arXiv 2504.13151) evaluates circuits.
MIB_SHARES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def run_circuit(
    model: Any,
    clean: Any,
    corrupt: Any,
    circuits: Circuit | Sequence[Circuit] | Mapping[str, Circuit],
    *,
    objective: Objective | Literal["kl"] | None = None,
    ablation: Ablation = "patch",
    precision: str = "highest",
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Progress | None = None,
    out: Out = None,
) -> xr.Dataset:
    """Runs the clean examples with every edge outside a circuit cut.

    A list or a dict of circuits adds the dimension `circuit`. The other arguments are those of
    `score_edges`.

    Returns:
        For each example, `objective` and `kl`, the divergence from the whole model; and the
        objective with every edge, `full`, and with none, `empty`. `faithfulness` is
        (objective - empty) / (full - empty), of their means; it is NaN if those two barely differ.
    """
    listed: Any = [circuits] if isinstance(circuits, Circuit) else circuits
    if isinstance(listed, list | tuple):
        listed = dict(enumerate(listed))
    if not isinstance(listed, Mapping) or {type(x) for x in listed.values()} != {Circuit}:
        raise InputError("Give a Circuit, or a list or a dict of them. Make one with Circuit.of.")
    for circuit in listed.values():
        circuit.require_for(model)
    if len(steps := {circuit.steps for circuit in listed.values()}) > 1:
        raise InputError(f"These circuits are of runs of different lengths: {sorted(steps)} steps.")
    options: dict[str, Any] = {"precision": precision, "lanes": lanes, "devices": devices}
    options |= {"objective": objective, "ablation": ablation, "steps": steps.pop()}
    result = _evaluate(Task(model, clean, corrupt, **options), list(listed.values()), out, progress)
    result = with_faithfulness(result.assign_coords(circuit=list(listed)))
    return result.isel(circuit=0).drop_vars("circuit") if isinstance(circuits, Circuit) else result


def faithfulness(
    model: Any,
    clean: Any,
    corrupt: Any,
    scores: xr.Dataset,
    *,
    sizes: Sequence[int] | None = None,
    signed: bool = True,
    random: int = 3,
    in_sample: bool = False,
    seed: int = 0,
    objective: Objective | Literal["kl"] | None = None,
    ablation: Ablation | None = None,
    precision: str = "highest",
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Progress | None = None,
    out: Out = None,
) -> xr.Dataset:
    """Runs the circuits of the best edges at several sizes, on pairs that did not choose them.

    Args:
        model: As for `score_edges`, like all arguments that are not described here.
        clean: Held-out examples.
        corrupt: Their corrupt partners.
        scores: From `score_edges`.
        sizes: Numbers of edges. By default MIB's ten, from 0.1% of them to all.
        signed: Also rank the edges as `Circuit.top` does with `signed`.
        random: How many random rankings to run beside those.
        in_sample: Allow pairs that the scores were computed on, which flatters the circuits.
        seed: For the random rankings.
        ablation: By default, that of the scores.

    Returns:
        What `run_circuit` does, by `ranking` ("absolute", "signed", "random 0", ...) and `share`.
        At MIB's sizes it also has each ranking's area under the faithfulness, `cpr`, and between
        that and 1, `cmd`. MIB reports the first for "signed" and the second for "absolute".
    """
    whole = Circuit.scored_in(model, scores)
    total = len(whole.graph)
    check_number("random", random, 0, 1000)
    check_number("seed", seed, 0, 2**32 - 1)
    shares, counts = _sizes(sizes, total)
    options: dict[str, Any] = {"precision": precision, "lanes": lanes, "devices": devices}
    options |= {"objective": objective, "ablation": ablation or scores.attrs["ablation"]}
    task = Task(model, clean, corrupt, steps=whole.steps, **options)
    if (seen := _seen(task, scores)).any() and not in_sample:
        raise InputError(
            f"{seen.sum():,} of these {len(seen):,} pairs, starting with example {seen.argmax()}, "
            "chose the edges, as they are or with clean and corrupt swapped. A circuit looks "
            "better on those. Give other pairs, or pass in_sample=True."
        )
    orders = {"absolute": ranked(whole.graph, scores, signed=False)}
    if signed:
        orders["signed"] = ranked(whole.graph, scores, signed=True)
    for draw in range(random):
        orders[f"random {draw}"] = np.random.default_rng([seed, draw]).permutation(total)
    require_gap(*task.ends())
    circuits = [whole.first(order, count) for order in orders.values() for count in counts]
    numbers = np.arange(len(circuits)).reshape(len(orders), -1)
    result = _evaluate(task, circuits, out, progress).drop_vars("edges")
    result = result.isel(circuit=xr.Variable(("ranking", "share"), numbers))
    result = result.assign_coords(ranking=list(orders), share=shares, edges=("share", counts))
    return with_faithfulness(result.assign_attrs(seen=int(seen.sum())))


def with_faithfulness(result: xr.Dataset) -> xr.Dataset:
    """Adds what is computed from the examples' means. Call it again after selecting or joining."""
    gap = (result.full.astype(float) - result.empty).mean("example", skipna=False)
    kept = (result.objective.astype(float) - result.empty).mean("example", skipna=False)
    result = result.assign(faithfulness=kept / gap.where(abs(gap) > SMALLEST_GAP))
    if "share" in result.dims and tuple(result.share.values) == MIB_SHARES:
        result["cpr"] = result.faithfulness.integrate("share")
        result["cmd"] = abs(1 - result.faithfulness).integrate("share")
    return result


def _seen(task: Task, scores: xr.Dataset) -> Bool[np.ndarray, "example"]:
    """Marks the pairs that some scores were computed on. With means, only the clean ones count."""
    theirs = zip(scores.clean_key.values.tolist(), scores.corrupt_key.values.tolist(), strict=True)
    if "mean" in (task.ablation, scores.attrs["ablation"]):
        return np.isin([clean for clean, _ in task.keys], scores.clean_key.values)
    known = set(map(frozenset, theirs))
    return np.array([frozenset(pair) in known for pair in task.keys])


def _sizes(sizes: Any, total: int) -> tuple[list[float], list[int]]:
    """Returns the circuits' shares of the edges, and their numbers of edges."""
    if sizes is None:
        return list(MIB_SHARES), [math.floor(Fraction(str(x)) * total) for x in MIB_SHARES]
    if not np.iterable(sizes) or not len(counts := list(sizes)):
        raise InputError(f"sizes is a list of numbers of edges, not {sizes!r}.")
    for count in counts:
        check_number("A size", count, 0, total)
    counts = sorted(set(map(int, counts)))
    return [count / total for count in counts], counts


def _evaluate(
    task: Task, circuits: Sequence[Circuit], out: Out, progress: Progress | None
) -> xr.Dataset:
    """Runs each distinct circuit once. The whole and the empty one go through the same program."""
    graph, rows = task.wiring.graph, len(task.layout.groups)
    everything = np.ones(len(graph), bool)
    masks = [everything, ~everything, *(circuit.kept for circuit in circuits)]
    keys = [hashlib.sha256(np.packbits(kept).tobytes()).hexdigest() for kept in masks]
    distinct = dict(zip(keys, masks, strict=True))
    values = np.zeros((2, len(distinct), task.count), np.float32)
    with task.stored(out, {"circuits": list(distinct)}, done=np.array(0), values=values) as state:
        for dealt in task.batches(range(int(state["done"]), rows)):
            own, unedited = (dealt.batch, task.sources(dealt)), None
            for number, kept in enumerate(distinct.values()):
                if progress:
                    done = int(state["done"]) * len(distinct) + number * dealt.rows
                    progress(done, rows * len(distinct))
                cut = task.program.place(graph.spread(~kept), WHOLE)
                found = kernels.outputs(task.setup, (task.weights, cut), own)
                unedited = found if unedited is None else unedited
                objective, kl = kernels.compare(task.setup, (), (dealt.batch, found, unedited))
                dealt.put(objective, state["values"][0, number])
                dealt.put(kl, state["values"][1, number])
            state.commit(done=state["done"] + dealt.rows)
    if progress:
        progress(rows * len(distinct), rows * len(distinct))
    number_of = {key: number for number, key in enumerate(distinct)}
    objective, kl = state["values"][:, [number_of[key] for key in keys]]
    by_circuit = ("circuit", "example")
    return xr.Dataset(
        {
            "objective": (by_circuit, objective[2:]),
            "kl": (by_circuit, kl[2:]),
            "full": ("example", objective[0]),
            "empty": ("example", objective[1]),
            "empty_kl": ("example", kl[1]),
        },
        {"edges": ("circuit", list(map(len, circuits))), "example": np.arange(task.count)},
        task.describe(),
    )
