"""Several models in one call give what each gives alone."""

import functools
import shutil
import weakref

import jax
import numpy as np
import pytest
import xarray as xr

import analysis
import convert
import interventions as iv
import llm_jax
from interventions.extend import Deferred
from tests import decoders

TEXTS = ["When John gave", "Mary went to the"]
EDIT = iv.zero("mlp_out", layer=iv.each, position=-1)


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shallow")
    return convert.load(decoders.write_checkpoint(folder, num_hidden_layers=2))


@pytest.fixture(scope="module")
def prompts(llama):
    return llm_jax.encode(llama, TEXTS, answer=" to")


@pytest.fixture(scope="module")
def stranger(llama_folder, tmp_path_factory):
    """The same weights, with a tokenizer in which two words have changed places."""
    folder = shutil.copytree(llama_folder, tmp_path_factory.mktemp("stranger") / "model")
    ids = convert.load(folder).vocabulary.tokenizer.convert_tokens_to_ids(["ĠJohn", "Ġto"])
    text = (file := folder / "tokenizer.json").read_text()
    text = text.replace(f'"ĠJohn": {ids[0]}', f'"ĠJohn": {ids[1]}')
    file.write_text(text.replace(f'"Ġto": {ids[1]}', f'"Ġto": {ids[0]}'))
    return convert.load(folder)


def scaled(model, factor):
    return jax.tree.map(lambda weight: np.float32(factor) * np.asarray(weight), model)


def test_models_of_two_depths_line_up_by_layer(llama, shallow, prompts):
    models = {"shallow": shallow, "deep": llama}
    result = iv.sweep(models, prompts, EDIT)
    assert result.log_prob.dims == ("model", "example", "layer")
    assert result.present.all("example").values.tolist() == [[1, 1, 0, 0], [1, 1, 1, 1]]
    table, summary = iv.table(result), analysis.summarise(result).query("examples > 0")
    for label, model in models.items():
        alone = iv.sweep(model, prompts, EDIT)
        own = result.sel(model=label, layer=alone.layer).drop_vars(["model", "present"])
        xr.testing.assert_equal(own, alone)
        assert table[table.model == label].kl.tolist() == iv.table(alone).kl.tolist()
        assert summary[summary.model == label]["mean"].tolist() == (
            analysis.summarise(alone)["mean"].tolist()
        )

    listed = iv.sweep(models, prompts, [EDIT, iv.zero("mlp_out", layer=[0, 1], position=-1)])
    assert listed.layer.values.tolist() == [0, 1, "all", 2, 3, "0 1"]
    np.testing.assert_array_equal(listed.kl[..., [0, 1, 3, 4]], result.kl)
    cost = iv.estimate(models, prompts, EDIT, compile=False)
    assert (cost.examples, cost.conditions, cost.rows) == (2, 6, 16)


def test_checkpoints_load_one_at_a_time_and_share_a_program(
    llama, llama_folder, prompts, tmp_path, compilations
):
    alive = []

    def load(factor):
        assert not any(weight() is not None for weight in alive)
        model = scaled(convert.load(shutil.copytree(llama_folder, tmp_path / str(factor))), factor)
        alive.append(weakref.ref(jax.tree.leaves(model)[0]))
        compiled_before.append(len(compilations))
        return model

    compiled_before, seen = [], []
    loaders = {factor: functools.partial(load, factor) for factor in (1, 2)}
    result = iv.sweep(loaders, prompts, EDIT, progress=lambda *work: seen.append(work))
    assert len(compilations) == compiled_before[1]
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1]
    alone = iv.sweep(scaled(llama, 2), prompts, EDIT)
    np.testing.assert_array_equal(result.kl.sel(model=2), alone.kl)


def test_a_folder_resumes_opens_and_merges(llama, shallow, prompts, tmp_path):
    def interrupt():
        raise KeyboardInterrupt

    def sweep(models, out="out", **options):
        record = iv.record("mlp_post", position="prompt")
        return iv.sweep(models, prompts[[0, 0]], EDIT, record=record, out=tmp_path / out, **options)

    with pytest.raises(KeyboardInterrupt):
        sweep({"a/b": llama, "..": interrupt})
    assert iv.open_results(tmp_path / "out").done.all(["example", "layer"]).values.tolist() == [
        1,
        0,
    ]
    written = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("0*.safetensors")}
    models = {"..": shallow, "a/b": llama}
    result = sweep(models)
    assert {path: path.stat().st_mtime_ns for path in written} == written
    assert "chunks" in result.mlp_post.encoding
    record = iv.record("mlp_post", position="prompt")
    in_memory = iv.sweep(models, prompts[[0, 0]], EDIT, record=record)
    xr.testing.assert_equal(result.mlp_post[0, 1, [3, 1]], in_memory.mlp_post[0, 1, [3, 1]])
    xr.testing.assert_equal(iv.open_results(tmp_path / "out"), in_memory)
    for number in range(2):
        sweep(models, str(number), shard=(number, 2))
    merged = iv.merge([tmp_path / "0", tmp_path / "1"], tmp_path / "merged")
    xr.testing.assert_allclose(merged, in_memory, atol=1e-5)

    with pytest.raises(iv.InputError, match="also holds the model 'a/b'"):
        sweep({"..": shallow})
    with pytest.raises(iv.InputError, match=r"Model 'a/b'.*differs in weights"):
        sweep({"new": llama, **models, "a/b": scaled(llama, 2)})
    xr.testing.assert_equal(iv.open_results(tmp_path / "out"), in_memory)


def test_tokens_never_pass_from_one_tokenizer_to_another(llama, stranger, prompts):
    for models in (stranger, [llama, stranger]):
        with pytest.raises(iv.InputError, match="' John' there, and ' to' to this model"):
            iv.sweep(models, prompts, EDIT)
    with pytest.raises(iv.InputError, match="Model 1: prompts holds token"):
        llm_jax.generate([llama, stranger], prompts.ids)
    encode = functools.partial(llm_jax.encode, prompts=TEXTS, answer=" to")
    result = iv.sweep([llama, stranger], encode, EDIT)
    np.testing.assert_array_equal(result.kl[1], iv.sweep(stranger, encode(stranger), EDIT).kl)
    assert (result.kl[0] != result.kl[1]).all()


def test_every_model_is_checked_before_the_first_is_loaded(llama, shallow, prompts, tmp_path):
    never = functools.partial(pytest.fail, "It was loaded.")
    models = {"deep": Deferred(never, lambda: llama), "shallow": Deferred(never, lambda: shallow)}
    with pytest.raises(iv.InputError, match="Model 'shallow': layer=3 is out of range"):
        iv.sweep(models, prompts, iv.zero("z", layer=3), out=tmp_path / "out")
    with pytest.raises(iv.InputError, match="differ in their examples: 2 against 1"):
        iv.lens(models, lambda model: prompts[: model.config.layers // 2])
    assert not (tmp_path / "out").exists()


def test_a_training_run_is_labelled_by_its_steps():
    assert list(convert.load_each("bundled:small-hrm")) == [2000, 4000, 6000]
    with pytest.raises(iv.InputError, match="not a training run"):
        convert.load_each("bundled")


@pytest.mark.slow
@pytest.mark.parametrize(
    "call",
    [
        lambda models, data: iv.attribute(models, data, EDIT),
        lambda models, data: iv.lens(models, data, position=-1, top=2),
        lambda models, data: llm_jax.generate(models, TEXTS, EDIT, max_tokens=3),
        lambda models, data: llm_jax.patch(models, [llm_jax.Pair("to John", "to Mary", " a")]),
    ],
    ids=["attribute", "lens", "generate", "patch"],
)
def test_the_other_calls_take_several_models(llama, shallow, prompts, call):
    result, alone = call([llama, shallow], prompts), call(shallow, prompts)
    own = result.isel(model=1, drop=True).sel({axis: alone[axis] for axis in alone.indexes})
    for name in alone.data_vars:
        np.testing.assert_array_equal(own[name], alone[name])
