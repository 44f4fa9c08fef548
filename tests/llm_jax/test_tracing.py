"""Causal tracing, against transformers with plain hooks that are given the same noise."""

import json

import numpy as np
import pytest
import xarray as xr

import analysis
import convert
import interventions as iv
import llm_jax
from tests import decoders

TEXTS = ["When John and Mary went to the store", "Mary gave a", "a drink to John and"]
SUBJECTS = ["John and Mary", "Mary", "John and"]
# After the BOS: each subject's tokens, and the tokens of each of the six groups.
SPANS = [[2, 3, 4], [1, 2], [4, 5]]
GROUPS = [
    [[2], [3], [4], [5], [6, 7], [8]],
    [[1], [], [2], [3], [], [4]],
    [[4], [], [5], [], [], [5]],
]
DRAWS, SEED = 2, 5


def facts_for(model, answer=(" to", " gave a", " Mary")):
    facts = llm_jax.encode(model, TEXTS, answer=answer, bos=True)
    return facts.with_fields(subject=SUBJECTS, layer=[7, 8, 9])


def trace(model, facts, **options):
    options = {"draws": DRAWS, "window": 2, "seed": SEED, "skip_unknown": False} | options
    return llm_jax.causal_trace(model, facts, **options)


@pytest.fixture(scope="module")
def traced(gemma):
    return trace(gemma, facts_for(gemma))


def unit_noise(model, facts):
    """Returns the engine's draws of deviation 1 at every position, as [fact, draw, ...]."""
    copies = facts[np.repeat(np.arange(len(facts)), DRAWS)]
    edit = iv.compose(iv.zero("resid_pre", layer=0), iv.noise("resid_pre", layer=0))
    kept = iv.sweep(model, copies, edit, record=iv.record("resid_pre", layer=0), seed=SEED)
    return kept.resid_pre.values.reshape(len(facts), DRAWS, -1, model.config.width)


def by_hooks(hooked, text, span, noises, restored):
    """Returns the answer's mean probability, with the (site, layer, position) in `restored`."""
    import torch

    ids = [*text.prompt, *text.answer[:-1]]
    clean = hooked(ids)[1]

    def restore(site, layer, x):
        for position in (at for *place, at in restored if place == [site, layer]):
            x[position] = clean[site, layer][position]

    found = []
    for noise in noises:

        def damage(module, given, embedded, noise=noise):
            embedded[0, span] += torch.tensor(noise[span])

        with hooked.model.get_input_embeddings().register_forward_hook(damage):
            log_probs = hooked(ids, restore)[0][len(text.prompt) - 1 :]
        found.append(log_probs[range(len(text.answer)), text.answer].sum().exp().item())
    return np.mean(found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "window", "below", "above"), [("gemma2", 2, 1, 0), ("gpt2", 3, 1, 1)]
)
def test_it_equals_hooks_given_the_same_noise(family, window, below, above, tmp_path):
    torch = pytest.importorskip("torch")
    folder = decoders.write_checkpoint(tmp_path, family)
    model, hooked = convert.load(folder), decoders.Hooked(folder)
    facts = facts_for(model)
    result = trace(model, facts, window=window)
    assert result.attrs["packed"]

    # The module's output has Gemma's scaling, and none of GPT-2's positions.
    tokens = [ids[at] for ids, span in zip(facts.ids, SPANS, strict=True) for at in span]
    scale = 3 * hooked.model.get_input_embeddings()(torch.tensor(tokens)).std().item()
    assert result.attrs["scale"] == pytest.approx(scale, rel=1e-6)
    noises = scale * unit_noise(model, facts)
    for n, text in enumerate(facts.texts):
        own = result.isel(example=n)
        clean = by_hooks(hooked, text, SPANS[n], 0 * noises[n, :1], [])
        damaged = by_hooks(hooked, text, SPANS[n], noises[n], [])
        assert own.reference_probability == pytest.approx(clean, rel=1e-4)
        assert own.baseline_probability == pytest.approx(damaged, rel=1e-4)
        assert abs(clean / damaged - 1) > 0.01
        for site, layer, at in np.ndindex(3, 4, len(text.prompt)):
            name = own.site.values[site]
            layers = range(layer - below, layer + above + 1) if site else [layer]
            expected = by_hooks(hooked, text, SPANS[n], noises[n], [(name, x, at) for x in layers])
            assert own.probability[site, layer, at] == pytest.approx(expected, rel=1e-4)
            assert own.effect[site, layer, at] == pytest.approx(
                expected - damaged, abs=1e-4 * expected
            )


@pytest.mark.slow
def test_tokens_are_grouped_and_padding_is_left_out(traced):
    assert traced.effect.dims == ("example", "site", "layer", "position")
    assert traced.answer.values.tolist() == [" to", " gave a", " Mary"]
    assert traced.field_layer.values.tolist() == [7, 8, 9]
    for n, groups in enumerate(GROUPS):
        own, length = traced.isel(example=n), groups[-1][0] + 1
        assert np.flatnonzero(own.in_subject).tolist() == SPANS[n]
        assert "".join(own.token.values) == f"<s>{TEXTS[n]}"
        assert own.effect[..., length:].isnull().all()
        # Nothing before the subject is damaged, so there is exactly nothing to restore.
        assert (own.effect[..., : SPANS[n][0]] == 0).all()
        assert own.group_size.values.tolist() == list(map(len, groups))
        for number, group in enumerate(groups):
            expected = own.effect.values[..., group].mean(-1) if group else np.nan
            np.testing.assert_allclose(own.effect_by_group[..., number], expected)
    rows = iv.table(traced).query("edit == 'restore'")
    assert len(rows) == 3 * 4 * (9 + 5 + 6)
    summary = analysis.summarise(traced).query("edit == 'restore'")
    np.testing.assert_allclose(summary.change, traced.effect.mean("example").values.ravel())
    assert summary.low.min() >= 0


@pytest.mark.slow
def test_facts_that_the_model_does_not_complete_are_left_out(gemma):
    written = llm_jax.generate(gemma, TEXTS, max_tokens=2, stop_at_eos=False).tokens.values
    right = written.reshape(3, 2).tolist()
    # The second goes wrong only in its second token, and the third is one of a set.
    answers = [right[0], [right[1][0], right[1][1] ^ 1], [[right[2][0] ^ 1], right[2][:1]]]
    with pytest.warns(UserWarning, match=r"(?s)1 of 3 facts.*Example 1: 'Mary gave a'"):
        result = trace(gemma, facts_for(gemma, answers), skip_unknown=True)
    assert result.row.values.tolist() == [0, 2]
    assert result.subject.values.tolist() == [SUBJECTS[0], SUBJECTS[2]]
    assert [fact["row"] for fact in json.loads(result.attrs["skipped"])] == [1]
    assert "does not complete them: 1" in analysis.plot(result).get_suptitle()
    with pytest.raises(iv.InputError, match=r"completes none.*skip_unknown=False"):
        trace(gemma, facts_for(gemma), skip_unknown=True)


@pytest.mark.slow
def test_without_answers_the_likeliest_token_is_traced(gemma):
    result = trace(gemma, TEXTS, subject=SUBJECTS, skip_unknown=True, scale=2)
    written = llm_jax.generate(gemma, TEXTS, max_tokens=2, stop_at_eos=False)
    first = written.log_probs.values.reshape(3, 2)[:, 0]
    np.testing.assert_allclose(result.reference_probability, np.exp(first), rtol=1e-4)
    # The last state of the last token is all that the readout sees.
    last = result.effect_by_group.sel(site="resid_post", layer=3, token_group="last token")
    np.testing.assert_allclose(last + result.baseline_probability, np.exp(first), rtol=1e-4)
    assert result.attrs["scale"] == 2


@pytest.mark.slow
def test_it_resumes_and_refuses_other_settings(gemma, tmp_path):
    def run(**options):
        return trace(gemma, facts_for(gemma), **{"draws": 60} | options)

    def interrupt(done, work):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(out=tmp_path, progress=interrupt)
    assert 0 < iv.open_results(tmp_path).done.mean() < 1
    xr.testing.assert_equal(run(out=tmp_path), run())
    for other in ({"noise": 2}, {"window": 3}, {"draws": 1}, {"seed": 0}):
        with pytest.raises(iv.InputError, match="differ"):
            run(out=tmp_path, **other)


@pytest.mark.slow
def test_the_plot_has_groups_for_many_facts_and_tokens_for_one(traced):
    def drawn(result):
        panel = analysis.plot(result).axes[0]
        labels = [label.get_text() for label in panel.get_yticklabels()]
        return labels, panel.images[0].get_array().filled(np.nan)[::-1].T

    for result in (traced, traced.mean("example"), traced.sel(site="resid_post")):
        labels, cells = drawn(result)
        assert labels == traced.token_group.values.tolist()
        np.testing.assert_allclose(cells, traced.effect_by_group.mean("example")[0])
    for result in (traced.isel(example=2), traced.isel(example=[2])):
        labels, cells = drawn(result)
        assert labels == ["<s>", "a", "·drink", "·to", "·John *", "·and *"]
        np.testing.assert_allclose(cells, traced.effect[2, 0, :, :6])
    one_row = traced.sel(token_group="last subject token")
    assert analysis.plot(one_row, "effect_by_group").axes[0].get_xlabel() == "layer"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"subject": ["John", "Rome", "Zoe"]},
            r"(?s)2 of 3.*Example 1 is .*'Rome', stands nowhere",
        ),
        ({"subject": ["John", "Mar", "John"]}, "only inside a longer word"),
        ({"prompts": "John gave John", "subject": "John"}, "2 times. Say which with occurrence"),
        ({"subject": ["John"]}, "1 values for 3 examples"),
        ({"subject": None}, "needs a subject"),
        ({"site": "mlp"}, "not a site to trace"),
        ({"site": "logits"}, "not a site to trace"),
        ({"draws": 0}, "draws must be"),
        ({"window": 0}, "window must be"),
        ({"noise": -1}, "noise must be a number above 0"),
        ({"scale": np.nan}, "scale must be a number above 0"),
    ],
)
def test_mistakes_are_named(gemma, options, message):
    with pytest.raises(iv.InputError, match=message):
        llm_jax.causal_trace(gemma, **{"prompts": TEXTS, "subject": SUBJECTS} | options)
