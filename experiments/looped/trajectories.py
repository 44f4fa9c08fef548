"""How the last token's state moves from loop to loop, where the answer is right and where not."""

import numpy as np
import xarray as xr

import interventions as iv
from analysis import Groups, Ratio, geometry
from analysis.figures.of_estimates import paths
from analysis.figures.panels import Curve
from analysis.statistics import COSINE, NOT_NEGATIVE
from experiments.hrm.figures import STYLES, curves
from experiments.looped.bench import Bench, headline
from experiments.output.report import Report, Section
from experiments.study.suite import Datasets, Results
from experiments.study.verdicts import Claim, conclude

_MOST_PATHS = 200
_MEASURES = {
    "cosine": ("Cosine with the state before", COSINE),
    "update": ("Size of update", NOT_NEGATIVE),
    "norm": ("Norm", NOT_NEGATIVE),
    "turn": ("Cosine with the update before", COSINE),
}


def run(bench: Bench) -> Results:
    """Measures the state that is read, as it enters the first loop and as it leaves each."""
    state = bench.states[0]
    start = iv.record(state, name="start", loop=0, position=-1)
    found = bench.sweep(record=[start, iv.record(f"{state}_exit", name="states", position=-1)])
    path = np.concatenate([found.start.values[:, None], found.states.values], 1)
    measures = geometry.movement(path)
    turns = geometry.movement(np.diff(path, axis=1))["cosine"]
    measures["turn"] = np.pad(turns, ((0, 0), (1, 0)), constant_values=np.nan)
    loops = bench.model.num_steps
    coords = {"example": found.example.values, "loop": np.arange(loops)}
    scores = xr.Dataset(
        {n: (("example", "loop"), x[:, -loops:]) for n, x in measures.items()}, coords
    )
    states = xr.Dataset({"path": (("example", "point", "width"), path)})
    return Results.of(
        {"scores": scores}, states=states, run=found[["baseline_right", "baseline_log_prob"]]
    )


def report(datasets: Datasets) -> Report:
    """Tests whether the state settles, and whether it does so more where the answer is right."""
    scores, right = datasets["scores"], datasets["run"].baseline_right.values.astype(bool)
    groups = {name: own for name, own in (("Right", right), ("Wrong", ~right)) if own.any()}
    first, last = scores.isel(loop=0), scores.isel(loop=-1)
    update = last["update"].values
    claims = [
        Claim(
            "The state settles: its cosine across the last loop is over 0.99.",
            {"": last.cosine},
            above=0.99,
            within=COSINE,
            digits=3,
            paper="Yes, if solved",
        ),
        Claim(
            "Updates shrink: the last is smaller than the first (ratio).",
            {"": Ratio(update, first["update"])},
            below=1,
            within=NOT_NEGATIVE,
            digits=2,
        ),
        Claim(
            "The last update is smaller where the answer is right.",
            {
                "": Groups(update[right], update[~right])
                if len(groups) > 1
                else "one group is empty"
            },
            below=0,
            within=NOT_NEGATIVE,
            digits=2,
            paper="Yes",
        ),
    ]
    panels = {
        title: {n: Curve.of(scores[name][own].dropna("loop"), within) for n, own in groups.items()}
        for name, (title, within) in _MEASURES.items()
    }
    path = datasets["states"].path.values
    directions, shares = geometry.pca(path)
    plane = (path - path.mean((0, 1))) @ directions[:2].T
    drawn = {name: plane[own][:_MOST_PATHS] for name, own in groups.items()}
    sections = [
        Section("Settling", "The state at the prompt's last token.", curves(panels, "Loop")),
        Section(
            "Paths",
            f"In the top two principal components, which hold {shares[:2].sum():.0%} of the "
            "variance. A dot is what enters the first loop, and a cross what leaves the last.",
            paths(drawn, ["PC 1", "PC 2"], STYLES),
        ),
    ]
    return conclude("Trajectories", [headline(datasets["run"])], claims, sections)
