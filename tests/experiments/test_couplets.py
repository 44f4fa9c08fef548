"""The rhyme study's data, its readers, and its positions."""

import collections
import json

import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from analysis.rhymes import Rule
from experiments.rhyme import couplets, synthetic

LINES = ["Slowly, I walked into the night", "She didn\u2019t know the way"]


def written(tmp_path, name, text):
    (path := tmp_path / name).write_text(text, encoding="utf-8", newline="")
    return path


def test_the_bundled_data():
    lines, pairs = couplets.read_lines(), couplets.read_pairs()
    families = collections.Counter(Rule().endings(line.word)[0] for line in lines)
    assert len({line.text for line in lines}) == 1200
    assert list(families.values()) == [100] * 12
    assert len({pair.clean.text for pair in pairs}) == 100
    assert all("Model-written" in path.read_text()[:20] for path in couplets.DATA.iterdir())


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", f"\ufeff# Mine\r\n\r\n  {LINES[0]},\r\n{LINES[1].replace(' ', '  ')}...”\r\n"),
        ("a.csv", f'My lines\n\nLine\n"{LINES[0]}"\n\n{LINES[1]}\n'),
        ("a.csv", f"id; LINE\n1; {LINES[0]}\n;\n2; {LINES[1]}!\n"),
        ("a.jsonl", "\n".join(json.dumps({"line": f"{line},\n", "id": 1}) for line in LINES)),
    ],
)
def test_lines_as_people_save_them(name, text, tmp_path):
    found = couplets.read_lines(written(tmp_path, name, text))
    assert [line[:2] for line in found] == [(LINES[0], "night"), (LINES[1], "way")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("I saw the day | We saw the night", "line 2 differs in more than its last word"),
        ("I saw the day | I saw the glorb", "line 2 ends in 'glorb', which the pronouncing"),
        ("I saw the day | I saw the bay", "line 2 ends in 'day' and 'bay', which rhyme"),
        ("I saw the day", "line 2 must hold two first lines"),
        ("I saw the day | ...", "line 2 ends in no word"),
    ],
)
def test_a_bad_pair_is_named_by_its_line(text, message, tmp_path):
    with pytest.raises(iv.InputError, match=message):
        couplets.read_pairs(written(tmp_path, "p.txt", f"By night\tBy day\n{text}\n"))


@pytest.mark.parametrize("odd", ["Hook, line, and sinker in the sea", "Call, text, line, or write"])
@pytest.mark.parametrize("place", [0, 1, 2])
def test_a_line_with_commas_is_not_a_header(odd, place, tmp_path):
    lines = [*LINES[:place], odd, *LINES[place:]]
    path = written(tmp_path, "a.txt", "\n".join(lines))
    assert [line.text for line in couplets.read_lines(path)] == lines
    assert couplets.read_passages(path) == lines


def test_a_csv_without_the_column_is_not_read_as_verse(tmp_path):
    with pytest.raises(iv.InputError, match="no header names line"):
        couplets.read_lines(written(tmp_path, "a.csv", "verse,family\nInto the night,light\n"))


@pytest.mark.parametrize(("route", "between"), [("direct", [",\n"]), ("relay", [",", "\n"])])
def test_places_are_found_whether_or_not_the_comma_is_merged(route, between, tmp_path):
    model = convert.load(synthetic.write(tmp_path / route, route))
    prompts = llm_jax.encode(
        model, [line.prompt("and then") for line in couplets.read_lines(limit=3)]
    )
    places = zip(couplets.rhyme_word(prompts), couplets.newline(prompts), strict=True)
    for n, ((word,), (newline,)) in enumerate(places):
        assert prompts.tokens(n)[word : newline + 1] == [[" night", " day", " rain"][n], *between]


def test_patching_the_rhyme_word_at_layer_0_gives_the_corrupt_runs_logits(llama):
    """Here a rhyme word is several tokens, so only words of equal length can be aligned."""
    pairs = couplets.read_pairs(limit=8)
    clean, corrupt = (
        llm_jax.encode(llama, [p[side].prompt(p.start) for p in pairs]) for side in (0, 1)
    )
    faults = np.array(couplets.misalignment(clean, corrupt))
    assert 0 < (faults == "").sum() < len(pairs)
    assert all("the rhyme words have" in fault for fault in faults[faults != ""])
    clean, corrupt = clean[faults == ""], corrupt[faults == ""]
    edit = iv.patch("resid_pre", donor=corrupt, layer=0, position=couplets.rhyme_word)
    result = iv.sweep(llama, clean, edit, reference=corrupt, record="logits")
    np.testing.assert_array_equal(result.logits, result.reference_logits)
    assert abs(result.logits - result.baseline_logits).max() > 1e-3
