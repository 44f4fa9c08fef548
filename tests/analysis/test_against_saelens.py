"""Published autoencoders equal the libraries that write them. `make test-saes` runs this."""

import importlib
import json
import os
from pathlib import Path

import numpy as np
import pytest
import yaml

import convert
import interventions as iv
import llm_jax
from analysis import Autoencoder
from analysis.published import saelens
from analysis.published.models import canonical
from tests import decoders
from tests.analysis import published

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]
os.environ["SPARSIFY_DISABLE_TRITON"] = "1"
need = importlib.import_module if os.environ.get("SCANLENS_REQUIRE_SAES") else pytest.importorskip
sae_lens, sparsify, torch = map(need, ("sae_lens", "sparsify", "torch"))
loaders = need("sae_lens.loading.pretrained_sae_loaders")

HOOK = "blocks.1.hook_resid_post"


def randomised(module):
    """Gives every weight a value of its own, since new biases are 0 and new decoders are tied."""
    torch.manual_seed(0)
    for name, weight in module.requires_grad_(False).named_parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5 if weight.ndim == 2 else 0.3)
        if name == "threshold":
            weight.abs_()
    return module


def written(folder, architecture="standard", width=24, metadata=None, **settings):
    metadata = {"hook_name": HOOK, "sae_lens_version": sae_lens.__version__} | (metadata or {})
    config = {"architecture": architecture, "d_in": width, "d_sae": 64, "metadata": metadata}
    theirs = randomised(sae_lens.SAE.from_dict(config | settings))
    theirs.save_model(folder)
    return theirs


def assert_equal(ours, theirs, shape=None):
    x = np.random.default_rng(0).normal(0.5, 2, (3, 7, *(shape or [ours.width]))).astype(np.float32)
    theirs = theirs.float().requires_grad_(False)
    h = theirs.encode(torch.tensor(x))
    assert 0.02 < (h > 0).float().mean() < 0.8
    rebuilt = theirs.decode(h).numpy()
    np.testing.assert_allclose(ours.encode(x), h, atol=2e-5, rtol=1e-5)
    np.testing.assert_allclose(ours.reconstruct(x), rebuilt, atol=2e-6 * np.abs(rebuilt).max())


@pytest.mark.parametrize("normalised", ["none", "constant_norm_rescale", "layer_norm"])
@pytest.mark.parametrize("subtracts", [True, False])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("standard", {}),
        ("jumprelu", {}),
        ("gated", {}),
        ("topk", {"k": 5}),
        ("topk", {"k": 5, "rescale_acts_by_decoder_norm": True}),
    ],
)
def test_what_saelens_writes(architecture, settings, subtracts, normalised, tmp_path):
    settings = settings | {"apply_b_dec_to_input": subtracts, "normalize_activations": normalised}
    theirs = written(tmp_path, architecture, **settings)
    assert_equal(Autoencoder.load(tmp_path), theirs)


def test_weights_in_bfloat16_and_joined_heads(tmp_path):
    metadata = {"hook_name": "blocks.2.attn.hook_z"}
    theirs = written(tmp_path, metadata=metadata, dtype="bfloat16", reshape_activations="hook_z")
    ours = Autoencoder.load(tmp_path)
    assert (ours.site, ours.where) == ("z", {"layer": 2})
    assert_equal(ours, theirs, (6, 4))


def test_batch_topk_loads_once_it_is_saved_for_inference(tmp_path):
    metadata = sae_lens.saes.sae.SAEMetadata(hook_name=HOOK)
    config = sae_lens.BatchTopKTrainingSAEConfig(d_in=24, d_sae=64, k=5, metadata=metadata)
    training = randomised(sae_lens.BatchTopKTrainingSAE(config))
    training.topk_threshold.fill_(0.7)
    training.save_model(tmp_path / "training")
    with pytest.raises(iv.InputError, match=r"depend on the batch.*save_inference_model"):
        Autoencoder.load(tmp_path / "training")
    training.save_inference_model(tmp_path / "done")
    assert_equal(
        Autoencoder.load(tmp_path / "done"), sae_lens.SAE.load_from_disk(tmp_path / "done")
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"hook_name": None, "hook_point": HOOK, "dtype": "torch.float32", "l1_coefficient": 1e-4},
        {"activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}}
        | {"architecture": "standard", "normalize_activations": "layer_norm"},
        {"architecture": "topk", "activation_fn": "topk", "activation_fn_kwargs": {"k": 3}},
        {"architecture": "jumprelu", "apply_b_dec_to_input": False, "normalize_activations": False},
    ],
)
def test_settings_from_before_version_6(settings, tmp_path):
    published.saelens(tmp_path, model_name="gemma-2-2b", **settings)
    config = json.loads((tmp_path / "cfg.json").read_text())
    config = {key: x for key, x in config.items() if x is not None}
    (tmp_path / "cfg.json").write_text(json.dumps(config))
    assert_equal(Autoencoder.load(tmp_path), sae_lens.SAE.load_from_disk(tmp_path))


@pytest.fixture
def from_pretrained(monkeypatch, tmp_path):
    """Loads a release as SAELens does, with its registry, but from files under `tmp_path`."""

    def download(repo_id, filename, subfolder="", **_):
        if not (path := tmp_path / repo_id / subfolder / filename).is_file():
            raise loaders.EntryNotFoundError(filename)
        return str(path)

    def shapes(*file):
        return {n: x.shape for n, x in loaders.load_safetensors_weights(download(*file)).items()}

    monkeypatch.setattr(loaders, "hf_hub_download", download)
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", shapes)

    def load(release, folder):
        entry = loaders.get_pretrained_saes_directory()[release]
        name = folder.relative_to(tmp_path / entry.repo_id).as_posix()
        (sae_id,) = [key for key, path in entry.saes_map.items() if path == name]

        def convert(**given):
            # The real ones have thousands of features.
            given["cfg_overrides"] |= {"d_sae": published.FEATURES}
            return loaders.NAMED_PRETRAINED_SAE_LOADERS[entry.conversion_func or "sae_lens"](
                **given
            )

        return sae_lens.SAE.from_pretrained(release, sae_id, converter=convert)

    return load


def assert_same_place(ours, theirs):
    _, layer, *_, hook = theirs.cfg.metadata.hook_name.replace("hook_embed", ".0.resid_pre").split(
        "."
    )
    assert (ours.site, ours.where) == (hook.removeprefix("hook_"), {"layer": int(layer)})
    names = ours.origin.published.model, theirs.cfg.metadata.model_name
    assert len(set(map(canonical, names))) == 1


@pytest.mark.parametrize(
    ("kind", "name", "shape"),
    [
        ("res", "layer_20/width_16k/average_l0_71", [2304]),
        ("res", "embedding/width_4k/average_l0_6", [2304]),
        ("mlp", "layer_0/width_16k/average_l0_119", [2304]),
        ("att", "layer_0/width_16k/average_l0_104", [8, 256]),
    ],
)
def test_gemma_scope(kind, name, shape, tmp_path, from_pretrained):
    release = f"gemma-scope-2b-pt-{kind}"
    folder = published.gemma_scope(tmp_path / "google" / release / name, np.prod(shape))
    ours, theirs = Autoencoder.load(folder), from_pretrained(release, folder)
    assert_same_place(ours, theirs)
    assert_equal(ours, theirs, shape)


@pytest.mark.parametrize("has_config", [True, False])
@pytest.mark.parametrize(
    ("release", "kind", "module"),
    [
        ("res", "resid_post", "output"),
        ("mlp", "mlp_out", "post_feedforward_layernorm.output"),
        ("att", "attn_out", "self_attn.o_proj.input"),
    ],
)
def test_gemma_scope_2(release, kind, module, has_config, tmp_path, from_pretrained):
    folder = tmp_path / "google/gemma-scope-2-270m-pt" / kind / "layer_12_width_16k_l0_big"
    published.gemma_scope_2(folder, f"model.layers.12.{module}" if has_config else None)
    ours = Autoencoder.load(folder)
    theirs = from_pretrained(f"gemma-scope-2-270m-pt-{release}", folder)
    assert_same_place(ours, theirs)
    assert_equal(ours, theirs)


def test_a_constant_that_only_the_registry_has(tmp_path, from_pretrained):
    repo = tmp_path / "jbloom/Gemma-2b-Residual-Stream-SAEs"
    folder = repo / "gemma_2b_blocks.12.hook_resid_post_16384"
    published.saelens(folder, model_name="gemma-2b", normalize_activations=True)
    theirs = from_pretrained("gemma-2b-res-jb", folder)
    assert_equal(Autoencoder.load(folder), theirs)
    renamed = folder.rename(repo / "mine")
    assert_equal(Autoencoder.load(renamed, factor=0.21381938399317255), theirs)


def test_we_know_all_that_the_registry_adds_to_files_in_its_own_format():
    text = Path(sae_lens.__file__).with_name("pretrained_saes.yaml").read_text()
    releases = [
        r for r in yaml.load(text, yaml.CSafeLoader).values() if not r.get("conversion_func")
    ]
    factors, by_norm, centred = {}, set(), set()
    for release in releases:
        added = release.get("config_overrides") or {}
        factors |= {e["path"]: f for e in release["saes"] if (f := e.get("norm_scaling_factor"))}
        if normalised := added.pop("normalize_activations", None):
            assert normalised == "constant_norm_rescale"
            by_norm |= {entry["path"] for entry in release["saes"]}
        if loading := added.pop("model_from_pretrained_kwargs", None):
            assert loading == {"center_writing_weights": True}
            centred.add(release["repo_id"])
        assert added.keys() <= {"dataset_path"}
    assert factors == saelens.REGISTERED_FACTORS
    assert (by_norm, centred) == (saelens.REGISTERED_BY_NORM, saelens.REGISTERED_CENTRED)


@pytest.mark.parametrize("settings", [{"num_latents": 64}, {"activation": "groupmax"}])
def test_what_sparsify_writes(settings, tmp_path):
    config = sparsify.SparseCoderConfig(k=4, expansion_factor=2, **settings)
    theirs = randomised(sparsify.SparseCoder(24, config))
    theirs.save_to_disk(folder := tmp_path / "layers.3.mlp")
    ours, x = Autoencoder.load(folder), torch.randn(20, 24)
    assert (ours.site, ours.where) == ("mlp_out", {"layer": 3})
    output = theirs(x)
    h = torch.zeros(20, theirs.num_latents).scatter(1, output.latent_indices, output.latent_acts)
    np.testing.assert_allclose(ours.encode(x.numpy()), h, atol=1e-5)
    np.testing.assert_allclose(ours.reconstruct(x.numpy()), output.sae_out, atol=1e-5)


@pytest.fixture(scope="module")
def gpt2():
    """GPT-2 here with its raw weights, and in TransformerLens with processed ones."""
    from transformer_lens.model_bridge import TransformerBridge

    model = convert.load(decoders.released(decoders.GPT2))
    bridge = TransformerBridge.boot_transformers(decoders.GPT2, device="cpu")
    bridge.enable_compatibility_mode(disable_warnings=True)
    return model, bridge.requires_grad_(False)


@pytest.mark.parametrize("hook", ["blocks.8.hook_resid_pre", "blocks.5.attn.hook_z"])
def test_gpt2_with_raw_weights_equals_transformer_lens_with_processed_ones(gpt2, hook, tmp_path):
    model, bridge = gpt2
    steps = dict.fromkeys(["center_writing_weights", "fold_value_biases", "fold_ln"], True)
    metadata = {
        "hook_name": hook,
        "model_name": "gpt2-small",
        "model_from_pretrained_kwargs": steps,
    }
    reshaped = "hook_z" if hook.endswith("z") else "none"
    theirs = written(tmp_path / "a", width=768, metadata=metadata, reshape_activations=reshaped)
    prompts = llm_jax.encode(
        model, "When John and Mary went to the shops, John gave it to", bos=True
    )
    seen = {}

    def splice(x, hook):
        seen["h"] = theirs.encode(x)
        return theirs.decode(seen["h"])

    tokens = torch.tensor([list(prompts.texts[0].prompt)])
    spliced = bridge.run_with_hooks(tokens, fwd_hooks=[(hook, splice)])[0, -1].log_softmax(-1)

    ours = Autoencoder.load(tmp_path / "a", model)
    records = [iv.record(ours.site, name="x", **ours.where), "logits"]
    result = iv.sweep(model, prompts, ours.splice(model, position="all"), record=records)
    found, unedited = (
        torch.tensor(x.values.ravel()).log_softmax(-1)
        for x in (result.logits, result.baseline_logits)
    )
    np.testing.assert_allclose(ours.activations(result.baseline_x), seen["h"], atol=2e-4, rtol=1e-4)
    # Unedited, the two differ by 1e-4 in float32. Spliced, log-probabilities move by up to 37.
    np.testing.assert_allclose(found, spliced, atol=2e-4, rtol=1e-5)
    assert (found - unedited).abs().max() > 0.5

    # The same weights, read as if for raw activations, give other features.
    metadata.pop("model_from_pretrained_kwargs")
    written(tmp_path / "b", width=768, metadata=metadata, reshape_activations=reshaped)
    naive = Autoencoder.load(tmp_path / "b").activations(result.baseline_x)
    assert np.abs(naive.values - seen["h"].numpy()).max() > 0.1
