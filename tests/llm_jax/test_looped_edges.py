"""The edges of looped decoders and of experts, against PyTorch in which every edge is explicit."""

import json
import re

import jax
import numpy as np
import pytest

import analysis
import convert
import interventions as iv
import llm_jax
from tests.decoders import random_ids, write_checkpoint

torch = pytest.importorskip("torch")
turns = pytest.importorskip("tests.turns")

(CLEAN,) = random_ids(5)
CORRUPT = [*CLEAN[:2], 9, *CLEAN[3:]]
ONE = {"devices": jax.devices()[:1]}
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 2}
CASES = {
    "hrm-text": {"num_hidden_layers": 1},
    "ouro": SMALL | {"total_ut_steps": 2, "early_exit_threshold": 0.5},
    "llama3": SMALL | {"num_hidden_layers": 3},
    "qwen3-moe": SMALL | {"num_hidden_layers": 2},
}
STEP_SIZE = 0.5


class Explicit:
    """Every receiver adds up its own input. `edge(sender, receiver, live)` is what one carries."""

    def __init__(self, folder):
        self.model = turns.load(folder)
        self.kind = json.loads((folder / "config.json").read_text())["model_type"]
        self.body = self.model.model

    def __call__(self, ids, edge):
        """Returns the logit difference, and every sender's output."""
        self.sent, self.edge, body = {}, edge, self.body
        self.sent["embed"] = body.embed_tokens(torch.tensor(ids)) * getattr(
            body, "embedding_scale", 1
        )
        self.turns = body.rotary_emb(self.sent["embed"], torch.arange(len(ids))[None])
        self.mask = torch.full((1, 1, len(ids), len(ids)), -1e9).triu(1) * (self.kind != "hrm_text")
        logits = self.model.lm_head(getattr(self, self.kind)())[-1]
        return logits[5] - logits[6], self.sent

    def read(self, sender, receiver):
        return self.edge(sender, receiver, self.sent[sender])

    def stack(self, blocks, prefix, entering, leaving):
        """Returns what the receiver `leaving` gets from the input, and from all the parts."""
        done = []

        def parts_for(receiver):
            return sum(after(sum(self.read(n, receiver) for n in own)) for own, after in done)

        def input_of(receiver):
            return (self.read(entering, receiver) + parts_for(receiver))[None]

        for layer, block in blocks:
            heads = [f"{prefix}a{layer}.h{head}" for head in range(2)]
            for head, name in enumerate(heads):
                x = {kind: block.input_layernorm(input_of(f"{name}.{kind}")) for kind in "qkv"}
                attention = block.self_attn
                hooks = [
                    getattr(attention, f"{kind}_proj").register_forward_pre_hook(
                        lambda *_, y=x[kind]: y
                    )
                    for kind in "kv"
                ]
                own = torch.arange(16) // 8 == head
                hooks.append(
                    attention.o_proj.register_forward_pre_hook(lambda _, z, m=own: z[0] * m)
                )
                found = attention(x["q"], position_embeddings=self.turns, attention_mask=self.mask)
                self.sent[name] = found[0][0]
                for hook in hooks:
                    hook.remove()
            done.append((heads, getattr(block, "input_layernorm_2", lambda x: x)))
            name = f"{prefix}m{layer}"
            added = block.mlp(block.post_attention_layernorm(input_of(name)))[0]
            self.sent[name] = getattr(block, "post_attention_layernorm_2", lambda x: x)(added)
            done.append(([name], lambda x: x))
        return self.read(entering, leaving), parts_for(leaving)

    def qwen3_moe(self):
        return self.body.norm(sum(self.stack(enumerate(self.body.layers), "", "embed", "logits")))

    def llama(self):
        first, middle, last = ([pair] for pair in enumerate(self.body.layers))
        self.sent["before"] = sum(self.stack(first, "", "embed", "before"))
        for loop, entering in enumerate(["before", "l0.state"]):
            x, parts = self.stack(middle, f"l{loop}.", entering, f"l{loop}.state")
            self.sent[f"l{loop}.state"] = x + STEP_SIZE * parts
        self.sent["after"] = sum(self.stack(last, "", "l1.state", "after"))
        return self.body.norm(self.read("after", "logits"))

    def ouro(self):
        for loop, entering in enumerate(["embed", "l0.state"]):
            found = self.stack(enumerate(self.body.layers), f"l{loop}.", entering, f"l{loop}.state")
            self.sent[f"l{loop}.state"] = self.body.norm(sum(found))
        first, second = (self.read(f"l{loop}.state", "logits") for loop in range(2))
        return torch.where(self.body.early_exit_gate(first) >= 0, first, second)

    def hrm_text(self):
        high, low, body = "embed", None, self.body

        def update(module, prefix, state):
            if low is None:
                entering, edge = "embed", self.edge
                self.edge = lambda s, r, x: edge(s, r, x) + body.z_L_init * (s == "embed")
            else:
                entering, edge = f"{prefix}input", self.edge
                self.sent[entering] = self.read(high, entering) + self.read(low, entering)
            found = self.stack(enumerate(module.layers), prefix, entering, state)
            self.sent[state], self.edge = module.final_norm(sum(found)), edge
            return state

        for loop in ("l0", "l1"):
            for cycle in ("c0", "c1"):
                low = update(body.L_module, f"{loop}.{cycle}.L.", f"{loop}.{cycle}.z_L")
            high = update(body.H_module, f"{loop}.H.", f"{loop}.z_H")
        return self.read(high, "logits")


@pytest.fixture(scope="module", params=[pytest.param(n, marks=pytest.mark.slow) for n in CASES])
def case(request, tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("edges"), request.param, **CASES[request.param]
    )
    model, explicit = convert.load(folder), Explicit(folder)
    if request.param == "llama3":
        model = llm_jax.looped(model, [1], step_size=STEP_SIZE)
    pair = [llm_jax.encode(model, [ids], answer=[[5]], foil=[[6]]) for ids in (CLEAN, CORRUPT)]
    return model, pair, explicit, explicit(CORRUPT, lambda sender, receiver, x: x)[1]


def test_circuits_run_as_with_explicit_edges(case):
    model, pair, explicit, sources = case
    whole = iv.Circuit.of(model)
    order = np.random.default_rng(0).permutation(len(whole))
    # Some of the few edges between states carry everything, so those all stay.
    is_part = np.array([bool(re.search(r"[hm]\d", " ".join(edge))) for edge in whole.edges])
    order = order[np.argsort(is_part[order], kind="stable")]
    circuits = [whole, ~whole, whole.first(order, int(0.85 * len(whole)))]
    ran = iv.run_circuit(model, *pair, circuits, **ONE).objective.values.ravel()
    np.testing.assert_allclose(ran[:2], [iv.sweep(model, x).logit_diff[0] for x in pair], atol=2e-5)
    kept = set(circuits[2].edges)
    expected = explicit(CLEAN, lambda s, r, x: x if (s, r) in kept else sources[s])[0]
    np.testing.assert_allclose(ran[2], expected, atol=2e-5)
    assert min(abs(ran[2] - ran[:2])) > 1e-3


def test_scores_are_the_gradients_and_the_effects_of_explicit_edges(case):
    model, pair, explicit, sources = case
    scores, shares = iv.score_edges(model, *pair, method="eap", **ONE), {}

    def by_share(sender, receiver, x):
        share = shares.setdefault((sender, receiver), torch.zeros((), requires_grad=True))
        return x + share * (sources[sender] - x)

    full = explicit(CLEAN, by_share)[0]
    full.backward()
    edges = list(zip(scores.sender.values, scores.receiver.values, strict=True))
    assert set(edges) == shares.keys()
    # Behind Ouro's norm, a head's change is taken after it, so only the others are comparable.
    same = [n for n, edge in enumerate(edges) if explicit.kind != "ouro" or ".h" not in edge[0]]
    expected = [shares[edges[n]].grad for n in same]
    np.testing.assert_allclose(scores.score[same], expected, atol=1e-4, rtol=1e-4)

    chosen = iv.Circuit.of(model, [edges[n] for n in np.argsort(-abs(scores.score.values))[:12]])
    exact = iv.score_edges(model, *pair, method="exact", edges=chosen, **ONE)
    for edge, score in zip(chosen.edges, exact.score.values, strict=True):
        found = explicit(CLEAN, lambda s, r, x, edge=edge: sources[s] if (s, r) == edge else x)[0]
        np.testing.assert_allclose(score, (found - full).detach(), atol=2e-5)
    assert "<svg" in analysis.draw_circuit(scores, 10)._repr_html_()


def test_a_masks_gradient_reaches_every_loop_and_means_can_stand_in(case):
    from interventions.circuits.wiring import wiring_of

    model, pair, explicit, sources = case
    wiring = wiring_of(model)
    graph, layout = wiring.graph, wiring.layout(*(x.arrays(8) for x in pair))
    rows = jax.tree.map(lambda x: x[None], layout.row(0))
    shares = np.random.default_rng(1).uniform(0, 0.3, len(graph)).astype("f")

    @jax.jit
    @jax.grad
    def gradient(cut):
        logits = wiring.read(
            model, wiring.run(model, rows, wiring.sources(model, rows, None), cut)[0, 0]
        )
        return logits.logits[0, 5] - logits.logits[0, 6]

    theirs = torch.tensor(shares, requires_grad=True)
    by_edge = dict(zip(zip(*graph.names(), strict=True), theirs, strict=True))
    explicit(CLEAN, lambda s, r, x: x + by_edge[s, r] * (sources[s] - x))[0].backward()
    np.testing.assert_allclose(gradient(graph.spread(shares))[graph.place], theirs.grad, atol=1e-4)

    ran = iv.run_circuit(
        model, pair[0] + pair[1], None, iv.Circuit.of(model), ablation="mean", **ONE
    )
    np.testing.assert_allclose(ran.objective, ran.full, atol=2e-5)
    np.testing.assert_allclose(*ran.empty, atol=1e-5)
