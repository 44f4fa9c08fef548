"""Section 4.3: hold a state from some step on, and compare that with just stopping."""

import numpy as np
import pandas as pd
import xarray as xr

import interventions as iv
from analysis.figures.panels import Curve
from analysis.statistics import POINTS
from experiments.commands import solve
from experiments.hrm import paper
from experiments.hrm.bench import Bench
from experiments.hrm.figures import curves
from experiments.hrm.protocol import HARMLESS, HURTS
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import number, shown
from experiments.study.points import change
from experiments.study.suite import Results
from experiments.study.verdicts import Claim, along, conclude


def run(bench: Bench) -> Results:
    """Freezes each state where it enters a step, as the paper did, and at every update."""
    bench.require("freeze", steps=2)
    edit = iv.freeze(["z_H", "z_L", "z_H_update", "z_L_update"], step=iv.each)
    return Results.of({"freeze": bench.sweep(bench.puzzles("freeze"), edit, by_step=True)})


def _stopping(result: xr.Dataset, later: int) -> xr.DataArray:
    """Returns the change from reading the unedited answer `later` steps after each step."""
    steps = np.minimum(result.step + later, result.step.max())
    early = result.baseline_cell_accuracy_by_step.sel(at_step=steps).drop_vars("at_step")
    return 100 * (early.astype(float) - result.baseline_cell_accuracy)


def report(view: View) -> Report:
    """Tests whether z_H is refined step by step, and whether freezing shows more than stopping."""
    result = view["freeze"]
    changes, middle = change(result), view.scaled(8)
    entry, true, low = (changes.sel(site=site) for site in ("z_H", "z_H_update", "z_L"))
    # Freezing after either of the last two steps changes nothing, by construction.
    early = {"step": slice(0, max(view.last - 2, 0))}
    claims = [
        Claim(
            "z_H is no static plan: freezing it after step 0 hurts.",
            {"": entry.sel(step=0)},
            **HURTS,
            paper="-9.1",
        ),
        Claim(
            f"Freezing z_H hurts more after step 0 than after step {middle}.",
            {"": entry.sel(step=0) - entry.sel(step=middle)},
            **HURTS,
            paper="-8.6",
        ),
        Claim(
            f"The work is done by step {middle}: freezing z_H then changes nothing.",
            {"": entry.sel(step=middle)},
            **HARMLESS,
            paper="-0.5",
        ),
        Claim(
            "Freezing z_L as it enters each step changes nothing.",
            along(low.sel(early), "step"),
            **HARMLESS,
        ),
        Claim(
            "The paper's freeze of z_H does the same as stopping one step later.",
            along((entry - _stopping(result, 1)).sel(early), "step"),
            **HARMLESS,
        ),
        Claim(
            "A true freeze of z_H after step 0 hurts more than the paper's.",
            {"": (true - entry).sel(step=0)},
            **HURTS,
        ),
        Claim(
            "A true freeze of z_L after step 0 hurts.",
            {"": changes.sel(site="z_L_update", step=0)},
            **HURTS,
        ),
    ]
    lines = {
        "z_H on entry": entry,
        "Stop a step later": _stopping(result, 1),
        "z_H throughout": true,
        "z_L on entry": low,
        "z_L throughout": changes.sel(site="z_L_update"),
    }
    panels = {
        "Ours": {name: Curve.of(values, POINTS) for name, values in lines.items()},
        paper.LABEL: {"z_H on entry": Curve(range(16), paper.FREEZE_Z_H)},
    }
    rows = [
        {"After step": step, "Paper: z_H on entry": number(paper.FREEZE.get(step))}
        | {name: shown(values.sel(step=step)) for name, values in lines.items()}
        for step in range(view.last)
    ]
    sections = [
        Section(
            "Freezing a state (Figure 2b)",
            "The paper's freeze puts the held value back as each step begins, so the state still "
            "changes inside the step and the answer is read from that. A true freeze holds it "
            "throughout. For z_H that is exactly the same as stopping after the frozen step.",
            curves(panels, "Frozen after step", "Change (points)"),
        ),
        Section("Every freeze (Table 3)", "Changes in points.", table=pd.DataFrame(rows)),
    ]
    return conclude("Freezing", [solve.headline(result)], claims, sections)
