"""Orbits, on maps whose kinds and exponents are known."""

import dataclasses

import jax
import numpy as np
import pytest

import convert
import interventions as iv
from analysis import dynamics
from experiments.hrm.planted import Logistic
from hrm_jax import sudoku


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Affine(Logistic):
    """x -> A x + 1, with each example's own A."""

    def init(self, example):
        return example[0]

    def step(self, x, example, step, tap):
        return example @ tap("x", x) + 1


def turning(angle, *scales):
    matrix = np.diag([0.0, 0, scales[1]])
    matrix[:2, :2] = scales[0] * np.array(
        [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    )
    return matrix


def test_a_linear_maps_exponents_are_the_logs_of_its_eigenvalues():
    skew = np.random.default_rng(0).normal(size=(3, 3)) + 2 * np.eye(3)
    maps = [
        skew @ np.diag([0.7, -0.4, 0.1]) @ np.linalg.inv(skew),
        turning(2 * np.pi / 5, 1, 0.5),
        turning(1, 0.96, 0.5),
        turning(1, 1, 0.5),
    ]
    found = dynamics.orbits(Affine(), np.float32(maps), steps=64)
    wanted = np.log(-np.sort(-abs(np.linalg.eigvals(maps))))
    np.testing.assert_allclose(found.exponent, wanted, atol=2e-3)
    assert found.kind.values.tolist() == ["fixed point", "cycle", "settling", "drifting"]
    assert found.period.values.tolist() == [1, 5, 0, 0]


def test_chaos_has_its_known_exponent():
    starts = np.linspace(0.11, 0.89, 18, dtype=np.float32)
    data = {"r": np.full_like(starts, 3.9), "start": starts}
    found = dynamics.orbits(Logistic(), data, steps=600, window=300, exponents=1, tolerance=1e-6)
    assert float(found.exponent.mean()) == pytest.approx(0.496, abs=0.02)
    assert (found.kind == "wandering").all()


def test_what_cannot_be_measured_is_refused():
    with pytest.raises(iv.InputError, match="steps"):
        dynamics.orbits(Affine(), np.ones((1, 3, 3), np.float32), steps=40)
    with pytest.raises(iv.InputError, match="float32"):
        dynamics.orbits(convert.load("bundled", dtype="bfloat16"), sudoku.read("bundled", 1))
