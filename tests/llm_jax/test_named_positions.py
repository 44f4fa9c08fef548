"""Fields of prompts, and the positions that they name."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest

import interventions as iv
import llm_jax
from interventions.extend import Positions
from llm_jax import Pair, named

TEXTS = ["When John gave a drink", "John and Mary went to the store, Zoe gave", "to Mary"]
SUBJECTS = ["John gave", "Zoe", " Mary"]


@pytest.fixture(scope="module")
def prompts(gemma):
    encoded = llm_jax.encode(gemma, TEXTS, answer=" to")
    return encoded.with_fields(subject=SUBJECTS, token=[7, 8, 9])


def selected(prompts, selector):
    """Returns the text of each prompt's selected tokens."""
    rows = Positions([prompts]).select(selector).indices
    return ["".join(prompts.tokens(n)[i] for i in row if i >= 0) for n, row in enumerate(rows)]


def test_a_name_selects_each_prompts_own_text(prompts):
    assert selected(prompts, "subject") == [" John gave", "Zoe", " Mary"]
    assert selected(prompts, "subject") == selected(prompts, named("subject"))
    assert selected(prompts, "subject.first") == [" John", "Z", " Mary"]
    assert selected(prompts[[1, 0]], "subject.last") == ["e", " gave"]
    assert selected(prompts[1] + prompts[0], ["subject.next", -1]) == [" gave gave", " a drink"]


def test_occurrences_whole_words_and_chat_templates(gemma):
    twice = llm_jax.encode(gemma, ["John gave John"] * 2).with_fields(s="John", which=[0, -1])
    which = named("s", "last", occurrence=iv.field("which"))
    assert Positions([twice]).select(which).indices[1, 0] == len(twice.ids[1]) - 1
    assert Positions([twice]).select(which).indices[0, 0] < len(twice.ids[0]) - 2
    # The template writes "U:" and "A:", and "Anna" starts with the subject.
    chat = llm_jax.encode(gemma, "Anna gave A one", chat=True).with_fields(s="A")
    assert selected(chat, "s.next") == [" one"]


def test_patching_between_subjects_equals_hooks(gemma, hooked):
    pair = Pair("When John and Mary gave", "Zoe gave", " to")
    pair = pair.with_fields(clean_subject="Mary", corrupt_subject="Zoe")
    result = llm_jax.patch(gemma, [pair], layer=1, position=iv.each(["subject.last", -1]))
    clean, corrupt = llm_jax.encode(gemma, pair[:2]).ids
    donor = hooked(clean)[1]["resid_pre", 1]

    def hook(site, layer, x):
        if (site, layer) == ("resid_pre", 1):
            x[-2] = donor[-2]

    (answer,) = llm_jax.encode(gemma, "Zoe gave", answer=" to").texts[0].answer
    cell = result.sel(position="subject.last").squeeze()
    assert cell.log_prob == pytest.approx(hooked(corrupt, hook)[0][-1, answer].item(), abs=1e-4)
    assert (cell.token, cell.donor_token) == ("e", " Mary")


def test_a_metric_reads_each_prompts_field_in_a_pack(gemma, prompts):
    def own(output, example, unedited):
        return {"token": example.fields["token"]} | {"p": output.log_probs[0, 8]}

    over = llm_jax.encode(gemma, "one two")
    edit = iv.mean("mlp_out", over=over, layer=1, position="subject")
    result = iv.sweep(gemma, prompts[[2, 0, 1]], edit, metrics=own)
    assert result.attrs["packed"]
    assert result["token"].values.tolist() == result.baseline_token.values.tolist() == [9, 7, 8]
    assert (result.p != result.baseline_p).all()


@pytest.mark.slow
def test_a_name_works_wherever_a_position_does(gemma, prompts):
    last = iv.per_example(Positions([prompts]).select("subject.last").indices[:3, 0])
    calls = [
        lambda at: iv.lens(gemma, prompts, position=at, top=1).top_log_prob,
        lambda at: (
            llm_jax.generate(gemma, prompts, iv.zero("v", position=at), max_tokens=2).log_probs
        ),
        lambda at: iv.attribute(gemma, prompts, iv.zero("mlp_out", position=at)).attribution,
        lambda at: iv.sweep(gemma, prompts, iv.knock_out("pattern", key=at)).kl,
        lambda at: iv.sweep(gemma, prompts, iv.patch("z", position=-1, source_position=at)).kl,
        lambda at: iv.run(gemma, prompts, iv.zero("mlp_out", position=at)).logits,
    ]
    for call in calls:
        np.testing.assert_array_equal(call("subject.last"), call(last))


@pytest.mark.parametrize(
    ("subjects", "selector", "message"),
    [
        (["John", "Paris", "Rome"], "s", r"(?s)example 1.*'Paris', stands nowhere.*example 2\."),
        (["John", "Mar", "Mary"], "s", "(?s)example 1.*only inside a longer word"),
        (["John", "Mary", "Mary"], "s.next", "(?s)example 2.*ends the prompt"),
        (["John", "Mary", "Mary"], named("s", occurrence=1), "has no occurrence 1"),
        (["John", "Mary", "Mary"], "s.lats", "Did you mean 's.last'"),
        (["1", "n/a", "2"], iv.field("s"), "needs numbers, and example 1 has the text 'n/a'"),
        ([1, 2, 1], "s", r"holds numbers.*field\('s'\)"),
    ],
)
def test_a_name_that_cannot_be_found_is_refused_with_its_row(prompts, subjects, selector, message):
    with pytest.raises(iv.InputError, match=message):
        Positions([prompts.with_fields(s=subjects)]).select(selector)


def test_a_subject_that_stands_twice_or_that_a_donor_lacks_is_refused(gemma, prompts):
    twice = llm_jax.encode(gemma, ["to John", "John gave John"]).with_fields(s="John")
    with pytest.raises(iv.InputError, match=r"(?s)example 1.*2 times.*occurrence"):
        iv.sweep(gemma, twice, iv.zero("z", position="s"))
    bare = llm_jax.encode(gemma, TEXTS)
    with pytest.raises(iv.InputError, match=r"(?s)not in a donor \(number 0\).*no field 'subject'"):
        iv.sweep(gemma, prompts, iv.patch("z", position="subject.last", donor=bare))
    with pytest.raises(iv.InputError, match=r"with_fields\(subject="):
        llm_jax.holding(SUBJECTS)


ROWS = [
    {"prompt": "In 1984 a", "year": "1984", "n": 3, "x": 0.5, "at": [1, 2], "code": "007"},
    {"prompt": "In 1812 b", "year": "1812", "n": -1, "x": 2.0, "at": [0], "code": "12"},
]


@pytest.mark.parametrize(
    "text",
    [json.dumps(ROWS), "\n".join(map(json.dumps, ROWS)), pd.DataFrame(ROWS).to_csv()],
    ids=["json", "jsonl", "csv"],
)
def test_columns_become_fields(gemma, tmp_path, text):
    (path := tmp_path / "data").write_text(text)
    how = {"keep": ["n", "x", "at", "code"], "positions": "when", "fields": {"when": "year"}}
    rows = llm_jax.read_prompts(path, **how)
    assert rows == [(row["prompt"], None, None) for row in ROWS]
    assert rows[1].fields == {"n": -1, "x": 2.0, "at": [0], "code": "12", "when": "1812"}
    prompts = llm_jax.encode(gemma, rows)
    assert selected(prompts, "when") == ["1984", "1812"]
    indices = Positions([prompts]).select(iv.field("at")).indices
    np.testing.assert_array_equal(indices, [[1, 2], [0, -1]])


def test_pairs_have_a_column_for_both_prompts_or_one_for_each(tmp_path):
    path, header = tmp_path / "pairs.csv", "clean,corrupt,answer,g,clean_s,corrupt_s\n"
    path.write_text(header + "a b,c b, d,x,a,c\n")
    (pair,) = llm_jax.read_pairs(path, keep="g", positions="s")
    pair = pickle.loads(pickle.dumps(pair._replace(foil=" e")))
    assert (pair.fields_of("clean"), pair.fields_of("corrupt")) == (
        {"g": "x", "s": "a"},
        {"g": "x", "s": "c"},
    )
    with pytest.raises(iv.InputError, match="no row has a 't', nor both of clean_t and corrupt_t"):
        llm_jax.read_pairs(path, keep="t")
    path.write_text(header + "a b,c b, d,x,a,c\na b,c b, d,x,,c\n")
    with pytest.raises(iv.InputError, match="line 3 has an empty clean_s"):
        llm_jax.read_pairs(path, positions="s")
