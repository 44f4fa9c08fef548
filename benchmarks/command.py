"""Times the whole of `scanlens patch` against a PyTorch script, in turns and in new processes.

Run it on an idle machine. The pairs differ in their first token, so no row shares a prefix with
its baseline, and none of them was used to tune scanlens. They are model-written.
"""

import collections
import compileall
import dataclasses
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import tyro
import xarray as xr

_PACKAGES = ("analysis", "convert", "experiments", "hrm_jax", "interventions", "llm_jax")
_SCANLENS = "import sys; from experiments.cli import main; sys.exit(main())"
_LARGEST_DIFFERENCE = 1e-3
# A sentence, the clean and the corrupt word that start it, and the answer and the foil.
_SENTENCES = (
    ("{} are loyal pets, and when a stranger comes near they start to", "Dogs Cats bark run"),
    ("{} is the season in which the weather in Canada is usually very", "Winter Summer cold hot"),
    ("{} had left the keys on the table, so the waiter ran after", "He She him her"),
    (
        "{} is a metal that jewellers prize, and its colour is best called",
        "Gold Silver yellow white",
    ),
    (
        "{} is a country whose people, at home and at work, mostly speak",
        "China India Chinese Hindi",
    ),
    ("{} plus three, as any child in the first grade knows, makes", "Two Four five seven"),
    ("{} old wooden box that we found in the attic last week", "This These is are"),
    ("{} is the day of the week that always comes just before", "Monday Friday Tuesday Saturday"),
)


@dataclasses.dataclass(frozen=True)
class Options:
    """What to time."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Llama."""
    pairs: tuple[int, ...] = (1, 8)
    """How many pairs each table has, up to 8."""
    repeats: int = 3
    """Rounds, of which the median counts."""


def write_pairs(path: Path, count: int) -> None:
    """Writes the first pairs as JSON lines."""
    rows = []
    for sentence, words in _SENTENCES[:count]:
        clean, corrupt, answer, foil = words.split()
        prompts = {"clean": sentence.format(clean), "corrupt": sentence.format(corrupt)}
        rows.append(json.dumps(prompts | {"answer": f" {answer}", "foil": f" {foil}"}))
    path.write_text("\n".join(rows) + "\n", encoding="utf-8")


def timed(*arguments: object, **variables: str) -> tuple[float, str]:
    """Returns the seconds that a new Python process took, and what it printed."""
    start = time.perf_counter()
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, done.stdout


def compare(model: str, count: int, repeats: int, scratch: Path) -> None:
    """Prints one table."""
    write_pairs(data := scratch / "pairs.jsonl", count)
    # The hub's cache stays where it is, while that of scanlens starts empty for each round.
    hub_home = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "huggingface"
    caches = {"HF_HOME": os.environ.get("HF_HOME", str(hub_home))}
    seconds: dict[str, list[float]] = collections.defaultdict(list)
    for turn in range(repeats):
        caches["XDG_CACHE_HOME"] = str(scratch / f"cache-{turn}")
        for way in ("first", "later"):
            out = scratch / f"{way}-{turn}"
            flags = ("--model", model, "--data", data, "--out", out)
            seconds[way].append(timed("-c", _SCANLENS, "patch", *flags, **caches)[0])
        for kernels in ("default", "onednn"):
            script = Path(__file__).with_name("torch_script.py")
            taken, printed = timed(script, model, data, kernels)
            theirs = json.loads(printed)
            seconds[f"{kernels} script"].append(taken)
            seconds[f"{kernels} sweep"].append(theirs["seconds"])

    ours = xr.load_dataset(out / "results.nc").logit_diff
    grids = [pair.dropna("position").values for pair in ours]
    gap = max(np.abs(a - b).max() for a, b in zip(grids, theirs["grids"], strict=True))
    if not gap < _LARGEST_DIFFERENCE:
        sys.exit(f"The grids differ by {gap:.1e}.")
    names = {
        "later": "`scanlens patch`",
        "first": "`scanlens patch`, the first time, with nothing compiled",
        "default script": "The PyTorch script, with its imports and loading",
        "default sweep": "Its sweep alone",
        "onednn script": "The script with oneDNN's products",
        "onednn sweep": "Its sweep alone",
    }
    cells, later = sum(grid.size for grid in grids), statistics.median(seconds["later"])
    print(f"\nPairs: {count}. Cells: {cells:,}. Largest difference: {gap:.0e}.\n")
    print("| Way | Seconds | Range | Against the command |\n|---|---|---|---|")
    for way, name in names.items():
        median = statistics.median(seconds[way])
        spread = f"{min(seconds[way]):.1f} to {max(seconds[way]):.1f}"
        print(f"| {name} | {median:.1f} | {spread} | {median / later:.2f}x |", flush=True)


def main(options: Options) -> None:
    """Prints a table for each number of pairs."""
    # An install has its bytecode, as PyTorch does, and a checkout may not.
    for name in _PACKAGES:
        compileall.compile_dir(Path(importlib.util.find_spec(name).origin).parent, quiet=1)
    # Neither side is to pay for the download.
    timed("-c", "import sys, convert; convert.sources.locate(sys.argv[1])", options.model)
    for count in options.pairs:
        with tempfile.TemporaryDirectory() as scratch:
            compare(options.model, count, options.repeats, Path(scratch))


if __name__ == "__main__":
    main(tyro.cli(Options))
