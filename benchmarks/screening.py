"""Screens a grid of GPT-2's neurons by position, and compares that with running all of it."""

import dataclasses

import jax
import numpy as np
import tyro
from timing import timed

import convert
import interventions as iv
import llm_jax
from experiments.ioi import paper, sentences

_WANTED = 50


@dataclasses.dataclass(frozen=True)
class Options:
    """The size of the grid."""

    pairs: int = 4
    neurons: int = 256
    """The first so many of each layer."""
    positions: int = 5
    """From the end."""


if __name__ == "__main__":
    options = tyro.cli(Options)
    jax.config.update("jax_platforms", "cpu")
    iv.use_cpu_cores()
    model = convert.load(paper.MODEL)
    encode = model.vocabulary.tokenizer.encode
    drawn = sentences.draw(options.pairs, "held out", 1, lambda word: len(encode(word)) == 1)
    clean, corrupt = llm_jax.encode_pairs(model, [one.pair("swap") for one in drawn], bos=True)
    where = {"neuron": range(options.neurons), "position": range(-options.positions, 0)}
    edit = iv.patch(
        "mlp_post", donor=corrupt, layer=iv.each, **{n: iv.each(x) for n, x in where.items()}
    )

    screened, *screening = timed(lambda: iv.screen(model, clean, edit))
    full, *running = timed(lambda: iv.sweep(model, clean, edit))
    sizes = abs((full.logit_diff - full.baseline_logit_diff).mean("example"))
    is_top = (screened.run == "top").transpose(*sizes.dims).values.ravel()
    sizes = sizes.values.ravel()
    found = is_top[np.argsort(-sizes)[:_WANTED]].sum()
    print(f"{len(sizes):,} cells, {options.pairs} pairs: found {found} of the top {_WANTED}.")
    for name, (warm, compiling) in {"Screening": screening, "The full grid": running}.items():
        print(f"{name}: {warm:.1f} s, and {compiling:.1f} s compiling.")
    large = (sizes[~is_top] >= screened.threshold.item()).sum()
    print(f"Large cells missed: {large}; the sample allowed {screened.missed_cells_at_most:.0f}.")
    print(f"Effect missed: {sizes[~is_top].sum():.2f}; estimated, {screened.missed_effect:.2f}.")
