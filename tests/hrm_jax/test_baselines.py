"""The baselines against independent references, and the bundled ones against their configs."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import convert
import interventions as iv
from convert import sources, weights
from experiments.commands import train
from hrm_jax import Config, Reasoner, build, cost
from hrm_jax.training.losses import Batch, truncated_step

SIZES = {"width": 16, "heads": 2, "L_layers": 2, "puzzle_width": 16, "cells": 9, "expansion": 1}
TOKENS = np.random.default_rng(0).integers(11, size=9)
EXAMPLE = Batch(TOKENS, TOKENS, np.int32(0))


def make(arch, **changes):
    return jax.jit(lambda: build(Config(arch=arch, **SIZES | changes), nnx.Rngs(0)))()


@jax.jit
def two_steps(model):
    carry = model.init(EXAMPLE)
    for step in range(2):
        carry = model.step(carry, EXAMPLE, step, iv.Tap())
    return carry[0]


@pytest.mark.parametrize(("arch", "passes"), [("recurrent", 8), ("transformer", 1)])
def test_a_flat_transformer_is_its_equation(arch, passes):
    """The stack itself is checked against upstream's outputs, as HRM's."""
    model = make(arch)
    stack = jax.jit(lambda x: model.stack(x, iv.Tap()))
    z = model.z_init[...] if arch == "recurrent" else 0
    for _ in range(passes):
        z = stack(z + model.embed(EXAMPLE))
    np.testing.assert_allclose(two_steps(model), z, atol=1e-4)


def test_the_gru_is_torchs():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    model = jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(np.float32), make("gru"))
    ours, theirs = model.stack.blocks, torch.nn.GRU(16, 16, 2)
    parts = {
        "weight_ih": ours.from_input,
        "weight_hh": ours.from_state,
        "bias_ih": ours.input_bias,
        "bias_hh": ours.state_bias,
    }
    theirs.load_state_dict(
        {
            f"{name}_l{n}": torch.tensor(np.array(x[n]).T)
            for name, x in parts.items()
            for n in (0, 1)
        }
    )
    expected = theirs(torch.tensor(np.array(model.embed(EXAMPLE))))[0].detach()
    np.testing.assert_allclose(two_steps(model), expected, atol=1e-5)


@pytest.mark.slow
def test_a_flat_models_gradient_flows_through_its_last_pass_alone():
    model = make("recurrent", L_layers=1)
    start, x = model.init(EXAMPLE), model.embed(EXAMPLE)
    before = start.z
    for _ in range(3):
        before = model.stack(before + x, iv.Tap())

    def size(fn):
        return jax.jit(jax.grad(lambda model: fn(model)[:, 0].sum()))(model).stack.blocks.mlp.down[
            ...
        ]

    found = size(lambda model: truncated_step(model, start, EXAMPLE, "one_step").z)
    np.testing.assert_allclose(
        found, size(lambda model: model.stack(before + x, iv.Tap())), atol=1e-4
    )


def products(jaxpr):
    """Counts the FLOPs of a traced program's matrix products."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            summed = [
                equation.invars[0].aval.shape[n] for n in equation.params["dimension_numbers"][0][0]
            ]
            total += 2 * equation.outvars[0].aval.size * np.prod(summed)
        elif inner := equation.params.get("jaxpr"):
            total += equation.params.get("length", 1) * products(getattr(inner, "jaxpr", inner))
    return total


@pytest.mark.parametrize("name", ["hrm-sudoku", "trm-sudoku", "recurrent-sudoku", "gru-sudoku"])
def test_flops_are_those_of_the_traced_program(name):
    config, example = train.read_config(name).model, Batch(*np.ones((2, 81), int), np.int32(0))
    traced = jax.make_jaxpr(
        lambda model, example: model.step(model.init(example), example, 0, iv.Tap())
    )
    assert cost.step_flops(config, 81) == products(traced(weights.blueprint(config), example).jaxpr)


@pytest.mark.parametrize(
    ("arch", "millions"), [("recurrent", 27), ("universal", 28), ("transformer", 27), ("gru", 25)]
)
def test_configs_have_the_papers_layers_and_widths(arch, millions):
    model = weights.blueprint(train.read_config(f"{arch}-sudoku").model)
    assert round(cost.parameters(model) / 1e6) == millions


def test_the_bundled_baselines_have_equal_sizes_data_and_budgets():
    jobs = {
        name: json.loads((run / "manifest.json").read_text())["job"]
        for name, run in sources.BASELINES.items()
    }
    for key in ("updates", "batch", "data_sha256", "optimizer", "objective", "seed"):
        assert len({json.dumps(job[key]) for job in jobs.values()}) == 1
    for name, job in jobs.items():
        model, run = convert.load(name), train.read_config(name.removeprefix("bundled:"))
        assert sources.locate(name).name == f"step_{run.updates}" == f"step_{job['updates']}"
        assert model.config == run.model
        assert cost.parameters(model) == pytest.approx(137_858, rel=0.03)


def test_what_a_baseline_cannot_do_is_refused(tmp_path):
    with pytest.raises(iv.InputError, match="no PyTorch format"):
        convert.save(convert.load("bundled:small-gru"), tmp_path / "out", to="torch")
    with pytest.raises(iv.InputError, match=r"Choose from: .*bundled:small-gru"):
        convert.load("bundled:gru")
    with pytest.raises(iv.InputError, match="one pass"):
        Config.checked({"arch": "transformer", "steps": 16}, "It")
    with pytest.raises(iv.InputError, match=r"hrm_jax\.build"):
        Reasoner(Config(arch="gru", **SIZES), nnx.Rngs(0))
    assert not list(tmp_path.iterdir())
