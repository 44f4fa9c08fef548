"""Sets of heads, means over other prompts, subspaces and knockouts, on a decoder."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import interventions as iv
import llm_jax
from tests.decoders import Hooked, random_ids

IDS, OTHERS = random_ids(5, 7), random_ids(4, 2, 9, seed=1)
HEADS = iv.places(["head", "layer"], [(4, 1), ([0, 2], 2), (-1, -1)])


@pytest.fixture(scope="module")
def prompts(llama):
    return llm_jax.encode(llama, IDS, answer=[[5], [6]])


@pytest.fixture(scope="module")
def theirs(llama_folder):
    pytest.importorskip("torch")
    return Hooked(llama_folder)


def test_all_but_some_heads_take_their_means_over_other_prompts(llama, prompts, theirs):
    import torch

    seen = [theirs(ids)[1] for ids in OTHERS]
    kept = {(1, 4), (2, 0), (2, 2), (3, 5)}

    def hook(site, layer, x):
        for head in range(6) if site == "z" else ():
            if (layer, head) not in kept:
                x[0, head] = torch.stack([run["z", layer][0, head] for run in seen]).mean(0)
                x[1:, head] = torch.cat([run["z", layer][1:, head] for run in seen]).mean(0)

    expected = [theirs(ids, hook)[0][-1, answer] for ids, answer in zip(IDS, (5, 6), strict=True)]
    edit = iv.mean("z", over=llm_jax.encode(llama, OTHERS), among=~HEADS)
    result = iv.sweep(llama, prompts, edit)
    assert (result.packed, result.among.item()) == (1, "all but 4.1 [0, 2].2 -1.-1")
    for ours in (result.log_prob, iv.run(llama, prompts, edit, objective=prompts.objective)):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


@pytest.mark.parametrize("integrate", [0, 2])
def test_the_attribution_of_a_set_is_that_of_its_members(llama, prompts, integrate):
    one_by_one = [iv.zero("z", layer=n, head=h) for n, h in ((1, 4), (2, [0, 2]), (3, 5))]
    parts, whole = (
        iv.attribute(llama, prompts, edits, integrate=integrate).attribution
        for edits in (one_by_one, iv.zero("z", among=HEADS))
    )
    np.testing.assert_allclose(whole, parts.sum("condition"), atol=1e-5)


def test_a_knockout_equals_masking_the_scores(llama, prompts, theirs):
    import torch

    expected = []
    for ids, answer, key in zip(IDS, (5, 6), (1, 3), strict=True):
        visible = torch.ones(len(ids), len(ids), dtype=bool).tril()
        visible[key + 1 :, key] = False
        mask = torch.zeros(visible.shape).masked_fill(~visible, -torch.inf)[None, None]
        logits = theirs.model(torch.tensor([ids]), attention_mask=mask).logits
        expected.append(logits[0, -1].log_softmax(-1)[answer])
    after = iv.per_example([slice(2, None), slice(4, None)])
    edits = [
        iv.knock_out("pattern", key=iv.per_example([1, 3]), position=after),
        iv.knock_out("pattern", key=-1, position=0),
        iv.knock_out("pattern", key=iv.each([5])),
    ]
    result = iv.sweep(llama, prompts, edits)
    np.testing.assert_allclose(result.log_prob[:, 0], expected, atol=2e-5)
    assert (result.log_prob[:, 1] == result.baseline_log_prob).all()
    assert result.log_prob[:, 2].isnull().values.tolist() == [True, False]


def test_a_knockout_in_a_reasoner_keeps_each_row_summing_to_one(trained, puzzles):
    edit = iv.knock_out("H.pattern", key=range(1, 10), head=0)
    kept = iv.record("H.pattern", step=0, cycle=0, layer=0, head=0)
    result = iv.sweep(trained, puzzles[0], edit, steps=1, record=kept, lanes=1)
    left = result["baseline_H.pattern"].values[0] * ~np.isin(np.arange(82), range(1, 10))
    np.testing.assert_allclose(result["H.pattern"][0], left / left.sum(1, keepdims=True), 1e-4)


def test_a_patch_within_a_subspace_can_be_learned(llama, prompts):
    donors = llm_jax.encode(llama, random_ids(6, 3, seed=2), answer=[[5], [6]])
    place = {"donor": donors, "layer": -1, "position": -1}
    full = iv.run(llama, prompts, iv.patch("resid_post", **place)).logits

    @jax.jit
    @jax.value_and_grad
    def distance(basis):
        edit = iv.patch("resid_post", basis=basis, **place)
        return jnp.mean((iv.run(llama, prompts, edit).logits - full) ** 2)

    basis = np.random.default_rng(0).normal(size=(2, 24)).astype(np.float32) / 5
    first, _ = distance(basis)
    for _ in range(200):
        last, gradient = distance(basis)
        basis -= 0.1 * gradient / first
    # Two examples differ from their donors in two directions.
    assert last < 0.01 * first


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (iv.zero("z", among=[(1, 2)]), "among takes places"),
        (iv.zero("z", among=iv.places(["layer", "position"], [(1, 2)])), "cannot be an axis"),
        (iv.zero("z", among=iv.places(["layer", "head"], [(1, 6)])), "head=6 is out of range"),
        (iv.zero("k", among=HEADS), "has no axis 'head'"),
        (iv.mean("z", over=["Some text"]), "Expected examples like the sweep's"),
        (iv.knock_out("pattern", head=0), "and the key to block"),
    ],
)
def test_a_mistake_is_named(llama, prompts, edit, message):
    with pytest.raises(iv.InputError, match=message):
        iv.sweep(llama, prompts, edit)
