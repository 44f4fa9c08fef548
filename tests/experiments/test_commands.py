"""The commands, as a user runs them."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import convert
from convert import weights
from experiments.cli import main
from experiments.commands import train
from hrm_jax import sudoku
from hrm_jax.training import Trainer
from tests.support import DATA, assert_each_condition_matches

MODEL, PUZZLES = DATA / "hrm-trained", DATA / "hrm-trained" / "puzzles.csv"
FILES = {
    ".lock",
    "chunks",
    "manifest.json",
    "report.html",
    "results.csv",
    "results.nc",
    "summary.csv",
}
TINY = DATA / "format-1" / "tiny.toml"


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def scanlens(*arguments):
    return main([str(argument) for argument in arguments])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_demo_writes_upstreams_numbers_in_every_file(tmp_path, capsys):
    data = shutil.copy(PUZZLES, tmp_path / "<b>[red]puzzles.csv")
    assert scanlens("demo", "--model", MODEL, "--data", data, "--limit", 4, "--out", "out") == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == FILES
    text = {"dtype": {"site": str, "step": str}, "keep_default_na": False}
    rows = pd.read_csv("out/results.csv", **text)
    assert list(rows)[:6] == ["example", "edit", "site", "step", "cell_accuracy", "solved"]
    both = rows.merge(
        pd.read_csv(MODEL / "expected.csv", **text), on=["example", "edit", "site", "step"]
    )
    assert len(rows) == len(both) == 4 * 35
    assert_each_condition_matches(both, 81 * both.cell_accuracy)

    last = rows.query("site == 'z_H' and step == '15'").cell_accuracy.to_numpy()
    change = (last - rows.query("edit == 'none'").cell_accuracy).mean()
    summary = pd.read_csv("out/summary.csv", **text)
    row = summary.query("site == 'z_H' and step == '15' and metric == 'cell_accuracy'").iloc[0]
    assert float(row.change_low) < row.change == pytest.approx(change, abs=1e-6)
    stored = xr.load_dataset("out/results.nc")
    np.testing.assert_allclose(stored.cell_accuracy.sel(site="z_H", step="15"), last, atol=1e-6)

    page = (tmp_path / "out" / "report.html").read_text()
    assert f"{100 * change:+.1f} <small>[" in page
    assert f"{100 * change:+.1f} [" in capsys.readouterr().out
    assert "&lt;b&gt;[red]puzzles.csv" in page
    assert not re.search(r'(src|href)="(?!data:)', page)


@pytest.mark.slow
def test_the_demo_can_run_again_but_never_over_other_work(tmp_path, capsys):
    quick = ("demo", "--limit", 1, "--steps", 2)
    assert scanlens(*quick) == scanlens(*quick) == scanlens(*quick, "--seed", 1) == 0
    assert sorted(path.name for path in (tmp_path / "runs").iterdir()) == ["demo", "demo-2"]
    assert json.loads((tmp_path / "runs/demo-2/manifest.json").read_text())["job"]["seed"] == 1
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "results.csv").write_text("mine")
    before = contents(tmp_path)
    for out, message in [
        ("runs/demo-2", "it differs in seed"),
        ("thesis", "no scanlens manifest"),
        ("thesis/results.csv", "is a file"),
    ]:
        assert scanlens(*quick, "--out", out) == 2
        assert message in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_solve_shows_boards_and_writes_only_unedited_rows(capsys, puzzles):
    assert scanlens("solve", PUZZLES, "--model", MODEL, "--limit", 5, "--out", "out") == 0
    printed = capsys.readouterr().out
    rows = pd.read_csv("out/results.csv")
    expected = pd.read_csv(MODEL / "expected.csv").query("edit == 'none'").cells_right[:5]
    assert rows.edit.tolist() == ["none"] * 5
    assert rows.solved.tolist() == (expected == 81).astype(int).tolist()
    assert "{} {} {} | {} {} {} | {} {} {}".format(*puzzles.solution[0]) in printed
    assert (
        scanlens("solve", PUZZLES, "--model", MODEL, "--limit", 5, "--halt", "--out", "halted") == 0
    )
    assert pd.read_csv("halted/results.csv").steps_run.min() < 16


def test_puzzles_and_convert_make_files_that_load(tmp_path, capsys):
    assert (
        scanlens("puzzles", "--count", 5, "--givens", "40-41", "--seed", 3, "--out", "p.csv") == 0
    )
    np.testing.assert_array_equal(
        sudoku.read("p.csv").question, sudoku.generate(5, (40, 41), seed=3).question
    )
    assert (
        scanlens("convert", MODEL, "ours")
        == scanlens("convert", "ours", "back", "--to", "torch")
        == 0
    )
    assert weights.digest(convert.load("back")) == weights.digest(convert.load(MODEL))
    before = contents(tmp_path)
    assert scanlens("puzzles", "--out", "p.csv") == scanlens("convert", MODEL, "back") == 2
    assert contents(tmp_path) == before


def test_verify_reports_each_step(capsys):
    pytest.importorskip("torch")
    assert scanlens("verify", "bundled", "--steps", 3) == 0
    shown = capsys.readouterr().out
    assert "matches PyTorch at every step" in shown
    assert shown.count("True") == 3


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, capsys):
    command = ("train", TINY, "--dtype", "bfloat16", "--out")
    assert scanlens(*command, "whole") == scanlens(*command, "parts", "--until", 3) == 0
    halfway = weights.digest(convert.load("parts"))
    assert scanlens(*command, "parts") == 0
    assert "Resuming from parts/step_3" in capsys.readouterr().out
    assert weights.digest(convert.load("parts")) == weights.digest(convert.load("whole")) != halfway
    assert weights.digest(convert.load("parts/step_3")) == halfway
    assert pd.read_csv("parts/log.csv")["update"].tolist() == [2, 3, 4, 6]
    assert scanlens(*command, "parts", "--seed", 1) == 2
    assert "it differs in seed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_signal_saves_the_run_and_it_resumes_to_the_same_bits(monkeypatch, capsys):
    Path("long.toml").write_text(
        TINY.read_text().replace("save_every = 2", "save_every = 100").replace("../", f"{DATA}/")
    )
    # One trainer serves every run, so that its update is compiled once.
    shared = Trainer(train.read_config("long.toml"), sudoku.read(PUZZLES))
    monkeypatch.setattr(train, "Trainer", lambda *_: shared)
    assert scanlens("train", "long.toml", "--out", "whole") == 0
    batch, due = Trainer.batch, {1: signal.SIGTERM, 3: signal.SIGINT}

    def interrupted(trainer, done):
        if done in due:
            os.kill(os.getpid(), due[done])
        return batch(trainer, done)

    monkeypatch.setattr(Trainer, "batch", interrupted)
    # A shell has its background jobs ignore Ctrl-C.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        codes = [scanlens("train", "long.toml", "--out", "parts") for _ in range(3)]
    finally:
        signal.signal(signal.SIGINT, before)
    assert codes == [143, 130, 0]
    assert "Resuming from parts/step_2" in capsys.readouterr().out
    assert pd.read_csv("parts/log.csv")["update"].tolist() == [2, 4, 6]
    assert weights.digest(convert.load("parts")) == weights.digest(convert.load("whole"))


def test_a_run_of_format_1_still_resumes(capsys):
    shutil.copytree(DATA / "format-1" / "run", "run")
    assert scanlens("train", TINY, "--out", "run") == 0
    assert "Resuming from run/step_2" in capsys.readouterr().out
    log = pd.read_csv("run/log.csv")
    assert log["update"].tolist() == [2, 4, 6]
    assert log.token_loss.is_monotonic_decreasing


@pytest.mark.parametrize(("name", "count"), [("hrm-sudoku", 27_275_266), ("trm-sudoku", 5_028_866)])
def test_shipped_configs_have_the_published_sizes(name, count):
    shapes = weights.flatten(weights.blueprint(train.read_config(name).model))
    assert (
        sum(x.size for n, x in shapes.items() if n not in ("H_init", "L_init", "puzzle_table"))
        == count
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["solve", "missing.txt"], "No such file"),
        (["solve", "bad.txt"], "bad.txt: line 1"),
        (["solve", "bundled", "--model", "nowhere"], "There is no model at nowhere"),
        (["solve", "bundled", "--model", DATA / "hrm-learned"], "this model is for mazes"),
        (["demo", "--steps", 0], "--steps must be from 1"),
        (["demo", "--limit", 0], "at least 1"),
        (["demo", "--out", "bad.txt/inside"], "not a writable folder"),
        (["study", "all", "--quick", "--paper"], "Choose one"),
        (["study", "all", "--limit", 0], "at least 1"),
        (
            ["study", "freeze", "--model", "bundled:small-gru"],
            "Give bundled:small-gru to --baselines",
        ),
        (["study", "baselines", "--limit", 1, "--baselines", DATA / "hrm-learned"], "takes 36"),
        (
            ["study", "sae", "--limit", 1, "--sae", DATA / "format-1/autoencoder.safetensors"],
            "another model",
        ),
        (
            ["study", "sae", "--limit", 1, "--probes", DATA / "format-1/probes.safetensors"],
            "another model",
        ),
        (["puzzles", "--givens", "few"], "a range like 30-35"),
        (["train", "bundeld"], "Did you mean 'bundled'?"),
        (["train", "bad.toml"], "optimizer.warm_up is not a setting. Did you mean 'warmup'?"),
        (["train", "bad.toml"], "batch = 'many'"),
        (["train", "hrm-sudoku"], "--data"),
    ],
)
def test_a_mistake_ends_in_code_2_and_a_message(arguments, message, tmp_path, capsys):
    (tmp_path / "bad.txt").write_text("123")
    (tmp_path / "bad.toml").write_text('batch = "many"\n[optimizer]\nwarm_up = 3')
    assert scanlens(*arguments) == 2
    assert message in capsys.readouterr().err
    assert len(list(tmp_path.iterdir())) == 2


def test_importing_touches_no_device_no_setting_and_no_torch():
    script = """
import sys
from experiments.cli import main
for mistake in ("demo --steps 0", "study all --quick --paper", "sweep nothing.toml"):
    assert main(mistake.split()) == 2
assert not {"jax", "numpy"} & sys.modules.keys()
import jax
from jax._src import xla_bridge
before = dict(jax.config.values)
import experiments.cli.dispatch
assert not xla_bridge.backends_are_initialized()
assert {name: jax.config.values[name] for name in before} == before
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
