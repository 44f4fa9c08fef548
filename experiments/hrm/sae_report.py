"""The report of the autoencoder study."""

import numpy as np
import pandas as pd
import xarray as xr

import analysis
from analysis.effects.claims import Sample
from analysis.statistics import COSINE, NOT_NEGATIVE, POINTS
from experiments.hrm import paper
from experiments.hrm.bench import STATES
from experiments.hrm.figures import dots
from experiments.hrm.protocol import HARMLESS, HURTS, MARGIN
from experiments.hrm.view import View
from experiments.output.report import Report, Section
from experiments.output.wording import NONE, number, shown
from experiments.study.points import change
from experiments.study.verdicts import Claim, along, conclude

_PUBLISHED = {
    "zero": "The whole state, zeroed",
    "top": "One top feature",
    "random": "One random feature",
    "reconstruction": "No feature: reconstruction alone",
    "probe directions": "One probe direction",
    "random directions": "One random direction",
}
_ERROR_KEPT = {
    "top, error kept": "One top feature",
    "random, error kept": "One random feature",
    "matched, error kept": "Others as active as that one",
    "top together": "All top features",
    "random together": "As many random features",
    "matched together": "Others as active as all the top",
    "classes together": "Each class's best feature, together",
    "matched to classes": "Others as active as those",
}
_RATES = {
    "Never": 0,
    "Under 0.1%": 0.001,
    "0.1 to 1%": 0.01,
    "1 to 10%": 0.1,
    "10 to 50%": 0.5,
    "Over 50%": 1,
}


def report(view: View) -> Report:
    """Tests whether features matter, or only the damage of reconstructing does."""
    changes = {
        state: {
            str(edit): change(view[state], edit=edit).values
            for edit in dict.fromkeys(view[state].edit.values)
        }
        for state in STATES
    }
    high, special = changes["z_H"], view["z_H_specialised"]

    def gap(first: str, second: str) -> Sample:
        return high[first] - high[second] if second in high else "no probe has a direction"

    sizes = special.r * np.sign(special.r.mean("example"))
    lead = sizes.isel(rank=0) - 2 * sizes.isel(rank=1)
    claims = [
        Claim(
            "Zeroing z_H hurts more than removing a top feature.",
            {"": gap("zero", "top")},
            **HURTS,
            paper="-15.4",
        ),
        Claim(
            "Removing a top feature hurts more than erasing a probe direction.",
            {"": gap("top", "probe directions")},
            **HURTS,
            paper="-4.0",
        ),
        Claim(
            "A top feature hurts no more than a random one.",
            {"": gap("top", "random")},
            above=-MARGIN,
            paper="+0.4",
        ),
        Claim(
            "No feature is specialised: its best correlation, less twice its next, is negative.",
            {f"feature {row.feature.item()}": row.values for row in lead},
            below=0,
            paper="-0.03 at most",
            digits=2,
            within=(-3, 3),
        ),
        Claim(
            "Each class of the answer, such as a digit, has a feature of its own (correlation).",
            along(view["z_H_classes"].r, "target", ""),
            above=0.8,
            digits=2,
            within=COSINE,
        ),
        Claim(
            "Removing those features together hurts more than others that are as active.",
            {"": gap("classes together", "matched to classes")},
            **HURTS,
        ),
        Claim(
            "A random feature's effect is just that of reconstructing.",
            {"": gap("random", "reconstruction")},
            **HARMLESS,
        ),
        Claim(
            "With the error kept, removing one top feature of z_H hurts.",
            {"": high["top, error kept"]},
            **HURTS,
        ),
        *(
            Claim(
                f"The top features of {state} together hurt more than others that are as active.",
                {"": changes[state]["top together"] - changes[state]["matched together"]},
                **HURTS,
            )
            for state in STATES
        ),
    ]
    sections = [
        _hierarchy(high),
        _error_kept(view, changes),
        _quality(view),
        _firing(view),
        _by_class(view),
        *(_specialisation(view[f"{state}_specialised"], state) for state in STATES),
    ]
    quality, test = view["z_H_quality"].isel(autoencoder=0), view["split"].held_out.values
    finding = (
        f"The main autoencoder of z_H has {int(quality.features):,} features, of which "
        f"{float(quality.l0.mean()):.1f} are active in a cell. Features were surveyed on "
        f"{(~test).sum()} puzzles, checked on {test.sum()} others, and removed in "
        f"{len(view.data)}."
    )
    return conclude("Sparse autoencoders", [finding], claims, sections)


def _hierarchy(changes: dict[str, np.ndarray]) -> Section:
    names = {edit: name for edit, name in _PUBLISHED.items() if edit in changes}
    published = {edit: paper.HIERARCHY.get(edit, (None, None)) for edit in names}
    rows = [
        {
            "Removed from z_H": name,
            "Paper": number(published[edit][0]),
            "Paper: deviation": number(published[edit][1], signed=False),
            "Ours": shown(changes[edit]),
            "Ours: deviation": number(changes[edit].std(), signed=False),
        }
        for edit, name in names.items()
    ]
    panels = {
        "Ours": {
            name: analysis.mean_interval(changes[edit], within=POINTS)
            for edit, name in names.items()
        },
        paper.LABEL: {
            names[e]: analysis.Estimate(*np.full(3, x)) for e, (x, _) in published.items() if x
        },
    }
    text = (
        "As in the paper, z_H is replaced by its reconstruction without one feature, at every step "
        "and position, so all that the autoencoder misses goes too. Top means most often active. "
        "Our deviation is over puzzles, of each puzzle's mean over the features; the paper's is "
        "over puzzles and features."
    )
    heading = "The hierarchy of importance (Table 7, Figure 10)"
    return Section(heading, text, dots(panels, "Change (points)"), table=pd.DataFrame(rows))


def _error_kept(view: View, changes: dict[str, dict[str, np.ndarray]]) -> Section:
    names = _ERROR_KEPT | {edit: _PUBLISHED[edit] for edit in ("reconstruction", "zero")}
    rows = [
        {"Removed": name}
        | {s: shown(changes[s][edit]) if edit in changes[s] else NONE for s in STATES}
        | {
            f"Share of activity in {state} (%)": number(
                view[f"{state}_activity"].share.to_series().get(edit), signed=False
            )
            for state in STATES
        }
        for edit, name in names.items()
    ]
    text = (
        "Here only the features' own part is subtracted, from the cells and from step 1 on, so "
        "removing none changes nothing. A matched "
        "control is a random set whose mean activations add up to as much. Changes are in points."
    )
    return Section("With the reconstruction error kept", text, table=pd.DataFrame(rows))


def _quality(view: View) -> Section:
    rows = []
    for state in STATES:
        quality = view[f"{state}_quality"]
        for name in quality.autoencoder.values:
            own = quality.sel(autoencoder=name)
            explained = 100 * own.variance_explained.values
            rows.append(
                {
                    "State": state,
                    "Features": f"{int(own.features):,}",
                    "Sparsity": name.partition("-")[2].replace("top", "TopK ").replace("l1-", "L1 ")
                    or name,
                    "L0": shown(own.l0, within=NOT_NEGATIVE),
                    "Variance explained (%)": shown(explained, within=(-np.inf, 100)),
                    "Dead": f"{int(own.dead):,}",
                    "Mean |cosine|": number(float(own.mean_cosine), 3, False),
                }
            )
    text = (
        "Each state's first row is its main autoencoder. L0 is the number of features active in a "
        "cell; both it and the variance are on held-out puzzles. The paper describes L1 0.01, but "
        "its figures match its authors' TopK run: 2,048 features, k = 64, 704 dead, and a mean "
        "cosine of 0.048. It gives no variance explained."
    )
    return Section("Size and sparsity", text, table=pd.DataFrame(rows))


def _firing(view: View) -> Section:
    def counted(counts: np.ndarray) -> list[str]:
        return [f"{count:,} ({count / counts.sum():.0%})" for count in counts]

    columns = {"Active in": list(_RATES), "Paper": counted(np.array(paper.FIRING))}
    for state in STATES:
        bins = np.searchsorted(list(_RATES.values()), view[f"{state}_survey"].rate)
        columns[f"Ours: {state}"] = counted(np.bincount(bins, minlength=len(_RATES)))
    text = "Features of the main autoencoders, by the share of cells in which they are active."
    return Section("Dead and busy features (A.11)", text, table=pd.DataFrame(columns))


def _by_class(view: View) -> Section:
    rows = [
        {"Target": target}
        | {
            column: cell
            for state in STATES
            for own in [view[f"{state}_classes"].sel(target=target)]
            for column, cell in (
                (f"Feature of {state}", own.feature.item()),
                (f"r in {state}", shown(own.r, 2, COSINE)),
            )
        }
        for target in view["z_H_classes"].target.values
    ]
    text = (
        "For each class of the model's own answer, the feature most correlated with it, chosen on "
        "the training puzzles and measured on the others. The paper has only yes-or-no targets."
    )
    return Section("A feature for each class", text, table=pd.DataFrame(rows))


def _specialisation(special: xr.Dataset, state: str) -> Section:
    rows = []
    for n, published in zip(range(special.sizes["feature"]), paper.SPECIALISED, strict=False):
        own = special.isel(feature=n)
        rows.append(
            {
                "Feature": own.feature.item(),
                "Best target": own.target.values[0],
                "Peak step": own.peak_step.item(),
                "r": shown(own.r[0], 2, COSINE),
                "Next target": own.target.values[1],
                "Its r": shown(own.r[1], 2, COSINE),
            }
            | (
                {"Paper, at this rank": "{}: {:+.2f}, next {:.2f}".format(*published)}
                if state == "z_H"
                else {}
            )
        )
    text = (
        "The features most correlated with a target, over all cells and steps. They are chosen on "
        "the training puzzles and measured on the others."
    )
    return Section(f"Specialised features of {state} (Table 8)", text, table=pd.DataFrame(rows))
