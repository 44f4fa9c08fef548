"""Times the scoring of GPT-2's 32,491 edges in scanlens, PyTorch and other tools, on the CPU.

Each way runs in a process of its own. The other tools get rows if their Python is given, since
auto-circuit cannot share an environment with scanlens:

    python -m venv ac && ac/bin/pip install auto-circuit 'transformer-lens<3' 'transformers<5'
    ac/bin/pip install 'pyarrow<22'
    python benchmarks/edges.py --auto-circuit ac/bin/python --transformer-lens .venv/bin/python
"""

import dataclasses
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import transformers
import tyro
from edge_ways import MODEL, WAYS

from experiments.ioi import sentences


@dataclasses.dataclass(frozen=True)
class Options:
    """What to time."""

    pairs: int = 200
    points: tuple[int, ...] = (1, 5)
    """1 is EAP, and more are EAP-IG."""
    auto_circuit: str | None = None
    """A Python that has it."""
    transformer_lens: str | None = None
    """The same. It has no EAP-IG."""
    looped_pairs: int = 10
    """TransformerLens takes a pair at a time, so it runs this many and its time is scaled up."""
    alone: bool = False
    """Run only scanlens, to see its memory on many pairs."""


def pairs_of(count: int) -> list[dict[str, Any]]:
    """Returns held-out sentences of the study, after a BOS, with IO in place of S2."""
    encode = transformers.AutoTokenizer.from_pretrained(MODEL).encode
    drawn = sentences.draw(count, "held out", 1, lambda word: len(encode(word)) == 1)
    return [
        {
            name: encode(f"<|endoftext|>{text}")
            for name, text in zip(("clean", "corrupt"), pair, strict=False)
        }
        | {"answer": encode(pair.answer)[0], "foil": encode(pair.foil)[0]}
        for pair in (one.pair("swap") for one in drawn)
    ]


def measured(name: str, python: str, pairs: list[dict[str, Any]], points: int) -> dict[str, Any]:
    """Runs one way, and adds `whole`: the seconds from its start to its first result."""
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "pairs.json"), Path(folder, "out.json")
        source.write_text(json.dumps(pairs))
        command = [python, Path(__file__).with_name("edge_ways.py"), name, source, str(points), out]
        start = time.perf_counter()
        if (ran := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(ran.stderr)
        whole, found = time.perf_counter() - start, json.loads(out.read_text())
    return found | {"whole": whole - sum(found["seconds"][1:])}


def compare(options: Options, points: int) -> None:
    """Prints one table."""
    pairs, pythons = pairs_of(options.pairs), dict.fromkeys(WAYS, sys.executable)
    pythons["auto-circuit"] = options.auto_circuit
    pythons["TransformerLens"] = options.transformer_lens if points == 1 else None
    print(f"\n{len(pairs)} pairs, {points} points, float32\n")
    print("| Way | Seconds | Against scanlens | Whole process | Peak GB | Largest difference |")
    print("|---|---|---|---|---|---|")
    ours = measured("scanlens", sys.executable, pairs, points)
    for name, python in pythons.items():
        if not python or (options.alone and name != "scanlens"):
            continue
        own = pairs[: options.looped_pairs] if name == "TransformerLens" else pairs
        found = ours if name == "scanlens" else measured(name, python, own, points)
        same = ours if own is pairs else measured("scanlens", sys.executable, own, points)
        seconds = found["seconds"][-1] * len(pairs) / len(own)
        whole = found["whole"] + seconds - found["seconds"][-1]
        # Of the edges into the logits.
        gap = np.abs(np.subtract(found["scores"], same["scores"])).max()
        figures = f"{seconds:.1f} | {seconds / ours['seconds'][-1]:.1f}x | {whole:.1f}"
        print(f"| {name} | {figures} | {found['peak'] / 1e9:.1f} | {gap:.0e} |", flush=True)


if __name__ == "__main__":
    chosen = tyro.cli(Options)
    for count in chosen.points:
        compare(chosen, count)
