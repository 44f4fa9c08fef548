"""The report on any sweep."""

import contextlib

import numpy as np
import pandas as pd
import xarray as xr

import analysis
from experiments.commands import patch_report, solve
from experiments.output.report import CORRECTED, Report, Section, without_intervals
from hrm_jax.grids import Grids
from interventions import InputError
from interventions.extend import describe
from llm_jax.alignment import prompt_names

_STRONGEST, _MOST_PLOTS, _MOST_PLOTTED = 10, 3, 20_000


def report(result: xr.Dataset, summary: pd.DataFrame, puzzles: Grids | None) -> Report:
    """Reports the unedited scores, a plot of the first metrics, and the strongest conditions."""
    unedited, edited = summary[summary.edit == "none"], summary[summary.edit != "none"]
    levels = pd.DataFrame({"Metric": unedited.metric, "Unedited mean": _intervals(unedited, "")})
    ran, skipped = _what_ran(result), patch_report.skipped(result)
    count = f"{result.sizes['example']:,} {ran}"
    left_out = [section.text for section in skipped]
    if summary.empty:
        findings = [f"{count} ran. No metric is a single number.", *left_out]
        return Report("A sweep", findings, levels, skipped)
    main = summary.metric.iloc[0]
    cells = edited[edited.metric == main]
    findings = [f"Unedited, {main} averages {levels.iloc[0, 1]} over {count}."]
    about = "Means over examples, with 95% intervals."
    sections, table = [Section("The unedited run", about, table=levels)], levels
    if len(cells):
        top = cells.iloc[np.argsort(-cells.change.abs().to_numpy(), kind="stable")[:_STRONGEST]]
        labels = top.loc[:, :"metric"].drop(columns=["metric", "condition"], errors="ignore")
        columns = {"Condition": list(map(describe, labels.to_dict("records")))}
        on = f" on the {ran}" if "direction" in result.attrs else ""
        table = pd.DataFrame(columns | {f"Change in {main}{on}": _intervals(top, "corrected_")})
        clear = int(((cells.corrected_low > 0) | (cells.corrected_high < 0)).sum())
        counted = f"{clear:,} of {len(cells):,} conditions clearly change it{on}, after correction."
        findings += [counted] if cells.corrected_low.notna().any() else []
        findings += filter(None, [without_intervals(cells)])
        findings += _which_prompt(result)
        sections.insert(0, Section("The strongest conditions", CORRECTED, table=table))
    about = (
        "The mean change from each example's unedited run. Bands and bars are 95% intervals that "
        "stand alone. In a heatmap, a dot marks a cell that differs from 0 after correction."
    )
    plots: list[Section] = []
    for metric in unedited.metric[: _MOST_PLOTS * (len(cells) <= _MOST_PLOTTED)]:
        # A grid of many dimensions has no one plot.
        with contextlib.suppress(InputError):
            text = about * (not plots) if len(cells) else ""
            plots.append(Section(metric, text, analysis.plot(result, metric)))
    boards = solve.stepping(result, puzzles) if puzzles else []
    return Report("A sweep", findings + left_out, table, plots + boards + sections + skipped)


def _what_ran(result: xr.Dataset) -> str:
    if "direction" in result.attrs:
        return f"{prompt_names(result.direction)[0]} prompts"
    return "examples"


def _which_prompt(result: xr.Dataset) -> list[str]:
    """Says which prompt of a pair the edits acted on, since the signs of effects depend on it."""
    if "direction" in result.attrs:
        run, other = prompt_names(result.direction)
        reverse = "noise" if result.direction == "denoise" else "denoise"
        return [
            f"Every edit acted on the {run} prompt. To edit the {other} one, set direction = "
            f'"{reverse}".'
        ]
    if any(str(name).startswith("reference_") for name in result.data_vars):
        # Shards from an earlier version do not record it.
        return ['Every edit acted on the corrupt prompt, unless the file set direction = "noise".']
    return []


def _intervals(rows: pd.DataFrame, kind: str) -> list[str]:
    columns = ["change" if kind else "mean", f"{kind}low", f"{kind}high"]
    return [
        f"{mean:z.4g}" + ("" if np.isnan(low) else f" [{low:z.4g}, {high:z.4g}]")
        for mean, low, high in rows[columns].to_numpy(float)
    ]
