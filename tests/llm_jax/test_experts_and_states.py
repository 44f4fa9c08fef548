"""Edits of routers, experts and the linear attention's state, against plain hooks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from llm_jax import dispatch
from tests.decoders import random_ids, write_checkpoint

torch = pytest.importorskip("torch")
turns = pytest.importorskip("tests.turns")

IDS, OTHER = random_ids(7, 7)
ONE = {"devices": jax.devices()[:1]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), "qwen3.5-moe")


@pytest.fixture(scope="module")
def model(folder):
    return convert.load(folder)


def scored(model, ids=IDS):
    return llm_jax.encode(model, [ids], answer=[[5]])


def with_routing(folder, change):
    """Runs transformers with `change(logits, weights_of)` as the dense weights of layer 1."""
    theirs = turns.load(folder)

    def weights_of(logits):
        best = logits.softmax(-1).topk(2)
        return torch.zeros_like(logits).scatter(
            1, best.indices, best.values / best.values.sum(1, True)
        )

    def route(_, given, output):
        weights = change(output[0].clone(), weights_of)
        return output[0], weights, torch.arange(6).expand_as(weights)

    theirs.model.layers[1].mlp.gate.register_forward_hook(route)
    return turns.run(theirs, IDS)[0][-1, 5]


@pytest.mark.parametrize("pack", [True, False])
def test_forcing_banning_and_removing_experts_match_hooks(folder, model, pack):
    at = {"expert": iv.each([0, 3]), "layer": 1}
    edits = [llm_jax.force_expert(**at), llm_jax.ban_expert(**at), iv.zero("expert_weights", **at)]
    edits += [iv.zero("expert_out", **at), iv.add("expert_weights", 0.5, layer=1)]
    edits += [llm_jax.ban_expert("all", layer=1)]
    record = iv.record("expert_weights", layer=1)
    result = iv.sweep(model, scored(model), edits, record=record, pack=pack, **ONE)

    def setting(expert, value):
        return lambda x, weights_of: weights_of(x.where(torch.arange(6) != expert, value(x)))

    changes = [setting(e, lambda x: x.amax(1, True) + 0.01) for e in (0, 3)]
    changes += [setting(e, lambda x: -torch.inf) for e in (0, 3)]
    changes += 2 * [lambda x, of, e=e: of(x) * (torch.arange(6) != e) for e in (0, 3)]
    changes += [lambda x, of: of(x) + 0.5, lambda x, of: 0 * x]
    expected = [with_routing(folder, change) for change in changes]
    np.testing.assert_allclose(result.log_prob[0], expected, atol=2e-5)
    weights = result.expert_weights.values[0]
    assert (weights[0, :, 0] > 0.5).all()
    assert (weights[3, :, 3] == 0).all()
    assert ((weights[:4] > 0).sum(-1) == 2).all()


def test_the_gradient_by_an_unchosen_experts_weight_is_not_lost(folder, model):
    edit = iv.add("expert_weights", 1.0, layer=1, position=-1, expert=iv.each)
    ours = iv.attribute(model, scored(model), edit, **ONE).attribution[0]
    added = torch.zeros(len(IDS), 6, requires_grad=True)
    with_routing(folder, lambda x, weights_of: weights_of(x) + added).backward()
    assert (added.grad[-1] != 0).all()
    np.testing.assert_allclose(ours, added.grad[-1], atol=2e-5)


def test_only_chosen_experts_are_read_and_lanes_do_not_matter():
    rng = np.random.default_rng(0)
    matrices = [rng.normal(size=(2, 5, *shape)).astype("f") for shape in [(3, 4), (3, 4), (4, 3)]]
    x, weights = rng.normal(size=(3, 2, 7, 4)).astype("f"), rng.random((3, 2, 7, 5)).astype("f")
    weights *= (weights > 0.4) & (np.arange(5) != 2)
    gate, up = (np.einsum("...i,eoi->...eo", x, m[1]) for m in matrices[:2])
    expected = np.einsum("...en,edn,...e->...d", jax.nn.silu(gate) * up, matrices[2][1], weights)
    for matrix in matrices:
        matrix[:, 2] = np.nan

    def run(x, weights):
        stacks = tuple(map(jnp.asarray, matrices))
        return dispatch.weighted(dispatch.How("silu", False, False), stacks, 1, x, weights)

    np.testing.assert_allclose(jax.vmap(jax.vmap(run))(x, weights), expected, atol=1e-4)
    inside = jax.vmap(jax.grad(lambda *given: run(*given).sum()))(x[0], weights[0])
    outside = jax.grad(lambda *given: jax.vmap(run)(*given).sum())(x[0], weights[0])
    assert np.isfinite(inside).all()
    np.testing.assert_allclose(inside, outside, atol=1e-4)


def test_experts_split_over_devices_give_the_same(folder, model):
    split, edit = convert.load(folder, mesh="2x2"), llm_jax.ban_expert(iv.each, position=-1)
    stack = split.weights["expert_up"][...]
    assert stack.addressable_shards[0].data.size == stack.size // 2
    expected = iv.sweep(model, scored(model), edit, **ONE).log_prob
    np.testing.assert_allclose(iv.sweep(split, scored(split), edit).log_prob, expected, atol=1e-5)


def test_a_patch_of_the_state_is_a_patch_of_transformers_cache(folder, model):
    edit = iv.patch("linear.state", donor=scored(model, OTHER), layer=2, position=3)
    record = iv.record("linear.state", layer=2, position=3)
    result = iv.sweep(model, scored(model), edit, record=record, **ONE)
    assert "token to token" in result.attrs["not_packed_because_of"]
    theirs = turns.load(folder)
    own, donor = (theirs(torch.tensor([x[:4]])).past_key_values for x in (IDS, OTHER))
    state, donated = (cache.get_recurrent_state(2, state_idx=0) for cache in (own, donor))
    np.testing.assert_allclose(result["baseline_linear.state"], state, atol=1e-5)
    state.copy_(donated)
    # The token's own output is read from the state too, so it is put back to compare.
    edit = iv.compose(edit, iv.restore("linear.z", layer=2, position=3))
    expected = theirs(torch.tensor([IDS[4:]]), cache=own).logits[0, -1].log_softmax(-1)
    found = iv.sweep(model, scored(model), edit, **ONE)
    assert abs(found.log_prob - found.baseline_log_prob) > 1e-3
    np.testing.assert_allclose(found.log_prob[0], expected[5], atol=2e-5)


def test_watching_the_state_changes_nothing_even_in_an_answers_branches(tmp_path):
    # It has no experts, whose choice would jump under a finite difference.
    model = convert.load(write_checkpoint(tmp_path, "qwen3.5"))
    prompts = llm_jax.encode(model, [IDS], answer=[[5, 6, 7]], foil=[[8, 9, 4]])
    record = iv.record("linear.state", layer=0, position=0)
    found = [iv.sweep(model, prompts, record=own, **ONE).logit_diff for own in ((), record)]
    np.testing.assert_allclose(*found, atol=1e-5)
    edit = iv.zero("linear.state", layer=0, position=iv.each([1, 5]))
    slope = iv.attribute(model, prompts, edit, **ONE).attribution
    sizes = iv.each([0.995, 1.005], name="size")
    small = iv.apply("linear.state", jnp.multiply, sizes, layer=0, position=iv.each([1, 5]))
    moved = iv.sweep(model, prompts, small, **ONE).logit_diff
    np.testing.assert_allclose(slope, -100 * moved.diff("size").isel(size=0), rtol=0.01)


def test_layers_without_a_site_are_absent_or_refused(model):
    pairs = [llm_jax.Pair(OTHER, IDS, [5], [6])]
    for patch, name in ((llm_jax.patch, "logit_diff"), (llm_jax.attribution_patch, "attribution")):
        grid = patch(model, pairs, "z", **ONE)[name]
        assert grid.notnull().all(["example", "head"]).values.tolist() == [False, True] * 2
    among = iv.places(["layer", "head"], [(1, 0), (2, 0)])
    for edit in [iv.zero("z", layer=2), iv.zero("z", layer=[1, 2]), iv.zero("z", among=among)]:
        with pytest.raises(iv.InputError, match=r"no 'z' in layer 2\. It is only in layers 1, 3"):
            iv.sweep(model, scored(model), edit)
    with pytest.raises(iv.InputError, match="no 'pattern' in layer 0"):
        llm_jax.attention(model, [IDS], layer=0)
    with pytest.raises(iv.InputError, match="no place that has 'z'"):
        iv.sweep(model, scored(model), iv.patch("z", layer=1, source_layer=0))
    with pytest.raises(iv.InputError, match="no graph of edges"):
        iv.Circuit.of(model)


def test_a_mean_and_direct_attribution_pass_over_the_other_kind_of_layer(model):
    prompts = llm_jax.encode(model, [IDS, OTHER], answer=[[5], [6]], foil=[[7], [8]])
    found = llm_jax.direct_attribution(model, prompts, iv.mean("z", head=0), **ONE)
    np.testing.assert_allclose(found.by_part.sum("part", skipna=False), found.logit_diff, atol=1e-4)
    assert (found.kind == "head").sum() == 2 * (6 + 4)
