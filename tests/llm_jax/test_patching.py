"""Patching grids against plain PyTorch hooks, on a Gemma 2 with windows and caps."""

import itertools

import numpy as np
import pytest
import xarray as xr

import convert
import interventions as iv
import llm_jax
from llm_jax import Pair
from tests.decoders import Hooked, random_ids, write_checkpoint


def pair(length, differ_from, answer=(5,), foil=(6,), seed=0):
    clean, other = random_ids(length, length, seed=seed)
    return Pair(clean, clean[:differ_from] + other[differ_from:], list(answer), list(foil))


PAIRS = [pair(7, 2), pair(4, 0, (7, 8, 9), (7, 10), seed=1)]
ONE = PAIRS[0]


def close(ours, theirs):
    np.testing.assert_allclose(ours, np.asarray(theirs, float), atol=1e-4, rtol=0)


def score(hooked, run, donor, continuation, edit):
    """Returns a continuation's log-probability under `edit(site, layer, x, donor's x)`."""
    _, kept = hooked(donor + continuation[:-1])
    log_probs, _ = hooked(run + continuation[:-1], lambda s, n, x: edit(s, n, x, kept[s, n]))
    return sum(log_probs[len(run) - 1 + i, token] for i, token in enumerate(continuation))


def copying(site, layer, where):
    def edit(at_site, at_layer, x, donor):
        if (at_site, at_layer) == (site, layer):
            x[where] = donor[where]

    return edit


def check_cell(hooked, cell, given, edit, direction="denoise"):
    prompts = (given.corrupt, given.clean)[:: 1 if direction == "denoise" else -1]
    answer, foil = (score(hooked, *prompts, each, edit) for each in (given.answer, given.foil))
    close([cell.log_prob, cell.logit_diff], [answer, answer - foil])


@pytest.mark.parametrize("direction", ["denoise", "noise"])
def test_position_grids_equal_hooks(gemma, hooked, direction):
    sites = ["resid_pre", "attn_out", "mlp_out", "mlp_post", "resid_post"]
    result = llm_jax.patch(gemma, PAIRS, sites, direction=direction, layer=iv.each([0, 1, 3]))
    assert result.packed
    for (example, given), site, layer in itertools.product(enumerate(PAIRS), sites, [0, 1, 3]):
        row = result.sel(example=example, site=site, layer=layer)
        for position in range(len(given.clean)):
            edit = copying(site, layer, position)
            check_cell(hooked, row.sel(position=position), given, edit, direction)
        assert np.isnan(row.logit_diff[len(given.clean) :]).all()


@pytest.mark.parametrize("site", "qkvz")
def test_head_grids_equal_hooks(gemma, hooked, site):
    result = llm_jax.patch(gemma, PAIRS, site)
    axis = "kv_head" if site in "kv" else "head"
    for (example, given), layer in itertools.product(enumerate(PAIRS), [0, 3]):
        for head in result[axis].values.tolist():
            cell = result.sel({"example": example, "layer": layer, axis: head})
            check_cell(hooked, cell, given, copying(site, layer, np.s_[:, head]))


def test_the_other_metrics(gemma, hooked):
    def own(output, example, unedited):
        return {"third": output.log_probs[0, 3]}

    cell = llm_jax.patch(gemma, [ONE], layer=1, position=4, metrics=own).squeeze()
    (clean, kept), (corrupt, _) = hooked(ONE.clean), hooked(ONE.corrupt)
    edit = copying("resid_pre", 1, 4)
    patched = hooked(ONE.corrupt, lambda s, n, x: edit(s, n, x, kept[s, n]))[0][-1]
    clean, corrupt = clean[-1], corrupt[-1]
    high, low, found = (x[5] - x[6] for x in (clean, corrupt, patched))
    close(cell.normalised_logit_diff, (found - low) / (high - low))
    close([cell.kl, cell.kl_to_reference], [x.exp() @ (x - patched) for x in (corrupt, clean)])
    close([cell.third, cell.reference_logit_diff], [patched[3], high])


@pytest.mark.parametrize(
    ("receiver", "through_mlps"), [("logits", False), ("q", False), ("k", False), ("v", True)]
)
def test_path_patching_equals_hooks(gemma, hooked, receiver, through_mlps):
    into = {} if receiver == "logits" else {"receiver_layer": 2, "receiver_head": 4}
    result = llm_jax.path_patch(gemma, [ONE], receiver, through_mlps=through_mlps, **into)
    assert result.logit_diff.shape == (1, 2 if into else 4, 6)
    (_, clean), (_, corrupt) = hooked(ONE.clean), hooked(ONE.corrupt)

    def by_hand(layer, head):
        def send(site, n, x):
            if site == "z" or (site == "mlp_out" and not through_mlps):
                x[:] = corrupt[site, n]
            if (site, n) == ("z", layer):
                x[:, head] = clean[site, n][:, head]

        log_probs, sent = hooked(ONE.corrupt, send)
        if into:
            # Head 4 has a copy of its KV head to itself, so that the others keep theirs.
            log_probs = with_own_input(hooked, receiver, sent[receiver, 2], corrupt)
        return log_probs[-1, 5] - log_probs[-1, 6]

    cells = itertools.product(result.layer.values.tolist(), range(6))
    close(result.logit_diff.values.ravel(), [by_hand(*cell) for cell in cells])
    assert np.ptp(result.logit_diff.values) > 1e-2


@pytest.mark.parametrize(("receiver", "through_mlps"), [("logits", True), ("k", False)])
def test_path_patching_in_parallel_blocks_equals_hooks(tmp_path, receiver, through_mlps):
    pytest.importorskip("torch")
    model, hooked = convert.load(write_checkpoint(tmp_path, "neox")), Hooked(tmp_path)
    assert "resid_mid" not in model.sites
    into = {} if receiver == "logits" else {"receiver_layer": 2, "receiver_head": 1}
    result = llm_jax.path_patch(model, [ONE], receiver, through_mlps=through_mlps, head=0, **into)
    (_, clean), (_, corrupt) = hooked(ONE.clean), hooked(ONE.corrupt)

    def by_hand(layer):
        def send(site, n, x):
            if site == "z" or (site == "mlp_out" and not through_mlps):
                x[:] = corrupt[site, n]
            if (site, n) == ("z", layer):
                x[:, 0] = clean[site, n][:, 0]

        def receive(site, n, x):
            if (site, n) == (receiver, 2):
                x[:, 1] = sent[site, n][:, 1]

        log_probs, sent = hooked(ONE.corrupt, send)
        log_probs = hooked(ONE.corrupt, receive)[0] if into else log_probs
        return log_probs[-1, 5] - log_probs[-1, 6]

    close(result.logit_diff[0], list(map(by_hand, result.layer.values.tolist())))
    assert abs(result.logit_diff - result.baseline_logit_diff).max() > 2e-3


def with_own_input(hooked, receiver, value, corrupt):
    """Computes head 2.4 from its equation, with one input replaced, and runs the model with it."""
    import torch
    from transformers.models.gemma2.modeling_gemma2 import apply_rotary_pos_emb

    parts = {name: corrupt[name, 2] for name in "qkv"} | {receiver: value}
    q, k, v = parts["q"][:, 4], parts["k"][:, 1], parts["v"][:, 1]
    places = torch.arange(len(q))
    waves = hooked.model.model.rotary_emb(q, places[None])
    q, k = (x[0, 0] for x in apply_rotary_pos_emb(q[None, None], k[None, None], *waves))
    scores, back = 1.5 * torch.tanh(q @ k.T / 5**0.5 / 1.5), places[:, None] - places
    z = scores.masked_fill((back < 0) | (back >= 4), -torch.inf).softmax(-1) @ v

    def receive(site, layer, x):
        if (site, layer) == ("z", 2):
            x[:, 4] = z

    return hooked(ONE.corrupt, receive)[0]


def test_attribution_equals_autograd(gemma, hooked):
    import torch

    result = llm_jax.attribution_patch(gemma, [ONE], "z")
    nudges = torch.zeros(4, 7, 6, 8, requires_grad=True)
    _, clean = hooked(ONE.clean)
    log_probs, corrupt = hooked(ONE.corrupt, lambda s, n, x: x + nudges[n] if s == "z" else None)
    (log_probs[-1, 5] - log_probs[-1, 6]).backward()
    changes = torch.stack([clean["z", n] - corrupt["z", n] for n in range(4)]).detach()
    close(result.attribution[0], (changes * nudges.grad).sum((1, 3)).numpy())


@pytest.mark.slow
def test_integrated_gradients_add_up_to_the_effect_of_each_layer(gemma):
    result = llm_jax.attribution_patch(gemma, PAIRS, "attn_out", integrate=192)
    exact = llm_jax.patch(gemma, PAIRS, "attn_out", position="prompt")
    effect = exact.logit_diff - exact.baseline_logit_diff
    # The midpoint rule's error falls with the square of the number of points.
    np.testing.assert_allclose(result.attribution.sum("position"), effect, atol=2e-3, rtol=0)
    close(result.baseline_estimate, exact.baseline_logit_diff)


def test_the_lens_applies_the_final_norm_once(gemma, hooked):
    result = iv.lens(gemma, llm_jax.encode(gemma, [ONE.clean, [9]]), top=3, tokens=[5])
    final, seen = hooked(ONE.clean)
    for layer in range(4):
        logits = hooked.model.lm_head(hooked.model.model.norm(seen["resid_post", layer]))
        log_probs = (3 * (logits / 3).tanh()).log_softmax(-1)
        assert (result.top_token[0, layer] == log_probs.topk(3).indices.numpy()).all()
        close(result.top_log_prob[0, layer], log_probs.topk(3).values.numpy())
    close(result.token_log_prob[0, -1, :, 0], final[:, 5].numpy())
    assert (result.top_token[1, :, 1:] == -1).all()


def test_unequal_pairs_are_aligned_from_the_end_or_refused(gemma, hooked):
    clean, corrupt = random_ids(6, 4)
    given = Pair(clean, corrupt, [5], [6])
    result = llm_jax.patch(gemma, [given], layer=1, position=iv.each([-2, -1]))
    for position in (-2, -1):
        edit = copying("resid_pre", 1, position)
        check_cell(hooked, result.sel(example=0, position=position), given, edit)
    assert result.token_index.values.tolist() == [[2, 3]]


@pytest.mark.parametrize("site", ["resid_pre", "z", "pattern"])
def test_a_grid_over_unequal_lengths_shows_both_tokenisations(llama, site, compilations):
    given = Pair("When John and Mary gave", "When John gave", " to", " a")
    with pytest.raises(iv.InputError, match="count positions from the end") as error:
        llm_jax.patch(llama, [given], site)
    assert "3:' and'" in str(error.value)
    assert "3:' gave'" in str(error.value)
    assert not compilations


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"site": "resid_pr"}, "Did you mean 'resid_pre'"),
        ({"site": "logits"}, "outside the layers"),
        ({"layer": 99}, "layer runs from 0 to 3"),
        ({"position": 99}, "position=99 is not in example 0"),
        ({"position": 5}, "position=5 is not in example 1"),
        ({"position": iv.each([0, 7])}, "position=7 is not in example 0"),
        ({"site": "k", "head": 0}, "has no axis 'head'.*kv_head"),
        ({"direction": "noised"}, "Did you mean 'noise'"),
        ({"postion": 0}, "Did you mean 'position'"),
        ({"objective": abs}, "belongs to attribution_patch"),
        ({"donor": 0}, "use iv.sweep"),
    ],
)
def test_mistakes_are_named(gemma, arguments, message, compilations):
    with pytest.raises(iv.InputError, match=message):
        llm_jax.patch(gemma, PAIRS, **arguments)
    assert not compilations


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (llm_jax.attribution_patch, {"metrics": abs}, "objective="),
        (llm_jax.path_patch, {"site": "q"}, "always a head's output"),
        (llm_jax.path_patch, {"receiver_layer": [2, 3]}, r"receiver_layer=each\(\[2, 3\]\)"),
        (llm_jax.path_patch, {"receiver_layer": "2"}, "from 1 to 3"),
    ],
)
def test_the_other_methods_name_mistakes_too(gemma, function, arguments, message):
    into = {"receiver": "q", "receiver_head": 0} if "receiver_layer" in arguments else {}
    with pytest.raises(iv.InputError, match=message):
        function(gemma, PAIRS, **arguments, **into)


def test_swept_receivers_are_dimensions_of_their_own(gemma):
    def paths(layer, head):
        return llm_jax.path_patch(gemma, [ONE], "q", receiver_layer=layer, receiver_head=head)

    grid = paths(iv.each([2, -1]), iv.each)
    sizes = {"example": 1, "layer": 3, "head": 6, "receiver_layer": 2, "receiver_head": 6}
    assert grid.logit_diff.sizes == sizes
    for layer, head in [(2, 4), (2, 1), (3, 4)]:
        cells = grid.logit_diff.sel(receiver_layer=layer, receiver_head=head)
        close(cells[:, :layer], paths(layer, head).logit_diff)
    # A sender in the receiver's own layer has no path to it.
    assert (grid.logit_diff.sel(layer=2, receiver_layer=2) == grid.baseline_logit_diff).all()


@pytest.mark.parametrize("metric", ["logit_diff", "log_prob"])
def test_normalised_effects_average_to_a_ratio_of_means(metric):
    gap, baseline = np.array([4.0] * 19 + [0.002]), np.arange(20.0)
    moved = np.array([[2.0, np.nan]] * 10 + [[2.0, 1.0]] * 9 + [[-0.05, 1.0]])
    values = {metric: (("example", "position"), baseline[:, None] + moved)}
    values |= {f"baseline_{metric}": ("example", baseline)}
    values |= {f"reference_{metric}": ("example", baseline + gap)}
    means = llm_jax.normalised(xr.Dataset(values)).mean("example")
    close(means[f"normalised_{metric}"], [37.95 / 76.002, 10 / 36.002])
    close([means[f"{run}_normalised_{metric}"] for run in ("baseline", "reference")], [0, 1])


def test_unaligned_pairs_are_counted_or_skipped(gemma):
    odd = ONE._replace(corrupt=ONE.corrupt[1:])
    given = [odd, PAIRS[0], odd, PAIRS[1]]
    with pytest.raises(iv.InputError, match=r"(?s)2 of 4 pairs \(0, 2,.*--skip-unaligned"):
        llm_jax.patch(gemma, given, "z")
    result = llm_jax.patch(gemma, given, "z", skip_unaligned=True)
    assert result.row.values.tolist() == [1, 3]
    xr.testing.assert_equal(result.drop_vars("row"), llm_jax.patch(gemma, PAIRS, "z"))
    with pytest.raises(iv.InputError, match="7 and 6 tokens"):
        llm_jax.patch(gemma, [odd], skip_unaligned=True)
