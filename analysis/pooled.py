"""Statistics over the positions of many examples, with the example kept as the unit.

Positions of one example are not independent. So each function returns a value for each example:
the statistic plus that example's influence on it. Their mean is the statistic, and their spread
gives its standard error, so they can be tested and paired like any other per-example value.
The influences of a rare class understate its error, so the scores by class widen theirs.

Where examples differ much in length, give one row for each token and number their examples in
`groups`. There is then a value for each group.
"""

import math

import numpy as np
import scipy
from jaxtyping import Bool, Float, Int, Shaped

PerExample = Float[np.ndarray, "example"]
Mask = Bool[np.ndarray, "example position"]
# For each row, its example, from 0 and with none left out. None makes each row an example.
Groups = Int[np.ndarray, "row"] | None
# In fewer examples than this, a class does not show how much examples differ from each other.
_FEWEST_HOLDING = 8


def ratio(numerator: PerExample, denominator: PerExample) -> PerExample:
    """The sum of the numerators over the sum of the denominators, which must not be zero."""
    value = numerator.sum() / denominator.sum()
    return value + (numerator - value * denominator) / denominator.mean()


def jackknife(left_out: Float[np.ndarray, "group"]) -> Float[np.ndarray, "group"]:
    """Returns jackknife pseudo-values, given any statistic without each group in turn."""
    return left_out.mean() + (len(left_out) - 1) * (left_out.mean() - left_out)


def mean(
    values: Shaped[np.ndarray, "example position"], where: Mask, groups: Groups = None
) -> PerExample:
    """The mean over the chosen positions."""
    return ratio(_totals(np.where(where, values, 0), groups), _totals(where, groups))


def _totals(values: Shaped[np.ndarray, "example position"], groups: Groups) -> PerExample:
    by_row = values.sum(1, dtype=float)
    return by_row if groups is None else np.bincount(groups, by_row)


def _class_mean(
    shares: Shaped[np.ndarray, "example position"], members: Mask, groups: Groups
) -> PerExample:
    """Returns `mean` of shares from 0 to 1, with a wider spread if the class has few members.

    Those few may all score alike by chance. So the variance is what it would be with two more at
    0 and two at 1: positions, or whole examples if few examples hold the class.
    """
    values, sizes = mean(shares, members, groups), _totals(members, groups)
    value, count, holding = values.mean(), len(values), np.count_nonzero(sizes)
    if count < 2:
        return values
    units = holding if holding < _FEWEST_HOLDING else sizes.sum()
    unseen = 2 * (value**2 + (1 - value) ** 2) / (units * (units + 4))
    variance = values.var(ddof=1) + count * unseen
    # If no example has any influence, the spread goes on the one with most of the class.
    pattern = values if values.std() > 1e-9 else np.arange(count) == sizes.argmax()
    return value + (pattern - pattern.mean()) * math.sqrt(variance) / pattern.std(ddof=1)


def balanced_accuracy(
    guesses: Int[np.ndarray, "example position"],
    labels: Int[np.ndarray, "example position"],
    groups: Groups = None,
) -> PerExample:
    """The mean recall of the classes that occur. Negative labels are left out."""
    classes = np.unique(labels[labels >= 0])
    recalls = [_class_mean(guesses == label, labels == label, groups) for label in classes]
    return np.mean(recalls, axis=0)


def auc(
    scores: Float[np.ndarray, "example position"],
    labels: Int[np.ndarray, "example position"],
    groups: Groups = None,
) -> PerExample:
    """The chance that a position labelled 1 scores above one labelled 0, with ties as half."""
    ones, zeros = labels == 1, labels == 0
    # A rank among all, less the rank in its own class, counts the other class's lower scores.
    beaten = np.zeros(scores.shape)
    beaten[ones | zeros] = scipy.stats.rankdata(scores[ones | zeros])
    for members in (ones, zeros):
        beaten[members] -= scipy.stats.rankdata(scores[members])
    from_ones = _class_mean(beaten / zeros.sum(), ones, groups)
    from_zeros = _class_mean(1 - beaten / ones.sum(), zeros, groups)
    return from_ones + from_zeros - from_ones.mean()


def correlation(
    x: Shaped[np.ndarray, "example position"],
    y: Shaped[np.ndarray, "example position"],
    where: Mask,
) -> PerExample:
    """Pearson's r over the chosen positions; 0 if either does not vary there."""
    if not (where.any() and x[where].std() and y[where].std()):
        return np.zeros(len(x))
    x, y = ((v - v[where].mean(dtype=float)) / v[where].std(dtype=float) for v in (x, y))
    r = (x * y)[where].mean()
    return r + mean(x * y - r * (x**2 + y**2) / 2, where)
