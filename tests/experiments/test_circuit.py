"""`scanlens circuit`, as a user runs it."""

import json

import numpy as np
import pandas as pd
import pytest

import interventions as iv
import llm_jax
from experiments.cli import main
from experiments.output import files
from tests import planted_circuit

MODEL, PAIRS = planted_circuit.model(), planted_circuit.pairs(24)


def write(path, pairs):
    path.write_text("".join(json.dumps(pair._asdict()) + "\n" for pair in pairs))


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    return planted_circuit.write(tmp_path_factory.mktemp("planted"))


@pytest.fixture
def circuit(model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, pairs=PAIRS):
        write(tmp_path / "pairs.jsonl", pairs)
        given = ["--model", str(model_folder), "--data", "pairs.jsonl", "--ids", "--out", "o"]
        return main(["circuit", *given, *flags])

    return run


def test_the_files_hold_the_scores_and_the_held_out_curve(circuit, tmp_path, capsys):
    assert circuit() == 0
    expected = iv.score_edges(MODEL, *llm_jax.encode_pairs(MODEL, PAIRS))
    edges = pd.read_csv("o/edges.csv")
    assert list(edges) == ["sender", "receiver", "score"]
    assert set(zip(edges.sender[:4], edges.receiver[:4], strict=True)) == set(planted_circuit.EDGES)
    by_name = edges.set_index(["sender", "receiver"]).score
    names = zip(expected.sender.values, expected.receiver.values, strict=True)
    np.testing.assert_allclose(by_name[list(names)], expected.score, atol=1e-4)

    curve = pd.read_csv("o/faithfulness.csv")
    assert list(curve)[:2] == ["edges", "faithfulness"]
    np.testing.assert_allclose(curve.faithfulness, [0] * 4 + [1] * 6, atol=0.03)
    assert curve.held_out.all()
    assert curve.random_faithfulness[5] < 0.05
    stored = files.read_results(tmp_path / "o")
    np.testing.assert_allclose(stored[""].full, expected.full, atol=1e-4)
    assert len(pd.read_csv("o/results.csv")) == 5 * 10 * 24
    assert "From 5 edges (2%) on" in " ".join(capsys.readouterr().out.split())
    assert "m1 \N{RIGHTWARDS ARROW} logits" in (tmp_path / "o/report.html").read_text()

    first = (tmp_path / "o/faithfulness.csv").read_bytes()
    assert circuit() == 0
    assert (tmp_path / "o/faithfulness.csv").read_bytes() == first
    assert circuit("--method", "eap") == 2


def test_the_strongest_edges_are_confirmed_and_tested_on_another_file(circuit, tmp_path):
    write(tmp_path / "test.jsonl", planted_circuit.pairs(9, seed=1))
    assert circuit("--method", "exact", "--top", "6", "--test", "test.jsonl", "--random", "0") == 0
    edges = pd.read_csv("o/edges.csv").query("exact == 1")
    assert len(edges) == 6
    without = ~iv.Circuit.of(MODEL, [tuple(edges.iloc[0, :2])])
    ran = iv.run_circuit(MODEL, *llm_jax.encode_pairs(MODEL, PAIRS), without)
    assert edges.score.iloc[0] == pytest.approx((ran.objective - ran.full).mean().item(), abs=1e-3)
    assert pd.read_csv("o/results.csv").example.max() == 8


def test_one_pair_cannot_be_held_out_and_says_so(circuit, capsys):
    unaligned = PAIRS[0]._replace(corrupt=PAIRS[0].corrupt[1:])
    flags = ["--method", "mask", "--updates", "3", "--skip-unaligned"]
    assert circuit(*flags, pairs=[unaligned, PAIRS[0]]) == 0
    assert not pd.read_csv("o/faithfulness.csv").held_out.any()
    assert set(pd.read_csv("o/results.csv").row) == {1}
    assert "flatters" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "pairs", "message"),
    [
        ([], [x._replace(corrupt=x.clean) for x in PAIRS], "barely differ"),
        ([], [*PAIRS, PAIRS[0]._replace(corrupt=[4, 5])], "1 of 25 pairs (24,"),
        (["--test", "pairs.jsonl"], PAIRS, "also in --data"),
        (["--top", "5"], PAIRS, "--top needs --method exact"),
        (["--model", "bundled"], PAIRS, "circuit needs a decoder"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(
    circuit, tmp_path, capsys, flags, pairs, message
):
    assert circuit(*flags, pairs=pairs) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "o").exists()
