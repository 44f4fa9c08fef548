"""Files of pairs in the forms that are published."""

import json

import numpy as np
import pandas as pd
import pytest

import interventions as iv
import llm_jax
from llm_jax import Pair, pairs

ROW = {"clean": "The sky is", "corrupt": "The grass is", "answer": " blue", "foil": " green"}
SKY = Pair(**ROW)
HEADER = "clean,corrupt,answer,foil\n"


@pytest.fixture
def read(tmp_path):
    def from_file(content, reader=llm_jax.read_pairs, **options):
        (path := tmp_path / "pairs").write_text(
            content if isinstance(content, str) else json.dumps(content), encoding="utf-8"
        )
        return reader(path, **options)

    return from_file


def test_other_names_are_listed_and_can_be_given(read):
    text = "My pairs\nclean,corrupted,Good,bad\nThe sky is,The grass is, blue, green\n"
    with pytest.raises(iv.InputError) as error:
        read(text)
    assert "clean, corrupted, Good, bad" in str(error.value)
    assert "--fields corrupt=NAME,answer=NAME,foil=NAME" in str(error.value)
    assert read(text, fields={"corrupt": "corrupted", "answer": "good", "foil": "bad"}) == [SKY]
    swapped = read(ROW, fields={"answer": "foil", "foil": "answer"})
    assert swapped == [SKY._replace(answer=" green", foil=" blue")]


def test_a_list_under_one_key(read):
    assert read({"version": 2, "authors": ["x"], "prompts": [ROW, ROW]}) == [SKY] * 2
    assert read({**ROW, "notes": [{"by": "x"}]}) == [SKY]
    assert read({"prompt": [{"prompt": "a"}]}, llm_jax.read_prompts) == [("a", None, None)]


def test_a_foil_is_optional(read):
    without = [SKY._replace(foil=None)]
    assert read("clean,corrupt,answer\nThe sky is,The grass is, blue") == without
    assert read(HEADER + "The sky is,The grass is, blue,") == read(ROW | {"foil": None}) == without


def test_sets_survive_json_and_pandas(read):
    rows = [ROW | {"answer": [" blue", " it's"], "foil": [" green"]}, ROW]
    assert read(rows) == read(pd.DataFrame(rows).to_csv()) == [Pair(**row) for row in rows]


@pytest.mark.parametrize(
    ("value", "expected"),
    [(164, [164]), ("164", [164]), (164.0, [164]), ([1, 2], [1, 2]), ([[1], [2]], [[1], [2]])],
)
def test_ids_mean_the_same_in_json_and_csv(read, value, expected):
    rows = [ROW | {"answer": value, "foil": 7}]
    for content in (rows, pd.DataFrame(rows).to_csv()):
        assert read(content, ids=True) == [SKY._replace(answer=expected, foil=[7])]


@pytest.mark.parametrize("row", ["a is,b is, 1945, 1918", "99+2=,99+3=,101,102", "a 17,b 17,32,01"])
def test_a_number_in_csv_can_be_text(read, row):
    assert read(HEADER + row) == [Pair(*row.split(","))]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (HEADER + "Who?,Whom?,16435,5455", {}, "'16435' as its answer.*--ids"),
        (HEADER + "a,b,[16435],[5455]", {}, "--ids"),
        (HEADER + '"[1, 2]",b, c, d', {}, "text or token ids"),
        ("clean,corrupt,good_idx\n1+1=,1+2=,17", {"fields": {"answer": "good_idx"}}, "--ids"),
        (ROW | {"answer": 5}, {}, '--ids.*" 5"'),
        (ROW | {"answer": [" a", 5]}, {}, "a list of either"),
        (ROW | {"answer": []}, {}, "empty answer"),
        (ROW | {"clean": ["a", "b"]}, {}, "as its clean"),
        (HEADER + 'a,b,"16,435",7', {"ids": True}, "in plain digits"),
        (ROW, {"ids": True}, "must be a token id"),
        (ROW | {"answer": True}, {"ids": True}, "must be a token id"),
        (ROW, {"fields": {"foil": "bad"}}, "no 'bad'. It has: clean, corrupt, answer, foil"),
        (ROW, {"fields": {"corrupted": "corrupt"}}, "Did you mean 'corrupt'"),
        (ROW, {"fields": {"clean": "corrupt"}}, "both be read from 'corrupt'"),
        ({"train": [ROW], "test": [ROW]}, {}, "each of train, test"),
        ([ROW, ROW | {"foil": ""}, ROW], {}, "(?s)1 of 3 rows.*item 1 has an empty foil"),
        ([ROW, *[{"clean": "a"}] * 5, 3], {}, "(?s)6 of 7 rows.*item 1.*3 more"),
        (HEADER + "a,b\na,b,c,d\na,,c,d", {}, "(?s)2 of 3 rows.*line 2.*line 4"),
    ],
)
def test_a_refusal_names_the_cause_and_the_way_out(read, content, options, message):
    with pytest.raises(iv.InputError, match=message):
        read(content, **options)


def test_donors_may_use_the_datas_names_or_the_standard_ones(read):
    fields = {"clean": "x", "prompt": "text", "answer": "target"}
    assert read({"text": "a", "target": 3}, pairs.read_donors, fields=fields, ids=True) == [
        ("a", [3], None)
    ]
    assert read("prompt\na", pairs.read_donors, fields=fields) == [("a", None, None)]


@pytest.mark.slow
def test_a_real_model_scores_what_the_files_mean(smol, read):
    def check(given, metric, expected, **options):
        result = llm_jax.patch(smol, given, layer=26, position=-1, **options)
        found = np.transpose([result[f"{run}_{metric}"] for run in ("reference", "baseline")])
        np.testing.assert_allclose(found, expected, atol=2e-3)

    shop = '"When Anna and Paul left the shop, {} gave a pen to"'
    by_id = read(f"{HEADER}{shop.format('Paul')},{shop.format('Anna')},16435,5455", ids=True)
    digits = read(HEADER + "The sum of 2 and 3 is,The sum of 2 and 5 is, 5, 7")
    check(by_id + digits, "logit_diff", [[4.785, -5.350], [0.820, -0.959]])
    check([Pair("The teacher", "The pebble", " laughed")], "log_prob", [[-10.617, -13.489]])
    asked = [f"Name the capital of {country}. One word." for country in ("Spain", "Italy")]
    check([Pair(*asked, "Madrid", "Rome")], "logit_diff", [[4.111, -5.612]], chat=True)
    with pytest.raises(iv.InputError, match="a reply starts without a space"):
        llm_jax.patch(smol, [Pair(*asked, " Madrid", " Rome")], chat=True)
