"""The report of a run without edits: how well a reasoner solves its puzzles."""

import pandas as pd
import xarray as xr

from analysis.effects import measures
from analysis.figures.of_estimates import curves
from analysis.figures.panels import Curve
from analysis.statistics import PERCENT
from experiments.output import wording
from experiments.output.report import METHOD, Report, Section
from hrm_jax import arc, boards, tasks, watch
from hrm_jax.grids import Grids

SHARES = {"cell_accuracy": "Cells right", "solved": "Puzzles solved"}
_BOARDS_IN_A_REPORT, _CELLS_TO_STEP = 30, 600_000
# Each metric's label, and its scale.
_ROWS = {
    "solved": ("Puzzles solved (%)", 100),
    "cell_accuracy": ("Cells right (%)", 100),
    "blank_accuracy": ("Blanks right (%)", 100),
    "colour_accuracy": ("Coloured cells right (%)", 100),
    "right_size": ("Grids of the right size (%)", 100),
    "connected": ("Paths that join S to G (%)", 100),
    "optimal": ("Shortest paths (%)", 100),
    "path_overlap": ("Overlap with the given path (%)", 100),
    "hamming": ("Cells wrong", 1),
    "violations": ("Violations", 1),
    "givens_overwritten": ("Givens overwritten", 1),
    "steps_run": ("Steps run", 1),
}


def headline(result: xr.Dataset) -> str:
    """Says in a sentence how the unedited model does."""
    solved = wording.shown(_percent(result, "baseline_solved"), within=PERCENT, unit="%")
    right = _percent(result, "baseline_cell_accuracy")
    cells = wording.shown(right, within=PERCENT, unit="%")
    count = f"{int(result.baseline_solved.sum())} of {result.sizes['example']} puzzles"
    return f"Unedited, the model solves {count}, {solved}, with {cells} of cells right."


def _percent(result: xr.Dataset, name: str) -> xr.DataArray:
    return 100 * measures.by_unit(result, result[name].astype(float))


def progress_section(result: xr.Dataset) -> Section:
    """Shows the unedited answer getting better, or not, from step to step."""
    by_step = {
        title: {"Unedited": Curve.of(_percent(result, f"baseline_{metric}_by_step"), PERCENT)}
        for metric, title in SHARES.items()
    }
    return Section(
        "The unedited run",
        "The answer as it stands after each step. Bands are 95% intervals over puzzles.",
        curves(by_step, "After step", "%"),
    )


def stepping(result: xr.Dataset, puzzles: Grids, first: int = 0) -> list[Section]:
    """Returns a viewer of the answer after each step, for as many puzzles as keep a page small."""
    if "answer_by_step" not in result or (one := result.answer_by_step[0].size) > _CELLS_TO_STEP:
        return []
    order = [first, *(n for n in range(result.sizes["example"]) if n != first)]
    shown = order[: min(_CELLS_TO_STEP // one, _BOARDS_IN_A_REPORT)]
    text = f"The answer after each step, for {len(shown)} of the {len(order):,} puzzles."
    return [Section("Boards, step by step", text, view=watch(result.isel(example=shown), puzzles))]


def answered(result: xr.Dataset, puzzles: Grids, example: int) -> list[boards.Board]:
    """Returns a puzzle and the unedited answer to it."""
    digits = result.baseline_answer.values[example]
    return [boards.question(puzzles, example), boards.answer(puzzles, example, digits, "Unedited")]


def report(result: xr.Dataset, summary: pd.DataFrame, puzzles: Grids) -> Report:
    """Reports the scores and shows the answers."""
    table = pd.DataFrame(
        [
            (label, *wording.with_interval(rows, "mean", scale=scale, digits=1 if scale > 1 else 2))
            for metric, (label, scale) in _ROWS.items()
            if len(rows := summary[summary.metric == metric])
        ],
        columns=["Metric", "Mean [95% interval]"],
    )
    shown = range(min(len(puzzles), _BOARDS_IN_A_REPORT))
    pairs = [board for example in shown for board in answered(result, puzzles, example)]
    sections = [
        Section("Scores", f"Means over puzzles. {METHOD}", table=table),
        *([progress_section(result)] if "solved_by_step" in result else []),
        *stepping(result, puzzles),
        Section(
            "Answers",
            f"The first {len(shown)} of {len(puzzles)}. {boards.key(puzzles)}",
            boards=[pairs],
        ),
    ]
    findings = [headline(result)]
    if isinstance(puzzles, arc.Pairs):
        findings, table, sections[0] = _by_task(result, puzzles)
    return Report(f"Solving {tasks.of_puzzles(puzzles).title}", findings, table, sections)


def _by_task(result: xr.Dataset, pairs: arc.Pairs) -> tuple[list[str], pd.DataFrame, Section]:
    """Returns ARC's findings, table and first section. A task's pairs are not independent."""
    votes = arc.vote(result, pairs)
    rows = {
        f"pass@{k}, {what} (%)": wording.shown(100.0 * votes[name].sel(k=k), within=PERCENT)
        for name, what in (("passed", "share of inputs"), ("all_passed", "all inputs"))
        for k in votes.k.values
    }
    for metric in ("solved", "colour_accuracy", "right_size"):
        by_task = _percent(result, metric)
        rows[f"One attempt: {_ROWS[metric][0].lower()}"] = wording.shown(by_task, within=PERCENT)
    table = pd.DataFrame(rows.items(), columns=["Metric", "Mean [95% interval]"])
    count = len(set(zip(pairs.fields["task"], pairs.fields["pair"], strict=True)))
    finding = (
        f"With {len(pairs):,} attempts at {count:,} test inputs of {votes.sizes['example']:,} "
        f"tasks, pass@2 is {rows['pass@2, share of inputs (%)']}%."
    )
    text = f"Means over tasks. TRM reports the share of a task's inputs, and HRM all. {METHOD}"
    return [finding], table, Section("Scores", text, table=table)
