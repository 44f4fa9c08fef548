"""The models and their sites, against upstream's outputs and a NumPy loop."""

import jax
import numpy as np
import pandas as pd
import pytest

import convert
import interventions as iv
from convert import upstream
from convert.sources import locate
from hrm_jax import Output
from tests.hrm_jax import by_hand
from tests.support import DATA, RANDOM_MODELS, assert_each_condition_matches, reference


def outputs(output, example, unedited):
    moved = abs(output.logits - unedited.logits).max()
    return {"y": output.logits, "q": output.q_logits, "moved": moved}


def small_sweep(model, data, edits=None, **options):
    return iv.sweep(
        model, data, edits, metrics=outputs, lanes=2, devices=jax.devices()[:1], **options
    )


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_states_and_logits_match_upstream(name):
    batch, expected = reference(name)
    model = convert.load(DATA / name)
    result = small_sweep(model, batch, steps=3, by_step=True, record=["z_H_exit", "z_L_exit"])
    ours = {"z_H": "z_H_exit", "z_L": "z_L_exit", "logits": "y_by_step", "q_logits": "q_by_step"}
    for theirs, variable in ours.items():
        found = result[variable].values.swapaxes(0, 1)
        np.testing.assert_allclose(found, expected[theirs], rtol=0, atol=1e-4, err_msg=theirs)


@pytest.mark.parametrize("name", RANDOM_MODELS)
def test_bfloat16_computes_the_same_thing_more_coarsely(name):
    batch, expected = reference(name)
    result = small_sweep(convert.load(DATA / name, dtype="bfloat16"), batch, steps=1)
    error = np.linalg.norm(result.y - expected["logits"][0]) / np.linalg.norm(expected["logits"][0])
    assert result.attrs["dtype"] == "bfloat16"
    assert 1e-4 < error < 0.05


@pytest.mark.parametrize("name", RANDOM_MODELS)
@pytest.mark.slow
def test_every_site_holds_what_it_names_and_an_edit_there_takes_effect(name):
    batch, _ = reference(name)
    model, (config, tensors) = convert.load(DATA / name), upstream.read(locate(DATA / name))
    one = jax.tree.map(lambda x: x[:1], batch)
    run = (config, tensors, batch.tokens[0], batch.identifier[0], 2)

    seen = {}
    by_hand.run(*run, lambda site, at, x: seen.setdefault((site, at), x))
    recorded = small_sweep(model, one, steps=2, record=list(model.sites))
    assert {site for site, _ in seen} == set(model.sites)
    for (site, at), value in seen.items():
        np.testing.assert_allclose(recorded[site].values[0][at], value, atol=1e-4, err_msg=site)

    # At the last pass of each loop, zero the second half of the first axis, or else head 1.
    edits, expected = [], []
    for name, site in model.sites.items():
        last = max(at for other, at in seen if other == name)
        axis = site.axes.index("head") if "head" in site.axes else 0
        size = seen[name, last].shape[axis]
        chosen = [1] if "head" in site.axes else list(range(size // 2, size))
        edits.append(
            iv.zero(name, **dict(zip(site.loops, last, strict=True)), **{site.axes[axis]: chosen})
        )

        def hook(other, at, x, where=(name, last), axis=axis, chosen=chosen):
            if (other, at) == where:
                x = x.copy()
                np.moveaxis(x, axis, 0)[chosen] = 0
            return x

        expected.append(by_hand.run(*run, hook))
    np.testing.assert_allclose(small_sweep(model, one, edits, steps=2).y[0], expected, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.slow
def test_null_edits_and_self_patches_change_not_one_bit(dtype, puzzles):
    model = convert.load(DATA / "hrm-rope", dtype=dtype)
    edits = [
        iv.patch(list(model.sites), donor=[0, 1, 2]),
        iv.patch("z_H", step=iv.each, donor=puzzles[:3]),
        iv.add("z_L", np.ones(32), strength=0, step=iv.each),
        iv.noise("H.z", scale=0),
        iv.apply("L.mlp_post", lambda x: x),
        iv.project_out("z_H_update", np.zeros(32)),
        iv.reset("z_H", step=0),
        iv.freeze("z_H", step=iv.each([2, 3])),
    ]
    result = small_sweep(model, puzzles[:3], [*edits, iv.zero("z_L", step=3)], steps=4)
    rows = iv.table(result)
    assert set(rows[rows.moved != 0].edit) == {"zero"}, rows[rows.moved != 0]


def test_a_late_start_equals_a_full_run_bit_for_bit(trained, puzzles):
    late = iv.zero("z_H", step=iv.each([5, 15]))
    # A null edit at step 0 makes the same condition run from the start.
    full = iv.compose(late, iv.add("z_L", np.ones(64), strength=0, step=0))
    y = small_sweep(trained, puzzles[:2], [late, full]).y.values
    np.testing.assert_array_equal(y[:, :2], y[:, 2:])


@pytest.mark.slow
def test_one_and_four_devices_agree(trained, puzzles):
    edits = [
        iv.zero("z_H", step=2),
        iv.resample("z_L", step=1),
        iv.noise("z_H", scale=0.1),
        iv.mean("z_L"),
    ]
    one, four = (
        iv.sweep(trained, puzzles[:11], edits, metrics=outputs, steps=3, lanes=2, devices=devices)
        for devices in (jax.devices()[:1], jax.devices())
    )
    assert (one.devices, four.devices) == ("1 x cpu", "4 x cpu")
    np.testing.assert_allclose(one.y, four.y, atol=1e-4)


@pytest.mark.slow
def test_edits_of_a_trained_model_match_upstream(trained, puzzles):
    states = ["z_H", "z_L"]
    edits = [
        iv.zero(states, step=iv.each([*range(16), "all"])),
        iv.freeze(states, step=iv.each([0, 1, 2, 4, 8, 12])),
        iv.patch(states, step=iv.each([1, 8, 15]), donor=np.roll(np.arange(64), -1)),
        *(
            iv.compose(iv.patch("z_H", step=step, source_step=source), name="time_shift")
            for step, source in ((12, 1), (2, 9))
        ),
    ]
    rows = iv.table(iv.sweep(trained, puzzles, edits))
    keys = ["example", "edit", "site", "step", "source_step"]
    expected = pd.read_csv(DATA / "hrm-trained" / "expected.csv", dtype=str, keep_default_na=False)
    both = expected.merge(rows.astype(dict.fromkeys(keys, str)), on=keys, validate="1:1")
    assert len(both) == len(expected) == len(rows)
    assert_each_condition_matches(both, 81 - both.hamming)


def test_that_comparison_notices_any_condition_that_has_anothers_results():
    rows = pd.read_csv(DATA / "hrm-trained" / "expected.csv", dtype=str, keep_default_na=False)
    rows = rows[rows.edit.isin(["none", "zero"]) & (rows.site != "z_H")]
    right, unedited = rows.cells_right.astype(int), rows[rows.edit == "none"]
    for step in ("0", "7", "15"):
        ignored = right.mask(
            rows.step == step,
            rows.example.map(unedited.set_index("example").cells_right.astype(int)),
        )
        with pytest.raises(AssertionError, match=f"'z_L', '{step}'"):
            assert_each_condition_matches(rows, ignored)


@pytest.mark.parametrize(
    ("name", "halts"), [("hrm-rope", [True, False]), ("trm-mlp", [False, True])]
)
def test_each_architecture_halts_by_its_own_rule(name, halts):
    output = Output(None, np.array([[-1.0, -2.0], [1.0, 2.0]]))
    assert convert.load(DATA / name).halts(output).tolist() == halts


def test_examples_that_the_model_cannot_read_are_refused(puzzles):
    model, (batch, _) = convert.load(DATA / "hrm-learned"), reference("hrm-learned")
    for data, message in [
        (puzzles, "takes 36 cells; the examples have 81"),
        (batch._replace(tokens=batch.tokens + 6), "this model's run from 0 to 5"),
        (batch._replace(identifier=np.array([0, 3])), "Example 1 has puzzle identifier 3"),
    ]:
        with pytest.raises(iv.InputError, match=message):
            small_sweep(model, data)
    with pytest.raises(iv.InputError, match=r"Did you mean 'H\.pattern' or 'L\.pattern'"):
        small_sweep(model, batch, iv.zero("pattern"))
