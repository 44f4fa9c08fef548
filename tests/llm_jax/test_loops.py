"""Looped decoders: Ouro against its release's outputs, and edits by loop against plain hooks."""

import jax
import numpy as np
import pytest

import analysis
import convert
import interventions as iv
import llm_jax
from tests.decoders import random_ids, write_checkpoint
from tests.support import DATA

torch = pytest.importorskip("torch")
turns = pytest.importorskip("tests.turns")

(IDS,) = random_ids(7)
OTHER = [*IDS[:2], 17, *IDS[3:]]
ONE = {"devices": jax.devices()[:1]}
# Layers 1 and 2 of four, three times.
ORDER = [0, 1, 2, 1, 2, 1, 2, 3]


@pytest.fixture(scope="module")
def middle(llama):
    return llm_jax.looped(llama, range(1, 3), loops=3)


@pytest.fixture(scope="module")
def unrolled(llama_folder):
    return turns.repeated(turns.load(llama_folder), ORDER)


@pytest.fixture(scope="module")
def hrm_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hrm"), "hrm-text")


def scored(model, ids=IDS):
    return llm_jax.encode(model, [ids], answer=[[5]])


def test_ouro_matches_its_release():
    model, expected = convert.load(DATA / "ouro"), np.load(DATA / "ouro" / "expected.npz")
    ids = expected["tokens"].tolist()
    result = iv.sweep(model, llm_jax.encode(model, ids), record=["state_exit", "exit_gate"], **ONE)
    np.testing.assert_allclose(result.state_exit, expected["states"], atol=1e-4, rtol=0)
    gates = expected["gate_logits"].reshape(result.exit_gate.shape)
    np.testing.assert_allclose(result.exit_gate, gates, atol=1e-4, rtol=0)
    early = llm_jax.looped(model, exit_threshold=0.5)
    for own, name in ((model, "logits"), (early, "logits_threshold_half")):
        logits = llm_jax.logits(own, ids, position="all", **ONE).logits
        np.testing.assert_allclose(logits, expected[name], atol=1e-4, rtol=0)
    assert abs(expected["logits"] - expected["logits_threshold_half"]).max() > 0.1
    theirs = turns.load(DATA / "ouro")(torch.tensor(ids)).logits
    np.testing.assert_allclose(theirs, expected["logits"], atol=1e-4, rtol=0)


def test_ouros_lens_applies_the_final_norm_once():
    model, expected = convert.load(DATA / "ouro"), np.load(DATA / "ouro" / "expected.npz")
    prompts = llm_jax.encode(model, expected["tokens"][:1].tolist())
    by_loop = jax.nn.log_softmax(expected["states"][0, :, -1] @ model.weights["head"][...].T)[:, 3]
    for where in ({}, {"site": "resid_post", "layer": -1}):
        found = iv.lens(model, prompts, tokens=[3], position=-1, **where, **ONE).token_log_prob
        np.testing.assert_allclose(found.squeeze(), by_loop, atol=1e-4)


def test_repeated_layers_are_those_layers_listed_again(middle, unrolled):
    result = iv.sweep(middle, scored(middle), record="resid_post", **ONE)
    log_probs, outputs = turns.run(unrolled, IDS)
    found = result.resid_post.values[0].reshape(-1, *outputs.shape[1:])
    np.testing.assert_allclose(found[~np.isnan(found[:, 0, 0])], outputs, atol=1e-4)
    np.testing.assert_allclose(result.log_prob[0], log_probs[-1, 5], atol=1e-5)


@pytest.mark.parametrize("pack", [True, False])
def test_by_step_is_the_model_with_each_number_of_loops(middle, llama_folder, pack):
    edit = iv.zero("mlp_out", loop=0, layer=1, position=3)
    result = iv.sweep(middle, scored(middle), edit, steps=4, by_step=True, pack=pack, **ONE)
    for loops in range(1, 5):
        theirs = turns.repeated(turns.load(llama_folder), [0, *[1, 2] * loops, 3])
        hook = {
            "model.layers.1.mlp": lambda x, turn: (
                x.index_fill(1, torch.tensor(3), 0) if not turn else x
            )
        }
        for name, hooks in (("baseline_log_prob_by_loop", None), ("log_prob_by_loop", hook)):
            expected = turns.run(theirs, IDS, after=hooks)[0][-1, 5]
            np.testing.assert_allclose(result[name][0, loops - 1], expected, atol=1e-5)


def test_a_grid_of_loops_layers_and_positions_matches_hooks(middle, unrolled):
    result = llm_jax.patch(middle, [llm_jax.Pair(OTHER, IDS, [5], [6])], "resid_post", **ONE)
    assert result.attrs["packed"]
    grid, donor = result.log_prob[0], turns.run(unrolled, OTHER)[1]
    places = [(0, 0), *((loop, layer) for loop in range(3) for layer in (1, 2)), (2, 3)]
    assert grid.notnull().sum() == len(places) * len(IDS)
    for number, (loop, layer) in enumerate(places):
        for position in (1, 2, 6):

            def hook(x, turn, number=number, position=position):
                if turn == ORDER[:number].count(ORDER[number]):
                    x[0, position] = donor[number, position]
                return x

            expected = turns.run(unrolled, IDS, after={f"model.layers.{number}": hook})[0][-1, 5]
            found = grid.sel(loop=loop, layer=layer, position=position)
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_freeze_reset_and_patches_between_loops_match_hooks(middle, unrolled):
    edits = [
        iv.freeze("mlp_out", loop=0),
        iv.reset("state", loop=2),
        iv.patch("mlp_out", loop=0, source_loop=2),
        iv.freeze("state_exit", loop=1),
    ]
    result = iv.sweep(middle, scored(middle), edits, **ONE)
    assert "freeze" in result.attrs["not_packed_because_of"]
    seen, mlps = {}, ["model.layers.1.mlp", "model.layers.2.mlp"]

    def holding(name, source, targets):
        def hook(x, turn):
            seen.setdefault((name, turn), x)
            return seen.get((name, source), x) if turn in targets else x

        return hook

    def run(side, names, source, targets):
        hooks = {name: holding(name, source, targets) for name in names}
        return turns.run(unrolled, IDS, **{side: hooks})[0][-1, 5]

    expected = []
    for given in [
        ("after", mlps, 0, (1, 2)),
        ("before", ["model.layers.1"], 0, (2,)),
        ("after", mlps, 2, (0,)),
        ("after", ["model.layers.2"], 1, (2,)),
    ]:
        seen.clear()
        run(*given[:3], ())
        expected.append(run(*given))
    np.testing.assert_allclose(result.log_prob[0], expected, atol=1e-5)
    assert (abs(result.log_prob - result.baseline_log_prob) > 1e-3).all()


def test_one_loop_is_the_plain_model_and_a_small_step_mixes(llama, gemma):
    plain = iv.sweep(gemma, scored(gemma), **ONE).log_prob
    once = llm_jax.looped(gemma, [1], loops=1)
    np.testing.assert_allclose(iv.sweep(once, scored(gemma), **ONE).log_prob, plain, atol=1e-5)
    damped = llm_jax.looped(llama, range(1, 3), step_size=0.25)
    sites = ["state", "state_exit", iv.record("resid_post", layer=2)]
    found = iv.sweep(damped, scored(llama), record=sites, **ONE)
    expected = 0.75 * found.state + 0.25 * found.resid_post
    np.testing.assert_allclose(found.state_exit, expected, atol=1e-5)


def test_generation_with_repeated_layers_is_greedy_decoding_under_hooks(middle, unrolled):
    edit = iv.zero("mlp_out", loop=1, layer=2)
    written = llm_jax.generate(middle, [IDS], edit, max_tokens=4, stop_at_eos=False, **ONE)
    ids, hook = list(IDS), {"model.layers.2.mlp": lambda x, turn: x * (turn != 1)}
    for token, log_prob in zip(written.tokens.values[0, 0], written.log_probs[0, 0], strict=True):
        expected = turns.run(unrolled, ids, after=hook)[0][-1]
        assert token == expected.argmax()
        np.testing.assert_allclose(log_prob, expected.max(), atol=1e-5)
        ids.append(int(token))


def test_in_hrm_text_a_patch_reaches_earlier_tokens(hrm_folder):
    model, theirs = convert.load(hrm_folder), turns.load(hrm_folder)
    # The second prompt is shorter, and the patch comes before the pair's first difference.
    edit = iv.patch("z_L_update", donor=scored(model, OTHER), loop=0, cycle=1, position=0)
    result = iv.sweep(model, scored(model), [edit, iv.freeze("z_L_update", loop=0)], **ONE)
    seen, low = {}, "model.L_module"
    turns.run(theirs, OTHER, after={low: lambda x, turn: seen.setdefault(turn, x)})

    def patch(x, turn):
        x[0, 0] = seen[1][0, 0] if turn == 1 else x[0, 0]
        return x

    def freeze(x, turn, held={}):  # noqa: B006
        return held.setdefault("state", x) if turn else x

    expected = [turns.run(theirs, IDS, after={low: hook})[0][-1, 5] for hook in (patch, freeze)]
    np.testing.assert_allclose(result.log_prob[0], expected, atol=1e-5)
    assert (abs(result.log_prob - result.baseline_log_prob) > 1e-4).all()
    pattern = llm_jax.attention(model, [IDS], stack="L", layer=0, head=0, **ONE).pattern
    assert pattern.dims == ("example", "loop", "cycle", "position", "key")
    assert (pattern > 0).all()
    with pytest.raises(iv.InputError, match="attends both ways"):
        llm_jax.loss(model, [IDS])


def test_heads_are_scored_and_streamed_by_loop(middle):
    scores = llm_jax.head_scores(middle, [IDS], **ONE).previous_token
    pattern = llm_jax.attention(middle, [IDS], **ONE).pattern
    expected = np.diagonal(pattern.values, -1, -2, -1).mean(-1)
    np.testing.assert_allclose(scores.transpose(*pattern.dims[:-2]), expected, atol=1e-5)
    corpus = llm_jax.Corpus.of(middle, ["When John and Mary went"])
    (block,) = analysis.stream(middle, corpus, "mlp_out", loop=1, layer=2).blocks()
    record = iv.record("mlp_out", loop=1, layer=2, position="after_first")
    whole = iv.sweep(
        middle, llm_jax.encode(middle, "When John and Mary went"), record=record, **ONE
    )
    np.testing.assert_allclose(block.values[:, 0], whole.mlp_out[0], atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda m: iv.sweep(m, scored(m), iv.zero("z", loop=1, layer=0)),
            "layer 0 of loop 0; layers 1, 2",
        ),
        (lambda m: iv.sweep(m, scored(m), iv.patch("z", layer=3, source_loop=0)), "no place"),
        (lambda m: iv.sweep(m, scored(m), iv.patch("z", source_layer=0)), "takes source_loop"),
        (lambda m: llm_jax.looped(m, [0, 2]), "neighbours"),
        (lambda m: llm_jax.looped(m, range(2, 9)), "from 0 to 3"),
        (lambda m: llm_jax.looped(m, loops=0), "loops must be"),
        (lambda m: llm_jax.looped(m, step_size=2), "step_size"),
        (lambda m: llm_jax.looped(m, exit_threshold=0.5), "no exit gate"),
        (lambda m: llm_jax.looped(convert.load(DATA / "ouro"), [0]), "loop of its own"),
        (lambda m: llm_jax.direct_attribution(m, scored(m)), "passes through loops"),
        (lambda m: llm_jax.path_patch(m, []), "score_edges"),
    ],
)
def test_mistakes_are_explained(middle, call, message):
    with pytest.raises(iv.InputError, match=message):
        call(middle)


def test_our_format_keeps_the_loops_and_transformers_is_not_given_them(middle, tmp_path):
    convert.save(middle, tmp_path / "ours")
    assert convert.load(tmp_path / "ours").config == middle.config
    assert convert.outline(tmp_path / "ours").config == middle.config
    with pytest.raises(iv.InputError, match="would not run the loops"):
        convert.save(middle, tmp_path / "theirs", to="torch")
    assert not (tmp_path / "theirs").exists()
