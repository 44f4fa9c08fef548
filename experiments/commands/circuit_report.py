"""The report on a model's edges and on the circuits that they make."""

import numpy as np
import pandas as pd
import xarray as xr

import analysis
from experiments.commands import patch_report
from experiments.output import wording
from experiments.output.report import METHOD, Report, Section

_STRONGEST = 20
_ENOUGH = 0.9
_OBJECTIVES = {
    "logit_diff": "logit difference",
    "log_prob": "log-probability",
    "kl": "KL divergence",
}
_METHODS = {
    "eap": "estimated from the clean run's gradient (EAP)",
    "eap-ig": "estimated from gradients at {integrate} points (EAP-IG)",
    "exact": "found by cutting it",
    "mask": "learned in {updates} updates of a mask, so it only ranks the edges",
}


def report(scores: xr.Dataset, curve: xr.Dataset, by_size: pd.DataFrame, drawn: int) -> Report:
    """Reports the gap between the prompts, faithfulness by size, and the strongest edges."""
    objective, total = _OBJECTIVES[scores.attrs["objective"]], scores.sizes["edge"]
    carried = (
        "value in the corrupt run"
        if scores.ablation == "patch"
        else "mean over the corrupt prompts"
    )
    method = _METHODS[scores.method].format(**scores.attrs)
    if "exact" in scores.coords:
        method += f", and for the {int(scores.exact.sum()):,} strongest found by cutting it"
    findings = [
        f"The model has {total:,} edges. One that is cut carries its sender's {carried}. An "
        f"edge's score is {method}.",
        f"Over {scores.sizes['example']:,} pairs, the {objective} averages "
        f"{float(scores.full.mean()):+.4f} with every edge and {float(scores.empty.mean()):+.4f} "
        "with none.",
        _tested_on(scores, curve),
        _smallest(by_size),
        _areas(curve),
    ]
    if by_size.low.isna().all():
        reason = analysis.summarise_circuits(curve).query("metric == 'faithfulness'").reason.iloc[0]
        findings.append(f"Faithfulness has no intervals: {reason}.")
    left_out = patch_report.skipped(scores)
    findings += [section.text for section in left_out]
    table = _sizes(by_size)
    meaning = (
        f"Faithfulness is 0 at the {objective} with no edge and 1 at the whole model's. A circuit "
        "can pass 1 by leaving out edges that work against the answer; the KL divergence shows "
        f"whether it still behaves like the model. Bands are 95% intervals. {METHOD}"
    )
    drawn = min(drawn, total)
    sections = [
        Section("Faithfulness by size", meaning, analysis.plot(curve), table=table),
        Section(
            f"The {drawn:,} strongest edges",
            "Point at an edge or a part for its scores. Every score is in edges.csv.",
            analysis.draw_circuit(scores, drawn),
            table=_strongest(scores),
        ),
        *left_out,
    ]
    return Report("Circuit", findings, table, sections)


def _tested_on(scores: xr.Dataset, curve: xr.Dataset) -> str:
    if curve.seen:
        return (
            "There is only one pair, apart from copies and its mirror image, so the circuits were "
            "run on the pair that chose them. That flatters them. Give more pairs."
        )
    if curve.attrs.get("halves"):
        return (
            "The pairs were split in two, and each half's circuits were run on the other half. The "
            "scores shown are over both."
        )
    return f"The circuits were run on {curve.sizes['example']:,} other pairs."


def _smallest(by_size: pd.DataFrame) -> str:
    # A dip below the mark at a larger size would make an earlier crossing a fluke.
    stays = (by_size.faithfulness >= _ENOUGH)[::-1].cummin()[::-1]
    row = by_size[stays].iloc[0]
    text = (
        f"From {int(row.edges):,} edges ({100 * row.share:g}%) on, every size tried is at least "
        f"{_ENOUGH} faithful. That circuit has {row.faithfulness:.2f}, and a KL divergence of "
        f"{row.kl:z.3f}."
    )
    at_random = row.random_faithfulness
    return text if np.isnan(at_random) else f"{text} Random ones of its size have {at_random:z.2f}."


def _areas(curve: xr.Dataset) -> str:
    cpr, cmd = curve.cpr.sel(ranking="signed").item(), curve.cmd.sel(ranking="absolute").item()
    text = f"MIB's areas are a CPR of {cpr:.2f} (higher is better) and a CMD of {cmd:.3f} (lower)."
    if not (drawn := curve.drop_sel(ranking=["absolute", "signed"])).sizes["ranking"]:
        return text
    cpr, cmd = float(drawn.cpr.mean()), float(drawn.cmd.mean())
    return f"{text} Random rankings have {cpr:.2f} and {cmd:.2f}."


def _sizes(by_size: pd.DataFrame) -> pd.DataFrame:
    def figures(name: str, digits: int = 2) -> list[str]:
        return [wording.number(x, digits, signed=False) for x in by_size[name]]

    bounds = by_size[["faithfulness", "low", "high"]].to_numpy()
    columns = {
        "edges": [f"{count:,}" for count in by_size.edges],
        "share": [f"{100 * share:g}%" for share in by_size.share],
        "faithfulness": [wording.estimate(mean, low, high, "z.2f") for mean, low, high in bounds],
        "KL": figures("kl", 3),
        "signed": figures("signed_faithfulness"),
        "random": figures("random_faithfulness"),
        "in sample": figures("in_sample_faithfulness"),
    }
    return pd.DataFrame(columns)


def _strongest(scores: xr.Dataset) -> pd.DataFrame:
    top = scores.isel(edge=np.argsort(-abs(scores.score.values), kind="stable")[:_STRONGEST])
    shown = [f"{score:+z.3f}" for score in top.score.values]
    return pd.DataFrame({"sender": top.sender, "receiver": top.receiver, "score": shown})
