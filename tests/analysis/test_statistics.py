"""Intervals, against scipy's bootstrap, published values and their own coverage."""

import numpy as np
import pytest
import scipy.stats

import analysis
import interventions as iv
from tests.support import toy_sweep


def test_the_interval_is_the_percentile_bootstraps():
    values = np.random.default_rng(0).exponential(size=(3, 1500))
    theirs = scipy.stats.bootstrap(
        (values,), np.mean, axis=-1, method="percentile", batch=500, rng=1
    )
    found = analysis.mean_interval(values)
    np.testing.assert_allclose(found.mean, values.mean(-1))
    np.testing.assert_allclose([found.low, found.high], theirs.confidence_interval, atol=0.005)


def test_it_covers_the_true_mean_about_95_times_in_100():
    found = analysis.mean_interval(np.random.default_rng(0).normal(size=(1000, 100)))
    assert 0.925 < ((found.low < 0) & (found.high > 0)).mean() < 0.97


def test_shares_get_wilsons_interval_and_one_example_gets_none():
    assert analysis.mean_interval(np.arange(500) < 227) == pytest.approx(
        (0.454, 0.411, 0.498), abs=5e-4
    )
    assert np.isnan(analysis.mean_interval(np.ones(1)).low)


def test_changes_are_paired():
    def total(output, example, unedited):
        return {"total": output.sum()}

    result = toy_sweep(
        iv.add("out", np.ones(4), strength=iv.each([0, 1])), metrics=total, examples=30
    )
    summary = analysis.summarise(result)
    assert summary.edit.tolist() == ["none", "add", "add"]
    assert (summary.high - summary.low > 1).all()
    changes = summary[["change", "change_low", "change_high"]].to_numpy()
    np.testing.assert_array_equal(changes[:2], 0)
    np.testing.assert_allclose(changes[2], 12, rtol=1e-5)


def test_corrected_intervals_are_students_with_bonferronis_correction():
    values = np.random.default_rng(0).normal(size=(5, 12))
    values[0, :7], values[4, 1:] = np.nan, np.nan
    found = analysis.corrected_interval(values)
    theirs = scipy.stats.ttest_1samp(values[:4], 0, axis=1, nan_policy="omit")
    ends = np.array([found.low, found.high])
    np.testing.assert_allclose(ends[:, :4], theirs.confidence_interval(1 - 0.05 / 4))
    assert np.isnan(ends[:, 4]).all()


def test_a_grid_of_noise_has_a_marked_cell_about_5_times_in_100():
    grids = map(analysis.corrected_interval, np.random.default_rng(0).normal(size=(400, 100, 10)))
    assert 0.02 < np.mean([((g.low > 0) | (g.high < 0)).any() for g in grids]) < 0.08
