"""Path patching to several receivers, against a model with explicit edges."""

import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from tests import decoders

explicit_edges = pytest.importorskip("tests.explicit_edges")
CLEAN, CORRUPT = decoders.random_ids(6, 6)
PAIR = llm_jax.Pair(CLEAN, CORRUPT, [5], [6])
RECEIVERS = ["a1.h0.k", "a1.h1.v", "a1.h1.q", "a2.h4.v", "a3.h2.q", "a3.h3.k"]


@pytest.mark.parametrize("family", ["llama3", "gpt2"])
def test_each_receiver_gets_the_senders_change_and_nothing_else(family, tmp_path):
    model = convert.load(decoders.write_checkpoint(tmp_path, family))
    result = llm_jax.path_patch(model, [PAIR], RECEIVERS, direction="noise", layer=0, head=3)
    assert result.receiver.item().split() == sorted(RECEIVERS)

    explicit = explicit_edges.ExplicitDecoder(decoders.Hooked(tmp_path))
    own, other = (explicit_edges.outputs_of(explicit, ids) for ids in (CLEAN, CORRUPT))

    def edge(sender, receiver, live):
        # A patched input is fixed: it does not see what earlier receivers have done.
        return live if receiver not in RECEIVERS else (other if sender == "a0.h3" else own)[sender]

    log_probs = explicit(CLEAN, edge)[0][-1]
    np.testing.assert_allclose(result.logit_diff, [log_probs[5] - log_probs[6]], atol=2e-5)
    assert abs(result.logit_diff - result.baseline_logit_diff) > 1e-3


@pytest.mark.parametrize(
    ("receiver", "message"),
    [(["a9.h0.q"], "layers 1 to 3"), (["9.9"], "like 'a9.h9.q'"), ([], "no receivers")],
)
def test_mistakes_are_named(gemma, receiver, message):
    with pytest.raises(iv.InputError, match=message):
        llm_jax.path_patch(gemma, [PAIR], receiver)
