"""Feeds the readers damaged files, under caps on time and memory. For Linux.

`python -m tests.fuzzing CASES SEED` prints each case that ends in anything but a result or an
`InputError`.
"""

import collections
import json
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import zipfile
from pathlib import Path

import numpy as np

import convert
import interventions as iv
import llm_jax
from experiments.commands.sweep.spec import Spec
from hrm_jax import maze, sudoku
from tests import decoders
from tests.support import DATA

SECONDS, MORE_BYTES = 30, 2 << 30
ODD = [b"0", b"-1", b"1e999", b"99999999999", b"1000000", b"2.5", b"null", b"true", b"[]", b"{}"]
ODD += [b'"x"', b"NaN", b"[[1]]", b"\0", b"\xff\xfe", b"\n", b",", b"[" * 5000]


def mutated(content, rng):
    """Returns the bytes with one kind of damage."""
    start, stop = sorted(rng.integers(len(content) + 1, size=2))
    odd, kind = ODD[rng.integers(len(ODD))], rng.integers(8)
    values = list(re.finditer(rb'-?[\d.]+|true|false|null|(?<=: )("[^"]*"|\w+)', content[:20_000]))
    if kind < 4 and values:
        value = values[rng.integers(len(values))]
        return content[: value.start()] + odd + content[value.end() :]
    if kind < 6 and content:
        changed = np.frombuffer(content, np.uint8).copy()
        # Headers are at the start.
        reach = len(changed) if kind % 2 else min(len(changed), 300)
        changed[rng.integers(reach, size=rng.integers(1, 4))] = rng.integers(256)
        return changed.tobytes()
    return content[:start] + (odd + content[stop:] if kind == 6 else b"")


def harm(path, rng):
    """Damages a file. Inside a torch file it keeps the zip valid, to reach the pickle."""
    if not zipfile.is_zipfile(path) or rng.random() < 0.3:
        path.write_bytes(mutated(path.read_bytes(), rng))
        return
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, mutated(content, rng) if name.endswith(".pkl") else content)


def samples(home):
    """Returns each reader, and the folder that holds what it reads."""

    def one_file(read, name, text):
        (folder := home / name).mkdir()
        (folder / name).write_text(text)
        return lambda folder: read(folder / name), folder

    puzzles, pair = sudoku.read("bundled", 3), dict.fromkeys(llm_jax.Pair._fields, " a")
    grids = "\n".join("".join(map(str, row)) for row in puzzles.question.reshape(-1, 9))
    (built := home / "built").mkdir()
    np.save(built / "all__inputs.npy", puzzles.tokens)
    np.save(built / "all__labels.npy", puzzles.labels)
    hub = decoders.write_checkpoint(home / "hub", "gemma3")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (hub / name).unlink()
    return {
        "upstream": (convert.load, DATA / "hrm-rope"),
        "orbax": (convert.load, DATA / "format-1" / "checkpoint"),
        "orbax decoder": (convert.load, DATA / "format-1" / "decoder"),
        "safetensors": (convert.load, hub),
        "built": (sudoku.read, built),
        "sudoku": one_file(sudoku.read, "puzzles.csv", sudoku.to_csv(puzzles)),
        "grids": one_file(sudoku.read, "grids.txt", grids),
        "mazes": one_file(maze.read, "mazes.csv", maze.to_csv(maze.generate(2, 6, seed=0))),
        "pairs": one_file(llm_jax.read_pairs, "pairs.jsonl", json.dumps(pair)),
        "spec": one_file(Spec.read, "spec.toml", (DATA / "format-1/sweep/spec.toml").read_text()),
    }


def main(cases, seed):
    outcomes = collections.Counter()
    with tempfile.TemporaryDirectory() as home:
        readers, work = samples(Path(home)), Path(home, "work")
        for read, folder in readers.values():
            read(folder)
        used = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + MORE_BYTES,) * 2)
        for case in range(cases):
            for name, (read, folder) in readers.items():
                rng = np.random.default_rng([seed, case])
                shutil.rmtree(work, ignore_errors=True)
                shutil.copytree(folder, work, ignore=shutil.ignore_patterns("expected*", "first*"))
                files = sorted(path for path in work.rglob("*") if path.is_file())
                odds = np.array([4.0 if path.parent == work else 1 for path in files])
                harm(path := files[rng.choice(len(files), p=odds / odds.sum())], rng)
                # With no handler this ends the process, even inside compiled code.
                signal.alarm(SECONDS)
                print(f"{name}, case {case}", file=sys.stderr, flush=True)
                try:
                    read(work)
                    outcomes["read"] += 1
                except iv.InputError:
                    outcomes["refused"] += 1
                except Exception:
                    print(f"FAULT {name}, case {case}, {path.name}\n{traceback.format_exc(-2)}")
                signal.alarm(0)
    print(json.dumps(outcomes))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
