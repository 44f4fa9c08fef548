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
def test_gpt2_has_the_published_loss():
    model = convert.load(decoders.released(decoders.GPT2))
    assert llm_jax.loss(model, "Hello world!", bos=True).loss.mean() == pytest.approx(
        5.3319, abs=1e-4
    )
