"""Fields of puzzles: they follow their examples into metrics, edits and records."""

import jax
import numpy as np
import pytest
import xarray as xr

import interventions as iv
from hrm_jax import maze
from interventions.extend import Examples, digest

CELLS = np.array([5, 17, 40, 63])


@pytest.fixture(scope="module")
def data(puzzles):
    return puzzles[:4].with_fields(
        cell=CELLS,
        weights=np.arange(8.0).reshape(4, 2),
        group=["a", "b", "a", "long name"],
        several=[[1], [2, 3], [4], [5, 6, 7]],
    )


def own_values(output, example, *others):
    cell = example.fields["cell"]
    return {"digit": example.solution[cell], "total": example.fields["weights"].sum()}


def test_fields_survive_indexing_and_joining(data):
    mixed = data[[3, 0]] + data[1] + data[np.array([False, False, True, False])]
    assert mixed.fields["cell"].tolist() == [63, 5, 17, 40]
    assert mixed.fields["group"].tolist() == ["long name", "a", "b", "a"]
    assert [x.tolist() for x in mixed.fields["several"]] == [[5, 6, 7], [1], [2, 3], [4]]
    np.testing.assert_array_equal(mixed.question, data.question[[3, 0, 1, 2]])
    assert jax.tree.map(lambda x: x[2:], data).fields["group"].tolist() == ["a", "long name"]
    mazes = maze.generate(2, 7, shortest=4).with_fields(group="small", size=[1, 2])
    assert (mazes[1] + mazes).fields["size"].tolist() == [2, 1, 2]


def test_data_without_fields_has_the_digest_of_its_two_arrays(puzzles):
    assert digest(puzzles) == digest({"question": puzzles.question, "solution": puzzles.solution})


def test_metrics_edits_and_records_read_indices_by_example_own(trained, data):
    order = [2, 0, 3]
    other = data[[1, 1, 0]]

    def swept(cell, several):
        edit = iv.patch("z_H", step=1, position=several, donor=data[[0, 1, 2]])
        record = iv.record("z_H_exit", step=1, position=cell)
        options = {"metrics": own_values, "reference": other, "record": record, "steps": 2}
        return iv.sweep(trained, data[order], edit, **options)

    result = swept(iv.field("cell"), iv.field("several"))
    assert result.digit.values.tolist() == data.solution[order, CELLS[order]].tolist()
    assert result.baseline_total.values.tolist() == [9, 1, 13]
    assert result.reference_total.values.tolist() == [5, 5, 1]
    by_hand = swept(iv.per_example(CELLS[order]), iv.per_example([[4], [1], [5, 6, 7]]))
    xr.testing.assert_equal(result.z_H_exit.variable, by_hand.z_H_exit.variable)
    assert (result.z_H_exit != result.baseline_z_H_exit).any("at_width").all()


def test_a_field_is_an_argument_as_per_example_is(trained, data):
    rng, width = np.random.default_rng(0), trained.config.width
    values = {
        "direction": rng.normal(size=(4, width)),
        "strength": [1.0, 0.0, -2.0, 3.0],
        "basis": [rng.normal(size=(rank, width)) for rank in (1, 3, 2, 1)],
    }

    def edit(own):
        added = iv.add("z_H", own("direction"), strength=iv.each([own("strength"), 1]))
        gain = iv.apply("z_L", lambda x, p: x * p["gain"], {"gain": own("strength")})
        return iv.compose(added, gain, iv.project_out("z_H", own("basis")))

    fielded = data.with_fields(**values)[[3, 1]]
    listed = edit(lambda name: iv.per_example([values[name][3], values[name][1]]))
    ours, theirs = (
        iv.sweep(trained, fielded, x, record="logits", steps=1) for x in (edit(iv.field), listed)
    )
    xr.testing.assert_equal(ours, theirs)
    assert ours.group.values.tolist() == ["long name", "b"]
    assert ours.field_strength.values.tolist() == [3, 0]


def test_a_number_too_large_for_a_device_is_never_wrapped(data):
    assert "serial" not in data.with_fields(serial=2**40).fields.for_devices()


def test_whole_numbers_that_may_be_indices_or_examples_are_refused():
    examples = Examples(object(), np.array([2, 0, 1]))
    with pytest.raises(iv.InputError, match="may be indices or other examples"):
        examples.donors(np.array([1, 1, 0]))
    assert examples.donors(iv.per_example([1, 1, 0])).tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, d: d.with_fields(cell=[1, 2]), "'cell' has 2 values for 4 examples"),
        (lambda m, d: d.with_fields(x=[1, "a", 2, 3]), "Example 1 has 'a' as its 'x'"),
        (lambda m, d: d.with_fields(x=[1, None, 2, 3]), "Example 1 has None"),
        (lambda m, d: d + d.with_fields(x=1), "Only one of the two sets has the field 'x'"),
        (lambda m, d: iv.sweep(m, d, iv.zero("z_H", step=iv.field("cel"))), "Did you mean 'cell'"),
        (lambda m, d: iv.sweep(m, d, iv.zero("z_H", step=iv.field("cell"))), "Example 1: step"),
        (lambda m, d: iv.sweep(m, d, iv.patch("z_H", donor=iv.field("cell"))), "once the data is"),
        (lambda m, d: iv.sweep(m, d, iv.zero("z_H", position=[[1], [2, 3]])), "per_example"),
        (
            lambda m, d: iv.sweep(m, d, metrics=lambda o, e, u: {"x": e.fields["group"]}),
            "only fields whose values are numbers",
        ),
        (
            lambda m, d: iv.sweep(m, d.with_fields(x=1), reference=d[0]),
            "reference .* needs the field 'x'",
        ),
    ],
)
def test_mistakes(trained, data, mistake, message):
    with pytest.raises(iv.InputError, match=message):
        mistake(trained, data)
