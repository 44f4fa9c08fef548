"""The recipe, against upstream's figures and the update rules written out by hand."""

import itertools
import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import convert
import interventions as iv
from convert import upstream, weights
from hrm_jax import maze, sudoku
from hrm_jax.training import Run, Trainer
from hrm_jax.training.config import Objective, Optimizer
from hrm_jax.training.losses import log_stablemax, supervise
from hrm_jax.training.optimizers import schedule, sign_sgd_rows, weight_optimizer
from tests.support import DATA, reference

TINY = {"width": 16, "heads": 2, "H_layers": 1, "L_layers": 1, "puzzle_width": 16, "steps": 3}
ONE = slice(0, 1)


def tiny_run(**changes):
    optimizer = {"lr": 3e-3, "table_lr": 1e-2, "warmup": 0, "ema": 0.75}
    return Run(**{"updates": 40, "batch": 8, "model": TINY, "optimizer": optimizer, **changes})


@pytest.mark.parametrize(
    ("name", "gradient"), [("hrm-rope", "one_step"), ("trm-attention", "last_cycle")]
)
def test_the_first_update_has_upstreams_losses_and_gradients(name, gradient):
    model, (batch, _) = convert.load(DATA / name), reference(name)
    expected = json.loads((DATA / name / "first_training_step.json").read_text())

    def loss(model):
        def one(example):
            return supervise(
                model, model.init(example), example, False, Objective(gradient=gradient)
            )[2]

        scores = jax.tree.map(jnp.mean, jax.vmap(one)(batch))
        return scores["loss"], scores

    grads, scores = jax.jit(jax.grad(loss, has_aux=True))(model)
    names = {
        "total_loss": "loss",
        "lm_loss": "token_loss",
        "q_halt_loss": "halt_loss",
        "q_continue_loss": "continue_loss",
    }
    for theirs, ours in names.items():
        assert scores[ours] == pytest.approx(expected.get(theirs, 0), rel=1e-3), theirs
    norms = {key: np.linalg.norm(grad) for key, grad in upstream.state_dict(grads).items()}
    assert norms == pytest.approx(
        {"H_init": 0, "L_init": 0, **expected["gradient_norms"]}, rel=1e-3
    )


def test_the_run_picks_each_architectures_own_gradient_unless_told():
    trm = {**TINY, "arch": "trm", "H_layers": 0}
    assert tiny_run().objective.gradient == "one_step"
    assert tiny_run(model=trm).objective.gradient == "last_cycle"
    assert tiny_run(model=trm).model.halting == "threshold"
    assert tiny_run(model=trm, objective={"gradient": "one_step"}).objective.gradient == "one_step"


def test_stablemax_follows_its_definition_and_has_a_gradient_at_one():
    logits = np.array([-3.0, -1, 0, 1, 2.5])
    s = np.array([1 / 4, 1 / 2, 1, 2, 3.5])
    np.testing.assert_allclose(log_stablemax(logits), np.log(s / s.sum()), rtol=1e-6)
    slope = np.array([1 / 16, 1 / 4, 1, 1, 1])
    expected = slope * (np.eye(5)[2] / s - 1 / s.sum())
    np.testing.assert_allclose(jax.grad(lambda x: log_stablemax(x)[2])(logits), expected, rtol=1e-5)


def test_adam_atan2_follows_upstreams_rule_through_warm_up():
    rng = np.random.default_rng(0)
    optimizer = weight_optimizer(Optimizer(lr=0.1, weight_decay=0.5, warmup=4), updates=8)
    ours = by_hand = rng.normal(size=5)
    state, m, v = optimizer.init(ours), 0, 0
    for t in range(1, 9):
        g = rng.normal(size=5) * [1, 1e-9, 1e3, 0, 1]
        change, state = optimizer.update(g, state, ours)
        ours = optax.apply_updates(ours, change)
        lr, m, v = 0.1 * min(t / 4, 1), 0.9 * m + 0.1 * g, 0.95 * v + 0.05 * g**2
        by_hand = by_hand * (1 - lr * 0.5) - lr / (1 - 0.9**t) * np.arctan2(
            m, np.sqrt(v / (1 - 0.95**t))
        )
    np.testing.assert_allclose(ours, by_hand, rtol=1e-5)


def test_the_schedule_warms_holds_and_decays():
    share = schedule(Optimizer(warmup=10, hold=0.5, final_ratio=0.2), updates=110)
    found = [float(share(t - 1)) for t in (1, 5, 10, 60, 85, 110)]
    assert found == pytest.approx([0.1, 0.5, 1, 1, 0.6, 0.2])


def test_sign_sgd_leaves_rows_outside_the_batch_alone():
    found = sign_sgd_rows(
        np.ones((2, 2)), np.array([[5.0, -0.1], [0, 0]]), np.array([True, False]), 0.1, 2.0
    )
    np.testing.assert_allclose(found, [[0.7, 0.9], [1, 1]], rtol=1e-6)


@pytest.fixture(scope="module")
def history(puzzles):
    trainer = Trainer(tiny_run(objective={"exploration": 0}), puzzles, jax.devices()[ONE])
    states, logs = [trainer.start()], []
    for _ in range(40):
        state, log = trainer.advance(states[-1], 1)
        states.append(state)
        logs.append(log)
    return trainer, states, logs


@pytest.mark.slow
def test_the_loss_falls(history):
    _, _, logs = history
    assert logs[-1]["token_loss"] < 0.85 * logs[0]["token_loss"]


def test_a_slot_keeps_its_puzzle_until_it_halts(history):
    trainer, states, _ = history
    for done, (before, after) in enumerate(itertools.pairwise(states)):
        halted = np.asarray(before.slots.halted)
        tokens = np.where(halted[:, None], trainer.batch(done).tokens, before.slots.example.tokens)
        np.testing.assert_array_equal(after.slots.example.tokens, tokens)
        np.testing.assert_array_equal(
            after.slots.steps, np.where(halted, 1, before.slots.steps + 1)
        )
        assert after.slots.halted[after.slots.steps == 3].all()
    assert max(state.slots.steps.max() for state in states) == 3


@pytest.mark.slow
def test_exploration_keeps_eager_slots_going(puzzles):
    trainer = Trainer(
        tiny_run(batch=250, objective={"exploration": 0.3, "never_halt": 0.2}),
        puzzles,
        jax.devices()[ONE],
    )
    state = trainer.start()
    state.model.q_bias[...] = jnp.array([5.0, -5.0])
    state, log = trainer.advance(state, 1)
    assert not state.slots.halted[:50].any()
    assert 0.6 < state.slots.halted[50:].mean() < 0.8
    assert log["steps"] == pytest.approx(1)


def test_the_saved_model_averages_weights_but_not_the_table_or_the_start(history):
    _, states, _ = history
    models = [weights.flatten(state.model) for state in states[:4]]
    saved = weights.flatten(states[3].trained_model())
    for name, average in models[0].items():
        for model in models[1:]:
            average = 0.75 * average + 0.25 * model[name]
        expected = models[3][name] if name == "puzzle_table" else average
        np.testing.assert_allclose(saved[name], expected, atol=1e-6, err_msg=name)
    np.testing.assert_array_equal(models[3]["H_init"], models[0]["H_init"])
    np.testing.assert_allclose(abs(models[1]["puzzle_table"]), 1e-2, rtol=1e-6)


@pytest.mark.slow
def test_devices_and_microbatches_do_not_change_the_run(history, puzzles):
    _, states, logs = history
    trainer = Trainer(tiny_run(objective={"exploration": 0}, microbatch=1), puzzles, jax.devices())
    state, log = trainer.advance(trainer.start(), 1)
    assert len(state.slots.carry.z_H.sharding.device_set) == 4
    assert log["loss"] == pytest.approx(logs[0]["loss"], rel=1e-5)
    # Adam's first moment is the gradient itself, so this also checks its scale.
    chex.assert_trees_all_close(*jax.device_get((state.optimizer, states[1].optimizer)), atol=1e-6)


def test_an_epoch_offers_every_puzzle_once(puzzles):
    trainer = Trainer(tiny_run(data={"augment": False}), puzzles[:20], jax.devices()[ONE])
    offered = np.vstack([trainer.batch(done).tokens for done in range(5)])
    for epoch in offered[:20], offered[20:]:
        np.testing.assert_array_equal(
            np.unique(epoch, axis=0), np.unique(puzzles[:20].tokens, axis=0)
        )
    assert (offered[:20] != offered[20:]).any()


def test_a_model_trains_at_the_precision_that_it_is_swept_at(monkeypatch):
    trainer = Trainer(tiny_run(), sudoku.read("bundled", 8))

    def update(state, batch):
        raise LookupError(jax.config.jax_default_matmul_precision)

    monkeypatch.setattr(trainer, "_update", update)
    with pytest.raises(LookupError, match="highest"):
        trainer.advance(trainer.start(), 1)


def test_a_full_gradient_over_a_span_is_that_of_the_plain_steps():
    model, (batch, _) = convert.load(DATA / "trm-attention"), reference("trm-attention")
    example = jax.tree.map(lambda x: x[0], batch)
    objective = Objective(gradient="full", span=2, sparsity=0.5, halt_weight=0)

    def ours(model):
        return supervise(model, model.init(example), example, False, objective)[2]["loss"]

    def plain(model):
        def step(carry, number):
            carry = model.step(carry, example, number, iv.Tap())
            log_p = model.readout(carry, example, iv.Tap()).log_probs
            z = carry.z_H[model.config.first_cell :]
            z -= z.mean(0)
            spread = abs(z).sum(1) / jnp.linalg.norm(z, axis=1) / z.shape[1] ** 0.5
            right = log_p[np.arange(len(z)), example.labels].mean(where=example.labels != 0)
            return carry, 0.5 * spread.mean() - right

        return jax.lax.scan(step, model.init(example), np.arange(2))[1].mean()

    found, wanted = (jax.jit(jax.value_and_grad(loss))(model) for loss in (ours, plain))
    found, wanted = ((x, weights.flatten(nnx.state(g, nnx.Param))) for x, g in (found, wanted))
    chex.assert_trees_all_close(found, wanted, rtol=1e-3, atol=1e-5)
    with pytest.raises(ValueError, match="needs gradient"):
        Objective(span=2)


def test_each_head_can_start_on_one_neighbour():
    sizes = {"task": "maze", "cells": 25, "width": 64, "heads": 4, "positions": "learned"}
    run, mazes = tiny_run(model=TINY | sizes, init="neighbours"), maze.generate(1, 5, 4)
    model = Trainer(run, mazes, jax.devices()[ONE]).start().model
    first = iv.record("L.pattern", name="seen", step=0, cycle=0, l_cycle=0, layer=0, cell=12)
    seen = iv.sweep(model, mazes, record=first, steps=1).seen.values[0]
    assert (seen.argmax(1) - 1).tolist() == [7, 17, 11, 13]
    assert (seen.max(1) > 0.5).all()
