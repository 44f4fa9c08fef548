"""What is laid out on the host. Nothing here compiles."""

import json
import tracemalloc

import jax
import numpy as np
import pytest

import interventions as iv
import llm_jax
from interventions.extend import UNEDITED, Scores, prepare
from interventions.planning.layout import Layout
from interventions.results.frame import Frame
from interventions.running.gradients.gates import Gates
from interventions.store import fingerprint
from tests import stored_plans, stored_runs
from tests.random_grids import RandomGrid
from tests.support import DATA, Toy, toy


def job_of(edits, model_and_data=None, **options):
    defaults = {"seed": 0, "precision": "highest", "lanes": None, "devices": None}
    return prepare(*(model_and_data or toy()), edits, **defaults | options)


def users(job, count):
    """Returns the site and the rank of each slot, and the conditions that use it."""
    return [
        (table.slot.site, table.slot.rank, np.flatnonzero(table.on(np.arange(count))).tolist())
        for table in job.plan.slot_plans
    ]


def frame_of(job):
    return Frame.of(job, Scores({}, {}, None), streams=False)


def inputs_of(job, conditions):
    """Returns what a worker needs for three examples under some conditions, and the runs read."""
    plan = job.plan
    lanes = np.repeat(conditions, 3), np.tile(range(3), len(conditions))
    found = [plan.starts[conditions[conditions >= 0]], plan.present(conditions, 3)]
    for table in plan.slot_plans:
        inputs = table.slot_inputs(*lanes)
        leaves = [
            own if shared is None else np.broadcast_to(shared, (len(inputs.on), *shared.shape))
            for own, shared in zip(inputs.varying, table.shared, strict=True)
        ]
        found += [inputs._replace(varying=leaves), table.donors(*lanes)]
        if table.slot.run == "edited" and inputs.on.any():
            unders = table.unders(lanes[0])[inputs.on]
            found.append(inputs_of(job, unders[::3]))
            steps = inputs.masks.get(job.layout.step_axis, np.ones((len(inputs.on), 1)))[inputs.on]
            assert (plan.stops[unders][:, None] > steps * np.arange(steps.shape[1])).all()
    return jax.tree.leaves(found)


@pytest.mark.parametrize("prompts", [False, True])
def test_a_grid_is_planned_like_the_list_of_its_cells(prompts):
    setting, others = toy(3), [toy(3, seed)[1] for seed in (1, 2)]
    if prompts:
        model = stored_runs.decoder()
        setting = model, llm_jax.encode(model, [[3, 4, 5], [6, 7, 8, 9], [10, 11]])
        others = [llm_jax.encode(model, [[n, 4, 5], [1, n, 8, 9], [2, 1, n]]) for n in (1, 2)]
    sizes, planned = job_of(None, setting).layout.sizes, 0
    for seed in range(25):
        grid = RandomGrid(np.random.default_rng(seed), sizes, 3, others, prompts=prompts)
        try:
            whole = job_of(grid.whole(), setting)
        except iv.InputError:
            with pytest.raises(iv.InputError):
                job_of(list(grid.cells("abc")), setting)
            continue
        planned, shape = planned + 1, whole.grid.shape
        listed = job_of(list(grid.cells(shape)), setting)
        assert whole.program.slots == listed.program.slots, seed
        cells = np.arange(-2, len(whole.grid.conditions))
        for ours, theirs in zip(inputs_of(whole, cells), inputs_of(listed, cells), strict=True):
            np.testing.assert_array_equal(ours, theirs, str(seed), strict=True)
        ours, theirs = (frame_of(job).coords for job in (whole, listed))
        assert ours.keys() - shape == theirs.keys() - {"condition", "alone"}, seed
        for name in ours.keys() - shape:
            by_cell = ours[name].set_dims(shape).values.ravel()
            assert by_cell.tolist() == theirs[name].values.tolist(), (seed, name)
    assert planned >= 12


def test_the_fingerprint_and_the_order_of_conditions_are_those_of_stored_sweeps():
    """Shards take every nth condition of that order, so it must last as well."""
    found = {}
    for name, (model, data, edits) in stored_plans.sweeps().items():
        job = job_of(edits, (model, data))
        digest = fingerprint.of(job, frame_of(job))["edits"]
        found[name] = {"edits": digest, "order": job.plan.order.tolist()}
    assert found == json.loads((DATA / "format-1" / "plans.json").read_text())


def test_each_swept_value_is_resolved_once(monkeypatch):
    masks, calls = Layout.masks, []
    monkeypatch.setattr(Layout, "masks", lambda *given: calls.append(given) or masks(*given))
    where = {"step": iv.each, "position": iv.each([[0], [1, 2]]), "width": iv.each}
    job = job_of(iv.add("h", np.ones(4), strength=iv.each(range(1000)), **where))
    assert (len(job.plan.order), len(calls)) == (5 * 2 * 4 * 1000, 5 + 2 + 4)


def test_the_last_cell_of_a_large_grid_is_checked():
    directions = iv.each([*np.ones((2000, 4)), np.ones(5)])
    with pytest.raises(iv.InputError, match=r"direction=<array 5>.*does not fit"):
        job_of(iv.add("h", directions, step=iv.each))
    gains = iv.each([*range(2000), iv.per_example([1, 2])])
    with pytest.raises(iv.InputError, match="params has 2 values for 7 examples"):
        job_of(iv.apply("h", stored_plans.scaled, {"gain": gains}, step=iv.each))
    with pytest.raises(iv.InputError, match=r"cannot run under jax\.grad"):
        jax.grad(lambda x: job_of(iv.add("h", np.ones(4), strength=iv.each([0.0, x]))))(1.0)


class Wide(Toy):
    def init(self, example):
        return example

    def step(self, carry, example, step, tap):
        return tap("h", carry)

    def readout(self, carry, example, tap):
        return carry

    sites = {"h": iv.Site(("step",), ("width",))}  # noqa: RUF012


jax.tree_util.register_dataclass(Wide, ["weights"], [])


def test_a_sweep_over_a_wide_axis_holds_no_square_of_masks():
    width = 4000
    setting = Wide(np.ones(1)), np.zeros((2, width), np.float32)
    job_of(iv.zero("h"), setting)
    tracemalloc.start()
    (table,) = job_of(iv.zero("h", width=iv.each), setting).plan.slot_plans
    chosen = np.array([0, 7, width - 1, 7])
    masks = table.mask("width", chosen, 0 * chosen)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(masks, np.arange(width) == chosen[:, None])
    assert peak < width**2 / 4


@pytest.mark.parametrize("most_stacked", [0, 1 << 20])
def test_wide_masks_and_arrays_reach_their_lanes(most_stacked, monkeypatch):
    monkeypatch.setattr("interventions.planning.columns._BYTES_STACKED", most_stacked)
    rng = np.random.default_rng(0)
    masks, directions = rng.random((2, 3, 300)) < 0.5, rng.normal(size=(2, 3, 300))
    masks[0], directions[0] = masks[0, 0], directions[0, 0]
    edit = iv.add(
        "h",
        iv.each([directions[0, 0], iv.per_example(directions[1])], name="n"),
        width=iv.each({0: masks[0, 0], 1: iv.per_example(masks[1])}, name="n"),
    )
    (table,) = job_of(edit, (Wide(np.ones(1)), np.zeros((3, 300), np.float32))).plan.slot_plans
    lanes = rng.integers(2, size=20), rng.integers(3, size=20)
    inputs = table.slot_inputs(*lanes)
    np.testing.assert_array_equal(inputs.masks["width"], masks[lanes])
    np.testing.assert_array_equal(inputs.varying[0], directions[lanes].astype(np.float32))


def test_a_condition_is_present_where_it_and_the_run_that_it_reads_have_their_positions():
    model = stored_runs.decoder()
    edit = iv.patch("z", position=0, under=iv.zero("z", position=iv.each))
    plan = job_of(edit, (model, stored_runs.prompts(model))).plan
    expected = np.arange(4)[:, None] < [3, 4, 2]
    np.testing.assert_array_equal(plan.present(np.arange(4), 3), expected)
    np.testing.assert_array_equal(plan.present(2, 3), expected[2])
    assert plan.present(np.array([UNEDITED]), 3).all()


@pytest.mark.parametrize("at_once", [8, 1 << 20])
def test_attribution_sums_the_gates_that_a_condition_selects(at_once, monkeypatch):
    monkeypatch.setattr("interventions.running.gradients.gates._PAIRS_AT_ONCE", at_once)
    places = [iv.places(["step", "width"], [(0, 1), (n, 3)]) for n in (1, 4)]
    position = iv.each([0, iv.per_example([[0, 2], 1])])
    job = job_of(iv.zero("pre", layer=iv.each, position=position, among=iv.each(places)), toy(2))
    (table,) = job.plan.slot_plans
    gates, values = Gates(table, job.layout), np.random.default_rng(0).normal(size=(5, 2, 3, 4))
    for example, own in enumerate([[0, 2], [1]]):
        expected = [
            values[[0, n], layer, :, [1, 3]][:, positions].sum()
            for layer in (0, 1)
            for positions in ([0], own)
            for n in (1, 4)
        ]
        np.testing.assert_allclose(gates.sums(values, np.arange(8), example), expected)
        assert gates.union(np.arange(8), example).sum() == 3 * 2 * 2


def test_a_baseline_comes_first_in_each_condition_and_does_not_move_its_start():
    job = job_of(iv.restore("h", step=iv.each([2, 4])), baseline=iv.noise("h", step=1))
    assert (len(job.grid.conditions), job.plan.baseline) == (2, 2)
    assert users(job, 3) == [("h", 0, [0, 1, 2]), ("h", 1, [0, 1])]
    assert job.plan.starts.tolist() == [2, 4, 1]
    assert job.plan.order.tolist() == [0, 1]
    for nothing in (None, iv.compose()):
        job = job_of(iv.restore("h", step=iv.each([2, 4])), baseline=nothing)
        assert (job.plan.baseline, job.plan.starts.tolist()) == (UNEDITED, [5, 5])


def test_a_run_that_is_read_lacks_the_baseline():
    edit = iv.patch("h_exit", step=iv.each([2, 3]), under=iv.zero("pre", step=1))
    job = job_of(edit, baseline=iv.patch("h", step=1, under=iv.zero("h_update", step=0)))
    assert users(job, len(job.plan.starts)) == [
        ("h", 0, [0, 1, 2]),
        ("h_exit", 0, [0, 1]),
        ("pre", 0, [3, 4]),
        ("h_update", 0, [5]),
    ]
    assert job.plan.slot_plans[0].unders(np.array([0, 1, 2, 4, -1])).tolist() == [5, 5, 5, -1, -1]


def test_conditions_that_read_the_same_run_share_it():
    under = iv.zero("h", step=0, position=iv.each([0, 1]))
    plan = job_of(iv.patch("pre", step=iv.each([1, 3, 2], name="reader"), under=under)).plan
    unders = plan.slot_plans[0].unders(np.arange(6))
    assert unders.tolist() == [6, 6, 6, 9, 9, 9]
    assert plan.stops[unders].tolist() == [4] * 6


def test_a_baseline_must_be_one_run_of_every_example():
    with pytest.raises(iv.InputError, match=r"A baseline is one run, but .* sweeps 'step'"):
        job_of(iv.zero("h"), baseline=iv.zero("h", step=iv.each))
    with pytest.raises(iv.InputError, match="baseline takes one edit"):
        job_of(iv.zero("h"), baseline=[iv.zero("h")])
    model = stored_runs.decoder()
    with pytest.raises(iv.InputError, match="position=3 is not in example 0"):
        job_of(iv.zero("z"), (model, stored_runs.prompts(model)), baseline=iv.zero("z", position=3))
