"""Columns of the user's own in results."""

import numpy as np
import pytest
import xarray as xr

import interventions as iv
from tests.support import toy_sweep

ZERO = iv.zero("h", step=iv.each([1, 3]))


def test_labels_add_override_and_remove_columns_and_change_no_number():
    plain = toy_sweep(ZERO)
    result = toy_sweep(ZERO.labelled(role="state", dose=np.float32(0.5), site="H"))
    assert [result[name].item() for name in ("role", "dose", "site")] == ["state", 0.5, "H"]
    xr.testing.assert_identical(result.drop_vars(["role", "dose", "site"]), plain.drop_vars("site"))
    assert "site" not in toy_sweep(ZERO.labelled(site=None)).coords


def test_each_edit_of_a_list_has_its_own_labels():
    one = iv.zero("h", step=0)
    both = iv.compose(one.labelled(role="a", size=2), iv.compose().labelled(role="b"))
    result = toy_sweep([ZERO.labelled(size=1), one.labelled(size=5).labelled(step="first"), both])
    assert result["size"].values.tolist() == [1, 1, 5, 2]
    assert result.step.values.tolist() == [1, 3, "first", 0]
    assert result.role.values.tolist() == ["", "", "", "a & b"]
    assert set(iv.table(result).role) == {"", "a & b"}


def test_a_stored_sweep_resumes_under_new_labels(tmp_path):
    toy_sweep(ZERO, out=tmp_path)
    files = sorted(tmp_path.rglob("0*"))
    toy_sweep(ZERO.labelled(role="state"), out=tmp_path)
    assert sorted(tmp_path.rglob("0*")) == files
    assert iv.open_results(tmp_path).role == "state"


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"edit": "mine"}, r"compose\(edit, name="),
        ({"example": 1}, "already use the name 'example'"),
        ({"present": 1}, "already use"),
        ({"baseline_moved": 1}, "already use"),
        ({"role": ["a", "b"]}, "text or one number"),
        ({"role": iv.each(["a", "b"])}, "text or one number"),
        ({"step": 1}, "sweeps 'step'"),
        ({"moved": 1}, "names both a result and a coordinate"),
    ],
)
def test_a_bad_label_is_refused(columns, message):
    with pytest.raises(iv.InputError, match=message):
        toy_sweep(ZERO.labelled(**columns))


def test_a_label_may_not_name_an_axis_of_a_metric():
    with pytest.raises(iv.InputError, match="already use the name 'y_0'"):
        toy_sweep(ZERO.labelled(y_0=1), metrics=lambda output, *_: {"y": output})


def test_fields_are_arguments_and_label_the_examples_of_a_stored_sweep(trained, puzzles, tmp_path):
    groups, doses = ["a", 'é, "b"', "a"], [0.0, 2.0, 1.0]
    data, push = puzzles[:3].with_fields(group=groups, dose=doses), np.ones(trained.config.width)
    read = iv.add("z_H", push, strength=iv.field("dose"), step=1)
    given = iv.add("z_H", push, strength=iv.per_example(doses), step=1)
    result = iv.sweep(trained, data, [read, given], steps=2, record="z_H", out=tmp_path)
    np.testing.assert_array_equal(result.z_H[:, 0], result.z_H[:, 1])
    assert (result.z_H[:, 0] != result.baseline_z_H).any(result.z_H.dims[2:]).values.tolist() == [
        dose > 0 for dose in doses
    ]
    assert iv.open_results(tmp_path).group.values.tolist() == groups
