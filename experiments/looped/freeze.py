"""Hold a state from some loop on, and compare that with fewer and with more loops."""

import pandas as pd
import xarray as xr

import interventions as iv
from analysis.figures.panels import Curve
from analysis.statistics import UNBOUNDED
from experiments.hrm.figures import curves
from experiments.looped.bench import CHANGE, HARMLESS, HELPS, HURTS, Bench, change, headline
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.study.suite import Datasets, Results
from experiments.study.verdicts import Claim, conclude


def run(bench: Bench) -> Results:
    """Freezes each state where it enters a loop and where it leaves, and runs twice the loops."""
    sites = [name for state in bench.states for name in (state, f"{state}_exit")]
    frozen = bench.sweep(iv.freeze(sites, loop=iv.each))
    return Results.of({"freeze": frozen}, longer=longer(bench))


def longer(bench: Bench) -> xr.Dataset:
    """Scores the unedited answer after each of twice the model's loops."""
    return bench.sweep(steps=2 * bench.model.num_steps, by_step=True)


def by_loops(datasets: Datasets, usual: int) -> xr.DataArray:
    """Returns the change from running each number of loops, in place of the usual one."""
    course = datasets["longer"].log_prob_by_loop.reset_coords(drop=True).astype(float)
    course = course.assign_coords(at_loop=course.at_loop + 1).rename(at_loop="loops")
    return course - course.sel(loops=usual, drop=True)


def report(datasets: Datasets) -> Report:
    """Tests whether the answer is refined loop by loop, and whether it then stays."""
    changes = change(datasets["freeze"])
    usual, read = changes.sizes["loop"], changes.site.values[0]
    course = by_loops(datasets, usual)
    claims = [
        Claim(
            f"The answer is refined: {usual} loops do better than one.",
            {"": -course.sel(loops=1)},
            **HELPS,
            paper="Yes",
        ),
        Claim(
            f"Holding {read} at what left loop 0 hurts.",
            {"": changes.sel(site=f"{read}_exit", loop=0)},
            **HURTS,
            paper="Yes",
        ),
        Claim(
            "The answer has settled: twice the loops change nothing.",
            {"": course.isel(loops=-1)},
            **HARMLESS,
        ),
    ]
    right = datasets["longer"].right_by_loop
    rows = [
        {
            "Loops": loops,
            CHANGE: shown(course.sel(loops=loops), 2, UNBOUNDED) if loops != usual else "0",
            "Right (%)": shown(right.sel(at_loop=loops - 1).astype(bool)),
        }
        for loops in course.loops.values
    ]
    frozen = {site: Curve.of(changes.sel(site=site), UNBOUNDED) for site in changes.site.values}
    sections = [
        Section(
            "The number of loops",
            f"The answer after each loop, against that after the usual {usual}. Any layers that "
            "follow the loops run each time.",
            curves({"Ours": {"Unedited": Curve.of(course, UNBOUNDED)}}, "Loops", CHANGE),
            table=pd.DataFrame(rows),
        ),
        Section(
            "Freezing a state",
            "A state that is held where it enters a loop, as in the paper, still changes inside "
            "the loop. One that is held at its exit does not.",
            curves({"Ours": frozen}, "Frozen after loop", CHANGE),
        ),
    ]
    return conclude("Freezing", [headline(datasets["freeze"])], claims, sections)
