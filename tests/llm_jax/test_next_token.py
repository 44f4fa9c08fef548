"""`predict`, `logits` and `loss`, against transformers with plain hooks."""

import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from tests import decoders

IDS = decoders.random_ids(21, 1, 9, 17)


def losses(hooked, ids, hook=None, size=21):
    log_probs = hooked(ids, hook)[0].numpy()
    own = -log_probs[np.arange(len(ids) - 1), ids[1:]]
    return np.pad(own, (0, size - len(own)), constant_values=np.nan)


def test_loss_is_that_of_the_next_token_and_nan_without_one(gemma, hooked):
    result = llm_jax.loss(gemma, IDS)
    assert result.loss.dims == ("example", "position")
    np.testing.assert_allclose(result.loss, [losses(hooked, ids) for ids in IDS], atol=2e-5)
    assert result.target[2, 7].item() == result.token[2, 8].item() == gemma.spell(IDS[2][8])
    assert result.target[2, 8].item() == result.token[2, 9].item() == ""


@pytest.mark.slow
@pytest.mark.parametrize("pack", [True, False])
def test_swept_edits_add_their_dimensions_to_the_loss(gemma, hooked, pack):
    edit = iv.zero("mlp_out", layer=iv.each([1, 3]), position=iv.each([0, 12]))
    result = llm_jax.loss(gemma, IDS, edit, pack=pack)
    assert result.loss.dims == ("example", "layer", "edit_position", "position")
    assert result.attrs["packed"] == pack
    np.testing.assert_allclose(result.baseline_loss[0], losses(hooked, IDS[0]), atol=2e-5)
    for example, layer, position in [(0, 1, 12), (2, 3, 0), (3, 1, 0)]:

        def hook(site, at, x, layer=layer, position=position):
            if (site, at) == ("mlp_out", layer):
                x[position] = 0

        found = result.loss.sel(example=example, layer=layer, edit_position=position)
        np.testing.assert_allclose(found, losses(hooked, IDS[example], hook), atol=2e-5)
    assert result.loss.sel(example=2, edit_position=12).isnull().all()


@pytest.mark.slow
def test_an_edit_of_the_logits_reaches_every_position(gemma):
    result = llm_jax.loss(gemma, IDS, iv.zero("logits"))
    expected = np.where(result.baseline_loss.isnull(), np.nan, np.log(300))
    np.testing.assert_allclose(result.loss, expected, rtol=1e-6)


@pytest.mark.slow
def test_positions_are_labelled_as_selected_or_by_their_place_in_the_text(gemma, hooked):
    texts, expected = [IDS[2], IDS[3]], [hooked(ids)[0].numpy() for ids in IDS[2:]]
    listed = llm_jax.predict(gemma, texts, top=2, position=[-2, 0])
    assert listed.position.values.tolist() == [-2, 0]
    best = [own[[-2, 0]].argmax(-1) for own in expected]
    np.testing.assert_array_equal(listed.top_token.sel(rank=0), best)
    ends = llm_jax.predict(gemma, texts, top=2, position=slice(-2, None)).sel(rank=0)
    assert ends.position.values.tolist() == [7, 8, 15, 16]
    np.testing.assert_array_equal(ends.top_token[0], [*expected[0][7:].argmax(-1), -1, -1])
    assert ends.top_text[0, 2].item() == ""
    assert ends.top_log_prob[0, 2].isnull()


@pytest.mark.slow
def test_edits_mean_what_they_do_in_a_sweep_of_prompts_with_answers(gemma):
    def encoded(seed):
        ids, answers = decoders.random_ids(5, 7, seed=seed), decoders.random_ids(3, 1, seed=9)
        return llm_jax.encode(gemma, ids, answer=answers).with_fields(rank=[1, 2])

    prompts = encoded(1)
    edits = [iv.patch("z", layer=1, donor=encoded(2)), iv.mean("readout", scored=0)]
    swept = iv.sweep(gemma, prompts, edits, record="logits")
    found = llm_jax.logits(gemma, prompts, edits, position=[0, -1])
    np.testing.assert_allclose(found.logits.sel(position=-1), swept.logits[:, :, 0], atol=1e-5)
    # The mean was put at place 0 alone, which follows the prompt.
    np.testing.assert_array_equal(found.logits[:, 1, 0], found.baseline_logits[:, 0])
    assert found.field_rank.values.tolist() == [1, 2]


def test_tokens_keep_every_character(llama):
    text = "John\n\x00 $x$"
    result = llm_jax.tokens(llama, [text, "a"])
    assert "".join(result.token[0].values) == "<s>" + text
    ids = llama.vocabulary.tokenizer(text)["input_ids"]
    assert result.token_id[0].values.tolist() == ids
    assert result.token_id[1].values.tolist()[2:] == [-1] * (len(ids) - 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: llm_jax.predict(m, "a", top=301), "top must be a whole number from 1 to 300"),
        (lambda m: llm_jax.predict(m, "a", position=5), "position=5"),
        (lambda m: llm_jax.predict(m, "a", tops=5), "predict does not take tops="),
        (lambda m: llm_jax.loss(m, []), "no prompts"),
        (lambda m: llm_jax.loss(m, None), "Give a text"),
        (lambda m: llm_jax.loss("gpt2", "a"), "convert.load"),
        (lambda m: llm_jax.loss(m, llm_jax.encode(m, "a"), bos=True), "encoded already"),
        (lambda m: llm_jax.loss(m, "a", iv.zero("mlp")), "no site 'mlp'"),
        (lambda m: llm_jax.tokens(m, "a", top=1), "not top="),
        (lambda m: llm_jax.repeated_tokens(m, length=64), "length must be .* 2 to 63"),
        (
            lambda m: llm_jax.logits(
                m, llm_jax.encode(m, [[5]], answer=[[6, 7]]), position="continuation"
            ),
            "Only the prompt is read",
        ),
    ],
)
def test_mistakes_are_named(llama, call, message):
    with pytest.raises(iv.InputError, match=message):
        call(llama)


@pytest.mark.slow
def test_the_loss_never_holds_all_of_a_texts_logits(tmp_path, monkeypatch):
    sizes = {"vocab_size": 20_000, "max_position_embeddings": 512, "num_hidden_layers": 1}
    model = convert.load(decoders.write_checkpoint(tmp_path, **sizes))
    costs = []

    def estimate(*arguments, **options):
        costs.append(iv.estimate(*arguments, **options))
        raise StopIteration

    monkeypatch.setattr(iv, "sweep", estimate)
    with pytest.raises(StopIteration):
        llm_jax.loss(model, decoders.random_ids(512))
    assert costs[0].device_memory < 512 * 20_000 * 4
