"""Laws of sweeps over prompts. Whole rows are the reference for packs."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import convert
import interventions as iv
import llm_jax
from interventions.running.packs.kernel import run_pack
from interventions.running.packs.reading import read_pack
from tests.decoders import random_ids, write_checkpoint

DIRECTION = np.linspace(-1, 1, 24)


def prompts(model, *lengths, seed=0):
    sizes = np.random.default_rng(len(lengths)).integers(1, 4, (2, len(lengths)))
    answer, foil = random_ids(*sizes[0], seed=8), random_ids(*sizes[1], seed=9)
    return llm_jax.encode(model, random_ids(*lengths, seed=seed), answer=answer, foil=foil)


def every_kind(donor):
    return [
        iv.zero("z", layer=iv.each, head=iv.each([0, 4]), position=-1),
        iv.mean("mlp_out", layer=iv.each([0, 2]), position=iv.each),
        iv.resample("k", layer=1, kv_head=1, position=slice(-2, None)),
        iv.patch("resid_pre", donor=donor, layer=iv.each, position=iv.each),
        iv.patch("resid_pre", donor=donor, layer=2, position=[0, 1], source_position=-1),
        iv.add("resid_mid", DIRECTION, strength=iv.each([1, -2]), layer=0),
        iv.project_out("resid_post", DIRECTION, layer=[1, 2]),
        iv.noise("v", sample=iv.each([0, 1]), position=1),
        iv.knock_out("pattern", layer=iv.each([0, 3]), position=-1, key=0),
        iv.patch("pattern", donor=donor, layer=1, head=2, position=-1),
        iv.patch("z", under=iv.patch("k", under=iv.zero("z", layer=iv.each([0, 1])), layer=2)),
        iv.compose(iv.apply("q", jnp.sin, layer=1), iv.restore("resid_pre", layer=3, position=0)),
    ]


def assert_same(ours, theirs, atol=2e-5):
    for name in ("logit_diff", "log_prob", "kl", "baseline_logit_diff"):
        np.testing.assert_allclose(ours[name], theirs[name], atol=atol, rtol=1e-5, err_msg=name)


@pytest.mark.parametrize(
    ("lengths", "devices", "lanes"), [((3, 9, 2, 6, 5), 4, 5), ((70, 33, 2, 4, 5), 1, None)]
)
@pytest.mark.slow
def test_packed_rows_equal_whole_rows(gemma, lengths, devices, lanes):
    data, donor = prompts(gemma, *lengths), prompts(gemma, *lengths, seed=1)
    edits = every_kind(donor)
    records = [iv.record("pattern", layer=3, head=0), iv.record("z", position="all", fn=jnp.max)]
    options = {"record": [*records, "logits"], "by_step": True}
    packed = iv.sweep(gemma, data, edits, devices=jax.devices()[:devices], lanes=lanes, **options)
    whole = iv.sweep(gemma, data, edits, pack=False, **options)
    xr.testing.assert_allclose(packed, whole, atol=1e-4)
    assert (packed.packed, whole.packed) == (1, 0)
    assert_same(packed, whole)
    assert (packed.kl.notnull() == packed.present).all()
    assert (packed.kl > 0).sum() > 0.6 * packed.present.sum()
    assert (packed.kl > 0).any("example").groupby("edit").any().all()


def test_a_batch_equals_each_prompt_alone(gemma):
    data = prompts(gemma, 3, 21, 1, 8)
    edit = iv.zero("z", layer=iv.each, head=2, position=[0, -1])
    together = iv.sweep(gemma, data, edit)
    assert_same(together, xr.concat([iv.sweep(gemma, data[i], edit) for i in range(4)], "example"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.slow
def test_null_edits_and_self_patches_change_nothing(gemma_folder, dtype, pack):
    model = convert.load(gemma_folder, dtype=dtype)
    data = prompts(model, 3, 9, 6)
    edits = [
        iv.add("resid_mid", DIRECTION, strength=0, layer=iv.each, position=iv.each),
        iv.patch("z", donor=data[:], layer=iv.each, head=iv.each),
        iv.compose(iv.add("q", np.zeros(8), layer=0), iv.restore("mlp_out", layer=iv.each)),
    ]
    result = iv.sweep(model, data, edits, pack=pack, lanes=7)
    for name in ("logit_diff", "kl"):
        assert ((result[name] == result[f"baseline_{name}"]) == result.present).all()


def test_no_edit_of_a_pattern_lets_a_token_see_padding_or_the_future(gemma):
    data, edit = prompts(gemma, 3, 20), iv.apply("pattern", lambda x: x + 0.1, layer=1)
    assert_same(iv.sweep(gemma, data, edit).isel(example=[0]), iv.sweep(gemma, data[0], edit))


def test_compilations_do_not_grow_with_pairs_or_cells(llama, compilations):
    def grid(count, layers):
        ids = random_ids(*[5, 5, 8, 8] * count)
        pairs = [llm_jax.Pair(*ids[i : i + 2], [5], [6]) for i in range(0, len(ids), 2)]
        llm_jax.patch(llama, pairs, "resid_mid", layer=iv.each(layers))

    grid(1, [2])
    assert len(compilations) == 2
    grid(150, range(4))
    assert len(compilations) == 2


def test_logits_are_built_only_where_they_are_scored(llama, monkeypatch):
    texts = []

    def spy(*arguments):
        texts.append(read_pack.lower(*arguments).as_text())
        return read_pack(*arguments)

    spy.eval_shape = read_pack.eval_shape
    monkeypatch.setattr("interventions.running.packs.worker.read_pack", spy)
    llm_jax.patch(llama, [llm_jax.Pair(*random_ids(17, 17), [5], [6])], layer=0)
    shapes = set(re.findall(r"tensor<([\dx]+)x300xf32>", texts[0]))
    assert shapes
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) == 64


def whole_output(output, example, unedited):
    return {"first": output.logits[0, 0]}


@pytest.mark.parametrize("pack", [True, False])
def test_long_answers_score_alike_a_few_positions_at_a_time(llama, pack):
    answers = [{(5, 6, 7), tuple(range(20, 33)), (8,)}, random_ids(2)[0]]
    data = llm_jax.encode(llama, random_ids(4, 7), answer=answers, foil=random_ids(1, 11, seed=1))
    options = {"pack": pack, "reference": [1, 0]}
    edit, whole = (
        iv.zero("z", layer=1, position=-1),
        dataclasses.replace(data.metrics, extra=whole_output),
    )
    ours, theirs = (iv.sweep(llama, data, edit, metrics=m, **options) for m in (None, whole))
    assert_same(ours, theirs, atol=1e-4)
    np.testing.assert_allclose(ours.kl_to_reference, theirs.kl_to_reference, atol=1e-5)


@pytest.mark.parametrize("pack", [True, False])
def test_the_logits_of_long_answers_take_bounded_memory_which_is_counted(tmp_path, pack):
    model = convert.outline(write_checkpoint(tmp_path, vocab_size=2**18))

    def needed(length, **extra):
        data = llm_jax.encode(
            model, [[3]], answer=random_ids(length), foil=random_ids(length, seed=1)
        )
        metrics = dataclasses.replace(data.metrics, **extra)
        cost = iv.estimate(model, data, iv.zero("z"), pack=pack, metrics=metrics)
        return cost.device_memory - cost.weights

    one_position = 4 * 2**18
    assert 8 * one_position < needed(50) < 1.2 * needed(10)
    assert needed(50, extra=whole_output) > 4 * 99 * one_position > needed(50)


def test_bfloat16_weights_are_widened_a_layer_at_a_time(tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 64, "hidden_size": 132, "intermediate_size": 512}
    model, scratch = convert.load(write_checkpoint(tmp_path, dtype="bfloat16", **sizes)), []

    def spy(*arguments):
        compiled = run_pack.lower(*arguments).compile()
        scratch.append(compiled.memory_analysis().temp_size_in_bytes)
        return compiled(*arguments[2:])

    monkeypatch.setattr("interventions.running.packs.worker.run_pack", spy)
    llm_jax.patch(model, [llm_jax.Pair(*random_ids(5, 5), [5], [6])], layer=63)
    assert scratch[0] < sum(weight.nbytes for weight in jax.tree.leaves(model)) / 2


def test_patching_an_embedding_with_the_same_token_computes_nothing(llama):
    clean, corrupt = [3, 4, 5, 6, 7], [9, 4, 5, 8, 7]
    run, donor = (
        llm_jax.encode(llama, [ids], answer=[[5]], foil=[[6]]) for ids in (corrupt, clean)
    )

    def patch(layer, position):
        return iv.patch("resid_pre", donor=donor, layer=layer, position=position)

    def flops(edit):
        return iv.estimate(llama, run, edit, compile=False).flops

    assert flops(patch(0, 1)) < flops(patch(0, 3)) < flops(patch([0, 1], 1))
    edit = patch(iv.each([0, 1, [0, 1]]), iv.each)
    assert_same(*(iv.sweep(llama, run, edit, pack=pack) for pack in (True, False)))
