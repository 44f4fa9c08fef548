"""GPT-2 and GPT-NeoX through every kind of run, against transformers with plain hooks."""

import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from tests.decoders import GPT2, PYTHIA, Hooked, random_ids, released, write_checkpoint

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

IDS, DONORS = random_ids(6, 9), random_ids(6, 9, seed=1)
# Of several tokens, so that the foil's places are not its positions in the row.
ANSWERS, FOILS = random_ids(3, 2, seed=2), random_ids(2, 4, seed=3)
DIRECTION = np.linspace(-1, 2, 24, dtype=np.float32)


@pytest.fixture(scope="module", params=["gpt2", "neox"])
def folder(request, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp(request.param), request.param)


@pytest.fixture(scope="module")
def model(folder):
    return convert.load(folder)


@pytest.fixture(scope="module")
def hooked(folder):
    return Hooked(folder)


def prompts(model, ids=IDS):
    return llm_jax.encode(model, ids, answer=ANSWERS, foil=FOILS)


def log_prob(hooked, prompt, continuation, hook=None):
    log_probs = hooked(prompt + continuation[:-1], hook)[0][len(prompt) - 1 :]
    return log_probs[range(len(continuation)), continuation].sum()


def logit_diff(hooked, example, hook):
    answer, foil = (log_prob(hooked, IDS[example], x[example], hook) for x in (ANSWERS, FOILS))
    return answer - foil


def at(site, layer, index, change):
    """Returns a hook that replaces `x[index]` by `change` of it."""

    def hook(here, number, x):
        if (here, number) == (site, layer):
            x[index] = change(x[index].clone())

    return hook


def edits_and_hooks(model, hooked, example):
    push, last = torch.tensor(DIRECTION), len(IDS[example]) - 1
    unit = push / push.norm()
    donated, other = hooked(DONORS[example])[1], hooked(IDS[1 - example])[1]
    mean = torch.cat([hooked(prompt)[1]["mlp_out", 1][1:] for prompt in IDS]).mean(0)
    return [
        (iv.zero("z", layer=1, head=1, position=4), at("z", 1, (4, 1), torch.zeros_like)),
        (iv.zero("k", layer=0, kv_head=0, position=2), at("k", 0, (2, 0), torch.zeros_like)),
        (
            iv.apply("q", lambda x: -2 * x, layer=2, head=1, position="all"),
            at("q", 2, np.s_[:, 1], lambda x: -2 * x),
        ),
        (
            iv.patch("v", donor=prompts(model, DONORS), layer=2, position=3),
            at("v", 2, 3, lambda _: donated["v", 2][3]),
        ),
        (
            iv.add("attn_out", DIRECTION, layer=3, position="all"),
            at("attn_out", 3, ..., lambda x: x + push),
        ),
        (iv.zero("mlp_post", layer=0, position=1), at("mlp_post", 0, 1, torch.zeros_like)),
        (iv.mean("mlp_out", layer=1, position=3), at("mlp_out", 1, 3, lambda _: mean)),
        (iv.resample("z", layer=0, position=-1), at("z", 0, last, lambda _: other["z", 0][-1])),
        (
            iv.project_out("resid_post", DIRECTION, layer=2, position=5),
            at("resid_post", 2, 5, lambda x: x - (x @ unit) * unit),
        ),
    ]


@pytest.mark.parametrize("packed", [True, False])
def test_edits_equal_hooks(model, hooked, packed):
    edits = [edit for edit, _ in edits_and_hooks(model, hooked, 0)]
    result = iv.sweep(model, prompts(model), edits, pack=packed)
    assert result.packed == packed
    expected = [
        [logit_diff(hooked, n, hook) for _, hook in edits_and_hooks(model, hooked, n)]
        for n in range(len(IDS))
    ]
    np.testing.assert_allclose(result.logit_diff, expected, atol=1e-4, rtol=0)
    assert abs(result.logit_diff - result.baseline_logit_diff).min() > 1e-3


def test_edits_that_read_their_own_run_equal_hooks(model, hooked):
    edits = [
        iv.reset("resid_pre", layer=2, position=3),
        iv.compose(iv.zero("z", layer=1, position=3), iv.restore("mlp_out", layer=2, position=3)),
    ]
    result = iv.sweep(model, prompts(model), edits)
    own = hooked(IDS[0])[1]
    reset = at("resid_pre", 2, 3, lambda _: own["resid_pre", 0][3])
    both = [at("z", 1, 3, torch.zeros_like), at("mlp_out", 2, 3, lambda _: own["mlp_out", 2][3])]
    hooks = [reset, lambda *place: both[0](*place) or both[1](*place)]
    expected = [logit_diff(hooked, 0, hook) for hook in hooks]
    np.testing.assert_allclose(result.logit_diff[0], expected, atol=1e-4, rtol=0)


def test_attribution_equals_pytorchs_gradient(model, hooked):
    edit = iv.add("z", np.ones(model.config.head_width), layer=1, head=iv.each([0, 1]), position=2)
    result = iv.attribute(model, prompts(model), edit)
    for example in range(len(IDS)):
        shift = torch.zeros(model.config.heads, 1, requires_grad=True)
        logit_diff(hooked, example, at("z", 1, 2, lambda x, shift=shift: x + shift)).backward()
        np.testing.assert_allclose(
            result.attribution[example], shift.grad[:2, 0], atol=1e-4, rtol=0
        )


def test_the_lens_uses_the_final_norm_with_its_bias(model, hooked):
    result = iv.lens(model, prompts(model), tokens=[7, 8], position=-1)
    body = hooked.model.base_model
    norm = body.ln_f if hasattr(body, "ln_f") else body.final_layer_norm
    states = torch.stack([hooked(IDS[0])[1]["resid_post", layer][-1] for layer in range(4)])
    expected = hooked.model.get_output_embeddings()(norm(states)).log_softmax(-1)[:, [7, 8]]
    np.testing.assert_allclose(result.token_log_prob[0].squeeze(), expected, atol=1e-4, rtol=0)


def test_cached_generation_equals_rerunning_with_hooks(model, hooked):
    edit = iv.add("resid_pre", DIRECTION, strength=0.2, layer=1, position="all")
    result = llm_jax.generate(model, IDS, edit, max_tokens=6, stop_at_eos=False).isel(draw=0)
    steer = at("resid_pre", 1, ..., lambda x: x + 0.2 * torch.tensor(DIRECTION))
    for example, prompt in enumerate(IDS):
        for prefix, hook in (("", steer), ("baseline_", None)):
            ids, scores = list(prompt), []
            for _ in range(6):
                best = hooked(ids, hook)[0][-1].max(-1)
                ids.append(best.indices.item())
                scores.append(best.values.item())
            assert result[f"{prefix}tokens"][example].values.tolist() == ids[len(prompt) :]
            np.testing.assert_allclose(result[f"{prefix}log_probs"][example], scores, atol=1e-4)


def test_split_weights_give_the_same_numbers(folder, hooked):
    model = convert.load(folder, mesh="2x2")
    assert model.weights["q"][...].addressable_shards[0].data.shape == (4, 12, 24)
    result = iv.sweep(model, prompts(model), iv.zero("z", layer=1, head=1, position=4))
    expected = [logit_diff(hooked, n, at("z", 1, (4, 1), torch.zeros_like)) for n in range(2)]
    np.testing.assert_allclose(result.logit_diff, expected, atol=1e-4, rtol=0)


def test_a_parallel_block_has_no_resid_mid(tmp_path):
    model = convert.load(write_checkpoint(tmp_path, "neox"))
    with pytest.raises(iv.InputError, match="resid_mid"):
        iv.sweep(model, prompts(model), iv.zero("resid_mid"))
    assert "resid_mid" in convert.load(write_checkpoint(tmp_path, "neox-variants")).sites


def test_learned_positions_last_to_the_end_of_their_table(tmp_path):
    model = convert.load(write_checkpoint(tmp_path, "gpt2", n_positions=11))
    prompt, answer, foil = random_ids(9, 3, 3)
    # The row is 13 tokens long, but each branch ends at place 10.
    result = iv.sweep(model, llm_jax.encode(model, [prompt], answer=[answer], foil=[foil]))
    expected = log_prob(Hooked(tmp_path), prompt, answer) - log_prob(Hooked(tmp_path), prompt, foil)
    np.testing.assert_allclose(result.logit_diff, [expected], atol=1e-4, rtol=0)
    with pytest.raises(iv.InputError, match="needs 12 positions, and this model has 11"):
        iv.sweep(model, llm_jax.encode(model, [prompt], answer=[[*answer, 5]]))
    with pytest.raises(iv.InputError, match="positions, and this model has 11"):
        llm_jax.generate(model, [prompt], max_tokens=4)


@pytest.mark.slow
def test_gpt2_has_the_loss_that_transformerlens_publishes():
    model = convert.load(released(GPT2))
    result = iv.sweep(model, llm_jax.encode(model, [[50256]], answer=[[15496, 995, 0]]))
    assert -result.log_prob.item() / 3 == pytest.approx(5.331856, abs=4e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "within"), [(GPT2, 2e-4), (PYTHIA, 5e-3)])
def test_released_models_write_what_transformers_writes(name, within):
    """Pythia's logits are near 1,000, so that float32 itself leaves about 1e-3."""
    folder, text = released(name), "The capital of France is"
    written = llm_jax.generate(convert.load(folder), [text], max_tokens=8).isel(example=0, draw=0)
    prompt = transformers.AutoTokenizer.from_pretrained(folder).encode(text)
    tokens = written.tokens.values.tolist()
    best = Hooked(folder)(prompt + tokens[:-1])[0][-8:].max(-1)
    assert tokens == best.indices.tolist()
    np.testing.assert_allclose(written.log_probs, best.values, atol=within, rtol=0)
