"""Attribution and the lens on recurrent models, against finite differences and true effects."""

import jax.numpy as jnp
import numpy as np
import pytest

import interventions as iv
from tests.support import toy, toy_by_hand


def total(output, example):
    return output.sum()


def test_attributions_are_derivatives_through_all_later_steps():
    model, data = toy(3)
    edit = iv.patch("pre", donor=0, step=iv.each, layer=iv.each, position=iv.each([0, [1, 2]]))
    result = iv.attribute(model, data, edit, objective=total, lanes=2)
    _, donor = toy_by_hand(data[0])
    for step, layer, cell in np.ndindex(5, 2, 2):

        def moved(share, step=step, layer=layer, rows=[0, [1, 2]][cell]):
            def hook(site, at_step, at_layer, x, seen):
                if (site, at_step, at_layer) == ("pre", step, layer):
                    x[rows] += share * (donor[site, step, layer] - x)[rows]
                return x

            return toy_by_hand(data[2], hook)[0].sum()

        slope = (moved(1e-6) - moved(-1e-6)) / 2e-6
        np.testing.assert_allclose(
            result.attribution[2, step, layer, cell], slope, atol=1e-4, rtol=1e-4
        )
    assert (result.attribution[0] == 0).all()


def test_each_condition_has_its_own_values_and_composed_parts_add_up():
    push, wipe = iv.add("h", np.ones(4), strength=iv.each([1, -3]), step=4), iv.zero("out", width=1)
    edits = [push, wipe, iv.compose(push, wipe)]
    found = iv.attribute(*toy(3), edits, objective=total).attribution.values
    np.testing.assert_allclose(found[:, 1], -3 * found[:, 0], rtol=1e-5)
    np.testing.assert_allclose(
        found[:, 2], [-toy_by_hand(x)[0][:, 1].sum() for x in toy(3)[1]], atol=1e-4
    )
    np.testing.assert_allclose(found[:, 3:], found[:, :2] + found[:, 2:3], atol=1e-5)


@pytest.mark.slow
def test_integrated_gradients_on_hrm_add_up_to_the_effect_of_each_step(trained, puzzles):
    def metrics(output, example, unedited):
        return {"objective": puzzles.objective(output, example)}

    push, halves = np.linspace(-0.3, 0.3, trained.config.width), [range(40), range(40, 82)]
    options = {"steps": 3, "lanes": 2}
    edit = iv.add("z_H", push, step=iv.each, position=iv.each(halves))
    result = iv.attribute(trained, puzzles[:2], edit, integrate=16, **options)
    exact = iv.sweep(
        trained, puzzles[:2], iv.add("z_H", push, step=iv.each), metrics=metrics, **options
    )
    effect = exact.objective - exact.baseline_objective
    assert (abs(effect) > 1e-5).all()
    np.testing.assert_allclose(result.attribution.sum("position"), effect, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(
    ("edit", "objective", "message"),
    [
        (iv.zero("h"), None, "nothing to explain"),
        (iv.freeze("h", step=1), total, "cannot estimate freeze"),
        (iv.zero("h"), lambda output, _: output.argmax(), "returns one float"),
        (iv.zero("h"), lambda output, _: jnp.mean(output > 0), "has no gradient"),
    ],
)
def test_mistakes_are_named(edit, objective, message):
    with pytest.raises(iv.InputError, match=message):
        iv.attribute(*toy(2), edit, objective=objective)


def test_the_lens_on_hrm_reads_each_steps_answer(trained, puzzles):
    result = iv.lens(trained, puzzles[:2], top=1, steps=3, position=slice(1, None))
    answers = iv.sweep(trained, puzzles[:2], steps=3, by_step=True).answer_by_step
    assert result.top_token.dims == ("example", "at_step", "at_position", "rank")
    assert (result.top_token.values[..., 0] - 1 == answers.values).all()
    with pytest.raises(iv.InputError, match="whole vectors"):
        iv.lens(trained, puzzles[:2], site="L.q")
