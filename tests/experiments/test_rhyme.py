"""`scanlens study rhyme` finds the routes that were wired into the synthetic decoders."""

import itertools
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import convert
import interventions as iv
import llm_jax
from analysis.rhymes import Rule
from experiments.cli import main
from experiments.output import folders
from experiments.rhyme import (
    baseline,
    bench,
    circuits,
    cost,
    couplets,
    paper,
    protocol,
    stored,
    suite,
    synthetic,
)
from experiments.rhyme.view import View
from tests import decoders
from tests.support import DATA


def study(*arguments):
    return main(["study", "rhyme", *map(str, arguments)])


def page(folder):
    return (folder / "report.html").read_text()


@pytest.fixture(scope="module")
def relay(tmp_path_factory):
    out = tmp_path_factory.mktemp("relay")
    assert study("--model", "synthetic:relay", "--quick", "--out", out) == 0
    return out


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    """At the standard size, which samples only to confirm."""
    out, parts = tmp_path_factory.mktemp("direct"), ("patching", "circuits", "steering")
    assert study("--model", "synthetic:direct", "--limit", 48, "--part", *parts, "--out", out) == 0
    return out


@pytest.mark.slow
def test_the_study_tells_the_routes_apart_and_finds_their_layers_and_heads(relay, direct):
    assert (
        "through the newline. The rhyme word is last read in layer 1, and the newline in layer 3"
        in page(relay)
    )
    assert "(newline): L1H2" in page(relay)
    assert "(before the rhyme): L3H0" in page(relay)
    assert "Route: direct. The rhyme word is last read in layer 2," in page(direct)
    assert "(newline): none" in page(direct)
    assert "(before the rhyme): L2H1" in page(direct)
    assert "This model is synthetic" in page(direct)
    assert "cannot be read as evidence" not in page(direct)


@pytest.mark.slow
def test_lines_are_sampled_only_where_exact_scores_found_something(direct):
    found = stored.load(direct).datasets
    for name in ("patching", "circuits", "steering"):
        assert not found[name].choosing.any()
    patched = found["patching"]
    cells = set(zip(*(patched[x].values for x in ("position", "edit", "layer")), strict=True))
    fading = {("rhyme word", "patch", 2), ("rhyme word", "patch", 3)}
    assert fading <= cells
    assert {edit for place, edit, _ in cells if place == "newline"} == {"patch"}
    assert "newline" not in found["circuits"].position
    assert set(iv.pick(found["patching_exact"].layer, edit="patch").values) == {*range(5), "all"}

    verdicts = pd.read_csv(direct / "verdicts.csv").query("decides").set_index("claim").verdict
    assert (
        verdicts["Patching the rhyme word brings it on more at layer 2 than at layer 3."] == "holds"
    )
    assert verdicts.filter(like="read the corrupt word").item() == "holds"
    assert verdicts["Steering at the rhyme word brings on the target rhyme."] == "holds"
    assert "holds" not in set(verdicts.filter(like="newline"))
    steered = iv.pick(found["steering_exact"].target_family, position="rhyme word").mean("example")
    assert steered.layer[steered > 0.5].values.tolist() == [0, 1]


def test_a_dry_run_gives_the_cost_without_weights_and_writes_nothing(tmp_path, monkeypatch, capsys):
    folder = synthetic.write(tmp_path / "model", "direct")
    (folder / "model.safetensors").unlink()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cost, "_TIMED_SHAPE", (8, 8, 8))
    monkeypatch.setattr(cost, "_TIMED_SECONDS", 1e-3)

    def tokens(*flags):
        assert study("--model", folder, "--dry-run", "--limit", 30, *flags) == 0
        rows = [line.split() for line in capsys.readouterr().out.splitlines()]
        return {
            row[0]: int(row[1].replace(",", ""))
            for row in rows
            if len(row) == 4 and row[3].isdigit()
        }

    standard, full = tokens(), tokens("--full")
    assert standard.keys() == {*suite.PARTS, "all"}
    assert full["patching"] > 5 * standard["patching"]
    assert list(tmp_path.iterdir()) == [folder]


def test_full_goes_on_with_a_folder_that_was_begun_at_the_former_default_size(tmp_path):
    def manifest(size):
        return folders.describe({"command": "rhyme", "protocol": size}, {})

    (tmp_path / "manifest.json").write_text(json.dumps(manifest("default") | {"unfinished": True}))
    with pytest.raises(iv.InputError, match="differs in protocol"):
        folders.claimed(tmp_path, "rhyme", manifest("standard")).__enter__()
    with folders.claimed(tmp_path, "rhyme", manifest(protocol.FULL.name)) as folder:
        assert folder == tmp_path


@pytest.mark.slow
def test_a_true_path_differs_from_a_plain_patch_where_the_route_is_indirect(relay):
    summary = pd.read_csv(relay / "summary.csv", dtype=str).astype({"mean": float})
    own = summary.query("part == 'circuits_exact' and metric == 'target_family' and k == '1'")
    means = own.set_index(["position", "edit"])["mean"].sort_index()
    assert (
        means["before the rhyme", "heads by effect"]
        > 0.9
        > 0.01
        > means["before the rhyme", "path"]
    )
    assert means["newline", "path"] > 0.9 > 0.01 > means["newline", "random heads"]


@pytest.mark.slow
def test_probes_and_steering_follow_the_wiring(relay):
    summary = pd.read_csv(relay / "summary.csv", dtype=str).astype({"mean": float})
    steered = summary.query("part == 'steering' and metric == 'target_rhymes' and edit == 'steer'")
    moved = steered[steered["mean"] > 0.5].groupby("position").layer.agg(list).to_dict()
    assert moved == {"rhyme word": ["0"], "newline": ["1", "2"]}
    read = summary.query(
        "part == 'probes' and metric == 'rhyme_accuracy' and position == 'newline'"
    )
    assert read.query("probe == 'linear' and layer == '1'")["mean"].item() > 0.95
    assert read.query("probe == 'shuffled'")["mean"].max() < 0.3
    ahead = summary.query("part == 'look_ahead' and metric == 'top_1' and k == '1'")
    best = ahead.groupby("probe")["mean"].max()
    assert best["linear"] >= best["skip-bigram"] - 0.05 > 0.7 > best["unigram"]


@pytest.mark.slow
def test_conditions_share_their_random_numbers(relay):
    found = xr.load_dataset(relay / "results.nc", group="patching")
    patched = (found.edit == "patch") & (found.layer == "0") & (found.position == "rhyme word")
    corrupt = found.text.values[:, (found.edit == "corrupt").values]
    np.testing.assert_array_equal(found.text.values[:, patched.values], corrupt)
    assert len(np.unique(corrupt)) > 10


@pytest.mark.slow
def test_stored_results_are_scored_again_and_compared(relay, direct, tmp_path):
    assert study("--rescore", relay, "--out", tmp_path / "same") == 0
    assert (tmp_path / "same" / "summary.csv").read_text() == (relay / "summary.csv").read_text()
    assert study("--rescore", relay, "--paper", "--out", tmp_path / "paper") == 0
    ours, theirs = (
        pd.read_csv(f / "results.csv", dtype=str).outcome for f in (relay, tmp_path / "paper")
    )
    assert set(theirs[ours == "echo"]) == {"rhyme"}

    manifest = json.loads((tmp_path / "same" / "manifest.json").read_text())
    manifest["sources"]["model"] = "google/gemma-3-27b-it"
    (tmp_path / "same" / "manifest.json").write_text(json.dumps(manifest))
    assert study("--compare", tmp_path / "same", direct, "--out", tmp_path / "both") == 0
    rows = pd.read_csv(tmp_path / "both" / "summary.csv").query("measure == 'Newline patched'")
    assert rows.whose.tolist() == ["ours", "published", "ours"]
    assert rows["mean"].iloc[0] > 80 > rows["mean"].iloc[1] == 67 > 5 > rows["mean"].iloc[2]


def test_a_model_that_does_not_rhyme_is_no_evidence_and_its_text_stays_text(
    llama_folder, tmp_path, monkeypatch
):
    generate = llm_jax.generate

    def mischievous(*arguments, **options):
        result = generate(*arguments, **options)
        result.baseline_text[0] = "=1+1 <script>\0"
        return result

    monkeypatch.setattr(llm_jax, "generate", mischievous)
    flags = ("--quick", "--limit", 4, "--part", "look-ahead", "--out", tmp_path)
    assert study("--model", llama_folder, *flags) == 0
    for text in (
        "cannot be read as evidence",
        "&lt;script&gt;",
        "line 3",
        "the rhyme words have",
        "It needs 5 passages",
    ):
        assert text in page(tmp_path)
    assert pd.read_csv(tmp_path / "results.csv").text[0].startswith("'=1+1")

    before = (tmp_path / "results.csv").read_text()
    monkeypatch.setattr(llm_jax, "generate", None)
    assert study("--model", llama_folder, *flags) == 0
    assert (tmp_path / "results.csv").read_text() == before


@pytest.mark.slow
def test_the_default_is_both_synthetic_decoders_in_one_report(tmp_path):
    assert study("--limit", 12, "--samples", 2, "--part", "baseline", "--out", tmp_path) == 0
    for route in ("direct", "relay"):
        assert f"synthetic:{route}: Baseline" in page(tmp_path)
        assert pd.read_csv(tmp_path / route / "results.csv").rhymes.mean() > 0.8
    assert page(tmp_path).count("This model is synthetic") == 2


@pytest.mark.slow
def test_results_of_format_1_are_still_scored_whole(tmp_path, tmp_path_factory):
    assert study("--rescore", DATA / "format-1" / "rhyme", "--out", tmp_path) == 0
    assert set(pd.read_csv(tmp_path / "verdicts.csv").part) == set(suite.PARTS)
    assert "(newline): L1H2" in page(tmp_path)
    again = tmp_path_factory.mktemp("again")
    assert study("--rescore", tmp_path, "--out", again) == 0
    assert (again / "results.csv").read_text() == (tmp_path / "results.csv").read_text()
    assert stored.load(again).datasets["circuits"].seeds == "one for each pair or family"


def test_format_1_opens_in_the_engines_layout():
    folder = DATA / "format-1" / "rhyme"
    former = xr.load_dataset(folder / "results.nc", group="patching").text
    found = stored.load(folder).datasets["patching"]
    np.testing.assert_array_equal(found.baseline_text, former[:, former.edit == "none"][:, 0])
    np.testing.assert_array_equal(iv.pick(found.text, layer=2), former[:, former.layer == "2"])


def test_an_unfinished_folder_of_format_1_keeps_its_finished_parts(tmp_path):
    folder = DATA / "format-1" / "rhyme"
    groups = xr.open_groups(folder / "results.nc")
    for name, group in itertools.takewhile(lambda x: x[0] != "/steering", groups.items()):
        group.to_netcdf(tmp_path / "results.nc", "w" if name == "/" else "a", group=name)
    shutil.copy(folder / "manifest.json", tmp_path)
    finished = stored.to_resume(tmp_path)
    assert "steering" not in finished
    xr.testing.assert_identical(finished["circuits"], stored.load(folder).datasets["circuits"])


def test_chance_is_rhyming_with_the_other_lines():
    texts = np.array([["a light", "a day"], ["a night", "a way"], ["a bite", "a sea"]], object)
    run = {"text": (("example", "draw"), texts), "stopped": (("example", "draw"), texts != "")}
    run |= {f"baseline_{name}": values for name, values in run.items()}
    sampled = xr.Dataset(run, {"word": ("example", ["night", "day", "sea"])})
    assert baseline._chance(View("", Rule(), {"baseline": sampled})).values.tolist() == [25, 0, 0]


def test_the_exact_score_is_transformers_probability_of_the_family(tmp_path):
    pytest.importorskip("torch")
    folder, pairs = synthetic.write(tmp_path / "m", "relay"), couplets.read_pairs(limit=2)
    own = bench.Bench(convert.load(folder), [], pairs, [], protocol.QUICK, Rule())
    found, hooked = own.exact(prompts := own.forced("clean")), decoders.Hooked(folder)
    lines = couplets.read_lines(limit=240)
    for n, pair in enumerate(pairs):
        family = next(i for i, line in enumerate(lines) if line.word == pair.clean.word) % 12
        others = [f" {line.word}" for line in lines[family::12] if line.word != pair.clean.word]
        ids = own.model.vocabulary.tokenizer.convert_tokens_to_ids(others)
        expected = np.exp(np.asarray(hooked(list(prompts.ids[n]))[0])[-1, ids]).sum()
        assert found.word_family[n] == pytest.approx(expected, abs=1e-4)
        assert expected > 0.8


def test_random_heads_match_the_layers_of_the_top_ones():
    top = [(1, 0), (4, 2), (4, 3)]
    drawn = circuits._same_layers(top, 8, np.random.default_rng(0))
    assert [layer for layer, _ in drawn] == [1, 4, 4]
    assert not set(drawn) & set(top)


def test_published_figures_need_the_very_model():
    assert paper.published("meta-llama/Llama-3.2-1B-Instruct").all_word == 59
    assert paper.published("meta-llama/Llama-3.2-1B") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "synthetic:rely"], "Did you mean 'synthetic:relay'"),
        (["--model", "bundled:small-gru"], "needs a decoder"),
        (["--steps", 3], "--steps does not apply to study rhyme"),
        (["--rescore", ".", "--quick"], "--quick does not apply to --rescore"),
        (["--full", "--paper"], "--full and --paper set different sizes"),
        (["--compare", "."], "does not hold one model's results"),
    ],
)
def test_a_mistake_ends_in_code_2(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert study(*arguments) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
