"""The commands, on ARC and on looped language models."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import convert
import interventions as iv
from experiments.cli import main
from experiments.output import files
from tests import decoders

pytestmark = pytest.mark.slow


def run(*arguments):
    return main(list(map(str, arguments)))


def test_arc_is_solved_and_swept_with_the_task_as_the_unit(tmp_path):
    assert run("puzzles", "--task", "arc", "--count", 64, "--out", tmp_path / "toy.json") == 0
    spec = 'model = "bundled:arc"\ndata = "toy.json"\nlimit = 12\nvariants = 2\nout = "swept"\n'
    (tmp_path / "spec.toml").write_text(spec + 'conditions = [{edit = "zero", site = "z_H"}]')
    assert run("sweep", tmp_path / "spec.toml") == 0
    rows = pd.read_csv(tmp_path / "swept" / "results.csv").query("edit == 'none'")
    summary = pd.read_csv(tmp_path / "swept" / "summary.csv")
    summary = summary.query("edit == 'none' and metric == 'solved'")
    assert (len(rows), summary.examples.item()) == (48, 12)
    assert summary["mean"].item() == pytest.approx(rows.groupby("task").solved.mean().mean())
    assert summary["mean"].item() > 0.7
    flags = ["--model", "bundled:arc", "--variants", 2, "--limit", 12, "--out", tmp_path / "solved"]
    assert run("solve", tmp_path / "toy.json", *flags) == 0
    assert "pass@2" in (tmp_path / "solved" / "report.html").read_text()


@pytest.fixture
def prompts(tmp_path):
    rows = [{"prompt": ids, "answer": [5]} for ids in decoders.random_ids(*[6] * 10)]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "prompts.jsonl"


def test_the_studies_run_on_repeated_layers(llama_folder, prompts, tmp_path):
    flags = ["--model", llama_folder, "--repeat", "1-2", "--steps", 3, "--data", prompts]
    out = tmp_path / "out"
    assert run("study", "all", *flags, "--out", out) == 0
    assert not re.search(r"\bnan\b|could not run", (out / "report.html").read_text())
    assert set(pd.read_csv(out / "verdicts.csv").study) == {
        "ablation",
        "freeze",
        "time-shift",
        "trajectories",
    }
    # With one state, a shift or a freeze is the same as another number of loops.
    shifted = files.read_results(out / "time-shift")
    frozen = files.read_results(out / "freeze")["freeze"].log_prob.sel(site="state_exit")
    course = shifted["longer"].log_prob_by_loop.values
    np.testing.assert_allclose(shifted["shifts"].log_prob.sel(loop=0), course[:, 2:5], atol=1e-5)
    np.testing.assert_allclose(frozen, course[:, :3], atol=1e-5)


def test_a_study_of_hrm_text_covers_both_states(prompts, tmp_path):
    folder = decoders.write_checkpoint(tmp_path / "hrm", "hrm-text")
    assert (
        run("study", "ablation", "--model", folder, "--data", prompts, "--out", tmp_path / "out")
        == 0
    )
    assert set(pd.read_csv(tmp_path / "out" / "results.csv").site.dropna()) == {"z_H", "z_L"}


def test_a_converted_model_loops_in_the_other_commands(llama_folder, tmp_path, capsys):
    assert run("convert", llama_folder, tmp_path / "looped", "--repeat", "1-2", "--loops", 3) == 0
    assert convert.load(tmp_path / "looped").num_steps == 3
    pair = {"clean": [3, 4, 5], "corrupt": [3, 9, 5], "answer": [6], "foil": [7]}
    (tmp_path / "pairs.jsonl").write_text(json.dumps(pair))
    flags = ["--model", tmp_path / "looped", "--data", tmp_path / "pairs.jsonl"]
    assert run("patch", *flags, "--out", tmp_path / "grid") == 0
    rows = pd.read_csv(tmp_path / "grid" / "results.csv").query("edit != 'none'")
    assert len(rows) == (1 + 3 * 2 + 1) * 3
    assert "loop 2" in (tmp_path / "grid" / "report.html").read_text()
    for arguments, message in [
        (["study", "freeze", "--model", llama_folder], "--repeat 4-7"),
        (["study", "probes", "--model", tmp_path / "looped"], "A looped one takes"),
        (["study", "freeze", "--repeat", "1-2"], "is for decoders"),
        (["study", "ioi", "--model", tmp_path / "looped"], "run once"),
    ]:
        assert run(*arguments, "--out", tmp_path / "no") == 2
        assert message in capsys.readouterr().err


def test_a_sweep_file_bans_experts(prompts, tmp_path):
    decoders.write_checkpoint(tmp_path / "moe", "qwen3-moe")
    spec = 'model = "moe"\ndata = "prompts.jsonl"\nout = "out"\nrecords = "expert_weights"\n'
    spec += 'conditions = [{edit = "ban_expert", expert = [0, 1, 2, 3], layer = 0}]'
    (tmp_path / "spec.toml").write_text(spec)
    assert run("sweep", tmp_path / "spec.toml") == 0
    weights = iv.open_results(tmp_path / "out").expert_weights.sel(at_layer=0).values
    assert ((weights > 0) == (np.arange(6) > 3)).all()


def test_a_finished_folder_of_an_earlier_version_is_reported_again(tmp_path):
    flags = ["solve", "bundled", "--limit", 2, "--steps", 1, "--out", tmp_path]
    assert run(*flags) == 0
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["environment"]["scanlens"] = "0.1.0"
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "report.html").unlink()
    assert run(*flags) == 0
    assert (tmp_path / "report.html").exists()


def test_orbits_end_when_every_core_is_a_device():
    # JAX's batched LAPACK calls wait there for threads that are all waiting too.
    code = """if True:
        import analysis, convert, interventions as iv
        from hrm_jax import sudoku
        iv.use_cpu_cores()
        model, puzzles = convert.load("bundled"), sudoku.read("bundled", 16)
        analysis.dynamics.orbits(model, puzzles, steps=8, window=4)
    """
    subprocess.run([sys.executable, "-c", code], check=True, timeout=300)
