"""The study of indirect objects, on real models."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import convert
import interventions as iv
import llm_jax
from experiments.cli import main
from experiments.ioi import bench, greater_than, knockouts, paper, paths, sentences
from experiments.output import files
from tests import decoders


def test_the_halves_share_no_name_or_template():
    choosing, held_out = (sentences.draw(300, half, 0, bool) for half in ("choosing", "held out"))
    for part in (lambda x: {x.template}, lambda x: {x.subject, x.indirect, *x.strangers}):
        one, other = (set().union(*map(part, half)) for half in (choosing, held_out))
        assert not one & other
    for one in held_out:
        abc, swap = one.pair("abc"), one.pair("swap")
        names = [[word.strip(".,") for word in text.split()] for text in (*swap[:2], abc.corrupt)]
        counts = [(own.count(one.subject), own.count(one.indirect)) for own in names]
        assert counts == [(2, 1), (1, 2), (0, 0)]


def test_a_tokenizer_without_whole_names_is_refused(llama_folder, tmp_path, capsys):
    assert main(["study", "ioi", "--model", str(llama_folder), "--out", str(tmp_path / "o")]) == 2
    assert "names that are one token each" in capsys.readouterr().err


@pytest.mark.slow
def test_gpt2_has_the_published_heads_and_circuits():
    model = convert.load(decoders.released(decoders.GPT2))
    on = bench.Bench(model, bench.QUICK._replace(knockouts=2), 0, masks=False, found=paper.ROLES)
    assert on.is_published
    pairs = [one.pair("abc") for one in on.sentences(6, "held out")]
    late = {"layer": iv.each([9, 10, 11]), "position": -1, "through_mlps": True}
    ran = llm_jax.path_patch(model, pairs, direction="noise", **late)
    effects = ran.logit_diff - ran.baseline_logit_diff
    assert set(paths.strongest(effects, -1, 2)) == {(9, 9), (9, 6)}
    assert set(paths.strongest(effects, +1, 2)) == set(paper.ROLES["negative mover"])

    kept = knockouts.run(on).datasets["knockouts"].logit_diff.mean("example")
    assert kept.sel(circuit="published") > kept.sel(circuit="random 0") + 1

    years = llm_jax.encode_pairs(model, greater_than._pairs(on, 6, 1), bos=True)
    circuits = [~edges for edges in reversed(greater_than._published(model))]
    options = {"objective": greater_than.probability_difference, "devices": jax.devices()[:1]}
    alone, without = iv.run_circuit(model, *years, circuits, **options).objective.mean("example")
    assert (alone > 0.4, without < 0) == (True, True)


@pytest.mark.slow
def test_the_command_runs_on_another_model(tmp_path):
    model, out = decoders.released(decoders.PYTHIA), tmp_path / "o"
    # On one device, since so few sentences would leave the others only padding.
    command = [Path(sys.executable).with_name("scanlens"), "study", "ioi", "--model", model]
    settings = {"JAX_NUM_CPU_DEVICES": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    flags = ["--quick", "--limit", "2", "--out", out]
    subprocess.run([*command, *flags], env=os.environ | settings, check=True)
    stored = files.read_results(out)
    assert not stored["model"].attrs["is_published"]
    np.testing.assert_allclose(
        stored["knockouts"].logit_diff.sel(circuit="whole model"),
        stored["behaviour"].logit_diff,
        atol=0.02,
    )
    assert set(pd.read_csv(out / "verdicts.csv").verdict) == {"inconclusive"}
    assert "does not clearly do the task" in (out / "report.html").read_text()
