"""Put the state from one loop of a run into another, for every pair of loops."""

import interventions as iv
from analysis.figures.of_estimates import matrices
from experiments.looped import freeze
from experiments.looped.bench import CHANGE, HARMLESS, HELPS, HURTS, Bench, change, headline
from experiments.output.report import Report, Section
from experiments.study.suite import Datasets, Results
from experiments.study.verdicts import Claim, conclude


def run(bench: Bench) -> Results:
    """Runs the whole matrix, and an unedited run long enough to compare any shift with."""
    edit = iv.patch(bench.states[0], loop=iv.each, source_loop=iv.each)
    shifts = bench.sweep(iv.compose(edit, name="time_shift"))
    return Results.of({"shifts": shifts}, longer=freeze.longer(bench))


def report(datasets: Datasets) -> Report:
    """Tests whether a later state stands in for an earlier one, and whether that is just time."""
    shifts = datasets["shifts"]
    changes, usual = change(shifts), shifts.sizes["loop"]
    loops = usual + shifts.source_loop - shifts.loop
    length = freeze.by_loops(datasets, usual).sel(loops=loops).reset_coords(drop=True)
    ahead, back = {"loop": 0, "source_loop": usual - 1}, {"loop": usual - 1, "source_loop": 0}
    claims = [
        Claim(
            "The last loop's state, put into the first, helps.",
            {"": changes.sel(ahead)},
            **HELPS,
            paper="Slightly",
        ),
        Claim(
            "The first loop's state, put into the last, hurts.", {"": changes.sel(back)}, **HURTS
        ),
    ]
    text = (
        f"The site {shifts.site.item()} in the target loop gets what entered the donor loop. The "
        "right panel shows what as many more or fewer unedited loops do."
    )
    if shifts.site.item() == "z_H":
        beyond = {"": (changes - length).sel(ahead)}
        claims.append(Claim("A shift ahead does the same as more loops.", beyond, **HARMLESS))
    else:
        text += " A model with one state must give the same in both, apart from any exit gate."
    panels = {"Time shift": changes, "Unedited run of the same net length": length}
    means = {
        n: x.mean("example").transpose("source_loop", "loop").values for n, x in panels.items()
    }
    figure = matrices(means, "Target loop", "Donor loop", CHANGE)
    sections = [Section("Every donor and target loop", text, figure)]
    return conclude("Time shifts", [headline(shifts)], claims, sections)
