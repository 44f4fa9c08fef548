import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import interventions as iv
import llm_jax
from llm_jax.sampling import Sampler
from tests.decoders import random_ids

IDS = random_ids(3, 9, 6)
DIRECTION = np.linspace(-2, 2, 24)


def test_cached_generation_equals_rerunning_with_hooks(gemma, hooked):
    import torch

    donors, push = random_ids(5, 4, 8, seed=1), torch.tensor(DIRECTION).float()
    edits = [
        iv.add(
            "resid_pre", DIRECTION, layer=1, position=iv.each(["prompt", "continuation", "all"])
        ),
        iv.patch("resid_pre", donor=llm_jax.encode(gemma, donors), layer=2, position=-2),
    ]
    result = llm_jax.generate(gemma, IDS, edits, max_tokens=8, stop_at_eos=False)
    for example, prompt in enumerate(IDS):
        n, donated = len(prompt), hooked(donors[example])[1]["resid_pre", 2][-2]
        for condition, span in enumerate([np.s_[:n], np.s_[n:], np.s_[:], None]):

            def hook(site, layer, x, span=span, n=n, donated=donated):
                if span and (site, layer) == ("resid_pre", 1):
                    x[span] += push
                if not span and (site, layer) == ("resid_pre", 2):
                    x[n - 2] = donated

            ids, scores = list(prompt), []
            for _ in range(8):
                best = hooked(ids, hook)[0][-1].max(-1)
                ids.append(best.indices.item())
                scores.append(best.values.item())
            ours = result.isel(example=example, condition=condition, draw=0)
            assert ours.tokens.values.tolist() == ids[n:]
            np.testing.assert_allclose(ours.log_probs, scores, atol=1e-4)


@pytest.mark.parametrize(
    "edit",
    [
        iv.compose(iv.noise("resid_mid", layer=1), iv.zero("pattern", head=1, key=0)),
        iv.compose(iv.mean("z", head=2), iv.add("logits", np.arange(300) / 100)),
    ],
)
@pytest.mark.slow
def test_a_sweep_gives_generated_tokens_the_same_probability(gemma, edit):
    options = {"max_tokens": 6, "temperature": 2.0, "stop_at_eos": False}
    written = llm_jax.generate(gemma, IDS, edit, **options).isel(draw=0)
    for prefix in ("", "baseline_"):
        data = llm_jax.encode(gemma, IDS, answer=written[f"{prefix}tokens"].values.tolist())
        scored = iv.sweep(gemma, data, edit)[f"{prefix}log_prob"]
        np.testing.assert_allclose(written[f"{prefix}log_probs"].sum("at_token"), scored, atol=1e-4)


@pytest.mark.slow
def test_draws_depend_on_the_seed_example_and_sample_alone(llama):
    def tokens(ids=IDS, edits=None, **options):
        options = {"max_tokens": 5, "temperature": 1.0, "top_p": 0.9, "samples": 70, **options}
        return llm_jax.generate(llama, ids, edits, **options).tokens.values

    many = tokens()
    assert len(np.unique(many[0], axis=0)) > 60
    assert (tokens(IDS[:1], samples=3, devices=jax.devices()[:1]) == many[:1, :3]).all()
    assert (tokens(edits=iv.add("resid_pre", DIRECTION, strength=0)) == many).all()
    assert (tokens(seed=1) != many).mean() > 0.5


def test_draws_follow_the_narrowed_distribution(llama):
    logits = iv.sweep(llama, llm_jax.encode(llama, IDS[:1]), record="logits").logits.values[0, 0]
    result = llm_jax.generate(llama, IDS[:1], max_tokens=1, temperature=0.5, top_k=5, samples=2000)
    top = np.argsort(-logits)[:5]
    counts = np.bincount(result.tokens.values.ravel(), minlength=300)[top]
    assert counts.sum() == 2000
    expected = 2000 * scipy.special.softmax(logits[top].astype(float) / 0.5)
    assert scipy.stats.chisquare(counts, expected).pvalue > 0.001


@pytest.mark.parametrize("seed", range(5))
def test_narrowing_equals_transformers(seed):
    torch = pytest.importorskip("torch")
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    rng = np.random.default_rng(seed)
    logits, k, p = 3 * rng.normal(size=200).astype("f4"), int(rng.integers(1, 80)), rng.uniform()
    theirs = TopPLogitsWarper(p)(None, TopKLogitsWarper(k)(None, torch.tensor(logits)[None] / 0.7))
    np.testing.assert_allclose(Sampler(0.7, k, p).narrowed(jnp.array(logits)), theirs[0], rtol=1e-6)


def test_top_k_keeps_ties():
    kept = np.isfinite(Sampler(1.0, 2).narrowed(jnp.array([1.0, 3, 1, 0])))
    assert kept.tolist() == [True, True, True, False]


def test_stopping(llama):
    options = {"max_tokens": 8, "temperature": 3.0, "samples": 40, "stop_at_eos": False}
    free = llm_jax.generate(llama, ["John"], **options).isel(example=0)
    token = int(free.tokens[0, 2])
    text = next(t[3:6] for t in free.text.values if t[3:6].isascii() and len(t) > 6)
    for stop in (token, text):
        result = llm_jax.generate(llama, ["John"], stop=stop, **options).isel(example=0)
        assert 0 < result.stopped.sum() < 40
        for draw in range(40):
            whole, cut = free.isel(draw=draw), result.isel(draw=draw)
            ids = whole.tokens.values.tolist()
            if stop == text:
                assert cut.text == whole.text.item().partition(text)[0]
            else:
                assert cut.length == (ids.index(token) + 1 if token in ids else 8)
            assert cut.tokens.values.tolist() == ids[: int(cut.length)] + [-1] * (
                8 - int(cut.length)
            )
    ended = llm_jax.generate(llama, ["John"], iv.add("logits", 100 * np.eye(300)[1])).squeeze()
    assert (ended.text, ended.length, ended.stopped) == ("", 1, True)


def test_a_record_ends_where_a_phrase_ends_its_text(llama):
    options = {"max_tokens": 6, "temperature": 3.0, "samples": 5, "stop_at_eos": False}
    options["record"] = iv.record("resid_pre", layer=0, position="continuation", mean="position")
    free = llm_jax.generate(llama, ["John"], **options).isel(example=0)
    spelled = [[llama.vocabulary.decode([t]) for t in row[1:3]] for row in free.tokens.values]
    phrase = next(a[-1] + b[0] for a, b in spelled if a and b and (a + b).isascii())
    result = llm_jax.generate(llama, ["John"], stop=phrase, **options).isel(example=0)
    assert result.length.min() <= 3
    embedding = np.asarray(llama.weights["embedding"][...])
    expected = [embedding[row[row >= 0]].mean(0) for row in result.tokens.values]
    np.testing.assert_allclose(result.resid_pre, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"max_tokens": 125}, "needs 134 positions, and this model has 128"),
        ({"samples": 2}, "need a temperature"),
        ({"temperature": 1, "top_p": 0}, "top_p above 0"),
        ({"stop": 300}, "stop token must be"),
        ({"edits": iv.patch("z", under=iv.zero("q"))}, "yet to be generated"),
        ({"record": iv.record("z", position="all", fn=jnp.max)}, "would get generated tokens"),
        ({"record": iv.record("z", name="text")}, "Two results are named 'text'"),
        ({"edits": iv.restore("z")}, "yet to be generated"),
        ({"edits": iv.restore("logits")}, "yet to be generated"),
    ],
)
def test_mistakes_are_named(llama, arguments, message, compilations):
    with pytest.raises(iv.InputError, match=message):
        llm_jax.generate(llama, IDS, **arguments)
    assert not compilations


@pytest.mark.slow
def test_a_sample_does_not_depend_on_how_many_others_there_are_or_when_they_stop(llama):
    how = {
        "max_tokens": 8,
        "temperature": 1.0,
        "stop": list(range(60)),
        "devices": jax.devices()[:1],
    }
    many, few = (llm_jax.generate(llama, [[5, 6, 7], [8, 9]], samples=n, **how) for n in (150, 20))
    assert set(many.length.values.ravel()) == set(range(1, 9))
    np.testing.assert_array_equal(many.tokens[:, :20], few.tokens)
