import csv
import io
import itertools
import json

import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from llm_jax import Pair, holding
from tests import decoders


def test_the_bos_is_the_tokenizers_and_never_doubled(llama, tmp_path):
    tokens = [llm_jax.encode(llama, text).tokens(0) for text in ("When John", "<s>When John")]
    assert tokens == [["<s>", "When", " John"]] * 2
    chat = llm_jax.encode(llama, "When John", chat=True).tokens(0)
    assert "".join(chat) == "<s>U:When John\nA:"
    decoders.write_tokenizer(decoders.write_checkpoint(tmp_path, bos_token_id=0), bos=False)
    assert llm_jax.encode(convert.load(tmp_path), "When John").tokens(0) == ["When", " John"]


def test_positions_by_text_are_resolved_for_each_prompt(llama):
    prompts = llm_jax.encode(llama, ["When\n John\n and", "\n\n= Mary and John gave\n"])
    assert prompts.tokens(1)[:2] == ["<s>", "\n"]
    assert holding("\n", 1)(prompts) == [[4], [2]]
    assert holding("\n", -1)(prompts) == [[4], [len(prompts.ids[1]) - 1]]
    assert holding("oh")(prompts[0]) == [[3]]
    assert holding("n\n Jo", whole=True)(prompts[0]) == [[1, 2, 3]]

    edit = iv.zero("resid_pre", layer=0, position=holding("\n", 1))
    kept = iv.sweep(llama, prompts, edit, record=iv.record("resid_pre", layer=0)).resid_pre
    assert np.argwhere((kept == 0).all("at_width").values).tolist() == [[0, 4], [1, 2]]
    for selector, message in [
        (holding("\n"), "occurs 2 times"),
        (holding("Mary"), "not in example 0"),
    ]:
        with pytest.raises(iv.InputError, match=message):
            iv.sweep(llama, prompts, iv.zero("z", position=selector))


@pytest.mark.parametrize(
    ("prompts", "arguments", "message"),
    [
        ([], {}, "no prompts"),
        (["When", ""], {}, "Example 1: the prompt is empty"),
        ([[]], {}, "prompt is empty"),
        ([3, 4], {}, "must be text or a list of token ids"),
        ([[3, 300]], {}, "has token 300"),
        ("z" * 200, {}, "201 tokens; this model takes 128"),
        ("gave to", {"answer": "Mary"}, "'toMary'. Write it with its space"),
        ("2 and 3 is", {"answer": "5"}, "'is5'. Write it with its space.*--ids"),
        ("the year 17", {"answer": "32"}, "'1732'.*mid_word"),
        ("Answer:", {"answer": "Mary"}, "'Answer:Mary'"),
        ("gave to", {"answer": {" Mary", "John"}}, "'toJohn'"),
        ("gave to", {"answer": "ĠMary"}, "as ' Mary'"),
        ("gave to", {"answer": " Mary "}, "ends in a space"),
        ("gave to ", {"answer": " Mary"}, "which makes two"),
        ("<s>U:When\nA:", {"chat": True}, "in the chat template already"),
        ("U:When\nA:", {"chat": True}, "in the chat template already"),
        (["a", "", "b", ""], {}, "(?s)2 of 4 prompts.*Example 1.*Example 3"),
        ("cut \ud83d", {}, "half a character"),
        ([[3, [4]]], {}, "must be text or a list of token ids"),
        ("gave to ", {"answer": "Mary"}, "Move the space"),
        ("gave to", {"answer": ""}, "answer is empty"),
        ("gave to", {"answer": " a", "foil": " a"}, "are the same"),
        ("gave to", {"foil": " a"}, "needs an answer"),
        (["a", "b"], {"answer": [" a"]}, "one for each"),
        ([[3]], {"answer": " a"}, "must be ids too"),
    ],
)
def test_mistakes_are_named(llama, prompts, arguments, message):
    with pytest.raises(iv.InputError, match=message):
        llm_jax.encode(llama, prompts, **arguments)


def test_an_answer_may_go_on_with_a_word_if_allowed(llama):
    prompts = llm_jax.encode(llama, "a drink", answer="zz", mid_word=True)
    assert len(prompts.texts[0].answer) == 2
    assert llm_jax.encode(llama, "你好", answer="吗").texts[0].answer
    for prompt, answer, mid_word in [("is", " 5", False), ("2+3=", "5", False), ("17", "32", True)]:
        prompts = llm_jax.encode(llama, prompt, answer=answer, mid_word=mid_word)
        assert llama.vocabulary.decode(prompts.texts[0].answer) == answer


def with_tokenizer(folder, *, bos=True, **settings):
    decoders.write_tokenizer(decoders.write_checkpoint(folder), bos=bos)
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return convert.load(folder)


def test_bos_is_added_once_and_moves_positions_with_it(llama, tmp_path):
    bare = with_tokenizer(tmp_path / "bare", bos=False)
    expected = llm_jax.encode(llama, "When John", answer=" went").texts
    for model, text in itertools.product([llama, bare], ["When John", "<s>When John"]):
        prompts = llm_jax.encode(model, text, answer=" went", bos=True)
        assert prompts.texts == expected
        assert holding("When")(prompts) == [[1]]
    assert llm_jax.encode(bare, [[5], [0, 5]], bos=True).ids == [(0, 5)] * 2
    with pytest.raises(iv.InputError, match="has no BOS"):
        llm_jax.encode(with_tokenizer(tmp_path / "none", bos=False, bos_token=None), "a", bos=True)


@pytest.mark.parametrize(
    ("opening", "gap", "right", "wrong"),
    [("A:\n", "", "Mary", " Mary"), ("[A]", " ", " Mary", "Mary")],
)
def test_an_answer_starts_as_the_template_starts_a_reply(tmp_path, opening, gap, right, wrong):
    template = f"[U]{{{{ messages[0].content }}}}{{{{ {opening!r} }}}}"
    template += f"{{% if messages[1] %}}{gap}{{{{ messages[1].content }}}}{{% endif %}}"
    model = with_tokenizer(tmp_path, chat_template=template)
    written_out = llm_jax.encode(model, "When", answer=right, chat=True).strings
    for prompt, chat in [("When", True), (written_out, False)]:
        with pytest.raises(iv.InputError, match=f"a reply starts.*as {right!r}"):
            llm_jax.encode(model, prompt, answer=wrong, chat=chat)


def test_a_template_does_not_see_the_clock(tmp_path):
    dated = '{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}{% endif %}'
    model = with_tokenizer(tmp_path / "a", chat_template=dated + " {{ messages[0].content }}")
    assert llm_jax.encode(model, "When", chat=True).strings == ("26 Jul 2024 When",)
    model = with_tokenizer(tmp_path / "b", chat_template='{% set f = "%d" %}{{ strftime_now(f) }}')
    with pytest.raises(iv.InputError, match="reads the clock"):
        llm_jax.encode(model, "When", chat=True)


PAIRS = [Pair('Roses, "red";\nand', " é\u2028 x", " Mary", "007"), Pair("NA", "null", "=1", " ")]


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


OBJECTS = [pair._asdict() for pair in PAIRS]
FILES = {
    "lines": "".join(json.dumps(each, ensure_ascii=False) + "\r\n\n" for each in OBJECTS),
    "array": json.dumps(
        [{k.title(): v for k, v in o.items()} | {"id": 1} for o in OBJECTS], indent=1
    ),
    "titled": "# Pairs, v2\n" + "\n".join(map(json.dumps, OBJECTS)),
    "csv": as_csv([Pair._fields, *PAIRS]),
    "excel": "\ufeff"
    + as_csv(
        [["Pairs, v2"], [], map(str.upper, Pair._fields), *PAIRS, [""] * 4], delimiter=";"
    ).replace('";\n', '";\r\n'),
    "tsv": as_csv([("id", *row[::-1]) for row in (Pair._fields, *PAIRS)], delimiter="\t"),
}


@pytest.mark.parametrize("name", FILES)
def test_every_way_of_saving_gives_the_same_pairs(name, tmp_path):
    (path := tmp_path / "pairs").write_bytes(FILES[name].encode())
    assert llm_jax.read_pairs(path) == PAIRS
    assert llm_jax.read_pairs(path, limit=1) == PAIRS[:1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no header"),
        (b"clean,corrupt,answer,foil\n", "no pairs"),
        (b"clean,corrupt,foil\na,b,c", "line 1 has no 'answer'"),
        (b"clean, corrupt, answer, foil\na, b, c, d", "spaces after the separators"),
        (b"clean,corrupt,answer,foil\na,b,c,d\nHi, you,b,c,d", "line 3 has 5 fields"),
        (b"clean,corrupt,answer,foil\na,b,,d", "line 2 has an empty answer"),
        (b'clean,corrupt,answer,foil\n"a,b,c,d', "line 2 cannot be read"),
        (b"clean,corrupt,answer,foil\n\xe9,b,c,d", "not UTF-8"),
        (
            b'\n{"clean": "a", "corrupt": "b", "answer": 1, "foil": "d"}',
            "line 2 has 1 as its answer",
        ),
        (b'{"clean": "a", "Clean": "b"}', "more than one 'clean'"),
        (b'{"clean": "a"', "line 1 is not JSON"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause(content, message, tmp_path):
    (path := tmp_path / "pairs").write_bytes(content)
    with pytest.raises(iv.InputError, match=message):
        llm_jax.read_pairs(path)
