"""`scanlens patch`, as a user runs it."""

import hashlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import analysis
import interventions as iv
import llm_jax
from experiments.cli import main
from experiments.commands import patch_report
from tests.support import DATA

ANSWERS = {"answer": " Mary", "foil": " John"}
PAIRS = [
    {"clean": "When John gave a drink to", "corrupt": "When Mary gave a drink to", **ANSWERS},
    {"clean": "=<b> John went to", "corrupt": "=<b> Mary went to", **ANSWERS},
    {"clean": "When John and", "corrupt": "When Mary and", "answer": " Mary went", "foil": " to"},
]


@pytest.fixture
def patch(gemma_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*flags, pairs=PAIRS, model=gemma_folder):
        (tmp_path / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
        return main(["patch", "--model", str(model), "--data", "pairs.jsonl", "--out", "o", *flags])

    return run


def rows(name="results"):
    return pd.read_csv(f"o/{name}.csv", keep_default_na=False, dtype={"token": str})


def test_a_column_names_each_pairs_position(patch):
    names = {"clean_name": "John", "corrupt_name": "Mary"}
    assert patch("--named", "name.last", pairs=[pair | names for pair in PAIRS]) == 0
    edited = rows().query("edit == 'patch'")
    assert set(edited.token) == {" Mary"}
    assert set(edited.selector) == {"name.last"}
    # Only the name differs, so patching its embedding gives the clean run.
    assert edited.query("layer == '0'").kl_to_reference.max() < 1e-5
    assert patch("--named", "name.last", pairs=[pair | {"name": "n"} for pair in PAIRS]) == 2


def test_every_file_holds_the_grid(patch, gemma, tmp_path):
    assert patch() == 0
    expected = llm_jax.patch(gemma, llm_jax.read_pairs("pairs.jsonl"))
    assert list(rows())[:6] == ["example", "edit", "site", "layer", "position", "token"]
    cells = rows().query("edit == 'patch'").astype({"layer": int, "position": int})
    found = cells.set_index(["example", "layer", "position"]).logit_diff.to_xarray()
    np.testing.assert_allclose(found, expected.logit_diff, atol=1e-6)
    np.testing.assert_array_equal(xr.load_dataset("o/results.nc").logit_diff, expected.logit_diff)
    np.testing.assert_allclose(
        rows().query("edit == 'none'").logit_diff, expected.baseline_logit_diff, atol=1e-6
    )
    first = cells.query("example == 0 and layer == 0")
    assert "".join(first.token) == "<s>" + PAIRS[0]["corrupt"]
    # Only the name differs, so patching its embedding gives the clean run.
    gaps = (expected.reference_logit_diff - expected.baseline_logit_diff).values
    np.testing.assert_allclose(
        first.normalised_logit_diff.astype(float),
        (first.token == " Mary") * gaps[0] / gaps.mean(),
        atol=1e-4,
    )

    summary = rows("summary").query("metric == 'logit_diff' and edit == 'patch'")
    assert summary.examples.tolist() == expected.present.sum("example").values.ravel().tolist()
    assert "'=" in set(cells.token)
    assert not cells.token.str.startswith("=").any()
    page = (tmp_path / "o" / "report.html").read_text()
    assert "=&lt;b&gt; John" in page
    assert not re.search(r'(src|href)="(?!data:)', page)


def test_last_aligns_prompts_of_unequal_length(patch, capsys):
    unequal = [PAIRS[0] | {"corrupt": "When John and Mary gave a drink to"}]
    assert patch(pairs=unequal) == 2
    message = capsys.readouterr().err
    assert all(part in message for part in ("2:' John'", "4:' Mary'", "from the end"))
    assert patch("--last", "2", "--layer", "1-2", pairs=unequal) == 0
    cells = rows().query("edit == 'patch'")
    assert cells.position.astype(int).tolist() == [7, 8] * 2
    assert cells.selector.astype(int).tolist() == [-2, -1] * 2


@pytest.mark.parametrize(
    ("flags", "function", "arguments"),
    [
        ("--site z --direction noise", llm_jax.patch, {"site": "z", "direction": "noise"}),
        ("--site k --last 1", llm_jax.patch, {"site": "k", "position": -1}),
        ("--method attribution --integrate 2", llm_jax.attribution_patch, {"integrate": 2}),
        (
            "--method path --receiver v:2.4",
            llm_jax.path_patch,
            {"receiver": "v", "receiver_layer": 2, "receiver_head": 4},
        ),
    ],
)
def test_flags_mean_what_the_arguments_do(patch, gemma, flags, function, arguments):
    assert patch(*flags.split()) == 0
    expected = function(gemma, llm_jax.read_pairs("pairs.jsonl"), **arguments)
    stored, metric = xr.load_dataset("o/results.nc"), next(iter(expected.data_vars))
    assert stored[metric].dims == expected[metric].dims
    np.testing.assert_array_equal(stored[metric], expected[metric])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--site resid_pr", "resid_pre"),
        ("--layer 99", "0 to 3"),
        ("--layer 3-1", "runs backwards"),
        ("--position 99", "is not in example 0"),
        ("--head 1", "head"),
        ("--fields corrupted", "a form like corrupt=corrupted"),
        ("--fields foil=bad", "3 of 3 rows"),
        ("--last 1 --position 0", "Give one of"),
        ("--holding drink", "is not in example 1"),
        ("--receiver q:1.1", "need --method path"),
        ("--method path --receiver 1.1", "a form like q:12.3"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(patch, flags, message, capsys, tmp_path):
    assert patch(*flags.split()) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "o").exists()


def test_a_published_file_with_every_reading_flag(patch, gemma, tmp_path, capsys):
    odd = PAIRS[0] | {"corrupt": "When <i> John and Mary gave a drink to"}
    given = [PAIRS[0], odd, PAIRS[1]]
    published = [{"x": p["clean"], "y": p["corrupt"], "answer": 7 + n} for n, p in enumerate(given)]
    flags = ["--fields", "clean=x,corrupt=y", "--ids", "--bos", "--site", "z"]
    assert patch(*flags, pairs=[{"prompts": published}]) == 2
    assert "1 of 3 pairs" in capsys.readouterr().err
    assert patch(*flags, "--skip-unaligned", pairs=[{"prompts": published}]) == 0
    kept = [llm_jax.Pair(p["x"], p["y"], [p["answer"]]) for p in published[::2]]
    expected, stored = llm_jax.patch(gemma, kept, "z"), xr.load_dataset("o/results.nc")
    np.testing.assert_array_equal(stored.normalised_log_prob, expected.normalised_log_prob)
    assert set(zip(rows().example, rows().row, strict=True)) == {(0, 0), (1, 2)}
    shown = capsys.readouterr().out
    assert f"log-probability averages {float(expected.baseline_log_prob.mean()):+.4f}" in shown
    assert "1 of 3 pairs were left out" in shown
    assert "When &lt;i&gt; John" in (tmp_path / "o" / "report.html").read_text()


def test_flags_that_are_not_set_stay_out_of_the_job(patch, tmp_path):
    assert patch("--site", "z") == 0
    job = json.loads((tmp_path / "o" / "manifest.json").read_text())["job"]
    assert not job.keys() & {"fields", "ids", "bos", "skip_unaligned"}
    listed = json.dumps([list(pair.values()) for pair in PAIRS])
    assert job["data_sha256"] == hashlib.sha256(listed.encode()).hexdigest()


def test_each_kind_of_model_is_sent_to_its_own_command(patch, gemma_folder, capsys):
    assert patch(model=DATA / "hrm-rope") == 2
    assert "patch needs a decoder" in capsys.readouterr().err
    assert main(["solve", "bundled", "--model", str(gemma_folder)]) == 2
    assert "is a decoder" in capsys.readouterr().err


def test_a_converted_decoder_verifies(gemma_folder, tmp_path, capsys):
    pytest.importorskip("torch")
    assert main(["convert", str(gemma_folder), str(tmp_path / "ours")]) == 0
    assert main(["verify", str(tmp_path / "ours")]) == 0
    assert "matches PyTorch at every layer" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="The cache is moved by XDG_CACHE_HOME.")
@pytest.mark.slow
def test_a_second_run_finds_its_programs_in_the_cache_and_imports_little(llama_folder, tmp_path):
    (tmp_path / "pairs.jsonl").write_text(json.dumps(PAIRS[0]))
    script = f"""
import pathlib, sys
from experiments.cli import main
out = sys.argv[1]
sys.argv[1:] = ["patch", "--model", {str(llama_folder)!r}, "--data", "pairs.jsonl", "--out", out]
assert main() == 0
pathlib.Path(out, "modules").write_text(" ".join(sys.modules))
"""
    # With the tests' lower optimisation, a program can compile too quickly to be worth caching.
    own = {k: v for k, v in os.environ.items() if not k.startswith(("JAX_", "XLA_"))}
    own |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "JAX_LOG_COMPILES": "1"}
    options = {"env": own, "cwd": tmp_path, "capture_output": True, "text": True, "check": True}
    logs = [subprocess.run([sys.executable, "-c", script, out], **options).stderr for out in "ab"]
    assert ["cache hit for 'jit_run_pack'" in log for log in logs] == [False, True]
    assert (tmp_path / "cache" / "scanlens").stat().st_mode & 0o077 == 0
    first, second = (xr.load_dataset(tmp_path / out / "results.nc") for out in "ab")
    xr.testing.assert_identical(first, second)
    assert first.attrs["devices"] == f"{min(len(os.sched_getaffinity(0)), 16)} x cpu"

    first, second = (set((tmp_path / out / "modules").read_text().split()) for out in "ab")
    unused = {"torch", "orbax", "zarr", "pronouncing", "scipy.stats", "scipy.optimize"}
    unused |= {"scipy.linalg", "scipy.ndimage", "scipy.sparse", "experiments.study.runner"}
    unused |= {"hrm_jax.training", "experiments.commands.sweep", "analysis.fitted.probe_fitting"}
    assert "transformers" in first
    assert not unused & first
    assert not (unused | {"transformers", "huggingface_hub"}) & second


def test_a_finished_folder_is_rewritten_on_another_number_of_devices(llama_folder, tmp_path):
    (data := tmp_path / "pairs.jsonl").write_text(json.dumps(PAIRS[0]))
    command = ["patch", "--model", llama_folder, "--data", data, "--out", out := tmp_path / "out"]
    assert main(list(map(str, command))) == 0
    manifest, before = (
        json.loads((out / "manifest.json").read_text()),
        xr.load_dataset(out / "results.nc"),
    )
    for devices, code in (("1 x cpu", 0), ("1 x NVIDIA H100", 2)):
        manifest["environment"]["devices"] = devices
        (out / "manifest.json").write_text(json.dumps(manifest))
        assert main(list(map(str, command))) == code
        xr.testing.assert_identical(xr.load_dataset(out / "results.nc"), before)


def test_the_heatmaps_of_a_deeper_grid_share_its_scale_and_its_correction(gemma):
    pairs = [llm_jax.Pair(**PAIRS[0])] * 40
    result = llm_jax.patch(gemma, pairs, "z", position=iv.each)
    change = result.logit_diff - result.baseline_logit_diff
    # Effects of every size, so that some pass a slice's correction and fail the whole grid's.
    sizes = np.linspace(0, 2, change[0].size).reshape(change[0].shape)
    change = change.copy(data=sizes + np.random.default_rng(0).normal(size=change.shape))
    result["logit_diff"] = result.baseline_logit_diff + change
    report = patch_report.report(result, analysis.summarise(result), pairs)
    panels = [section.figure.axes[0] for section in report.sections if section.figure]
    reach = float(abs(change.mean("example")).max())
    np.testing.assert_allclose([panel.images[0].get_clim()[1] for panel in panels], reach, 1e-5)
    drawn = np.sort([panel.images[0].get_array() for panel in panels], axis=None)
    np.testing.assert_allclose(drawn, np.sort(change.mean("example"), axis=None), atol=1e-6)
    _, low, high = analysis.corrected_interval(change.transpose(..., "example").values)
    dots = sum(len(panel.collections[-1].get_offsets()) for panel in panels)
    assert 0 < dots == ((low > 0) | (high < 0)).sum()
