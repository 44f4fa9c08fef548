"""Mistakes are named before anything compiles."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import interventions as iv
from tests.support import Toy, toy, toy_metrics, toy_sweep

MISTAKES = {
    "Did you mean 'h_exit'?": lambda: toy_sweep(iv.zero("H_exit")),
    "Did you mean 'pre'?": lambda: toy_sweep(record="prr"),
    "step=5 is out of range: at site 'h', step runs from 0 to 4": lambda: toy_sweep(
        iv.zero("h", step=5)
    ),
    "step=-6 is out of range": lambda: toy_sweep(iv.zero("h", step=iv.each([0, -6]))),
    "source_step=9 is out of range": lambda: toy_sweep(iv.patch("h", source_step=9)),
    "step=slice(0, 9, None) is out of range": lambda: toy_sweep(iv.zero("h", step=slice(0, 9))),
    "position=[] selects nothing": lambda: toy_sweep(iv.zero("h", position=[])),
    "step=1.5 is not a selection": lambda: toy_sweep(iv.zero("h", step=1.5)),
    "step=True is not a selection": lambda: toy_sweep(iv.zero("h", step=True)),
    "'h' has no axis 'layer'. It has: step, position, width": lambda: toy_sweep(
        iv.zero("h", layer=0)
    ),
    "'out' has no axis 'step'": lambda: toy_sweep(iv.zero("out", step=0)),
    "step must be one number": lambda: toy_sweep(iv.freeze("h", step=[1, 2])),
    "Only a state can be reset": lambda: toy_sweep(iv.reset("pre")),
    "donor=7 is outside the examples": lambda: toy_sweep(iv.patch("h", donor=7)),
    "2 donors for 7 examples": lambda: toy_sweep(iv.patch("h", donor=[0, 1])),
    "A donor is an index": lambda: toy_sweep(iv.patch("h", donor="next")),
    "The donors have shapes": lambda: toy_sweep(iv.patch("h", donor=np.ones((7, 2, 4)))),
    "patch needs a donor": lambda: iv.patch("h"),
    "at least two examples": lambda: toy_sweep(iv.resample("h"), examples=1),
    "(position: 3, width: 4)": lambda: toy_sweep(iv.add("h", np.ones(5))),
    "does not fit its site": lambda: toy_sweep(iv.project_out("h", np.ones(3))),
    "it returns (4,)": lambda: toy_sweep(iv.apply("h", lambda x: x[0])),
    "NaN or infinity": lambda: iv.add("h", [np.nan] * 4),
    "strength=each([...])": lambda: iv.add("h", np.ones(4), strength=[1, 2]),
    "scale=each needs its values": lambda: toy_sweep(iv.noise("h", scale=iv.each)),
    "the same value twice": lambda: toy_sweep(iv.zero("h", step=iv.each([4, -1]))),
    "two different sets of values": lambda: toy_sweep(
        iv.compose(iv.zero("h", step=iv.each), iv.zero("pre", step=iv.each([1])))
    ),
    "the limit is 1,000,000": lambda: toy_sweep(
        iv.noise("h", scale=iv.each(range(2000)), sample=iv.each(range(2000)))
    ),
    "The results would take": lambda: toy_sweep(
        iv.noise("h", sample=iv.each(range(500))), record="pre", steps=50_000, examples=10_000
    ),
    "Cannot average 'h' over 'step'": lambda: toy_sweep(record=iv.record("h", mean="step")),
    "Two results are named 'h'": lambda: toy_sweep(record=["h", iv.record("h", step=0)]),
    "steps must be a whole number": lambda: toy_sweep(steps=0),
    "nothing to measure": lambda: iv.sweep(*toy()),
    "There are no examples": lambda: toy_sweep(examples=0),
    "Expected an edit": lambda: toy_sweep("h"),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_before_anything_compiles(message, compilations):
    with pytest.raises(iv.InputError, match=re.escape(message)):
        MISTAKES[message]()
    assert not compilations


def test_an_output_of_nan_is_never_scored():
    with pytest.raises(iv.InputError, match=r"NaN for example \d under apply\('h'"):
        toy_sweep(iv.apply("h", lambda x: x * jnp.nan, step=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sites": Toy.sites | {"ghost": iv.Site((), ())}}, "never taps: ghost"),
        ({"sites": Toy.sites | {"pre": Toy.sites["h"]}}, "its table says"),
        ({"readout": lambda self, h, x, tap: tap("new", h)}, "its table of sites lacks"),
        ({"readout": lambda self, h, x, tap: tap("out", tap("out", h))}, "taps out twice"),
    ],
)
def test_a_model_must_match_its_table_of_sites(change, message):
    wrong = jax.tree_util.register_dataclass(
        dataclasses.dataclass(frozen=True)(type("Wrong", (Toy,), change))
    )
    model, data = toy()
    with pytest.raises(iv.InputError, match=message):
        iv.sweep(wrong(model.weights), data, metrics=toy_metrics)


@pytest.mark.parametrize(
    ("message", "call"),
    {
        "runs on puzzles, not on ndarray": lambda hrm, llm, p: iv.sweep(hrm, p.question),
        "runs on puzzles, not on dict": lambda hrm, llm, p: iv.sweep(hrm, {"tokens": p.tokens}),
        "arrays of numbers, not ['12.']": lambda hrm, llm, p: iv.sweep(hrm, ["12.", "34."]),
        "not on list. Make them with llm_jax.encode": lambda hrm, llm, p: iv.sweep(llm, ["Hi"]),
        "not on ndarray. Make them with": lambda hrm, llm, p: iv.attribute(
            llm, p.tokens, iv.zero("z"), objective=sum
        ),
        "one model at a time": lambda hrm, llm, p: iv.run([hrm, hrm], p),
        "convert.load('bundled')": lambda hrm, llm, p: iv.lens("bundled", p),
        "The model comes first": lambda hrm, llm, p: iv.estimate(p, hrm),
        "Expected an edit": lambda hrm, llm, p: iv.sweep(hrm, p, ["z_H", "z_L"]),
        "A site is a name": lambda hrm, llm, p: iv.sweep(hrm, p, record=[3]),
        "record takes a site": lambda hrm, llm, p: iv.sweep(hrm, p, record=True),
        "metrics is a function": lambda hrm, llm, p: iv.sweep(hrm, p, metrics=["solved"]),
        "objective is a function": lambda hrm, llm, p: iv.attribute(
            hrm, p, iv.zero("z_H"), objective="solved"
        ),
    }.items(),
)
def test_an_argument_of_the_wrong_kind_is_named(message, call, trained, llama, puzzles):
    with pytest.raises(iv.InputError, match=re.escape(message)):
        call(trained, llama, puzzles)
