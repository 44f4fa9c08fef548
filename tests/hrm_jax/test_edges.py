"""The edges of HRM and TRM, against a PyTorch model in which every edge is explicit."""

import jax
import numpy as np
import pytest

import convert
import interventions as iv
from convert import upstream
from tests.support import DATA, reference

torch = pytest.importorskip("torch")
explicit_edges = pytest.importorskip("tests.explicit_edges")

STEPS = 2
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in ("hrm-rope", "trm-attention")]


def objective(output, example):
    return output.logits[3, 2] - output.logits[5, 4]


def explicit_objective(logits):
    return logits[3, 2] - logits[5, 4]


@pytest.fixture(scope="module", params=["hrm-learned", "trm-mlp", *SLOW])
def case(request):
    model, batch = convert.load(DATA / request.param), reference(request.param)[0]
    explicit = explicit_edges.ExplicitReasoner(model.config, upstream.state_dict(model), STEPS)
    clean, corrupt = (jax.tree.map(lambda x, n=n: x[n : n + 1], batch) for n in (0, 1))
    one, other = ((x.tokens[0], x.identifier[0]) for x in (clean, corrupt))
    return (model, clean, corrupt), explicit, one, explicit_edges.outputs_of(explicit, other)


def random_circuit(model):
    whole = iv.Circuit.of(model, steps=STEPS)
    order = np.random.default_rng(0).permutation(len(whole))
    return whole.first(order, int(0.9 * len(whole))) | iv.Circuit.of(
        model, "*->logits", steps=STEPS
    )


def test_a_circuit_runs_as_with_explicit_edges(case):
    given, explicit, example, sources = case
    circuit = random_circuit(given[0])
    ran, kept = iv.run_circuit(*given, circuit, objective=objective), set(circuit.edges)
    found = explicit_edges.with_cuts(explicit, example, sources, lambda *edge: edge not in kept)
    ends = [iv.run(given[0], data, objective=objective, steps=STEPS)[0] for data in given[1:]]
    ours = [ran[name][0] for name in ("objective", "full", "empty")]
    np.testing.assert_allclose(ours, [explicit_objective(found), *ends], atol=1e-4)
    assert min(abs(ours[0] - end) for end in ends) > 1e-2


def test_integrated_gradients_are_those_of_explicit_edges(case):
    given, explicit, example, sources = case
    scores = iv.score_edges(*given, objective=objective, integrate=2, steps=STEPS)
    expected = explicit_edges.integrated(explicit, example, sources, explicit_objective, 2)
    edges = list(zip(scores.sender.values, scores.receiver.values, strict=True))
    assert set(edges) == set(expected)
    np.testing.assert_allclose(scores.score, [expected[x] for x in edges], atol=1e-4, rtol=1e-3)


def test_exact_scores_are_those_of_explicit_edges(case):
    given, explicit, example, sources = case
    into = ["s0.c0.l0.z_L", "s1.c0.l0.L.m0", "logits"]
    chosen = iv.Circuit.of(given[0], [("*", receiver) for receiver in into], steps=STEPS)
    scores = iv.score_edges(*given, objective=objective, method="exact", edges=chosen)
    for edge, ours in zip(chosen.edges, scores.score.values, strict=True):
        found = explicit_edges.with_cuts(explicit, example, sources, lambda *e, x=edge: e == x)
        assert ours == pytest.approx(
            float(explicit_objective(found)) - scores.full.item(), abs=1e-4
        )


@pytest.mark.parametrize("case", ["hrm-learned"], indirect=True)
def test_means_are_over_the_positions_too(case):
    given, explicit, example, sources = case
    circuit = random_circuit(given[0])
    ran = iv.run_circuit(*given, circuit, objective=objective, ablation="mean")
    means = {name: x.mean(1, keepdim=True).expand_as(x) for name, x in sources.items()}
    kept = set(circuit.edges)
    found = explicit_edges.with_cuts(explicit, example, means, lambda *edge: edge not in kept)
    assert ran.objective.item() == pytest.approx(float(explicit_objective(found)), abs=1e-4)
