"""Every first look on every family, against transformers with plain hooks; and on real models."""

from pathlib import Path

import numpy as np
import pytest

import analysis
import convert
import interventions as iv
import llm_jax
from tests.decoders import GPT2, PYTHIA, Hooked, random_ids, released, write_checkpoint

torch = pytest.importorskip("torch")

# Tokens recur once, twice and side by side in the first, and never in the second.
IDS = [[5, 9, 7, 5, 9, 5, 5, 8, 7, 9], [11, 12, 13, 14, 15, 16]]
ANSWERS, FOILS = random_ids(1, 1, seed=2), random_ids(1, 1, seed=3)
DIRECTION = np.linspace(-1, 2, 24, dtype=np.float32)
FAMILIES = ["llama2", "qwen2", "qwen3", "gemma", "gemma2", "gemma3", "gpt2", "neox"]


def linear_part(norm, whole, eps):
    """Returns what a norm makes of a part of its input, with its scale held at the whole's."""

    def size(x):
        x = x - x.mean(-1, keepdim=True) if isinstance(norm, torch.nn.LayerNorm) else x
        return (x.pow(2).mean(-1, keepdim=True) + eps).sqrt()

    return lambda x: (norm(x) - norm(0 * x)) * size(x) / size(whole)


def attributed(hooked, ids, answer, foil, hook=None, *, neurons=True):
    """Sends each part's output through transformers' own modules, one part at a time."""
    (log_probs, seen), body, config = (
        hooked(ids, hook),
        hooked.model.base_model,
        hooked.model.config,
    )
    eps = next(x for name, x in config.to_dict().items() if "norm_eps" in name)
    final = next(getattr(body, n) for n in ("norm", "ln_f", "final_layer_norm") if hasattr(body, n))
    modules, head = list(hooked._modules()), hooked.model.get_output_embeddings().weight
    through_final = linear_part(final, seen["resid_post", len(modules) - 1][-1], eps)
    other = head.mean(0) if foil is None else head[foil]

    def effect(x):
        return (through_final(x) @ (head[answer] - other)).numpy()

    def by_unit(layer, site, output):
        (before, after), x = modules[layer], seen[site, layer][-1]
        alone = (torch.eye(len(x)).reshape(len(x), len(x), *[1] * (x.ndim - 1)) * x).flatten(1)
        written = before[site](alone) - before[site](0 * alone[:1])
        if "Norm" in type(after[output]).__name__:
            written = linear_part(after[output], before[site](x.flatten()), eps)(written)
        return effect(written)

    layers = range(len(modules))
    return effect, {
        "logit_diff": None if foil is None else log_probs[-1, answer] - log_probs[-1, foil],
        "centred_logit": log_probs[-1, answer] - log_probs[-1].mean(),
        "by_head": [by_unit(n, "z", "attn_out") for n in layers],
        "by_mlp": [effect(seen["mlp_out", n][-1]) for n in layers],
        "by_neuron": [by_unit(n, "mlp_post", "mlp_out") for n in layers] if neurons else None,
        "embed": effect(seen["resid_pre", 0][-1]),
    }


def patterns(hooked, ids):
    output = hooked.model(torch.tensor([ids]), output_attentions=True)
    return torch.cat(output.attentions).numpy(), output.logits[0].numpy()


def scores(pattern, ids):
    """Goes through the queries one by one."""
    found = {"induction": [], "previous_token": [], "duplicate_token": []}
    for query in range(1, len(ids)):
        found["previous_token"].append(pattern[..., query, query - 1])
        if copies := [key for key in range(query) if ids[key] == ids[query]]:
            found["duplicate_token"].append(pattern[..., query, copies].sum(-1))
            found["induction"].append(pattern[..., query, np.add(copies, 1)].sum(-1))
    return {name: np.mean(own, 0) if own else np.nan for name, own in found.items()}


def assert_adds_up(result, atol=2e-5):
    for run in ("", "baseline_"):
        total = result[run + ("logit_diff" if "logit_diff" in result else "centred_logit")]
        np.testing.assert_allclose(
            result[f"{run}by_part"].sum("part", skipna=False), total, 0, atol
        )
        if "by_neuron" in result:
            rest = result[f"{run}mlp_bias"] + result[f"{run}mlp_edit"]
            neurons = result[f"{run}by_neuron"].sum("neuron")
            np.testing.assert_allclose(neurons + rest, result[f"{run}by_mlp"], 0, atol)


def assert_equals_transformers(model, hooked, prompts, atol):
    logits = llm_jax.logits(model, prompts, position="all")
    predicted, loss = llm_jax.predict(model, prompts, top=3), llm_jax.loss(model, prompts)
    attention, heads = llm_jax.attention(model, prompts), llm_jax.head_scores(model, prompts)
    for example, ids in enumerate(map(list, prompts.ids)):
        (pattern, expected), count = patterns(hooked, ids), len(ids)
        log_probs = torch.tensor(expected).log_softmax(-1)
        np.testing.assert_allclose(logits.logits[example, :count], expected, 0, atol)
        best = log_probs[-1].topk(3)
        assert predicted.top_token[example].values.tolist() == best.indices.tolist()
        assert predicted.top_text[example, 0].item() == model.spell(best.indices[0].item())
        np.testing.assert_allclose(predicted.top_log_prob[example], best.values, 0, atol)
        own = -log_probs[range(count - 1), ids[1:]]
        np.testing.assert_allclose(loss.loss[example].dropna("position"), own, 0, atol)
        found = attention.pattern[example]
        np.testing.assert_allclose(found[..., :count, :count], pattern, 0, atol)
        assert found.count() == pattern.size
        assert found.key_token[:count].values.tolist() == prompts.tokens(example)
        for name, score in scores(pattern, ids).items():
            np.testing.assert_allclose(heads[name][example], score, 0, atol)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_call_equals_transformers(family, tmp_path):
    folder = write_checkpoint(tmp_path, family)
    model, hooked = convert.load(folder), Hooked(folder)
    prompts = llm_jax.encode(model, IDS, answer=ANSWERS, foil=FOILS)
    assert_equals_transformers(model, hooked, prompts, 3e-5)
    result = llm_jax.direct_attribution(model, prompts, neurons=True)
    assert_adds_up(result)
    for example, (ids, (answer,), (foil,)) in enumerate(zip(IDS, ANSWERS, FOILS, strict=True)):
        own, (_, expected) = result.isel(example=example), attributed(hooked, ids, answer, foil)
        for name in ("logit_diff", "by_head", "by_mlp", "by_neuron"):
            np.testing.assert_allclose(own[name], expected[name], 0, 2e-5)
        np.testing.assert_allclose(own.by_part.sel(part="embed"), expected["embed"], 0, 2e-5)
        assert own.by_part.sel(part="a2.h1") == own.by_head.sel(layer=2, head=1)
    assert ("cap" in result.part) == bool(model.config.logit_cap)


@pytest.mark.slow
def test_an_edit_of_the_stream_is_a_part_of_its_own(gemma, hooked):
    edit = iv.compose(
        iv.add("resid_pre", DIRECTION, layer=2, position=iv.each([-1, 8])),
        iv.zero("z", layer=1, head=iv.each([0, 4])),
    )
    result = llm_jax.direct_attribution(gemma, IDS, edit, answer=ANSWERS)
    assert result.attrs["packed"]
    assert result.by_head.dims == ("example", "position", "edit_head", "layer", "head")
    assert_adds_up(result)

    def hook(site, layer, x):
        if (site, layer) == ("resid_pre", 2):
            x[-1] += torch.tensor(DIRECTION)
        if (site, layer) == ("z", 1):
            x[:, 4] = 0

    effect, expected = attributed(hooked, IDS[0], ANSWERS[0][0], None, hook)
    own = result.sel(example=0, position=-1, edit_head=4)
    for name in ("centred_logit", "by_head", "by_mlp"):
        np.testing.assert_allclose(own[name], expected[name], 0, 2e-5)
    edits = own.by_part[own.kind == "edit"].to_series()
    assert edits[edits != 0].to_dict() == {
        "resid2.edit": pytest.approx(effect(torch.tensor(DIRECTION)), abs=2e-5)
    }
    assert result.by_part.sel(example=1, position=8).isnull().all()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "neox-variants"])
def test_the_parts_add_up_under_an_edit_of_any_site(family, tmp_path):
    model = convert.load(write_checkpoint(tmp_path, family))
    donors = llm_jax.encode(model, random_ids(10, 6, seed=4))
    edits = [iv.patch(site, donor=donors) for site in model.sites]
    edits = [*edits[:-1], iv.zero("logits", token=ANSWERS[0])]
    prompts = llm_jax.encode(model, IDS, answer=ANSWERS, foil=FOILS)
    baseline = iv.add("resid_post", DIRECTION, layer=0)
    result = llm_jax.direct_attribution(model, prompts, edits, baseline=baseline, neurons=True)
    assert_adds_up(result)
    assert (abs(result.logit_diff - result.baseline_logit_diff)[0] > 1e-3).all()
    last = result.by_part.sel(part="logits.edit", example=0)
    assert (last != 0).values.tolist() == [False] * (len(edits) - 1) + [True]


@pytest.mark.slow
def test_patterns_and_scores_show_an_edit_only_where_the_model_does(gemma):
    edit = iv.apply("pattern", lambda x: 0 * x + 0.125, layer=0, head=iv.each([1, 2]))
    found = llm_jax.attention(gemma, IDS, edit, layer=0, head=1, position=slice(-2, None))
    assert found.pattern.dims == ("example", "edit_head", "position", "key")
    assert (found.layer.item(), found.position.values.tolist()) == (0, [4, 5, 8, 9])
    # This layer sees a window of four tokens.
    expected = [0, 0.125, 0.125, 0.125, 0.125, 0, *[np.nan] * 4]
    np.testing.assert_array_equal(found.pattern.sel(example=1, edit_head=1, position=4), expected)
    assert found.pattern.sel(example=1, position=8).isnull().all()
    np.testing.assert_allclose(found.pattern.sel(edit_head=2), found.baseline_pattern, atol=1e-6)
    heads = llm_jax.head_scores(gemma, IDS, edit).sel(example=0, edit_head=1, layer=0, head=1)
    # Of the six tokens that recur, the window shows 1, 1, 1, 2, 0 and 0 earlier copies.
    assert heads.duplicate_token == pytest.approx(0.125 * 5 / 6)
    assert heads.previous_token == pytest.approx(0.125)


@pytest.mark.slow
def test_several_models_are_a_dimension_and_results_are_tables(llama, gemma):
    models, text = {"llama": llama, "gemma": gemma}, "When John gave"
    predicted = llm_jax.predict(models, text)
    assert predicted.top_text.dims == ("model", "example", "rank")
    alone = llm_jax.predict(gemma, text)
    assert predicted.top_text.sel(model="gemma").values.tolist() == alone.top_text.values.tolist()
    assert set(alone.top_text.values.ravel()) <= set(iv.table(alone).top_text)
    direct = llm_jax.direct_attribution(models, text, answer=" a")
    np.testing.assert_allclose(direct.by_part.sum("part"), direct.centred_logit, atol=2e-5)
    for result in (predicted, direct):
        assert analysis.plot(result).axes


def test_repeated_tokens_start_as_the_tokenizers_texts_do(llama):
    first, second = llm_jax.repeated_tokens(llama, count=2, length=40).ids
    assert first[0] == 0
    assert first[1:41] == first[41:] != second[41:]
    assert len(set(first)) == 41
    assert 1 not in first + second


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({}, "Give answer="),
        ({"answer": " gave a"}, r"the answer has 2 tokens, \[' gave', ' a'\]"),
        ({"answer": " a", "foil": {" to", " the"}}, "the foil is a set"),
    ],
)
def test_what_is_no_difference_of_two_logits_is_refused(llama, targets, message):
    with pytest.raises(iv.InputError, match=message):
        llm_jax.direct_attribution(llama, "When John", **targets)


def test_a_changed_decoder_is_refused_and_not_run_as_the_plain_one(llama):
    class Halved(llm_jax.Decoder):
        def step(self, *arguments):
            return super().step(*arguments) / 2

    changed = Halved(llama.config, {name: x[...] for name, x in llama.weights.items()})
    with pytest.raises(iv.InputError, match="built-in decoder only"):
        llm_jax.direct_attribution(changed, IDS, answer=ANSWERS)


@pytest.mark.parametrize("site", ["attn_out", "mlp_out", "attn_raw", "mlp_raw"])
def test_the_lens_refuses_a_parts_output(gemma, site):
    with pytest.raises(iv.InputError, match=r"use llm_jax\.direct_attribution"):
        iv.lens(gemma, llm_jax.encode(gemma, IDS), site=site)


def strongest(score, count):
    means = score.mean("example").to_series().nlargest(count)
    return {f"{layer}.{head}": mean for (layer, head), mean in means.items()}


@pytest.mark.slow
def test_gpt2_gives_the_published_figures_and_those_of_transformers():
    folder = released(GPT2)
    model, hooked = convert.load(folder), Hooked(folder)
    loss = llm_jax.loss(model, "Hello world!", bos=True).loss.mean()
    assert loss == pytest.approx(5.3319, abs=1e-4)

    path = Path(__file__).parents[2] / "docs" / "examples" / "ioi.jsonl"
    rows = llm_jax.read_prompts(path, fields={"prompt": "clean"})
    prompts = llm_jax.encode(model, rows, bos=True)
    result = llm_jax.direct_attribution(model, prompts, neurons=True)
    published = {"a9.h9": 2.985, "a10.h7": -1.899, "a9.h6": 1.384, "a11.h10": -0.970}
    published |= {"a10.h0": 0.561, "a10.h10": 0.480}
    ours = result.by_part.mean("example").sel(part=list(published))
    np.testing.assert_allclose(ours, list(published.values()), 0, 0.01)
    assert_adds_up(result, 2e-4)
    # TransformerLens folds the biases out of the values, so its zero is this z.
    v, bias, norm = (model.weights[name][...][9] for name in ("v", "v_bias", "attn_norm_bias"))
    z = (bias + v @ norm).reshape(12, 64)
    edit = iv.apply("z", lambda x, own: own, z, layer=9, head=9, position=-1)
    ablated = llm_jax.direct_attribution(model, prompts, edit).mean("example")
    ours = [ablated.logit_diff, *ablated.by_part.sel(part=["a10.h10", "a10.h7"])]
    np.testing.assert_allclose(ours, [2.92, 1.229, -0.711], 0, 0.01)
    text = prompts.texts[0]
    _, expected = attributed(hooked, text.prompt, *text.answer, *text.foil, neurons=False)
    for name in ("by_head", "by_mlp"):
        np.testing.assert_allclose(result[name][0], expected[name], 0, 1e-4)
    assert_equals_transformers(model, hooked, prompts[:1], 5e-4)

    heads = llm_jax.head_scores(model, llm_jax.repeated_tokens(model, count=2))
    assert strongest(heads.induction, 5).keys() == {"5.1", "5.5", "6.9", "7.2", "7.10"}
    assert strongest(heads.previous_token, 1) == {"4.11": pytest.approx(0.99, abs=0.01)}


@pytest.mark.slow
def test_pythias_induction_heads_are_in_layer_3():
    heads = llm_jax.head_scores(convert.load(released(PYTHIA)))
    assert list(strongest(heads.induction, 4)) == ["3.6", "3.5", "3.1", "3.0"]
    assert list(strongest(heads.previous_token, 1)) == ["2.1"]
