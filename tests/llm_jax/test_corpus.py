"""A corpus holds a file's documents, and counts each of their tokens in exactly one window."""

import gzip
import json
import re

import numpy as np
import pytest

import convert
import llm_jax
from interventions import InputError
from llm_jax import corpus_files
from tests import decoders

TEXTS = ["When John and Mary went to the store", "one", "café 中文 <b>, a", "to Mary. " * 9]
TOPICS = ["shop", "count", "count", "shop"]
JSON_LINES = "".join(
    json.dumps({"Text": text, "topic": topic}) + "\n"
    for text, topic in zip(TEXTS, TOPICS, strict=True)
)
CSV = "text;topic\n" + "".join(f'"{a}";{b}\n' for a, b in zip(TEXTS, TOPICS, strict=True))


@pytest.fixture(scope="module")
def no_bos(tmp_path_factory):
    folder = decoders.write_checkpoint(tmp_path_factory.mktemp("plain"))
    decoders.write_tokenizer(folder, bos=False)
    return convert.load(folder)


def read(model, tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return llm_jax.read_corpus(model, tmp_path / name, **options)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", "\n".join(TEXTS), {}),
        ("a.txt", "\ufeff" + "\r\n \r\n".join(TEXTS) + "\r\n\r\n", {}),
        ("a.txt.gz", gzip.compress("\r".join(TEXTS).encode(), mtime=0), {}),
        ("a.txt", "\n\n\n".join(TEXTS), {"documents": "paragraph"}),
        ("a.jsonl", JSON_LINES, {"keep": "topic"}),
        ("misnamed.txt", JSON_LINES, {"keep": "topic"}),
        ("a.json", "[" + JSON_LINES.strip().replace("\n", ",") + "]", {"keep": "topic"}),
        ("a.jsonl", json.dumps([{"text": text} for text in TEXTS], indent=1), {}),
        ("a.csv", CSV.replace("text", "body"), {"keep": "topic", "column": "body"}),
    ],
)
def test_every_format_gives_the_same_documents(llama, tmp_path, name, content, options):
    corpus = read(llama, tmp_path, name, content, **options)
    assert [document.text for document in corpus] == TEXTS
    if "keep" in options:
        assert corpus.classes("topic") == ["count", "shop"]
        assert corpus.labels("topic").tolist() == [1, 0, 0, 1]


def test_paragraphs_and_files_keep_their_line_breaks(llama, tmp_path):
    paragraphs = read(llama, tmp_path, "a.txt", "a\r\nb\n\nc\n", documents="paragraph")
    assert [document.text for document in paragraphs] == ["a\nb", "c"]
    files = llm_jax.read_corpus(llama, [tmp_path / "a.txt"] * 2, documents="file")
    assert [document.text for document in files] == ["a\nb\n\nc"] * 2


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.txt", "café".encode("latin-1"), {}, "not UTF-8"),
        ("a.txt", "a b".encode("utf-16-le"), {}, "line 1 has a zero byte"),
        ("a.txt", "\n \n", {}, "There is no text"),
        ("a.txt", "a\n" + "b" * 200, {}, "line 2 has more than 100 characters"),
        ("a.txt", "a b\n" * 50, {"documents": "file"}, "from line 1 has more than 100"),
        ("a.txt", "a b", {"keep": "topic"}, "has no columns"),
        ("a.txt", "a b", {"context": 129}, "context must be a whole number from 2 to 128"),
        ("a.txt.gz", gzip.compress(b"a b c", mtime=0)[:-6], {}, "Cannot read"),
        ("a.jsonl", '{"body": "a"}', {}, "no 'text'. It has: body. Name the text's key"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', {}, "line 2 is not one JSON object"),
        ("a.jsonl", '{"text": null}', {}, "line 1 of .* is None, not a string"),
        ("a.jsonl", '{"text": "\\ud83d"}', {}, "half a character"),
    ],
)
def test_bad_files_are_named(llama, tmp_path, monkeypatch, name, content, options, message):
    monkeypatch.setattr(corpus_files, "MOST_CHARACTERS", 100)
    with pytest.raises(InputError, match=message):
        read(llama, tmp_path, name, content, **options)


@pytest.mark.parametrize("context", [2, 5, 128])
@pytest.mark.parametrize("bos", [False, True])
def test_each_token_counts_once_and_follows_its_own_text(no_bos, context, bos):
    texts = [*TEXTS, "", "<s>one two"]
    corpus = llm_jax.Corpus.of(no_bos, iter(texts), context=context, bos=bos)
    assert len(corpus) == len(texts)
    for number, text in enumerate(texts):
        ids = no_bos.vocabulary.tokenizer(text.removeprefix("<s>" * bos)).input_ids
        windows = [
            corpus.ids(w).tolist() for w in np.flatnonzero(corpus.window_documents == number)
        ]
        assert corpus[number].ids.tolist() == ids
        assert [token for window in windows for token in window[1:]] == ids[not bos :]
        assert all(len(window) == context for window in windows[:-1])
        firsts = [0] * len(windows) if bos else ids[: -1 : context - 1]
        assert [window[0] for window in windows] == firsts


def test_a_limit_stops_the_reading(llama):
    def endless():
        while True:
            yield TEXTS[0]

    corpus = llm_jax.Corpus.of(llama, endless(), max_tokens=20)
    assert corpus.offsets[-1] == sum(len(document.ids) for document in corpus) == 20
    assert corpus[-1].text == "".join(corpus[-1].tokens) != TEXTS[0]


def test_mixed_lengths_leave_little_padding(llama):
    lengths = np.random.default_rng(0).lognormal(3.5, 1, 600).astype(int) + 1
    corpus = llm_jax.Corpus.of(llama, ["~" * length for length in lengths])
    numbers = np.stack([x for _, x in corpus.packed(np.arange(len(corpus.window_starts)), 2)])
    assert sorted(numbers[numbers >= 0]) == list(range(lengths.sum()))
    assert (corpus.window_counts + 1).sum() > 0.97 * numbers.size


def test_labels_line_up_with_tokens(llama):
    corpus = llm_jax.Corpus.of(llama, [*TEXTS, ""], context=4)
    tokens = np.array([token for document in corpus for token in document.tokens])
    marked = corpus.labels(lambda d: d.mark(m.span() for m in re.finditer("ar", d.text)))
    np.testing.assert_array_equal(marked, tokens == " Mary")
    assert corpus[2].mark([(5, 6, 2)], elsewhere=-1).tolist().count(2) == len("中".encode())
    last = corpus.labels(lambda document: len(document.text), at="last")
    assert last[corpus.offsets[1:-1] - 1].tolist() == last[last >= 0].tolist() == [36, 3, 14, 81]
    with pytest.raises(InputError, match=r"Document 0 needs .* one for each of its \d+ tokens"):
        corpus.labels(lambda document: [0, 1])
    with pytest.raises(InputError, match="within the document's 3 characters"):
        corpus[1].mark([(2, 4)])


def test_tokens_that_share_a_character_are_spelled_together(llama):
    assert "".join(llm_jax.Corpus.of(llama, TEXTS).spell(2)) == "<s>" + TEXTS[2]


def test_a_missing_value_has_no_class_and_mixed_ones_are_refused(llama, tmp_path):
    def labels(*values):
        rows = "\n".join(json.dumps({"text": "a", "y": value}) for value in values)
        return read(llama, tmp_path, "a.jsonl", rows, keep="y").labels("y").tolist()

    assert labels(10, None, 2, 2.0) == [1, -1, 0, 0]
    assert labels("b", "", " a", "a") == [1, -1, 0, 0]
    with pytest.raises(InputError, match="mixes text and numbers"):
        labels(1, "1")
    with pytest.raises(InputError, match="both 'law' and 'Law'"):
        labels("law", "Law")
