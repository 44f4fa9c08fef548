"""Things print readably, and running a cell again is both quick and right."""

import jax
import numpy as np
import pytest

import interventions as iv
from tests.support import toy, toy_sweep

CELL = """
def metrics(output, example, unedited):
    return {"total": (output * WEIGHTS).sum()}

edit = iv.apply("h", lambda x, gain: gain * x + SHIFT, iv.each(gains), step=4)
peak = iv.record("h", name="peak", step=4, fn=lambda x: SCALE * x.max())
result = iv.sweep(*toy(), edit, metrics=metrics, record=peak, lanes=1)
estimate = iv.attribute(*toy(), edit, objective=lambda y, x: (y * WEIGHTS).sum(), lanes=1)
"""


def test_a_cell_that_defines_its_functions_again_compiles_nothing(compilations):
    space = {"iv": iv, "toy": toy, "WEIGHTS": np.arange(4.0), "SHIFT": 0.0, "SCALE": 1.0}
    exec(CELL, space | {"gains": [0.0, 0.5]})
    compilations.clear()
    exec(CELL, space := space | {"gains": [1.0, 3.0, 4.0]})
    assert compilations == []
    assert (space["result"].total[:, 0] == space["result"].baseline_total).all()


@pytest.mark.parametrize("inside_jit", [False, True])
def test_a_function_whose_globals_have_changed_is_not_taken_for_the_old_one(inside_jit):
    space = {"jit": jax.jit if inside_jit else lambda f: f, "SHIFT": np.zeros(4)}
    exec("shifted = lambda x: jit(lambda x: x + SHIFT)(x)", space)
    edit = iv.apply("h", space["shifted"], step=4)
    assert not toy_sweep(edit).moved.any()
    space["SHIFT"] = np.ones(4)
    assert toy_sweep(edit).moved.all()


def test_a_model_whose_globals_have_changed_is_not_either(monkeypatch):
    before = toy_sweep().y
    monkeypatch.setattr(type(toy()[0]), "readout", lambda self, h, x, tap: tap("out", 4 * h))
    np.testing.assert_allclose(toy_sweep().y, 2 * before, 1e-6)


def test_models_edits_and_records_print_readably(trained, llama):
    assert "z_L_update    step, cycle, l_cycle" in repr(trained)
    assert str(llama).startswith(
        "Llama: 4 layers, width 24, 6 heads on 2 KV heads, float32, 31,224"
    )
    assert "head, position, key" in repr(llama.sites)
    edit = iv.add(["h", "pre"], np.ones((3, 4)), strength=iv.each(range(9)), step=[1, 2])
    assert repr(edit) == (
        "add(each(['h', 'pre']), direction=<array 3 x 4>, "
        "strength=each([0.0, 1.0, 2.0, ... 9 in all]), step=[1, 2])"
    )
    assert repr(iv.record("h", mean="width", step=0)) == "record('h', mean=['width'], step=0)"
