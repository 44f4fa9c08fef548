import numpy as np
import pytest
import xarray as xr

import analysis
import interventions as iv
import llm_jax


def test_a_heatmap_shows_mean_changes_tokens_and_the_cells_that_are_sure(llama):
    pair = llm_jax.Pair("When John gave", "When Mary gave", " to", " a")
    longer = pair._replace(clean="When John gave a", corrupt="When Mary gave a")
    result = llm_jax.patch(llama, [pair] * 60 + [longer])
    panel = analysis.heatmap(result).axes[0]
    change = (result.logit_diff - result.baseline_logit_diff).mean("example")
    np.testing.assert_allclose(panel.images[0].get_array(), change, atol=1e-6)
    assert panel.get_xticklabels()[2].get_text() == "' Mary' ← ' John'  2"
    alone = analysis.plot(result.isel(example=0)).axes[0]
    assert alone.get_xticklabels()[2].get_text() == "' Mary' ← ' John'  2"
    dots = set(map(tuple, panel.collections[-1].get_offsets().tolist()))
    # Nothing changes before the name, and one pair alone has a fifth token.
    assert (2, 0) in dots
    assert {position for position, _ in dots} == {2, 3}
    with pytest.raises(iv.InputError, match="logit_diff"):
        analysis.heatmap(result, "logit_dif")


def test_each_models_panel_has_its_own_tokens():
    axes, tokens = ("model", "example", "position"), [[["<s>", "a"]] * 2, [["a", "b"]] * 2]
    coords = {"model": ["one", "other"], "token": (axes, tokens), "donor_token": (axes, tokens)}
    effects = xr.DataArray(np.ones((2, 2, 2, 9)), coords, (*axes, "head"))
    panels = analysis.plot(effects.transpose(..., "position")).axes[:2]
    shown = [[label.get_text() for label in panel.get_xticklabels()] for panel in panels]
    assert shown == [["'<s>'  0", "'a'  1"], ["'a'  0", "'b'  1"]]
