"""The reader, the writer and the port, against PyTorch itself."""

import numpy as np
import pytest
from flax import nnx

import convert
from convert import torch_file, upstream
from convert.sources import locate
from hrm_jax import Config, Reasoner, layers
from interventions import InputError
from tests.support import DATA, RANDOM_MODELS, reference

torch = pytest.importorskip("torch")
QUANTITIES = ["z_H", "z_L", "logits", "q_logits"]


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_the_pytorch_version_matches_upstream(name):
    from convert.torch_reasoner import TorchReasoner

    batch, expected = reference(name)
    model = TorchReasoner(*upstream.read(locate(DATA / name)))
    x = model.embed(torch.tensor(batch.tokens).long(), torch.tensor(batch.identifier).long())
    states = model.init(x)
    for step in range(3):
        states = model.step(*states, x)
        for quantity, found in zip(QUANTITIES, (*states, *model.readout(states[0])), strict=True):
            np.testing.assert_allclose(found, expected[quantity][step], rtol=0, atol=1e-4)


@pytest.mark.slow
def test_the_released_size_matches_pytorch_at_every_step(tmp_path, puzzles):
    model = Reasoner(Config(), nnx.Rngs(0))
    rng = np.random.default_rng(0)
    for zeros in (model.q_weight, model.puzzle_table):
        zeros[...] += rng.normal(size=zeros.shape).astype(np.float32) / 23
    convert.save(model, tmp_path / "released", to="torch")
    stored = torch.load(tmp_path / "released" / "checkpoint", weights_only=True)
    trained = [
        t for name, t in stored.items() if not name.endswith(("_init", "puzzle_emb.weights"))
    ]
    assert (len(stored), sum(t.numel() for t in trained)) == (39, 27_275_266)
    gaps = convert.verify(tmp_path / "released", puzzles[:1])
    assert len(gaps) == 16
    assert gaps[QUANTITIES].max(axis=None) < 1e-4


@pytest.mark.parametrize("name", ["hrm-learned", "trm-mlp"])
def test_verify_passes_a_sound_port(name):
    assert convert.verify(DATA / name, steps=2).ok.all()


def test_verify_catches_a_small_slip_in_the_port(monkeypatch):
    from convert import reasoner_parity

    rope = layers.rope
    monkeypatch.setattr(layers, "rope", lambda x, theta: rope(x, 1.01 * theta))
    reasoner_parity._step.clear_cache()
    assert not convert.verify(DATA / "hrm-rope", steps=2).ok.any()
    reasoner_parity._step.clear_cache()


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_torch_reads_back_the_very_tensors_that_went_in(name, tmp_path):
    convert.save(convert.load(DATA / name), tmp_path / "back", to="torch")
    before, after = (
        {
            key.split("inner.")[1]: tensor
            for key, tensor in torch.load(path, weights_only=True).items()
        }
        for path in (locate(DATA / name), tmp_path / "back" / "checkpoint")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_file_without_checksums_is_read_and_an_expanded_tensor_is_named(tmp_path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"x": torch.arange(6.0)}, tmp_path / "unchecked.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    np.testing.assert_array_equal(torch_file.read(tmp_path / "unchecked.pt")["x"], np.arange(6.0))
    torch.save({"x": torch.ones(3).expand(4, 3)}, tmp_path / "expanded.pt")
    with pytest.raises(InputError, match=r"expanded tensor.*contiguous"):
        torch_file.read(tmp_path / "expanded.pt")


def test_views_and_other_types_read_as_torch_has_them(tmp_path):
    base = torch.arange(24.0).reshape(4, 6)
    tensors = {
        "transposed": base.T,
        "strided": base[1:, ::2],
        "bfloat16": (base / 7).bfloat16()[:, 1:],
        "half": base.half(),
        "scalar": torch.tensor(3.0).double(),
        "parameter": torch.nn.Parameter(base + 1),
    }
    torch.save(tensors, tmp_path / "views.pt")
    for name, array in torch_file.read(tmp_path / "views.pt").items():
        np.testing.assert_array_equal(array.astype(float), tensors.pop(name).detach().double())
    assert not tensors
