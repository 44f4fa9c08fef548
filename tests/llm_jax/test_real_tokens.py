"""Padding, answers, foils and the first token enter no record or mean unless they are asked for.

The reference is NumPy on each prompt's activations, recorded alone and with no answer.
"""

import jax.numpy as jnp
import numpy as np
import pytest

import interventions as iv
import llm_jax
from tests.decoders import random_ids

IDS = random_ids(2, 7, 1, 5)
ANSWERS, FOILS = random_ids(1, 3, 2, 1, seed=1), random_ids(2, 1, 3, 1, seed=2)


@pytest.fixture(scope="module")
def prompts(llama):
    return llm_jax.encode(llama, IDS, answer=ANSWERS, foil=FOILS)


@pytest.fixture(scope="module")
def alone(llama):
    """Each prompt's `z` in layer 1, as [position, head, channel], and its readout."""
    padded = llm_jax.encode(llama, [(ids + [9] * 7)[:7] for ids in IDS])
    records = [iv.record("z", layer=1), iv.record("resid_post", layer=-1)]
    kept = iv.sweep(llama, padded, record=records)
    z = [x[: len(ids)] for x, ids in zip(kept.z.values, IDS, strict=True)]
    return z, np.array(
        [x[len(ids) - 1] for x, ids in zip(kept.resid_post.values, IDS, strict=True)]
    )


@pytest.fixture(scope="module")
def recorded(llama, prompts):
    z = {"site": "z", "layer": 1}
    records = [
        iv.record(**z),
        iv.record(**z, name="whole", position="all"),
        iv.record(**z, name="pooled", mean="position"),
        iv.record(**z, name="named", position=slice(0, None), mean="position"),
        iv.record(**z, name="last", fn=lambda x: x[-1, 0]),
        iv.record(**z, name="spread", head=0, fn=lambda x: x - x.mean(0)),
        iv.record(**z, name="one", position=iv.per_example([1, 4, 0, 2]), mean="position"),
        iv.record(**z, name="at_end", position=-1),
        iv.record("pattern", layer=1, head=0),
        iv.record(
            "pattern", name="trace", layer=1, head=0, fn=lambda x: jnp.trace(x[::-1].T[::-1])
        ),
        iv.record("readout"),
        iv.record("readout", name="slots", scored="all"),
    ]
    return iv.sweep(llama, prompts, record=records, reference=[1, 1, 1, 1])


def test_a_record_holds_the_prompt_alone(recorded, alone, prompts):
    for example, z in enumerate(alone[0]):
        np.testing.assert_allclose(recorded.z[example, : len(z)], z, atol=1e-5)
        assert recorded.z[example, len(z) :].isnull().all()
        assert recorded.z_token_index[example].values.tolist() == [
            *range(len(z)),
            *[-1] * (7 - len(z)),
        ]
        assert recorded.pattern[example].count() == len(z) ** 2
    assert (recorded.whole[..., 0, 0].notnull().values.sum(1) == prompts.extents).all()
    np.testing.assert_allclose(recorded.readout, alone[1][:, None], atol=1e-5)
    assert recorded.slots[..., 0].notnull().values.sum(1).tolist() == [2, 3, 4, 1]
    assert recorded.at_end_token_index.values.tolist() == [1, 6, 0, 4]


def test_a_mean_over_positions_has_the_first_token_only_if_named_or_alone(recorded, alone):
    for example, z in enumerate(alone[0]):
        np.testing.assert_allclose(recorded.pooled[example], z[len(z) > 1 :].mean(0), atol=1e-5)
        np.testing.assert_allclose(recorded.one[example], z[[1, 4, 0, 2][example]], atol=1e-5)
        np.testing.assert_allclose(recorded.named[example], z.mean(0), atol=1e-5)


def test_a_records_function_sees_no_padding(recorded, alone):
    for example, z in enumerate(alone[0]):
        np.testing.assert_allclose(recorded["last"][example], z[-1, 0], atol=1e-5)
        centred = recorded.spread.values[example]
        np.testing.assert_allclose(centred[: len(z)], z[:, 0] - z[:, 0].mean(0), atol=1e-5)
        assert np.isnan(centred[len(z) :]).all()
        pattern = recorded.pattern.values[example, : len(z), : len(z)]
        np.testing.assert_allclose(recorded.trace[example], np.trace(pattern), atol=1e-5)


def test_a_longer_reference_is_recorded_whole(llama, prompts, alone):
    records = [
        iv.record("z", layer=1, mean="position"),
        iv.record("z", name="late", layer=1, position=slice(1, None)),
    ]
    result = iv.sweep(llama, prompts[0], record=records, reference=prompts[1])
    np.testing.assert_allclose(result.reference_z[0], alone[0][1][1:].mean(0), atol=1e-5)
    np.testing.assert_allclose(
        result.reference_late[0].sel(at_position=4), alone[0][1][4], atol=1e-5
    )


def test_the_mean_edit_gives_the_first_token_and_the_later_ones_their_own_means(
    llama, prompts, alone
):
    first = np.mean([z[0] for z in alone[0]], 0)
    later = np.concatenate([z[1:] for z in alone[0]]).mean(0)
    ours = iv.compose(iv.mean("z", layer=1), iv.mean("readout"))
    records = [iv.record("z", layer=1, position="all"), iv.record("readout", scored="all")]
    result = iv.sweep(llama, prompts, ours, record=records)
    for example, extent in enumerate(prompts.extents):
        np.testing.assert_allclose(
            result.z[example, :extent], [first] + [later] * (extent - 1), atol=1e-5
        )
    # The third prompt's readout reads a first token.
    np.testing.assert_allclose(result.readout[2], [alone[1][[0, 1, 3]].mean(0)] * 4, atol=1e-5)


def test_packs_attribution_and_generation_use_the_same_means(llama, prompts, alone):
    later = np.concatenate([z[1:] for z in alone[0]]).mean(0).astype(np.float32)
    where = {"layer": 1, "position": "after_first"}
    edits = [iv.mean("z", **where), iv.apply("z", lambda x, mean: mean, later, **where)]
    packed = iv.sweep(llama, prompts, edits)
    assert packed.packed
    written = llm_jax.generate(llama, prompts, edits, max_tokens=2, stop_at_eos=False)
    for x in (
        packed.logit_diff,
        iv.attribute(llama, prompts, edits).attribution,
        written.log_probs,
    ):
        np.testing.assert_allclose(x[:, 0], x[:, 1], atol=1e-4)
    assert (packed.logit_diff != packed.baseline_logit_diff).all()


def test_a_function_gives_each_prompt_its_own_positions(llama, prompts):
    edits = [iv.zero("z", layer=1, position=x) for x in (lambda _: [[1], [5]], 1, [1])]
    result = iv.sweep(llama, prompts[:2], edits).log_prob.values
    assert result[0, 0] == result[0, 1] == result[0, 2]
    assert result[1, 0] != result[1, 1]


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (iv.zero("z", position=[[0], [0], [0], [0]]), "is a list of lists"),
        (iv.zero("z", position=np.zeros((4, 1), int)), "is a list of lists"),
        (iv.zero("z", position=[range(1), range(1)]), "is a list of lists"),
        (iv.zero("logits", scored=-1), "scored=-1 is not in example 0"),
        (iv.resample("readout"), "does not line up. Select scored=0"),
        (iv.mean("readout", per_position=True), "needs answers and foils of one token"),
    ],
)
def test_a_selection_that_could_mean_two_things_is_refused(llama, prompts, edit, message):
    with pytest.raises(iv.InputError, match=message):
        iv.sweep(llama, prompts, edit)


@pytest.mark.slow
def test_a_real_models_mean_is_not_decided_by_its_first_token(smol):
    capitals = {"France": " Paris", "Italy": " Rome", "Spain": " Madrid", "Japan": " Tokyo"}
    texts = [f"The capital of {country} is" for country in capitals]
    data = llm_jax.encode(smol, texts, answer=list(capitals.values()))
    result = iv.sweep(smol, data, iv.mean("mlp_out", layer=11, position=-1))
    assert result.log_prob.mean() == pytest.approx(-1.029, abs=2e-3)
