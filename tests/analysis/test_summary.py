"""Summaries, tables and plots of results, also after they are selected from, reduced or joined."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import analysis
import interventions as iv
import llm_jax
from experiments.output.report import without_intervals
from experiments.output.wording import with_interval
from interventions.results import dataset as results
from tests.support import toy_sweep


def total(output, example, unedited):
    return {"total": output.sum()}


@pytest.fixture(scope="module")
def zeroed():
    return toy_sweep(iv.zero(["h", "pre"], step=iv.each), metrics=total, examples=12)


def made(**arrays):
    """A result over `layer`, from arrays of [example] or [example, layer]."""
    values = {n: (("example", "layer")[: np.ndim(x)], x) for n, x in arrays.items()}
    return xr.Dataset(values, {"edit": "patch", "site": "z"}, {"grid": '["layer"]'})


def test_changes_are_paired():
    rng = np.random.default_rng(0)
    before = rng.normal(0, 200, 100)
    summary = analysis.summarise(
        made(x=before[:, None] + rng.normal(5, 1, (100, 2)), baseline_x=before)
    )
    assert summary.edit.tolist() == ["none", "patch", "patch"]
    assert (summary.high - summary.low > 50).all()
    assert summary.loc[0, "change":"corrected_high"].eq(0).all()
    for row in summary[1:].itertuples():
        assert 4 < row.corrected_low < row.change_low < 5 < row.change_high < row.corrected_high < 6


def test_a_null_edit_is_bounded_by_the_range_or_has_no_interval_and_says_why():
    solved, score = np.arange(40) % 2 == 0, np.arange(40.0)
    result = made(
        solved=solved[:, None], baseline_solved=solved, x=score[:, None], baseline_x=score
    )
    rows = analysis.summarise(result).query("edit != 'none'")
    # No loss in 40 examples cannot rule out one in 40 / 3.
    assert rows.change_low.iloc[0] < -3 / 40
    assert rows.reason.tolist() == ["", "every example has the same value"]
    assert with_interval(rows, "change")[1] == "+0.0 (every example has the same value)"
    assert without_intervals(rows) == f"There is no interval for 1 of 2: {rows.reason.iloc[1]}."
    assert without_intervals(rows[:1]) == ""
    assert "same value" in analysis.heatmap(result, "x").get_supxlabel()


def test_a_known_metric_keeps_to_its_range_unless_it_was_rescaled():
    shares = np.array([[1, 0.9, 0.5, 0.4], [1, 1, 0.7, 0.9], [0.9, 1, 1, 1]])
    result = made(cell_accuracy=shares, baseline_cell_accuracy=shares[:, 0])
    assert analysis.summarise(result).high.max() == 1
    band = analysis.plot(result.cell_accuracy).axes[0].collections[0].get_paths()[0].vertices
    assert 0 <= band[:, 1].min() < band[:, 1].max() == 1
    assert analysis.summarise(100 * result).high.min() > 90


@pytest.mark.parametrize("stored", ["by pair", "by mean gap", "alone"])
def test_a_normalised_effect_is_a_ratio_of_means(stored):
    rng = np.random.default_rng(0)
    before, gap = rng.normal(size=40), np.append(rng.normal(4, 0.5, 39), 0.002)
    moved = gap[:, None] * [0.5, 0.25] + rng.normal(0, 0.1, (40, 2))
    moved[-1], moved[:10, 1] = -0.05, np.nan
    scale = gap if stored == "by pair" else np.full(40, gap.mean())
    raw = {"": before[:, None] + moved, "baseline_": before, "reference_": before + gap}
    normal = {"": moved / scale[:, None], "baseline_": 0 * gap, "reference_": gap / scale}
    arrays = {f"{run}normalised_logit_diff": x for run, x in normal.items()}
    arrays |= {} if stored == "alone" else {f"{run}logit_diff": x for run, x in raw.items()}
    result = made(**arrays).isel(example=slice(5, None))
    expected = [moved[5:, 0].mean() / gap[5:].mean(), moved[10:, 1].mean() / gap[10:].mean()]

    rows = analysis.summarise(result).query("metric == 'normalised_logit_diff'")
    np.testing.assert_allclose([rows["mean"], rows.change], [[0, *expected]] * 2)
    assert (rows.corrected_low[1:] < [0.5, 0.25]).all()
    assert (rows.corrected_high[1:] > [0.5, 0.25]).all()
    assert (rows.high - rows.low < 0.05).all()
    image = analysis.heatmap(result, "normalised_logit_diff").axes[0].images[0]
    np.testing.assert_allclose(image.get_array()[0], expected)
    dots = analysis.plot(result, "normalised_logit_diff").axes[0].lines[1:]
    np.testing.assert_allclose([line.get_xdata()[0] for line in dots], expected)


def test_a_condition_that_no_example_has_gets_no_row(zeroed):
    lacking = (zeroed.step == 4) | ((zeroed.step == 3) & (zeroed.example > 0))
    summary = analysis.summarise(zeroed.assign_coords(present=~lacking))
    assert set(summary.step) == {"", 0, 1, 2, 3}


def test_joined_results_have_rows_and_lines_by_model(zeroed, monkeypatch):
    parts = {"small": zeroed, "large": (2 * zeroed).assign_attrs(zeroed.attrs).isel(step=[0, 1, 2])}
    joined = xr.concat(parts.values(), pd.Index(parts, name="model"), join="outer")
    rows, summary = iv.table(joined), analysis.summarise(joined).query("examples > 0")
    for name, part in parts.items():
        own = rows[rows.model == name].drop(columns="model")
        assert own.to_csv(index=False) == iv.table(part).to_csv(index=False)
        columns = ["edit", "site", "step", "mean", "change"]
        own, alone = summary[summary.model == name], analysis.summarise(part)
        assert own[columns].values.tolist() == alone[columns].values.tolist()
    legend = analysis.plot(joined.sel(site="h")).axes[0].get_legend()
    assert [text.get_text() for text in legend.get_texts()] == list(parts)
    with pytest.raises(iv.InputError, match=r"Select from \('model'"):
        analysis.heatmap(joined, "total")
    monkeypatch.setattr(results, "_ROWS_AT_ONCE", 30)
    assert pd.concat(results.tables(joined)).to_csv(index=False) == rows.to_csv(index=False)
    assert iv.table(xr.concat([zeroed] * 2, "seed")).seed.value_counts().tolist() == [132, 132]


def test_results_joined_along_their_grid_keep_one_baseline(zeroed):
    halves = [zeroed.isel(step=slice(2)), zeroed.isel(step=slice(2, None))]
    joined = xr.concat(halves, "step", data_vars="all")
    pd.testing.assert_frame_equal(analysis.summarise(joined), analysis.summarise(zeroed))


@pytest.mark.parametrize(
    "reduce",
    [
        lambda result: result.mean("step"),
        lambda result: result.mean("step", keep_attrs=False),
        lambda result: result.max(["site", "step"]),
        lambda result: result.sel(step=2, drop=True),
        lambda result: result.isel(example=3),
        lambda result: result.rename(step="when").transpose(),
        lambda result: result.where(result.step > 1, drop=True),
        lambda result: result.stack(cell=["site", "step"]),
        lambda result: result.drop_vars("edit"),
    ],
)
def test_a_reduced_result_is_summarised_and_tabulated(zeroed, reduce):
    result = reduce(zeroed)
    change = result.total.astype(float) - result.baseline_total
    means = change.mean("example") if "example" in change.dims else change
    summary = analysis.summarise(result)
    assert (summary.edit == "none").sum() == 1
    np.testing.assert_allclose(np.sort(summary.change[1:]), np.sort(means.values, None))
    rows = iv.table(result).query("edit != 'none'")
    np.testing.assert_array_equal(np.sort(rows.total), np.sort(result.total.values, None))


@pytest.mark.parametrize("tabulate", [iv.table, analysis.summarise])
def test_what_cannot_be_tabulated_says_why(zeroed, tabulate):
    with pytest.raises(iv.InputError, match="before averaging over examples"):
        tabulate(zeroed.mean("example"))
    with pytest.raises(iv.InputError, match="'total', 'baseline_total'"):
        tabulate(zeroed[["total"]])
    for wrong in (zeroed.total, [zeroed, zeroed]):
        with pytest.raises(iv.InputError, match="whole Dataset"):
            tabulate(wrong)


def test_generated_text_is_tabulated_by_draw_and_summarised_by_example(llama):
    edit = iv.zero("mlp_out", layer=iv.each([0, 1]))
    result = llm_jax.generate(llama, ["When", "John"], edit, max_tokens=2, samples=3, temperature=1)
    rows = iv.table(result).set_index(["layer", "example", "draw"])
    assert len(rows) == 3 * 2 * 3
    assert rows.text[1, 0, 2] == result.text.sel(layer=1, example=0, draw=2).item()
    assert rows.text["", 1, 0] == result.baseline_text[1, 0].item()
    lengths = analysis.summarise(result).query("metric == 'length'")
    assert lengths.examples.tolist() == [2] * 3
    np.testing.assert_allclose(lengths["mean"][1:], result.length.mean(["example", "draw"]))
