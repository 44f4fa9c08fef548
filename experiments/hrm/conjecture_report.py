"""The report of the conjecture study."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from analysis import Runs
from analysis.figures.display import Plot
from analysis.figures.panels import STYLES, panels_for
from analysis.statistics import UNBOUNDED
from experiments.hrm.causal_features import STEP
from experiments.output.report import Report, Section
from experiments.output.wording import number
from experiments.study.suite import Datasets
from experiments.study.verdicts import Claim, conclude

REFERENCE = "one-step"
ABOUT = (
    "'Dissecting Hierarchical Reasoning Models' (Rodrigues and Kang) guesses that HRM's causal "
    "features are spread out because its gradient is cut after one update and nothing asks for "
    "sparsity. It does not test that. All figures here are ours, for these small models."
)
RULE = (
    "Each claim is a difference from the one-step runs, with the training run as the unit. "
    "Intervals are Welch's, which takes runs to be normal, widened by Bonferroni's rule so that "
    "all hold at once with 95% confidence. A claim holds if its interval lies inside the range, "
    "does not hold if it lies wholly outside, and is otherwise inconclusive. A verdict needs 3 "
    "runs of each."
)
# Each measure's title and decimals, and the side of the one-step runs that the conjecture expects.
_MEASURES = {
    "causal_features": ("Causal features", 1, "fewer causal features of an autoencoder", -1),
    "causal_components": ("Causal components", 1, "fewer causal principal components", -1),
    "causal_channels": ("Causal channels", 1, "fewer causal channels", -1),
    "density": ("Density of z_H", 3, "a sparser z_H", -1),
    "variance_explained": ("Variance explained (%)", 1, "more variance in few features", 1),
    "probe_effect": ("Probes' effect, over matched", 2, "probe directions that matter more", 1),
}


def report(datasets: Datasets) -> Report:
    """Tests whether another objective gives fewer or sparser causal features."""
    runs, controls = datasets["runs"], datasets["controls"]
    names = sorted(dict.fromkeys(map(str, runs.objective.values)), key=lambda x: x != REFERENCE)
    groups = {name: runs.isel(example=runs.objective.values == name) for name in names}
    claims = [
        Claim(
            f"{name.capitalize()}: {words}.",
            {"": Runs(groups[name][measure].values, groups[REFERENCE][measure].values)},
            above=0 if side > 0 else -np.inf,
            below=0 if side < 0 else np.inf,
            within=UNBOUNDED,
            digits=digits,
        )
        for name in names[1:]
        for measure, (_, digits, words, side) in _MEASURES.items()
    ]
    rows = [
        {"Model": f"{run.objective.item()}, seed {run.seed.item()}", "Update": int(run["update"])}
        | _figures(run)
        for run in (
            own.isel(example=n) for own in groups.values() for n in range(own.sizes["example"])
        )
    ]
    rows += [
        {"Model": x, "Update": ""} | _figures(controls.sel(control=x))
        for x in controls.control.values
    ]
    text = (
        f"One part of z_H is removed as it enters step {STEP}, and its effect is the KL "
        "divergence of that step's answer. A feature is subtracted; a channel or a component is "
        "set to its mean. The counts are effective numbers: n if n parts matter equally and the "
        "rest not at all. Density is mean |z| over rms z, about the cells' mean: 0.8 for noise. "
        "The variance is that which the autoencoder's few active features explain on other "
        "puzzles. The last measure is the effect of the violation probes' directions, over that "
        "of random ones of equal variance."
    )
    sections = [
        Section("Every run", text, _by_run(groups), table=pd.DataFrame(rows)),
        Section(
            "Matching the accuracy",
            "Each run's checkpoints, on puzzles that are used for nothing else. The line is the "
            "best of the weakest run, and each run gives its checkpoint that is nearest to it.",
            _training(datasets["training"], names, runs.attrs["level"]),
        ),
    ]
    plain, rotated = (controls.sel(control=x) for x in ("planted", "planted and rotated"))
    findings = [
        f"The matched checkpoints have {float(runs.cell_accuracy.min()):.1f} to "
        f"{float(runs.cell_accuracy.max()):.1f}% of cells right on the test puzzles.",
        "As a positive control, a planted model with a channel for each fact has "
        f"{float(plain.causal_channels):.1f} causal channels and a density of "
        f"{float(plain.density):.2f}. The same model in rotated axes has "
        f"{float(rotated.causal_channels):.1f} and {float(rotated.density):.2f}.",
    ]
    return conclude("The conjecture", findings, claims, sections)


def _figures(model: xr.Dataset) -> dict[str, str]:
    shown: dict[str, Any] = {
        "cell_accuracy": ("Cells right (%)", 1),
        "solved": ("Solved (%)", 1),
        **_MEASURES,
    }
    return {
        title: number(float(model[name]), digits, False)
        for name, (title, digits, *_) in shown.items()
    }


def _by_run(groups: dict[str, xr.Dataset]) -> Plot:
    figure, panels = panels_for(len(_MEASURES), columns=3)
    for panel, (measure, (title, *_)) in zip(panels, _MEASURES.items(), strict=True):
        for place, (name, own) in enumerate(groups.items()):
            colour, marker = STYLES[place % len(STYLES)]
            across = place + np.linspace(-0.15, 0.15, own.sizes["example"])
            panel.plot(across, own[measure], marker, color=colour, label=name)
        panel.set(title=title, xticks=[], xlim=(-0.6, len(groups) - 0.4))
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def _training(training: xr.Dataset, names: list[str], level: float) -> Plot:
    figure, (panel,) = panels_for(1)
    lines = {}
    for curve in training.cell_accuracy:
        name, known = str(curve.objective.item()), curve.dropna("at_update")
        colour, marker = STYLES[names.index(name) % len(STYLES)]
        (lines[name],) = panel.plot(
            known.at_update, known, color=colour, marker=marker, markersize=3
        )
    panel.axhline(level, color="#555555", linewidth=1, linestyle="--")
    panel.set(xlabel="Update", ylabel="Cells right (%)")
    panel.legend(lines.values(), lines, frameon=False)
    return figure
