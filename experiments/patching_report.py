"""The report on a patching grid."""

import json
from collections.abc import Sequence

import numpy as np
import pandas as pd
import xarray as xr

from analysis import heatmap
from experiments.report import Report, Section
from llm_jax import Pair

_STRONGEST, _MOST_PAIRS, _MOST_SLICES = 10, 50, 32
_METRICS = {
    "logit_diff": ("Logit difference", "The answer's log-probability minus the foil's."),
    "normalised_logit_diff": (
        "Normalised logit difference",
        "0 is the run's own value and 1 is its donor's. Each pair is normalised by its own gap, "
        "so a pair with a small gap can dominate the mean.",
    ),
    "log_prob": ("Log-probability of the answer", "All of its tokens count."),
    "kl": ("KL divergence", "How far the next token's distribution moves, in nats."),
    "attribution": (
        "Estimated logit difference",
        "This comes from gradients, not from patched runs. Confirm a cell with the exact method.",
    ),
}


def report(result: xr.Dataset, summary: pd.DataFrame, pairs: Sequence[Pair]) -> Report:
    """Reports the gap between the prompts, a heatmap for each metric and the strongest cells."""
    metrics, grid = [name for name in _METRICS if name in result], json.loads(result.attrs["grid"])
    run, donor = ("corrupt", "clean")[:: 1 if result.direction == "denoise" else -1]
    cells = summary[(summary.metric == metrics[0]) & (summary.edit != "none")]
    table = _strongest(cells, grid)
    findings = [
        f"Activations at {result.site.item()} go from the {donor} prompt into the {run} run."
    ]
    if "receiver" in result.coords:
        into = "the logits"
        if result.receiver != "logits":
            head = f"{result.receiver_layer.item()}.{result.receiver_head.item()}"
            into = f"{result.receiver.item()} of head {head}"
        findings.append(f"Each head acts only along its path to {into}.")
    scores = {run: result["baseline_logit_diff" if "logit_diff" in result else "baseline_estimate"]}
    scores |= {donor: result.reference_logit_diff} if "logit_diff" in result else {}
    means = " and ".join(f"{float(x.mean()):+.2f} on the {name}" for name, x in scores.items())
    findings.append(f"Unedited, the logit difference averages {means} prompts.")
    if donor in scores and (wrong := int((scores["clean"] <= scores["corrupt"]).sum())):
        findings.append(f"In {wrong} of the pairs, the clean prompt favours the answer no more.")
    findings.append(_certainty(cells, len(pairs)))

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
    # A third dimension gets a heatmap for each of its first values, of the main metric.
    slices = [{grid[1]: v} for v in result[grid[1]].values[:_MOST_SLICES]] if grid[2:] else [{}]
    for metric in metrics[: 1 if grid[2:] else None] if grid else ():
        for chosen in slices:
            title, text = _METRICS[metric]
            title += "".join(f", {axis} {value}" for axis, value in chosen.items())
            figure = heatmap(result.sel(chosen), metric)
            sections.append(Section(title, text + key * (not sections), figure))
    about = "With 95% intervals over pairs that hold for all cells at once (Student, Bonferroni)."
    sections.append(Section("The strongest cells", about, table=table))
    listed = pd.DataFrame([map(repr, pair) for pair in pairs[:_MOST_PAIRS]], columns=Pair._fields)
    for name, values in scores.items():
        listed[f"{name} run"] = [f"{value:+.2f}" for value in values.values[:_MOST_PAIRS]]
    about = f"The first {len(listed)}, with their unedited logit differences."
    sections.append(Section("The pairs", about, table=listed))
    title = f"{result.edit.item().replace('_', ' ').capitalize()}ing {result.site.item()}"
    return Report(title, findings, table, sections)


def _certainty(cells: pd.DataFrame, pairs: int) -> str:
    if pairs < 2:
        return "One pair gives no intervals."
    clear = int(((cells.corrected_low > 0) | (cells.corrected_high < 0)).sum())
    text = (
        f"{clear:,} of {len(cells):,} cells differ from 0 over {pairs:,} pairs, after correction."
    )
    if (fewest := cells.examples.min()) < pairs:
        text += (
            f" The prompts differ in length, so some cells rest on as few as {fewest} of them and "
            "one position may hold different words. --last aligns them by their ends."
        )
    return text


def _strongest(cells: pd.DataFrame, grid: Sequence[str]) -> pd.DataFrame:
    top = cells.iloc[np.argsort(-cells.change.abs().to_numpy(), kind="stable")[:_STRONGEST]]
    bounds = top[["corrected_low", "corrected_high"]].to_numpy()
    columns = {
        "pairs": top.examples,
        "change in logit difference": [f"{change:+z.3f}" for change in top.change],
        "interval": [
            "" if np.isnan(low) else f"[{low:+z.3f}, {high:+z.3f}]" for low, high in bounds
        ],
    }
    return top[list(grid)].assign(**columns)
