"""Times a looped model's grid against PyTorch, and a mixture of experts against a dense model.

The weights are random. It runs on whatever JAX finds, at larger sizes on an accelerator.
"""

import contextlib
import dataclasses
import os
from typing import Any, Literal

import jax
import numpy as np
import onednn
import torch
import transformers
import tyro
from shapes import SHAPES
from timing import timed

import interventions as iv
import llm_jax
from convert import decoder_config, decoder_table
from convert.torch_ouro import Ouro
from convert.transformers_reference import blocks_of

Job = Literal["ouro", "hrm-text", "experts"]
_ON_A_CPU = {
    "ouro": SHAPES["Ouro-1.4B"] | {"num_hidden_layers": 6, "hidden_size": 768, "head_dim": 64},
    "hrm-text": SHAPES["HRM-Text-1B"]
    | {"num_hidden_layers": 3, "hidden_size": 768, "head_dim": 64},
    "experts": SHAPES["Qwen3-30B-A3B"] | {"num_hidden_layers": 3},
}
_NARROWER = {"intermediate_size": 2048, "num_attention_heads": 12, "num_key_value_heads": 12}
_ON_A_CPU |= {name: _ON_A_CPU[name] | _NARROWER for name in ("ouro", "hrm-text")}
_ON_AN_ACCELERATOR = {
    "ouro": SHAPES["Ouro-1.4B"],
    "hrm-text": SHAPES["HRM-Text-1B"],
    "experts": SHAPES["Qwen3-30B-A3B"] | {"num_hidden_layers": 12},
}


@dataclasses.dataclass(frozen=True)
class Options:
    """What to time."""

    jobs: tuple[Job, ...] = ("ouro", "hrm-text", "experts")
    tokens: int = 20
    """In a prompt. The two of a pair differ in their first."""
    pairs: int = 48
    """For the experts. A looped model takes one."""
    repeats: int = 2


def random_decoder(values: dict[str, Any], dtype: str) -> llm_jax.Decoder:
    """Returns an untrained decoder with these keys in its config.json."""
    config = decoder_config.parse(values, "the benchmark", dtype)
    like = {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in config.shapes().items()}
    return llm_jax.Decoder(config, like).untrained(0)


def pairs_of(count: int, tokens: int) -> list[llm_jax.Pair]:
    """Returns random prompts that differ in their first token."""
    ids = np.random.default_rng(1).integers(1000, 30_000, (count, tokens + 1)).tolist()
    return [llm_jax.Pair(row[1:], [row[0], *row[2:]], [5], [6]) for row in ids]


def in_torch(values: dict[str, Any], model: llm_jax.Decoder, place: str) -> Any:
    """Returns the same weights in transformers, or for Ouro in our PyTorch version."""
    with torch.device(place):
        if values["model_type"] == "ouro":
            theirs: Any = Ouro(values)
        else:
            config = transformers.AutoConfig.for_model(**values)
            theirs = transformers.AutoModelForCausalLM.from_config(config)
    state = theirs.to(getattr(torch, model.config.dtype)).eval().state_dict()
    for tensor in decoder_table.table(model.config, state):
        state[tensor.name].copy_(torch.from_dlpack(model.weights[tensor.holds[0]][tensor.index]))
    return theirs


@torch.inference_mode()
def with_hooks(model: Any, pair: llm_jax.Pair, place: str) -> np.ndarray:
    """The positions of each turn of a block are one batch, which runs the whole model."""
    clean, corrupt = (torch.tensor([ids], device=place) for ids in pair[:2])
    mask, seen, donors = torch.eye(clean.shape[1], dtype=bool, device=place)[..., None], [], []

    def run(ids: torch.Tensor, target: int | None) -> torch.Tensor:
        def hook(_: Any, given: Any) -> Any:
            seen.append(given[0] if target is None else None)
            if len(seen) - 1 == target:
                return torch.where(mask, donors[target], given[0]), *given[1:]

        seen.clear()
        with contextlib.ExitStack() as hooks:
            for block in blocks_of(model):
                hooks.enter_context(block.register_forward_pre_hook(hook))
            more = {"token_type_ids": torch.ones_like(ids), "use_cache": False, "logits_to_keep": 1}
            logits = model(input_ids=ids, **more).logits[:, 0].float()
        return logits[:, 5] - logits[:, 6]

    run(clean, None)
    donors += seen
    batch = corrupt.expand(len(mask), -1)
    return torch.stack([run(batch, turn) for turn in range(len(donors))]).cpu().numpy()


def loops(values: dict[str, Any], dtype: str, place: str, options: Options) -> None:
    """Prints the times of a grid over loops, layers and positions."""
    model, (pair,) = random_decoder(values, dtype), pairs_of(1, options.tokens)
    clean, corrupt = llm_jax.encode_pairs(model, [pair])
    sites = [name for name in model.sites if name.endswith("resid_pre")]
    every = [dict.fromkeys((*model.sites[site].loops, "position"), iv.each) for site in sites]
    edits = [iv.patch(site, donor=clean, **own) for site, own in zip(sites, every, strict=True)]
    theirs = in_torch(values, model, place)
    ways = {"scanlens": lambda: iv.sweep(model, corrupt, edits).logit_diff.values}
    ways["PyTorch, batched hooks"] = lambda: with_hooks(theirs, pair, place)
    if place == "cpu":
        onednn.use_in(tuned := in_torch(values, model, place))
        ways["The same, with oneDNN's products"] = lambda: with_hooks(tuned, pair, place)
    found = best_of(ways, options.repeats)
    cells = {name: np.sort(own[0], axis=None) for name, own in found.items()}
    print(f"\n{model.config.features.title}: {len(cells['scanlens']):,} cells, {dtype}\n")
    print(
        "| Way | Seconds | Against scanlens | Compiling | Largest difference |\n" + "|---" * 5 + "|"
    )
    for name, (_, taken, compiling) in found.items():
        gap, ratio = abs(cells[name] - cells["scanlens"]).max(), taken / found["scanlens"][1]
        print(f"| {name} | {taken:.2f} | {ratio:.2f}x | {compiling:.1f} | {gap:.0e} |", flush=True)


def experts(values: dict[str, Any], dtype: str, options: Options) -> None:
    """Prints the times of one grid with 8 of 128 experts, and with one MLP as large as 8."""
    neurons = values["num_experts_per_tok"] * values["moe_intermediate_size"]
    dense = values | {"model_type": "qwen3", "intermediate_size": neurons}
    pairs = pairs_of(options.pairs, options.tokens)
    ways = {
        name: lambda model=random_decoder(own, dtype): llm_jax.patch(model, pairs).logit_diff.values  # noqa: B008
        for name, own in (("Dense", dense), ("8 of 128 experts", values))
    }
    found = best_of(ways, options.repeats)
    print(f"\nExperts: {found['Dense'][0].size:,} cells, {dtype}\n")
    print("| Model | Seconds | Against dense | Compiling |\n|---|---|---|---|")
    for name, (_, taken, compiling) in found.items():
        print(
            f"| {name} | {taken:.2f} | {taken / found['Dense'][1]:.2f}x | {compiling:.1f} |",
            flush=True,
        )


def best_of(ways: dict[str, Any], repeats: int) -> dict[str, tuple[Any, float, float]]:
    """Runs the ways in turn. Returns each one's values, best time, and time spent compiling."""
    runs = [{name: timed(way) for name, way in ways.items()} for _ in range(repeats)]
    return {n: (x[0], min(run[n][1] for run in runs), x[2]) for n, x in runs[0].items()}


if __name__ == "__main__":
    chosen = tyro.cli(Options)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    iv.use_cpu_cores()
    on_cpu = jax.default_backend() == "cpu"
    kind, where = ("float32", "cpu") if on_cpu else ("bfloat16", "cuda")
    for job in chosen.jobs:
        keys = (_ON_A_CPU if on_cpu else _ON_AN_ACCELERATOR)[job] | {"vocab_size": 32_000}
        experts(keys, kind, chosen) if job == "experts" else loops(keys, kind, where, chosen)
