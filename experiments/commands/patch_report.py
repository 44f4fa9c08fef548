"""The report on a patching grid."""

import itertools
import json
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

import analysis
from analysis.figures import heatmaps
from experiments.output import wording
from experiments.output.report import CORRECTED, Report, Section, without_intervals
from llm_jax import Pair
from llm_jax.alignment import prompt_names, shown_prompt

_STRONGEST, _MOST_PAIRS, _MOST_SLICES = 10, 50, 32
_MOST_MEMBERS = 5
_SCALE = (
    "0 is the run's own value and 1 is its donor's. It is the mean change over the mean gap "
    "between the prompts."
)
_METRICS = {
    "logit_diff": ("Logit difference", "The answer's log-probability minus the foil's."),
    "normalised_logit_diff": ("Normalised logit difference", _SCALE),
    "log_prob": ("Log-probability of the answer", "All of its tokens count."),
    "normalised_log_prob": ("Normalised log-probability", _SCALE),
    "kl": ("KL divergence", "How far the next token's distribution moves, in nats."),
    "attribution": (
        "Estimate from gradients",
        "This comes from gradients, not from patched runs. Confirm a cell with the exact method.",
    ),
}


def report(result: xr.Dataset, summary: pd.DataFrame, pairs: Sequence[Pair]) -> Report:
    """Reports the gap between the prompts, a heatmap for each metric and the strongest cells."""
    metrics, grid = [name for name in _METRICS if name in result], json.loads(result.attrs["grid"])
    run, donor = prompt_names(result.direction)
    has_foil = pairs[0].foil is not None
    main, score = (
        ("logit_diff", "logit difference") if has_foil else ("log_prob", "log-probability")
    )
    count, left_out = result.sizes["example"], skipped(result)
    edited = summary[summary.edit != "none"]
    cells = edited[edited.metric == metrics[0]]
    if len(scaled := edited[edited.metric == f"normalised_{main}"]):
        cells = cells.assign(normalised=scaled.change.to_numpy())
    table = _strongest(cells, grid, score)
    findings = [
        f"Activations at {result.site.item()} go from the {donor} prompt into the {run} run."
    ]
    if "receiver" in result.coords:
        into = "the logits" if result.receiver == "logits" else result.receiver.item()
        if "receiver_layer" in result.coords:
            head = f"{result.receiver_layer.item()}.{result.receiver_head.item()}"
            into = f"{result.receiver.item()} of head {head}"
        findings.append(f"Each head acts only along its path to {into}.")
    if not has_foil:
        findings.append(
            "The pairs have no foil, so the score is the answer's log-probability. If the file "
            "has foils under another name, give it as --fields foil=NAME."
        )
    scores = {run: result[f"baseline_{main}" if main in result else "baseline_estimate"]}
    scores |= {donor: result[f"reference_{main}"]} if main in result else {}
    means = " and ".join(f"{float(x.mean()):+.4f} on the {name}" for name, x in scores.items())
    findings.append(f"Unedited, the {score} averages {means} prompts.")
    if donor in scores and (wrong := int((scores["clean"] <= scores["corrupt"]).sum())):
        findings.append(f"In {wrong} of the pairs, the clean prompt favours the answer no more.")
    findings.append(_certainty(cells, count))
    findings += [section.text for section in left_out]

    key = (
        " Colour is the mean change from the unedited run. A dot marks a cell that differs from "
        "0 after correcting for the number of cells."
    )
    if "position" in grid:
        key += (
            " Labels show the first pair's token, with ← before its donor's, and … where other "
            "pairs have other tokens."
        )
    sections: list[Section] = []
    if len(grid) > 2:
        sections += _slices(result, metrics[0], grid, key)
    elif grid:
        for metric in metrics:
            title, text = _METRICS[metric]
            figure = analysis.heatmap(result, metric)
            sections.append(Section(title, text if sections else text + key, figure))
    sections.append(Section("The strongest cells", CORRECTED, table=table))
    numbers = (result.row if "row" in result.coords else result.example).values[:_MOST_PAIRS]
    listed = pd.DataFrame([{"row": number, **_shown(pairs[number])} for number in numbers])
    for name, values in scores.items():
        listed[f"{name} run"] = [f"{value:+.2f}" for value in values.values[:_MOST_PAIRS]]
    about = f"The first {len(listed)}, with the {score} of each unedited run."
    sections += [Section("The pairs", about, table=listed), *left_out]
    title = f"{result.edit.item().replace('_', ' ').capitalize()}ing {result.site.item()}"
    return Report(title, findings, table, sections)


def _slices(result: xr.Dataset, metric: str, grid: Sequence[str], key: str) -> list[Section]:
    """Returns a heatmap for each of the first values of a grid's further dimensions."""
    outer = [axis for axis in dict.fromkeys(["loop", "cycle", grid[1], *grid]) if axis in grid][:-2]
    every = itertools.product(*(result[axis].values for axis in outer))
    cuts = [dict(zip(outer, cut, strict=True)) for cut in itertools.islice(every, _MOST_SLICES)]
    title, text = _METRICS[metric]
    key += " All the heatmaps share one colour scale and one correction."
    if (count := math.prod(result.sizes[axis] for axis in outer)) > len(cuts):
        key += f" The first {len(cuts)} of {count:,} are drawn; results.csv has them all."
    return [
        Section(
            title + "".join(f", {axis} {value}" for axis, value in cut.items()),
            text + key if cut is cuts[0] else "",
            figure,
        )
        for cut, figure in zip(cuts, heatmaps.slices(result, metric, cuts), strict=True)
    ]


def skipped(result: xr.Dataset) -> list[Section]:
    """Returns a section that lists the pairs that were left out, if any were."""
    if not (pairs := json.loads(result.attrs.get("skipped", "[]"))):
        return []
    text = (
        f"{len(pairs):,} of {len(pairs) + result.sizes['example']:,} pairs were left out, because "
        "their tokens do not line up. In the results, row is a pair's place in the file, from 0."
    )
    table = pd.DataFrame(pairs).rename(columns={"why": "Why"})
    return [Section("The pairs that were left out", text, table=table)]


def _shown(pair: Pair) -> dict[str, str]:
    """Returns a pair's fields as text, with a large set cut short."""
    shown = {"clean": shown_prompt(pair.clean), "corrupt": shown_prompt(pair.corrupt)}
    for name, given in (("answer", pair.answer), ("foil", pair.foil)):
        if isinstance(given, list) and len(given) > _MOST_MEMBERS:
            shown[name] = f"{repr(given[:_MOST_MEMBERS])[:-1]}, ... {len(given)} in all]"
        elif given is not None:
            shown[name] = repr(given)
    return shown


def _certainty(cells: pd.DataFrame, pairs: int) -> str:
    """Says how many cells clearly differ from 0, and what limits that."""
    if cells.corrected_low.isna().all():
        return without_intervals(cells)
    clear = int(((cells.corrected_low > 0) | (cells.corrected_high < 0)).sum())
    text = (
        f"Over {pairs:,} pairs, {clear:,} of {len(cells):,} cells clearly differ from 0 after "
        "correction. More pairs may show more."
    )
    text = f"{text} {without_intervals(cells)}".strip()
    if (fewest := cells.examples.min()) < pairs:
        text += (
            f" The prompts differ in length, so some cells rest on as few as {fewest} of them and "
            "one position may hold different words. --last aligns them by their ends."
        )
    return text


def _strongest(cells: pd.DataFrame, grid: Sequence[str], score: str) -> pd.DataFrame:
    top = cells.iloc[np.argsort(-cells.change.abs().to_numpy(), kind="stable")[:_STRONGEST]]
    bounds = top[["corrected_low", "corrected_high"]].to_numpy()
    columns = {
        "pairs": top.examples,
        f"change in {score}": [f"{change:+z.3f}" for change in top.change],
        "interval": [wording.interval(low, high, "+z.3f") for low, high in bounds],
    }
    if "normalised" in top:
        columns["normalised"] = ["" if np.isnan(x) else f"{x:+z.3f}" for x in top.normalised]
    return top[list(grid)].assign(**columns)
