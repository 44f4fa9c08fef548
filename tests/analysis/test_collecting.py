"""`collect` in blocks equals one sweep, and fits to a decoder see only the tokens that count."""

import dataclasses

import numpy as np
import pytest

import analysis
import interventions as iv
import llm_jax
from analysis import features
from analysis.activations import collecting
from tests.decoders import random_ids
from tests.support import toy

LENGTHS = [1] * 9 + [4, 3, 2, 5, 3, 9, 2, 6, 1]
RECIPE = analysis.AutoencoderRecipe(features=16, k=3, updates=30, batch=32)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("analysis.activations.collecting._EXAMPLES_IN_A_SWEEP", 8)


@pytest.mark.parametrize(
    "reference",
    [0, -1, iv.per_example(range(17, -1, -1)), np.arange(18)[::-1], toy(18, 1)[1], toy(1, 2)[1]],
)
def test_a_reference_means_the_same_in_every_block(reference):
    options = {"metrics": lambda y, x, u, other: {"far": (y - other).sum()}, "reference": reference}
    whole = iv.sweep(*toy(18), lanes=2, **options)
    blocks = analysis.collect(*toy(18), "h", lanes=2, **options).result
    np.testing.assert_allclose(blocks.far, whole.far, atol=1e-5)
    assert whole.far.any()


@pytest.mark.parametrize(("room", "blocks"), [(1 << 30, [12, 18]), (1, [8, 16, 18])])
def test_an_accelerator_gets_the_larger_blocks_that_fit(room, blocks, monkeypatch):
    expected = analysis.collect(*toy(18), "h").activations["h"]
    monkeypatch.setattr(collecting, "_accelerators", lambda options: 2)
    monkeypatch.setattr(collecting, "_EXAMPLES_FOR_AN_ACCELERATOR", 6)
    monkeypatch.setattr(collecting, "_MOST_BYTES_IN_A_SWEEP", room)
    done = []
    found = analysis.collect(*toy(18), "h", progress=lambda count, _: done.append(count))
    assert done == blocks
    np.testing.assert_array_equal(found.activations["h"].values, expected.values)


@pytest.fixture(scope="module")
def prompts(llama):
    return llm_jax.encode(llama, random_ids(*LENGTHS), answer=random_ids(*[3] * 18, seed=1))


@pytest.fixture
def kept(llama, prompts):
    return analysis.collect(llama, prompts, "z", where={"layer": [1, 2]}).activations["z"]


def test_mixed_lengths_are_kept_and_marked(llama, prompts, kept, tmp_path):
    record = iv.sweep(llama, prompts, record=iv.record("z", layer=[1, 2]), out=tmp_path).z
    np.testing.assert_allclose(kept.values, record.values.reshape(18, 2, 54, 8), atol=1e-5)
    real = np.repeat(np.arange(9) < np.array(LENGTHS)[:, None], 6, 1)
    later = real & (np.arange(54) >= 6)
    for each in (
        kept,
        analysis.Activations.of(record),
        analysis.Activations.of(iv.open_results(tmp_path).baseline_z),
    ):
        np.testing.assert_array_equal(each.counted, later)
    np.testing.assert_array_equal(analysis.Activations.of(record, first_token=True).counted, real)


@pytest.mark.parametrize(
    ("position", "counted"), [(-1, np.array(LENGTHS) > 1), (0, True), (slice(0, None), True)]
)
def test_the_first_token_counts_if_it_is_named(llama, prompts, position, counted):
    where = {"layer": 0, "position": position}
    kept = analysis.collect(llama, prompts, "resid_pre", where=where).activations["resid_pre"]
    assert (kept.counted[:, 0] == counted).all()


def test_no_fit_or_score_depends_on_a_position_that_does_not_count(kept):
    values = np.where(kept.counted[:, None, :, None], kept.values, 1e6)
    labels = {"sign": np.nan_to_num(kept.values[..., 0]) > 0}
    everything, found = np.ones(18, bool), []
    for each in (kept, dataclasses.replace(kept, values=values)):
        sae = analysis.fit_autoencoder(each, RECIPE)
        probes = analysis.fit_probes(each, labels, everything, analysis.ProbeRecipe(updates=20))
        scores = features.reconstruction(sae, each, everything).mean()
        survey = features.survey(sae, each, everything, labels)
        found.append([sae.decoder, probes.score(each, labels, everything).auc, survey.correlation])
    for ours, theirs in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, theirs)

    x = np.asarray(kept.values).swapaxes(1, 2)[kept.counted].reshape(-1, 8)
    h = np.asarray(sae.encode(x))
    explained = 1 - ((sae.decode(h) - x) ** 2).sum() / ((x - x.mean(0)) ** 2).sum()
    assert scores.variance_explained == pytest.approx(float(explained), abs=1e-4)
    assert scores.l0 == pytest.approx((h > 0).sum(1).mean())
    np.testing.assert_allclose(survey.rate, (h > 0).mean(0))
    np.testing.assert_allclose(
        kept.moments().pooled().covariance, np.cov(x.T, bias=True), atol=1e-5
    )
    active = features.activity(sae, kept, everything, [0])
    np.testing.assert_array_equal(np.isfinite(active[:, 0, :, 0]), kept.counted)


def test_draws_are_even_over_the_positions_that_count():
    counted = np.array([[0, 1, 1, 0], [0, 0, 0, 0], [0, 1, 0, 1], [1, 1, 1, 1]], bool)
    numbered = np.arange(32.0).reshape(4, 2, 4, 1)
    draws = analysis.Activations(numbered, counted=counted).draws(
        np.arange(3), 8, 1, np.random.default_rng(0)
    )
    seen, times = np.unique([next(draws) for _ in range(500)], return_counts=True)
    assert seen.tolist() == [1, 2, 5, 6, 17, 19, 21, 23]
    assert np.abs(times - 500).max() < 80


def test_what_is_fitted_to_several_layers_edits_any_of_them(llama, prompts, kept):
    labels = {"sign": np.nan_to_num(kept.values[..., 0]) > 0}
    probes = analysis.fit_probes(kept, labels, np.ones(18, bool), analysis.ProbeRecipe(updates=20))
    sae = analysis.fit_autoencoder(kept, RECIPE)
    edits = [
        probes.erase(llama, "z", {"sign": 2}, layer=2),
        sae.remove(llama, "z", [], keep_error=False, layer=iv.each(range(2, 3))),
    ]
    result = iv.sweep(llama, prompts[12], edits, record=iv.record("z", layer=2))
    erased, rebuilt = result.z.values[0]
    np.testing.assert_allclose(erased @ probes.direction("sign", 2), 0, atol=1e-5)
    np.testing.assert_array_equal(rebuilt[0], result.baseline_z[0, 0])
    np.testing.assert_allclose(
        rebuilt[1:], sae.decode(sae.encode(result.baseline_z.values[0, 1:])), atol=1e-5
    )
    for where in ({"layer": 3}, {"layer": [0, 2]}, {}):
        with pytest.raises(iv.InputError, match=r"made for z, layer \[1, 2\].* or a part of that"):
            probes.erase(llama, "z", {"sign": 2}, **where)


def test_values_for_each_example_follow_it_into_its_block():
    rng = np.random.default_rng(0)
    where = {"position": iv.per_example(rng.integers(3, size=18))}
    edit = iv.apply(
        "h", lambda x, p: p["gain"] * x, {"gain": iv.per_example(rng.random(18))}, **where
    )
    whole = iv.sweep(*toy(18), edit, record=iv.record("h", **where), lanes=2).h
    kept = analysis.collect(*toy(18), "h", edit, where=where, lanes=2).activations["h"]
    np.testing.assert_allclose(kept.values[:, :, 0], whole, atol=1e-6)
