"""`scanlens study`, as a user runs it: on a trained Sudoku model and on a random maze model."""

import html
import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import analysis
from experiments.cli import main
from experiments.hrm import command, protocol
from experiments.hrm.flags import HRM_STUDIES
from experiments.output import files
from experiments.output.report import Report
from experiments.study.suite import Study
from hrm_jax import sudoku
from hrm_jax.sudoku.task import Sudoku
from interventions.running.rows import worker
from tests.support import DATA, assert_each_condition_matches

MODEL, PUZZLES = DATA / "hrm-trained", DATA / "hrm-trained" / "puzzles.csv"
FILES = {"manifest.json", "report.html", "results.csv", "results.nc", "summary.csv", "verdicts.csv"}
COUNT = 8
EVERYTHING = ("--model", MODEL, "--data", PUZZLES, "--limit", COUNT, "--quick")
EVERYTHING += ("--baselines", "bundled:small-hrm", "bundled:small-gru")


def study(name, *arguments):
    return main(["study", name, *map(str, arguments)])


def rows_of(folder, name="results.csv"):
    text = dict.fromkeys(["site", "step", "source_step"], str)
    return pd.read_csv(folder / name, dtype=text, keep_default_na=False)


def words(folder):
    page = (folder / "report.html").read_text()
    assert not re.search(r'(src|href)="(?!data:|#)', page)
    return html.unescape(re.sub(r"<[^>]*>", " ", page))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("all")
    assert study("all", *EVERYTHING, "--out", out) == 0
    return out


@pytest.mark.slow
def test_every_study_writes_its_files_and_joins_one_report(whole):
    page = words(whole)
    for name in HRM_STUDIES:
        assert all(x.read_bytes()[:4] == b"%PDF" for x in (whole / name / "figures").iterdir())
        assert {path.name for path in (whole / name).iterdir()} >= FILES
        verdicts = pd.read_csv(whole / name / "verdicts.csv")
        assert all(claim in page for claim in verdicts.claim)
        assert (verdicts.low.notna() | verdicts.reason.notna()).all()
        assert list(rows_of(whole / name))[:4] == ["example", "edit", "site", "step"]
    assert not re.search(r"\bnan\b", page, re.IGNORECASE)
    assert set(pd.read_csv(whole / "verdicts.csv").study) == set(HRM_STUDIES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("ablation", "zero"),
        ("freeze", "freeze"),
        ("time-shift", "time_shift"),
        ("patching", "patch"),
    ],
)
def test_the_studies_give_upstreams_numbers(whole, name, edit):
    expected = rows_of(MODEL, "expected.csv").query(f"edit == '{edit}' and example < {COUNT - 1}")
    ours = rows_of(whole / name)
    both = expected.merge(ours, on=[c for c in expected if c in ours])
    assert len(both) == len(expected) > 0
    assert_each_condition_matches(both, 81 * both.cell_accuracy)
    same = (81 * both.cell_accuracy).round() == both.cells_right
    assert same.mean() >= 0.98


@pytest.mark.slow
def test_a_verdict_can_be_recomputed_from_the_rows(whole):
    rows, verdicts = rows_of(whole / "ablation"), pd.read_csv(whole / "ablation" / "verdicts.csv")
    zeroed = rows.query("edit == 'zero' and site == 'z_H' and step == 'all'").cell_accuracy
    points = 100 * (zeroed.values - rows.query("edit == 'none'").cell_accuracy.values)
    expected = analysis.compare({"": points}, tests=len(verdicts), within=(-100, 100))
    figures = ["mean", "low", "high"]
    np.testing.assert_allclose(verdicts[figures][:1], expected[figures], atol=1e-3)
    stored = xr.load_dataset(whole / "ablation" / "results.nc")
    np.testing.assert_allclose(stored.cell_accuracy.sel(site="z_H", step="all"), zeroed, atol=1e-6)
    reset = xr.load_dataset(whole / "ablation" / "results.nc", group="reset")
    assert (reset.hamming_to_unedited.sel(step="0") == 0).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", HRM_STUDIES)
def test_a_report_needs_only_the_stored_results(whole, name, tmp_path):
    report = command.STUDIES[name].report(files.read_results(whole / name))
    files.write_summary(tmp_path / "verdicts.csv", report.verdicts)
    assert (tmp_path / "verdicts.csv").read_text() == (whole / name / "verdicts.csv").read_text()
    page = words(whole / name)
    assert all(text in page for text in (*report.findings, *(s.text for s in report.sections)))


@pytest.mark.slow
def test_no_claim_that_the_twin_meets_holds(whole):
    verdicts = pd.read_csv(whole / "verdicts.csv")
    verdicts["inside"] = verdicts.twin_mean.between(verdicts.above, verdicts.below, "neither")
    met = verdicts.groupby(["study", "claim"]).inside.transform("all")
    assert met.any()
    assert verdicts.met_by[met].str.contains("the twin").all()
    assert "holds" not in set(verdicts.verdict[met])
    stored = files.read_results(whole / "ablation")
    twin, own = (stored[name].baseline_cell_accuracy.mean() for name in ("untrained_zero", "zero"))
    assert twin < 0.3 < 0.7 < own


@pytest.mark.slow
def test_laws_of_the_controls(whole, puzzles):
    frozen = xr.load_dataset(whole / "freeze" / "results.nc")
    # A true freeze of z_H is early stopping.
    np.testing.assert_array_equal(
        frozen.answer.sel(site="z_H_update"), frozen.baseline_answer_by_step
    )
    pairs = xr.load_dataset(whole / "patching" / "results.nc")
    donors = np.roll(puzzles.solution[:COUNT], -1, 0)
    np.testing.assert_allclose(
        pairs.donor_agreement, (pairs.answer.values == donors[:, None]).mean(-1)
    )
    models = rows_of(whole / "baselines").groupby(["model", "update"]).size()
    assert models["bundled:small-gru"].to_dict() == {2000: COUNT, 4000: COUNT, 6000: COUNT}
    # Without the pairing of states with labels, the model's own digit could not be read.
    scores = xr.load_dataset(whole / "probes" / "results.nc").accuracy.sel(
        site="z_H", probe="linear"
    )
    assert (
        scores.sel(target="digit").mean() > 0.9 > 0.2 > scores.sel(target="shuffled digit").mean()
    )


@pytest.mark.slow
def test_saved_probes_and_autoencoders_give_the_same_results_again(whole, tmp_path):
    saved = [whole / "sae" / f"{state}-256-top8.safetensors" for state in ("z_H", "z_L")]
    assert analysis.Autoencoder.load(saved[1]).origin.site == "z_L"
    flags = ("--model", MODEL, "--data", PUZZLES, "--limit", COUNT, "--quick", "--out", tmp_path)
    assert (
        study(
            "sae", *flags, "--probes", whole / "probes" / "linear-z_H.safetensors", "--sae", *saved
        )
        == 0
    )
    pd.testing.assert_frame_equal(rows_of(tmp_path), rows_of(whole / "sae"))


@pytest.mark.slow
def test_a_maze_model_that_solves_nothing_gets_reasons_and_not_nan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["puzzles", "--task", "maze", "--side", "6", "--count", "3", "--out", "m.csv"]) == 0
    assert (
        study("all", "--model", DATA / "hrm-learned", "--data", "m.csv", "--quick", "--steps", 2)
        == 0
    )
    page = words(tmp_path / "runs" / "all")
    for reason in (
        "no puzzle is solved",
        "too few examples",
        "no baselines",
        "not on mazes",
    ):
        assert reason in page
    assert "violation" not in " ".join(pd.read_csv("runs/all/verdicts.csv").claim)
    assert not re.search(r"\bnan\b|could not run", page, re.IGNORECASE)


def test_one_studys_failure_loses_nothing_else(tmp_path, monkeypatch, capsys):
    def broken(*arguments):
        raise RuntimeError("<b>out of luck</b>")

    working = command.STUDIES["trajectories"]
    studies = {
        "freeze": Study(broken, broken),
        "time-shift": working._replace(report=broken),
        "patching": command.STUDIES["patching"],
        "trajectories": working,
    }
    monkeypatch.setattr(command.HrmSuite, "studies", studies)
    monkeypatch.setattr(command, "HRM_STUDIES", list(studies))
    assert study("all", "--limit", 1, "--steps", 2, "--out", tmp_path) == 1
    assert "freeze: It failed: RuntimeError: <b>out of luck" in words(tmp_path)
    assert "It needs at least 2 puzzles, and has 1" in words(tmp_path)
    assert "This is not the paper's model" in words(tmp_path)
    assert (tmp_path / "time-shift" / "results.nc").exists()
    assert {path.name for path in (tmp_path / "trajectories").iterdir()} == {
        *FILES,
        ".lock",
        "figures",
    }
    assert json.loads((tmp_path / "manifest.json").read_text())["sources"]["data"] == "generated"


@pytest.mark.slow
def test_a_study_that_is_run_again_computes_no_chunk_and_fits_nothing(whole, monkeypatch, tmp_path):
    whole = shutil.copytree(whole, tmp_path / "again")

    def refuse(*arguments, **options):
        raise AssertionError("This was done before.")

    launch, before = worker.Runner.launch, rows_of(whole / "sae")
    # Activations are not kept, so their unedited run is the one thing that is done again.
    monkeypatch.setattr(
        worker.Runner,
        "launch",
        lambda self, todo: refuse() if self._program.slots else launch(self, todo),
    )
    monkeypatch.setattr(analysis, "fit_probes", refuse)
    monkeypatch.setattr(analysis, "fit_autoencoder", refuse)
    (whole / "sae" / "results.csv").unlink()
    for name, own in command.STUDIES.items():
        blank = Study(own.run, lambda *_: Report("", [""], pd.DataFrame(), []))
        monkeypatch.setitem(command.STUDIES, name, blank)
    assert study("all", *EVERYTHING, "--out", whole) == 0
    pd.testing.assert_frame_equal(rows_of(whole / "sae"), before)


def test_violation_targets_are_by_unit():
    puzzles = sudoku.read("bundled", 1)
    answer = puzzles.solution[0].astype(np.int8)
    answer[0] = answer[8]
    found = {n: x.classes for n, x in Sudoku.targets(puzzles, answer[None, None]).items()}
    assert np.flatnonzero(found["row violation"]).tolist() == [0, 8]
    assert np.flatnonzero(found["correct"] == 0).tolist() == [0]
    column, box = (np.flatnonzero(found[f"{unit} violation"]) for unit in ("column", "box"))
    assert (column % 9).tolist() == (box % 9 // 3 + box // 27).tolist() == [0, 0]
    np.testing.assert_array_equal(found["true digit on blanks"][0] < 0, puzzles.question > 0)


def test_the_papers_autoencoder_is_the_one_that_it_used():
    recipe = protocol.PAPER.autoencoder(512, 1000 * 16 * 81)
    assert (recipe.features, recipe.k, recipe.lr) == (2048, 64, 3e-4)
    assert recipe.updates * recipe.batch == pytest.approx(50 * 1_296_000, rel=0.01)
