"""The report of the probes study."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis import Ratio
from analysis.effects.claims import Sample
from analysis.figures.panels import Curve
from analysis.statistics import PERCENT
from experiments.hrm import paper, probe_geometry
from experiments.hrm.bench import STATES
from experiments.hrm.figures import curves
from experiments.hrm.probes import AS_PAPER, paper_steps
from experiments.hrm.protocol import HELPS, MARGIN
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import number, shown
from experiments.study.verdicts import Claim, conclude
from hrm_jax.sudoku.task import VIOLATIONS


class _Scores:
    """Picks one probe's scores, in percent, or the reason that it has none."""

    def __init__(self, scores: xr.Dataset) -> None:
        self.all = scores
        self.targets = [str(t) for t in scores.target.values if not t.startswith("shuffled")]

    def __call__(
        self, score: str, target: str, step: int, probe: str = "linear", site: str = "z_H"
    ) -> np.ndarray | str:
        own = self.all.sel(site=site, probe=probe, target=target, step=step)
        return own.reason.item() or 100 * own[score].dropna("example").values

    def shown(self, *where: Any, **more: Any) -> str:
        values = self(*where, **more)
        return values if isinstance(values, str) else shown(values, within=PERCENT)

    def curve(self, score: str, target: str, site: str = "z_H") -> Curve:
        own = self.all[score].sel(site=site, probe="linear", target=target)
        own = own.dropna("example", how="all").dropna("step")
        return Curve.of(100 * own, PERCENT) if own.size else Curve([], [])


def _less(first: np.ndarray | str, second: np.ndarray | str) -> np.ndarray | str:
    return (
        first if isinstance(first, str) else second if isinstance(second, str) else first - second
    )


def report(view: View) -> Report:
    """Tests what z_H holds, against what a constant guess and shuffled labels score."""
    scores = _Scores(view["scores"])
    panels = {
        target: {
            "z_H": scores.curve("accuracy", target),
            "z_L": scores.curve("accuracy", target, "z_L"),
            "Constant guess": scores.curve("majority", target),
        }
        for target in scores.targets
    }
    for target in paper.PROBES if view.is_sudoku else ():
        panels[target][paper.LABEL] = Curve(paper.PROBE_STEPS, paper.PROBES[target])
    sections = [
        Section(
            "Accuracy by step (Figure 5a)",
            "Linear probes on each state as it leaves a step, scored on puzzles that they never "
            "saw. All targets but the last describe the puzzle or the model's own answer at that "
            "step. A constant guess always gives the class that was commonest in training.",
            curves(panels, "Step", "Accuracy (%)"),
        ),
        _as_published(view, scores),
        _on_mistakes(view["mistakes"], scores.targets[-1]),
        *(_controls(view, scores, state) for state in STATES),
    ]
    claims, test = _claims(view, scores), view["split"].held_out.values
    if view.is_sudoku:
        more, tables = probe_geometry.examine(view)
        claims, sections = sorted(claims + more, key=lambda c: not c.paper), sections + tables
    finding = f"Probes were fitted to {(~test).sum()} puzzles and scored on {test.sum()} others."
    return conclude("Probes", [finding], claims, sections)


def _claims(view: View, scores: _Scores) -> list[Claim]:
    last, names = view.last, scores.targets
    own, truth = names[0], names[-1]
    judged = [*VIOLATIONS, "correct"] if view.is_sudoku else ["correct"]
    what = "violations and correctness" if view.is_sudoku else "correctness"
    # The probes that the paper's own claims are judged on.
    linear = AS_PAPER if view.protocol.name == "paper" else "linear"
    gains = [
        _less(scores("accuracy", t, last, "MLP"), scores("accuracy", t, last, linear))
        for t in names[:-1]
    ]
    known = [gain for gain in gains if not isinstance(gain, str)]

    def over_guess(target: str, step: int, site: str = "z_H") -> np.ndarray | str:
        return _less(
            *(scores(score, target, step, site=site) for score in ("accuracy", "majority"))
        )

    def rise(score: str, target: str) -> np.ndarray | str:
        return _less(*(scores(score, target, step, linear) for step in (last, 0)))

    def truth_less_own(state: str) -> Sample:
        some = view["mistakes"].sel(site=state)
        some = some.isel(example=some.wrong.values > 0)
        return (
            Ratio(100 * (some.truth - some.own), some.wrong) if some.wrong.size else "no mistakes"
        )

    guess = "a constant"
    return [
        Claim(
            f"The answer's {own} and '{names[1]}' are read from z_H after step 0 (accuracy, %).",
            {target: scores("accuracy", target, 0, linear) for target in names[:2]},
            above=95,
            within=PERCENT,
            paper="98.5 and 99.6",
            controls={guess: {t: scores("majority", t, 0, linear) for t in names[:2]}},
        ),
        Claim(
            f"At the last step, the probes for {what} have high accuracy (%).",
            {target: scores("accuracy", target, last, linear) for target in judged},
            above=80,
            within=PERCENT,
            paper="83.5 to 90.1",
            controls={guess: {t: scores("majority", t, last, linear) for t in judged}},
        ),
        Claim(
            "That accuracy rises from the first step to the last.",
            {t: rise("accuracy", t) for t in judged},
            **HELPS,
            paper="+12.4 to +15.8",
            controls={guess: {t: rise("majority", t) for t in judged}},
        ),
        Claim(
            "An MLP gains under a point of accuracy over a linear probe, averaged over targets.",
            {"": np.mean(known, axis=0) if known else gains[0]},
            below=MARGIN,
            paper="Under 1",
        ),
        Claim(
            f"The probes for {what} beat a constant guess.",
            {t: over_guess(t, last) for t in judged},
            **HELPS,
        ),
        Claim(
            "Their lead over a constant guess grows from the first step to the last.",
            {t: _less(over_guess(t, last), over_guess(t, 0)) for t in judged},
            **HELPS,
            within=(-200, 200),
        ),
        Claim(
            "They rank cells better than probes of shuffled labels do (AUC, %).",
            {
                t: _less(scores("auc", t, last), scores("auc", f"shuffled {t}", last))
                for t in judged
            },
            above=5,
        ),
        Claim(
            f"z_H holds the {truth}: where the model is wrong, its probe gives the truth more "
            "often than the model's own answer.",
            {"": truth_less_own("z_H")},
            above=0,
        ),
    ]


def _on_mistakes(counts: xr.Dataset, truth: str) -> Section:
    def share(values: xr.DataArray) -> str:
        return number(100 * int(values.sum()) / total if total else None, signed=False)

    total = int(counts.wrong.sum())
    rows = [
        {
            "State": state,
            "Gives the truth (%)": share(own.truth),
            "Gives the answer (%)": share(own.own),
        }
        for state, own in ((state, counts.sel(site=state)) for state in STATES)
    ]
    text = (
        f"Where the model is right, a probe of the {truth} need only read its answer. These are "
        f"the {total:,} held-out cells, in {int((counts.wrong > 0).sum())} puzzles, that it ends "
        "up with wrong."
    )
    return Section("The truth, or the model's answer?", text, table=pd.DataFrame(rows))


def _as_published(view: View, scores: _Scores) -> Section:
    rows = []
    for target in scores.targets[:-1]:
        published = dict(
            zip(map(view.scaled, paper.PROBE_STEPS), paper.PROBES.get(target, ()), strict=False)
        )
        rows += [
            {
                "Target": target,
                "Step": step,
                "Paper": number(published.get(step), signed=False),
                "Ours, the paper's way": scores.shown("accuracy", target, step, AS_PAPER),
                "Ours, split by puzzle": scores.shown("accuracy", target, step),
                "Constant guess": scores.shown("majority", target, step),
            }
            for step in paper_steps(view)
        ]
    text = (
        "Accuracy on z_H, in percent. The paper's way is 60 steps of AdamW, with cells of the same "
        "puzzles in training and testing. The other probes are trained close to their optimum."
    )
    return Section("The paper's probes (Table 4)", text, table=pd.DataFrame(rows))


def _controls(view: View, scores: _Scores, site: str) -> Section:
    def cell(score: str, target: str, probe: str = "linear") -> str:
        if score == "auc" and target.removeprefix("shuffled ") not in view.binary:
            return "many classes"
        return scores.shown(score, target, view.last, probe=probe, site=site)

    rows = [
        {
            "Target": target,
            "Accuracy": cell("accuracy", target),
            "MLP": cell("accuracy", target, "MLP"),
            "Constant guess": cell("majority", target),
            "Balanced": cell("balanced_accuracy", target),
            "Balanced, shuffled": cell("balanced_accuracy", f"shuffled {target}"),
            "AUC": cell("auc", target),
            "AUC, shuffled": cell("auc", f"shuffled {target}"),
        }
        for target in scores.targets
    ]
    text = (
        "In percent, at the last step. Balanced accuracy is the mean recall of the classes. "
        "Probes of shuffled labels show what chance scores."
    )
    return Section(f"Controls and MLPs for {site} (A.8)", text, table=pd.DataFrame(rows))
