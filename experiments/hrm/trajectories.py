"""Section 4.5: how the states move, in puzzles that the model solves and in those that it fails."""

import numpy as np
import pandas as pd
import xarray as xr

from analysis import Groups, Ratio, geometry
from analysis.effects.claims import Sample
from analysis.figures.of_estimates import paths
from analysis.figures.panels import Curve
from analysis.statistics import COSINE, NOT_NEGATIVE, PERCENT
from experiments.hrm.bench import STATES, Bench
from experiments.hrm.figures import STYLES, curves
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import NONE, shown
from experiments.study.suite import Results
from experiments.study.verdicts import Claim, conclude

_MOST_PATHS = 200
_TITLES = {"cosine": "Cosine with the step before", "update": "Size of update", "norm": "Norm"}
_RANGES = {"cosine": COSINE, "update": NOT_NEGATIVE, "norm": NOT_NEGATIVE}
_PUBLISHED = {"cosine": ("Over 0.99", NONE), "update": ("About 0", "1.5"), "norm": ("9.5", "6.8")}


def run(bench: Bench) -> Results:
    """Measures each state's mean over the cells after each step, and the answer's changes."""
    bench.require("trajectories", steps=2)
    unedited = bench.unedited("trajectories")
    pooled = np.stack([unedited[state].values for state in STATES], 1)
    axes = ("example", "site", "step")
    # Step 0 has no step before it.
    measures = {
        name: (
            axes,
            np.pad(x, ((0, 0), (0, 0), (bench.steps - x.shape[2], 0)), constant_values=np.nan),
        )
        for name, x in geometry.movement(pooled).items()
    }
    coords = {"example": unedited.example.values, "site": STATES, "step": np.arange(bench.steps)}
    solved = {"solved": ("example", unedited.solved.values)}
    states = xr.Dataset({"pooled": ((*axes, "width"), pooled)}, coords)
    answers = unedited.answer_by_step.values
    scored = bench.puzzles("trajectories").labels[:, None] != 0
    changed = ((answers[:, 1:] != answers[:, :-1]) & scored).sum(-1).astype(float)
    measures["cells_changed"] = (
        ("example", "step"),
        np.pad(changed, ((0, 0), (1, 0)), constant_values=np.nan),
    )  # type: ignore[assignment]
    return Results.of({"scores": xr.Dataset(measures, coords | solved)}, states=states)


def report(view: View) -> Report:
    """Tests whether solved puzzles settle, and failed ones wander."""
    scores = view["scores"]
    solved, pooled = scores.solved.values, view["states"].pooled.sel(site="z_H").values
    groups = {"Solved": solved, "Failed": ~solved}
    directions, shares = geometry.pca(pooled)
    plane = (pooled - pooled.mean((0, 1))) @ directions[:2].T
    high, middle = scores.sel(site="z_H"), max(view.scaled(8), 1)
    missing = next((f"no puzzle is {n.lower()}" for n, x in groups.items() if not x.any()), "")

    def contrast(values: np.ndarray) -> Sample:
        return missing or Groups(values[solved], values[~solved])

    spread = np.zeros(len(solved))
    for members in filter(np.any, groups.values()):
        ends = plane[members, -1]
        spread[members] = np.linalg.norm(ends - ends.mean(0), axis=1)
    last = high.sel(step=view.last)
    moves = 100.0 * (last.cells_changed.values > 0)
    claims = [
        Claim(
            "In solved puzzles, the mean of z_H over cells has a cosine over 0.99 at step "
            f"{middle}.",
            {"": high.cosine.sel(step=middle)[solved] if solved.any() else missing},
            above=0.99,
            paper="Over 0.99",
            digits=4,
            within=COSINE,
        ),
        Claim(
            "In failed puzzles, that mean's last update is over a tenth of its size.",
            {"": missing if solved.all() else Ratio(last["update"][~solved], last.norm[~solved])},
            above=0.1,
            paper="About 0.22",
            digits=3,
            within=NOT_NEGATIVE,
        ),
        Claim(
            "That update is smaller in solved puzzles than in failed ones.",
            {"": contrast(last["update"].values)},
            below=0,
            paper="About -1.5",
            digits=2,
            within=NOT_NEGATIVE,
        ),
        Claim(
            "That mean ends longer in solved puzzles.",
            {"": contrast(last.norm.values)},
            above=0,
            paper="About +2.7",
            digits=2,
            within=NOT_NEGATIVE,
        ),
        Claim(
            "Solved puzzles end nearer to their own centre, in the plane of two components.",
            {"": contrast(spread)},
            below=0,
            paper="Drawn, not measured",
            digits=2,
            within=NOT_NEGATIVE,
        ),
        Claim(
            "Failed puzzles keep moving: most change their answer in the last step (%).",
            {"": missing if solved.all() else moves[~solved]},
            above=50,
            within=PERCENT,
        ),
        Claim(
            "Solved puzzles do so less often (points).",
            {"": contrast(moves)},
            below=0,
            within=(-100, 100),
        ),
    ]
    panels = {
        f"{state}: {title.lower()}": {
            name: Curve.of(
                scores[measure].sel(site=state)[members].dropna("step"), _RANGES[measure]
            )
            for name, members in groups.items()
            if members.any()
        }
        for state in STATES
        for measure, title in _TITLES.items()
    }
    rows = [
        {"Mean of z_H, at the last step": title}
        | {f"Paper: {n.lower()}": text for n, text in zip(groups, _PUBLISHED[measure], strict=True)}
        | {
            f"Ours: {name.lower()}": shown(last[measure][members], 3, _RANGES[measure])
            for name, members in groups.items()
        }
        for measure, title in _TITLES.items()
    ]
    counts = scores.cells_changed.dropna("step")
    changing = {
        title: {name: Curve.of(values[own], within) for name, own in groups.items() if own.any()}
        for title, values, within in (
            ("Puzzles whose answer changes (%)", 100.0 * (counts > 0), PERCENT),
            ("Cells that change", counts, NOT_NEGATIVE),
        )
    }
    drawn = np.arange(len(solved)) < _MOST_PATHS
    sections = [
        Section(
            "Paths of z_H (Figure 3)",
            f"Its mean over the cells, in the first {drawn.sum()} puzzles, in the top two "
            f"principal components of all. These hold {shares[:2].sum():.0%} of the variance; the "
            "paper's hold 57%. A dot is step 0 and a cross the last step.",
            paths({name: plane[x & drawn] for name, x in groups.items()}, ["PC 1", "PC 2"], STYLES),
        ),
        Section(
            "Settling (Figure 8)",
            "As in the paper, each state is first averaged over the cells, so moves of single "
            "cells can cancel. Sizes grow with the square root of the width, so compare the "
            "paper's with ours only at its width of 512.",
            curves(panels, "Step"),
            table=pd.DataFrame(rows),
        ),
        Section(
            "Changes in the answer",
            "Counted cell by cell, so nothing cancels.",
            curves(changing, "Step"),
        ),
    ]
    finding = f"The model solves {solved.sum()} of {len(solved)} puzzles."
    if missing:
        finding += f" The groups cannot be compared, because {missing}."
    return conclude("Trajectories", [finding], claims, sections)
