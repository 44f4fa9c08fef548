import json
import pickle
import shutil
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import convert
import llm_jax
from convert import decoder_config, weights
from interventions import InputError, Tap
from llm_jax.batch import Text, batch
from tests import decoders
from tests.support import DATA


def sizes(layers, width, neurons, heads, kv_heads, **others):
    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    values = dict(zip(names, (layers, width, neurons, heads), strict=True))
    return values | {"num_key_value_heads": kv_heads, "head_dim": 128, **others}


GEMMA_27B = sizes(62, 5376, 21504, 32, 16, query_pre_attn_scalar=168, sliding_window=1024)
# With the published number of parameters, in billions.
RELEASED = [
    (70.55, {"model_type": "llama", **sizes(80, 8192, 28672, 64, 8, vocab_size=128256)}),
    (32.76, {"model_type": "qwen3", **sizes(64, 5120, 25600, 64, 8, vocab_size=151936)}),
    (27.23, {"model_type": "gemma2", **sizes(46, 4608, 36864, 32, 16, query_pre_attn_scalar=144)}),
    (27.01, {"model_type": "gemma3", "text_config": GEMMA_27B}),
    (1.56, {"model_type": "gpt2", "n_layer": 48, "n_embd": 1600, "n_head": 25}),
    (11.85, {"model_type": "gpt_neox", **sizes(36, 5120, 20480, 40, 40, vocab_size=50688)}),
]


@pytest.mark.parametrize(("billions", "values"), RELEASED)
def test_the_largest_configs_trace_without_allocating(billions, values):
    config = decoder_config.parse(values, "config.json", "bfloat16")
    shapes = {name: jax.ShapeDtypeStruct(s, jnp.bfloat16) for name, s in config.shapes().items()}
    assert round(sum(x.size for x in shapes.values()) / 1e9, 2) == billions

    def run(model, example):
        def layer(x, index):
            return model.step(x, example, index, Tap()), x

        x, stream = jax.lax.scan(layer, model.init(example), jnp.arange(model.num_steps))
        return stream, model.readout(x, example, Tap()).logits

    example = jax.tree.map(lambda x: x[0], batch([Text((1,) * 2000)], 2048))
    stream, logits = jax.eval_shape(run, llm_jax.Decoder(config, shapes), example)
    assert (stream.shape, logits.shape) == ((config.layers, 2048, config.width), (1, config.vocab))


def test_a_sparse_text_config_takes_gemma_3s_defaults():
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34}
    text |= {"sliding_window": 1024, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = decoder_config.parse({"model_type": "gemma3", "text_config": text}, "config.json")
    assert (config.vocab, config.heads, config.kv_heads, config.head_width) == (262208, 8, 4, 256)
    assert config.windows == ((1024,) * 5 + (0,)) * 5 + (1024,) * 4
    ropes = [(r.rope_type, r.rope_theta) for r in (config.rope, config.local_rope)]
    assert (ropes, config.rope.factor, config.tied) == (
        [("linear", 1e6), ("default", 1e4)],
        8,
        True,
    )


@pytest.mark.parametrize("to", ["orbax", "torch"])
@pytest.mark.parametrize("family", ["gemma3", "gpt2-variants", "neox"])
def test_a_round_trip_keeps_every_bit_and_the_tokenizer(family, to, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.huggingface._SHARD_BYTES", 20_000)
    source = decoders.write_checkpoint(tmp_path / "source", family, "bfloat16")
    model = convert.load(source)
    outline = convert.outline(source)
    assert jax.tree.map(np.shape, outline.weights) == jax.tree.map(np.shape, model.weights)
    assert model.weights["q"].dtype == jnp.bfloat16
    convert.save(model, tmp_path / "saved", to=to)
    ids = llm_jax.encode(model, "When John", chat=True).ids
    shutil.rmtree(source)
    back = convert.load(tmp_path / "saved")
    assert (back.config, weights.digest(back)) == (model.config, weights.digest(model))
    assert llm_jax.encode(back, "When John", chat=True).ids == ids


def test_a_format_1_decoder_opens():
    model = convert.load(DATA / "format-1" / "decoder")
    digest = "ebf0f1833a4d3c531abf2399481c6e40476669c66ba991d78101e5e454fc7b92"
    assert weights.digest(model) == digest
    assert llm_jax.encode(model, "When John").tokens(0) == ["<s>", "When", " John"]


def test_a_format_1_decoder_gains_no_fields_when_it_is_saved_again(tmp_path):
    convert.save(convert.load(DATA / "format-1" / "decoder"), tmp_path)
    old, new = (
        json.loads((folder / "scanlens.json").read_text())
        for folder in (DATA / "format-1" / "decoder", tmp_path)
    )
    assert new["sha256"] == old["sha256"]
    assert new["config"].keys() <= old["config"].keys()
    assert llm_jax.Config(**new["config"]) == llm_jax.Config(**old["config"])


def test_a_tensor_that_does_not_match_its_checksum_is_refused(tmp_path):
    shutil.copytree(DATA / "format-1" / "decoder", tmp_path, dirs_exist_ok=True)
    description = json.loads((tmp_path / "scanlens.json").read_text())
    description["sha256"]["model.layers.1.mlp.up_proj.weight"] = "0" * 64
    (tmp_path / "scanlens.json").write_text(json.dumps(description))
    with pytest.raises(InputError, match="does not match its checksum"):
        convert.load(tmp_path)


@pytest.fixture
def folder(tmp_path):
    return decoders.write_checkpoint(tmp_path)


def rewrite(folder, change):
    tensors = change(safetensors.numpy.load_file(folder / "model.safetensors"))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")


EMBEDDING = "model.embed_tokens.weight"


@pytest.mark.parametrize(
    "change",
    [
        lambda t: t | {"lm_head.weight": t[EMBEDDING], "model.rotary_emb.inv_freq": np.ones(4)},
        lambda t: {"lm_head.weight": t.pop(EMBEDDING)} | t,
        lambda t: {f"language_model.{name}": x for name, x in t.items()},
        lambda t: {name.replace("model.", "model.language_model."): x for name, x in t.items()},
    ],
)
def test_other_ways_of_storing_the_same_weights(folder, llama, change):
    rewrite(folder, change)
    assert weights.digest(convert.load(folder)) == weights.digest(llama)


MASK = np.tril(np.ones((1, 1, 8, 8), bool))


def as_gpt2_was_released(tensors):
    masks = {"h.0.attn.bias": MASK.astype("f4"), "h.1.attn.masked_bias": np.array(-1e4, "f4")}
    return {name.removeprefix("transformer."): x for name, x in tensors.items()} | masks


def as_pythia_was_released(tensors):
    buffers = {"bias": MASK.astype("u1"), "masked_bias": np.array(-np.inf, "f2")}
    buffers["rotary_emb.inv_freq"] = np.ones(2, "f2")
    return tensors | {f"gpt_neox.layers.0.attention.{name}": x for name, x in buffers.items()}


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt2", as_gpt2_was_released),
        ("gpt2", lambda t: t | {"transformer.h.3.attn.bias": MASK}),
        ("gpt2", lambda t: t | {"lm_head.weight": t["transformer.wte.weight"]}),
        ("neox", as_pythia_was_released),
        ("neox", lambda t: {"lm_head.weight": t.pop("embed_out.weight")} | t),
        ("neox-variants", lambda t: {n.removeprefix("gpt_neox."): x for n, x in t.items()}),
    ],
)
def test_other_ways_of_storing_gpt2_and_neox(tmp_path, family, change):
    expected = weights.digest(convert.load(decoders.write_checkpoint(tmp_path, family)))
    rewrite(tmp_path, change)
    assert weights.digest(convert.load(tmp_path)) == expected


def test_gpt2s_faulty_tensors_are_listed(tmp_path):
    def change(tensors):
        del tensors["transformer.h.2.attn.c_attn.bias"]
        fused = "transformer.h.0.attn.c_attn.weight"
        twice = {"wpe.weight": tensors["transformer.wpe.weight"]}
        return tensors | twice | {fused: tensors[fused].T.copy()}

    rewrite(decoders.write_checkpoint(tmp_path, "gpt2"), change)
    faults = r"(?s)c_attn.weight is \[72, 24\], not \[24, 72.*missing: \S+c_attn.bias.*unused: wpe"
    with pytest.raises(InputError, match=faults):
        convert.load(tmp_path)


def test_a_pickle_of_weights_that_names_code_is_refused(folder):
    (folder / "model.safetensors").unlink()
    with zipfile.ZipFile(folder / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"weight": print}, 2))
    with pytest.raises(InputError, match="print, which loading would run"):
        convert.load(folder)


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("gpt2", {"add_cross_attention": True}, "add_cross_attention"),
        ("gpt2", {"activation_function": "quick_gelu"}, r"'quick_gelu' \(activation_function"),
        ("gpt2", {"n_head": 5}, "does not divide among its 5 heads"),
        ("gpt2", {"n_head": 0}, "cannot be used"),
        ("gpt2", {"n_layer": 10**9}, "the limit is 1,024"),
        ("gpt2", {"is_causal": False}, "is_causal"),
        ("neox", {"rotary_pct": 0.25}, "rotary_pct.* 3 of a head's 12 channels"),
        ("neox", {"rotary_pct": 2}, "rotary_pct"),
        ("neox", {"head_dim": 8}, "head_dim = 8"),
        ("neox", {"hidden_act": "relu"}, "hidden_act"),
        ("neox", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
    ],
)
def test_a_variant_of_gpt2_or_neox_that_cannot_run_is_refused_by_its_key(family, change, message):
    with pytest.raises(InputError, match=message):
        decoder_config.parse(decoders.FAMILIES[family] | change, "config.json")


def test_a_tied_head_that_differs_is_kept(folder):
    rewrite(folder, lambda t: t | {"lm_head.weight": 2 * t[EMBEDDING]})
    stored = convert.load(folder).weights
    assert (stored["head"][...] == 2 * stored["embedding"][...]).all()


def test_every_faulty_tensor_is_listed(folder):
    def change(tensors):
        tensors["model.layers.4.mlp.up_proj.weight"] = tensors.pop(
            "model.layers.1.mlp.up_proj.weight"
        )
        return tensors | {"model.norm.weight": np.ones(3, "f4")}

    rewrite(folder, change)
    faults = r"(?s)misshapen: model.norm.*missing: model.layers.1.mlp.*unused: model.layers.4"
    with pytest.raises(InputError, match=faults):
        convert.load(folder)


@pytest.mark.parametrize(
    ("value", "dtype", "message"),
    [
        (np.float32("nan"), "float32", "not finite"),
        (np.int8(1), "float32", "model.norm.weight is I8"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused(folder, value, dtype, message):
    rewrite(folder, lambda t: t | {"model.norm.weight": np.full(24, value)})
    with pytest.raises(InputError, match=message):
        convert.load(folder, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "mixtral"}, r"is a mixtral model \(model_type\)"),
        ({"model_type": "gptj"}, "is a gptj model.*It runs: llama"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic RoPE"),
        ({"partial_rotary_factor": 0.5}, "a part of each head"),
        ({"quantization_config": {"bits": 4}}, "quantised"),
        ({"hidden_act": "relu"}, "activation 'relu'"),
        ({"use_bidirectional_attention": True}, "both directions"),
        ({"tie_word_embeddings": False}, "missing: lm_head.weight"),
        ({"hidden_size": "wide"}, "cannot be used"),
    ],
)
def test_an_architecture_that_cannot_run_is_refused(folder, change, message):
    values = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(values | change))
    with pytest.raises(InputError, match=message):
        convert.load(folder)


def test_float16_is_refused_for_gemma_3(tmp_path):
    with pytest.raises(InputError, match="overflow float16"):
        convert.load(decoders.write_checkpoint(tmp_path, "gemma3"), dtype="float16")


def test_a_missing_or_short_shard_is_named(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("convert.huggingface._SHARD_BYTES", 40_000)
    convert.save(llama, tmp_path, to="torch")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(InputError, match=f"{shard.name} is cut short"):
        convert.load(tmp_path)
    shard.unlink()
    with pytest.raises(InputError, match=rf"lacks 1 of its \d shards: {shard.name}"):
        convert.load(tmp_path)
