"""Times patching grids of a decoder in scanlens, PyTorch and other tools, side by side, on the CPU.

Run it on an idle machine with `make benchmark`. TransformerLens and nnsight get rows if they are
installed: `pip install '.[peers]'`.
"""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import itertools
import os
from collections.abc import Callable
from typing import Literal, get_args

import jax
import numpy as np
import onednn
import torch_patching
import tyro
from timing import timed

import convert
import interventions as iv
import llm_jax
from llm_jax import Pair

Grid = Literal["first-token", "unseen", "reference", "mixed", "heads"]
_NAMES = ("John", "Mary", "Tom", "Anna", "James", "Sarah")
_TEMPLATES = (
    "When {} and {} went to the shops, {} gave the bag to",
    "{} met {}, and {} gave a drink to",
    "After {} and {} had finished a long day at the office, {} handed the keys to",
    "Then {} and {} had lunch. {} passed the salt to",
)
# Model-written, and not used for tuning. Each prompt's first token is replaced by the second field.
_UNSEEN = (
    ("Paris is the capital city of", "Rome", " France", " Italy"),
    ("Water is what most people like to have in their glass when they", "Food", " drink", " eat"),
    (
        "Summer had come at last, and on the first morning that she stepped outside the air felt",
        "Winter",
        " warm",
        " cold",
    ),
    (
        "He picked up the parcel from the post office, walked home through the rain, and then "
        "could not find the key, so the fault was clearly",
        "She",
        " his",
        " hers",
    ),
)


@dataclasses.dataclass(frozen=True)
class Options:
    """What to time."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Llama."""
    grids: tuple[Grid, ...] = get_args(Grid)
    repeats: int = 3
    """Rounds, of which the best counts. Other tools, and PyTorch on 32 pairs, run once."""


def pairs_of(grid: Grid) -> list[Pair]:
    """Returns indirect-object prompts. The reference pair differs in its tenth token of 14."""
    names = itertools.cycle(itertools.permutations(_NAMES, 2))
    pairs = [
        Pair(template.format(a, b, a), template.format(a, b, b), f" {b}", f" {a}")
        for template, (a, b) in zip(_TEMPLATES * 8, names, strict=False)
    ]
    if grid == "unseen":
        return [
            Pair(text, f"{word} {text.split(' ', 1)[1]}", *ends) for text, word, *ends in _UNSEEN
        ]
    if grid == "first-token":
        return [pairs[0]._replace(corrupt=pairs[0].corrupt.replace("When", "After"))]
    return pairs if grid == "mixed" else pairs[:1]


def compare(model: llm_jax.Decoder, grid: Grid, repeats: int) -> None:
    """Prints one table."""
    pairs, site = pairs_of(grid), "z" if grid == "heads" else "resid_pre"
    folder = str(model.vocabulary.folder)

    def ours() -> list[np.ndarray]:
        cells = llm_jax.patch(model, pairs, site).logit_diff
        return [pair.dropna(cells.dims[-1]).values for pair in cells]

    def over_pairs(way: Callable[[Pair], np.ndarray]) -> Callable[[], list[np.ndarray]]:
        return lambda: list(map(way, pairs))

    by_hand = over_pairs(functools.partial(torch_patching.ByHand(folder), site=site))
    contenders = {"scanlens": (ours, max(repeats, 2))}
    contenders["PyTorch, batched from the patched block"] = (
        by_hand,
        1 if grid == "mixed" else repeats,
    )
    onednn.use_in((tuned := torch_patching.ByHand(folder)).model)
    with_onednn = over_pairs(functools.partial(tuned, site=site))
    contenders["The same, with oneDNN's products"] = with_onednn, 1 if grid == "mixed" else repeats
    for name, (package, way) in torch_patching.PEERS.items():
        if grid in ("first-token", "reference") and importlib.util.find_spec(package):
            contenders[f"{name} {importlib.metadata.version(package)}"] = over_pairs(way(folder)), 1

    compiling, found, times = 0.0, {}, dict.fromkeys(contenders, np.inf)
    for turn, (name, (work, rounds)) in itertools.product(range(repeats + 1), contenders.items()):
        if turn < rounds:
            found[name], running, extra = timed(work)
            times[name], compiling = min(times[name], running), compiling + extra

    cells = {name: np.concatenate(grids, axis=None) for name, grids in found.items()}
    print(f"\n{grid}: {len(cells['scanlens']):,} cells of {site}, float32\n")
    print("| Way | Seconds | Against scanlens | Largest difference |\n|---|---|---|---|")
    for name, taken in times.items():
        gap = np.abs(cells[name] - cells["scanlens"]).max()
        print(f"| {name} | {taken:.2f} | {taken / times['scanlens']:.2f}x | {gap:.0e} |")
    print(f"\nCompiling, not counted above: {compiling:.1f} s.", flush=True)


if __name__ == "__main__":
    options = tyro.cli(Options)
    jax.config.update("jax_platforms", "cpu")
    iv.use_cpu_cores()
    versions = (f"{n} {importlib.metadata.version(n)}" for n in ("jax", "torch", "transformers"))
    print(f"{os.cpu_count()} cores, {', '.join(versions)}")
    decoder = convert.load(options.model)
    for chosen in options.grids:
        compare(decoder, chosen, options.repeats)
