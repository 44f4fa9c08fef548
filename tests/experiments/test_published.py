"""`scanlens patch` on the real GPT-2, against the figures in TransformerLens's demo notebooks."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import convert
import interventions as iv
import llm_jax
from convert import sources
from experiments.cli import main
from experiments.output import folders
from tests.decoders import GPT2

pytestmark = pytest.mark.slow
PAIRS = Path(__file__).parents[2] / "docs" / "examples" / "ioi.jsonl"
BY_PROMPT = [3.337, 3.202, 2.709, 3.797, 1.720, 5.281, 2.601, 5.767]
OUTPUTS = {(10, 7): -0.480, (5, 5): 0.343, (8, 6): 0.319, (11, 10): -0.278, (8, 10): 0.278}
OUTPUTS |= {(9, 9): 0.264, (7, 9): 0.192, (6, 9): 0.130, (7, 3): 0.124, (3, 0): 0.116}
VALUES = {(8, 6): 0.317, (8, 10): 0.273, (7, 9): 0.208, (7, 3): 0.133}


@pytest.fixture(scope="module")
def gpt2():
    try:
        return convert.load(GPT2)
    except iv.InputError as error:
        if "Could not get" not in str(error):
            raise
        pytest.skip("The hub cannot be reached.")


@pytest.mark.usefixtures("gpt2")
def test_the_command_gives_the_published_effects_of_heads(tmp_path, capsys):
    flags = ["--data", str(PAIRS), "--site", "z", "--bos", "--out", str(tmp_path)]
    assert main(["patch", "--model", GPT2, *flags]) == 0
    result = xr.load_dataset(tmp_path / "results.nc")
    assert result.packed
    assert folders.stored(tmp_path)["sources"]["model_commit"] == sources.locate(GPT2).name
    np.testing.assert_allclose(result.reference_logit_diff, BY_PROMPT, atol=1e-3)
    means = [result.reference_logit_diff.mean(), result.baseline_logit_diff.mean()]
    np.testing.assert_allclose(means, [3.5519, -3.5519], atol=1e-4)
    summary = pd.read_csv(tmp_path / "summary.csv")
    cells = summary.query("metric == 'normalised_logit_diff' and edit == 'patch'")
    effects = cells.astype({"layer": int, "head": int}).set_index(["layer", "head"])["mean"]
    assert set(effects.abs().nlargest(10).index) == set(OUTPUTS)
    np.testing.assert_allclose(effects[list(OUTPUTS)], list(OUTPUTS.values()), atol=0.002, rtol=0)
    assert "-0.480" in capsys.readouterr().out


def test_the_published_effects_of_values(gpt2):
    result = llm_jax.patch(gpt2, llm_jax.read_pairs(PAIRS), "v", bos=True, layer=iv.each([7, 8]))
    effects = result.normalised_logit_diff.mean("example").to_series()
    np.testing.assert_allclose(effects[list(VALUES)], list(VALUES.values()), atol=0.002, rtol=0)


def test_greater_than_is_scored_over_the_two_digit_tokens(gpt2):
    years = [f"{year:02}" for year in range(100)]
    prompt = "The war lasted from the year 1732 to the year 17"
    sides = {"answer": set(years[33:]), "foil": set(years[:33])}
    (text,) = llm_jax.encode(gpt2, prompt, mid_word=True, **sides).texts
    assert text.extent == len(text.prompt)
    assert sorted(map(gpt2.vocabulary.decode, text.answers)) == years[33:]
    assert sorted(map(gpt2.vocabulary.decode, text.foils)) == years[:33]
    with pytest.raises(iv.InputError, match="' 1700'"):
        llm_jax.encode(gpt2, prompt, answer="00", foil="01", mid_word=True)
