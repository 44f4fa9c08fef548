"""The claims that a study tests, and the table of verdicts that leads its report."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import xarray as xr

import analysis
from analysis.effects import claims
from analysis.statistics import POINTS, Range
from experiments.output import wording
from experiments.output.report import METHOD, TWIN, Report, Section

UNTESTED = "Not tested"


def stated_rule(unit: str, margin: str) -> str:
    """Says how verdicts are reached, given what an example is and what counts as no change."""
    return (
        f"A claim gives a range for one or more means over {unit}s. It holds if every interval "
        "lies inside the range, does not hold if any lies wholly outside, and is otherwise "
        f"inconclusive. {METHOD} Those of claims are widened by Bonferroni's rule, so that all in "
        f"one table hold at once with 95% confidence. Comparisons are paired by {unit}, unless "
        f"they are between groups. A verdict needs {claims.FEWEST_EXAMPLES} {unit}s. Of several "
        f"means, the one worst for the claim is shown. {margin} Other intervals and bands are at "
        "95% too, but each stands alone."
    )


@dataclasses.dataclass(frozen=True)
class Claim(analysis.Claim):
    """A claim with the paper's figure for it. It may have none.

    Its samples are changes in points, unless `within` gives another range.
    """

    within: Range = POINTS
    paper: str = ""
    digits: int = 1


def along(values: xr.DataArray, axis: str, noun: str | None = None) -> dict[str, claims.Sample]:
    """Returns a sample for each label of an axis."""
    noun = f"{axis} " if noun is None else noun
    return {f"{noun}{label}": values.sel({axis: label}).values for label in values[axis].values}


def conclude(
    title: str,
    findings: Sequence[str],
    tested: Sequence[Claim],
    sections: Sequence[Section],
    unpublished: str = UNTESTED,
) -> Report:
    """Judges claims, and returns their report. `unpublished` stands for a missing figure."""
    judged = analysis.judge(tested)
    by_text = {claim.text: claim for claim in tested}
    rows = [
        {
            "Claim": row.claim,
            "Range": _range(by_text[row.claim]),
            "Paper": by_text[row.claim].paper or unpublished,
            "Ours": _ours(row._asdict(), by_text[row.claim]),
            "Verdict": _verdict(row),
        }
        for row in judged[judged.decides].itertuples()
    ]
    return Report(title, findings, pd.DataFrame(rows), sections, judged)


def beside_twin(report: Report, twin: Report) -> Report:
    """Adds an untrained twin's figure for each claim. One that the twin meets cannot hold."""
    assert report.verdicts is not None
    assert twin.verdicts is not None
    judged = claims.against(report.verdicts, twin.verdicts, "the twin")
    means = twin.verdicts.set_index(["claim", "sample"])["mean"].rename("twin_mean")
    table = report.table.drop(columns="Verdict")
    table[TWIN] = table.Claim.map(twin.table.set_index("Claim").Ours).fillna(wording.NONE)
    table["Verdict"] = list(map(_verdict, judged[judged.decides].itertuples()))
    judged = judged.join(means, ["claim", "sample"])
    return dataclasses.replace(report, table=table, verdicts=judged)


def _verdict(row: Any) -> str:
    is_met = row.verdict == claims.UNINFORMATIVE
    return f"{row.verdict} (met by {row.met_by})" if is_met else row.verdict


def _range(claim: Claim) -> str:
    if math.isinf(claim.above) or math.isinf(claim.below):
        return f"< {claim.below:g}" if math.isinf(claim.above) else f"> {claim.above:g}"
    return f"{claim.above:g} to {claim.below:g}"


def _ours(row: Mapping[str, Any], claim: Claim) -> str:
    """Writes the sample that decides a claim, with its name if the claim has others."""
    form = wording.fixed(claim.digits, signed=False)
    text = wording.estimate(row["mean"], row["low"], row["high"], form, reason=row["reason"])
    return f"{row['sample']}: {text}" if row["sample"] and len(claim.samples) > 1 else text
