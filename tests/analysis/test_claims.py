"""Intervals cover at their stated rate, and verdicts follow the stated rule."""

import numpy as np
import pytest
import scipy.stats

import analysis
from analysis import Claim, Groups, Ratio, compare, corrected_interval, judge, mean_interval, pooled
from interventions import InputError


def test_with_many_examples_the_tests_are_students_and_welchs():
    rng = np.random.default_rng(0)
    x, y = rng.uniform(-1, 1.01, 100_000), rng.uniform(-3, 3, 40_000)
    found = compare({"one": x, "two": Groups(x, y)})
    expected = scipy.stats.ttest_1samp(x, 0), scipy.stats.ttest_ind(x, y, equal_var=False)
    for row, test in zip(found.itertuples(), expected, strict=True):
        low, high = test.confidence_interval(0.975)
        assert (row.low, row.high) == pytest.approx((low, high), abs=0.01 * (high - low))
        assert row.p == pytest.approx(min(2 * test.pvalue, 1), rel=0.1)
    assert found.cohens_d["one"] == pytest.approx(x.mean() / x.std(ddof=1))


def test_a_claims_interval_is_a_summarys_and_p_agrees_with_it():
    samples = np.random.default_rng(0).normal(size=20) + np.linspace(0, 2, 9)[:, None]
    found = compare(dict(enumerate(samples)))
    np.testing.assert_allclose(found[["mean", "low", "high"]].T, corrected_interval(samples))
    assert ((found.p < 0.05) == (found.low > 0)).all()
    assert 0 < (found.low > 0).sum() < 9


@pytest.mark.parametrize(
    ("within", "noise"), [((-np.inf, np.inf), 0), ((-100, 100), 0), ((-100, 100), 0.01)]
)
def test_a_rare_loss_does_not_pass_for_no_change(within, noise):
    rng = np.random.default_rng(0)
    losses = -100 * (rng.random((60, 60)) < 0.02) + rng.uniform(0, noise, (60, 60))
    verdicts = [judge([Claim("none", {"": x}, -1, 1, within)]).verdict[0] for x in losses]
    assert verdicts.count("holds") <= 3


def test_enough_examples_show_that_nothing_changes_if_the_range_is_known():
    claims = [Claim("none", {"": np.zeros(n)}, -1, 1, (-100, 100)) for n in (290, 600)]
    assert [judge([claim]).verdict[0] for claim in claims] == ["inconclusive", "holds"]
    with pytest.raises(InputError, match="not within"):
        compare({"": np.full(10, 50)}, within=(0, 1))


def test_one_small_denominator_does_not_decide_a_ratio():
    above, below = np.random.default_rng(0).normal([[2], [4]], 0.2, (2, 30))
    above[0], below[0] = -0.05, 0.002
    row = judge([Claim("half", {"": Ratio(above, below)}, 0.4, 0.6)]).iloc[0]
    assert (row["mean"], row.verdict) == (pytest.approx(above.sum() / below.sum()), "holds")


def test_a_familys_intervals_all_cover_at_once():
    rng = np.random.default_rng(1)
    # Like changes in accuracy: most puzzles do not move, and the others move far.
    draws = rng.normal(size=(300, 4, 150)) * (rng.random((300, 4, 150)) < 0.25)
    found = [compare(dict(enumerate(family))) for family in draws]
    assert np.mean([((f.low < 0) & (f.high > 0)).all() for f in found]) >= 0.95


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
    claim = Claim("positive", {"x": np.linspace(-1, 1, 30) + 0.4}, above=0)
    assert judge([claim]).verdict[0] == "holds"
    assert judge([claim] * 10).verdict[0] == "inconclusive"


@pytest.mark.parametrize(
    ("sample", "verdict", "reason"),
    [
        (np.arange(3) / 100, "inconclusive", "too few examples: 3"),
        (np.zeros(20), "inconclusive", "the same value"),
        (np.zeros(1000), "inconclusive", "the same value"),
        (np.eye(20)[0] / 10, "inconclusive", "too few examples differ"),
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


@pytest.mark.parametrize("name", ["auc", "balanced"])
@pytest.mark.parametrize(
    ("positions", "holding", "share"), [(1, 0.15, 1), (81, 0.15, 0.1), (81, 0.5, 0.03)]
)
def test_scores_by_class_cover_with_a_rare_class_in_19_examples(name, positions, holding, share):
    rng, statistic = np.random.default_rng(0), STATISTICS[name]

    def draw(examples):
        holds = rng.random((examples, 1)) < holding
        labels = (holds & (rng.random((examples, positions)) < share)).astype(int)
        ease = rng.normal(2, 1, (examples, 1))
        return labels * ease + 0.5 * rng.normal(size=labels.shape), labels

    truth = statistic(*draw(500_000 // positions)).mean()
    samples = [sample for sample in map(draw, [19] * 500) if sample[1].any()]
    for within in ((0, 1), (-np.inf, np.inf)):
        _, low, high = np.array([mean_interval(statistic(*x), within=within) for x in samples]).T
        assert np.mean((low > truth) | (high < truth)) <= 0.07


def test_a_claim_that_a_control_meets_too_is_uninformative():
    rng = np.random.default_rng(0)
    high, low = 90 + rng.normal(size=(2, 40)), {"a": [50.0, 52], "b": [95.0, 96]}
    samples = dict(zip("ab", high, strict=True))

    def judged(above, **controls):
        claim = analysis.Claim("High.", samples, above=above, controls=controls)
        return tuple(analysis.judge([claim]).loc[0, ["verdict", "met_by"]])

    # Two examples are too few for a verdict of its own, but not to meet a claim.
    assert judged(40, guess=low) == ("uninformative", "guess")
    assert judged(80, guess=low, unfitted={"a": "it has no value"}) == ("holds", "")
    # This one's mean is in the range by chance, and it is clearly short of the model.
    noisy, clear = (dict.fromkeys("ab", 41 + size * np.resize([-1, 1], 20)) for size in (10, 0.1))
    assert judged(40, guess=noisy) == ("holds", "")
    assert judged(40, guess=clear) == ("uninformative", "guess")
    assert judged(94, guess={"a": [99.0]}) == ("does not hold", "guess")


def test_runs_get_welchs_interval():
    first, second = np.array([1.0, 2, 6]), np.array([9.0, 10, 10.5, 12])
    row = analysis.compare({"": analysis.Runs(first, second)}, tests=2).iloc[0]
    squares = np.array([first.var(ddof=1) / 3, second.var(ddof=1) / 4])
    freedom = squares.sum() ** 2 / (squares**2 / [2, 3]).sum()
    arm = scipy.stats.t.isf(0.05 / 4, freedom) * np.sqrt(squares.sum())
    assert [row.low, row.high] == pytest.approx([3 - 10.375 - arm, 3 - 10.375 + arm])
    assert "2, of 3" in analysis.compare({"": analysis.Runs(first[:2], second)}).reason.item()
