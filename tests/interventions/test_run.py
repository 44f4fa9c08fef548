"""`run` is a sweep's forward pass, and JAX's transformations of it are right."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import interventions as iv
import llm_jax
from tests.decoders import random_ids
from tests.support import toy, toy_by_hand, toy_sweep

MODEL, DATA = toy(3)


def assert_differentiates(function, x, *, step, rtol):
    """Compares grad and jvp with central differences, along two random directions."""
    value, gradient = jax.jit(function), jax.jit(jax.grad(function))(x)
    forward = jax.jit(lambda direction: jax.jvp(function, (x,), (direction,))[1])
    for seed in range(2):
        rng = np.random.default_rng(seed)
        way = jax.tree.map(lambda leaf: rng.normal(size=np.shape(leaf)).astype("f"), x)  # noqa: B023
        ends = [value(jax.tree.map(lambda a, b: a + s * b, x, way)) for s in (step, -step)]  # noqa: B023
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, way)))
        assert abs(slope) > 1e-3
        np.testing.assert_allclose([slope, forward(way)], (ends[0] - ends[1]) / (2 * step), rtol)


def start_of(width, count):
    rng = np.random.default_rng(0)
    shapes = {"directions": (count, width), "basis": (2, width), "gain": (), "scale": ()}
    return {name: 0.3 * rng.normal(size=shape).astype("f") for name, shape in shapes.items()}


def test_gradients_through_a_reasoner_equal_finite_differences(trained, puzzles):
    def loss(x):
        edit = iv.compose(
            iv.add("z_H", iv.per_example(x["directions"]), step=0, position=iv.per_example([3, 9])),
            iv.project_out("z_L_update", x["basis"], cycle=0),
            iv.apply("L.z", lambda z, gain: (1 + gain) * z, x["gain"], head=1),
            iv.noise("input", scale=x["scale"], step=1),
        )
        return iv.run(trained, puzzles[:2], edit, steps=2, objective=puzzles.objective).sum()

    assert_differentiates(loss, start_of(64, 2), step=3e-4, rtol=0.02)


@pytest.fixture(scope="module")
def prompts(llama):
    return llm_jax.encode(llama, random_ids(3, 6), answer=[[4, 5], [6]], foil=[[7], [8, 9]])


def test_gradients_through_a_decoder_equal_finite_differences(llama, prompts):
    def loss(x):
        early = iv.add("resid_pre", iv.per_example(x["directions"]), strength=x["gain"], layer=0)
        edit = iv.compose(
            iv.patch("z", under=early, layer=1),
            iv.project_out("mlp_out", x["basis"], layer=2, position=iv.per_example([1, -1])),
            iv.noise("v", scale=x["scale"], layer=2),
        )
        return iv.run(llama, prompts, edit, objective=prompts.objective).sum()

    assert_differentiates(loss, start_of(24, 2), step=1e-3, rtol=0.01)


def test_gradients_reach_the_weights_the_data_and_a_carry_through_donors_and_means():
    edit = iv.compose(iv.patch("pre", donor=[1, 2, 0], step=3), iv.mean("h", step=2, position=0))

    def loss(x):
        return iv.run(x["model"], x["data"], edit, carry=x["carry"], start=2).sum()

    x = {"model": MODEL, "data": DATA, "carry": DATA[::-1]}
    assert_differentiates(loss, x, step=1e-3, rtol=0.02)


def test_on_prompts_it_equals_every_other_schedule(llama, prompts):
    where = {"layer": iv.per_example([0, 2]), "position": iv.per_example([[0, -1], [4]])}
    edit = iv.compose(
        iv.mean("z", head=iv.per_example([1, [2, 3]]), **where),
        iv.resample("k", layer=1, position=iv.per_example([1, 5])),
        iv.noise("mlp_out", scale=iv.per_example([0.5, 2]), sample=iv.per_example([0, 1]), **where),
    )
    ours = iv.run(llama, prompts, edit).log_probs[:, 0]
    first = lambda output, example, unedited: {"first": output.log_probs[0]}  # noqa: E731
    packed, whole = (
        iv.sweep(llama, prompts, edit, metrics=first, pack=pack) for pack in (True, False)
    )
    assert (packed.packed, whole.packed) == (1, 0)
    assert (packed["first"] != packed.baseline_first).all()
    for result in (packed, whole):
        np.testing.assert_allclose(result["first"], ours, atol=2e-5)
    written = llm_jax.generate(llama, prompts, edit, max_tokens=1)
    np.testing.assert_allclose(written.log_probs[:, 0, 0], ours.max(1), atol=2e-5)


def test_attribution_is_its_gradient(llama, prompts):
    where = {"layer": iv.per_example([0, 2]), "head": iv.per_example([1, [2, 3]])}
    gains = np.array([0.5, 3], np.float32)

    def total(shares):
        edit = iv.apply("z", jnp.multiply, iv.per_example(1 + shares * (gains - 1)), **where)
        return iv.run(llama, prompts, edit, objective=prompts.objective).sum()

    estimated = iv.attribute(
        llama, prompts, iv.apply("z", jnp.multiply, iv.per_example(gains), **where)
    )
    np.testing.assert_allclose(
        estimated.attribution, jax.jit(jax.grad(total))(np.zeros(2, "f")), 1e-3
    )


def test_vmap_over_an_argument_equals_sweeping_it():
    strengths, noise = np.array([0, 0.5, -2], np.float32), iv.noise("pre", step=1)

    def edit(strength):
        return iv.compose(iv.add("h", np.ones(4), strength=strength, step=3), noise)

    mapped = jax.vmap(lambda x: iv.run(MODEL, DATA, edit(x), seed=3), out_axes=1)(strengths)
    np.testing.assert_allclose(
        mapped, toy_sweep(edit(iv.each(strengths)), examples=3, seed=3).y, atol=1e-5
    )


def test_a_run_goes_on_from_a_carry():
    edit = iv.compose(iv.zero("pre", step=[1, 3], width=0), iv.noise("h"))
    carry = iv.advance(MODEL, DATA, edit, steps=4)
    np.testing.assert_allclose(
        iv.advance(MODEL, DATA, steps=2), [toy_by_hand(x)[1]["h", 2, None] for x in DATA], atol=1e-5
    )
    rest = iv.run(MODEL, DATA, iv.noise("h"), carry=carry, start=4)
    np.testing.assert_allclose(rest, iv.run(MODEL, DATA, edit), atol=1e-5)


def test_a_traced_basis_may_have_dependent_rows():
    basis = np.array([[1, 2, 0, 0], [0, 0, 0, 0], [-0.3, -0.6, 0, 0], [1, 0, 1, 0]], np.float32)
    project = lambda rows: iv.run(MODEL, DATA, iv.project_out("out", rows))  # noqa: E731
    np.testing.assert_allclose(jax.jit(project)(basis), project(basis[[0, 3]]), atol=1e-5)


def run_toy(edit=None, **options):
    return iv.run(MODEL, DATA, edit, **options)


MISTAKES = {
    "run takes one condition": lambda: run_toy(iv.zero("h", step=iv.each)),
    "start=2 needs the carry": lambda: run_toy(start=2),
    "The carry is float32[2, 3, 4], and these examples need float32[3, 3, 4]": lambda: run_toy(
        carry=DATA[:2]
    ),
    "zero('h', step=1) needs a step before start=2": lambda: run_toy(
        iv.zero("h", step=1), carry=DATA, start=2
    ),
    "freeze('h', step=1) needs a step before": lambda: run_toy(
        iv.freeze("h", step=1), carry=DATA, start=2
    ),
    "position has 2 values for 3 examples": lambda: run_toy(
        iv.zero("h", position=iv.per_example([0, 1]))
    ),
    "strength has 4 values for 3": lambda: run_toy(
        iv.add("h", np.ones(4), strength=iv.per_example([1] * 4))
    ),
    "Example 1: position=3 is out of range": lambda: run_toy(
        iv.zero("h", position=iv.per_example([0, 3, 1]))
    ),
    "arrays of one shape": lambda: run_toy(iv.add("h", iv.per_example([[1], [1, 2], [3]]))),
    "per_example takes a list": lambda: iv.per_example(3),
    "A site is a name": lambda: run_toy(iv.zero(iv.per_example(["h"] * 3))),
    "A selection cannot be traced": lambda: jax.jit(lambda i: run_toy(iv.zero("h", step=i)))(1),
    "A sweep cannot run under jax.grad": lambda: jax.grad(
        lambda x: toy_sweep(iv.noise("h", scale=x))
    )(1.0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(message):
    with pytest.raises(iv.InputError, match=re.escape(message)):
        MISTAKES[message]()
