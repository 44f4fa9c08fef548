"""Autoencoders recover a planted dictionary, and their edits are the stated equations."""

import jax
import numpy as np
import optax
import pytest

import analysis
import interventions as iv
from analysis import Activations, Autoencoder, AutoencoderRecipe, features, geometry
from analysis.fitted import autoencoder_fitting
from tests.analysis import planted
from tests.support import DATA

RNG = np.random.default_rng(0)
ATOMS = geometry.unit(RNG.normal(size=(48, planted.WIDTH)))
# Two atoms in each vector, about a centre that is not zero.
CODES = (RNG.random((200, 2, 30, 48)).argsort() < 2) * RNG.uniform(2, 4, (200, 2, 30, 48))
MODEL = planted.Planted()
SPARSE = Activations((CODES @ ATOMS + 1).astype(np.float32), analysis.Origin.of(MODEL, "h_exit"))
TEST = analysis.held_out(200)


def fit(**settings):
    recipe = AutoencoderRecipe(features=128, batch=256, updates=2000, lr=0.01, **settings)
    return analysis.fit_autoencoder(SPARSE, recipe, ~TEST)


@pytest.fixture(scope="module")
def top2():
    return fit(k=2)


def by_hand(fitted, x):
    h = np.maximum(
        (x - np.array(fitted.centre)) @ np.array(fitted.encoder) + np.array(fitted.encoder_bias), 0
    )
    return np.where(h >= np.sort(h)[..., -2:-1], h, 0)


def test_both_kinds_find_every_atom(top2):
    for fitted in (top2, fit(l1=2.0)):
        np.testing.assert_allclose(np.linalg.norm(fitted.decoder, axis=1), 1, rtol=1e-5)
        assert (ATOMS @ np.array(fitted.decoder).T).max(1).min() > 0.98


def test_the_survey_matches_numpy_and_finds_the_feature_of_a_label(top2):
    x = SPARSE.values[TEST]
    h = by_hand(top2, x)
    error = ((h @ np.array(top2.decoder) + np.array(top2.centre) - x) ** 2).sum()
    scores = features.reconstruction(top2, SPARSE, TEST).mean()
    assert scores.variance_explained == pytest.approx(
        1 - error / ((x - x.mean((0, 1, 2))) ** 2).sum(), abs=1e-5
    )
    assert scores.l0 == pytest.approx((h > 0).sum(-1).mean())

    label = CODES[..., 7] > 0
    survey = features.survey(top2, SPARSE, TEST, {"atom": label})
    np.testing.assert_allclose(survey.rate, (h > 0).mean((0, 1, 2)), atol=1e-3)
    best = int(survey.correlation.argmax("feature").item())
    assert top2.decoder[best] @ ATOMS[7] > 0.98
    expected = np.corrcoef(h[:, 1, :, best].ravel(), label[TEST, 1].ravel())[0, 1]
    assert survey.correlation_by_step[1, 0, best] == pytest.approx(expected, abs=1e-4)


def test_edits_are_the_stated_equations(top2):
    x = SPARSE.values[:6, 0]
    h, decoder = by_hand(top2, x), np.array(top2.decoder)
    busy = np.argsort(-h.sum((0, 1)))[:3].tolist()
    sets = iv.each([[], busy])
    edits = [top2.remove(MODEL, "h", sets, keep_error=keep, step=0) for keep in (True, False)]
    result = iv.sweep(MODEL, {"state": x}, edits, record="out")
    part, whole = h[..., busy] @ decoder[busy], h @ decoder + np.array(top2.centre)
    np.testing.assert_array_equal(result.out[:, 0], x)
    np.testing.assert_allclose(
        result.out, np.stack([x, x - part, whole, whole - part], 1), atol=1e-4
    )


def test_matched_features_are_as_active():
    mean = np.random.default_rng(0).exponential(size=200)
    order = np.argsort(-mean)
    drawn = features.matched_features(mean, order[:5], order[5:], np.random.default_rng(1))
    assert not set(drawn) & set(order[:5])
    assert mean[drawn].sum() == pytest.approx(mean[order[:5]].sum(), rel=0.01)


def test_training_reads_only_a_batch_at_a_time():
    class Vast:
        """A billion vectors that exist only when they are asked for."""

        shape = (1_000_000, 10, 100, planted.WIDTH)

        def __len__(self):
            return self.shape[0]

        def __getitem__(self, index):
            asked.append(len(index[0]))
            return SPARSE.values[index[0] % 200, index[1] % 2, index[2] % 30]

    asked = []
    analysis.fit_autoencoder(
        Activations(Vast()), AutoencoderRecipe(features=128, k=2, batch=256, updates=5)
    )
    assert set(asked) == {256}


def test_it_comes_back_from_its_file_and_only_for_its_own_model_and_site(top2, tmp_path):
    top2.save(tmp_path / "sae.safetensors")
    loaded = Autoencoder.load(tmp_path / "sae.safetensors")
    np.testing.assert_array_equal(loaded.encode(SPARSE.values[0]), top2.encode(SPARSE.values[0]))
    with pytest.raises(iv.InputError, match="another model"):
        loaded.remove(planted.Planted(planted.DECOY), "h", 0)
    with pytest.raises(iv.InputError, match="not for out"):
        loaded.remove(MODEL, "out", 0)
    with pytest.raises(iv.InputError, match="numbered 0 to 127"):
        loaded.remove(MODEL, "h", [128])
    with pytest.raises(iv.InputError, match="another model"):
        features.survey(loaded, Activations(SPARSE.values), TEST)


def test_an_autoencoder_of_format_1_still_opens():
    stored = Autoencoder.load(DATA / "format-1" / "autoencoder.safetensors")
    assert (ATOMS @ np.array(stored.decoder).T).max(1).min() > 0.98


def test_it_trains_at_the_precision_that_it_is_scored_at(top2):
    state, x = optax.scale_by_adam().init(top2), np.zeros((4, planted.WIDTH), np.float32)
    fired = np.zeros(top2.features, bool)
    program = str(jax.make_jaxpr(autoencoder_fitting._update)(top2, state, fired, x, 0.1, 0.0))
    assert program.count("Precision.HIGHEST, ") == program.count("dot_general") > 0
