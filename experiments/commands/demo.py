"""The demo: zero each state as it enters each step, and as it enters every step."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import interventions as iv
from analysis.figures import of_steps
from experiments.commands import solve
from experiments.output.report import METHOD, Report, Section
from experiments.output.wording import with_interval
from hrm_jax import Reasoner, boards
from hrm_jax.grids import Grids

STATES = ["z_H", "z_L"]
_MOST_BOARDS = 16


def run(model: Reasoner, puzzles: Grids, *, steps: int, **options: Any) -> xr.Dataset:
    """Runs the sweep. `options` go to `sweep`."""
    edit = iv.zero(STATES, step=iv.each([*range(steps), "all"]))
    return iv.sweep(model, puzzles, edit, steps=steps, by_step=True, **options)


def report(result: xr.Dataset, summary: pd.DataFrame, puzzles: Grids) -> Report:
    """Reports the paired changes, the recovery after each edit, and one puzzle's boards."""
    edited = summary[summary.edit != "none"]
    accuracy, solved = (edited[edited.metric == metric] for metric in solve.SHARES)
    table = pd.DataFrame(
        {
            "Zeroed": accuracy.site.to_numpy(),
            "At step": accuracy.step.to_numpy(),
            "Cells right (points)": with_interval(accuracy, "change"),
            "Puzzles solved (points)": with_interval(solved, "change"),
        }
    )
    sections = [
        Section(
            "What zeroing a state changes",
            "The state is set to zero, at every position, as it enters one step or all of them. "
            "The run then goes on untouched and is scored after its last step. Changes are "
            "against the same puzzle's unedited run; bands are 95% intervals over puzzles.",
            of_steps.change_by_step(summary, solve.SHARES),
        ),
        recovery_section(result),
        solve.progress_section(result),
        *solve.stepping(result, puzzles, most_hurt(result)),
        one_puzzle(result, puzzles),
        Section(
            "Every condition",
            "Paired changes in points, with 95% intervals over puzzles. Each interval "
            f"stands alone: they are not widened for the number of conditions. {METHOD}",
            table=table,
        ),
    ]
    findings = [_finding(state, accuracy[accuracy.site == state]) for state in STATES]
    return Report("Zeroing z_H and z_L", [solve.headline(result), *findings], table, sections)


def _finding(state: str, rows: pd.DataFrame) -> str:
    worst = rows[rows.step != "all"].nsmallest(1, "change")
    return (
        f"Zeroing {state} at every step changes cells right by "
        f"{with_interval(rows[rows.step == 'all'], 'change')[0]} points. Of single steps, step "
        f"{worst.step.item()} ends lowest: {with_interval(worst, 'change')[0]}."
    )


def recovery_section(result: xr.Dataset) -> Section:
    """Follows each zeroing from the step where it is made."""
    course = result.cell_accuracy_by_step.drop_sel(step="all").mean("example")
    return Section(
        "Damage and recovery",
        "A late edit leaves fewer steps to recover in, so its final effect mixes how much a step "
        "matters with how much time is left. Here each line follows one zeroing from the step "
        "where it is made.",
        of_steps.recovery(
            course, result.baseline_cell_accuracy_by_step.mean("example"), "Cells right"
        ),
    )


def most_hurt(result: xr.Dataset) -> int:
    """Returns the puzzle that zeroing hurts most, among those solved if there are any."""
    damage = (result.hamming - result.baseline_hamming).sum(["site", "step"])
    return int(np.lexsort((damage, result.baseline_solved))[-1])


def one_puzzle(result: xr.Dataset, puzzles: Grids) -> Section:
    """Shows the boards of that puzzle."""
    example = most_hurt(result)
    which = "puzzles that the model solves" if result.baseline_solved.any() else "puzzles"
    steps = result.attrs["steps"]
    shown = np.linspace(0, steps - 1, min(steps, _MOST_BOARDS), dtype=int).tolist()
    rows = [solve.answered(result, puzzles, example)]
    for state in STATES:
        answers = result.answer.sel(example=example, site=state)
        rows.append(
            [
                boards.answer(puzzles, example, answers.sel(step=step).values, f"{state} at {step}")
                for step in [*shown, "all"]
            ]
        )
    text = (
        f"Of the {which}, this is the one that zeroing hurts most, so it is not typical. Each "
        f"board is the final answer with one state zeroed at one step. {boards.key(puzzles)}"
    )
    return Section("One puzzle", text, boards=rows)
