"""A decoder's edges, against PyTorch models in which every edge is explicit."""

import json

import jax
import numpy as np
import pytest

import convert
import interventions as iv
import llm_jax
from llm_jax import strips
from tests import decoders
from tests.support import DATA

torch = pytest.importorskip("torch")
explicit_edges = pytest.importorskip("tests.explicit_edges")

# The pairs differ from the middle, and from the first token.
CLEAN = decoders.random_ids(7, 4)
CORRUPT = [[*CLEAN[0][:3], 9, *CLEAN[0][4:]], [11, *CLEAN[1][1:]]]
ANSWERS, FOILS = [[5], [6]], [[7], [8]]
QUICK = ("gemma2", "gpt2")


def prompts(model, answers=ANSWERS):
    return [llm_jax.encode(model, ids, answer=answers, foil=FOILS) for ids in (CLEAN, CORRUPT)]


def logit_diff(pair):
    return lambda log_probs: log_probs[-1, ANSWERS[pair][0]] - log_probs[-1, FOILS[pair][0]]


def random_circuit(model, share=0.7):
    whole = iv.Circuit.of(model)
    order = np.random.default_rng(0).permutation(len(whole))
    return whole.first(order, int(share * len(whole)))


def by_name(scores):
    return dict(zip(zip(scores.sender.values, scores.receiver.values), scores.score.values))  # noqa: B905


@pytest.fixture(
    scope="module",
    params=[
        n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in decoders.FAMILIES
    ],
)
def family(request, tmp_path_factory):
    layers = {"n_layer" if "gpt2" in request.param else "num_hidden_layers": 3}
    folder = decoders.write_checkpoint(tmp_path_factory.mktemp("edges"), request.param, **layers)
    explicit = explicit_edges.ExplicitDecoder(decoders.Hooked(folder))
    sources = [explicit_edges.outputs_of(explicit, ids) for ids in CORRUPT]
    return convert.load(folder), explicit, sources


def test_a_circuit_runs_as_with_explicit_edges(family):
    model, explicit, sources = family
    clean, corrupt = prompts(model)
    circuit = random_circuit(model)
    ran, kept = iv.run_circuit(model, clean, corrupt, circuit), set(circuit.edges)
    for pair, ids in enumerate(CLEAN):
        found = explicit_edges.with_cuts(explicit, ids, sources[pair], lambda *e: e not in kept)
        whole, other = explicit.hooked(ids)[0], explicit.hooked(CORRUPT[pair])[0]
        expected = [logit_diff(pair)(x) for x in (found, whole, other)]
        expected.append((whole[-1].exp() * (whole[-1] - found[-1])).sum())
        ours = [ran[name][pair] for name in ("objective", "full", "empty", "kl")]
        np.testing.assert_allclose(ours, expected, atol=2e-5)
        assert abs(expected[0] - expected[1]) > 1e-3


def test_integrated_gradients_are_those_of_explicit_edges(family):
    model, explicit, sources = family
    ours = by_name(iv.score_edges(model, *prompts(model), integrate=2))
    expected = dict.fromkeys(ours, 0.0)
    for pair, ids in enumerate(CLEAN):
        run = after_norms(explicit, ids, sources[pair])
        own = explicit_edges.integrated(*run, logit_diff(pair), 2)
        assert own.keys() == ours.keys()
        expected = {edge: total + own[edge] / len(CLEAN) for edge, total in expected.items()}
    np.testing.assert_allclose(list(ours.values()), list(expected.values()), atol=1e-5, rtol=1e-4)


def after_norms(explicit, ids, sources):
    """Returns the arguments of `integrated`. In Gemma, a head's change is that after its norm."""
    if explicit.blocks[0][1]["attn_out"] is explicit.blocks[0][0]["z"]:
        return explicit, ids, sources
    own, changes = explicit_edges.outputs_of(explicit, ids), {}
    for layer, (_, after) in enumerate(explicit.blocks):
        heads, norm = [name for name in own if name.startswith(f"a{layer}.")], after["attn_out"]
        raw = sum(own[name] for name in heads)
        changes |= {name: norm(raw + sources[name] - own[name]) - norm(raw) for name in heads}

    def with_changes_after_norms(ids, edge, embedding=None):
        added = {}

        def moved(sender, receiver, live):
            if sender in changes:
                # What the edge adds joins the embedding's, which no norm follows.
                return live
            return edge(sender, receiver, live) + (added_to(receiver) if sender == "embed" else 0)

        def added_to(receiver):
            layer = 99 if receiver == "logits" else int(receiver[1]) + (receiver[0] == "m")
            earlier = (name for name in changes if int(name[1]) < layer)
            return added.setdefault(receiver, sum(edge(s, receiver, 0 * own[s]) for s in earlier))

        return explicit(ids, moved, embedding)

    return with_changes_after_norms, ids, sources | {s: own[s] + x for s, x in changes.items()}


def test_exact_scores_are_those_of_circuits_without_one_edge(family):
    model = family[0]
    clean, corrupt = prompts(model)
    edges = ["embed->a0.h1.q", "embed->m0", "a0.h0->a1.h1.k", "a0.h1->a2.h0.v", "m0->a2.h1.q"]
    edges += ["a0.h1->m1", "a1.h0->m2", "a2.h1->logits", "embed->logits", "m1->logits"]
    chosen = iv.Circuit.of(model, edges)
    scores = iv.score_edges(model, clean, corrupt, method="exact", edges=chosen)
    ran = iv.run_circuit(model, clean, corrupt, [~iv.Circuit.of(model, [e]) for e in chosen.edges])
    np.testing.assert_allclose(scores.score, (ran.objective - ran.full).mean("example"), atol=1e-5)
    np.testing.assert_allclose([scores.full, scores.empty], [ran.full, ran.empty], atol=1e-5)
    assert (abs(scores.score) > 1e-4).sum() >= 8


@pytest.mark.parametrize("family", QUICK, indirect=True)
def test_a_masks_gradient_is_that_of_explicit_edges(family):
    from interventions.circuits import kernels
    from interventions.circuits.task import Task

    model, explicit, sources = family
    options = dict.fromkeys(["objective", "steps", "lanes", "devices"])
    task = Task(model, *prompts(model), ablation="patch", precision="highest", **options)
    graph, dealt = task.wiring.graph, next(task.batches([0]))
    cut = np.random.default_rng(0).uniform(size=len(graph)).astype(np.float32)
    common, own = (task.weights, graph.spread(cut)), (dealt.batch, task.sources(dealt))
    ours = kernels.mask_gradient(task.setup, common, own)[1].sum(0)[graph.place]

    shares = torch.tensor(cut, requires_grad=True)
    share = dict(zip(iv.Circuit.of(model).edges, shares, strict=True))
    for pair, ids in enumerate(CLEAN):
        found, _ = explicit(ids, lambda s, r, x, to=sources[pair]: x + share[s, r] * (to[s] - x))
        logit_diff(pair)(found).backward()
    np.testing.assert_allclose(ours, shares.grad, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("family", ["gemma2"], indirect=True)
def test_means_keep_the_first_token_apart_and_answers_are_scored_whole(family):
    model, explicit, sources = family
    answers = [[5, 20, 21], [6]]
    circuit = random_circuit(model)
    ran = iv.run_circuit(model, *prompts(model, answers), circuit, ablation="mean")
    kept, ids = set(circuit.edges), CLEAN[0] + answers[0][:-1]
    means = {}
    for name in sources[0]:
        first = torch.stack([own[name][0] for own in sources]).mean(0)
        later = torch.cat([own[name][1:] for own in sources]).mean(0)
        means[name] = torch.stack([first, *[later] * (len(ids) - 1)])
    for name, is_cut in {"objective": lambda *e: e not in kept, "empty": lambda *e: True}.items():
        found = explicit_edges.with_cuts(explicit, ids, means, is_cut)[-3:]
        expected = found[range(3), answers[0]].sum() - found[0, FOILS[0][0]]
        np.testing.assert_allclose(ran[name][0], expected, atol=2e-5)
    scores = iv.score_edges(model, *prompts(model, answers), ablation="mean", integrate=2)
    np.testing.assert_allclose([scores.full, scores.empty], [ran.full, ran.empty], atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["bfloat16", "split", "strips"])
def test_other_ways_to_hold_the_weights_give_the_same_scores(how, llama_folder, llama, monkeypatch):
    recipe = iv.MaskRecipe(updates=2)

    def found(model):
        scores = iv.score_edges(model, *prompts(model), integrate=2)
        ran = iv.run_circuit(model, *prompts(model), random_circuit(model))
        losses = iv.score_edges(model, *prompts(model), method="mask", recipe=recipe).loss
        return np.concatenate([scores.score, ran.objective, losses])

    expected = found(llama)
    if how == "strips":
        jax.clear_caches()
        for name, value in {"_SMALLEST_IN_STRIPS": 1, "_STRIP": 1, "_FEWEST_ROWS": 4}.items():
            monkeypatch.setattr(strips, name, value)
    options = {"bfloat16": {"dtype": how}, "split": {"mesh": "2x2"}, "strips": {}}[how]
    # bfloat16 has 8 bits, and the largest of these numbers are about 1.
    atol = 0.05 if how == "bfloat16" else 1e-5
    np.testing.assert_allclose(found(convert.load(llama_folder, **options)), expected, atol=atol)


@pytest.mark.slow
def test_gpt2_has_the_reference_scores():
    reference = json.loads((DATA / "gpt2-edges.json").read_text())
    model = convert.load(decoders.released(decoders.GPT2))
    pairs = llm_jax.encode_pairs(model, [llm_jax.Pair(**x) for x in reference["pairs"]], bos=True)
    one = {"devices": jax.devices()[:1]}
    for key, method in {"eap": "eap", "eap_ig_5": "eap-ig"}.items():
        scores = iv.score_edges(model, *pairs, method=method, **one)
        assert scores.sizes["edge"] == 32_491
        np.testing.assert_allclose(scores.full, reference["clean_logit_diff"], atol=2e-3)
        ours, top = by_name(scores), reference[key]["top"]
        np.testing.assert_allclose([ours[s, r] for s, r, _ in top], [x[2] for x in top], atol=2e-3)
        sizes, expected = zip(*reference[key]["faithfulness"].items(), strict=True)
        options = {"sizes": list(map(int, sizes)), "signed": False, "random": 0, "in_sample": True}
        curve = iv.faithfulness(model, *pairs, scores, **options, **one)
        np.testing.assert_allclose(curve.faithfulness[0], expected, atol=2e-3)
    chosen = iv.Circuit.of(model, [x[:2] for x in reference["exact"]])
    ours = by_name(iv.score_edges(model, *pairs, method="exact", edges=chosen, **one))
    for sender, receiver, expected in reference["exact"]:
        assert ours[sender, receiver] == pytest.approx(expected, abs=2e-3)
