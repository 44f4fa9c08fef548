"""The studies that go beyond the HRM paper, and their planted controls."""

import re

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import convert
import interventions as iv
from experiments.cli import main
from experiments.hrm import causal_features, dynamics, planted
from experiments.output import files
from hrm_jax import sudoku


def study(*arguments):
    return main(["study", *map(str, arguments), "--quick"])


def verdicts_in(folder):
    assert not re.search(r"\bnan\b|could not run", (folder / "report.html").read_text())
    return pd.read_csv(folder / "verdicts.csv")


def test_the_planted_model_answers_with_a_candidate():
    puzzles = sudoku.read("bundled", 8)
    answers = iv.sweep(planted.sudoku()[0], puzzles, steps=1).answer.values.astype(int)
    assert np.take_along_axis(sudoku.candidates(puzzles.question), answers[..., None] - 1, -1).all()


def test_an_effective_count_counts_equal_parts():
    assert causal_features.effective_count(np.array([2.0, 0, 2, 2, 0])) == 3


def test_a_vote_takes_the_commonest_answer_and_then_the_most_confident():
    answers = np.array([[1, 1, 2, 3], [1, 1, 2, 2], [1, 2, 3, 4]])
    axes = ("example", "sample")
    restarts = xr.Dataset(
        {
            "answer": ((*axes, "at_cell"), answers[..., None]),
            "solved": (axes, answers == 1),
            "confidence": (axes, np.tile([0.1, 0.2, 1.0, 0.3], (3, 1))),
        }
    )
    found = [dynamics.chosen(restarts, x).values.tolist() for x in ("vote", "confidence", "any")]
    assert found == [[True, False, False], [False] * 3, [True] * 3]


@pytest.mark.slow
def test_the_mechanism_study_finds_the_planted_heads_and_neurons(tmp_path):
    # Studying a planted model lets it share its compiled programs with the control.
    convert.save(planted.sudoku(seed=1)[0], model := tmp_path / "model")
    tmp_path /= "out"
    assert study("mechanism", "--model", model, "--steps", 4, "--out", tmp_path) == 0
    means = verdicts_in(tmp_path).groupby("claim")["mean"].min()
    found = means.filter(regex="Planted model: each .* own (head|neuron)")
    assert (found > 80).tolist() == [True, True]
    stored = files.read_results(tmp_path)
    ways = stored["setting"].swap_dims(condition="edit")
    assert ways.cell_set.sel(edit="the digit as a given").mean() > ways.baseline_cell_set.mean()
    # The planted model's other heads write nothing.
    heads = stored["planted_heads"]
    assert (heads.margin.sel(site="H.z") == heads.baseline_margin).all()


@pytest.mark.slow
def test_the_dynamics_study_spends_equal_steps_and_finds_the_known_orbits(tmp_path):
    assert study("dynamics", "--out", tmp_path) == 0
    verdicts = verdicts_in(tmp_path)
    assert set(verdicts.verdict[verdicts.claim.str.startswith("Logistic")]) == {"holds"}
    restarts = [
        x for name, x in files.read_results(tmp_path).items() if name.startswith("restarts")
    ]
    assert [x.sizes["sample"] * x.attrs["steps"] for x in restarts] == [16] * 3


@pytest.mark.slow
def test_the_conjecture_compares_runs_at_matched_accuracy(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, (updates, objective) in {
        "a": (4, ""),
        "b": (4, "sparsity = 1"),
        "c": (2, ""),
    }.items():
        (tmp_path / f"{name}.toml").write_text(
            f"updates = {updates}\nbatch = 4\nsave_every = 2\ndata.puzzles = 4\n"
            "model = { width = 64, heads = 4, H_layers = 1, L_layers = 1, puzzle_width = 0, "
            "positions = 'learned' }\n"
            f"optimizer = {{ lr = 0.01, warmup = 0 }}\n[objective]\nmax_steps = 1\n{objective}"
        )
        assert main(["train", f"{name}.toml", "--out", name]) == 0
    for runs, message in {"ac": "differs from a in updates", "aa": "Two runs have"}.items():
        assert study("conjecture", "--runs", *runs) == 2
        assert message in capsys.readouterr().err
    assert study("conjecture", "--runs", "a", "b", "--limit", 12, "--out", "out") == 0
    assert verdicts_in(tmp_path / "out").reason.str.contains("of 3 needed|no value").all()
    stored = files.read_results(tmp_path / "out")
    curves = stored["training"].cell_accuracy
    nearest = abs(curves - curves.max("at_update").min()).idxmin("at_update")
    assert stored["runs"]["update"].values.tolist() == nearest.values.tolist()
    known = stored["controls"].sel(control=["planted", "planted and rotated"])
    assert known.density[0] < 0.7 < known.density[1]
    np.testing.assert_allclose(*known.causal_components.values, rtol=0.2)
