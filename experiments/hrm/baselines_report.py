"""The report of the baselines study."""

import numpy as np
import pandas as pd
import xarray as xr

from analysis import Ratio, mean_interval
from analysis.effects.claims import Sample
from analysis.figures.panels import Curve
from analysis.statistics import NOT_NEGATIVE, PERCENT, Range
from experiments.hrm import paper
from experiments.hrm.baselines import NAMES, STUDIED
from experiments.hrm.figures import curves
from experiments.hrm.protocol import HELPS, MARGIN
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import NONE, number, shown
from experiments.study.verdicts import Claim, conclude

_ONE_PASS = ["transformer", "gru"]
# Each metric's title, its scale, and its range on that scale.
_METRICS = {
    "cell_accuracy": ("Cells right (%)", 100, PERCENT),
    "solved": ("Solved (%)", 100, PERCENT),
    "hamming": ("Hamming distance", 1, NOT_NEGATIVE),
    "violations": ("Violations", 1, NOT_NEGATIVE),
    "optimal": ("Shortest path (%)", 100, PERCENT),
}


def report(view: View) -> Report:
    """Tests whether it is recurrence, and not hierarchy, that solves the puzzles."""
    saved = view["models"].to_dataframe()
    models = saved.groupby("model", sort=False).tail(1).copy()
    titles = models.arch.map(NAMES)
    repeated = titles.where(models.model != STUDIED).duplicated(keep=False)
    models["title"] = titles.where(~repeated, titles + " (" + models.model + ")")
    models.loc[models.model == STUDIED, "title"] = f"Studied {titles.iloc[0]}"
    runs = {row.title: view[part] for part, row in models.iterrows()}
    metrics = {name: x for name, x in _METRICS.items() if name in view["model_0"]}
    # An HRM or TRM among the baselines is their match. Failing that, the studied model is used.
    two_states = models.arch.isin(["hrm", "trm"])
    compared = models.iloc[1:] if two_states.sum() > 1 else models
    sections = [
        _sizes(models),
        _final(view, models, runs, metrics),
        _by_step(view, runs, metrics),
        *([_by_update(view, saved, models)] if len(saved) > len(models) else []),
    ]
    return conclude("Baselines", [_fairness(compared)], _claims(view, compared, runs), sections)


def _claims(view: View, models: pd.DataFrame, runs: dict[str, xr.Dataset]) -> list[Claim]:
    def gaps(first: list[str], second: list[str], metric: str) -> dict[str, Sample]:
        return {
            f"{a} less {b}": 100 * (runs[a][metric].values.astype(float) - runs[b][metric].values)
            for a in models.title[models.arch.isin(first)]
            for b in models.title[models.arch.isin(second)]
        } or {"": "there is no such baseline; name some with --baselines"}

    two, flat = ["hrm", "trm"], ["recurrent", "universal"]
    looped = {title: runs[title] for title in models.title[~models.arch.isin(_ONE_PASS)]}
    gains = {
        title: 100 * (run.cell_accuracy - run.cell_accuracy_by_step.isel(at_step=0)).values
        for title, run in looped.items()
    }
    claims = [
        Claim(
            "Every recurrent model beats every model of one pass.",
            gaps(two + flat, _ONE_PASS, "cell_accuracy"),
            **HELPS,
            paper="+18.4 to +31.8",
        ),
        Claim(
            "Hierarchy gives no lead over flat recurrence in cells right.",
            gaps(two, flat, "cell_accuracy"),
            below=MARGIN,
            paper="-1.1 and -0.4",
        ),
        Claim(
            "Hierarchy gives no lead over flat recurrence in puzzles solved.",
            gaps(two, flat, "solved"),
            below=MARGIN,
            paper="-6.0 and -3.0",
        ),
        Claim(
            "Every recurrent model improves from its first step to its last.",
            gains,
            **HELPS,
            paper="+13.4 for HRM",
        ),
    ]
    if view.is_sudoku:
        course = next(iter(runs.values())).violations_by_step.values.astype(float)
        fall: Sample = "there are no violations after step 0"
        if course[:, 0].any():
            fall = Ratio(100 * (course[:, 0] - course[:, -1]), course[:, 0])
        text = "The studied model's violations fall by over half from its first step (%)."
        claims.append(Claim(text, {"": fall}, above=50, within=(-np.inf, 100), paper="60"))
    return claims


def _fairness(models: pd.DataFrame) -> str:
    if len(models) == 1:
        return "There are no baselines for this task. Train some, and name them with --baselines."
    sizes = f"{models.parameters.min():,} to {models.parameters.max():,} parameters"
    budgets = set(zip(models["update"], models.batch, strict=True))
    if len(budgets) == 1 and all(budget := budgets.pop()):
        trained = "were each trained for {:,} updates at a batch of {}".format(*budget)
    else:
        trained = "were not all trained to one known budget, so the comparison may be unfair"
    text = (
        f"The {len(models)} compared models have {sizes}, and {trained}. Each is one training run, "
        "so intervals cover the draw of puzzles but not of weights."
    )
    if STUDIED not in set(models.model):
        text += " The studied model is shown beside them, but is not matched to them."
    return text


def _sizes(models: pd.DataFrame) -> Section:
    rows = [
        {
            "Model": row["title"],
            "Recurrent": "no" if row["arch"] in _ONE_PASS else "yes",
            "States": 2 if row["arch"] in ("hrm", "trm") else 1,
            "Steps": row["steps"],
            "Paper: parameters": paper.FINAL.get(row["arch"], [NONE])[0],
            "Ours: parameters": f"{row['parameters']:,}",
            "GFLOPs a puzzle": f"{row['flops'] / 1e9:.3g}",
            "Training": f"{row['update']:,} x {row['batch']}" if row["batch"] else "not recorded",
        }
        for row in models.to_dict("records")
    ]
    text = (
        "FLOPs are those of the matrix products over all steps. Training is updates times batch "
        "size. An update runs one step, so equal updates are not equal arithmetic. The GRU reads "
        "left to right, and cannot see later clues."
    )
    return Section("The models (Table 1)", text, table=pd.DataFrame(rows))


def _final(
    view: View,
    models: pd.DataFrame,
    runs: dict[str, xr.Dataset],
    metrics: dict[str, tuple[str, int, Range]],
) -> Section:
    rows = []
    for title, arch in zip(models.title, models.arch, strict=True):
        published = dict(zip(_METRICS, paper.FINAL.get(arch, [])[1:], strict=False))
        rows.append({"Model": title})
        for name, (heading, scale, within) in metrics.items():
            rows[-1][heading] = shown(scale * runs[title][name], within=within)
            if view.is_sudoku:
                rows[-1][f"Paper: {heading.split()[0].lower()}"] = number(
                    published.get(name), signed=False
                )
    count = runs[models.title.iloc[0]].sizes["example"]
    return Section("Final scores (Table 2)", f"On {count:,} puzzles.", table=pd.DataFrame(rows))


def _by_step(
    view: View, runs: dict[str, xr.Dataset], metrics: dict[str, tuple[str, int, Range]]
) -> Section:
    # The answer of one pass is the same after every step.
    steps = {"at_step": np.arange(view.steps)}
    panels = {
        heading: {
            title: Curve.of(scale * run[f"{name}_by_step"].reindex(steps, method="ffill"), within)
            for title, run in runs.items()
        }
        for name, (heading, scale, within) in metrics.items()
    }
    for name in paper.CLEAN if view.is_sudoku else ():
        panels[_METRICS[name][0]][paper.LABEL] = Curve(paper.CLEAN_STEPS, paper.CLEAN[name])
    text = "The answer as it stands after each step."
    text += " The paper's curve is for another model, on harder puzzles." * view.is_sudoku
    return Section("Step by step (Figures 1, 6 and 7)", text, curves(panels, "After step"))


def _by_update(view: View, saved: pd.DataFrame, models: pd.DataFrame) -> Section:
    lines, rows = {}, []
    for source, title in zip(models.model[1:], models.title[1:], strict=True):
        own = saved[saved.model == source]
        runs = [view[part] for part in own.index]
        right = 100 * np.array([run.cell_accuracy for run in runs])
        lines[title] = Curve(own["update"], *mean_interval(right, within=PERCENT))
        rows += [
            {
                "Model": title,
                "Update": f"{update:,}",
                "Cells right (%)": shown(100 * run.cell_accuracy, within=PERCENT),
                "Solved (%)": shown(run.solved),
                "Hamming distance": shown(run.hamming, within=NOT_NEGATIVE),
            }
            for update, run in zip(own["update"], runs, strict=True)
        ]
    published = {NAMES[arch]: Curve(paper.UPDATES, x) for arch, x in paper.BY_UPDATE.items()}
    return Section(
        "Across training (A.3)",
        "The claims use each run's last checkpoint. The paper chose its baselines' best.",
        curves({"Ours": lines, "Paper": published}, "Update", "Cells right (%)"),
        table=pd.DataFrame(rows),
    )
