"""Intervals, against textbook references and their own coverage."""

import numpy as np
import pytest
import scipy.stats
import xarray as xr

import analysis
from analysis import statistics
from analysis.statistics import SHARE, UNBOUNDED
from tests.support import DATA

POPULATIONS = dict(np.load(DATA / "populations.npz"))


def holds(found, truth):
    return (found.low <= truth + 1e-12) & (truth - 1e-12 <= found.high)


def test_each_end_is_students_with_pseudo_examples_at_the_extreme():
    # At this rate there are exactly two, which can really be added.
    rate, x = 2 * scipy.stats.norm.sf(2), np.random.default_rng(0).exponential(size=100)
    found = statistics.estimate_mean(x, UNBOUNDED, rate).estimate
    for end, extreme, quantile in (
        (found.low, x.min(), rate / 2),
        (found.high, x.max(), 1 - rate / 2),
    ):
        more = np.append(x, [extreme] * 2)
        student = scipy.stats.t(99, more.mean(), more.std(ddof=1) / np.sqrt(100))
        assert end == pytest.approx(student.ppf(quantile))
    assert found.mean == pytest.approx(x.mean())


@pytest.mark.parametrize("yes", [0, 1, 227, 500])
def test_a_yes_or_no_share_gets_the_exact_interval(yes):
    x, expected = np.arange(500) < yes, scipy.stats.binomtest(yes, 500).proportion_ci()
    assert analysis.mean_interval(x) == pytest.approx((yes / 500, *expected))
    in_percent = analysis.mean_interval(np.append(100.0 * x, np.nan), within=(0, 100))
    assert in_percent == pytest.approx((yes / 5, *np.multiply(100, expected)))


@pytest.mark.parametrize("size", [8, 32, 96])
@pytest.mark.parametrize(
    ("name", "within"),
    [
        ("change in solved", (-1, 1)),
        ("change in solved", UNBOUNDED),
        ("change in cell_accuracy", (-1, 1)),
        ("change in cell_accuracy", UNBOUNDED),
        ("cell_accuracy", SHARE),
        ("change in logit_diff", UNBOUNDED),
        ("change in kl", (0, np.inf)),
        ("GPT-2's change in logit_diff", UNBOUNDED),
        ("GPT-2's change in kl", (-1e-6, np.inf)),
    ],
)
def test_intervals_cover_in_samples_from_real_sweeps(name, within, size):
    population, rng = POPULATIONS[name].astype(float), np.random.default_rng(size)
    truth = population.mean(1)
    samples = [population[:, each] for each in rng.integers(population.shape[1], size=(600, size))]
    alone = [analysis.mean_interval(x, within=within) for x in samples]
    together = [analysis.corrected_interval(x, within=within) for x in samples]
    assert np.mean([holds(found, truth) for found in alone], 0).min() >= 0.92
    assert np.mean([holds(found, truth).all() for found in together]) >= 0.93
    if size == 96:
        normal = 2 * 1.96 * np.std(samples, -1, ddof=1) / np.sqrt(size)
        widths = np.array([found.high - found.low for found in alone])
        assert np.median(widths[normal > 0] / normal[normal > 0]) <= 1.5


@pytest.mark.parametrize("size", [8, 32])
@pytest.mark.parametrize("name", ["change in logit_diff", "change in kl"])
def test_so_does_a_condition_alone_unless_its_interval_is_withheld(name, size):
    within, rng = (0, np.inf) if "kl" in name else UNBOUNDED, np.random.default_rng(0)
    for population in POPULATIONS[name].astype(float):
        found = [
            analysis.mean_interval(x, within=within) for x in rng.choice(population, (300, size))
        ]
        _, low, high = np.array(found).T
        assert ((low > population.mean()) | (high < population.mean())).mean() <= 0.08
        assert np.isnan(low).all() == ((name, size) == ("change in kl", 8))


@pytest.mark.parametrize("size", [8, 32, 96])
def test_a_paired_change_of_yes_or_no_covers_at_every_rate(size):
    outcomes = np.array([(a, b) for a in range(size + 1) for b in range(size + 1 - a)])
    counts = np.column_stack([outcomes, size - outcomes.sum(1)])
    samples = np.array([np.repeat([-1.0, 1, 0], row) for row in counts])
    found = analysis.mean_interval(samples, within=(-1, 1))
    for lost in np.geomspace(0.002, 0.9, 25):
        for gained in (1e-9, 0.01, 0.09):
            chances = scipy.stats.multinomial(size, [lost, gained, 1 - lost - gained]).pmf(counts)
            assert chances[holds(found, gained - lost)].sum() >= 0.95


@pytest.mark.parametrize("size", [2, 3, 5])
def test_a_few_normal_values_cover(size):
    draws = np.random.default_rng(size).normal(size=(1000, size))
    assert np.mean([holds(analysis.mean_interval(x), 0) for x in draws]) >= 0.94


@pytest.mark.parametrize("size", [2, 3, 4, 5, 10])
def test_tied_noise_gets_no_dots(size):
    grids = np.round(np.random.default_rng(0).normal(size=(100, 300, size)) * 0.8) / 8
    assert np.mean([holds(analysis.corrected_interval(x), 0).all() for x in grids]) >= 0.95
    values = {"logit_diff": (("layer", "example"), grids[0])}
    values["baseline_logit_diff"] = ("example", np.zeros(size))
    assert not len(analysis.heatmap(xr.Dataset(values)).axes[0].collections[-1].get_offsets())


def test_a_small_effect_shows_beside_a_large_one_and_a_null_edit_does_not():
    effects = np.array([[10], [0.01], [0]]) * np.random.default_rng(0).normal(1, 0.5, (3, 32))
    _, low, high = analysis.corrected_interval(effects)
    assert (low[:2] > 0).all()
    assert high[1] < 0.02
    assert low[2] < 0 < high[2]


def test_intervals_follow_a_change_of_unit_and_keep_to_the_range():
    x = np.random.default_rng(0).beta(5, 1, size=(4, 3))
    moved = analysis.mean_interval(7 - 3 * x)
    np.testing.assert_allclose(moved, 7 - 3 * np.array(analysis.mean_interval(x))[[0, 2, 1]])
    bounded = analysis.mean_interval(x, within=SHARE)
    assert (bounded.low >= 0).all()
    assert bounded.high.max() == 1


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ([], "no example has a value"),
        ([np.nan, 1], "there is only one example"),
        ([1, 2, -np.inf], "some values are infinite"),
        ([0] * 50, "every example has the same value"),
        ([12, 12 + 1e-6, 12 - 1e-6], "every example has the same value"),
        ([0] * 50 + [3], "too few examples differ from the rest"),
    ],
)
def test_a_mean_without_an_interval_says_why(values, reason):
    found = statistics.estimate_mean(np.array(values, float), UNBOUNDED, 0.05)
    assert found.reason == reason
    assert np.isnan(found.estimate[1:]).all()


def test_with_many_examples_a_ratios_interval_is_fiellers():
    rng = np.random.default_rng(0)
    below = rng.uniform(-1, 1, 200_000) + 0.004
    above = 0.5 * below + rng.uniform(-1, 1, len(below)) + 0.01
    ratio, low, high = statistics.estimate_ratio(above, below, UNBOUNDED, 0.05).estimate
    assert ratio == pytest.approx(above.mean() / below.mean())
    for end in (low, high):
        assert scipy.stats.ttest_1samp(above - end * below, 0).pvalue == pytest.approx(
            0.05, abs=0.003
        )
    flipped = statistics.estimate_ratio(above, -below, UNBOUNDED, 0.05).estimate
    assert flipped == pytest.approx((-ratio, -high, -low))


@pytest.mark.parametrize("size", [8, 32, 96])
def test_ratios_cover_in_samples_from_a_real_grid(size):
    moved, gap = POPULATIONS["change in logit_diff"], POPULATIONS["gap in logit_diff"]
    truth = moved.mean(1, dtype=float) / gap.mean(dtype=float)
    found = [
        statistics.estimate_ratio(moved[:, each], gap[each], UNBOUNDED, 0.05).estimate
        for each in np.random.default_rng(size).integers(len(gap), size=(600, size))
    ]
    _, low, high = np.stack(found, 1)
    assert ((low > truth) | (high < truth)).mean(0).max() <= 0.08
    # In a small sample the gap is sometimes not clearly above 0.
    assert np.isnan(low).mean() < (0.1 if size == 8 else 0.001)


def test_a_ratio_has_no_interval_if_its_denominator_may_be_zero():
    above, below = np.random.default_rng(0).normal(size=(2, 50))
    found = statistics.estimate_ratio(above + 5, below, UNBOUNDED, 0.05)
    assert np.isnan(found.estimate[1:]).all()
    assert "denominator" in found.reason.item()
