"""The figures of a decoder's first looks draw the results' own numbers, and text as text."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest
import xarray as xr

import analysis
import interventions as iv
import llm_jax
from tests.support import toy_sweep

HOSTILE = "$\\frac{$ </script><b>\n\x00\x1b"
TEXTS = [f"John {HOSTILE}", "When John gave"]
EDIT = iv.zero("z", layer=1, head=iv.each({"$\\frac{$\x01": 0, "_other": 1}))
pytestmark = pytest.mark.filterwarnings("ignore:Glyph")


def written(figure):
    """Returns the text of a figure's page, whose picture must be well-formed."""
    page = figure.html()
    assert "<b>" not in page
    assert page.count("</script>") == page.count("<script>")
    svg = ElementTree.fromstring(base64.b64decode(re.search(r"base64,([^\"]*)", page)[1]))
    return [text.text for text in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_tokens_are_written_as_text_with_their_ids(llama):
    result = llm_jax.tokens(llama, TEXTS[0])
    shown = written(analysis.plot(result))[1:-1]
    assert "".join(shown[::2]) == r"<s>John·$\\frac{$·</script><b>\n\x00\x1b"
    assert shown[1::2] == [f"{n}:{token}" for n, token in enumerate(result.token_id[0].values)]


@pytest.mark.slow
def test_labels_of_any_sweep_stay_text():
    labels = iv.each({HOSTILE: 0, "_other": 2}, name="$\\frac{$")
    shown = written(analysis.plot(toy_sweep(iv.zero("h", step=iv.each, position=labels)), "moved"))
    assert {r"$\frac{$ </script><b>\n\x00\x1b", "_other"} <= set(shown)


@pytest.mark.slow
def test_predictions_are_bars_beside_the_baselines_or_a_grid(llama):
    result = llm_jax.predict(llama, TEXTS, EDIT)
    figure = analysis.plot(result.isel(head=0))
    for panel, name in zip(figure.axes, ("baseline_top_log_prob", "top_log_prob"), strict=False):
        expected = np.exp(result.isel(example=0, head=0)[name])
        np.testing.assert_allclose([bar.get_width() for bar in panel.patches], expected, 1e-6)
    assert r"0: <s>John $\frac{$ </script><b>\n\x00\x1b" in written(figure)
    grid = analysis.plot(result)
    np.testing.assert_allclose(grid.axes[0].images[0].get_array(), np.exp(result.top_log_prob[0]))
    assert r"$\frac{$\x01" in written(grid)
    logits = llm_jax.logits(llama, TEXTS[1])
    drawn = analysis.plot(logits).axes[0].lines[0].get_xdata()
    np.testing.assert_array_equal(drawn, np.sort(logits.logits[0])[::-1][:10])


@pytest.mark.slow
def test_a_token_is_shaded_by_the_loss_of_predicting_it(llama):
    result = llm_jax.loss(llama, TEXTS, EDIT)
    change = (result.loss - result.baseline_loss).isel(head=0)
    shown = written(analysis.plot(result.isel(head=0, example=1)))
    assert shown[shown.index("·John") + 1] == f"{change[1, 1].item():z.2f}"
    assert change.target[1, 1] == " John"
    dots = [line.get_xdata()[0] for line in analysis.plot(result).axes[0].lines[1:]]
    assert dots[0] == pytest.approx(change.mean("position").mean().item(), abs=1e-6)
    many = xr.concat([result.loss.isel(head=0, drop=True)] * 5, "example")
    curve = analysis.plot(many).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(curve, many.mean("example")[:-1], 1e-5)


@pytest.mark.slow
def test_patterns_have_their_tokens_and_scores_their_heads(llama):
    result = llm_jax.attention(llama, TEXTS[::-1])
    few = analysis.plot(result.sel(layer=2, head=[0, 3]))
    np.testing.assert_array_equal(
        few.axes[1].images[0].get_array(), result.pattern[0, 2, 3, :4, :4]
    )
    assert [x.get_text() for x in few.axes[1].get_xticklabels()][2] == "·John  (2)"
    assert "example 0 of 2, layer 2" in written(few)
    mosaic = analysis.plot(result).axes[0].images[0].get_array()
    np.testing.assert_array_equal(mosaic[10:14, 15:19], result.pattern[0, 2, 3, :4, :4])
    assert r"\x00  (26)" in written(analysis.plot(result.sel(example=1, layer=0, position=3)))
    scores = llm_jax.head_scores(llama, TEXTS)
    drawn = analysis.plot(scores).axes[1].images[0].get_array()
    np.testing.assert_allclose(drawn, scores.previous_token.mean("example"))


@pytest.mark.slow
def test_the_parts_that_are_drawn_add_up_too(llama):
    result = llm_jax.direct_attribution(llama, TEXTS, EDIT, answer=" a", neurons=True)
    one = result.isel(edit_head=0)
    grid, ranking = analysis.plot(one).axes[:2]
    change = (one.by_head - one.baseline_by_head).mean("example")
    np.testing.assert_allclose(grid.images[0].get_array()[:, :-1], change, atol=1e-6)
    total = (one.centred_logit - one.baseline_centred_logit).mean()
    assert ranking.lines[-1].get_xdata().sum() == pytest.approx(total.item(), abs=1e-5)
    moved = abs((one.by_neuron - one.baseline_by_neuron).mean("example")).to_series().idxmax()
    assert analysis.plot(one, "by_neuron").axes[0].get_yticklabels()[0].get_text() == (
        "m{}.n{}".format(*moved)
    )
    assert r"$\frac{$\x01" in written(analysis.plot(result))
