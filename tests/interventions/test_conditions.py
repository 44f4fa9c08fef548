"""`pick` and `grid_of` find conditions in the result of a list of edits."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import interventions as iv
from tests.support import toy_sweep

EDITS = {
    "grid": iv.zero("h", step=iv.each([3, 1, "all"]), position=iv.each([2, 0])),
    "named": iv.zero("h", step=iv.each({"early": 0, "late": 4}, name="when")),
    "single": iv.zero("h", step=2),
}


@pytest.fixture(scope="module")
def listed():
    return toy_sweep([iv.compose(edit, name=name) for name, edit in EDITS.items()])


@pytest.mark.parametrize("name", EDITS)
def test_a_listed_edit_comes_back_as_its_own_sweep(listed, name):
    alone, found = toy_sweep(iv.compose(EDITS[name], name=name)), iv.grid_of(listed, name)
    xr.testing.assert_allclose(found, alone)
    assert found.attrs["grid"] == alone.attrs["grid"]
    pd.testing.assert_frame_equal(iv.table(found), iv.table(alone), check_like=True)


def test_dimensions_can_be_named_in_any_order(listed):
    turned = iv.grid_of(listed, "grid", "position", "site", "step")
    assert turned.y.shape[1:4] == (2, 1, 3)
    np.testing.assert_array_equal(
        turned.y.sel(position=0, site="h", step="all"), listed.y.isel(condition=5)
    )


def test_pick_keeps_the_conditions_with_all_the_labels(listed):
    assert iv.pick(listed, edit="grid", position=0).condition.values.tolist() == [1, 3, 5]
    assert iv.pick(listed.y, step="all", position=2).condition.values.tolist() == [4]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda r: iv.pick(r, edit="grid", step="3"), r"step is one of \[3, 1, 'all'\]"),
        (lambda r: iv.pick(r, stop=3), "Did you mean 'step'"),
        (lambda r: iv.pick(iv.grid_of(r, "grid"), step=3), "with sel"),
        (lambda r: iv.grid_of(r, "grid", "step"), "not one grid"),
        (lambda r: iv.grid_of(r.isel(condition=slice(1, None)), "grid"), "not one grid"),
    ],
)
def test_what_is_not_there_is_refused(listed, call, message):
    with pytest.raises(iv.InputError, match=message):
        call(listed)
