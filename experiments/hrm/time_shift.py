"""Section 4.4: put z_H from one step of a run into another, for every pair of steps."""

import pandas as pd
import xarray as xr

import interventions as iv
from analysis.figures.of_estimates import matrices
from analysis.figures.panels import Curve
from analysis.statistics import POINTS
from experiments.commands import solve
from experiments.hrm.bench import Bench
from experiments.hrm.figures import curves
from experiments.hrm.protocol import HARMLESS
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.study.points import change
from experiments.study.suite import Results
from experiments.study.verdicts import Claim, along, conclude


def run(bench: Bench) -> Results:
    """Runs the whole matrix, and an unedited run long enough to compare any shift with."""
    bench.require("time-shift", steps=2)
    puzzles = bench.puzzles("time-shift")
    edit = iv.compose(iv.patch("z_H", step=iv.each, source_step=iv.each), name="time_shift")
    longer = bench.sweep(puzzles, steps=2 * bench.steps - 1, by_step=True)
    return Results.of({"shifts": bench.sweep(puzzles, edit)}, longer=longer)


def _other_length(view: View) -> xr.DataArray:
    """Returns the change from running as many more steps as each shift skips."""
    shifts, course = view["shifts"], view["longer"].cell_accuracy_by_step
    at = view.last + shifts.source_step - shifts.step
    course = course.reset_coords(drop=True).astype(float)
    found = course.sel(at_step=at) - course.sel(at_step=view.last, drop=True)
    return 100 * found.reset_coords(drop=True)


def report(view: View) -> Report:
    """Tests whether later states stand in for earlier ones, and whether that is just more time."""
    result = view["shifts"]
    changes, length = change(result), _other_length(view)
    target, late = max(view.scaled(2), 1), max(view.scaled(9), 1)
    into, unexplained = (x.sel(step=target) for x in (changes, changes - length))
    claims = [
        Claim(
            f"z_H from step 0 into step {target} changes nothing.",
            {"": into.sel(source_step=0)},
            **HARMLESS,
            paper="Within 0.6",
        ),
        Claim(
            f"z_H from step {late} into step {target} helps.",
            {"": into.sel(source_step=late)},
            above=0,
            paper="+1.3",
        ),
        Claim(
            f"Every shift into step {target} changes less than 2 points.",
            along(into.drop_sel(source_step=target), "source_step", "from step "),
            above=-2,
            below=2,
            paper="Under 2",
        ),
        Claim(
            f"So does the shift from step {target} into the last step.",
            {"": changes.sel(step=view.last, source_step=target)},
            above=-2,
            below=2,
        ),
        Claim(
            f"The shift from step {late} does the same as running {late - target} more steps.",
            {"": unexplained.sel(source_step=late)},
            **HARMLESS,
        ),
    ]
    lines = {"Time shift": into, "Unedited run of the same net length": length.sel(step=target)}
    means = {
        title: values.mean("example").transpose("source_step", "step").values
        for title, values in zip(lines, (changes, length), strict=True)
    }
    panels = {
        f"Ours: into step {step}": {
            name: Curve.of(values.sel(step=step), POINTS)
            for name, values in zip(lines, (changes, length), strict=True)
        }
        for step in dict.fromkeys((target, view.scaled(8) or 1))
    }
    published = {0: "Within 0.6", late: "+1.3"}
    rows = [
        {"From step": step, "Paper": published.get(step, "Under 2")}
        | {name: shown(x.sel(source_step=step)) for name, x in lines.items()}
        for step in range(view.steps)
    ]
    sections = [
        Section(
            "Every donor and target step",
            "z_H entering the target step becomes what entered the donor step, and z_L is left "
            "alone. A later donor skips ahead, which buys steps; an earlier one loses them. The "
            "right panel shows what that many more or fewer unedited steps do.",
            matrices(means, "Target step", "Donor step", "Change (points)"),
        ),
        Section(
            f"Shifts into step {target} (Figure 2c)",
            "Changes in points.",
            curves(panels, "Donor step", "Change (points)"),
            table=pd.DataFrame(rows),
        ),
    ]
    return conclude("Time shifts", [solve.headline(result)], claims, sections)
