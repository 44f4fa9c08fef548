"""`verify` passes a sound port in every type, and fails one with a planted fault."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

import convert
from experiments import cli
from llm_jax.config import Rope
from tests.decoders import GPT2, PYTHIA, large_biases, released, write_checkpoint
from tests.support import DATA

torch = pytest.importorskip("torch")
DTYPES = ["float32", "bfloat16", "float16"]


@pytest.fixture(scope="module")
def neox_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("neox"), "neox")


def failures(monkeypatch, source, dtype, fault, **options):
    """Returns the rows that fail once `fault` has changed the port."""
    model = convert.load(source, dtype=dtype)
    fault(model)
    monkeypatch.setattr("convert.parity.load", lambda *_, **__: model)
    return list(convert.verify(source, dtype=dtype, **options).query("not ok").index)


def setting(**changes):
    def fault(model):
        model.config = model.config.model_copy(update=changes)

    return fault


def weight(name, change, layer=...):
    def fault(model):
        stack = np.array(model.weights[name][...])
        stack[layer] = change(stack[layer])
        model.weights[name] = nnx.Param(stack)

    return fault


def swap_heads(matrix):
    return np.roll(matrix, 12, axis=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("fault", "rows"),
    [
        pytest.param(lambda model: None, [], id="none"),
        pytest.param(weight("v", swap_heads, 2), ["2"], id="swapped heads"),
        pytest.param(weight("o", np.transpose, 1), ["1"], id="a transposed square matrix"),
        pytest.param(weight("down_bias", np.zeros_like, 0), ["0"], id="a dropped bias"),
        pytest.param(weight("final_norm_bias", np.zeros_like), ["logits"], id="the last bias"),
        pytest.param(weight("embedding", lambda x: 1.01 * x), ["embedding"], id="a scale"),
    ],
)
def test_a_wrong_weight_fails_where_it_is_used(neox_folder, monkeypatch, dtype, fault, rows):
    assert failures(monkeypatch, neox_folder, dtype, fault) == rows


@pytest.mark.parametrize(
    ("changes", "dtype"),
    [
        # The first three are smaller than the rounding of 16 bits.
        ({"activation": "gelu_tanh"}, "float32"),
        ({"norm_eps": 1.1e-3}, "float32"),
        ({"rope": Rope(rope_theta=50.1)}, "float32"),
        ({"norm_eps": 1e-5}, "float16"),
        ({"norm_eps": 1e-2}, "bfloat16"),
        ({"activation": "silu"}, "bfloat16"),
        ({"parallel": False}, "bfloat16"),
        ({"rotary_width": None}, "float16"),
    ],
    ids=str,
)
def test_a_wrong_setting_fails_at_the_first_layer(neox_folder, monkeypatch, changes, dtype):
    assert failures(monkeypatch, neox_folder, dtype, setting(**changes))[0] == "0"


def test_a_wrong_window_fails_in_its_own_layer(gemma_folder, tmp_path, monkeypatch):
    convert.save(convert.load(gemma_folder), tmp_path / "ours")
    assert convert.verify(tmp_path / "ours").ok.all()
    assert failures(monkeypatch, gemma_folder, "float32", setting(windows=(4, 0, 5, 0))) == ["2"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_layer_that_amplifies_rounding_passes(tmp_path, dtype):
    gaps = convert.verify(large_biases(tmp_path), dtype=dtype)
    assert gaps.ok.all()
    assert 1e-4 < gaps.relative["0"] < 0.02


def test_scores_that_are_rounded_to_16_bits_fail(tmp_path, monkeypatch):
    from convert import decoder_parity

    einsum = jnp.einsum

    def narrow(formula, *operands, **options):
        product = einsum(formula, *operands, **options)
        return jax.lax.reduce_precision(product, 8, 7) if formula.endswith("kgqt") else product

    monkeypatch.setattr(jnp, "einsum", narrow)
    decoder_parity._from_their_stream.clear_cache()
    gaps = convert.verify(large_biases(tmp_path), dtype="bfloat16")
    decoder_parity._from_their_stream.clear_cache()
    assert list(gaps.query("not ok").index) == ["0"]


def test_the_float64_reference_equals_a_model_that_was_widened_whole(tmp_path):
    import transformers

    from convert import transformers_reference

    # GPT-2 is the family that transformers runs in float64 throughout.
    ids = np.arange(20)
    rounded, exact = transformers_reference.run(
        write_checkpoint(tmp_path, "gpt2"), "float32", ids, 4
    )
    wide = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float64)
    with torch.no_grad():
        output = wide.transformer.h[2](torch.tensor(rounded.stream[4])[None])[0]
    np.testing.assert_allclose(exact.stream[5], output, atol=1e-13, rtol=0)
    assert np.abs(rounded.stream[5] - exact.stream[5]).max() > 1e-8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_reasoner_passes_until_two_heads_are_swapped(monkeypatch, dtype):
    def fault(model):
        out = model.L.blocks.attention.out
        out[...] = np.roll(out[...], model.config.head_width, axis=-2)

    gaps = convert.verify(DATA / "hrm-rope", steps=2, dtype=dtype)
    assert gaps.ok.all()
    assert (gaps.z_H > 1e-3).all() == (dtype == "bfloat16")
    assert failures(monkeypatch, DATA / "hrm-rope", dtype, fault, steps=2) == [0, 1]


def test_the_command_checks_the_type_that_it_is_given(tmp_path, capsys):
    tensors = safetensors.numpy.load_file(write_checkpoint(tmp_path, "neox") / "model.safetensors")
    for layer in (1, 2):
        tensors[f"gpt_neox.layers.{layer}.mlp.dense_4h_to_h.bias"][0] = 40_000
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    assert cli.main(["verify", str(tmp_path), "--dtype", "bfloat16"]) == 0
    assert "Rounding to bfloat16 moves" in capsys.readouterr().out
    assert cli.main(["verify", str(tmp_path), "--dtype", "float16"]) == 1
    assert "not finite in float16, first at layer 2" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [(GPT2, "float32"), *((PYTHIA, d) for d in DTYPES)])
def test_released_models_pass(name, dtype):
    assert convert.verify(released(name), dtype=dtype, length=32).ok.all()
