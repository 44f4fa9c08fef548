"""In 16 bits, the decoder loses no more than transformers does with its default attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import convert
import interventions as iv
import llm_jax
from llm_jax.batch import Text, batch
from tests.decoders import PYTHIA, large_biases, random_ids, released, write_checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
NARROW = ["bfloat16", "float16"]


def errors(folder, dtype, ids, attention="sdpa"):
    """Returns how far our log-probabilities, and transformers', are from those in float64."""

    def theirs(dtype):
        load = transformers.AutoModelForCausalLM.from_pretrained
        with torch.inference_mode():
            logits = load(folder, dtype=dtype, attn_implementation=attention)(torch.tensor(ids))[0]
        return logits[:, -1].double().log_softmax(-1).numpy()

    model, exact = convert.load(folder, dtype=dtype), theirs("float64")
    logits = iv.sweep(model, llm_jax.encode(model, ids), record="logits").logits[:, 0].values
    return abs(scipy.special.log_softmax(logits, -1) - exact), abs(theirs(dtype) - exact)


@pytest.mark.parametrize("dtype", NARROW)
def test_biases_as_large_as_qwens_do_not_drown_the_scores(tmp_path, dtype):
    ids = np.random.default_rng(0).integers(64, size=(8, 24)).tolist()
    ours, theirs = errors(large_biases(tmp_path), dtype, ids)
    assert ours.max() < min(0.04, 1.5 * theirs.max())


def test_bfloat16_is_as_near_as_in_transformers_with_capped_scores(gemma_folder):
    ours, theirs = errors(gemma_folder, "bfloat16", random_ids(*[12] * 8), "eager")
    assert 0 < ours.mean() < 1.5 * theirs.mean()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NARROW)
def test_pythia_is_nearer_than_in_transformers_which_rounds_logits_of_1000(dtype):
    folder = released(PYTHIA)
    text = "It was the best of times, it was the worst of times, it was the age of wisdom, it was"
    tokens = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    ours, theirs = errors(folder, dtype, [tokens[n : n + 12] for n in range(8)])
    assert ours.mean() < theirs.mean() / 2


def test_a_large_neuron_has_a_finite_gradient_in_float16(tmp_path):
    model = convert.load(write_checkpoint(tmp_path, "gpt2"), dtype="float16")
    model.weights["up_bias"][...] = model.weights["up_bias"][...].at[0, 0].set(300)
    example = jax.tree.map(lambda x: x[0], batch([Text((5, 6, 7))], 3))
    gradient = jax.jit(jax.grad(lambda x: model.step(x, example, jnp.int32(0), iv.Tap())[-1, 0]))
    assert np.isfinite(gradient(model.init(example))).all()
