"""Tests with the example as the unit, and the rule that turns them into verdicts."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.stats
from numpy.typing import ArrayLike

HOLDS, FAILS, OPEN = "holds", "does not hold", "inconclusive"
FEWEST_EXAMPLES = 8
# If hardly any examples differ, a rare large change may just not have been drawn. With 60
# examples, a change in one of twenty would have shown with 95% probability.
FEWEST_DIFFERING, FEWEST_IF_ALIKE = 5, 60
_COLUMNS = ["examples", "mean", "low", "high", "p", "cohens_d", "usable", "reason"]


class Groups(NamedTuple):
    """Two separate sets of examples. The first's mean minus the second's is tested."""

    first: ArrayLike
    second: ArrayLike


# A value for each example, such as a paired difference; two groups; or why there is nothing.
Sample = ArrayLike | Groups | str


@dataclasses.dataclass(frozen=True)
class Claim:
    """States that the mean of every sample lies strictly between `above` and `below`."""

    text: str
    samples: Mapping[str, Sample]
    above: float = -math.inf
    below: float = math.inf


def compare(samples: Mapping[str, Sample], *, tests: int | None = None) -> pd.DataFrame:
    """Returns a row for each sample: its mean, a t interval, the p-value against 0, and Cohen's d.

    Intervals and p-values have Bonferroni's correction for `tests`, by default the number of
    samples, so all intervals hold at once with 95% confidence. Groups get Welch's test. Wherever
    a figure is NaN, or the row is not `usable` for a verdict, `reason` says why.
    """
    rows = [_test(sample, tests or len(samples)) for sample in samples.values()]
    return pd.DataFrame(rows, pd.Index(list(samples), name="sample"), _COLUMNS)


def _test(sample: Sample, tests: int) -> dict[str, Any]:
    if isinstance(sample, str):
        return {"examples": 0, "usable": False, "reason": sample}
    groups = [np.asarray(g, float) for g in (sample if isinstance(sample, Groups) else [sample])]
    if any(group.ndim != 1 for group in groups):
        raise ValueError("A sample has one value for each example. Average over its other axes.")
    fewest = min(map(len, groups))
    row: dict[str, Any] = {"examples": sum(map(len, groups)), "usable": False, "reason": ""}
    if not all(np.isfinite(group).all() for group in groups):
        return row | {"reason": "some examples have no value"}
    if fewest:
        row["mean"] = groups[0].mean() - sum(group.mean() for group in groups[1:])
    if fewest < FEWEST_EXAMPLES:
        where = " in a group" * (len(groups) > 1)
        return row | {"reason": f"too few examples{where}: {fewest}, of {FEWEST_EXAMPLES} needed"}
    # Values that differ by rounding alone count as the same.
    differing = sum(
        int((~np.isclose(group, np.median(group), rtol=1e-6, atol=1e-9)).sum()) for group in groups
    )
    row["usable"] = differing >= FEWEST_DIFFERING or fewest >= FEWEST_IF_ALIKE
    if not differing:
        same = "every difference is zero" if not row["mean"] else "all examples have one value"
        return row | {"low": row["mean"], "high": row["mean"], "reason": same}
    if not row["usable"]:
        row["reason"] = f"only {differing} of {row['examples']} examples differ from the rest"
    moments = [(group.mean(), group.std(ddof=1), len(group)) for group in groups]
    errors = np.array([deviation**2 / count for _, deviation, count in moments])
    # Welch and Satterthwaite's degrees of freedom, which for one group are n - 1.
    freedom = errors.sum() ** 2 / (errors**2 / [len(group) - 1 for group in groups]).sum()
    spread = scipy.stats.t(freedom, row["mean"], math.sqrt(errors.sum()))
    row["low"], row["high"] = spread.interval(1 - 0.05 / tests)
    row["p"] = min(2 * min(spread.cdf(0), spread.sf(0)) * tests, 1.0)
    row["cohens_d"] = row["mean"] / math.sqrt(np.mean([m[1] ** 2 for m in moments]))
    return row


def judge(claims: Sequence[Claim]) -> pd.DataFrame:
    """Returns a row for each sample of each claim, corrected for the number of them all.

    A sample `holds` if its interval lies within the claim's range, `does not hold` if it lies
    outside, and is otherwise `inconclusive`. A claim's `verdict` is that it holds if all its
    samples do, and that it does not if any does not. `decides` marks the sample worst for it.
    """
    tests, parts = sum(len(claim.samples) for claim in claims), []
    for claim in claims:
        rows = compare(claim.samples or {"": "there is nothing to compare"}, tests=tests)
        inside = (rows.low > claim.above) & (rows.high < claim.below)
        outside = (rows.high <= claim.above) | (rows.low >= claim.below)
        rank = np.select([rows.usable & outside, rows.usable & inside], [0, 2], 1)
        room = np.minimum(rows["mean"] - claim.above, claim.below - rows["mean"])
        worst = np.lexsort((room.to_numpy(float), rank))[0]
        outcome = np.array([FAILS, OPEN, HOLDS])[rank]
        rows = rows.assign(
            above=claim.above,
            below=claim.below,
            outcome=outcome,
            decides=np.arange(len(rows)) == worst,
            verdict=outcome[worst],
        ).reset_index()
        rows.insert(0, "claim", claim.text)
        parts.append(rows)
    return pd.concat(parts, ignore_index=True)
