"""Tests with the example as the unit, and the rule that turns them into verdicts."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy
from numpy.typing import ArrayLike

from analysis import statistics
from analysis.statistics import ERROR_RATE, UNBOUNDED, Estimate, Explained, Range
from interventions import InputError

HOLDS, FAILS, OPEN = "holds", "does not hold", "inconclusive"
UNINFORMATIVE = "uninformative"
FEWEST_EXAMPLES, FEWEST_RUNS = 8, 3
_SMALLEST_P = 1e-12
_COLUMNS = ["examples", "mean", "low", "high", "p", "cohens_d", "usable", "reason"]


class Groups(NamedTuple):
    """Two separate sets of examples. The first's mean minus the second's is tested."""

    first: ArrayLike
    second: ArrayLike


class Ratio(NamedTuple):
    """Two values for each example. The first's mean over the second's is tested."""

    numerator: ArrayLike
    denominator: ArrayLike


class Runs(NamedTuple):
    """Like `Groups`, with a value for each of a few training runs, which are taken to be normal."""

    first: ArrayLike
    second: ArrayLike


# A value for each example, such as a paired difference; two of them; or why there is nothing.
Sample = ArrayLike | Groups | Ratio | Runs | str


@dataclasses.dataclass(frozen=True)
class Claim:
    """States that the mean of every sample lies strictly between `above` and `below`.

    `within` is the range that the values can take, such as (-100, 100) for a change in points.
    With it, a sample in which hardly any example changes can still get a verdict. `controls`
    gives, by name, the same samples for something that should not meet it, such as a constant
    guess.
    """

    text: str
    samples: Mapping[str, Sample]
    above: float = -math.inf
    below: float = math.inf
    within: Range = UNBOUNDED
    controls: Mapping[str, Mapping[str, Sample]] = dataclasses.field(
        default_factory=dict, kw_only=True
    )


def compare(
    samples: Mapping[str, Sample], *, tests: int | None = None, within: Range = UNBOUNDED
) -> pd.DataFrame:
    """Returns a row for each sample: its mean, an interval, the p-value against 0, and Cohen's d.

    Intervals and p-values have Bonferroni's correction for `tests`, by default the number of
    samples, so all intervals hold at once with 95% confidence. `p` is the error rate at which
    the interval just reaches 0. Where a row is not `usable` for a verdict, `reason` says why.
    `within` is as for `Claim`.
    """
    rows = [_test(sample, tests or len(samples), within) for sample in samples.values()]
    return pd.DataFrame(rows, pd.Index(list(samples), name="sample"), _COLUMNS)


def _test(sample: Sample, tests: int, within: Range) -> dict[str, Any]:
    """Returns one sample's row for `compare`, corrected for so many tests."""
    if isinstance(sample, str):
        return {"examples": 0, "usable": False, "reason": sample}
    is_pair = isinstance(sample, Groups | Ratio | Runs)
    parts = [np.asarray(x) for x in (sample if is_pair else [sample])]  # type: ignore[union-attr]
    if any(part.ndim != 1 for part in parts):
        raise InputError("A sample has one value for each example. Average over its other axes.")
    if isinstance(sample, Ratio) and len(parts[0]) != len(parts[1]):
        raise InputError("A ratio needs a numerator and a denominator for each example.")
    groups = parts if isinstance(sample, Groups | Runs) else parts[:1]
    row: dict[str, Any] = {"examples": sum(map(len, groups)), "usable": False}
    if isinstance(sample, Ratio) and not row["examples"]:
        return row | {"reason": "no examples"}
    if not all(np.isfinite(part.astype(float)).all() for part in parts):
        return row | {"reason": "some examples have no value"}

    def interval(error_rate: float) -> Explained:
        if isinstance(sample, Ratio):
            return statistics.estimate_ratio(parts[0], parts[1], within, error_rate)
        if isinstance(sample, Runs):
            return _welch(parts[0], parts[1], error_rate)
        by_group = [statistics.estimate_mean(group, within, error_rate) for group in groups]
        return _difference(*by_group) if isinstance(sample, Groups) else by_group[0]

    (mean, low, high), reason = interval(ERROR_RATE / tests)
    means = [group.mean() for group in groups if len(group)]
    for value in [mean] if isinstance(sample, Ratio) else means:
        if not np.isclose(value, np.clip(value, *within), atol=1e-4, equal_nan=True):
            raise InputError(f"A sample's mean, {value:g}, is not within {within}.")
    row["mean"] = float(mean)
    needed = FEWEST_RUNS if isinstance(sample, Runs) else FEWEST_EXAMPLES
    if (fewest := min(map(len, groups))) < needed:
        where = " in a group" if len(groups) > 1 else ""
        return row | {"reason": f"too few examples{where}: {fewest}, of {needed} needed"}
    if reason:
        return row | {"reason": str(reason)}
    deviation = math.sqrt(np.mean([group.var(ddof=1, dtype=float) for group in groups]))
    if deviation and not isinstance(sample, Ratio):
        row["cohens_d"] = row["mean"] / deviation
    row |= {"low": float(low), "high": float(high), "p": _p_value(interval, tests)}
    return row | {"usable": True, "reason": ""}


def _difference(first: Explained, second: Explained) -> Explained:
    """Combines two groups' intervals as Newcombe does: their arms add in quadrature."""
    one, other = first.estimate, second.estimate
    mean = one.mean - other.mean
    low = mean - np.hypot(one.mean - one.low, other.high - other.mean)
    high = mean + np.hypot(one.high - one.mean, other.mean - other.low)
    return Explained(Estimate(mean, low, high), first.reason or second.reason)


def _welch(first: np.ndarray, second: np.ndarray, error_rate: float) -> Explained:
    """Returns Welch's interval for the difference of two means."""
    mean = first.mean() - second.mean() if len(first) and len(second) else np.nan
    if min(len(first), len(second)) < FEWEST_RUNS or not (np.ptp(first) or np.ptp(second)):
        return Explained(Estimate(*np.array([mean, np.nan, np.nan])), np.array("no run differs"))
    ends = scipy.stats.ttest_ind(first, second, equal_var=False).confidence_interval(1 - error_rate)
    return Explained(Estimate(*np.array([mean, *ends])), np.array(""))


def _p_value(interval: Callable[[float], Explained], tests: int) -> float:
    """Returns the least corrected error rate at which an interval leaves out 0."""

    def leaves_out_zero(log_p: float) -> int:
        _, low, high = interval(math.exp(log_p) / tests).estimate
        return 1 if low > 0 or high < 0 else -1

    least = math.log(_SMALLEST_P)
    if leaves_out_zero(0) < 0:
        return 1.0
    if leaves_out_zero(least) > 0:
        return _SMALLEST_P
    return math.exp(scipy.optimize.bisect(leaves_out_zero, least, 0, xtol=1e-4))


def judge(claims: Sequence[Claim]) -> pd.DataFrame:
    """Returns a row for each sample of each claim, corrected for the number of them all.

    A sample `holds` if its interval lies within the claim's range, `does not hold` if it lies
    outside, and is otherwise `inconclusive`. A claim's `verdict` is that it holds if all its
    samples do, and that it does not if any does not. `decides` marks the sample worst for it.
    A claim that would hold is `uninformative` if a control meets it too, and `met_by` names that.
    """
    tests, parts = sum(len(claim.samples) for claim in claims), []
    for claim in claims:
        samples = claim.samples or {"": "there is nothing to compare"}
        rows = compare(samples, tests=tests, within=claim.within)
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
            met_by="",
        ).reset_index()
        rows.insert(0, "claim", claim.text)
        for name, theirs in claim.controls.items():
            control = judge([dataclasses.replace(claim, samples=theirs, controls={})])
            rows = against(rows, control, name)
        parts.append(rows)
    return pd.concat(parts, ignore_index=True)


def against(judged: pd.DataFrame, control: pd.DataFrame, name: str) -> pd.DataFrame:
    """Returns `judge`'s rows once a control, such as an untrained model, has had the same claims.

    The control meets a claim if all its means lie in the range, however wide their intervals. So a
    small control cannot fail for lack of examples. A mean does not count if it may be there by
    chance and is clearly short of the model's: its interval leaves a one-sided range, and the
    model's lies wholly beyond it.
    """
    ours = control[["claim", "sample"]].merge(judged, "left", ["claim", "sample"])
    low, high = (ours[end].to_numpy(float) for end in ("low", "high"))
    is_short = np.isinf(control.below) & (control.high < low)
    is_short |= np.isinf(control.above) & (control.low > high)
    is_inside = (control["mean"] > control.above) & (control["mean"] < control.below)
    is_inside &= ~(is_short & (control.outcome != HOLDS))
    is_met = judged.claim.isin(set(control.claim) - set(control.claim[~is_inside]))
    return judged.assign(
        verdict=judged.verdict.mask(is_met & (judged.verdict == HOLDS), UNINFORMATIVE),
        met_by=judged.met_by.mask(is_met, (judged.met_by + f", {name}").str.removeprefix(", ")),
    )
