"""Published folders: where their hooks lead, what is refused, our file for them, and the hub."""

import hashlib
import http.server
import json
import re
import shutil
import threading
import urllib.parse

import numpy as np
import pytest
import safetensors

import analysis
import convert
import interventions as iv
from analysis import Autoencoder
from analysis.published import models
from tests import decoders
from tests.analysis import published
from tests.analysis.published import gemma_scope, gemma_scope_2, saelens, sparsify
from tests.convert import test_hub
from tests.support import DATA

X = np.random.default_rng(0).normal(1, 2, (5, 24)).astype(np.float32)
CENTRED = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}


@pytest.mark.parametrize(
    ("hook", "model", "site"),
    [
        ("blocks.3.hook_resid_mid", None, "resid_mid"),
        ("blocks.3.hook_mlp_out", "gemma-2-2b", "mlp_out"),
        ("blocks.3.mlp.hook_post", None, "mlp_post"),
        ("transformer.h.3", "gpt2", "resid_post"),
        ("gpt_neox.layers.3.attention", "EleutherAI/pythia-70m", "attn_out"),
        ("model.layers.3.mlp", "gemma-2b", "mlp_out"),
        ("model.layers.3.mlp", "google/gemma-2-2b", "mlp_raw"),
        ("model.language_model.layers.3.self_attn", "google/gemma-3-4b-pt", "attn_raw"),
    ],
)
def test_hooks_and_modules_lead_to_our_sites(hook, model, site, tmp_path):
    sae = Autoencoder.load(saelens(tmp_path, hook, model_name=model))
    assert (sae.site, sae.where) == (site, {"layer": 3})


@pytest.mark.parametrize(
    ("settings", "centred"),
    [
        ({"model_name": "gpt2-small", **CENTRED}, True),
        ({"model_name": "gemma-2-2b", **CENTRED}, False),
        ({"model_name": "gpt2-small", "hook": "blocks.1.mlp.hook_post", **CENTRED}, False),
        ({"model_name": "gpt2-small", "hook": None, "hook_point": "blocks.1.hook_resid_pre"}, True),
        ({"model_name": "pythia-70m", "sae_lens_training_version": "3.9.0"}, True),
        ({"model_name": "pythia-70m", "sae_lens_training_version": "3.19.2"}, False),
        ({"model_name": "pythia-70m-deduped", "sae_lens_training_version": None}, False),
    ],
)
def test_it_centres_where_transformer_lens_did(settings, centred, tmp_path):
    w, folder = published.tensors(24), saelens(tmp_path, **settings)
    for wanted, options in ((centred, {}), (not centred, {"centred": not centred})):
        sae, mean = Autoencoder.load(folder, **options), wanted * X.mean(1, keepdims=True)
        h = np.maximum((X - mean - w["b_dec"]) @ w["W_enc"] + w["b_enc"], 0)
        np.testing.assert_allclose(sae.encode(X), h, atol=1e-5)
        np.testing.assert_allclose(
            sae.reconstruct(X), h @ w["W_dec"] + w["b_dec"] + mean, atol=1e-5
        )
        if wanted:
            with pytest.raises(iv.InputError, match=r"decode\(h, x\)"):
                sae.decode(h)


def with_tensors(**changes):
    return lambda folder: saelens(folder, weights=published.tensors(24) | changes)


def with_file(name, content):
    def write(folder):
        (saelens(folder) / name).write_bytes(content)
        return folder

    return write


FOLDED = {"model_name": "gpt2", "model_from_pretrained_kwargs": {"fold_value_biases": True}}
REFUSED = {
    "is a transcoder.*Only autoencoders": [
        lambda at: saelens(at, architecture="jumprelu_transcoder"),
        lambda at: saelens(at, hook_name_out="blocks.1.hook_mlp_out"),
        lambda at: sparsify(at / "layers.1.mlp", skip_connection=True),
        lambda at: sparsify(at / "layers.1.mlp", transcode=True),
        lambda at: gemma_scope(at / "gemma-scope-2b-pt-transcoders/layer_1/width_16k/average_l0_9"),
        lambda at: gemma_scope_2(at, "model.layers.1.mlp.input", type="transcoder"),
        lambda at: gemma_scope_2(at / "transcoder_all/layer_1_width_16k_l0_big"),
    ],
    "is a crosscoder": [
        lambda at: gemma_scope_2(at, "model.layers.{1,2}.output", type="crosscoder")
    ],
    "architecture is (matching_pursuit|standard with tanh-relu). Use one of": [
        lambda at: saelens(at, architecture="matching_pursuit"),
        lambda at: saelens(at, activation_fn_str="tanh-relu"),
    ],
    "is signed": [lambda at: sparsify(at / "layers.1", signed=True)],
    "gives no k": [lambda at: saelens(at, architecture="topk")],
    "k = 99 does not suit 32": [lambda at: sparsify(at / "layers.1", k=99)],
    "by covariance_whitening": [
        lambda at: saelens(at, normalize_activations="covariance_whitening")
    ],
    "constant that is not in its files.*factor=": [
        lambda at: saelens(at, normalize_activations="expected_average_only_in")
    ],
    "without the values' bias.*model=": [lambda at: saelens(at, "blocks.1.attn.hook_z", **FOLDED)],
    "'blocks.1.ln2.hook_normalized', which is none of our sites": [
        lambda at: saelens(at, "blocks.1.ln2.hook_normalized")
    ],
    "before positions are added": [lambda at: saelens(at, "hook_embed", model_name="gpt2")],
    "d_in = 'many'": [lambda at: saelens(at, d_in="many")],
    r"W_enc has shape \(24, 32\), not \(25, 32\)": [lambda at: saelens(at, d_in=25)],
    "lacks b_gate.*b_enc would go unused": [lambda at: saelens(at, architecture="gated")],
    "scaling_factor would go unused": [with_tensors(scaling_factor=np.full(32, 2.0))],
    "b_dec holds NaN": [with_tensors(b_dec=np.full(24, np.nan))],
    "b_dec is not a tensor of floats": [with_tensors(b_dec=np.zeros(24, np.int8))],
    "cfg.json is not valid JSON": [with_file("cfg.json", b'{"d_in": 2')],
    "cut short or damaged.*git lfs pull": [
        with_file("sae_weights.safetensors", b"version https://git-lfs.github.com/spec/v1"),
        lambda at: published.write(at, "params.npz", {"W_enc": np.array([print], object)}),
    ],
    "is a PyTorch pickle": [lambda at: with_file("sae.pt", b"")(at) / "sae.pt"],
    "not the cfg.json": [lambda at: published.write(at, "sae.safetensors", published.tensors(24))],
    "Name one in its path: layers.1": [lambda at: sparsify(at / "layers.1").parent],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_cannot_be_reproduced_is_refused_with_its_cause(message, tmp_path):
    for number, write in enumerate(REFUSED[message]):
        with pytest.raises(iv.InputError, match=f"(?s)^Cannot load .*{message}"):
            Autoencoder.load(write(tmp_path / str(number)))


def test_the_name_of_a_release_is_not_a_place_to_load_from():
    with pytest.raises(iv.InputError, match=r"no file gpt2-small-res-jb\. .*repository on the hub"):
        Autoencoder.load("gpt2-small-res-jb")


def test_another_model_site_or_width_is_refused_by_name(llama, gemma, trained, tmp_path):
    def load(*arguments, **settings):
        return Autoencoder.load(saelens(tmp_path, *arguments, **settings))

    sae = load()
    refusals = {
        "another model: gpt2-small, not one of the family llama": (
            load(model_name="gpt2-small"),
            {},
        ),
        "for resid_post, layer 1, not for mlp_out, layer 1": (sae, {"site": "mlp_out"}),
        "for resid_post, layer 1, not for resid_post, layer 2": (sae, {"layer": 2}),
        "not for resid_post, layer each": (sae, {"layer": iv.each}),
        "a width of 30. Here resid_post has 24": (load(width=30), {}),
        "a width of 24. Here z has 48": (load("blocks.1.attn.hook_z"), {}),
        "layer 7 .* has 4 layers": (load("blocks.7.hook_resid_post"), {}),
        "a model with LayerNorm, unlike this one": (load(**CENTRED), {}),
        "write features=": (sae, {"site": 3}),
    }
    for message, (wrong, where) in refusals.items():
        with pytest.raises(iv.InputError, match=message):
            wrong.remove(llama, features=0, **where)
    with pytest.raises(iv.InputError, match="another model: a language model"):
        sae.splice(trained)
    with pytest.raises(iv.InputError, match=r"reads 24 values of resid_post.*\(2, 12\)"):
        sae.encode(np.zeros((2, 12)))
    with pytest.raises(iv.InputError, match="another model"):
        sae.origin.require(analysis.Origin(), "It")

    # Without the model's name, a module's output could be either side of Gemma's norm.
    folder = sparsify(tmp_path / "run/layers.1.mlp")
    with pytest.raises(iv.InputError, match=r"without a norm after.*model="):
        Autoencoder.load(folder).splice(gemma)
    tied = Autoencoder.load(folder, gemma)
    assert tied.place(gemma) == ("mlp_raw", {"layer": 1, "position": "after_first"})
    with pytest.raises(iv.InputError, match="another model"):
        Autoencoder.load(saelens(tmp_path), gemma).splice(llama)


def test_models_of_one_shape_are_told_apart_by_their_names(tmp_path):
    home = tmp_path / "models--EleutherAI--pythia-70m"
    (home / "snapshots").mkdir(parents=True)
    (home / "refs").mkdir()
    last = decoders.write_checkpoint(home / "snapshots/aa", "neox")
    (home / "refs/main").write_text("aa")
    (home / "refs/step8").write_text("bb")
    early, copy = (
        shutil.copytree(last, to) for to in (home / "snapshots/bb", tmp_path / "pythia-70m")
    )
    last, early, copy = map(convert.load, (last, early, copy))
    plain, deduped = (
        Autoencoder.load(saelens(tmp_path / "sae", model_name=name))
        for name in ("pythia-70m", "pythia-70m-deduped")
    )
    for model in (last, copy):
        plain.splice(model)
        with pytest.raises(iv.InputError, match=r"pythia-70m-deduped, not \S*pythia-70m\. "):
            deduped.splice(model)
    with pytest.raises(iv.InputError, match=r"not EleutherAI/pythia-70m@step8.*transferred_to"):
        plain.splice(early)
    assert deduped.transferred_to(last).splice(last).name == "reconstruct"


def test_the_names_of_one_model_agree():
    for spellings in (
        ("gpt2-small", "openai-community/gpt2", "gpt2@main"),
        ("google/gemma-3-270m-pt", "google/gemma-3-270m", "gemma-v3-270m-pt"),
        ("meta-llama/Meta-Llama-3.1-8B", "meta-llama/Llama-3.1-8B"),
    ):
        assert len(set(map(models.canonical, spellings))) == 1


def test_a_folder_that_does_not_say_its_site_is_told_it(gemma, tmp_path):
    folder = gemma_scope(tmp_path / "layer_2/width_16k/average_l0_9")
    with pytest.raises(iv.InputError, match="do not say which site"):
        Autoencoder.load(folder).splice(gemma, "resid_post")
    sae = Autoencoder.load(folder / "params.npz", gemma, site="mlp_out")
    assert (sae.site, sae.where) == ("mlp_out", {"layer": 2})
    with pytest.raises(iv.InputError, match="made for layer 2, not 3"):
        Autoencoder.load(folder, layer=3)


def test_it_is_saved_as_format_2_and_our_own_still_as_format_1(tmp_path):
    def version(sae, name):
        sae.save(tmp_path / name)
        with safetensors.safe_open(tmp_path / name, "numpy") as file:
            return json.loads(file.metadata()["scanlens"])["format_version"]

    model = convert.load(decoders.write_checkpoint(tmp_path / "model", "gpt2"))
    folders = [
        saelens(tmp_path / "a", normalize_activations="constant_norm_rescale", **CENTRED),
        saelens(tmp_path / "b", "blocks.1.attn.hook_z", **FOLDED),
        sparsify(tmp_path / "h.1", activation="groupmax"),
        gemma_scope_2(tmp_path / "d", "model.layers.1.output", model_name=None),
    ]
    for number, folder in enumerate(folders):
        sae = Autoencoder.load(folder, model)
        assert version(sae, f"{number}.safetensors") == 2
        again = Autoencoder.load(tmp_path / f"{number}.safetensors")
        assert (again.origin, repr(again)) == (sae.origin, repr(sae))
        np.testing.assert_array_equal(again.reconstruct(X), sae.reconstruct(X))
    own = Autoencoder.load(DATA / "format-1/autoencoder.safetensors")
    # This is also the name of sparsify's weights.
    assert version(own, "sae.safetensors") == 1
    assert Autoencoder.load(tmp_path / "sae.safetensors").origin == own.origin


class Hub(test_hub.Hub):
    """Serves the folders under `server.root` as repositories, each with one commit."""

    def do_GET(self):
        request = test_hub.REQUEST.match(urllib.parse.unquote(self.path))
        if not request or not (folder := self.server.root / request["repo"]).is_dir():
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        paths = (path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        commit = test_hub.commit_of(folder)
        if request["kind"] == "tree":
            tree = [{"type": "file", "path": n, "size": len(b), "oid": n} for n, b in files.items()]
            return self.reply(200, json.dumps(tree).encode(), {})
        if request["kind"] != "resolve":
            info = {"id": request["repo"], "sha": commit}
            info["siblings"] = [{"rfilename": name} for name in files]
            return self.reply(200, json.dumps(info).encode(), {})
        self.server.asked.add(request["file"])
        body = files[request["file"]]
        return self.reply(
            200, body, {"ETag": hashlib.sha1(body).hexdigest(), "X-Repo-Commit": commit}
        )

    do_HEAD = do_GET


LOAD = """
import sys
sys.modules["torch"] = None
import analysis, interventions
for source in sys.argv[1:]:
    try:
        print(analysis.Autoencoder.load(source))
    except interventions.InputError as error:
        print(error)
"""


@pytest.mark.slow
def test_from_the_hub_only_the_needed_files_are_fetched_and_then_cached(tmp_path, monkeypatch):
    pattern = test_hub.REQUEST.pattern.replace(r"lab/\w+", r"lab/[\w-]+")
    monkeypatch.setattr(test_hub, "REQUEST", re.compile(pattern))
    lab = tmp_path / "hub/lab"
    for name in ("mlp:v1", "other"):
        (saelens(lab / "lens" / name) / "sparsity.safetensors").write_text("not read")
    saelens(lab / "lens/coder", architecture="transcoder")
    sparsify(lab / "run/layers.2", model="EleutherAI/pythia-70m")
    gemma_scope(lab / "gemma-scope-2b-pt-att/layer_3/width_16k/average_l0_71")
    second = gemma_scope_2(lab / "second/resid_post/layer_1", "model.layers.1.output")
    (second / "examples.safetensors").write_text("not read")
    loads = {
        "lab/lens:mlp:v1": "SAELens autoencoder of resid_post, layer 1: 32 features, ReLU",
        "lab/run/layers.2": "sparsify autoencoder of resid_post, layer 2 in EleutherAI/pythia-70m",
        "lab/gemma-scope-2b-pt-att@main:layer_3/width_16k/average_l0_71": "z, layer 3 in google/",
        "lab/second:resid_post/layer_1/params.safetensors": "Scope 2 autoencoder of resid_post",
    }
    refusals = {
        "lab/lens:coder": "is a transcoder",
        "lab/lens": "Name one after a colon: coder, mlp:v1, other.",
        "lab/lens:othr": "Name one after a colon: other, ",
        "lab/typo:a": "neither a path here nor a repository",
    }

    def check(expected):
        lines = test_hub.run_against(server, tmp_path, LOAD, *expected).stdout.splitlines()
        for line, wanted in zip(lines, expected.values(), strict=True):
            assert wanted in line

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.root, server.asked = tmp_path / "hub", set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        check(loads | refusals)
        server.shutdown()
    assert server.asked == {
        *("mlp:v1/cfg.json", "mlp:v1/sae_weights.safetensors", "coder/cfg.json"),
        *("config.json", "layers.2/cfg.json", "layers.2/sae.safetensors"),
        "layer_3/width_16k/average_l0_71/params.npz",
        *("resid_post/layer_1/config.json", "resid_post/layer_1/params.safetensors"),
    }
    check(loads | {"lab/lens:other": "Could not get lab/lens"})
