"""`score_edges`: how much each edge matters, from gradients, by patching it, or by learning."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np
import xarray as xr
from jaxtyping import Float, Int

from interventions.circuits import kernels, mask
from interventions.circuits.circuit import Circuit
from interventions.circuits.task import Ablation, Task, require_gap
from interventions.circuits.wiring import Objective
from interventions.devices import hosts
from interventions.errors import InputError, suggest
from interventions.planning.job import check_number
from interventions.running.driver import Progress
from interventions.running.program import BY_LANE, WHOLE
from interventions.store import Out
from interventions.store.trees import digest

Method = Literal["eap", "eap-ig", "exact", "mask"]
POINTS, MOST_POINTS = 5, 256
_NO_EDGE = -1


class _Found(NamedTuple):
    """The edges' mean scores, and each pair's objective with every edge and with none."""

    scores: Float[np.ndarray, "edge"]
    full: Float[np.ndarray, "example"]
    empty: Float[np.ndarray, "example"]


def score_edges(
    model: Any,
    clean: Any,
    corrupt: Any = None,
    *,
    method: Method = "eap-ig",
    integrate: int | None = None,
    edges: Circuit | None = None,
    recipe: mask.MaskRecipe | None = None,
    objective: Objective | Literal["kl"] | None = None,
    ablation: Ablation = "patch",
    steps: int | None = None,
    precision: str = "highest",
    lanes: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    progress: Progress | None = None,
    out: Out = None,
) -> xr.Dataset:
    """Scores each edge by the change in the mean objective when that edge alone is cut.

    A cut edge carries its sender's output on the corrupt example, in a run of the clean one.

    Args:
        model: A decoder, an HRM or a TRM.
        clean: Prompts or puzzles.
        corrupt: One for each of those, of the same length. For means, any examples.
        method: "eap" estimates every score from the clean run's gradient, and "eap-ig" from its
            mean on the way from the corrupt embedding to the clean one. "exact" makes a run for
            each edge. "mask" learns an order of the edges, so its scores only rank them.
        integrate: For "eap-ig", the number m of points k/m, for k from 1 to m. By default 5.
        edges: For "exact", score only these.
        recipe: For "mask", how to learn it.
        objective: `fn(output, example)`, a differentiable number; or "kl", the divergence from the
            clean run. By default `clean.objective`.
        ablation: With "mean", a cut edge carries its sender's mean over `corrupt`, or else `clean`.
        steps: For HRM and TRM, how many to run.
        precision: As for `sweep`.
        lanes: Rows that each device runs at once. By default, chosen from its memory.
        devices: As for `sweep`.
        progress: Called with the work done and the total.
        out: A folder for the state of the work. The same call resumes from it.

    Returns:
        `score` over `edge`, labelled by `sender` and `receiver`; and each example's objective with
        every edge kept, `full`, and with none, `empty`.
    """
    points = _points(method, integrate, edges, recipe, objective)
    if edges is not None:
        edges.require_for(model)
        if steps not in (None, edges.steps):
            raise InputError(f"Those edges are of a run of {edges.steps} steps, not {steps}.")
        steps = edges.steps
    options: dict[str, Any] = {"precision": precision, "lanes": lanes, "devices": devices}
    options |= {"objective": objective, "ablation": ablation, "steps": steps}
    task = Task(model, clean, corrupt, points=points, **options)
    graph, report = task.wiring.graph, progress or (lambda done, total: None)
    chosen = np.arange(len(graph)) if edges is None else np.flatnonzero(edges.kept)
    attrs: dict[str, Any] = {"method": method}
    extra: dict[str, Any] = {}
    if method in ("eap", "eap-ig"):
        found, attrs = _from_gradients(task, out, report), attrs | {"integrate": points}
    else:
        require_gap(*(ends := task.ends()))
        if method == "exact":
            found = _Found(_exact(task, chosen, out, report), *ends)
        else:
            recipe = recipe or mask.MaskRecipe()
            towards_corrupt = float(np.sign(np.mean(ends[1] - ends[0])))
            importance, losses = mask.learn(task, recipe, towards_corrupt, out, report)
            found, attrs = _Found(towards_corrupt * importance, *ends), attrs | recipe.model_dump()
            extra["loss"] = ("update", losses)
    if not np.isfinite(found.scores).all():
        raise InputError("Some scores are NaN or infinite. In float16, try a wider type.")
    if method != "exact" and not found.scores.any():
        raise InputError("Every score is 0: the objective has no gradient, as with an argmax.")
    senders, receivers = graph.names(chosen)
    clean_keys, corrupt_keys = zip(*task.keys, strict=True)
    nodes = graph.senders, graph.receivers.values()
    depths = [np.array([graph.depth[node] for node in own], np.int32) for own in nodes]
    return xr.Dataset(
        {
            "score": ("edge", found.scores.astype(np.float32)),
            "full": ("example", found.full),
            "empty": ("example", found.empty),
            **extra,
        },
        {
            "sender": ("edge", senders),
            "receiver": ("edge", receivers),
            "sender_depth": ("edge", depths[0][graph.sender[chosen]]),
            "receiver_depth": ("edge", depths[1][graph.receiver[chosen]]),
            "example": np.arange(task.count),
            "clean_key": ("example", list(clean_keys)),
            "corrupt_key": ("example", list(corrupt_keys)),
        },
        task.describe() | attrs,
    )


def _points(method: str, integrate: Any, edges: Any, recipe: Any, objective: Any) -> int:
    """Checks the arguments that only one method takes, and returns the points of its gradient."""
    if method not in (methods := get_args(Method)):
        raise InputError(f"There is no method {method!r}. {suggest(method, methods)}")
    own = {
        "integrate": (integrate, "eap-ig"),
        "edges": (edges, "exact"),
        "recipe": (recipe, "mask"),
    }
    for name, (value, owner) in own.items():
        if value is not None and method != owner:
            raise InputError(f"{name}= is for method={owner!r}, not {method!r}.")
    if edges is not None and not (isinstance(edges, Circuit) and len(edges)):
        raise InputError("edges= takes a Circuit with some edges, such as Circuit.of(model, ...).")
    if recipe is not None and not isinstance(recipe, mask.MaskRecipe):
        raise InputError(f"recipe= takes a MaskRecipe, not {recipe!r}.")
    points = (POINTS if integrate is None else integrate) if method == "eap-ig" else 1
    check_number("integrate", points, 1, MOST_POINTS)
    if (
        method.startswith("eap")
        and points == 1
        and isinstance(objective, str)
        and objective == "kl"
    ):
        raise InputError(
            "The KL divergence is least in the clean run, so its gradient there is 0. Use eap-ig "
            "with several points, exact or mask."
        )
    return int(points)


def _from_gradients(task: Task, out: Out, progress: Progress) -> _Found:
    graph, rows = task.wiring.graph, len(task.layout.groups)
    full, empty = np.zeros((2, task.count), np.float32)
    start = {"done": np.array(0), "sums": np.zeros(len(graph)), "full": full, "empty": empty}
    with task.stored(out, {"points": task.setup.points}, **start) as state:
        progress(int(state["done"]), rows)
        for dealt in task.batches(range(int(state["done"]), rows)):
            own = (dealt.batch, task.sources(dealt))
            sums, with_all, with_none = kernels.gradient_scores(task.setup, (task.weights,), own)
            dealt.put(with_all, state["full"])
            dealt.put(with_none, state["empty"])
            sums = hosts.fetch(sums).sum(0, dtype=float)[graph.place]
            state.commit(done=state["done"] + dealt.rows, sums=state["sums"] + sums)
            progress(int(state["done"]), rows)
        with state.discarded_if_refused():
            require_gap(state["full"], state["empty"])
    return _Found(state["sums"] / task.count, state["full"], state["empty"])


def _exact(
    task: Task, chosen: Int[np.ndarray, "edge"], out: Out, progress: Progress
) -> Float[np.ndarray, "edge"]:
    """Returns the true effects. Each is against a run of the same program that cuts nothing."""
    graph, rows = task.wiring.graph, len(task.layout.groups)
    stages = graph.stage[graph.receiver[chosen]]
    # The runs of a row: for each stage, one that cuts nothing and then one for each of its edges.
    firsts = np.flatnonzero(np.diff(stages, prepend=-1))
    places = np.insert(graph.place[chosen], firsts, _NO_EDGE).astype(np.int32)
    stages = np.insert(stages, firsts, stages[firsts]).astype(np.int32)
    size = task.copies * task.most_lanes
    start = {"done": np.array(0), "sums": np.zeros(len(places)), "row": np.zeros(len(places))}
    with task.stored(out, {"exact": digest(places)}, **start) as state:
        for row in range(int(state["done"]) // len(places), rows):
            dealt = task.copies_of(row)
            traced = kernels.trace(task.setup, (task.weights,), (dealt.batch, task.sources(dealt)))
            first = int(state["done"]) % len(places)
            while first < len(places):
                progress(int(state["done"]), rows * len(places))
                last = first + int((stages[first : first + size] == stages[first]).sum())
                cut = np.pad(places[first:last], (0, first + size - last), constant_values=_NO_EDGE)
                common = (task.weights, task.program.place(stages[first], WHOLE))
                own = (dealt.batch, traced, task.program.place(cut, BY_LANE))
                values = hosts.fetch(kernels.cut_each(task.setup, common, own))[: last - first]
                state["row"][first:last] = values[:, dealt.pairs[0] >= 0].sum(1, dtype=float)
                ended = {"sums": state["sums"] + state["row"]} if last == len(places) else {}
                state.commit(done=np.array(row * len(places) + last), **ended)
                first = last
    progress(rows * len(places), rows * len(places))
    is_baseline = places == _NO_EDGE
    baselines = state["sums"][is_baseline][np.cumsum(is_baseline) - 1]
    return (state["sums"] - baselines)[~is_baseline] / task.count
