"""Decoders on split weights, with fused attention, and resumed."""

import json

import jax
import pytest
import xarray as xr

import convert
import interventions as iv
import llm_jax
from benchmarks.shapes import SHAPES
from convert import weights
from interventions.devices import meshes
from interventions.running.packs import worker as packed
from interventions.store import journal
from tests import decoders
from tests.support import Stop, collectives, stop_after

IDS = decoders.random_ids(5, 7, 6)
HEADS = iv.resample("z", layer=iv.each, head=iv.each, position=-1)


def prompts(model, ids=IDS):
    return llm_jax.encode(model, ids, answer=[[3]] * len(ids), foil=[[4]] * len(ids))


@pytest.fixture(scope="module")
def split(gemma_folder):
    # Neither its six heads nor its two KV heads divide by four.
    return convert.load(gemma_folder, mesh="1x4")


@pytest.mark.parametrize(
    "run",
    [
        lambda m: iv.sweep(m, prompts(m), HEADS),
        lambda m: iv.sweep(
            m, prompts(m), [iv.zero("pattern", head=1), iv.mean("z")], record="k", pack=False
        ),
        lambda m: iv.attribute(m, prompts(m), iv.zero("mlp_post", layer=iv.each)),
        lambda m: llm_jax.generate(m, IDS, iv.zero("z", layer=1), max_tokens=3)[["log_probs"]],
    ],
    ids=["packed", "whole", "attribution", "generation"],
)
@pytest.mark.slow
def test_split_weights_give_the_same_results(run, gemma, split):
    ours = run(split)
    assert ours.mesh == "1x4"
    xr.testing.assert_allclose(ours, run(gemma), atol=1e-4)


@pytest.mark.parametrize("to", ["orbax", "torch"])
def test_each_device_loads_only_its_part(to, tmp_path, monkeypatch):
    whole = convert.load(decoders.write_checkpoint(tmp_path / "own", "qwen2", "bfloat16"))
    convert.save(whole, tmp_path / "saved", to=to)
    model = convert.load(tmp_path / "saved", mesh=(2, 2))
    assert [s.data.shape for s in model.weights["up"][...].addressable_shards] == [(4, 20, 24)] * 4
    monkeypatch.setattr("interventions.store.trees._BYTES_AT_ONCE", 3000)
    assert weights.digest(model) == weights.digest(jax.device_get(whole))


def test_the_mesh_follows_from_the_size_of_the_model_and_of_a_device(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["Gemma-3-27B"]))

    def mesh(gb, **options):
        model = convert.outline(tmp_path, memory=gb * 10**9, **options)
        return meshes.mesh_for(model, None).devices.shape

    assert [mesh(141), mesh(80), mesh(32), mesh(16)] == [(4,), (2, 2), (1, 4), (1, 4)]
    with pytest.raises(iv.InputError, match=r"13\.5 GB a device, and each has 12\.0"):
        mesh(12)
    with pytest.raises(iv.InputError, match=r"needs 6 devices, and there are 4.*4x1, 2x2, 1x4"):
        mesh(80, mesh="2x3")
    with pytest.raises(iv.InputError, match="none of their sizes divides by 3"):
        convert.load("bundled:small-gru", mesh="1x3", devices=jax.devices()[:3])
    with pytest.raises(iv.InputError, match="A mesh is like 2x4"):
        mesh(80, mesh="eight")


def test_only_split_weights_need_collectives(gemma, split, monkeypatch):
    programs = []

    def spy(program):
        def call(*arguments):
            programs.append(program.lower(*arguments).compile().as_text())
            return program(*arguments)

        call.eval_shape = program.eval_shape
        return call

    monkeypatch.setattr(packed, "run_pack", spy(packed.run_pack))
    monkeypatch.setattr(packed, "read_pack", spy(packed.read_pack))
    iv.sweep(gemma, prompts(gemma), HEADS)
    assert not collectives("".join(programs))
    iv.sweep(split, prompts(split), HEADS)
    assert collectives(programs[-1])


@pytest.mark.parametrize("method", ["patch", "generate"])
def test_decoder_sweeps_resume(method, gemma, tmp_path, monkeypatch):
    def run(**options):
        if method == "generate":
            edit = iv.zero("z", layer=iv.each)
            return llm_jax.generate(
                gemma, IDS, edit, max_tokens=3, temperature=1, lanes=1, **options
            )
        ids = decoders.random_ids(*[5, 7] * 6)
        donor = prompts(gemma, decoders.random_ids(*[5, 7] * 6, seed=1))
        edit = iv.patch("resid_pre", donor=donor, layer=iv.each, position=iv.each)
        return iv.sweep(gemma, prompts(gemma, ids), edit, reference=donor, **options)

    monkeypatch.setattr("interventions.devices.sizing._TOKENS_ON_CPU", (32, 64))
    monkeypatch.setattr("interventions.devices.sizing._SEQUENCES_IN_A_PACK", 8)
    monkeypatch.setattr(journal, "_SHORTEST_WAIT", 0)
    with pytest.raises(Stop):
        run(out=tmp_path, progress=stop_after(2))
    assert 0 < iv.open_results(tmp_path).done.mean() < 1
    xr.testing.assert_identical(run(out=tmp_path), run())
