"""Intervals cover at their stated rate, and verdicts follow the stated rule."""

import numpy as np
import pytest
import scipy.stats

from analysis import Claim, Groups, compare, judge, pooled


def test_tests_match_scipys():
    rng = np.random.default_rng(0)
    x, y = rng.normal(0.4, 1, 40), rng.normal(0, 3, 15)
    found = compare({"one": x, "two": Groups(x, y)})
    expected = scipy.stats.ttest_1samp(x, 0), scipy.stats.ttest_ind(x, y, equal_var=False)
    for row, test in zip(found.itertuples(), expected, strict=True):
        assert (row.low, row.high) == pytest.approx(tuple(test.confidence_interval(0.975)))
        assert row.p == pytest.approx(min(2 * test.pvalue, 1))
    assert found.cohens_d["one"] == pytest.approx(x.mean() / x.std(ddof=1))


def test_a_familys_intervals_all_cover_95_times_in_100():
    rng = np.random.default_rng(1)
    # Like changes in accuracy: most puzzles do not move, and the others move far.
    draws = rng.normal(size=(300, 4, 150)) * (rng.random((300, 4, 150)) < 0.25)
    found = [compare(dict(enumerate(family))) for family in draws]
    assert 0.92 <= np.mean([((f.low < 0) & (f.high > 0)).all() for f in found]) <= 0.98


@pytest.mark.parametrize(
    ("centres", "verdict", "decides"),
    [
        ([0, 0.3], "holds", 1),
        ([1, 0], "inconclusive", 0),
        ([1, -3, 0], "does not hold", 1),
    ],
)
def test_the_worst_sample_decides(centres, verdict, decides):
    spread = np.linspace(-1, 1, 50)
    rows = judge([Claim("small", dict(enumerate(np.add.outer(centres, spread))), -1, 1)])
    assert set(rows.verdict) == {verdict}
    assert rows.decides.tolist() == [n == decides for n in range(len(centres))]


def test_more_claims_widen_every_interval():
    claim = Claim("positive", {"x": np.linspace(-1, 1, 30) + 0.27}, above=0)
    assert judge([claim]).verdict[0] == "holds"
    assert judge([claim] * 10).verdict[0] == "inconclusive"


@pytest.mark.parametrize(
    ("sample", "verdict", "reason"),
    [
        (np.arange(3) / 100, "inconclusive", "too few examples: 3"),
        (np.zeros(20), "inconclusive", "every difference is zero"),
        (np.zeros(100), "holds", "every difference is zero"),
        (np.eye(20)[0] / 10, "inconclusive", "only 1 of 20"),
        (Groups(np.arange(20), []), "inconclusive", "too few examples in a group"),
        (np.full(20, np.nan), "inconclusive", "no value"),
        ("no puzzle is solved", "inconclusive", "no puzzle is solved"),
    ],
)
def test_a_sample_that_cannot_be_tested_says_why(sample, verdict, reason):
    row = judge([Claim("small", {"x": sample}, -1, 1)]).iloc[0]
    assert row.verdict == verdict
    assert reason in row.reason


def clustered(rng, examples, positions=20):
    """Scores and labels whose positions share much with the others of their example."""
    labels = (rng.random((examples, positions)) < rng.uniform(0.1, 0.6, (examples, 1))).astype(int)
    scores = labels + rng.normal(size=(examples, 1)) + rng.normal(size=labels.shape)
    return scores.round(1), np.where(rng.random(labels.shape) < 0.1, -1, labels)


STATISTICS = {
    "auc": pooled.auc,
    "balanced": lambda x, y: pooled.balanced_accuracy(x > 0.5, y),
    "mean": lambda x, y: pooled.mean(x, y == 1),
    "correlation": lambda x, y: pooled.correlation(x, y, y >= 0),
}


def test_pooled_values_average_to_the_statistic():
    x, y = clustered(np.random.default_rng(2), 30)
    ones, zeros = x[y == 1], x[y == 0]
    expected = {
        "auc": scipy.stats.mannwhitneyu(ones, zeros).statistic / len(ones) / len(zeros),
        "balanced": ((ones > 0.5).mean() + (zeros <= 0.5).mean()) / 2,
        "mean": ones.mean(),
        "correlation": scipy.stats.pearsonr(x[y >= 0], y[y >= 0]).statistic,
    }
    assert {name: fn(x, y).mean() for name, fn in STATISTICS.items()} == pytest.approx(expected)


def test_the_jackknife_of_a_mean_gives_back_the_values():
    x = np.random.default_rng(4).normal(size=10)
    left_out = np.array([np.delete(x, n).mean() for n in range(10)])
    np.testing.assert_allclose(pooled.jackknife(left_out), x)


@pytest.mark.parametrize("name", STATISTICS)
def test_pooled_intervals_cover_though_positions_are_dependent(name):
    rng, statistic = np.random.default_rng(3), STATISTICS[name]
    truth = statistic(*clustered(rng, 40_000)).mean()
    values = np.array([statistic(*clustered(rng, 80)) for _ in range(400)])
    low, high = scipy.stats.ttest_1samp(values, 0, axis=1).confidence_interval()
    assert 0.92 <= np.mean((low < truth) & (truth < high)) <= 0.98
