"""The rhyme rules, on cases worked out from the dictionary."""

import pronouncing
import pytest

from analysis.rhymes import Rule


@pytest.mark.parametrize(
    ("word", "line", "ours", "papers"),
    [
        ("night", "we saw the LIGHT!", "rhyme", "rhyme"),
        ("Night,", "a shining knight.”", "rhyme", "no rhyme"),
        ("pain", "we met again", "rhyme", "no rhyme"),
        ("night", "all through the Night", "echo", "rhyme"),
        ("night", "all through the day", "no rhyme", "no rhyme"),
        ("night", "a kind of glorbight", "unknown word", "unknown word"),
        ("won't", "I say I don\u2019t", "rhyme", "no rhyme"),
        ("day", "down at the *café*", "rhyme", "no rhyme"),
        ("sit", "the path moon-lit", "rhyme", "no rhyme"),
        ("night", "the light of 1999", "unknown word", "no rhyme"),
        ("night", " ...", "unfinished", "unfinished"),
        ("night", "in the moonlight", "no rhyme", "no rhyme"),
    ],
)
def test_outcomes(word, line, ours, papers):
    assert (Rule().outcome(word, line), Rule(paper=True).outcome(word, line)) == (ours, papers)


def test_a_line_that_was_cut_off_and_merged_stress():
    assert Rule().outcome("night", "the light", finished=False) == "unfinished"
    assert Rule(paper=True).outcome("night", "the light", finished=False) == "rhyme"
    assert Rule(merge_stress=True).outcome("night", "in the moonlight") == "rhyme"


@pytest.mark.parametrize("word", ["tear", "again", "orange"])
def test_the_default_rule_is_pronouncings(word):
    sample = sorted(set(pronouncing.search("EH1")[::40] + pronouncing.rhymes(word)))
    sample = [other for other in sample if other.isalpha()]
    found = {other for other in sample if Rule().outcome(word, other) == "rhyme"}
    assert found == set(pronouncing.rhymes(word)) & set(sample)
