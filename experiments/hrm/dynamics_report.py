"""The report of the dynamics study."""

import numpy as np
import pandas as pd
import xarray as xr

from analysis import Groups, mean_interval
from analysis.dynamics import KINDS
from analysis.effects.claims import Sample
from analysis.figures.display import Plot
from analysis.figures.panels import Curve
from analysis.statistics import NOT_NEGATIVE, PERCENT, UNBOUNDED
from experiments.hrm import planted
from experiments.hrm.dynamics import RESTARTS, alike, chosen
from experiments.hrm.figures import curves
from experiments.hrm.protocol import HELPS
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import shown
from experiments.study.verdicts import Claim, conclude

_RULES = {"vote": "By vote", "confidence": "By the halting head", "any": "Any run solves it"}


def report(view: View) -> Report:
    """Tests whether failures are stuck or wandering, and whether restarts beat a longer run."""
    orbits, steps = view["orbits"], view["course"].sizes["at_step"]
    solved = orbits.solved.values
    groups = {name: own for name, own in {"Solved": solved, "Failed": ~solved}.items() if own.any()}

    def among(group: str, values: xr.DataArray) -> Sample:
        return values.values[groups[group]] if group in groups else f"no puzzle is {group.lower()}"

    is_fixed, leading = 100.0 * (orbits.kind == "fixed point"), orbits.exponent.isel(rank=0)
    apart: Sample = "all puzzles end alike"
    if len(groups) == 2:
        apart = Groups(leading.values[~solved], leading.values[solved])
    one_run = 100.0 * solved[view["split"].held_out.values]
    most = view[f"restarts_{max(RESTARTS)}"]
    widest = view["basins"].isel(scale=-1).solved
    claims = [
        Claim(
            "Most solved puzzles reach a fixed point (%).",
            {"": among("Solved", is_fixed)},
            above=50,
            within=PERCENT,
        ),
        Claim(
            "Most failed puzzles are stuck at a wrong fixed point (%).",
            {"": among("Failed", is_fixed)},
            above=50,
            within=PERCENT,
            paper="Reported [1]",
        ),
        Claim(
            f"Most failed puzzles still change their answer in the last {steps // 4} steps (%).",
            {"": among("Failed", 100.0 * orbits.answer_changes)},
            above=50,
            within=PERCENT,
            paper="99 wander [2]",
        ),
        Claim(
            "Failed puzzles are chaotic: their leading exponent is positive.",
            {"": among("Failed", leading)},
            above=0,
            within=UNBOUNDED,
            digits=3,
        ),
        Claim(
            "It is larger than that of solved puzzles.",
            {"": apart},
            above=0,
            within=UNBOUNDED,
            digits=3,
        ),
        Claim(
            "The start decides the outcome: some restarts solve a puzzle and others fail (% of "
            "puzzles).",
            {"": 100.0 * (widest.any("sample") & ~widest.all("sample"))},
            above=10,
            within=PERCENT,
            paper="Reported [3]",
        ),
        Claim(
            f"{max(RESTARTS)} restarts with a vote beat one run of their length (points solved).",
            {"": 100.0 * chosen(most, "vote") - 100.0 * most.baseline_solved},
            **HELPS,
            paper="+42 with more means [1]",
        ),
        Claim(
            f"They beat one run of all their {steps} steps (points solved).",
            {"": 100.0 * chosen(most, "vote") - one_run},
            **HELPS,
        ),
    ]
    sections = [
        _kinds(orbits, groups, steps),
        _course(view["course"], groups),
        _restarts(view, one_run),
        _basins(view["basins"]),
    ]
    if "planted" in view.datasets:
        claims.append(_planted(view["planted"]))
        sections.append(_map(view["map"].hamming, view.steps))
    findings = [
        f"After {steps} steps the model has solved {solved.sum()} of {len(solved)} puzzles, and "
        "the two groups go by that.",
        "The published figures here are not the HRM study's, and are for other models: [1] arXiv "
        "2601.10679, whose gain adds relabelled puzzles and other checkpoints; [2] a public "
        "draft, git.blackhao.com/rrm.git; [3] arXiv 2609.04963. We took them from abstracts and "
        "summaries.",
    ]
    return conclude("Dynamics", findings, claims, sections)


def _planted(found: xr.Dataset) -> Claim:
    right = {}
    for r, (kind, exponent) in planted.LOGISTIC.items():
        own = found.isel(example=np.isclose(found.r, r))
        is_near = abs(own.exponent.values[:, 0] - exponent) < 0.2
        right[f"r = {r}"] = 100.0 * (is_near & (own.kind.values == kind))
    text = "Logistic map: each known kind of orbit is found, and its exponent within 0.2 (%)."
    return Claim(text, right, above=50, within=PERCENT)


def _kinds(orbits: xr.Dataset, groups: dict[str, np.ndarray], steps: int) -> Section:
    rows = [
        {"Puzzles": f"{own.sum()} {name.lower()}"}
        | {kind.capitalize(): int((orbits.kind[own] == kind).sum()) for kind in KINDS}
        | {"Answer still changes": int(orbits.answer_changes[own].sum())}
        | {
            f"Exponent {rank + 1}": shown(orbits.exponent[own, rank], 3, UNBOUNDED)
            for rank in orbits["rank"].values
        }
        for name, own in groups.items()
    ]
    text = (
        f"Of both states in all cells, over the last {steps // 4} of {steps} steps. A fixed point "
        "or a cycle returns to within 0.1% of the state's size. Any other orbit is settling if a "
        "small change shrinks by a factor of e in those steps, wandering if it grows by as much, "
        "and otherwise drifting. An exponent is the log of that growth in one step."
    )
    return Section("Kinds of orbit", text, table=pd.DataFrame(rows))


def _course(course: xr.Dataset, groups: dict[str, np.ndarray]) -> Section:
    every = {"at_step": slice(1, None, max(course.sizes["at_step"] // 32, 1))}
    course = course.isel(every)
    panels = {
        "Move in a step, over the state's size": {
            name: Curve.of(course.move[own], NOT_NEGATIVE) for name, own in groups.items()
        },
        "Puzzles solved (%)": {"All": Curve.of(100.0 * course.solved_by_step, PERCENT)},
    }
    text = "A move is measured over all cells at once, so those of single cells cannot cancel."
    return Section("The long run", text, curves(panels, "Step"))


def _restarts(view: View, one_run: np.ndarray) -> Section:
    runs = [view[f"restarts_{count}"] for count in RESTARTS]
    lines = {
        label: np.array([one_run, *(100.0 * chosen(run, rule).values for run in runs)])
        for rule, label in _RULES.items()
    }
    lines["One of the runs alone"] = np.array(
        [one_run, *(100 * x.solved.mean("sample") for x in runs)]
    )
    counts = [1, *RESTARTS]
    rows = [
        {"Runs x steps": f"{count} x {view['course'].sizes['at_step'] // count}"}
        | {label: shown(x[n], within=PERCENT) for label, x in lines.items()}
        for n, count in enumerate(counts)
    ]
    panel = {label: Curve(counts, *mean_interval(x, within=PERCENT)) for label, x in lines.items()}
    text = (
        f"Puzzles solved, in percent, of {len(one_run)}. Each restart adds noise of deviation "
        f"{float(runs[0].scale):g} to both starting states; that did best on the other puzzles. A "
        "vote takes the commonest whole answer, and the halting head breaks ties."
    )
    figure = curves({"The same steps in all": panel}, "Runs", "Solved (%)")
    return Section("Restarts at equal compute", text, figure, table=pd.DataFrame(rows))


def _basins(basins: xr.Dataset) -> Section:
    rows = []
    for scale in basins.scale.values:
        own = basins.sel(scale=scale)
        for name, members in (("solved", own.baseline_solved), ("failed", ~own.baseline_solved)):
            some = own.isel(example=members.values)
            rows.append(
                {
                    "Noise": f"{scale:g}",
                    "Puzzles": f"{some.sizes['example']} {name} without it",
                    "Restarts that solve (%)": shown(
                        100 * some.solved.mean("sample"), within=PERCENT
                    ),
                    "Distinct answers": shown((1 / alike(some)).sum("sample"), within=NOT_NEGATIVE),
                }
            )
    text = f"{basins.sizes['sample']} restarts of {basins.attrs['steps']} steps for each puzzle."
    return Section("Basins", text, table=pd.DataFrame(rows))


def _map(wrong: xr.DataArray, steps: int) -> Section:
    figure = Plot((5.2, 4.2))
    panel = figure.subplots()
    values = wrong.transpose("up", "across").values
    image = panel.pcolormesh(
        wrong.across, wrong.up, values, cmap="Purples", vmin=0, vmax=max(values.max(), 1)
    )
    panel.set(aspect="equal", xlabel="One random direction", ylabel="Another")
    figure.colorbar(image, label="Cells wrong")
    text = (
        f"The answer after {steps} steps, as the start of z_H moves over a plane. White is solved. "
        "This is the puzzle whose restarts are most evenly split, so it is not typical."
    )
    return Section("A map of one puzzle's basins", text, figure)
