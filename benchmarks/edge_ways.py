"""One way to score GPT-2's edges, in a process of its own. `edges.py` runs it.

It imports only what that way needs, since auto-circuit needs an environment of its own.

    python edge_ways.py WAY PAIRS.json POINTS OUT.json
"""

import itertools
import json
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = "openai-community/gpt2"
Pairs = list[dict[str, Any]]
# Given pairs, returns the mean score of each edge into the logits, from the first sender on.
Way = Callable[[Pairs], list[float]]


def by_length(pairs: Pairs) -> list[Pairs]:
    """Groups pairs that have one length and first differ at one position, so none is padded."""

    def shape(pair: dict[str, Any]) -> tuple[int, int]:
        same = [a == b for a, b in zip(pair["clean"], pair["corrupt"], strict=True)]
        return len(same), same.index(False)

    return [list(group) for _, group in itertools.groupby(sorted(pairs, key=shape), shape)]


def scanlens(points: int) -> Way:
    """Returns `iv.score_edges`."""
    import interventions as iv

    iv.use_cpu_cores()
    import convert
    import llm_jax

    model = convert.load(MODEL)

    def score(pairs: Pairs) -> list[float]:
        given = [llm_jax.Pair(x["clean"], x["corrupt"], [x["answer"]], [x["foil"]]) for x in pairs]
        scores = iv.score_edges(model, *llm_jax.encode_pairs(model, given), integrate=points)
        return scores.score[scores.receiver == "logits"].values.tolist()

    return score


def pytorch(points: int, onednn: bool = False) -> Way:
    """Returns batched PyTorch, written by hand."""
    import torch_edges

    model = torch_edges.SplitGpt2(MODEL, onednn)

    def score(pairs: Pairs) -> list[float]:
        total = sum(model.scores(group, points)[-1] for group in by_length(pairs))
        return (total / len(pairs)).tolist()

    return score


def transformer_lens(points: int) -> Way:
    """Returns TransformerLens's EAP. It takes its gradient on the corrupt run, so those swap."""
    import torch
    from transformer_lens.model_bridge import TransformerBridge
    from transformer_lens.tools.analysis import EdgeAttributionConfig, attribution_patch

    model = TransformerBridge.boot_transformers(MODEL, device="cpu").eval()
    config = EdgeAttributionConfig(granularity="edge", ig_steps=points)

    def score(pairs: Pairs) -> list[float]:
        totals: dict[tuple[Any, ...], float] = {}
        for pair in pairs:
            prompts = (torch.tensor([pair[name]]) for name in ("corrupt", "clean"))

            def metric(logits: Any, pair: Any = pair) -> Any:
                return logits[0, -1, pair["answer"]] - logits[0, -1, pair["foil"]]

            found = attribution_patch(model, *prompts, metric, config).edge_scores
            for (sender, receiver), value in found.items():
                if receiver.kind == "logits":
                    layer = -1 if sender.layer is None else sender.layer
                    key = layer, sender.head is None, sender.head or 0
                    totals[key] = totals.get(key, 0.0) + value / len(pairs)
        return [totals[key] for key in sorted(totals)]

    return score


def auto_circuit(points: int) -> Way:
    """Returns auto-circuit's mask gradients, with its cache of the tokens that a pair shares.

    That cache is right only for one batch of one length, so each such group is a call of its own.
    With several points it interpolates the masks, and not the embedding: as much work as EAP-IG.
    """
    import torch
    from auto_circuit.data import load_datasets_from_json
    from auto_circuit.prune_algos.mask_gradient import mask_gradient_prune_scores
    from auto_circuit.utils.graph_utils import patchable_model
    from transformer_lens import HookedTransformer, loading_from_pretrained

    # Its table has GPT-2 under the name that the hub has since moved.
    loading_from_pretrained.OFFICIAL_MODEL_NAMES.append(MODEL)
    cpu, plain = torch.device("cpu"), HookedTransformer.from_pretrained(MODEL, device="cpu")
    for flag in ("use_attn_result", "use_attn_in", "use_split_qkv_input", "use_hook_mlp_in"):
        setattr(plain.cfg, flag, True)
    plain.eval().requires_grad_(False)
    model = patchable_model(plain, True, "last_seq", separate_qkv=True, device=cpu)
    how = {"mask_val": 0.0} if points == 1 else {"integrated_grad_samples": points - 1}
    decode = plain.tokenizer.decode

    def of_group(group: Pairs, path: Path) -> Any:
        prompts = [
            {name: decode(x[name][1:]) for name in ("clean", "corrupt")}
            | {"answers": [decode(x["answer"])], "wrong_answers": [decode(x["foil"])]}
            for x in group
        ]
        path.write_text(json.dumps({"prompts": prompts}))
        sizes = {"batch_size": len(group), "train_test_size": (len(group), 0)}
        loader = load_datasets_from_json(plain, path, cpu, tail_divergence=True, **sizes)[0]
        model.kv_caches = {len(group): loader.kv_cache}
        model.zero_grad()
        found = mask_gradient_prune_scores(model, loader, None, "logit", "avg_diff", **how)
        return -found["blocks.11.hook_resid_post"] * len(group) / points

    def score(pairs: Pairs) -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            total = sum(of_group(group, Path(folder, "pairs.json")) for group in by_length(pairs))
        return (total / len(pairs)).ravel().tolist()

    return score


WAYS: dict[str, Callable[[int], Way]] = {
    "scanlens": scanlens,
    "PyTorch, batched": pytorch,
    "The same, with oneDNN's products": lambda points: pytorch(points, onednn=True),
    "auto-circuit": auto_circuit,
    "TransformerLens": transformer_lens,
}

if __name__ == "__main__":
    name, source, points, out = sys.argv[1:]
    way, pairs, seconds = WAYS[name](int(points)), json.loads(Path(source).read_text()), []
    # Only a compiled way is quicker the second time.
    for _ in range(2 if name == "scanlens" else 1):
        start = time.perf_counter()
        scores = way(pairs)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    Path(out).write_text(json.dumps({"scores": scores, "seconds": seconds, "peak": peak}))
