"""An autoencoder's edits, records and attributions, against transformers with plain hooks."""

import jax
import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from analysis import Autoencoder
from tests import decoders
from tests.analysis import planted, published
from tests.support import DATA

pytestmark = pytest.mark.slow
OWN, DONOR = decoders.random_ids(6, 6)
SITES = {"resid_post": ("blocks.1.hook_resid_post", 24), "z": ("blocks.1.attn.hook_z", 48)}


class ByHand:
    """A JumpReLU of the residual, or a TopK of z that scales each token, in PyTorch."""

    def __init__(self, site, folder):
        self.torch = torch = pytest.importorskip("torch")
        hook, width = SITES[site]
        self.site, self.scales = site, site == "z"
        settings = {"architecture": "jumprelu"}
        if self.scales:
            settings = {"architecture": "topk", "k": 9}
            settings["normalize_activations"] = "constant_norm_rescale"
        self.ours = Autoencoder.load(published.saelens(folder, hook, width, **settings))
        self.w = jax.tree.map(torch.tensor, published.tensors(width, "b_enc", "threshold"))

    def parts(self, x):
        """Returns each feature's activation, its part for one unit of that, and the bias."""
        x, w = x.flatten(1), self.w
        gain = x.square().mean(1, True).sqrt() if self.scales else self.torch.ones(len(x), 1)
        h = ((x / gain - w["b_dec"]) @ w["W_enc"] + w["b_enc"]).relu()
        h = h * (h >= h.topk(9).values[:, -1:] if self.scales else h > w["threshold"])
        return h, gain[..., None] * w["W_dec"], gain * w["b_dec"]

    def hook(self, change):
        """Adds `change(x)` to all but the first token."""

        def hook(site, layer, x):
            if (site, layer) == (self.site, 1):
                return self.torch.cat([x[:1], (x.flatten(1) + change(x)).view(x.shape)[1:]])
            return None

        return hook


@pytest.fixture(scope="module", params=SITES)
def sae(request, tmp_path_factory):
    return ByHand(request.param, tmp_path_factory.mktemp("sae"))


@pytest.fixture(scope="module")
def prompts(gemma):
    return llm_jax.encode(gemma, [OWN, DONOR], answer=[[5], [5]])


def test_every_edit_is_its_equation(sae, gemma, hooked, prompts):
    ours, donated = sae.ours, sae.parts(hooked(DONOR)[1][sae.site, 1])
    some = sae.parts(hooked(OWN)[1][sae.site, 1])[0][1:].sum(0).argsort()[-3:].tolist()

    def part(h, rows, _, chosen=some):
        return (h[..., None] * rows)[:, chosen].sum(1)

    def rebuilt(x):
        return part(*sae.parts(x), slice(None)) + sae.parts(x)[2] - x.flatten(1)

    cases = [
        (ours.remove(gemma, features=[]), lambda x: 0),
        (ours.remove(gemma, features=[*some, some[0]]), lambda x: -part(*sae.parts(x))),
        (ours.splice(gemma), rebuilt),
        (
            ours.remove(gemma, features=some[0], keep_error=False),
            lambda x: rebuilt(x) - part(*sae.parts(x), some[:1]),
        ),
        (ours.scale(gemma, features=some, by=3), lambda x: 2 * part(*sae.parts(x))),
        (
            ours.set(gemma, features=some, to=2),
            lambda x: part(2 - sae.parts(x)[0], *sae.parts(x)[1:]),
        ),
        (ours.steer(gemma, features=some, strength=2), lambda x: 2 * sae.w["W_dec"][some].sum(0)),
        (
            ours.patch(gemma, features=some, donor=1),
            lambda x: part(*donated) - part(*sae.parts(x)),
        ),
    ]
    expected = [hooked(OWN, sae.hook(change))[0][-1, 5].item() for _, change in cases]
    assert np.diff(np.sort(expected)).min() > 2e-4
    result = iv.sweep(gemma, prompts, [edit for edit, _ in cases])
    np.testing.assert_allclose(result.log_prob[0], expected, atol=2e-5)
    # Removing nothing, and patching an example from itself, change no bit.
    assert result.log_prob[0, 0] == result.baseline_log_prob[0]
    assert result.log_prob[1, -1] == result.baseline_log_prob[1]


@pytest.mark.parametrize("donor", [None, 1])
def test_attribution_by_feature_is_the_gradient_of_its_gate(sae, gemma, hooked, prompts, donor):
    gates = sae.torch.zeros(published.FEATURES + 1, requires_grad=True)
    donated = hooked(DONOR)[1][sae.site, 1]

    def gated(x):
        h, rows, bias = sae.parts(x)
        error = x.flatten(1) - (h[..., None] * rows).sum(1) - bias
        return ((h * gates[:-1])[..., None] * rows).sum(1) + gates[-1] * error

    score = hooked(OWN, sae.hook(lambda x: (gated(donated) if donor else 0) - gated(x)))[0][-1, 5]
    score.backward()
    result = sae.ours.attribute(gemma, prompts, donor=donor).isel(example=0)
    np.testing.assert_allclose(result.attribution, gates.grad[:-1], atol=2e-6, rtol=1e-4)
    assert result.error_attribution == pytest.approx(gates.grad[-1].item(), rel=1e-3)
    assert result.baseline_objective == pytest.approx(score.item(), abs=1e-5)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return Autoencoder.load(published.saelens(tmp_path_factory.mktemp("sae")))


def test_integrated_features_add_up_and_the_engine_attributes_their_edits(plain, gemma, prompts):
    effects = plain.attribute(gemma, prompts, integrate=40).attribution
    true = iv.sweep(gemma, prompts, plain.remove(gemma, features=range(plain.features)))
    np.testing.assert_allclose(
        effects.sum("feature"), true.log_prob - true.baseline_log_prob, atol=2e-3
    )
    one_by_one = iv.attribute(gemma, prompts, plain.remove(gemma, features=iv.each([3, 8])))
    at_once = plain.attribute(gemma, prompts).attribution.sel(feature=[3, 8])
    assert one_by_one.features.values.tolist() == [3, 8]
    np.testing.assert_allclose(one_by_one.attribution, at_once, atol=1e-6)


def test_records_hold_features_and_nan_for_padding(sae, gemma, hooked):
    ours, prompts = sae.ours, llm_jax.encode(gemma, [OWN, DONOR[:4]])
    records = [ours.record(gemma, features=[8, 3]), iv.record(ours.site, name="x", **ours.where)]
    result = iv.sweep(gemma, prompts, record=records)
    expected = np.full((2, 6, ours.features), np.nan)
    for row, ids in zip(expected, (OWN, DONOR[:4]), strict=True):
        row[: len(ids)] = sae.parts(hooked(ids)[1][sae.site, 1])[0]
    labelled = ours.activations(result.x)
    assert labelled.dims == ("example", "at_position", "feature")
    np.testing.assert_allclose(labelled, expected, atol=1e-4)
    np.testing.assert_allclose(result.active, expected[..., [8, 3]], atol=1e-4)
    with pytest.raises(iv.InputError, match="mean= would act before the encoder"):
        ours.record(gemma, mean="position")


def test_a_large_one_edits_generation_as_it_does_a_sweep(gemma, hooked, tmp_path):
    torch = pytest.importorskip("torch")
    w = published.tensors(24, features=90_000)
    large = Autoencoder.load(published.saelens(tmp_path, weights=w, d_sae=90_000))
    edit = large.set(gemma, features=7, to=iv.each([0, 40]))
    result = llm_jax.generate(gemma, llm_jax.encode(gemma, [OWN]), edit, max_tokens=3)

    def hook(site, layer, x):
        if (site, layer) == ("resid_post", 1):
            h = np.maximum((x.numpy()[1:] - w["b_dec"]) @ w["W_enc"][:, 7] + w["b_enc"][7], 0)
            x[1:] += torch.tensor(np.outer(40 - h, w["W_dec"][7]))

    tokens, log_probs = (result[name].sel(to=40).values.ravel() for name in ("tokens", "log_probs"))
    expected = hooked(OWN + tokens[:-1].tolist(), hook)[0][-3:].max(1)
    assert tokens.tolist() == expected.indices.tolist()
    np.testing.assert_allclose(log_probs, expected.values, atol=1e-4)
    assert np.abs(log_probs - result.baseline_log_probs.values.ravel()).max() > 0.01

    prompts = llm_jax.encode(gemma, [OWN], answer=[[int(tokens[0])]])
    assert iv.sweep(gemma, prompts, edit).log_prob.sel(to=40) == pytest.approx(
        log_probs[0], abs=1e-4
    )
    one = iv.attribute(gemma, prompts, large.remove(gemma, features=iv.each(range(4)))).attribution
    np.testing.assert_allclose(large.attribute(gemma, prompts).attribution[:, :4], one, atol=1e-6)


def test_an_op_with_large_arrays_runs_only_in_the_layer_that_it_edits(gemma, prompts):
    calls = []

    def counted(x, params):
        jax.debug.callback(lambda: calls.append(1))
        return x * params[0]

    counts = []
    for size in (1, 1 << 22):
        iv.run(gemma, prompts, iv.apply("mlp_out", counted, np.ones(size, np.float32), layer=2))
        jax.effects_barrier()
        counts.append(len(calls))
        calls.clear()
    assert counts == [4, 1]


def test_one_head_without_its_folded_value_bias(tmp_path):
    model = convert.load(decoders.write_checkpoint(tmp_path / "model", "qwen2"))
    folded = {"model_from_pretrained_kwargs": {"fold_value_biases": True}, "hook_head_index": 4}
    sae = Autoencoder.load(published.saelens(tmp_path, "blocks.1.attn.hook_z", 8, **folded), model)
    assert sae.where == {"head": 4, "layer": 1}
    prompts, z = llm_jax.encode(model, [OWN]), iv.record("z", layer=1)
    result = iv.sweep(model, prompts, sae.splice(model, position="all"), record=z)
    # Head 4 of 6 reads the second of two KV heads.
    bias, w = model.weights["v_bias"][1, 8:], published.tensors(8)
    expected = result.baseline_z.values[0].copy()
    h = np.maximum((expected[:, 4] - bias - w["b_dec"]) @ w["W_enc"] + w["b_enc"], 0)
    expected[:, 4] = h @ w["W_dec"] + w["b_dec"] + bias
    np.testing.assert_allclose(result.z[0], expected, atol=1e-5)


def test_our_own_has_the_same_edits_and_its_removal_is_the_program_that_was_stored():
    sae, model = Autoencoder.load(DATA / "format-1/autoencoder.safetensors"), planted.Planted()
    x = np.random.default_rng(0).normal(size=(2, 30, planted.WIDTH)).astype(np.float32)
    own = iv.per_example([[1, 2, 5], [7]])
    edits = [sae.remove(model, "h", own, step=0), sae.scale(model, "h", own, by=0, step=0)]
    removed, scaled = iv.sweep(model, {"state": x}, edits, record="out").out.transpose(
        "condition", ...
    )
    assert np.abs(removed - x).max() > 0.1
    np.testing.assert_allclose(removed, scaled, atol=1e-5)

    def as_in_the_first_release(x, params):
        own, keep_error = params["autoencoder"], params["keep_error"]
        h = jax.nn.relu((x - own.centre) @ own.encoder + own.encoder_bias)
        _, largest = jax.lax.top_k(jax.lax.stop_gradient(h), own.k)
        h = h * jax.numpy.put_along_axis(jax.numpy.zeros_like(h), largest, 1, -1, inplace=False)
        change = (h * (~keep_error * 1.0 - params["features"])) @ own.decoder
        return jax.numpy.where(keep_error, x, own.centre) + change

    given = sae.remove(model, "h", 3).terms[0].arguments
    now, then = (
        jax.make_jaxpr(fn)(x[0], given["params"]) for fn in (given["fn"], as_in_the_first_release)
    )
    assert str(now) == str(then)
    assert len(jax.tree.leaves(given["params"])) == 6
