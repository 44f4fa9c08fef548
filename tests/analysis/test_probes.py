"""Probes and direction edits recover planted truths."""

import numpy as np
import pytest
import scipy.optimize
from scipy.special import log_softmax

import analysis
import interventions as iv
import llm_jax
from analysis import Activations, ProbeRecipe, Probes, geometry
from tests.analysis import planted
from tests.support import DATA

MODEL, EXAMPLES = planted.Planted(), planted.examples()
TEST = analysis.held_out(100, share=0.4)
TARGETS = {name: EXAMPLES[name][:, None] for name in ("used", "decoy")}
TARGETS |= {"shuffled": analysis.shuffled(TARGETS["used"]), "constant": np.zeros((1, 1, 1), int)}


@pytest.fixture(scope="module")
def kept():
    return analysis.collect(MODEL, EXAMPLES, "h_exit").activations["h_exit"]


@pytest.fixture(scope="module")
def probes(kept):
    return analysis.fit_probes(kept, TARGETS, ~TEST, ProbeRecipe(penalty=0.1))


def test_collecting_in_blocks_keeps_every_example_in_order(kept):
    np.testing.assert_array_equal(kept.values, np.stack([EXAMPLES["state"]] * 2, 1))
    flat = EXAMPLES["state"].reshape(-1, planted.WIDTH)
    np.testing.assert_allclose(kept.moments().covariance[1], np.cov(flat.T, bias=True), atol=1e-6)
    with pytest.raises(iv.InputError, match="cannot run mean"):
        analysis.collect(MODEL, EXAMPLES, "h", iv.mean("h"))


def test_both_facts_are_read_and_shuffled_labels_give_chance(kept, probes):
    scores = probes.score(kept, TARGETS, TEST)
    assert scores.example.values.tolist() == np.flatnonzero(TEST).tolist()
    assert (scores.accuracy.sel(target=["used", "decoy"]).mean("example") > 0.99).all()
    chance = scores.sel(target="shuffled", step=1)
    found = analysis.compare({name: chance[name] for name in ("balanced_accuracy", "auc")})
    assert ((found.low < 0.5) & (found.high > 0.5) & (found.high - found.low < 0.2)).all()
    assert set(scores.reason.sel(target="constant").values) == {"one class in training"}
    with pytest.raises(iv.InputError, match="one class"):
        probes.direction("constant", 0)


def test_erasing_tells_the_used_direction_from_the_decoy(kept, probes):
    assert probes.direction("used", 1) @ planted.USED > 0.99
    assert probes.direction("decoy", 1) @ planted.DECOY > 0.99
    edits = [probes.erase(MODEL, "h", {name: 1}) for name in ("used", "decoy")]
    result = iv.sweep(MODEL, EXAMPLES, edits, metrics=planted.accuracy)
    used, decoy = 100 * (result.accuracy - result.baseline_accuracy).values.T
    # A hundred examples cannot show that a change is under one point, even if none changes.
    assert not decoy.any()
    claims = [analysis.Claim("harmless", {"x": x}, -10, 10, (-100, 100)) for x in (used, decoy)]
    assert analysis.judge(claims).verdict.tolist() == ["does not hold", "holds"]

    erased = analysis.collect(MODEL, EXAMPLES, "h_exit", edits[0]).activations["h_exit"]
    again = analysis.fit_probes(erased, TARGETS, ~TEST, ProbeRecipe(penalty=0.1))
    auc = again.score(erased, TARGETS, TEST).auc.sel(step=1).mean("example")
    assert auc.sel(target="used") < 0.65
    assert auc.sel(target="decoy") > 0.99


def test_probes_trained_together_reach_each_ones_own_optimum():
    rng = np.random.default_rng(0)
    # Features of very unequal scale, far from zero; three classes; some labels missing.
    x = rng.normal(size=(150, 2, 20, 5)) @ (rng.normal(size=(5, 5)) * [3, 1, 1, 0.3, 0.1]) + 2
    noisy = x @ rng.normal(size=(2, 5, 3)) / 3 + rng.gumbel(size=(150, 2, 20, 3))
    labels = np.where(rng.random(x.shape[:3]) < 0.2, -1, noisy.argmax(-1))
    targets = {"three": labels, "other": x[..., 0] > 2}
    fitted = analysis.fit_probes(Activations(x), targets, np.ones(150, bool))
    for step in range(2):
        rows, y = x[:, step].reshape(-1, 5), labels[:, step].ravel()

        def loss(flat, rows=rows, y=y):
            weight, bias = flat[:15].reshape(5, 3), flat[15:]
            log_p = log_softmax(rows @ weight + bias, 1)[np.arange(len(y)), y][y >= 0]
            return -log_p.mean() + 1e-4 / 2 * rows.var(0).mean() * (weight**2).sum()

        ours = np.concatenate([np.ravel(part[step]) for part in fitted.networks["three"][0]])
        best = scipy.optimize.minimize(loss, np.zeros(18)).fun
        assert loss(ours.astype(float)) == pytest.approx(best, abs=1e-3)


def test_the_papers_recipe_is_torchs_adamw(kept):
    torch = pytest.importorskip("torch")
    recipe = ProbeRecipe(
        updates=20, rows=300, full_batch=True, lr=5e-3, penalty=0, decay=0.01, precondition=False
    )
    cells, target = ~analysis.held_out(1000).reshape(100, 10), {"used": TARGETS["used"]}
    # The start is what the same seed gives at a rate of nearly nothing.
    start, ours = (
        analysis.fit_probes(kept, target, cells, recipe.model_copy(update=change)).networks["used"][
            0
        ]
        for change in ({"lr": 1e-30, "updates": 1}, {})
    )
    weight, bias = (torch.tensor(np.array(part[0]), requires_grad=True) for part in start)
    optimizer = torch.optim.AdamW([weight, bias], lr=5e-3)
    x, y = (torch.tensor(EXAMPLES[name][cells]).float() for name in ("state", "used"))
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(
            (x @ weight + bias)[:, 0], y
        ).backward()
        optimizer.step()
    np.testing.assert_allclose(ours.weight[0], weight.detach(), atol=1e-5)


def test_only_an_mlp_reads_an_exclusive_or(kept):
    either = {"either": TARGETS["used"] ^ TARGETS["decoy"]}
    linear, mlp = (
        analysis.fit_probes(kept, either, ~TEST, recipe).score(kept, either, TEST).accuracy.mean()
        for recipe in (ProbeRecipe(updates=100), ProbeRecipe(hidden=16, lr=0.02, updates=200))
    )
    assert linear < 0.65
    assert mlp > 0.97


def test_a_matched_direction_removes_as_much_and_is_another_direction():
    rng = np.random.default_rng(0)
    x = (
        rng.normal(size=(2000, 32))
        * np.geomspace(5, 0.05, 32)
        @ geometry.random_directions(32, 32, rng)
    )
    moment = x.T @ x / len(x)
    for rank, power in ((1, 1), (1, -1), (3, 0)):
        basis = rng.normal(size=(rank, 32)) @ np.linalg.matrix_power(
            moment + 0.1 * np.eye(32), power
        )
        own, matched = np.linalg.qr(basis.T)[0].T, geometry.matched_directions(basis, moment, rng)
        np.testing.assert_allclose(matched @ matched.T, np.eye(rank), atol=1e-9)
        assert ((x @ matched.T) ** 2).sum() == pytest.approx(((x @ own.T) ** 2).sum(), rel=1e-6)
        assert np.abs(matched @ own.T).max() < 0.9


def test_geometry_of_a_known_spiral():
    angle, radius = 0.3 * np.arange(6), 1.0 + np.arange(6)
    path = (radius * [np.cos(angle), np.sin(angle)]).T @ planted.AXES[:2]
    found = geometry.movement(path)
    np.testing.assert_allclose(found["norm"], radius, rtol=1e-6)
    np.testing.assert_allclose(found["cosine"], np.cos(0.3), rtol=1e-6)
    np.testing.assert_allclose(
        found["update"], np.abs(np.diff(radius * np.exp(1j * angle))), rtol=1e-6
    )
    singular = np.linalg.svd(path - path.mean(0), compute_uv=False) ** 2
    np.testing.assert_allclose(geometry.pca(path).shares[:2], singular[:2] / singular.sum())


def test_probes_come_back_from_their_file_and_only_for_their_own_model_and_site(
    kept, probes, tmp_path
):
    probes.save(path := tmp_path / "probes.safetensors")
    loaded = Probes.load(path)
    assert loaded.score(kept, TARGETS, TEST).identical(probes.score(kept, TARGETS, TEST))
    with pytest.raises(iv.InputError, match="another model"):
        loaded.erase(planted.Planted(planted.DECOY), "h", {"used": 0})
    with pytest.raises(iv.InputError, match="made for h, not for out"):
        loaded.erase(MODEL, "out", {"used": 0})
    with pytest.raises(iv.InputError, match="already exists"):
        probes.save(path)
    with pytest.raises(iv.InputError, match="holds probes, not autoencoder"):
        analysis.Autoencoder.load(path)
    whole = path.read_bytes()
    for content in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), b"text"):
        path.write_bytes(content)
        with pytest.raises(iv.InputError, match="damaged"):
            Probes.load(path)


def test_probes_of_format_1_still_open(kept):
    stored = Probes.load(DATA / "format-1" / "probes.safetensors")
    assert stored.direction("used", 1) @ planted.USED > 0.99


def test_a_decoders_activations_are_collected_and_its_layer_is_part_of_the_site(llama):
    prompts, where = (
        llm_jax.encode(llama, ["When John went", "to the store, John gave"]),
        {"layer": 0, "position": -1},
    )
    kept = analysis.collect(llama, prompts, "resid_post", where=where).activations["resid_post"]
    direct = iv.sweep(llama, prompts, record=iv.record("resid_post", **where))
    np.testing.assert_allclose(kept.values[:, 0, 0], direct.resid_post, atol=1e-5)
    origin = kept.origin
    for site, layer in (("resid_post", 1), ("resid_pre", 0)):
        with pytest.raises(iv.InputError, match="made for resid_post, layer 0"):
            origin.require(analysis.Origin.of(llama, site, {"layer": layer}), "It")


@pytest.mark.parametrize(
    ("targets", "train", "message"),
    [
        ({"x": np.zeros((100, 10), int)}, ~TEST, "of shape"),
        ({"x": np.zeros((100, 2, 10))}, ~TEST, "whole numbers"),
        (TARGETS, np.arange(100), "boolean mask"),
        ({}, ~TEST, "no targets"),
    ],
)
def test_bad_labels_are_refused(kept, targets, train, message):
    with pytest.raises(iv.InputError, match=message):
        analysis.fit_probes(kept, targets, train)


def test_a_probe_of_several_classes_reads_nothing_outside_its_subspace():
    rng = np.random.default_rng(0)
    classes, centres = rng.integers(3, size=(40, 1, 20)), 3 * rng.normal(size=(3, 8))
    states = analysis.Activations(centres[classes] + rng.normal(size=(40, 1, 20, 8)))
    everything = np.ones(40, bool)
    probes = analysis.fit_probes(states, {"class": classes}, everything)
    basis = probes.subspace("class", 0)
    assert basis.shape == (2, 8)
    erased = analysis.Activations(states.values - states.values @ basis.T @ basis)
    assert (probes.top(states, "class", 1, everything)[..., 0] == classes).mean() > 0.98
    assert len(np.unique(probes.top(erased, "class", 1, everything))) == 1
