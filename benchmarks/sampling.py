"""Times a slice of the rhyme study's sampled grid against transformers' `generate` with hooks."""

import argparse
import itertools
import time
from typing import Any

import torch
import transformers
from timing import timed

import convert
import interventions as iv
import llm_jax
from experiments.rhyme import couplets
from experiments.rhyme.bench import MOST_TOKENS, TEMPERATURE

SMOL, SAMPLES = "HuggingFaceTB/SmolLM2-135M-Instruct", 20
POSITIONS = {"rhyme word": couplets.rhyme_word, "newline": couplets.newline}


@torch.inference_mode()
def with_hooks(
    model: Any, clean: llm_jax.Prompts, corrupt: llm_jax.Prompts, cells: list, **how: Any
) -> list[list[int]]:
    """Patches each cell's prefill and generates. Each donor is run once. Returns the tokens."""
    donors, written = {}, []
    for pair, layer, place in cells:
        if pair not in donors:
            ids = torch.tensor([corrupt.ids[pair]])
            donors[pair] = model.model(ids, output_hidden_states=True).hidden_states
        where = POSITIONS[place](clean)[pair]

        def patch(
            module: Any, inputs: tuple, donor: Any = donors[pair][layer], at: Any = where
        ) -> None:
            if inputs[0].shape[1] > 1:
                inputs[0][:, at] = donor[:, at]

        ids = torch.tensor([clean.ids[pair]])
        with model.model.layers[layer].register_forward_pre_hook(patch):
            out = model.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=MOST_TOKENS, **how
            )
        written += out[:, ids.shape[1] :].tolist()
    return written


def main() -> None:
    """Prints samples a second for each way, and checks that greedy runs agree."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--pairs", type=int, default=2)
    flags = parser.parse_args()
    model, pairs = convert.load(flags.model), couplets.read_pairs(limit=flags.pairs)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype="float32")
    clean, corrupt = (
        llm_jax.encode(model, [pair[side].prompt(pair.start) for pair in pairs]) for side in (0, 1)
    )
    layers = range(0, model.config.layers, max(model.config.layers // 7, 1))[:7]
    cells = list(itertools.product(range(len(pairs)), layers, POSITIONS))
    edit = iv.patch("resid_pre", donor=corrupt, layer=iv.each(layers), position=iv.each(POSITIONS))
    pieces = map(model.vocabulary.piece, range(model.config.vocab))
    ends = [*model.vocabulary.stop_tokens, *(n for n, piece in enumerate(pieces) if "\n" in piece)]

    def ours(**how: Any) -> Any:
        return llm_jax.generate(model, clean, edit, max_tokens=MOST_TOKENS, stop="\n", **how)

    greedy = ours().tokens.values.reshape(len(cells), -1)
    expected = with_hooks(theirs, clean, corrupt, cells[::4], do_sample=False, eos_token_id=ends)
    same = sum(
        row[row >= 0].tolist() == other for row, other in zip(greedy[::4], expected, strict=True)
    )
    print(f"Greedy lines agree in {same} of {len(expected)} cells.")

    _, seconds, compiling = timed(lambda: ours(temperature=TEMPERATURE, samples=SAMPLES))
    rate = len(cells) * SAMPLES / seconds
    print(
        f"scanlens: {rate:.1f} samples a second in {len(cells)} cells; compiling {compiling:.1f} s"
    )
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0}
    ways = {
        "20 a call, stopping at the newline": {
            "num_return_sequences": SAMPLES,
            "eos_token_id": ends,
        },
        "one a call, stopping at the newline": {"eos_token_id": ends},
        "one a call, as published": {},
    }
    for name, how in ways.items():
        torch.manual_seed(0)
        start = time.perf_counter()
        count = len(with_hooks(theirs, clean, corrupt, cells, **sampling, **how))
        slower = count / (time.perf_counter() - start)
        print(f"transformers, {name}: {slower:.2f} ({rate / slower:.1f}x)")


if __name__ == "__main__":
    main()
