"""Scores, circuits and faithfulness, on a decoder with a planted circuit."""

import json

import jax
import numpy as np
import pytest
import xarray as xr

import analysis
import convert
import interventions as iv
import llm_jax
from interventions.store import resumable
from llm_jax.edges.graph import graph_of
from tests import planted_circuit
from tests.support import DATA, Stop, stop_after, toy

MODEL = planted_circuit.model()
CHOOSING, HELD_OUT = (llm_jax.encode_pairs(MODEL, planted_circuit.pairs(40, n)) for n in (0, 1))
ONE_DEVICE = {"lanes": 1, "devices": jax.devices()[:1]}
METHODS = {
    "eap": {"method": "eap"},
    "eap-ig": {},
    "exact": {"method": "exact"},
    "mask": {"method": "mask", "recipe": iv.MaskRecipe(updates=60)},
}


@pytest.fixture(scope="module")
def scores():
    return iv.score_edges(MODEL, *CHOOSING)


@pytest.fixture(scope="module")
def curve(scores):
    return iv.faithfulness(MODEL, *HELD_OUT, scores)


def test_gpt2_and_pythia_have_the_published_numbers_of_edges():
    assert (len(graph_of(12, 12, False)), len(graph_of(6, 8, True))) == (32_491, 3_580)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_the_planted_circuit_and_resumes(method, tmp_path, monkeypatch):
    options = METHODS[method] | ONE_DEVICE
    whole = iv.score_edges(MODEL, *CHOOSING, **options)
    for signed in (False, True):
        assert iv.Circuit.top(MODEL, whole, 4, signed=signed).edges == planted_circuit.EDGES

    monkeypatch.setattr(resumable, "_SECONDS_BETWEEN_SAVES", 1e9)
    with pytest.raises(Stop):
        iv.score_edges(MODEL, *CHOOSING, out=tmp_path, progress=stop_after(3), **options)
    seen = []
    resumed = iv.score_edges(
        MODEL, *CHOOSING, out=tmp_path, progress=lambda done, _: seen.append(done), **options
    )
    assert seen[0] > 0
    xr.testing.assert_identical(resumed, whole)


def test_scores_do_not_depend_on_the_devices_or_on_how_pairs_share_rows(scores):
    spread = iv.score_edges(MODEL, *(prompts[::-1] for prompts in CHOOSING), **ONE_DEVICE)
    np.testing.assert_allclose(spread.score, scores.score, atol=1e-4)
    np.testing.assert_allclose(spread.full[::-1], scores.full, atol=1e-4)


def test_the_embeddings_integrated_scores_add_up_to_the_gap():
    scores = iv.score_edges(MODEL, *CHOOSING, integrate=200)
    total = scores.score.where(scores.sender == "embed").sum()
    assert total.item() == pytest.approx((scores.empty - scores.full).mean().item(), rel=0.01)


def test_any_objective_can_be_explained():
    def probability(output, example):
        return jax.numpy.exp(output.log_probs[0, example.answer.tokens[0]])

    for objective in (probability, "kl"):
        scores = iv.score_edges(MODEL, *CHOOSING, objective=objective)
        assert iv.Circuit.top(MODEL, scores, 4, signed=True).edges == planted_circuit.EDGES
    plain = iv.sweep(MODEL, CHOOSING[1], reference=CHOOSING[0])
    np.testing.assert_allclose(scores.empty, plain.baseline_kl_to_reference, atol=1e-4)


def test_all_edges_give_the_clean_run_and_none_the_corrupt():
    whole, planted = iv.Circuit.of(MODEL), iv.Circuit.of(MODEL, planted_circuit.EDGES)
    circuits = {"all": whole, "none": ~whole, "planted": planted, "rest": whole - planted}
    ran = iv.run_circuit(MODEL, *HELD_OUT, circuits)
    for name, prompts in zip(("all", "none"), HELD_OUT, strict=True):
        plain = iv.sweep(MODEL, prompts).baseline_logit_diff
        np.testing.assert_allclose(ran.objective.sel(circuit=name), plain, atol=1e-4)
    assert ran.faithfulness[:2].values.tolist() == [1, 0]
    assert not ran.kl.sel(circuit="all").any()
    np.testing.assert_allclose(ran.faithfulness[2:], [1, 0], atol=0.03)
    assert len(analysis.plot(ran).axes) == 2


def test_faithfulness_has_mibs_sizes_its_areas_and_random_rankings(curve):
    assert curve.edges.values.tolist() == [0, 0, 1, 2, 5, 13, 26, 52, 131, 262]
    best = curve.faithfulness.sel(ranking="absolute").values
    np.testing.assert_allclose(best, [0] * 4 + [1] * 6, atol=0.03)
    # Nothing up to 1% of the edges, everything from 2%, and a straight line between.
    assert curve.cpr.sel(ranking="absolute") == pytest.approx(0.985, abs=0.01)
    assert curve.cmd.sel(ranking="absolute") == pytest.approx(0.014, abs=0.005)
    assert curve.faithfulness.sel(ranking="random 0", share=0.2) < 0.05
    rows = analysis.summarise_circuits(curve).query("metric == 'faithfulness' and edges == 5")
    np.testing.assert_allclose(rows["mean"], curve.faithfulness.sel(share=0.02))
    assert (rows.low <= rows["mean"]).all()


def test_pairs_that_chose_the_edges_are_refused_even_if_mirrored(scores):
    mixed = (held + seen[:1] for held, seen in zip(HELD_OUT, CHOOSING[::-1], strict=True))
    with pytest.raises(iv.InputError, match=r"1 of these 41 pairs, starting with example 40"):
        iv.faithfulness(MODEL, *mixed, scores)
    with pytest.raises(iv.InputError, match="40 of these 40 pairs"):
        iv.faithfulness(MODEL, CHOOSING[0], None, scores, ablation="mean")


def test_circuits_are_sets_of_edges_that_save(tmp_path):
    circuit = iv.Circuit.of_nodes(MODEL, ["a0.h1", "m[12]"])
    assert ("a0.h1", "m2") in circuit.edges
    assert len(circuit) == 3 + 2 + 3 + 4
    assert (circuit & iv.Circuit.of(MODEL, "m* -> logits")).edges == [
        ("m1", "logits"),
        ("m2", "logits"),
    ]
    circuit.save(path := tmp_path / "circuit.json")
    assert iv.Circuit.load(path, MODEL).edges == circuit.edges
    with pytest.raises(iv.InputError, match="already exists"):
        circuit.save(path)
    path.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(iv.InputError, match="Upgrade"):
        iv.Circuit.load(path, MODEL)
    path.write_text("[1")
    with pytest.raises(iv.InputError, match="damaged"):
        iv.Circuit.load(path, MODEL)


def test_a_circuit_of_format_1_opens():
    circuit = iv.Circuit.load(DATA / "format-1" / "circuit.json", convert.load(DATA / "hrm-rope"))
    assert circuit.edges == [("embed", "s0.c0.l0.L.a0.h0.v"), ("s1.c1.z_H", "logits")]


def test_what_was_made_for_another_model_is_refused(scores, tmp_path):
    other, circuit = MODEL.untrained(0), iv.Circuit.top(MODEL, scores, 4)
    circuit.save(tmp_path / "circuit.json")
    for call in (
        lambda: iv.run_circuit(other, *HELD_OUT, circuit),
        lambda: iv.faithfulness(other, *HELD_OUT, scores),
        lambda: iv.Circuit.load(tmp_path / "circuit.json", other),
    ):
        with pytest.raises(iv.InputError, match="another model"):
            call()
    circuit.moved_to(other).require_for(other)


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ("m2->a1.h0.q", "runs backwards: a1.h0 is computed before m2"),
        ("logits->m1", "runs backwards"),
        ("m1->embed", "runs backwards"),
        ("a1.h0->a1.h1.k", "side by side"),
        ("a7.h0->logits", "no sender 'a7.h0'"),
        ("embed->a1.h0", "which input of a1.h0: a1.h0.q, a1.h0.k, a1.h0.v"),
        ("M1->logits", "Did you mean 'm1'"),
        ("m2->a*", "No edge matches"),
        (("m1",), "a sender and a receiver"),
    ],
)
def test_an_edge_that_does_not_exist_is_explained(edge, message):
    with pytest.raises(iv.InputError, match=message):
        iv.Circuit.of(MODEL, [edge])


def test_a_reasoners_edge_cannot_cross_a_norm(trained):
    with pytest.raises(iv.InputError, match=r"A norm lies between them. logits reads only s0\.c"):
        iv.Circuit.of(trained, "s0.c0.l0.L.m0->logits", steps=1)


CLEAN, CORRUPT = CHOOSING
SAME_ANSWER = [
    llm_jax.encode(MODEL, ids, answer={2}, foil={3})
    for ids in ([*CLEAN.ids, *CORRUPT.ids], [*CORRUPT.ids, *CLEAN.ids])
]


@pytest.mark.parametrize(
    ("given", "options", "message"),
    [
        ((CLEAN, CLEAN), {}, "barely differ.*remove what the answer depends on"),
        ((CLEAN, CLEAN), {"method": "exact"}, "barely differ"),
        (SAME_ANSWER, {}, "in both directions, which cancels"),
        (
            (CLEAN, CORRUPT[::-1][1:] + CORRUPT[:1]),
            {},
            r"26 of 40 pairs \(0, 2, 3.* differ in length",
        ),
        ((CLEAN, CORRUPT[:3]), {}, "3 corrupt examples for 40"),
        ((CLEAN,), {}, "or ablation='mean'"),
        (CHOOSING, {"method": "eap", "objective": "kl"}, "gradient there is 0"),
        (CHOOSING, {"method": "eap", "integrate": 3}, "integrate= is for method='eap-ig'"),
        (CHOOSING, {"method": "eapig"}, "Did you mean 'eap-ig'"),
        (CHOOSING, {"objective": lambda output, _: output.logits}, "one floating-point number"),
        (CHOOSING, {"steps": 2}, "steps= is for models with loops"),
    ],
)
def test_mistakes_are_named(given, options, message):
    with pytest.raises(iv.InputError, match=message):
        iv.score_edges(MODEL, *given, **options)


def test_a_model_whose_code_the_edges_would_ignore_is_refused():
    class Changed(llm_jax.Decoder):
        pass

    weights = {name: weight[...] for name, weight in MODEL.weights.items()}
    with pytest.raises(iv.InputError, match="would ignore that change"):
        iv.score_edges(Changed(MODEL.config, weights), *CHOOSING)
    with pytest.raises(iv.InputError, match="Toy has no graph of edges"):
        iv.score_edges(*toy(), toy()[1])


def test_the_drawing_has_each_edges_value(scores, tmp_path):
    from xml.etree import ElementTree

    analysis.draw_circuit(scores, 4).savefig(tmp_path / "circuit.svg")
    lines = ElementTree.parse(tmp_path / "circuit.svg").findall("{*}path/{*}title")
    shown = {tuple(x.text.split(":")[0].split()[::2]): float(x.text.split()[-1]) for x in lines}
    assert set(shown) == set(planted_circuit.EDGES)
    assert shown["m1", "logits"] == pytest.approx(scores.score[-6].item(), rel=1e-3)
    assert analysis.draw_circuit(scores, iv.Circuit.of(MODEL, "*->m0")).svg.count('"edge"') == 5
