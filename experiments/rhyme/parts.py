"""The parts of the study, and the report that gathers theirs."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pandas as pd
import xarray as xr

from analysis.rhymes import Rule
from experiments.output.report import Report, Section
from experiments.rhyme import (
    baseline,
    circuits,
    circuits_report,
    look_ahead,
    patching,
    probes,
    steering,
    synthetic,
)
from experiments.rhyme.bench import Bench
from experiments.rhyme.view import MARGIN, View
from experiments.study.verdicts import stated_rule


class Part(NamedTuple):
    """A part's two halves, and the dataset that shows that it has run."""

    run: Callable[[Bench], dict[str, xr.Dataset]]
    report: Callable[[View], Report]
    dataset: str


PARTS = {
    "baseline": Part(baseline.run, baseline.report, "baseline"),
    "probes": Part(probes.run, probes.report, "probes"),
    "look-ahead": Part(look_ahead.run, look_ahead.report, "look_ahead"),
    "patching": Part(patching.run, patching.report, "patching"),
    "circuits": Part(circuits.run, circuits_report.report, "circuits"),
    "steering": Part(steering.run, steering.report, "steering"),
}
SYNTHETIC = {f"synthetic:{route}": route for route in synthetic.ROUTES}
_NO_EVIDENCE = (
    "The model does not clearly rhyme above chance, so the rest of this report cannot be read as "
    "evidence about planning."
)


def part_reports(view: View) -> dict[str, Report]:
    """Returns the report of each part that has results."""
    return {name: part.report(view) for name, part in PARTS.items() if part.dataset in view.stored}


def gather(view: View, reports: Mapping[str, Report]) -> Report:
    """Returns one model's report, which begins with whether it rhymes."""
    findings = [reports["baseline"].findings[0]]
    findings += [] if baseline.rhymes_above_chance(reports["baseline"]) else [_NO_EVIDENCE]
    if route := SYNTHETIC.get(view.model):
        heads = " and ".join(f"L{wire.layer}H{wire.head}" for wire in synthetic.ROUTES[route])
        findings.insert(
            0,
            f"This model is synthetic: it was wired by hand, with a {route} route through {heads}.",
        )
    pairs = view["pairs"].to_dataframe()
    unaligned, sections = pairs[pairs.fault != ""], []
    findings.append(f"The tokenizer aligns {len(pairs) - len(unaligned)} of {len(pairs)} pairs.")
    if len(unaligned):
        table = unaligned.set_axis(["Pair", "First line", "Corrupt word", "Why"], axis=1)
        sections.append(
            Section(
                "Pairs that could not be aligned",
                "Patching and circuits leave these out.",
                table=table,
            )
        )
    judged = {
        name: report.verdicts for name, report in reports.items() if report.verdicts is not None
    }
    verdicts = pd.concat(judged, names=["part"]).reset_index(level=0)
    overview = pd.DataFrame(
        {"Study": list(reports), "Finding": [r.findings[0] for r in reports.values()]}
    )
    return Report(
        "Where the rhyme is planned",
        findings,
        overview,
        sections,
        verdicts,
        notes(view.rule),
        dict(reports),
    )


def notes(rule: Rule) -> list[str]:
    """Says how to read a report."""
    scoring = "Any pronunciation counts. Repeating the word is an echo, not a rhyme."
    if rule.paper:
        scoring = "Rhymes are scored by their rule: first pronunciations only, and an echo counts."
    return [
        "This follows Ma and Rui, 'Where's the Plan?' (arXiv 2605.07984). Figures marked Paper are "
        f"theirs, for the model of the same name and on their own couplets. {scoring}",
        stated_rule(
            "example",
            f"Changes are in percentage points, and one of under {MARGIN:g} counts as none.",
        ),
    ]
