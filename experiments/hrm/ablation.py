"""Section 4.2 and A.4: replace each state as it enters each step, and every step."""

import numpy as np
import pandas as pd
import xarray as xr

import interventions as iv
from analysis.figures.panels import Curve
from analysis.statistics import PERCENT, POINTS
from experiments.commands import demo, solve
from experiments.hrm import paper
from experiments.hrm.bench import STATES, Bench
from experiments.hrm.figures import curves
from experiments.hrm.protocol import HARMLESS, HURTS
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import number, shown
from experiments.study.points import change
from experiments.study.suite import Results
from experiments.study.verdicts import Claim, along, conclude

# States have a root mean square of 1, so this is a hundredth of their size.
NOISE = 0.01
RECOVERY = 4


def run(bench: Bench) -> Results:
    """Zeroes each state, and replaces it in three ways that stay nearer to real states."""
    puzzles, step = bench.puzzles("ablation"), iv.each([*range(bench.steps), "all"])
    edits = [
        iv.zero(STATES, step=step),
        iv.mean(STATES, step=step),
        *([iv.resample(STATES, step=step)] if len(puzzles) > 1 else []),
        iv.reset(STATES, step=step),
        iv.noise(STATES, scale=NOISE, step=step),
    ]
    result = bench.sweep(puzzles, edits, by_step=True)
    result = result.drop_vars(["per_position", "sample", "scale"])
    parts = {edit.name: iv.grid_of(result, edit.name, "site", "step") for edit in edits}
    return Results(parts, tabulated={"ablation": result})


def _after_recovery(result: xr.Dataset, steps: int) -> xr.DataArray:
    """Returns the change when each edit has had the same number of steps to be undone."""
    edited = np.arange(result.attrs["steps"] - steps + 1)
    scored = xr.DataArray(edited + steps - 1, {"step": edited})
    changes = change(result, "cell_accuracy_by_step").sel(step=edited).assign_coords(step=edited)
    return changes.sel(at_step=scored)


def report(view: View) -> Report:
    """Tests whether z_H matters at every step, and z_L only over all steps."""
    parts = {name: result for name, result in view.datasets.items() if "edit" in result.coords}
    zeroed, last = view["zero"], view.last
    high, low = (
        {name: change(result).sel(site=state) for name, result in parts.items()} for state in STATES
    )
    steps = min(RECOVERY, max(last - 1, 1))
    equal = _after_recovery(zeroed, steps).sel(site="z_H")
    single = {"step": list(range(view.steps))}
    few = "it needs more steps"
    claims = [
        Claim(
            "Zeroing z_H at all steps hurts.",
            {"": high["zero"].sel(step="all")},
            **HURTS,
            paper="-20.5",
        ),
        Claim(
            "Zeroing z_H at any one step hurts.",
            along(high["zero"].sel(single), "step"),
            **HURTS,
            paper="-2.8 to -27.6",
        ),
        Claim(
            "Zeroing z_H hurts more at the last step than at the first.",
            {"": high["zero"].sel(step=last) - high["zero"].sel(step=0) if last else few},
            **HURTS,
            paper="-19.8",
        ),
        Claim(
            "Zeroing z_L at all steps hurts.",
            {"": low["zero"].sel(step="all")},
            **HURTS,
            paper="-19.3",
        ),
        Claim(
            "Zeroing z_L at one step changes nothing.",
            along(low["zero"].sel(single), "step"),
            **HARMLESS,
            paper="-1.0 at worst",
        ),
        Claim(
            "At the last step, the mean, resample and reset of z_H hurt too.",
            {name: high[name].sel(step=last) for name in parts if name not in ("zero", "noise")},
            **HURTS,
        ),
        Claim(
            f"Scored {steps} steps on, zeroing z_H still hurts more late than at step 1.",
            {"": equal.isel(step=-1) - equal.isel(step=1) if equal.sizes["step"] > 2 else few},
            **HURTS,
        ),
        Claim(
            "Zeroing z_H at the last step hurts more than slight noise does.",
            {"": (high["zero"] - high["noise"]).sel(step=last)},
            **HURTS,
        ),
    ]
    by_step = {
        f"Ours: {state}": {name: Curve.of(x.sel(single), POINTS) for name, x in changes.items()}
        for state, changes in zip(STATES, (high, low), strict=True)
    }
    by_step[f"{paper.LABEL}: z_H"] = {
        "zero": Curve(range(16), paper.ZERO_Z_H),
        "mean": Curve(range(16), paper.MEAN_Z_H),
    }
    recovered = {
        f"z_H, scored {k} {'steps' if k > 1 else 'step'} on": {
            name: Curve.of(_after_recovery(result, k).sel(site="z_H"), POINTS)
            for name, result in parts.items()
        }
        for k in dict.fromkeys((1, steps))
    }
    resampled = "" if "resample" in parts else " With one puzzle there is none to resample from."
    sections = [
        Section(
            "Replacing a state (Figure 2a)",
            "The state is replaced at every position as it enters one step, and the run is scored "
            "after its last. Zero is far from any state that the model visits. The mean over "
            "puzzles and positions, another puzzle's state (resample) and the start state (reset) "
            f"are nearer. Noise has a deviation of {NOISE}, on states of size 1.{resampled}",
            curves(by_step, "Edited step", "Change (points)"),
        ),
        *(_table(state, changes) for state, changes in zip(STATES, (high, low), strict=True)),
        Section(
            "With equal time to recover",
            "A late edit leaves fewer steps to recover in. Here every edit is scored the same "
            "number of steps after it is made, against the unedited answer at that step.",
            curves(recovered, "Edited step", "Change (points)"),
        ),
        demo.recovery_section(zeroed),
        _noise_floor(view, parts["noise"], zeroed),
        demo.one_puzzle(zeroed, view.data),
    ]
    return conclude("Ablating z_H and z_L", [solve.headline(zeroed)], claims, sections)


def _table(state: str, changes: dict[str, xr.DataArray]) -> Section:
    rows = [
        {"Step": step, "Paper: zero": number(paper.ZERO[state].get(step))}
        | {f"Ours: {name}": shown(x.sel(step=step)) for name, x in changes.items()}
        for step in changes["zero"].step.values
    ]
    return Section(f"Every edit of {state} (A.4)", "Changes in points.", table=pd.DataFrame(rows))


def _noise_floor(view: View, noisy: xr.Dataset, zeroed: xr.Dataset) -> Section:
    rows = []
    for name, result, step in (("Noise", noisy, "all"), ("Zero", zeroed, view.last)):
        for group, solved in (("solved", True), ("failed", False)):
            own = result.sel(site="z_H", step=step, example=result.baseline_solved == solved)
            rows.append(
                {
                    "Edit of z_H": f"{name}, at all steps"
                    if step == "all"
                    else f"{name}, step {step}",
                    "Puzzles": f"{own.sizes['example']} {group}",
                    "Change": shown(change(own)),
                    "Size of change": shown(abs(change(own)), within=PERCENT),
                    "Outcome flips (%)": shown(own.solved != solved),
                }
            )
    text = (
        "The recurrence can amplify any nudge, so even slight noise may reshuffle the puzzles that "
        "the model fails. An edit says nothing about one puzzle unless it does more than that."
    )
    return Section("The noise floor", text, table=pd.DataFrame(rows))
