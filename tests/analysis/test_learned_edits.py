"""Learned edits recover what was planted, and their controls do not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import analysis
import interventions as iv
import llm_jax
from interventions.extend import Minibatches
from tests import planted_circuit
from tests.decoders import random_ids
from tests.support import DATA, Stop, stop_after, toy

MODEL = planted_circuit.model()
# The corrupt prompts, patched from the clean ones, should give the clean ones' answers.
DONORS, BASES = llm_jax.encode_pairs(MODEL, planted_circuit.pairs(96))
RECIPE = analysis.EditRecipe(updates=60)
SUBSPACE = analysis.das("resid_pre", 1, donor=DONORS, layer=1)


def successes(fitted):
    rows = fitted.summary().query("metric == 'success'")
    return dict(zip(rows.run, rows["mean"], strict=True))


@pytest.fixture(scope="module")
def fitted():
    return analysis.fit_edit(MODEL, BASES, SUBSPACE, recipe=RECIPE)


def test_das_recovers_a_planted_subspace(llama):
    planted = np.linalg.qr(np.random.default_rng(0).normal(size=(24, 2)))[0].T
    bases, donors = (llm_jax.encode(llama, random_ids(*[4] * 48, seed=n)) for n in (0, 1))
    wanted = iv.run(llama, bases, iv.patch("resid_pre", donor=donors, basis=planted, layer=2))
    fitted = analysis.fit_edit(
        llama,
        bases.with_fields(wanted=np.asarray(wanted.logits)),
        analysis.das("resid_pre", 2, donor=donors, layer=2),
        objective=lambda output, example: -((output.logits - example.fields["wanted"]) ** 2).mean(),
        recipe=analysis.EditRecipe(updates=400),
        controls=(),
        devices=jax.devices()[:1],
    )
    assert np.linalg.svd(fitted.params["basis"] @ planted.T)[1].min() > 0.99


def test_das_swaps_the_answer_and_its_controls_do_not(fitted):
    # A higher probability is always better, so DAS also leans on features that lie idle here.
    along = planted_circuit.FEATURES @ fitted.params["basis"][0]
    assert abs(along).argmax() == planted_circuit.COPIED
    found = successes(fitted)
    assert (found["unedited"], found["learned"], found["whole site"]) == (0, 1, 1)
    assert max(found[name] for name in ("random", "untrained model")) < 0.1
    assert found["shuffled labels"] < 0.7
    assert fitted.scores.held_out.sum() == 24


def test_a_fit_saves_and_applies_to_new_data(fitted, tmp_path):
    fitted.save(tmp_path / "das.safetensors")
    loaded = analysis.LearnedEdit.load(tmp_path / "das.safetensors")
    assert loaded.summary().equals(fitted.summary())
    donors, bases = llm_jax.encode_pairs(MODEL, planted_circuit.pairs(8, seed=1))
    edit = loaded.edit(MODEL, analysis.das("resid_pre", 1, donor=donors, layer=1))
    assert (iv.sweep(MODEL, bases, edit).logit_diff > 0).all()
    with pytest.raises(iv.InputError, match="another model"):
        loaded.edit(MODEL.untrained(0), SUBSPACE)


def test_an_edit_of_format_1_opens():
    loaded = analysis.LearnedEdit.load(DATA / "format-1" / "learned-edit.safetensors")
    assert successes(loaded)["learned"] == 1
    assert (iv.sweep(MODEL, BASES, SUBSPACE.edit(loaded.params)).logit_diff > 0).all()


def test_a_fit_resumes_and_never_sees_held_out_labels(fitted, tmp_path):
    held_out = fitted.scores.held_out.values
    options = {"recipe": RECIPE, "controls": (), "held_out": held_out, "out": tmp_path}
    own = np.arange(len(BASES))
    wrong = BASES.with_answers_of(np.where(held_out, own ^ 1, own))
    with pytest.raises(Stop):
        analysis.fit_edit(MODEL, wrong, SUBSPACE, progress=stop_after(20), **options)
    seen = []
    again = analysis.fit_edit(
        MODEL, wrong, SUBSPACE, progress=lambda n, _: seen.append(n), **options
    )
    assert seen[0] == 19
    np.testing.assert_array_equal(again.params["basis"], fitted.params["basis"])
    assert successes(again)["learned"] == 0


def test_a_mask_finds_the_planted_heads():
    heads = analysis.mask("z", ["layer", "head"], donor=DONORS, sparsity=0.1)
    fitted = analysis.fit_edit(MODEL, BASES, heads, recipe=RECIPE, controls="random")
    (mask,) = fitted.params.values()
    assert mask.shape == (3, 4, 1)
    # The two lie on one path, so either is enough.
    assert {(layer, head) for layer, head, _ in np.argwhere(mask)} <= {(0, 1), (1, 0)}
    assert successes(fitted)["learned"] == 1


def test_a_steering_vector_points_along_the_planted_feature():
    data = llm_jax.encode(MODEL, BASES.ids[::2], answer={2})
    vector = analysis.steering("resid_pre", layer=2, position=-1, length=12)
    fitted = analysis.fit_edit(MODEL, data, vector, recipe=RECIPE, controls="shuffled labels")
    direction = fitted.params["direction"]
    assert np.linalg.norm(direction) == pytest.approx(12, 1e-4)
    assert direction @ planted_circuit.FEATURES[planted_circuit.ANSWER] > 6
    assert (successes(fitted)["unedited"], successes(fitted)["learned"]) == (0, 1)
    assert "same label" in fitted.skipped["shuffled labels"]


def test_any_edit_of_any_model_can_be_fitted():
    model, data = toy(20)

    def edit(params):
        return iv.apply("out", lambda x, p: x * p["gain"] + p["shift"], params)

    learnable = analysis.Learnable(edit, {"gain": np.ones(()), "shift": np.zeros(4)})
    fitted = analysis.fit_edit(
        model, data, learnable, objective=lambda y, _: -((y - 1) ** 2).mean()
    )
    np.testing.assert_allclose(
        [fitted.params["gain"], *fitted.params["shift"]], [0, 1, 1, 1, 1], atol=0.01
    )
    assert "untrained model" in fitted.skipped
    with pytest.raises(iv.InputError, match="no gradient"):
        analysis.fit_edit(model, data, learnable, objective=lambda y, _: 1.0 * y.argmax())


EDITS = {
    "donors, and a mean": lambda x: iv.compose(
        iv.patch("h", donor=np.arange(7)[::-1].copy(), step=[2, 4], basis=x),
        iv.mean("pre", step=3, layer=1, position=0),
        iv.patch("h_update", source_step=0, step=3, position=iv.per_example([0, 1, 2, 0, 1, 2, 0])),
    ),
    "under": lambda x: iv.patch("h", under=iv.add("pre", x, step=0), step=2),
    "freeze": lambda x: iv.compose(iv.freeze("h", step=1), iv.add("pre", x, step=4)),
    "readout": lambda x: iv.patch("out", donor=0, basis=x),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_minibatch_and_its_gradient_are_those_of_run(name):
    (model, data), edit, x = toy(), EDITS[name], jnp.arange(1.0, 5)
    options = {"steps": None, "seed": 0, "precision": "highest", "devices": None}
    batches, rows = Minibatches(model, data, edit, x, size=4, **options), np.array([5, 1, 6, 2])
    held = batches.held(rows)
    ways = (
        lambda x: (batches.outputs(model, x, rows, held, means) ** 2).sum(),
        lambda x: (iv.run(model, data, edit(x))[rows] ** 2).sum(),
    )
    means = batches.means
    ours, theirs = (np.hstack(jax.jit(jax.value_and_grad(way))(x)) for way in ways)
    np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert abs(theirs[1:]).max() > 1e-4


@pytest.mark.parametrize(
    ("learnable", "options", "message"),
    [
        (
            analysis.das("resid_pre", 17, donor=DONORS),
            {},
            "rank must be a whole number from 1 to 16",
        ),
        (analysis.mask("z", "heads", donor=DONORS), {}, "Did you mean 'head'"),
        (SUBSPACE, {"held_out": [0, 1]}, "true or false for each of the 96"),
        (SUBSPACE, {"controls": ["shuffled"]}, "Did you mean 'shuffled labels'"),
        (iv.zero("z"), {}, "Expected a Learnable"),
    ],
)
def test_mistakes_are_named(learnable, options, message):
    with pytest.raises(iv.InputError, match=message):
        analysis.fit_edit(MODEL, BASES, learnable, **options)


def test_a_subspace_is_learned_from_donors_that_are_other_arrays():
    model, data = toy(6)
    learnable = analysis.das("h_exit", 4, donor=toy(6, seed=1)[1], step=4)
    recipe = analysis.EditRecipe(updates=2)
    learnable = dataclasses.replace(learnable, penalty=lambda params: params["basis"].sum())
    fitted = analysis.fit_edit(
        model, data, learnable, objective=lambda out, _: out.sum(), controls=(), recipe=recipe
    )
    # At full rank, the patch is the donor's run.
    donors = iv.run(model, toy(6, seed=1)[1]).sum((1, 2))
    np.testing.assert_allclose(fitted.scores.objective.sel(run="learned"), donors, atol=1e-4)
