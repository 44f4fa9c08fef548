"""Sets of answers, against one plain PyTorch run for each member."""

import numpy as np
import pytest
import scipy.special

import interventions as iv
import llm_jax
from interventions.store.trees import digest
from llm_jax import Pair
from llm_jax.batch import Text, batch
from tests.decoders import random_ids

CLEAN, CORRUPT, SHORT = random_ids(6, 6, 3)
# As given, and without the members that repeat or go on from another.
ANSWERS = [[5], [7, 8, 9], [5], [7, 8, 4], [5, 6], [7, 3], [11, 12]]
DISJOINT = [[5], [7, 8, 9], [7, 8, 4], [7, 3], [11, 12]]
PAIRS = [Pair(CLEAN, CORRUPT, ANSWERS, [[20, 21], [22]]), Pair(SHORT, SHORT[::-1], [5, 6], {8, 9})]
MEMBERS = [(DISJOINT, [[20, 21], [22]]), ([[5, 6]], [[8], [9]])]


def summed(hooked, prompt, members, hook=None):
    totals = []
    for member in members:
        log_probs, _ = hooked(prompt + member[:-1], hook)
        totals.append(sum(float(log_probs[len(prompt) - 1 + i, x]) for i, x in enumerate(member)))
    return scipy.special.logsumexp(totals)


@pytest.mark.parametrize("options", [{}, {"by_step": True}])
def test_a_set_is_scored_by_its_summed_probability(gemma, hooked, options):
    result = llm_jax.patch(gemma, PAIRS, layer=1, position=2, **options)
    assert result.packed
    for example, (pair, sides) in enumerate(zip(PAIRS, MEMBERS, strict=True)):
        _, kept = hooked(pair.clean)

        def hook(site, layer, x, kept=kept):
            if (site, layer) == ("resid_pre", 1):
                x[2] = kept[site, layer][2]

        runs = {"": (pair.corrupt, hook), "reference_": (pair.clean, None)}
        for prefix, (prompt, edit) in runs.items():
            answer, foil = (summed(hooked, prompt, members, edit) for members in sides)
            found = [result[prefix + name][example] for name in ("log_prob", "logit_diff")]
            np.testing.assert_allclose(found, [answer, answer - foil], atol=1e-4)


def test_attribution_has_a_sets_gradient(gemma):
    def by_hand(output, example):
        return output.log_probs[0, np.array([8, 9])] @ weights

    pair = Pair(CLEAN, CORRUPT, {8, 9})
    run = llm_jax.encode(gemma, [CORRUPT])
    logits = iv.sweep(gemma, run, record="logits").logits.values[0, 0]
    # The gradient of log(p + q) weights those of log p and log q by their shares.
    weights = scipy.special.softmax(logits[[8, 9]])
    ours = llm_jax.attribution_patch(gemma, [pair, PAIRS[0]._replace(foil=None)], "z")
    theirs = llm_jax.attribution_patch(gemma, [pair], "z", objective=by_hand)
    np.testing.assert_allclose(ours.attribution[0], theirs.attribution[0], atol=1e-5)
    assert np.isfinite(ours.attribution).all()


def test_single_tokens_take_no_positions(llama):
    prompts = llm_jax.encode(llama, [CLEAN], answer=set(range(100)), foil=set(range(100, 300)))
    assert prompts.extents.tolist() == [6]
    assert prompts.arrays(8).scored.shape == (1, 1)


def test_a_list_is_one_for_each_prompt_and_a_set_is_for_all(llama):
    def answers(given):
        return [x.answers for x in llm_jax.encode(llama, ["When", "to"], answer=given).texts]

    (john,), (mary,) = answers([" John", " Mary"])
    both = tuple(sorted([john, mary]))
    assert answers({" John", " Mary", " Mary went"}) == [both, both]
    assert answers([[" John", " Mary"], [" Mary"]]) == [both, (mary,)]
    assert answers([[3, 4], {3, 4}]) == [((3, 4),), ((3,), (4,))]
    with pytest.raises(iv.InputError, match="give a set"):
        llm_jax.encode(llama, "When", answer=[" John", " Mary"])
    with pytest.raises(iv.InputError, match="are the same"):
        llm_jax.encode(llama, "When", answer={" John", " John went"}, foil=" John")


def test_without_sets_the_arrays_are_those_that_stored_sweeps_name():
    texts = [Text((3, 4, 5), (6, 7, 8), (6, 9)), Text((3,), (1,), (2, 3, 4, 5))]
    texts += [Text((7, 8), room=3), Text((2, 2), (5,))]
    stored = "b66289f3d0fd997116b7ff97432c955af60a622badff7f163b71a1df306842fd"
    assert digest(batch(texts, 8)) == stored
