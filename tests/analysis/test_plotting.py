"""`plot` picks a figure for every kind of result, and draws the result's own numbers."""

import numpy as np
import pytest

import analysis
import interventions as iv
import llm_jax
from tests.support import toy_sweep


def test_one_ordered_axis_is_a_curve_and_all_stands_apart():
    result = toy_sweep(iv.zero(["h", "h_exit"], step=iv.each([3, 0, 1, "all"])))
    panel = analysis.plot(result, "moved").axes[0]
    means = result.moved.mean("example").values
    assert [text.get_text() for text in panel.get_legend().get_texts()] == ["h", "h_exit"]
    np.testing.assert_allclose(
        panel.lines[2].get_xydata().T, [[0, 1, 3], means[1, [1, 2, 0]]], 1e-5
    )
    np.testing.assert_allclose(panel.lines[3].get_ydata(), means[1, 3], 1e-5)
    assert panel.get_xticklabels()[-1].get_text() == "all"


def test_a_list_of_edits_is_named_dots():
    result = toy_sweep([iv.zero("h", step=4), iv.zero("pre", layer=1)])
    panel = analysis.plot(result, "moved").axes[0]
    names = [label.get_text() for label in panel.get_yticklabels()]
    assert names == ["zero h, step 4", "zero pre, step all, layer 1"]
    drawn = [line.get_xdata()[0] for line in panel.lines[1:]]
    np.testing.assert_allclose(drawn, result.moved.mean("example"), 1e-5)


def test_more_axes_are_heatmaps_whose_negative_cells_are_striped():
    result = toy_sweep(iv.zero("h", step=iv.each))
    figure = analysis.plot(result, "y")
    change = (result.y - result.baseline_y).mean("example")
    for panel, expected in zip(
        figure.axes, change.transpose("at_position", ...).values, strict=False
    ):
        np.testing.assert_allclose(panel.images[0].get_array(), expected, atol=1e-6)
        striped = (expected < -0.1 * abs(change).max().item()).sum()
        assert len(panel.collections[0].get_paths()) == striped > 0
    with pytest.raises(iv.InputError, match="Select from"):
        analysis.plot(toy_sweep(iv.zero(["h", "h_exit"], step=iv.each)), "y")
    with pytest.raises(iv.InputError, match="Did you mean 'moved'"):
        analysis.plot(result, "move")


def test_one_condition_is_a_histogram_and_a_claim_is_its_interval():
    result = toy_sweep(iv.zero("h", step=4), examples=20)
    assert sum(bar.get_height() for bar in analysis.plot(result, "moved").axes[0].patches) == 20
    judged = analysis.judge([analysis.Claim("It moves.", {"far": result.moved}, above=0)])
    assert analysis.plot(judged).axes[0].get_yticklabels()[0].get_text() == "It moves. far: holds"


def test_the_lens_writes_its_tokens_and_generation_plots_its_lengths(llama):
    seen = iv.lens(llama, llm_jax.encode(llama, "When John gave"), top=2)
    written = [text.get_text() for text in analysis.plot(seen).axes[0].texts]
    last = llama.vocabulary.piece(seen.top_token[0, -1, -1, 0].item())
    assert (len(written), written[-1]) == (4 * 4, repr(last)[1:-1].replace(" ", "·"))
    texts = llm_jax.generate(llama, ["When", "John"], max_tokens=2)
    assert analysis.plot(texts).axes[0].get_xlabel() == "length"
