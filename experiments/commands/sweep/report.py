"""The report on any sweep."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

import analysis
from experiments.commands import patch_report, solve
from experiments.commands.sweep.inputs import NO_ANSWERS
from experiments.output import wording
from experiments.output.report import CORRECTED, Report, Section, without_intervals
from hrm_jax.grids import Grids
from interventions import InputError
from interventions.extend import describe
from llm_jax.alignment import prompt_names

_STRONGEST, _MOST_PLOTS, _MOST_PLOTTED, _MOST_MODELS_PLOTTED = 10, 3, 20_000, 6


def report(
    result: xr.Dataset, summary: pd.DataFrame, puzzles: Grids | None, job: Mapping[str, Any]
) -> Report:
    """Reports the baseline's scores, a plot of the first metrics, and the strongest conditions.

    Args:
        result: The sweep's.
        summary: From `summarise`.
        puzzles: The examples, if they are puzzles.
        job: What the manifest says of the sweep.
    """
    run = "baseline" if "baseline" in job else "unedited"
    ran, skipped = _what_ran(result), patch_report.skipped(result)
    count = f"{result.sizes['example']:,} {ran}"
    notes = [section.text for section in skipped]
    if summary.empty:
        findings = [f"{count} ran. No metric is a single number.", *notes]
        return Report("A sweep", findings, pd.DataFrame(), skipped)
    if list(summary.metric.unique()) == ["kl"] and job["metrics"] == "standard":
        notes.append(NO_ANSWERS)
    main = summary.metric.iloc[0]
    unedited = summary[summary.edit == "none"]
    cells = summary[(summary.edit != "none") & (summary.metric == main)]
    means = {"Metric": unedited.metric, f"{run.capitalize()} mean": _intervals(unedited, "")}
    levels = pd.DataFrame(_model_column(unedited) | means)
    lead = "Under the baseline edit" if "baseline" in job else "Unedited"
    findings = [f"{lead}, {main} averages {_means(levels, main)} over {count}."]
    about = "Means over examples, with 95% intervals."
    sections, table = [Section(f"The {run} run", about, table=levels)], levels
    if len(cells):
        on = f" on the {ran}" if "direction" in result.attrs else ""
        table = _strongest(cells, f"Change in {main}{on}")
        clear = int(((cells.corrected_low > 0) | (cells.corrected_high < 0)).sum())
        counted = f"{clear:,} of {len(cells):,} conditions clearly change it{on}, after correction."
        findings += [counted] if cells.corrected_low.notna().any() else []
        findings += filter(None, [without_intervals(cells)])
        findings += _which_prompt(result, job)
        sections.insert(0, Section("The strongest conditions", CORRECTED, table=table))
    about = (
        f"The mean change from each example's {run} run. Bands and bars are 95% intervals that "
        "stand alone. In a heatmap, a dot marks a cell that differs from 0 after correction."
    )
    plots: list[Section] = []
    for metric in unedited.metric.unique()[:_MOST_PLOTS] if len(cells) <= _MOST_PLOTTED else ():
        for heading, part in _to_plot(result, metric):
            # A grid of many dimensions has no one plot.
            with contextlib.suppress(InputError):
                text = about if len(cells) and not plots else ""
                plots.append(Section(heading, text, analysis.plot(part, metric)))
    boards = solve.stepping(result, puzzles) if puzzles and "model" not in result.dims else []
    return Report("A sweep", findings + notes, table, plots + boards + sections + skipped)


def _model_column(rows: pd.DataFrame) -> dict[str, Any]:
    return {"Model": rows.model.astype(str).tolist()} if "model" in rows else {}


def _means(levels: pd.DataFrame, metric: str) -> str:
    """Words a metric's mean, or each model's."""
    own = levels[levels.Metric == metric]
    if "Model" not in own:
        return own.iloc[0, -1]
    means = zip(own.Model, own.iloc[:, -1], strict=True)
    return ", ".join(f"{mean} in model {model}" for model, mean in means) + ","


def _strongest(cells: pd.DataFrame, heading: str) -> pd.DataFrame:
    """Returns the conditions that change a metric most; of several models, some for each."""
    top = cells.iloc[np.argsort(-cells.change.abs().to_numpy(), kind="stable")]
    if "model" in top:
        models = cells.model.unique()
        most = max(_STRONGEST // len(models), 1)
        top = pd.concat(top[top.model == model][:most] for model in models)
    else:
        top = top[:_STRONGEST]
    labels = top.loc[:, :"metric"].drop(columns=["metric", "condition", "model"], errors="ignore")
    conditions = {"Condition": list(map(describe, labels.to_dict("records")))}
    return pd.DataFrame(_model_column(top) | conditions | {heading: _intervals(top, "corrected_")})


def _to_plot(result: xr.Dataset, metric: str) -> list[tuple[str, xr.Dataset]]:
    """Returns the whole result; or each model's, if their conditions are not the same."""
    if "model" not in result.dims:
        return [(metric, result)]
    labels = [x for name, x in result.coords.items() if name != "model" and "example" not in x.dims]
    if not any("model" in label.dims for label in labels):
        return [(metric, result)]
    models = result.model.values[:_MOST_MODELS_PLOTTED].tolist()
    return [(f"{metric}: {model}", result.sel(model=model)) for model in models]


def _what_ran(result: xr.Dataset) -> str:
    if "direction" in result.attrs:
        return f"{prompt_names(result.direction)[0]} prompts"
    return "examples"


def _which_prompt(result: xr.Dataset, job: Mapping[str, Any]) -> list[str]:
    """Says which prompt of a pair the edits acted on, since the signs of effects depend on it."""
    if "direction" in result.attrs:
        run, other = prompt_names(result.direction)
        reverse = "noise" if result.direction == "denoise" else "denoise"
        return [
            f"Every edit acted on the {run} prompt. To edit the {other} one, set direction = "
            f'"{reverse}".'
        ]
    if "baseline" not in job and any(
        str(name).startswith("reference_") for name in result.data_vars
    ):
        # Shards from an earlier version do not record it.
        return ['Every edit acted on the corrupt prompt, unless the file set direction = "noise".']
    return []


def _intervals(rows: pd.DataFrame, kind: str) -> list[str]:
    columns = ["change" if kind else "mean", f"{kind}low", f"{kind}high"]
    figures = rows[columns].to_numpy(float)
    return [wording.estimate(mean, low, high, "z.4g") for mean, low, high in figures]
