"""Large weights are multiplied in strips on a CPU, which must change nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from llm_jax import strips
from tests import decoders
from tests.support import takes_strips


@pytest.fixture
def in_strips(monkeypatch):
    """Counts every tiny weight as large, and lists the shapes of those that are multiplied."""
    shapes, einsum = [], jnp.einsum
    for name, value in {"_SMALLEST_IN_STRIPS": 1, "_STRIP": 96, "_FEWEST_ROWS": 2}.items():
        monkeypatch.setattr(strips, name, value)

    def listed(*arguments, **options):
        shapes.append(arguments[2].shape)
        return einsum(*arguments, **options)

    monkeypatch.setattr(jnp, "einsum", listed)
    return shapes


def test_only_cpu_devices_that_hold_a_large_weight_whole_take_strips():
    assert takes_strips(jax.devices("cpu")[:2], ["lane"])
    assert not takes_strips(jax.devices("cpu")[:2], ["lane"], shape=(2, 3072, 768))
    assert not takes_strips(np.reshape(jax.devices("cpu")[:2], (1, 2)), ["lane", "model"])


@pytest.mark.slow
def test_strips_equal_transformers_in_every_schedule(tmp_path, in_strips):
    pytest.importorskip("torch")
    # No other test has this size, so no program that was compiled without strips is used again.
    folder = decoders.write_checkpoint(tmp_path, "llama2", "bfloat16", intermediate_size=44)
    model, hooked, (ids,) = convert.load(folder), decoders.Hooked(folder), decoders.random_ids(7)
    prompts, edit = llm_jax.encode(model, [ids], answer=[[5]]), iv.zero("mlp_out", layer=2)

    def zero(site, layer, x):
        return 0 * x if (site, layer) == ("mlp_out", 2) else x

    expected = np.asarray(hooked(ids, zero)[0])[-1]
    for pack in (True, False):
        in_strips.clear()
        found = iv.sweep(model, prompts, edit, pack=pack)
        assert found.attrs["packed"] == pack
        assert found.log_prob.item() == pytest.approx(expected[5], abs=1e-4)
        assert {(4, 24), (2, 44)} <= set(in_strips)
    written = llm_jax.generate(model, prompts, edit, max_tokens=2, stop_at_eos=False)
    after = np.asarray(hooked([*ids, int(expected.argmax())], zero)[0])[-1]
    np.testing.assert_allclose(written.log_probs[0, 0], [expected.max(), after.max()], atol=1e-4)

    nudge = iv.add("mlp_out", np.linspace(-0.02, 0.02, 24), layer=2)
    exact = iv.sweep(model, prompts, nudge)
    in_strips.clear()
    estimate = iv.attribute(model, prompts, nudge)
    assert (4, 24) in in_strips
    change = (exact.log_prob - exact.baseline_log_prob).item()
    assert estimate.attribution.item() == pytest.approx(change, rel=0.05)
