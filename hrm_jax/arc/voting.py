"""Lets a task's variants vote on each answer, and scores the task by pass@k."""

import collections
from collections.abc import Sequence

import numpy as np
import xarray as xr

from hrm_jax.arc import canvas
from hrm_jax.arc.pairs import Pairs
from hrm_jax.arc.variants import Variant
from interventions import InputError
from interventions.extend import BASELINE, swept


def vote(result: xr.Dataset, pairs: Pairs, k: Sequence[int] = (1, 2)) -> xr.Dataset:
    """Returns scores whose examples are tasks, by `k` and by the result's conditions.

    Each answer is cropped and has its variant undone. Distinct grids are ranked by their votes, and
    then by mean confidence. A test input passes if its solution is among the first k. `passed` is
    the share of a task's inputs that do, as TRM reports it, and `all_passed` is HRM's stricter
    score. `baseline_passed` and `baseline_all_passed` are those of the unedited run.

    Args:
        result: Of a sweep of all these pairs, with the standard metrics.
        pairs: From `read` or `encode`.
        k: The numbers of attempts.
    """
    if not isinstance(pairs, Pairs) or not {"answer", "confidence"} <= set(result):
        raise InputError("vote needs ARC's pairs, and a sweep of them with the standard metrics.")
    if not np.array_equal(result.example, np.arange(len(pairs))) or result.answer.isnull().any():
        raise InputError("vote needs a finished result for all of these pairs, in their order.")
    variants = list(map(Variant.parse, pairs.fields["variant"]))
    by_task: dict[str, dict[int, list[int]]] = collections.defaultdict(dict)
    for example, (task, pair) in enumerate(
        zip(pairs.fields["task"], pairs.fields["pair"], strict=True)
    ):
        by_task[task].setdefault(pair, []).append(example)

    def grid(example: int, tokens: np.ndarray) -> tuple[object, ...]:
        found = variants[example].undo(canvas.crop(tokens.astype(int)))
        return (found.shape, found.tobytes()) if found.size else ()

    def place(examples: list[int], answers: np.ndarray, confidence: np.ndarray) -> float:
        """Returns the solution's place among the grids that got votes, from 1."""
        votes = collections.defaultdict(list)
        for example in examples:
            votes[grid(example, answers[example])].append(confidence[example])
        ranked = sorted(votes, key=lambda x: (len(votes[x]), np.mean(votes[x])), reverse=True)
        solution = grid(examples[0], pairs.solution[examples[0]])
        return ranked.index(solution) + 1 if solution in votes else np.inf

    def passed(answers: np.ndarray, confidence: np.ndarray) -> np.ndarray:
        places = ([place(x, answers, confidence) for x in own.values()] for own in by_task.values())
        return np.array([np.less_equal.outer(own, k).mean(0) for own in places])

    scores = xr.Dataset()
    for prefix in ("", BASELINE):
        given = (result[prefix + x].drop_vars("example") for x in ("answer", "confidence"))
        share = xr.apply_ufunc(
            passed,
            *given,
            input_core_dims=[["example", "at_cell"], ["example"]],
            output_core_dims=[["example", "k"]],
            exclude_dims={"example"},
            vectorize=True,
        )
        scores[f"{prefix}passed"], scores[f"{prefix}all_passed"] = share, share == 1
    labels = {"example": np.arange(len(by_task)), "task": ("example", list(by_task)), "k": list(k)}
    return scores.assign_coords(labels).transpose("example", *swept(result), "k")
