"""Each edit, against a NumPy loop that runs every step of every condition."""

import jax.numpy as jnp
import numpy as np
import pytest

import interventions as iv
from tests.support import toy, toy_by_hand, toy_sweep

X = toy()[1]
CLEAN = [toy_by_hand(x)[1] for x in X]
V = np.array([1.0, -2.0, 0.5, 3.0])
PLANE = np.array([[1.0, 1, 0, 0], [0, 2, 0, 0], [3, 1, 0, 0]])
OTHERS = toy(seed=1)[1]


def assert_runs_as(values, hook):
    """`hook(example, site, step, layer, value, seen)` says by hand what the edit does."""
    by_hand = [toy_by_hand(x, lambda *at, i=i: hook(i, *at))[0] for i, x in enumerate(X)]
    np.testing.assert_allclose(values, by_hand, atol=2e-4)


def only(site, steps, change, layer=None):
    def hook(i, at_site, step, at_layer, value, seen):
        if at_site == site and step in steps and layer in (None, at_layer):
            return change(i=i, step=step, layer=at_layer, value=value, seen=seen)

    return hook


def mean_of(site, step, layer):
    return np.mean([clean[site, step, layer] for clean in CLEAN], axis=0)


ALL = range(5)
CASES = {
    "zero": (iv.zero("h", step=3), only("h", [3], lambda value, **_: 0 * value)),
    "zero a selection": (
        iv.zero("pre", step=[1, -1], layer=0, position=slice(1, None), width=[0, 3]),
        only("pre", [1, 4], lambda value, **_: value * [[1] * 4, *[[0, 1, 1, 0]] * 2], layer=0),
    ),
    "zero the readout": (
        iv.zero("out", position=0),
        only("out", [None], lambda value, **_: value * [[0], [1], [1]]),
    ),
    "mean": (
        iv.mean("pre", step=[2, 3]),
        only(
            "pre",
            [2, 3],
            lambda step, layer, **_: np.tile(mean_of("pre", step, layer).mean(0), (3, 1)),
        ),
    ),
    "mean per position": (
        iv.mean("h", per_position=True),
        only("h", ALL, lambda step, **_: mean_of("h", step, None)),
    ),
    "mean of the readout": (
        iv.mean("out", per_position=True),
        only("out", [None], lambda **_: mean_of("out", None, None)),
    ),
    "reset": (iv.reset("h", step=4), only("h", [4], lambda **_: np.full((3, 4), 0.5))),
    "reset an update": (
        iv.reset("h_update", step=4, layer=0),
        only("h_update", [4], lambda **_: np.full((3, 4), 0.5), layer=0),
    ),
    "freeze": (
        iv.freeze("h", step=1),
        only("h", [2, 3, 4], lambda seen, **_: seen["h_exit", 1, None]),
    ),
    "freeze the updates": (
        iv.freeze("h_update", step=1),
        only("h_update", [2, 3, 4], lambda seen, **_: seen["h_exit", 1, None]),
    ),
    "freeze what is no state": (
        iv.freeze("pre", step=2, layer=0),
        only("pre", [3, 4], lambda seen, **_: seen["pre", 2, 0], layer=0),
    ),
    "patch from one example": (
        iv.patch("pre", step=4, layer=0, donor=2),
        only("pre", [4], lambda **_: CLEAN[2]["pre", 4, 0], layer=0),
    ),
    "patch from another step": (
        iv.patch("h", step=3, source_step=1),
        only("h", [3], lambda i, **_: CLEAN[i]["h", 1, None]),
    ),
    "patch from a later step of each one's donor": (
        iv.patch("h", step=2, source_step=4, donor=np.roll(np.arange(7), -1)),
        only("h", [2], lambda i, **_: CLEAN[(i + 1) % 7]["h", 4, None]),
    ),
    "patch from other data": (
        iv.patch("h", step=4, donor=OTHERS),
        only("h", [4], lambda i, **_: toy_by_hand(OTHERS[i])[1]["h", 4, None]),
    ),
    "project out a vector": (
        iv.project_out("h", V),
        only("h", ALL, lambda value, **_: value - np.outer(value @ V, V) / (V @ V)),
    ),
    "project out dependent rows": (
        iv.project_out("h", PLANE, step=3),
        only("h", [3], lambda value, **_: value * [0, 0, 1, 1]),
    ),
    "add": (
        iv.add("h", V, strength=-0.3, step=3, position=1),
        only("h", [3], lambda value, **_: value - 0.3 * np.outer([0, 1, 0], V)),
    ),
    "apply": (iv.apply("h", jnp.abs, step=3), only("h", [3], lambda value, **_: abs(value))),
    "apply with params": (
        iv.apply("h", lambda x, p: x * p["gain"] + p["shift"], {"gain": 0.5, "shift": V}, step=4),
        only("h", [4], lambda value, **_: 0.5 * value + V),
    ),
    "zero, then add": (
        iv.compose(iv.zero("h", step=4), iv.add("h", V, step=4)),
        only("h", [4], lambda **_: np.tile(V, (3, 1))),
    ),
    "add, then zero": (
        iv.compose(iv.add("h", V, step=4), iv.zero("h", step=4)),
        only("h", [4], lambda value, **_: 0 * value),
    ),
    "freeze holds the edited run, not the baseline": (
        iv.compose(iv.zero("h", step=1), iv.freeze("h", step=2)),
        only(
            "h",
            [1, 3, 4],
            lambda step, value, seen, **_: 0 * value if step == 1 else seen["h_exit", 2, None],
        ),
    ),
}


@pytest.fixture(scope="module")
def together():
    return toy_sweep([edit for edit, _ in CASES.values()])


@pytest.mark.parametrize("case", CASES)
def test_edit_does_what_it_says_alone_and_among_all_the_others(case, together):
    edit, hook = CASES[case]
    alone = toy_sweep(edit)
    assert (alone.moved > 1e-3).any()
    assert_runs_as(alone.y, hook)
    assert_runs_as(together.y.sel(condition=list(CASES).index(case)), hook)


def test_resample_takes_another_example_chosen_by_seed_and_sample():
    def donors(**options):
        result = toy_sweep(iv.resample("out", sample=iv.each(range(20))), **options)
        same = (result.y == result.baseline_y.rename(example="donor")).all(
            ["at_position", "at_width"]
        )
        assert (same.sum("donor") == 1).all()
        return same.argmax("donor").values

    drawn = donors()
    assert (drawn != np.arange(7)[:, None]).all()
    assert set(drawn.flat) == set(range(7))
    np.testing.assert_array_equal(drawn, donors(lanes=1))
    assert (drawn != donors(seed=1)).any()


def test_noise_is_normal_with_the_given_scale_and_independent_everywhere():
    noise = iv.noise("pre", scale=iv.each([1.0, 3.0]), sample=iv.each(range(30)))
    drawn = toy_sweep(iv.compose(iv.zero("pre"), noise), record="pre").pre
    np.testing.assert_allclose(drawn.sel(scale=3.0), 3 * drawn.sel(scale=1.0), rtol=1e-6)
    unit = drawn.sel(scale=1.0)
    assert abs(unit.mean()) < 0.03
    assert abs(unit.std() - 1) < 0.03
    for axis in unit.dims:
        first, second = (unit.isel({axis: i}).values.ravel() for i in (0, 1))
        assert abs(np.corrcoef(first, second)[0, 1]) < 0.15, axis


def test_noise_depends_on_the_seed_but_not_on_chunks_or_other_examples():
    edit = iv.noise("out")
    result = toy_sweep(edit).y
    np.testing.assert_allclose(toy_sweep(edit, lanes=1, examples=3).y, result[:3], atol=1e-5)
    assert abs(toy_sweep(edit, seed=1).y - result).max() > 0.5


def test_swept_arrays_reach_their_own_conditions():
    directions = np.eye(4)
    result = toy_sweep(iv.add("out", iv.each(directions), strength=iv.each([1, -2])))
    shift = (result.y - result.baseline_y).mean(["example", "at_position"])
    np.testing.assert_allclose(shift, directions[:, None] * [[1], [-2]], atol=1e-6)
    ranks = toy_sweep(iv.project_out("out", iv.each({r: directions[:r] for r in (1, 2, 3, 4)})))
    zeroed = (abs(ranks.y) < 1e-6).all(["example", "at_position"]).sum("at_width")
    np.testing.assert_array_equal(zeroed, ranks.basis)
    gains = toy_sweep(iv.apply("out", lambda x, p: x * p["gain"], {"gain": iv.each([2.0, 3.0])}))
    np.testing.assert_allclose(gains.y.sel(gain=3.0), 3 * gains.baseline_y, rtol=1e-6)


def test_an_edit_prints_as_it_was_written():
    edit = iv.compose(iv.zero("h", step=iv.each), iv.add("h", V, position=2))
    assert repr(edit) == (
        "compose(zero('h', step=each), add('h', direction=<array 4>, strength=1.0, position=2))"
    )
