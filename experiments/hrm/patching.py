"""Section 5.1 and A.7: give a puzzle the states of another, and see whose answer comes out."""

import math

import numpy as np
import pandas as pd
import xarray as xr

import interventions as iv
from analysis.effects.claims import Sample
from analysis.figures.panels import Curve
from analysis.statistics import POINTS
from experiments.commands import solve
from experiments.hrm import paper
from experiments.hrm.bench import STATES, Bench
from experiments.hrm.figures import curves
from experiments.hrm.protocol import HARMLESS, HELPS, HURTS
from experiments.hrm.view import Setup, View
from experiments.output.report import Report, Section
from experiments.output.wording import number, shown
from experiments.study.points import change
from experiments.study.suite import Results
from experiments.study.verdicts import Claim, along, conclude
from hrm_jax import boards
from hrm_jax.grids import Grids

_NAMES = {
    "early": "z_H, early",
    "late": "z_H, late",
    "both": "Both states",
    "row": "z_H, in one row's cells",
    "masked": "z_H, on boards that lack one row",
}
_MASKED = (
    " Its row-masked one is on made-up inputs. Ours blanks one row of each solution, and patches "
    "all of z_H."
)


def _windows(setup: Setup) -> dict[str, range]:
    """The paper's steps in its run of 8, or as many of them as fit."""
    steps = min(setup.steps, 8)
    half = steps // 2
    early, late = range(1, max(half, 2)), range(min(half + 1, steps - 1), steps)
    return {"early": early, "late": late, "both": range(steps), "row": range(1, half + 1)}


def _donors(count: int) -> np.ndarray:
    """Each puzzle's donor is the next, and the last takes the first."""
    return np.roll(np.arange(count), -1)


def _middle_row(puzzles: Grids) -> np.ndarray:
    side = math.isqrt(puzzles.question.shape[1])
    return side * (side // 2) + np.arange(side)


def run(bench: Bench) -> Results:
    """Patches each state at each step, and over the paper's spans of steps."""
    bench.require("patching", steps=2, puzzles=2)
    puzzles, at = bench.puzzles("patching"), _windows(bench)
    donor, row = _donors(len(puzzles)), _middle_row(puzzles)
    spans = {
        "early": [iv.patch("z_H", donor=donor, step=at["early"])],
        "late": [iv.patch("z_H", donor=donor, step=at["late"])],
        "both": [iv.patch(state, donor=donor, step=at["both"]) for state in STATES],
        "row": [iv.patch("z_H", donor=donor, step=at["row"], position=bench.cells.start + row)],
    }
    edits = [iv.compose(*parts, name=name) for name, parts in spans.items()]
    edits.append(iv.patch(STATES, donor=donor, step=iv.each))
    sweeps = {"pairs": _scored(bench, puzzles, edits, donor)}
    if bench.is_sudoku:
        question = np.where(np.isin(np.arange(81), row), 0, puzzles.solution).astype(np.uint8)
        edit = iv.compose(iv.patch("z_H", donor=donor, step=at["row"]), name="masked")
        sweeps["masked"] = _scored(bench, type(puzzles)(question, puzzles.solution), [edit], donor)
    return Results.of(sweeps, boards=_one_pair(bench, sweeps["pairs"]))


def _scored(bench: Bench, puzzles: Grids, edits: list[iv.Edit], donor: np.ndarray) -> xr.Dataset:
    """Sweeps, and adds the share of cells that match the donor's solution."""
    result = bench.sweep(puzzles, edits, by_step=True)
    theirs = xr.DataArray(puzzles.solution[donor], dims=("example", "at_cell"))
    is_scored = xr.DataArray(puzzles.labels[donor] != 0, dims=theirs.dims)
    answers = {str(name): x for name, x in result.items() if "answer" in str(name)}
    return result.assign(
        {
            n.replace("answer", "donor_agreement"): (x == theirs).where(is_scored).mean("at_cell")
            for n, x in answers.items()
        }
    )


def _one_pair(bench: Bench, pairs: xr.Dataset) -> xr.Dataset:
    """Runs Figure 4's patch, on the paper's pair under --paper, or on the first puzzle solved."""
    pair = list(paper.PATCH_PAIR.values())
    if bench.protocol.name != "paper" or len(bench.data) <= max(pair):
        first = int(pairs.baseline_solved.argmax("example"))
        pair = [first, (first + 1) % pairs.sizes["example"]]
    edit = iv.patch("z_H", donor=[1, 0], step=_windows(bench)["late"][0])
    return bench.sweep(bench.data[pair], edit, by_step=True).assign_coords(example=pair)


def report(view: View) -> Report:
    """Tests whether z_H carries one puzzle's solution."""
    pairs, at = view["pairs"], _windows(view)
    spans = {name: iv.grid_of(pairs, name) for name in at}
    if view.is_sudoku:
        spans["masked"] = iv.grid_of(view["masked"], "masked")
    stop = {"at_step": at["both"][-1]}
    soon = {name: change(x, "cell_accuracy_by_step").sel(stop) for name, x in spans.items()}
    late, single = spans["late"].sel(stop), iv.grid_of(pairs, "patch", "site", "step")
    overwritten: Sample = "this task has no givens"
    if "givens_overwritten" in late:
        overwritten = late.givens_overwritten_by_step - late.baseline_givens_overwritten_by_step
    givens = int((view.data.question > 0).sum(1).max())
    after = f"after step {stop['at_step']}"
    # At step 0 every puzzle has the same states.
    moved = change(single).sel(step=slice(1, None))
    claims = [
        Claim(f"Patching z_H early hurts, {after}.", {"": soon["early"]}, **HURTS, paper="-53.1"),
        Claim(
            f"Patching z_H late hurts more than early, {after}.",
            {"": soon["late"] - soon["early"]},
            **HURTS,
            paper="-8.6",
        ),
        Claim(f"Patching both states hurts, {after}.", {"": soon["both"]}, **HURTS, paper="-65.4"),
        Claim(
            "A late patch rewrites more than one given cell.",
            {"": overwritten},
            **HELPS,
            within=(-givens, givens),
            paper="Seen in one pair",
        ),
        Claim(
            "After a late patch, the answer is nearer to the donor's solution than to its own.",
            {"": 100 * (late.donor_agreement_by_step - late.cell_accuracy_by_step)},
            **HELPS,
        ),
        Claim(
            "The damage lasts: a patch of z_H at any one step hurts the final answer.",
            along(moved.sel(site="z_H"), "step"),
            **HURTS,
        ),
        Claim(
            "A patch of z_L at one step changes nothing.",
            along(moved.sel(site="z_L"), "step"),
            **HARMLESS,
        ),
    ]
    at["masked"] = at["row"]
    rows = [
        {
            "Patched": _NAMES[name],
            "Steps": f"{at[name][0]} to {at[name][-1]}",
            "Paper": number(paper.PATCH.get(name)),
            f"Ours, {after}": shown(soon[name]),
            "Gain in the donor's cells": shown(change(x, "donor_agreement_by_step").sel(stop)),
            "Ours, at the end": shown(change(x)),
        }
        for name, x in spans.items()
    ]
    panels = {
        title: {s: Curve.of(change(single, metric).sel(site=s), POINTS) for s in STATES}
        for title, metric in (
            ("Ours: own solution", "cell_accuracy"),
            ("Ours: donor's solution", "donor_agreement"),
        )
    }
    panels[paper.LABEL] = {
        "z_H": Curve(list(paper.PATCH_BY_STEP), list(paper.PATCH_BY_STEP.values()))
    }
    sections = [
        Section(
            "Spans of steps (A.7)",
            "Each puzzle keeps its own input and takes its states from the next puzzle's run. "
            "Changes are in points. The paper's figures are for one pair after 8 steps."
            + (_MASKED if view.is_sudoku else ""),
            table=pd.DataFrame(rows),
        ),
        Section(
            "One step at a time",
            "Changes in the final answer's agreement with each solution. The paper's authors "
            "published the right panel later, from 250 pairs.",
            curves(panels, "Patched step", "Change (points)"),
        ),
        _boards(view, view["boards"], at["late"][0], stop["at_step"]),
    ]
    headline = solve.headline(pairs)
    return conclude("Patching between puzzles", [headline], claims, sections)


def _boards(view: View, result: xr.Dataset, patched: int, stop: int) -> Section:
    (own, donor), data = result.example.values.tolist(), view.data
    steps = list(dict.fromkeys([patched - 1, patched, stop, view.last]))
    rows = [
        [
            boards.question(data, own),
            boards.answer(data, own, data.solution[own], "")._replace(caption="Its solution"),
            boards.question(data, donor),
            boards.answer(data, donor, data.solution[donor], "")._replace(caption="Its solution"),
        ]
    ]
    for name, course in (
        ("Unedited", result.baseline_answer_by_step),
        ("Patched", result.answer_by_step),
    ):
        answers = course.values[0]
        rows.append(
            [
                boards.by_rules(data, own, answers[t], answers[max(t - 1, 0)], f"{name}, step {t}")
                for t in steps
            ]
        )
    key = (
        "In the lower rows, intact clues are bold on blue, cells that break a rule are underlined "
        "on red, and the others are green. A cell that changed in that step has a yellow frame."
    )
    text = f"Puzzle {own} takes z_H from puzzle {donor} as it enters step {patched}. "
    return Section(
        "One pair (Figures 4 and 9)",
        text + (key if view.is_sudoku else boards.key(data)),
        boards=rows,
    )
