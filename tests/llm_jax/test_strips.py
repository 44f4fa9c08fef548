"""Large weights are multiplied in tiles on a CPU, which must change nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from llm_jax import tiles
from tests import decoders
from tests.support import takes_tiles


@pytest.fixture
def tiled(monkeypatch):
    """Counts every tiny weight as large, and lists the shapes of those that are multiplied."""
    shapes, einsum = [], jnp.einsum
    for name, value in {"_SMALLEST_TILED": 1, "_TILE": 96, "_FEWEST_ROWS": 2}.items():
        monkeypatch.setattr(tiles, name, value)

    def listed(*arguments, **options):
        shapes.append(arguments[2].shape)
        return einsum(*arguments, **options)

    monkeypatch.setattr(jnp, "einsum", listed)
    return shapes


def test_only_cpu_devices_that_hold_a_large_weight_whole_take_tiles():
    assert takes_tiles(jax.devices("cpu")[:2], ["lane"])
    assert not takes_tiles(jax.devices("cpu")[:2], ["lane"], shape=(2, 3072, 768))
    assert not takes_tiles(np.reshape(jax.devices("cpu")[:2], (1, 2)), ["lane", "model"])


@pytest.mark.slow
def test_tiles_equal_transformers_in_every_schedule(tmp_path, tiled):
    pytest.importorskip("torch")
    # No other test has this size, so no program that was compiled without tiles is used again.
    folder = decoders.write_checkpoint(tmp_path, "llama2", "bfloat16", intermediate_size=44)
    model, hooked, (ids,) = convert.load(folder), decoders.Hooked(folder), decoders.random_ids(7)
    prompts, edit = llm_jax.encode(model, [ids], answer=[[5]]), iv.zero("mlp_out", layer=2)

    def zero(site, layer, x):
        return 0 * x if (site, layer) == ("mlp_out", 2) else x

    expected = np.asarray(hooked(ids, zero)[0])[-1]
    for pack in (True, False):
        tiled.clear()
        found = iv.sweep(model, prompts, edit, pack=pack)
        assert found.attrs["packed"] == pack
        assert found.log_prob.item() == pytest.approx(expected[5], abs=1e-4)
        assert {(4, 24), (2, 44)} <= set(tiled)
    written = llm_jax.generate(model, prompts, edit, max_tokens=2, stop_at_eos=False)
    after = np.asarray(hooked([*ids, int(expected.argmax())], zero)[0])[-1]
    np.testing.assert_allclose(written.log_probs[0, 0], [expected.max(), after.max()], atol=1e-4)

    nudge = iv.add("mlp_out", np.linspace(-0.02, 0.02, 24), layer=2)
    exact = iv.sweep(model, prompts, nudge)
    tiled.clear()
    estimate = iv.attribute(model, prompts, nudge)
    assert (4, 24) in tiled
    change = (exact.log_prob - exact.baseline_log_prob).item()
    assert estimate.attribution.item() == pytest.approx(change, rel=0.05)
