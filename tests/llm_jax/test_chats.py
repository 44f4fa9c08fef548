"""Chats as lists of messages. The templates here are written to behave like released ones."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import tokenizers

import convert
import interventions as iv
import llm_jax
from experiments.cli import main
from interventions.extend import Positions
from llm_jax import Pair, holding, named
from tests import decoders

# Turns must alternate, and a system prompt is folded into the user's first.
LIKE_GEMMA = (
    "{{ bos_token }}{% set lead = messages[0].role == 'system' %}"
    "{% for m in messages[lead | int:] %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}"
    "<turn>{{ loop.cycle('user', 'model') }}\n"
    "{% if lead and loop.first %}{{ messages[0].content }}\n\n{% endif %}"
    "{{ m.content | trim }}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>model\n{% endif %}"
)
# There is no BOS. Earlier replies lose their reasoning, and the last is given a block for it.
LIKE_QWEN3 = (
    "{% for m in messages %}{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'tool' %}<turn>user\nResult: {{ m.content }}"
    "{% elif m.role != 'assistant' %}<turn>{{ m.role }}\n{{ m.content }}"
    "{% elif loop.last %}<turn>assistant\n<think>\n"
    "{{ parts[:-1] | join | replace('<think>', '') | trim }}\n</think>\n\n{{ parts[-1].lstrip() }}"
    "{% else %}<turn>assistant\n{{ parts[-1].lstrip() }}{% endif %}<end>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)
# A dated system turn always comes first, and every message is trimmed.
LIKE_LLAMA3 = (
    "{{ bos_token }}{% set lead = messages[0].role == 'system' %}"
    "<turn>system\n\nToday: {{ strftime_now('%d %b %Y') }}\n\n"
    "{{ messages[0].content | trim if lead }}<end>"
    "{% for m in messages[lead | int:] %}<turn>{{ m.role }}\n\n{{ m.content | trim }}<end>"
    "{% endfor %}{% if add_generation_prompt %}<turn>assistant\n\n{% endif %}"
)
# It has no place for a system prompt, and only a finished reply shows its end token.
PLAIN = (
    "{% for m in messages %}{% if m.role == 'user' %}[U] {{ m.content }} [/U]"
    "{% elif m.role == 'assistant' %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
TEMPLATES = {"gemma": LIKE_GEMMA, "qwen3": LIKE_QWEN3, "llama3": LIKE_LLAMA3, "plain": PLAIN}
TEMPLATES |= {"escaping": "{{ messages.__class__.__mro__ }}{{ messages[0].content }}", "none": None}
ROLES = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}


def chat(roles, *contents):
    """Returns a chat whose roles are given by their initials."""
    return [{"role": ROLES[r], "content": x} for r, x in zip(roles, contents, strict=True)]


CHATS = [
    chat("u", "When John"),
    chat("su", "one two", " Mary gave\n"),
    chat("suau", "one", "When John", "went to", "é and Mary?"),
    chat("ua", "When", "John gave a drink to"),
    chat("suaua", "", "a", "to", "a", "John gave "),
    chat("ua", "When", ""),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    def load(template):
        folder = decoders.write_checkpoint(tmp_path_factory.mktemp("chat"), vocab_size=310)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens(["<turn>", "<end>", "<spare>"])
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
        return convert.load(folder)

    return {name: load(template) for name, template in TEMPLATES.items()}


def by_transformers(model, messages):
    begun = messages[-1]["role"] == "assistant"
    tokenizer = model.vocabulary.tokenizer
    found = tokenizer.apply_chat_template(
        messages,
        add_generation_prompt=not begun,
        continue_final_message=begun,
        chat_template=tokenizer.chat_template.replace("strftime_now('%d %b %Y')", "'26 Jul 2024'"),
    )
    return tuple(found["input_ids"])


@pytest.mark.parametrize("name", ["gemma", "qwen3", "llama3"])
def test_the_ids_are_those_of_transformers(models, name):
    model = models[name]
    chats = [*CHATS, chat("u", "a <spare>"), chat("ua", "a", "<think>\nto\n</think>\n\nMary")]
    chats += [chat("uat", "a", "to", "two")] * (name == "qwen3")
    expected = [by_transformers(model, messages) for messages in chats]
    assert llm_jax.encode(model, chats).ids == expected
    assert llm_jax.encode(model, chats, chat=True).ids == expected
    assert llm_jax.encode(model, "When John", chat=True).ids == expected[:1]


@pytest.mark.slow
def test_the_ids_and_the_reply_of_a_released_model(smol):
    assert llm_jax.encode(smol, CHATS).ids == [by_transformers(smol, x) for x in CHATS]
    begun = chat("sua", "Be brief.", "What is the capital of France?", "The capital of France is")
    assert llm_jax.generate(smol, begun, max_tokens=1).text.item() == " Paris"


def test_a_list_of_messages_is_one_chat_and_a_list_of_those_is_several(llama):
    two = chat("uu", "John", "Mary")
    assert llm_jax.encode(llama, two).strings == ("<s>U:John\nU:Mary\nA:",)
    several = llm_jax.encode(llama, [two[:1], "John", tuple(two[1:])])
    assert several.strings == ("<s>U:John\nA:", "John", "<s>U:Mary\nA:")
    assert llm_jax.encode(llama, pd.Series([np.array(two[:1])])).ids == several.ids[:1]
    assert [ids.count(0) for ids in several.ids] == [1, 1, 1]
    assert llm_jax.encode(llama, [two[0] | {"name": None}]).ids == several.ids[:1]


@pytest.mark.parametrize(
    ("name", "prompt", "message"),
    [
        ("gemma", chat("uu", "a", "b"), r"rejects .*\(user, user\).*Roles must alternate"),
        ("gemma", chat("usu", "a", "b", "c"), r"\(user, system, user\)"),
        ("gemma", chat("s", "a"), "would leave out message 0, the system's"),
        ("plain", chat("su", "a", "a"), "would leave out message 0, the system's"),
        ("qwen3", chat("uau", "a", "<think>to</think>b", "c"), "drop or change .* message 1"),
        ("qwen3", chat("ua", "a", "<think>to</think>b"), "drop or change .* message 1"),
        ("llama3", chat("uat", "a", "b", "c"), "message 2 has the role 'tool'"),
        ("gemma", chat("su", "a<end>", "b"), "message 0 holds '<end>'"),
        ("plain", chat("uau", "a", "b", "c</s>"), "message 2 holds '</s>'"),
        ("plain", chat("u", "[U] a [/U]"), r"message 0 holds '\[U\]'"),
        ("gemma", [{"role": "User", "content": "a"}], "unknown role 'User'. Did you mean 'user'"),
        ("gemma", [{"from": "human", "value": "a"}], "has no 'role'. It has: from, value"),
        ("gemma", [{"role": "user"}], "message 0 has no 'content'"),
        ("gemma", [{"role": "user", "content": "a", "name": "b"}], "has the key 'name'"),
        ("gemma", chat("u", [{"text": "a"}]), "as its content. Write it as one text"),
        ("gemma", chat("u", ""), "the user's, is empty"),
        ("gemma", chat("u", "a")[0], "A chat is a list of them"),
        ("gemma", [*chat("u", "a"), "b"], "message 1 is 'b'.*each chat its own list"),
        ("gemma", [chat("u", "a"), chat("a", "b")], "Example 1: the chat template rejects"),
        ("none", chat("u", "a"), "has no chat template"),
        ("escaping", chat("u", "a"), "cannot be used.*unsafe"),
    ],
)
def test_mistakes_are_named(models, name, prompt, message):
    with pytest.raises(iv.InputError, match=message):
        llm_jax.encode(models[name], prompt)


@pytest.mark.parametrize(
    ("name", "messages", "right", "wrong"),
    [
        ("gemma", chat("su", "a", "When"), "Mary", " Mary"),
        ("plain", chat("u", "When"), " Mary", "Mary"),
        ("gemma", chat("ua", "When", "a drink to"), " Mary", "Mary"),
        ("qwen3", chat("ua", "When", ""), "Mary", " Mary"),
    ],
)
def test_an_answer_starts_a_reply_or_goes_on_with_it(models, name, messages, right, wrong):
    model = models[name]
    (text,) = llm_jax.encode(model, messages, answer=right).texts
    assert model.vocabulary.decode(text.answer) == right
    with pytest.raises(iv.InputError, match=repr(right)):
        llm_jax.encode(model, messages, answer=wrong)


@pytest.mark.parametrize("name", ["gemma", "qwen3", "llama3"])
def test_names_are_found_in_the_messages_and_not_in_the_template(models, name):
    messages = chat("suaua", "one John", "user", " Mary went ", "to John\n", "a drink")
    prompts = llm_jax.encode(models[name], messages)

    def around(selector, **fields):
        (at,) = Positions([prompts.with_fields(**fields)]).select(selector).indices[0, -1:]
        return "".join(prompts.tokens(0)[: at + 1])

    assert around("s", s="user").endswith(("\n\nuser", "user\nuser"))
    assert around(named("s", occurrence=0), s="John").endswith("one John")
    assert around(named("s", occurrence=1), s="John").endswith("to John")
    assert around("s", s="drink") == around(holding("drink")) == prompts.strings[0]
    with pytest.raises(iv.InputError, match="only in the chat template's text"):
        around("s", s="turn")


PAIR = Pair(
    chat("sua", "one", "<b> When John", "gave to"),
    chat("sua", "one", "<b> When went", "gave to"),
    " Mary",
    " John",
)


@pytest.mark.parametrize(
    "saved",
    [
        lambda row: json.dumps(row) + "\r\n",
        lambda row: json.dumps([row], indent=2, sort_keys=True),
        lambda row: json.dumps({"rows": [row]}),
    ],
)
def test_files_hold_chats(tmp_path, saved):
    path = tmp_path / "data"
    path.write_text(saved(PAIR._asdict()))
    assert llm_jax.read_pairs(path) == [PAIR]
    path.write_text(saved({"prompt": PAIR.clean}))
    assert llm_jax.read_prompts(path) == [(PAIR.clean, None, None)]
    path.write_text(saved({"messages": PAIR.clean}))
    assert llm_jax.read_prompts(path, fields={"prompt": "messages"}) == [(PAIR.clean, None, None)]
    with pytest.raises(iv.InputError, match=r"It has: messages.*--fields prompt="):
        llm_jax.read_prompts(path)


def test_a_bad_chat_in_a_file_is_named_by_its_line(tmp_path):
    path = tmp_path / "data"
    for text, message in [
        (
            '{"prompt": "a"}\n{"prompt": [{"text": "a"}]}',
            "prompt of line 2, message 0 has no 'role'",
        ),
        ('{"prompt": [{"role": "user", "content": "a", "content": "b"}]}', "has a key twice"),
        ('{"prompt": {"role": "user", "content": "a"}}', "as a list of messages"),
    ]:
        path.write_text(text)
        with pytest.raises(iv.InputError, match=message):
            llm_jax.read_prompts(path)
    with path.open("w") as file:
        csv.writer(file).writerows([["prompt"], [PAIR.clean]])
    with pytest.raises(iv.InputError, match=r"text or a chat\. Use JSON Lines"):
        llm_jax.read_prompts(path)


@pytest.mark.slow
def test_the_commands_patch_chats_as_their_text(gemma, gemma_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written = Pair(*llm_jax.encode(gemma, PAIR[:2]).strings, *PAIR[2:])
    written = written.with_fields(clean_who="John", corrupt_who="went")
    expected = llm_jax.patch(gemma, [written], position=iv.each(["who"])).logit_diff.values.ravel()
    row = PAIR._asdict() | written.fields
    (tmp_path / "pairs.jsonl").write_text(json.dumps(row))
    (tmp_path / "spec.toml").write_text(
        'data = "pairs.jsonl"\n[[conditions]]\nedit = "patch"\nsite = "resid_pre"\n'
        'layer = "each"\nposition = "who"\n'
    )
    for command in (["patch", "--data", "pairs.jsonl", "--named", "who"], ["sweep", "spec.toml"]):
        assert main([*command, "--model", str(gemma_folder), "--out", command[0]]) == 0
        rows = pd.read_csv(f"{command[0]}/results.csv").query("edit == 'patch'")
        np.testing.assert_allclose(rows.logit_diff, expected, atol=1e-5)
    report = (tmp_path / "patch" / "report.html").read_text()
    assert "&lt;b&gt; When John" in report
    assert "<b> When" not in report
