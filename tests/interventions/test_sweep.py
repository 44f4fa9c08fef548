"""Laws of the engine, and the shape of its results."""

import functools
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import interventions as iv
from interventions.results import dataset as results
from interventions.running.rows import worker
from tests.support import collectives, toy, toy_by_hand, toy_metrics, toy_sweep

X = toy()[1]
EACH_STEP = iv.zero("h", step=iv.each)


def zero_at(step):
    return lambda site, at, layer, value, seen: 0 * value if (site, at) == ("h", step) else None


@pytest.mark.parametrize("seed", range(8))
def test_a_late_start_equals_a_full_run_however_rows_are_cut(seed):
    rng = np.random.default_rng(seed)
    count, lanes, devices = rng.integers(1, 14), rng.choice([1, 3]), rng.choice([1, 3, 4])
    steps = rng.permutation(5)[: rng.integers(1, 6)]
    result = toy_sweep(
        iv.zero("h", step=iv.each(steps)),
        examples=count,
        lanes=lanes,
        devices=jax.devices()[:devices],
    )
    by_hand = [[toy_by_hand(x, zero_at(step))[0] for step in steps] for x in toy(count)[1]]
    np.testing.assert_allclose(result.y, by_hand, atol=2e-4)


def test_steps_before_an_edit_are_not_computed():
    calls = []

    def count(x):
        jax.debug.callback(lambda: calls.append(1))
        return x

    one = jax.devices()[:1]
    toy_sweep(iv.apply("h", count, step=iv.each), examples=1, lanes=1, devices=one)
    jax.effects_barrier()
    assert len(calls) == 5 + (5 + 4 + 3 + 2 + 1)


def test_a_sweep_compiles_once_and_other_values_need_no_more(compilations):
    def edits(steps, strengths):
        add = iv.add("pre", np.ones(4) * steps[0], strength=iv.each(strengths), step=iv.each(steps))
        return [add, iv.zero("h", step=steps), iv.resample("h"), iv.mean("h"), iv.noise("h")]

    jax.clear_caches()
    toy_sweep(edits([1], [1.0]), examples=2)
    assert compilations == ["jit(run_chunk)"]
    toy_sweep(edits([4, 0, 2], [0.1, 2, 3, 4]), examples=37, seed=5)
    assert compilations == ["jit(run_chunk)"]


def test_devices_exchange_nothing_and_reuse_their_buffers(monkeypatch):
    programs, run_chunk = [], worker.run_chunk

    def spy(*arguments):
        programs[:] = programs or [run_chunk.lower(*arguments).compile().as_text()]
        return run_chunk(*arguments)

    spy.eval_shape = run_chunk.eval_shape
    monkeypatch.setattr(worker, "run_chunk", spy)
    assert toy_sweep([iv.resample("h"), iv.mean("pre")], halt=True).devices == "4 x cpu"
    # The carry and the output take over the buffers of the spare trace.
    assert programs[0].partition("\n")[0].count("-alias)") >= 2
    assert not collectives(programs[0])


def test_patches_of_two_sites_share_one_run_of_their_donor(monkeypatch):
    whole_runs, whole = [], worker.Runner._whole

    def counted(*given, **named):
        whole_runs.append(given[1])
        return whole(*given, **named)

    monkeypatch.setattr(worker.Runner, "_whole", counted)
    options = {"examples": 1, "lanes": 3, "devices": jax.devices()[:1]}
    patch = functools.partial(iv.patch, donor=X[1:2], step=iv.each)
    edits = [patch("h", position=iv.each), patch("pre")]
    together = toy_sweep(edits, **options)
    assert len(whole_runs) == 2
    apart = [toy_sweep([edit], **options).y for edit in edits]
    np.testing.assert_allclose(together.y, np.concatenate(apart, 1), atol=1e-6)


def test_each_arguments_become_dimensions_and_a_shared_name_ties_them():
    result = toy_sweep(iv.zero("pre", step=iv.each([1, -1]), layer=iv.each))
    assert result.moved.dims == ("example", "step", "layer")
    assert result.step.values.tolist() == [1, 4]
    tied = iv.compose(iv.zero("h", step=iv.each), iv.zero("pre", step=iv.each, layer=0))
    assert toy_sweep(tied).moved.dims == ("example", "step")
    matrix = toy_sweep(iv.patch("h", step=iv.each, source_step=iv.each))
    assert (matrix.moved == 0).all("example").values.tolist() == np.eye(5, dtype=bool).tolist()


def test_the_table_has_a_row_for_each_example_and_condition():
    result = toy_sweep(
        [iv.zero(["h", "h_exit"], step=iv.each([2, None])), iv.zero("pre", step=[0, 1], layer=1)]
    )
    rows = iv.table(result)
    assert list(rows) == ["example", "edit", "site", "step", "condition", "layer", "moved"]
    assert rows[rows.example == 6][["edit", "site", "step", "layer"]].values.tolist() == [
        ["none", "", "", ""],
        ["zero", "h", 2, ""],
        ["zero", "h", "all", ""],
        ["zero", "h_exit", 2, ""],
        ["zero", "h_exit", "all", ""],
        ["zero", "pre", "0 1", 1],
    ]
    np.testing.assert_array_equal(rows[rows.site == "pre"].moved, result.moved[:, -1])
    assert iv.table(toy_sweep()).edit.tolist() == ["none"] * 7


@pytest.mark.parametrize(("rows", "count"), [(1, 10), (14, 6), (35, 2), (70, 1)])
def test_a_table_in_parts_is_the_whole_table(rows, count, monkeypatch):
    monkeypatch.setattr(results, "_ROWS_AT_ONCE", rows)
    result = toy_sweep(iv.zero(["h", "pre"], step=iv.each))
    parts = list(results.tables(result))
    assert len(parts) == count
    assert pd.concat(parts).to_csv(index=False) == iv.table(result).to_csv(index=False)


def test_records_hold_the_edited_run_including_the_steps_it_skipped():
    requests = [
        "h",
        "out",
        iv.record("pre", step=[4, 1], layer=1, position=[0, 2]),
        iv.record("h_exit", name="pooled", mean="position"),
        iv.record("h_exit", name="length", position=0, fn=jnp.linalg.norm),
    ]
    result = toy_sweep(iv.zero("h", step=3), record=requests).isel(example=5)
    output, seen = toy_by_hand(X[5], zero_at(3))
    exits = np.array([seen["h_exit", step, None] for step in range(5)])
    expected = {
        "h": [seen["h", step, None] for step in range(5)],
        "baseline_h": [toy_by_hand(X[5])[1]["h", step, None] for step in range(5)],
        "out": output,
        "pre": [seen["pre", step, 1][[0, 2]] for step in (4, 1)],
        "pooled": exits.mean(1),
        "length": np.linalg.norm(exits[:, 0], axis=-1),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(result[name], values, atol=2e-4, err_msg=name)
    assert result.h.dims == ("at_step", "at_position", "at_width")
    assert result.pre.dims == ("pre_step", "pre_position", "at_width")
    assert result.pre_step.values.tolist() == [4, 1]


def test_scores_by_step_equal_shorter_runs():
    result = toy_sweep(iv.zero("h", step=2), by_step=True, steps=7)
    by_hand = [[toy_by_hand(x, zero_at(2), steps)[0] for steps in range(1, 8)] for x in X]
    np.testing.assert_allclose(result.y_by_step, by_hand, atol=5e-4)
    assert (result.moved_by_step[:, :2] == 0).all()


@pytest.mark.parametrize("lanes", [1, 8])
def test_halting_scores_the_first_step_that_halts(lanes):
    edits = [EACH_STEP, iv.add("out", [-1.0, 0, 0, 0]), iv.patch("out", donor=np.arange(12))]
    if lanes == 1:
        edits.pop()  # With no donor to record, steps after the halt are skipped.
    full = toy_sweep(edits, examples=12, by_step=True).y_by_step
    halts = full.isel(at_position=0, at_width=0, drop=True) > 1
    last = halts.argmax("at_step").where(halts.any("at_step"), 4)
    result = toy_sweep(edits, examples=12, halt=True, lanes=lanes)
    assert len(np.unique(last)) > 2
    np.testing.assert_array_equal(result.steps_run, last + 1)
    np.testing.assert_allclose(result.y, full.isel(at_step=last), atol=2e-4)
    moved = abs(result.y - result.baseline_y).max(["at_position", "at_width"])
    np.testing.assert_allclose(result.moved, moved, atol=1e-6)


def test_progress_counts_up_to_its_total():
    seen = []
    toy_sweep(EACH_STEP, examples=21, progress=lambda *pair: seen.append(pair))
    assert seen == sorted(seen)
    assert seen[-1][0] == seen[-1][1]


def test_lanes_shrink_to_fit_memory(monkeypatch):
    def lanes(memory):
        monkeypatch.setattr("interventions.planning.job.memory_of", lambda devices: memory)
        return iv.sweep(*toy(), EACH_STEP, metrics=toy_metrics).lanes

    assert lanes(10**9) > lanes(9000) >= lanes(3000) == 1
    with pytest.raises(iv.InputError, match="one row need"):
        lanes(100)


@pytest.mark.slow
def test_use_cpu_cores_makes_a_device_of_each_core_unless_jax_has_started():
    def devices(script):
        script = f"import jax, interventions as iv; {script}; print(jax.device_count('cpu'))"
        only_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
        return int(subprocess.check_output([sys.executable, "-c", script], env=only_cpu))

    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    assert devices("iv.use_cpu_cores()") == min(cores, 16)
    assert devices("jax.devices(); iv.use_cpu_cores()") == 1
