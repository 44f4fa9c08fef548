"""Replace each state as it enters each loop."""

import interventions as iv
from analysis.figures.panels import Curve
from analysis.statistics import UNBOUNDED
from experiments.hrm.figures import curves
from experiments.looped.bench import CHANGE, HARMLESS, HURTS, Bench, change, headline
from experiments.output.report import Report, Section
from experiments.study.suite import Datasets, Results
from experiments.study.verdicts import Claim, along, conclude


def run(bench: Bench) -> Results:
    """Zeroes each state, and replaces it by its mean and by its starting value."""
    edits = [edit(bench.states, loop=iv.each) for edit in (iv.zero, iv.mean, iv.reset)]
    result = bench.sweep(edits).drop_vars("per_position")
    parts = {edit.name: iv.grid_of(result, edit.name, "site", "loop") for edit in edits}
    return Results(parts, tabulated={"ablation": result})


def report(datasets: Datasets) -> Report:
    """Tests whether a state matters more in late loops, and whether the model recovers."""
    changes = {name: change(datasets[name]) for name in ("zero", "mean", "reset")}
    zeroed, (read, *others) = changes["zero"], changes["zero"].site.values.tolist()
    main, averaged = zeroed.sel(site=read), changes["mean"].sel(site=read)
    claims = [
        Claim(
            f"Zeroing {read} in any one loop hurts.",
            along(main, "loop"),
            **HURTS,
            paper="Yes",
        ),
        Claim(
            "The model recovers: its mean hurts more in the last loop than in the first.",
            {"": averaged.isel(loop=-1) - averaged.isel(loop=0)},
            **HURTS,
            paper="Yes",
        ),
        Claim(
            f"In the last loop, the mean and the reset of {read} hurt too.",
            {name: changes[name].sel(site=read).isel(loop=-1) for name in ("mean", "reset")},
            **HURTS,
        ),
        *(
            Claim(
                f"Zeroing {state} in one loop changes nothing.",
                along(zeroed.sel(site=state), "loop"),
                **HARMLESS,
                paper="Yes",
            )
            for state in others
        ),
    ]
    panels = {
        state: {name: Curve.of(x.sel(site=state), UNBOUNDED) for name, x in changes.items()}
        for state in (read, *others)
    }
    text = (
        "The state is replaced at every position as it enters one loop. The puzzle HRM is given "
        "its input again in every step. These models are given theirs once, so a state that is "
        "wiped may take the prompt with it. A reset starts the loops again."
    )
    sections = [Section("Replacing a state", text, curves(panels, "Edited loop", CHANGE))]
    return conclude("Ablating the state", [headline(datasets["zero"])], claims, sections)
