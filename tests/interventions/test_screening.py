import jax.numpy as jnp
import numpy as np
import pytest
import scipy

import analysis
import interventions as iv
import llm_jax
from interventions.calls.screening import _missed
from tests import planted_circuit
from tests.support import toy


def test_the_cells_that_are_run_equal_the_full_grids():
    model = planted_circuit.model()
    clean, corrupt = llm_jax.encode_pairs(model, planted_circuit.pairs(6))
    where = {"layer": iv.each, "neuron": iv.each, "position": iv.each}
    edit = iv.patch("mlp_post", donor=corrupt, **where)
    screened, full = iv.screen(model, clean, edit, top=8, sample=20), iv.sweep(model, clean, edit)
    true = full.logit_diff - full.baseline_logit_diff
    np.testing.assert_allclose(screened.effect, true.where(screened.run != ""), atol=1e-4)
    assert [(screened.run == kind).sum() for kind in ("top", "sampled")] == [8, 20]
    sizes = abs(true.mean("example"))
    assert (screened.run.values.ravel()[np.argsort(-sizes.values.ravel())[:3]] == "top").all()
    np.testing.assert_allclose(
        screened.found_effect, sizes.where(screened.run == "top").sum(), 1e-3
    )
    assert analysis.plot(screened.sel(layer=1), "effect").axes


def test_the_sample_shows_what_gradients_miss():
    # The objective is flat in the unedited run, so attribution ranks the cells by nothing.
    model, data = toy()
    unedited = iv.run(model, data)

    def objective(output, example):
        away = jnp.min(((output - unedited) ** 2).sum((1, 2)))
        return away + 1e-6 * output[0, 0]

    edit = iv.add("pre", iv.each(np.eye(4)), step=4, layer=iv.each, position=iv.each)
    screened = iv.screen(model, data, edit, objective=objective, top=4, sample=100)
    sizes = abs(screened.effect.mean("example")).where(screened.run == "sampled")
    assert (
        screened.missed_cells
        == screened.missed_cells_at_most
        == (sizes >= screened.threshold).sum()
    )
    np.testing.assert_allclose(screened.missed_effect, sizes.sum(), 1e-4)
    assert screened.missed_effect > screened.found_effect


@pytest.mark.parametrize("large", [3, 40, 400])
def test_the_bound_on_missed_cells_holds_nineteen_times_in_twenty(large):
    outside, drawn, seen = 2000, 100, np.arange(60)
    samples = ((np.arange(drawn) < count).astype(float) for count in seen)
    bounds = [_missed(np.ones(1), x, outside=outside)["missed_cells_at_most"] for x in samples]
    chances = scipy.stats.hypergeom.pmf(seen, outside, large, drawn)
    assert chances[np.array(bounds) >= large].sum() >= 0.95
    assert bounds[0] < 0.03 * outside
