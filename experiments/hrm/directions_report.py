"""The report of the directions study."""

import numpy as np
import pandas as pd

import analysis
import interventions as iv
from analysis.statistics import PERCENT, POINTS
from experiments.commands import solve
from experiments.hrm import paper
from experiments.hrm.directions import SUBSPACE
from experiments.hrm.figures import dots
from experiments.hrm.protocol import HARMLESS, HURTS, MARGIN
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import number, shown
from experiments.study.points import change
from experiments.study.verdicts import Claim, conclude


def report(view: View) -> Report:
    """Tests whether probe directions matter more than others, and whether the test can tell."""
    result, bases, again = (view[name] for name in ("erased", "bases", "reprobed"))
    changes = {
        str(edit): change(result, edit=edit).values for edit in dict.fromkeys(result.edit.values)
    }
    rank, removed = (bases[name].to_series().to_dict() for name in ("rank", "removed"))
    best_steps = view["probed"].best_step.to_series()
    best = best_steps.dropna().astype(int).to_dict()
    probed, tops = [*best, SUBSPACE], [name for name in changes if name.startswith("top")]
    over_random = {name: changes[name] - changes[f"random {rank[name]}"] for name in probed + tops}
    over_matched = {name: changes[name] - changes[f"matched to {name}"] for name in probed}

    def reprobed(target: str, place: str) -> np.ndarray | str:
        own = again.sel(target=target, place=place)
        return own.reason.item() or 100 * own.auc.values

    claims = [
        Claim(
            "Erasing one probe direction changes nothing.",
            {name: changes[name] for name in best},
            **HARMLESS,
            paper="-0.59 to +0.72",
        ),
        Claim(
            "No probe direction hurts more than random ones do.",
            {name: over_random[name] for name in best},
            above=-MARGIN,
            paper="Within 1",
        ),
        Claim(
            "Erasing the probes' subspace changes nothing.",
            {"": changes[SUBSPACE]},
            **HARMLESS,
            paper="Under 0.2",
        ),
        Claim(
            "None of these hurts more than random directions of equal variance.",
            over_matched,
            above=-MARGIN,
        ),
        Claim(
            f"The {tops[-1]} principal components hurt more than as many random directions.",
            {"": over_random[tops[-1]]},
            **HURTS,
        ),
        Claim(
            "Erasing a direction removes its target: a new probe is then near chance (AUC, %).",
            {name: reprobed(name, "just erased") for name in best},
            below=60,
            within=PERCENT,
        ),
    ]
    tests = analysis.compare({name: over_random[name] for name in probed}, within=POINTS)
    rows = [
        {
            "Erased": name + (f" (step {best[name]})" if name in best else f" (rank {rank[name]})"),
            "Paper": number(paper.DIRECTIONS.get(name, [None])[0], 2),
            "Paper: p": number(paper.DIRECTIONS.get(name, [None, None])[1], 3, False),
            "Ours": shown(changes[name], 2),
            "Less random": shown(over_random[name], 2),
            "p": test.reason if pd.isna(test.p) else f"{test.p:.2g}",
            "Cohen's d": number(test.cohens_d, 2),
            "Less matched": shown(over_matched[name], 2),
            "Removes (%)": f"{100 * removed[name]:.2f}",
            "Matched removes": f"{100 * removed[f'matched to {name}']:.2f}",
        }
        for name, test in tests.iterrows()
    ]
    published = {name: values[0] for name, values in paper.DIRECTIONS.items() if name in best}
    published["random 1"] = sum(paper.RANDOM_DIRECTIONS) / 3
    estimates = {name: analysis.mean_interval(x, within=POINTS) for name, x in changes.items()}
    controls = [name for name in changes if name.startswith(("top", "random", f"{SUBSPACE} at"))]
    near = ["random 1", *(n for name in probed for n in (name, f"matched to {name}"))]
    afresh = [
        {"Target": name}
        | {
            str(place).capitalize(): x
            if isinstance(x := reprobed(name, place), str)
            else shown(x, within=PERCENT)
            for place in again.place.values
        }
        for name in best
    ]
    draws = iv.pick(change(result), edit="random 1").mean("example")
    absent = best_steps.index[best_steps.isna()]
    sections = [
        Section(
            "Erasing probe directions (Table 6, Figure 5b)",
            "Each direction is projected out of z_H as it enters every step. It comes from the "
            f"step where its probe scored best. Each control is the mean of {len(draws)} "
            "draws: uniformly random, or matched to remove as much of the state's mean square "
            "(the last columns). p and d are for the paired difference from the random ones, and p "
            "is corrected for the rows of this table. The subspace is that of "
            f"{'the violation probes' if view.is_sudoku else 'all these probes'}. The paper's "
            "p-values are as printed; its authors' results give two of them to other rows.",
            dots(
                {
                    "Ours": {name: estimates[name] for name in near},
                    paper.LABEL: {
                        n: analysis.Estimate(*np.full(3, x)) for n, x in published.items()
                    },
                },
                "Change (points)",
            ),
            table=pd.DataFrame(rows),
        ),
        Section(
            "Can the test find anything?",
            "Numbers are ranks. "
            "The top principal components are a positive control, beside random subspaces of the "
            "same rank. A direction that is erased on entry can be rebuilt within the step, so the "
            "probes' subspace is also erased after every update, and where the answer is read.",
            dots({"Ours": {name: estimates[name] for name in controls}}, "Change (points)"),
        ),
        Section(
            "Probing again",
            "AUC in percent of new probes at the last step of the run with that direction erased. "
            "If it stays high, the information was never removed, and a small effect does not "
            "show that the model does without it.",
            table=pd.DataFrame(afresh),
        ),
    ]
    findings = [
        solve.headline(result),
        f"Single random directions change cells right by {float(draws.min()):+.2f} to "
        f"{float(draws.max()):+.2f} points. Intervals cover puzzles, and not such draws.",
    ]
    findings += [
        f"'{name}' has one class in training or in testing, so it has no direction."
        for name in absent
    ]
    return conclude("Probe directions", findings, claims, sections)
