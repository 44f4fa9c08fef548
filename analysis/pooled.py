"""Statistics over the positions of many examples, with the example kept as the unit.

Positions of one example are not independent. So each function returns a value for each example:
the statistic plus that example's influence on it. Their mean is the statistic, and their spread
gives its standard error, so they can be tested and paired like any other per-example value.
"""

import numpy as np
import scipy.stats
from jaxtyping import Bool, Float, Int, Shaped

PerExample = Float[np.ndarray, "example"]
Mask = Bool[np.ndarray, "example position"]


def ratio(numerator: PerExample, denominator: PerExample) -> PerExample:
    """The sum of the numerators over the sum of the denominators, which must not be zero."""
    value = numerator.sum() / denominator.sum()
    return value + (numerator - value * denominator) / denominator.mean()


def jackknife(left_out: Float[np.ndarray, "group"]) -> Float[np.ndarray, "group"]:
    """Does the same by group, for any statistic: give its value without each group in turn."""
    return left_out.mean() + (len(left_out) - 1) * (left_out.mean() - left_out)


def mean(values: Shaped[np.ndarray, "example position"], where: Mask) -> PerExample:
    """The mean over the chosen positions."""
    return ratio(np.where(where, values, 0).sum(1, dtype=float), where.sum(1))


def balanced_accuracy(
    guesses: Int[np.ndarray, "example position"], labels: Int[np.ndarray, "example position"]
) -> PerExample:
    """The mean recall of the classes that occur. Negative labels are left out."""
    classes = np.unique(labels[labels >= 0])
    return np.mean([mean(guesses == label, labels == label) for label in classes], axis=0)


def auc(
    scores: Float[np.ndarray, "example position"], labels: Int[np.ndarray, "example position"]
) -> PerExample:
    """The chance that a position labelled 1 scores above one labelled 0, with ties as half."""
    ones, zeros = labels == 1, labels == 0
    # A rank among all, less the rank in its own class, counts the other class's lower scores.
    beaten = np.zeros(scores.shape)
    beaten[ones | zeros] = scipy.stats.rankdata(scores[ones | zeros])
    for members in (ones, zeros):
        beaten[members] -= scipy.stats.rankdata(scores[members])
    from_ones, from_zeros = mean(beaten / zeros.sum(), ones), mean(1 - beaten / ones.sum(), zeros)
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
