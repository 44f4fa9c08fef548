"""`scanlens sweep` and `scanlens merge`, as a user runs them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import convert
import interventions as iv
import llm_jax
from experiments.cli import main
from hrm_jax import cost, sudoku
from interventions.results.frame import storable
from llm_jax.pairs import read_either
from tests import decoders
from tests.support import DATA

HEAD = 'data = "puzzles.csv"\nsteps = 3\nlanes = 1\n'
ZERO = '[[conditions]]\nedit = "zero"\nsite = ["z_H", "z_L"]\nstep = "each"\n'
EVERYTHING = """
metrics = ["hamming", "Solved"]
seed = 4
conditions = [
  { edit = "zero", site = "L.z", head = "each", step = "1-2" },
  { edit = "mean", site = "z_H", per_position = true, position = "1:" },
  { edit = "resample", site = "z_H", sample = [0, 1], step = { each = { late = [1, 2] } } },
  { edit = "reset", site = "z_L", step = -1 },
  { edit = "freeze", site = "z_H", step = { each = "0-1" } },
  { edit = "patch", site = "z_H", donor = { each = [{ shift = 1 }, 0, "others.csv"] } },
  { edit = "patch", site = "z_H", step = 2, under = { edit = "zero", site = "z_L" } },
  { edit = "project_out", site = "z_H", basis = "directions.npy" },
  { edit = "add", site = "z_H", direction = { each = "directions.npy" }, strength = [1, 2.5] },
  { edit = "compose", name = "blocked", edits = [
    { edit = "noise", site = "z_L", scale = 3 }, { edit = "restore", site = "z_H" },
  ] },
]
records = [{ site = "z_H_exit", name = "pooled", mean = "position", step = 2 }, "logits"]
"""


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    monkeypatch.chdir(tmp_path)
    Path("files/puzzles.csv").write_text(sudoku.to_csv(sudoku.read("bundled", 3)))


def sweep(text, *flags):
    Path("files/spec.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return main(["sweep", "files/spec.toml", *map(str, flags)])


@pytest.mark.slow
def test_a_file_says_all_that_python_can():
    puzzles, others = sudoku.read("bundled", 3), sudoku.read("bundled", 6)[3:]
    Path("files/others.csv").write_text(sudoku.to_csv(others))
    np.save("files/directions.npy", directions := np.random.default_rng(0).normal(size=(2, 64)))
    assert sweep(HEAD + EVERYTHING, "--out", "out") == 0
    edits = [
        iv.zero("L.z", head=iv.each, step=[1, 2]),
        iv.mean("z_H", per_position=True, position=slice(1, None)),
        iv.resample("z_H", sample=iv.each([0, 1]), step=iv.each({"late": [1, 2]})),
        iv.reset("z_L", step=-1),
        iv.freeze("z_H", step=iv.each([0, 1])),
        iv.patch("z_H", donor=iv.each([[1, 2, 0], 0, others])),
        iv.patch("z_H", step=2, under=iv.zero("z_L")),
        iv.project_out("z_H", directions),
        iv.add("z_H", iv.each(directions), strength=iv.each([1, 2.5])),
        iv.compose(iv.noise("z_L", scale=3), iv.restore("z_H"), name="blocked"),
    ]
    records = [iv.record("z_H_exit", name="pooled", mean="position", step=2), "logits"]
    ours = iv.sweep(
        convert.load("bundled"), puzzles, edits, record=records, steps=3, seed=4, lanes=1
    )
    stored = iv.open_results("out")
    assert list(stored)[:4] == ["hamming", "solved", "pooled", "logits"]
    xr.testing.assert_equal(stored, ours[list(stored)])
    xr.testing.assert_equal(xr.load_dataset("out/results.nc").pooled, storable(ours).pooled)
    assert pd.read_csv("out/results.csv").hamming.tolist() == iv.table(ours).hamming.tolist()


def test_a_decoders_file_gives_its_patching_grid(llama, llama_folder, capsys):
    pairs = [llm_jax.Pair("When John gave", "When Mary gave", " to", " a")] * 2
    pd.DataFrame(pairs).to_csv("files/pairs.csv", index=False)
    Path("files/prompts.jsonl").write_text('{"prompt": "When John gave", "answer": " to"}')
    shutil.copytree(llama_folder, "files/llama")
    grid = '[[conditions]]\nedit = "patch"\nsite = "resid_pre"\nlayer = "each"\nposition = "each"\n'
    assert sweep(f'model = "llama"\ndata = "pairs.csv"\n{grid}') == 0
    stored, ours = xr.load_dataset("runs/spec/results.nc"), llm_jax.patch(llama, pairs)
    for name in ours:
        np.testing.assert_array_equal(stored[name], ours[name])

    spec = 'model = "llama"\ndata = "prompts.jsonl"\n[[conditions]]\nedit = "zero"\nsite = "z"\n'
    spec += 'position = { holding = "John" }\nlayer = "each"'
    assert sweep(spec) == 0
    edit = iv.zero("z", position=2, layer=iv.each)
    ours = iv.sweep(llama, llm_jax.encode(llama, "When John gave", answer=" to"), edit)
    np.testing.assert_array_equal(xr.load_dataset("runs/spec-2/results.nc").log_prob, ours.log_prob)
    Path("files/llama/model.safetensors").unlink()
    assert sweep(spec, "--dry-run") == 0
    assert "5 (1 examples, 4 conditions)" in capsys.readouterr().out


@pytest.mark.parametrize(("direction", "run"), [("denoise", "corrupt"), ("noise", "clean")])
def test_a_merged_report_says_which_prompts_ran(llama, llama_folder, capsys, direction, run):
    pairs = [("When John", "When John and"), ("When John", "When Mary"), ("to John", "to Mary")]
    donors = ["one", "When a", "to the"]
    pd.DataFrame(pairs, columns=["a", "b"]).assign(answer=7).to_csv("files/pairs.csv")
    pd.DataFrame({"text": donors}).to_csv("files/donors.csv")
    spec = f"""
    model = '{llama_folder}'
    data = "pairs.csv"
    direction = "{direction}"
    fields = {{ clean = "a", corrupt = "b", prompt = "text" }}
    ids = true
    conditions = [
      {{ edit = "patch", site = "z", layer = 1 }},
      {{ edit = "patch", site = "z", layer = 1, donor = "donors.csv", position = -1 }},
    ]
    """
    assert sweep(spec) == 2
    assert "1 of 3 pairs" in capsys.readouterr().err
    for shard in ("0/2", "1/2"):
        assert sweep(spec, "--skip-unaligned", "--shard", shard) == 0
    assert main(["merge", "runs/spec"]) == 0
    shown = capsys.readouterr().out
    assert f"over 2 {run} prompts" in shown
    assert f"Every edit acted on the {run} prompt." in shown
    assert "When John and" in Path("runs/spec/report.html").read_text()
    assert set(pd.read_csv("runs/spec/results.csv").row) == {1, 2}
    prompts = llm_jax.encode(llama, [p[run == "corrupt"] for p in pairs[1:]], answer=[[7]] * 2)
    edit = iv.patch("z", layer=1, donor=llm_jax.encode(llama, donors[1:]), position=-1)
    stored = xr.load_dataset("runs/spec/results.nc")
    expected = iv.sweep(llama, prompts, edit).log_prob
    np.testing.assert_allclose(stored.log_prob[:, 1], expected, atol=1e-5)
    assert "normalised_log_prob" in stored


def test_no_text_in_a_csv_file_is_a_formula():
    steps = '{ each = { "-first" = 0, "-1" = 1 }, name = "@step" }'
    edit = f'edit = "zero", site = "z_H", name = "=1+1", step = {steps}'
    assert sweep(condition(edit), "--out", "out") == 0
    for name in ("results", "summary"):
        table = pd.read_csv(f"out/{name}.csv", dtype=str).query("edit != 'none'")
        assert set(table.edit) == {"'=1+1"}
        assert set(table["'@step"]) == {"'-first", "-1"}


def test_a_dry_run_counts_what_the_run_then_does(capsys):
    spec = HEAD + 'records = "z_H"\n' + ZERO
    assert sweep(spec, "--dry-run", "--data", "bundled", "--limit", 4) == 0
    assert not Path("runs").exists()
    shown = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines()[:6])
    assert shown["Rows"].split()[0] == "28"
    steps = 4 * (3 + 2 * (3 + 2 + 1))
    flops = steps * cost.step_flops(convert.load("bundled").config, 81)
    assert float(shown["FLOPs"]) == pytest.approx(flops, rel=0.005)
    assert sweep(spec, "--data", "bundled", "--limit", 4) == 0
    written = sum(path.stat().st_size for path in Path("runs").rglob("c.*"))
    assert float(shown["Disk"].split()[0]) * 1e6 == pytest.approx(written, rel=0.3)


def test_shards_merge_into_the_folder_of_the_whole_sweep(capsys):
    assert sweep(HEAD + ZERO, "--out", "whole") == sweep(HEAD + ZERO, "--shard", "1/2") == 0
    assert main(["merge", "runs/spec"]) == 2
    assert "Not given: shard 0/2" in capsys.readouterr().err
    assert sweep(HEAD + ZERO, "--shard", "0/2", "--seed", 1, "--out", "other") == 0
    assert main(["merge", "runs/spec", "other"]) == 2
    assert "differ in seed" in capsys.readouterr().err
    assert sweep(HEAD + ZERO, "--shard", "0/2") == main(["merge", "runs/spec"]) == 0
    for name in ("results.csv", "summary.csv", "manifest.json"):
        assert Path("runs/spec", name).read_text() == Path("whole", name).read_text()
    for spec, field in [
        (HEAD + ZERO.replace('"each"', "1"), "edits"),
        (HEAD + 'metrics = "solved"\n' + ZERO, "metrics"),
        (HEAD + 'dtype = "bfloat16"\n' + ZERO, "dtype"),
    ]:
        assert sweep(spec, "--out", "whole") == 2
        assert f"(it differs in {field})" in capsys.readouterr().err


def test_an_unfinished_sweep_of_format_1_opens_and_resumes():
    shutil.copytree(DATA / "format-1" / "sweep", "old")
    before = iv.open_results("old/out").load()
    assert before.done.any("step").values.tolist() == [True, True, False]
    assert main(["sweep", "old/spec.toml"]) == 0
    after = iv.open_results("old/out")
    assert "unfinished" not in json.loads(Path("old/out/manifest.json").read_text())
    xr.testing.assert_equal(after.logits[0], before.logits[0].drop_vars("done"))
    model, puzzles = convert.load("bundled"), sudoku.read("bundled", 3)
    fresh = iv.sweep(
        model, puzzles, iv.zero("z_H", step=iv.each), steps=2, record="logits", lanes=1
    )
    xr.testing.assert_allclose(after, fresh, atol=2e-3)


def condition(keys):
    return f"{HEAD}conditions = [{{ {keys} }}]"


@pytest.mark.parametrize(
    ("spec", "flags", "message"),
    [
        ('modle = "bundled"', "", "modle is not a setting. Did you mean 'model'?"),
        ('seed = "3"', "", "seed = '3': Input should be a valid integer"),
        ('dtype = "bfloat"', "", "Did you mean 'bfloat16'?"),
        ('metrics = ["acuracy"]', "", "Did you mean 'cell_accuracy'?"),
        ("# Nothing.", "", "it is empty"),
        ('model = ""', "", "model is empty"),
        ("chat = true", "", "chat is a setting for decoders"),
        ("model = “bundled”", "", "curly quotes"),
        ('data = "C:\\Users\\me.csv"', "", "Windows path"),
        ("seed = 1".encode("utf-16"), "", "not UTF-8"),
        (condition('edit = "zeor", site = "z_H"'), "", "condition 1: There is no edit 'zeor'. Did"),
        (condition('edti = "zero", site = "z_H"'), "", "edti is not a key of a condition. Did you"),
        (condition('edit = "zero", site = "z_h"'), "", "Did you mean 'z_H'?"),
        (condition('edit = "zero", site = "z_H", stpe = 1'), "", "Did you mean 'step'?"),
        (condition('edit = "zero", site = "z_H", step = 1.5'), "", "step must be a whole number"),
        (condition('edit = "zero", site = "z_H", step = true'), "", "step must be a whole number"),
        (condition('edit = "zero", site = "z_H", step = "ech"'), "", "step takes each, all, or"),
        (condition('edit = "zero", site = "z_H", step = 3'), "", "step runs from 0 to 2"),
        (condition('edit = "zero", site = "z_H", position = [[3], [6]]'), "", "a nested list"),
        (condition('edit = "add", site = "z_H"'), "", "add needs a direction"),
        (condition('edit = "add", site = "z_H", direction = "pickled.npy"'), "", "numpy.save"),
        (condition('edit = "noise", site = "z_H", scale = "big"'), "", "scale must be a number"),
        (condition('edit = "apply", site = "z_H"'), "", "needs Python"),
        (
            condition('edit = "noise", site = "z_H", sample = {each = "0-99999"}, width = "each"'),
            "",
            "the limit is 1,000,000",
        ),
        (HEAD + ZERO, "--mesh 3x2", "needs 6 devices, and there are 4"),
        (HEAD + ZERO, "--shard 2/2", "i from 0 to n - 1"),
        (HEAD + ZERO, "--shard 0/7", "at most 6 shards"),
        (HEAD + ZERO, "--dry-run --device-memory 0.0001", "GB a device"),
        (HEAD + ZERO, "--device h100", "is for --dry-run"),
        (HEAD + ZERO, "--dry-run --cards 2", "needs their kind"),
        (HEAD + ZERO, "--dry-run --device h100 --device-memory 80", "not both"),
        (HEAD + ZERO, "--dry-run --device h100 --cards 2 --mesh 2x2", "has 4 devices, not 2"),
        (HEAD + ZERO, "--processes 2", "Give --coordinator"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing_behind(spec, flags, message, capsys):
    np.save("files/pickled.npy", np.array([{}]), allow_pickle=True)
    assert sweep(spec, *flags.split()) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["files"]


def test_a_prompt_file_keeps_its_spaces_and_explains_pasted_ones():
    Path("prompts.csv").write_text('```csv\nPrompt\n" One\ntwo"\n007\n```\n', encoding="utf-8")
    assert [row[0] for row in read_either("prompts.csv")] == [" One\ntwo", "007"]
    Path("prompts.csv").write_text("prompt,answer\nOne two,\xa0three\n", encoding="utf-8")
    with pytest.raises(iv.InputError, match="line 2 has no-break spaces"):
        read_either("prompts.csv")


FACTS = [
    {"text": "When John and Mary went", "who": "John and", "to": "to", "dose": 2.0, "group": "=a"},
    {"text": "John gave Mary a", "who": "Mary", "to": "drink", "dose": -1.0, "group": "b"},
]
FOR_FACTS = 'data = "facts.csv"\nfields = { prompt = "text", answer = "to", subject = "who" }\n'
FOR_FACTS += 'add_space = true\nkeep = ["subject", "group"]\n'


def facts(model):
    """Writes a file of facts, and returns its prompts as Python would make them."""
    pd.DataFrame(FACTS).to_csv("files/facts.csv", index=False)
    prompts = llm_jax.encode(model, [row["text"] for row in FACTS], answer=[" to", " drink"])
    return prompts, iv.per_example([[2, 3], [len(prompts.ids[1]) - 2]])


def test_columns_sets_of_places_and_a_reference_file(llama, llama_folder):
    prompts, subject = facts(llama)
    Path("files/corpus.csv").write_text("prompt\none two\nto the store\nMary gave")
    np.save("files/own.npy", directions := np.random.default_rng(0).normal(size=(2, 24)))
    spec = f"""model = '{llama_folder}'\n{FOR_FACTS}limit = 2
    records = [{{ site = "resid_pre", layer = 1, position = "subject.last" }}]
    [[conditions]]
    edit = "add"
    site = "resid_pre"
    position = "subject"
    layer = {{ per_example = [0, 1, 3] }}
    direction = {{ per_example = "own.npy" }}
    strength = {{ field = "dose" }}
    labels = {{ role = "steer" }}
    [[conditions]]
    edit = "mean"
    site = "z"
    over = "corpus.csv"
    among = {{ all_but = [{{ layer = 0, head = 1 }}, {{ layer = "1-2", head = 0 }}] }}
    [[conditions]]
    edit = "knock_out"
    site = "pattern"
    position = -1
    key = {{ named = "subject", occurrence = 0 }}
    """
    assert sweep(spec, "--out", "out") == 0
    corpus = llm_jax.encode(llama, ["one two", "to the store", "Mary gave"])
    own = {"strength": iv.per_example([2, -1]), "layer": iv.per_example([0, 1])}
    edits = [
        iv.add("resid_pre", iv.per_example(directions), position=subject, **own),
        iv.mean("z", over=corpus, among=~iv.places(["layer", "head"], [(0, 1), ([1, 2], 0)])),
        iv.knock_out("pattern", position=-1, key=subject),
    ]
    last = iv.record("resid_pre", layer=1, position=iv.per_example([3, -2]))
    stored, ours = iv.open_results("out"), iv.sweep(llama, prompts, edits, record=last)
    for name in ours:
        np.testing.assert_array_equal(stored[name], ours[name])
    table = pd.read_csv("out/results.csv")
    assert table.group.tolist() == ["'=a", "b"] * 4
    assert table.role.dropna().tolist() == ["steer"] * 2


def test_causal_tracing_from_a_file(llama, llama_folder, capsys):
    prompts, subject = facts(llama)
    spec = f"""model = '{llama_folder}'\n{FOR_FACTS}
    baseline = {{ edit = "noise", site = "resid_pre", layer = 0, position = "subject" }}
    [[conditions]]
    edit = "restore"
    site = "resid_post"
    layer = "each"
    position = {{ each = ["subject.last", -1] }}
    """
    assert sweep(spec, "--out", "out") == 0
    assert "Under the baseline edit" in capsys.readouterr().out
    stored = xr.load_dataset("out/results.nc")
    noisy = iv.sweep(llama, prompts, iv.noise("resid_pre", layer=0, position=subject))
    np.testing.assert_allclose(stored.baseline_log_prob, noisy.log_prob, atol=1e-5)
    np.testing.assert_allclose(stored.reference_log_prob, noisy.baseline_log_prob, atol=1e-5)
    restored = stored.normalised_log_prob.sel(layer=3).mean("example")
    np.testing.assert_allclose(restored, [0, 1], atol=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ('position = { holding = ["John", "Mary"] }', 'write position = "subject"'),
        ('position = ["subject", "promt"]', "no row has a 'promt'. A position that is not"),
        ('position = ["subject", "group"]', "Its group, '=a', stands nowhere in the prompt"),
        ('position = "subject", layer = { per_example = [1] }', "1 values for 2 rows"),
        ('position = { named = "subject", token = "lst" }', "Did you mean 'last'?"),
        ('position = "subject", among = [[9, 9]]', "as in [{ layer = 9, head = 9 }"),
    ],
)
def test_a_mistake_about_columns_is_named(llama, llama_folder, capsys, keys, message):
    facts(llama)
    edit = f'conditions = [{{ edit = "zero", site = "z", {keys} }}]'
    assert sweep(f"model = '{llama_folder}'\n{FOR_FACTS}{edit}") == 2
    assert message in " ".join(capsys.readouterr().err.split())


def test_a_puzzle_files_columns_follow_its_puzzles():
    header, *lines = sudoku.to_csv(sudoku.read("bundled", 3)).splitlines()
    rows = [f"# a,{lines[0]},9", f"hard,{lines[1]},3", "", f'"a, b",{lines[2]},0']
    Path("rated.csv").write_text("\n".join(["Title", f"Source,{header},rating", *rows]))
    fields = sudoku.read("rated.csv", keep=["source", "rating"]).fields
    assert (fields["source"].tolist(), fields["rating"].tolist()) == (["hard", "a, b"], [3, 0])
    assert sweep(condition('edit = "zero", site = "z_H", step = { field = "n" }')) == 2


def test_several_models_skip_the_same_pairs_and_stay_apart(llama, llama_folder, capsys):
    other = decoders.write_checkpoint(Path("files/other"), num_hidden_layers=2)
    # Without this merge, " Mary" is two tokens.
    settings = json.loads((other / "tokenizer.json").read_text())
    settings["model"]["merges"] = [m for m in settings["model"]["merges"] if "".join(m) != "ĠMary"]
    (other / "tokenizer.json").write_text(json.dumps(settings))
    pairs = [("to John", "to Mary", " a"), ("to John", "to the", " a"), ("to the", "to a", " to")]
    pd.DataFrame(pairs, columns=["clean", "corrupt", "answer"]).to_csv("files/pairs.csv")
    spec = f"""model = {{ deep = '{llama_folder}', shallow = "other" }}\ndata = "pairs.csv"
    skip_unaligned = true
    conditions = [{{ edit = "patch", site = "mlp_out", layer = "each", position = -1 }}]"""
    for shard in ("0/2", "1/2"):
        assert sweep(spec, "--shard", shard) == 0
    assert main(["merge", "runs/spec"]) == 0
    assert "1 of 3 pairs were left out" in capsys.readouterr().out
    table, summary = (pd.read_csv(f"runs/spec/{name}.csv") for name in ("results", "summary"))
    assert set(table.row) == {1, 2}
    for label, model in (("deep", llama), ("shallow", convert.load(other))):
        alone = llm_jax.patch(model, [llm_jax.Pair(*x) for x in pairs[1:]], "mlp_out", position=-1)
        for name in ("log_prob", "normalised_log_prob"):
            own = table[table.model == label][name]
            np.testing.assert_allclose(own, iv.table(alone)[name], atol=1e-4)
        cells = summary.query(f"model == '{label}' and metric == 'kl' and edit != 'none'")
        assert cells.layer.tolist() == list(range(model.config.layers))


@pytest.mark.slow
@pytest.mark.parametrize("page", ["fields.md", "several-models.md"])
def test_the_manuals_files_are_valid(page, llama_folder):
    row = {"prompt": "John gave a", "subject": "John", "relation": "gift", "attribute": "drink"}
    Path("files/facts.json").write_text(json.dumps([row]))
    text = (Path(__file__).parents[2] / "docs" / page).read_text()
    (spec,) = re.findall(r"```toml\n(.*?)```", text, re.DOTALL)
    assert sweep(spec.replace(decoders.SMOL, str(llama_folder)), "--dry-run") == 0
