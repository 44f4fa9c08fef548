"""Reads ARC tasks from their JSON files, or from a folder that upstream's builder made."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hrm_jax import files
from hrm_jax.arc import canvas, identifiers
from hrm_jax.arc.variants import LONGEST_SIDE, Grid, Pair, RawTask
from interventions import InputError

_CHALLENGES, _SOLUTIONS = "challenges.json", "solutions.json"
_MOST_BYTES = 500_000_000


def read_tasks(path: str | os.PathLike[str]) -> dict[str, RawTask]:
    """Returns tasks by name, in the order of their files.

    Args:
        path: One task's file, which is named after it; a file of tasks by name, whose test outputs
            may be in `*solutions.json` if it is `*challenges.json`; a folder of any of those; or
            a folder that upstream's builder made.
    """
    source, found = Path(path).expanduser(), dict[str, RawTask]()
    with files.reading(path, None):
        for name, task in _built(source) if is_built(source) else _raw(source):
            if name in found and to_json({name: task}) != to_json({name: found[name]}):
                raise InputError(f"it has two different tasks named {name!r}. Read one subset.")
            found.setdefault(name, task)
        files.check_count(len(found))
    return found


def to_json(tasks: Mapping[str, RawTask]) -> str:
    """Returns the text of a file of tasks by name."""
    return json.dumps(
        {
            name: {
                part: [{side: grid.tolist() for side, grid in x._asdict().items()} for x in pairs]
                for part, pairs in task._asdict().items()
            }
            for name, task in tasks.items()
        }
    )


def is_built(path: Path) -> bool:
    """Says whether a path is a folder that upstream's builder made."""
    return any((path / split / "all__inputs.npy").is_file() for split in RawTask._fields)


def _raw(source: Path) -> Iterator[tuple[str, RawTask]]:
    paths = [source]
    if source.is_dir():
        paths = sorted(source.rglob("[!.]*.[jJ][sS][oO][nN]"))
        paths = [x for x in paths if not x.name.endswith((_SOLUTIONS, identifiers.FILE))]
    for path in paths:
        content, where = _json(path, source), "" if path == source else f"in {path.name}, "
        if not isinstance(content, dict):
            raise InputError(f"{where}there is neither a task nor a table of tasks by name.")
        answers: Any = {}
        if "train" in content or "test" in content:
            content = {path.stem: content}
        elif path.name.endswith(_CHALLENGES):
            beside = path.with_name(path.name.removesuffix(_CHALLENGES) + _SOLUTIONS)
            answers = _json(beside, source) if beside.is_file() else {}
        for name, task in content.items():
            try:
                yield name, _task(task, answers.get(name) if isinstance(answers, dict) else None)
            except InputError as error:
                raise InputError(f"{where}task {name!r} {error}") from None


def _json(path: Path, source: Path) -> Any:
    try:
        return files.json_in(path, _MOST_BYTES)
    except InputError as error:
        raise InputError(str(error) if path == source else f"{path.name}: {error}") from None


def _task(given: Any, answers: Any) -> RawTask:
    parts = {}
    for part in RawTask._fields:
        pairs = given.get(part) if isinstance(given, dict) else None
        if not isinstance(pairs, list) or not pairs or not all(isinstance(x, dict) for x in pairs):
            raise InputError(f'needs a list of pairs under "{part}".')
        if part == "test" and answers is not None:
            if not isinstance(answers, list) or len(answers) != len(pairs):
                raise InputError(f"has {len(pairs)} test inputs, and not as many solutions.")
            pairs = [pair | {"output": x} for pair, x in zip(pairs, answers, strict=True)]
        parts[part] = [
            Pair(*(_grid(pair.get(side), f"{side} in {part} pair {n}") for side in Pair._fields))
            for n, pair in enumerate(pairs)
        ]
    return RawTask(**parts)


def _grid(rows: Any, what: str) -> Grid:
    if rows is None:
        raise InputError(
            f"has no {what}. Add it, or put the *{_SOLUTIONS} beside a *{_CHALLENGES}."
        )
    is_table = isinstance(rows, list) and all(isinstance(row, list) for row in rows)
    if not is_table or len(set(map(len, rows))) != 1 or not rows[0]:
        raise InputError(f"has an {what} that is not rows of one length.")
    if max(len(rows), len(rows[0])) > LONGEST_SIDE:
        raise InputError(f"has an {what} with a side over {LONGEST_SIDE}.")
    if not all(type(x) in (int, float) and x in range(10) for x in itertools.chain(*rows)):
        raise InputError(f"has an {what} with a colour that is not from 0 to 9.")
    return np.array(rows, np.uint8)


def _built(folder: Path) -> Iterator[tuple[str, RawTask]]:
    """Reads only the examples of each task's own row. Its variants follow from their names."""
    names, found = identifiers.Identifiers.read(folder / identifiers.FILE), dict[str, RawTask]()
    for split in (x for x in RawTask._fields if (folder / x).is_dir()):
        inputs, labels, rows, starts = (
            files.mapped_array(folder / split / f"all__{field}.npy")
            for field in ("inputs", "labels", "puzzle_identifiers", "puzzle_indices")
        )
        fits = inputs.ndim == 2 and inputs.shape == labels.shape and rows.ndim == 1
        if not fits or starts.shape != (len(rows) + 1,) or starts[-1] != len(inputs):
            raise InputError(f"the arrays in {split}/ do not fit each other.")
        if inputs.shape[1] != LONGEST_SIDE**2 or not ((rows > 0) & (rows < len(names))).all():
            raise InputError(f"{split}/ does not hold ARC tasks that {identifiers.FILE} names.")
        for row, start, end in zip(rows.tolist(), starts, starts[1:], strict=False):
            if (name := names.variant(row)[0]) == names.names[row]:
                pairs = getattr(found.setdefault(name, RawTask([], [])), split)
                for both in zip(inputs[start:end], labels[start:end], strict=True):
                    grids = (canvas.lift(x.astype(int)).tolist() for x in both)
                    pairs.append(Pair(*(_grid(x, f"example of {name!r}") for x in grids)))
    return iter(found.items())
