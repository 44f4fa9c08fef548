"""Means and ratios of means, with 95% intervals. The example is the unit throughout.

Edits often change few examples, or a few by far more than the rest. A small sample then looks
tighter than its population, and both the bootstrap and Student's interval are too narrow. So
each end of an interval is found as if a few more extreme examples had been drawn on its side.
`docs/statistics.md` gives the rule and its measured coverage.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, Shaped

# The least and the most that a quantity can be.
Range = tuple[float, float]
UNBOUNDED: Range = (-math.inf, math.inf)
SHARE: Range = (0, 1)
PERCENT: Range = (0, 100)
POINTS: Range = (-100, 100)
NOT_NEGATIVE: Range = (0, math.inf)
COSINE: Range = (-1, 1)

ERROR_RATE = 0.05
# Fewer values than this, among many ties, do not show how large a change can be.
FEWEST_DIFFERING = 5
# Each value that differs, after the first two, shrinks by this the change that a row may have
# missed. It is the chance that one draw misses a kind of example that makes up a fifth of all.
_MISSED = 0.8
# With fewer examples than this, an unbounded metric's tails are taken to be longer than they look.
_SHOWS_THE_TAILS = 96
# A divergence can span orders of magnitude, and fewer values than this in all do not bound it.
_FEWEST_OF_A_DISTANCE = 32
# Values are tied if they differ by this share of their size, or by this share of a known range.
_ROUNDING, _NEGLIGIBLE = 1e-6, 1e-3


class Estimate(NamedTuple):
    """A mean and the ends of its 95% interval. The ends are NaN where it has none."""

    mean: Float[np.ndarray, "*batch"]
    low: Float[np.ndarray, "*batch"]
    high: Float[np.ndarray, "*batch"]


class Explained(NamedTuple):
    """An estimate, and for each of its means why it has no interval, or ""."""

    estimate: Estimate
    reason: Shaped[np.ndarray, "*batch"]


def mean_interval(
    values: Shaped[np.ndarray, "*batch example"], *, within: Range = UNBOUNDED
) -> Estimate:
    """Averages over the last axis, leaving out NaN. Each interval stands alone.

    Args:
        values: For a paired interval, each example's difference. The rows of a batch must be in
            one unit, since the largest change in any shows what the others may have missed.
        within: The range of the values, if it is known. That of booleans is.
    """
    return estimate_mean(values, within, ERROR_RATE).estimate


def corrected_interval(
    values: Shaped[np.ndarray, "*batch example"], *, within: Range = UNBOUNDED
) -> Estimate:
    """Like `mean_interval`, with intervals that all hold at once, by Bonferroni's correction."""
    return estimate_mean(values, within, corrected_rate(values)).estimate


def corrected_rate(values: Shaped[np.ndarray, "*batch example"]) -> float:
    """Returns the error rate that each row may have, if all are to hold at once."""
    return ERROR_RATE / max(int(((~np.isnan(values)).sum(-1) > 1).sum()), 1)


class _RowStatistics(NamedTuple):
    """What an interval needs of each row's known values.

    Attributes:
        squares: The sum of squared deviations from the mean.
        differing: How many values are not tied with the median.
        yes_or_no: Whether every value lies at an end of the known range.
    """

    count: Int[np.ndarray, "*batch"]  # type: ignore[assignment]
    mean: Float[np.ndarray, "*batch"]
    squares: Float[np.ndarray, "*batch"]
    least: Float[np.ndarray, "*batch"]
    median: Float[np.ndarray, "*batch"]
    most: Float[np.ndarray, "*batch"]
    differing: Int[np.ndarray, "*batch"]
    yes_or_no: Bool[np.ndarray, "*batch"]

    @property
    def doubt(self) -> Float[np.ndarray, "*batch"]:
        """The share of the largest possible change that each row may have missed."""
        return _MISSED ** np.maximum(self.differing - 2, 0)

    @classmethod
    def of(cls, values: Float[np.ndarray, "*batch example"], within: Range) -> "_RowStatistics":
        known, span = ~np.isnan(values), within[1] - within[0]
        count, ordered = known.sum(-1), np.sort(values, -1)
        ranks = np.stack([0 * count, (count - 1) // 2, count // 2, count - 1], -1)
        least, below, above, most = np.moveaxis(np.take_along_axis(ordered, ranks, -1), -1, 0)
        mean, median = np.nansum(values, -1) / count, (below + above) / 2
        tie = _NEGLIGIBLE * span if math.isfinite(span) else _ROUNDING * np.abs(median[..., None])
        return cls(
            count=count,
            mean=mean,
            squares=np.nansum((values - mean[..., None]) ** 2, -1),
            least=least,
            median=median,
            most=most,
            differing=(np.abs(values - median[..., None]) > tie).sum(-1),
            yes_or_no=math.isfinite(span) & (np.isin(values, within) | ~known).all(-1),
        )


@np.errstate(divide="ignore", invalid="ignore")
def estimate_mean(
    values: Shaped[np.ndarray, "*batch example"], within: Range, error_rate: float
) -> Explained:
    """Returns each row's mean, with an interval that misses at this rate or the reason for none."""
    values = np.asarray(values)
    within = SHARE if values.dtype == bool else within
    if not values.shape[-1]:
        values = np.full((*values.shape[:-1], 1), np.nan)
    rows = _RowStatistics.of(values.astype(np.float64), within)
    lowest, highest = _extremes(rows, within)
    low = _student_end(rows, lowest, -1, error_rate)
    high = _student_end(rows, highest, +1, error_rate)
    low, high = _with_tails(low, high, rows, within, error_rate)
    if rows.yes_or_no.any():
        low, high = np.where(
            rows.yes_or_no, _clopper_pearson(rows, within, error_rate), (low, high)
        )
    return _explained(Estimate(rows.mean, low, high), within, _reasons(rows, within))


def _extremes(rows: _RowStatistics, within: Range) -> Float[np.ndarray, "2 *batch"]:
    """Returns where the pseudo-examples stand, below and above each row.

    That is at its least and greatest values, or further out if few of its values differ: a row
    of ties may have missed a change as large as the range allows or, if no range is known, as
    large as any row shows. Each value that differs makes that less likely.
    """
    if math.isfinite(within[1] - within[0]):
        down, up = rows.doubt * np.abs([rows.median - end for end in within])
    else:
        down = up = _missed_change(rows)
    lowest, highest = np.clip([rows.median - down, rows.median + up], *within)
    return np.array([np.minimum(lowest, rows.least), np.maximum(highest, rows.most)])


def _with_tails(
    low: Float[np.ndarray, "*batch"],
    high: Float[np.ndarray, "*batch"],
    rows: _RowStatistics,
    within: Range,
    error_rate: float,
) -> tuple[Float[np.ndarray, "*batch"], Float[np.ndarray, "*batch"]]:
    """Widens the ends that have no bound, for the tails that a small sample may have missed."""
    factor, rate = np.maximum(_SHOWS_THE_TAILS / rows.count - 1, 0), error_rate
    if not any(map(math.isfinite, within)):
        # A signed value is far less skewed than a distance. Its corrected interval has more
        # pseudo-examples already, and correcting this too would hide most real effects.
        factor, rate = np.sqrt(factor), max(error_rate, ERROR_RATE)
    reach = factor * np.maximum(rows.most - rows.median, rows.median - rows.least)
    if math.isinf(within[0]):
        low = np.minimum(
            low, _student_end(rows, np.minimum(rows.median - reach, rows.least), -1, rate)
        )
    if math.isinf(within[1]):
        high = np.maximum(
            high, _student_end(rows, np.maximum(rows.median + reach, rows.most), +1, rate)
        )
    return low, high


def _missed_change(rows: _RowStatistics) -> Float[np.ndarray, "*batch"]:
    """Returns how large a change each row may have missed, judging by the largest in any row."""
    seen = np.maximum(rows.most - rows.median, rows.median - rows.least)
    return rows.doubt * np.max(seen, where=np.isfinite(rows.mean), initial=0)


def _student_end(
    rows: _RowStatistics, extreme: Float[np.ndarray, "*batch"], side: int, error_rate: float
) -> Float[np.ndarray, "*batch"]:
    """Returns one end of Student's interval, with z pseudo-examples at `extreme`: two at 95%.

    They move the mean and the deviation. The degrees of freedom are those of the real examples.
    """
    added = -scipy.special.ndtri(error_rate / 2)
    total, distance = rows.count + added, extreme - rows.mean
    variance = (rows.squares + distance**2 * added * rows.count / total) / (total - 1)
    quantile = -scipy.special.stdtrit(rows.count - 1, error_rate / 2)
    return rows.mean + distance * added / total + side * quantile * np.sqrt(variance / rows.count)


def _clopper_pearson(
    rows: _RowStatistics, within: Range, error_rate: float
) -> Float[np.ndarray, "2 *batch"]:
    """Returns the exact binomial interval, on the scale of the range."""
    span = within[1] - within[0]
    yes = np.round(rows.count * (rows.mean - within[0]) / span)
    no = rows.count - yes
    low = np.where(yes > 0, scipy.special.betaincinv(yes, no + 1, error_rate / 2), 0)
    high = np.where(no > 0, 1 - scipy.special.betaincinv(no, yes + 1, error_rate / 2), 1)
    return within[0] + span * np.array([low, high])


def _reasons(rows: _RowStatistics, within: Range) -> dict[str, Bool[np.ndarray, "*batch"]]:
    """Returns where each reason to give no interval applies."""
    differing = rows.differing.sum()
    # Nothing then says how far an example that was not drawn may lie from the others.
    no_scale = (
        not math.isfinite(within[1] - within[0])
        and differing < FEWEST_DIFFERING
        and differing <= rows.count.sum() / 2
    )
    is_distance = math.isfinite(within[0]) and not math.isfinite(within[1])
    return {
        "no example has a value": rows.count == 0,
        "there is only one example": rows.count == 1,
        "some values are infinite": ~np.isfinite(rows.mean),
        "every example has the same value": no_scale & (rows.differing == 0),
        "too few examples differ from the rest": no_scale & (rows.differing > 0),
        "there are too few examples for so skewed a metric": (
            (rows.count > 0) & is_distance & (rows.count.sum() < _FEWEST_OF_A_DISTANCE)
        ),
    }


def _explained(
    found: Estimate, within: Range, reasons: dict[str, Bool[np.ndarray, "*batch"]]
) -> Explained:
    """Keeps intervals inside the range, and removes those to which a reason applies."""
    reason = np.select(list(reasons.values()), [np.array(text, object) for text in reasons], "")
    # Rounding can put a mean a hair outside its range.
    low = np.minimum(np.maximum(found.low, within[0]), found.mean)
    high = np.maximum(np.minimum(found.high, within[1]), found.mean)
    return Explained(Estimate(found.mean, *np.where(reason == "", (low, high), np.nan)), reason)


@np.errstate(divide="ignore", invalid="ignore")
def estimate_ratio(
    numerator: Float[np.ndarray, "*batch example"],
    denominator: Float[np.ndarray, "*#batch example"],
    within: Range,
    error_rate: float,
) -> Explained:
    """Returns each row's ratio of means, over the examples that have both values.

    The interval is Fieller's, built from the intervals of the denominator and of the residual,
    numerator - ratio * denominator. It exists only if the denominator's leaves out 0. `within`
    is the range of the ratio.
    """
    known = ~np.isnan(numerator + denominator)
    numerator, denominator = (
        np.where(known, x, np.nan).astype(np.float64) for x in (numerator, denominator)
    )
    sign = np.where(np.nansum(denominator, -1, keepdims=True) < 0, -1, 1)
    numerator, denominator = sign * numerator, sign * denominator
    above, below = (
        _RowStatistics.of(numerator, UNBOUNDED),
        _RowStatistics.of(denominator, UNBOUNDED),
    )
    ratio = np.where(below.mean > 0, above.mean / below.mean, np.nan)
    residual = numerator - ratio[..., None] * denominator
    errors = _RowStatistics.of(residual, UNBOUNDED)
    # A change that the numerator may have missed would be in the residual too.
    (lowest, highest), missed = _extremes(errors, UNBOUNDED), _missed_change(above)
    low = _student_end(errors, np.minimum(lowest, -missed), -1, error_rate)
    high = _student_end(errors, np.maximum(highest, missed), +1, error_rate)
    low, up = _with_tails(low, high, errors, UNBOUNDED, error_rate)
    down = -low
    margin = below.mean - _student_end(below, below.least, -1, error_rate)
    products = np.nansum(residual * (denominator - below.mean[..., None]), -1)
    correlation = np.nan_to_num(products / np.sqrt(errors.squares * below.squares)).clip(-1, 1)
    # Fieller's quadratic in the distance d from the ratio, for a residual's half-width h:
    # (d mean)² = h² - 2 d h correlation margin + (d margin)².
    room, lean = below.mean**2 - margin**2, correlation * margin
    root = np.sqrt(room + lean**2)
    found = Estimate(ratio, ratio - down * (root + lean) / room, ratio + up * (root - lean) / room)
    reasons = _reasons(above, UNBOUNDED)
    reasons["the denominator is not clearly different from 0"] = ~(room > 0)
    reasons["every example has the same ratio"] = ~(found.low < found.high)
    return _explained(found, within, reasons)


def without_intervals(reasons: Shaped[np.ndarray, "*batch"]) -> str:
    """Says in a sentence how many means lack an interval and why, or returns "" if none does."""
    lacking = [reason for reason in np.ravel(reasons) if reason]
    if not lacking:
        return ""
    why = "; ".join(dict.fromkeys(lacking))
    if len(lacking) == np.size(reasons):
        return f"There are no intervals: {why}."
    return f"There is no interval for {len(lacking):,} of {np.size(reasons):,}: {why}."
