"""Probes and autoencoders train from records that stay on disk."""

import jax
import numpy as np
import pytest

import analysis
import interventions as iv
from analysis.activations.recorded import Recorded

OPTIONS = {"where": {"position": slice(1, 9)}, "steps": 2, "lanes": 2}


@pytest.fixture(scope="module")
def both(trained, puzzles, tmp_path_factory):
    """The same activations in Zarr and in a memory map."""
    return [
        analysis.collect(trained, puzzles[:12], "z_H_exit", out=out, **OPTIONS).activations[
            "z_H_exit"
        ]
        for out in (tmp_path_factory.mktemp("streamed"), None)
    ]


def test_fits_from_zarr_equal_fits_from_memory(both, puzzles):
    assert isinstance(both[0].values, Recorded)
    assert not both[0].values.variable._in_memory
    targets, train = {"given": puzzles.question[:12, None, :8] > 0}, ~analysis.held_out(12)
    fitted = [
        (
            analysis.fit_probes(
                each.at([1]), targets, train, analysis.ProbeRecipe(updates=5)
            ).networks,
            analysis.fit_autoencoder(each, analysis.AutoencoderRecipe(features=8, k=2, updates=5)),
        )
        for each in both
    ]
    jax.tree.map(np.testing.assert_array_equal, *fitted)


def test_a_record_that_is_too_large_to_hold_is_drawn_from_evenly(both, monkeypatch):
    monkeypatch.setattr("analysis.activations.reading._BYTES_HELD", 3 * 4096)
    read, sizes = Recorded.__getitem__, []
    monkeypatch.setattr(Recorded, "__getitem__", lambda s, i: sizes.append(len(i)) or read(s, i))
    owner = {x.tobytes(): n for n, own in enumerate(both[1].values) for x in own.reshape(-1, 64)}
    batches = both[0].draws(np.arange(2, 11), 16, 300, np.random.default_rng(0))
    drawn = np.bincount([owner[x.tobytes()] for _ in range(90) for x in next(batches)])
    assert set(sizes) == {3}
    assert drawn[:2].sum() == 0
    np.testing.assert_allclose(drawn[2:], 160, rtol=0.25)


def test_one_condition_of_any_sweep_can_be_fitted_to(trained, puzzles, tmp_path):
    edit = iv.resample("z_H", step=iv.each)
    iv.sweep(trained, puzzles[:3], edit, record="z_H", steps=2, lanes=2, out=tmp_path)
    record = iv.open_results(tmp_path).z_H
    states = analysis.Activations.of(record.sel(step=1))
    np.testing.assert_array_equal(states.read(np.array([2, 0, -1])), record.values[[2, 0, 2], 1])
    with pytest.raises(iv.InputError, match="Select a condition"):
        analysis.Activations.of(record)
